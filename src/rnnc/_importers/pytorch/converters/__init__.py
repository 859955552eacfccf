"""The converters. Importing a module registers those in it."""

from rnnc._importers.pytorch.converters import (
    activations,
    creation,
    detaching,
    elementwise,
    indexing,
    layers,
    losses,
    products,
    recurrent,
    reductions,
    shapes,
    signals,
    spatial,
)

__all__ = [
    "activations", "creation", "detaching", "elementwise", "indexing", "layers", "losses", "products",
    "recurrent", "reductions", "shapes", "signals", "spatial",
]  # fmt: skip
