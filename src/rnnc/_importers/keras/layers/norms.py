"""Normalisation layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers.keras.registry import ALWAYS, Site, converts
from rnnc._ir.types import Array
from rnnc._library import norms
from rnnc._trace import Tensor

_AFFINE = {"gamma": "scale", "beta": "center"}
_EPSILON = 1e-7  # keras.backend.epsilon()


def _along(values: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`values`, shaped to broadcast along `axes` of `x`. Their own sizes are used where they tell them."""
    sizes = [size for size in values.shape if size != 1] if values.ndim != len(axes) else list(values.shape)
    if len(sizes) != len(axes):
        sizes = [x.shape[axis] for axis in axes]
    return t.reshape(values, [sizes[axes.index(axis)] if axis in axes else 1 for axis in range(x.ndim)])


def _parameters(site: Site, x: Tensor, axes: Sequence[int], *names: str) -> list[Any]:
    return [_along(site.weights[name], x, axes) if name in site.weights else None for name in names]


@converts(
    "BatchNormalization", "BatchNormalizationV1", "BatchNormalizationV2", "SyncBatchNormalization",
    weights={**_AFFINE, "moving_mean": None, "moving_variance": None}, keeps_mask=ALWAYS,
)  # fmt: skip
def _batch_norm(
    site: Site, x: Tensor, *, axis: Any, epsilon: float, center: bool = True, scale: bool = True
) -> Tensor:
    names = ("gamma", "beta", "moving_mean", "moving_variance")
    gamma, beta, mean, variance = _parameters(site, x, t.axes_of(axis, x.ndim), *names)
    factor = (gamma if scale else 1) / t.sqrt(variance + epsilon)
    return x * factor + ((beta if center else 0) - mean * factor)


def _layer_norm_weights(config: Mapping[str, Any]) -> list[str]:
    if config.get("rms_scaling"):
        return ["gamma"]
    return [name for name, key in _AFFINE.items() if config.get(key, True)]


@converts("LayerNormalization", weights=_layer_norm_weights, keeps_mask=ALWAYS)
def _layer_norm(
    site: Site, x: Tensor, *, axis: Any, epsilon: float, center: bool, scale: bool, rms_scaling: bool = False
) -> Tensor:
    x, axes = site.floats(x), t.axes_of(axis, x.ndim)
    gamma, beta = _parameters(site, x, axes, "gamma", "beta")
    if rms_scaling:  # despite its name, it divides by the standard deviation
        centred = x - t.mean(x, axes, keepdims=True)
        return x * gamma / t.sqrt(t.mean(centred * centred, axes, keepdims=True) + epsilon)
    return norms.layer_norm(x, axes, gamma, beta, epsilon)


@converts("RMSNormalization", weights={"scale": None})
def _rms_norm(site: Site, x: Tensor, *, axis: Any, epsilon: float) -> Tensor:
    return norms.rms_norm(x, t.axes_of(axis, x.ndim), site.weights["scale"], epsilon)


@converts("GroupNormalization", weights=_AFFINE, keeps_mask=ALWAYS)
def _group_norm(
    site: Site, x: Tensor, *, groups: int, axis: int, epsilon: float, center: bool, scale: bool
) -> Tensor:
    if site.mask is not None and not site.version.since(3):
        raise UnsupportedError("a mask reaches it, which Keras 2 uses in its means; register a converter")
    x = t.moveaxis(x, axis, 1)
    count = t.fix(x.shape[1], "each channel is a group") if groups == -1 else groups
    y = norms.group_norm(x, count, site.weights.get("gamma"), site.weights.get("beta"), epsilon)
    return t.moveaxis(y, 1, axis)


def unit_length(x: Tensor, axis: Any, least_square: float) -> Tensor:
    return x / t.sqrt(t.maximum(t.sum(x * x, axis, keepdims=True), least_square))


@converts("UnitNormalization", keeps_mask=ALWAYS)
def _unit_norm(site: Site, x: Tensor, *, axis: Any) -> Tensor:
    return unit_length(x, axis, 1e-24 if site.version.since(3) else 1e-12)


def _constant(value: Any) -> Array:
    """Keras takes Python's floats through float32, whatever the layer's policy."""
    return np.asarray(value, None if hasattr(value, "dtype") else np.float32)


def _adapted(config: Mapping[str, Any]) -> list[str]:
    """The layer has weights only if `adapt` found its statistics."""
    return ["mean", "variance", "count"] if config.get("mean") is None else []


@converts("Normalization", weights=_adapted, keeps_mask=(3,))
def _normalization(
    site: Site, x: Tensor, *, axis: Any, mean: Any = None, variance: Any = None, invert: bool = False
) -> Tensor:
    x = site.floats(x)
    axes = t.axes_of(axis or (), x.ndim) if axis != 0 else (0,)
    if mean is None:
        centre, spread = _parameters(site, x, axes, "mean", "variance")
    else:
        # A config has lists, even where the layer was given arrays, which Keras does not round.
        has_arrays = isinstance(getattr(site.layer.source, "input_mean", 0), np.ndarray)
        is_exact = has_arrays or not site.version.since(3)
        given = [t.as_tensor(value if is_exact else _constant(value), x.dtype) for value in (mean, variance)]
        centre, spread = (value if value.type.size == 1 else _along(value, x, axes) for value in given)
    deviation = t.maximum(t.sqrt(spread), _EPSILON)
    return centre + x * deviation if invert else (x - centre) / deviation


@converts("Rescaling", keeps_mask=(3,))
def _rescaling(site: Site, x: Tensor, *, scale: Any, offset: Any = 0.0) -> Tensor:
    return site.floats(x) * _constant(scale) + _constant(offset)
