"""Calling the converters that users register for Keras layers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rnnc._errors import UnsupportedError
from rnnc._importers import custom
from rnnc._importers.keras.model import Layer
from rnnc._ir.types import Array


class LayerView:
    """What a converter knows of its layer. It is the same for a file and for a live model."""

    def __init__(self, layer: Layer) -> None:
        self.name, self.config, self.weight_names = layer.name, dict(layer.config), tuple(layer.weight_names)
        self._weights = [array for part in layer.walk() for array in part.weights]
        self._was_read = False

    @property
    def weights(self) -> list[Array]:
        self._was_read = True
        return [np.array(array) for array in self._weights]


def converter_for(layer: Layer) -> Callable[..., Any] | None:
    """The user's converter for the layer's name, its class or its class's name, in that order."""
    keys: list[Any] = [f"keras:{layer.name}"] if layer.kind == "Lambda" or layer.is_operation else []
    if layer.source is not None:
        own = type(layer.source)
        keys += [base for base in own.__mro__ if getattr(base, "call", None) is own.call]
    if not layer.is_operation:
        keys.append(f"keras:{layer.kind}")
    if layer.source is None and not layer.is_operation:
        classes = (key for key in custom.registered if isinstance(key, type) and hasattr(key, "compute_mask"))
        keys += [key for key in classes if key.__name__ == layer.kind]
    return next((custom.registered[key] for key in keys if key in custom.registered), None)


def call_converter(function: Callable[..., Any], layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
    view = LayerView(layer)
    result = custom.call(function, view, *args, **kwargs)
    if view._weights and not view._was_read:
        raise UnsupportedError(f"its converter ignores its {len(view._weights)} weights; use layer.weights")
    return result
