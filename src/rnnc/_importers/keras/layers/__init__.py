"""Converters for Keras's own layers. Importing a module enters its layers in the registry."""

from . import activations, attention, core, merging, norms, recurrent, spatial, wrappers  # noqa: F401
