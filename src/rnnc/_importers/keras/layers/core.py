"""Dense layers, embeddings, masks and reshapes."""

from typing import Any

import numpy as np

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers.keras.layers.activations import activate
from rnnc._importers.keras.model import mapped
from rnnc._importers.keras.registry import ALWAYS, KERNEL_AND_BIAS, Masked, Site, converts
from rnnc._ir import dims
from rnnc._library.einsum import einsum
from rnnc._trace import Tensor


@converts(
    "Dropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D", "AlphaDropout", "GaussianDropout",
    "GaussianNoise", "ActivityRegularization", keeps_mask=ALWAYS,
)  # fmt: skip
def _inactive(site: Site, x: Tensor, *, data_format: Any = None) -> Tensor:
    return x


@converts("Identity", keeps_mask=(3,))
def _identity(site: Site, x: Any) -> Any:
    return x


@converts("Dense", weights=KERNEL_AND_BIAS, keeps_mask=ALWAYS)
def _dense(site: Site, x: Tensor, *, units: int, activation: Any = None, use_bias: bool = True) -> Tensor:
    y = x @ site.weight("kernel", None, units)
    return activate(site, activation, y + site.weight("bias", units) if use_bias else y)


@converts("EinsumDense", weights={"kernel": None, "bias": "bias_axes"})
def _einsum_dense(
    site: Site, x: Tensor, *, equation: str, output_shape: Any, bias_axes: str | None, activation: Any = None
) -> Tensor:
    y = einsum(equation, site.floats(x), site.weights["kernel"])
    if bias_axes:
        bias = site.weights["bias"]
        if equation.endswith("..."):  # the bias stops at the last named axis
            named = equation.partition("->")[2].removesuffix("...")
            first = min(named.index(axis) for axis in bias_axes)
            bias = t.reshape(bias, [*bias.shape, *[1] * (y.ndim - first - bias.ndim)])
        y = y + bias
    return activate(site, activation, y)


@converts("Embedding", weights={"embeddings": None})
def _embedding(site: Site, ids: Tensor, *, input_dim: int, output_dim: int, mask_zero: bool = False) -> Any:
    table = site.weight("embeddings", input_dim, output_dim)
    rows = t.take(table, t.cast(ids, t.INT), wrap=False, what="id")
    return Masked(rows, ids != 0 if mask_zero else None)


@converts("Masking")
def _masking(site: Site, x: Tensor, *, mask_value: Any) -> Masked:
    x = site.floats(x)
    mask = t.max(x != np.asarray(mask_value, float), -1)
    return Masked(t.where(t.expand_dims(mask, -1), x, 0), mask)


@converts("CategoryEncoding")
def _category_encoding(site: Site, ids: Tensor, *, num_tokens: int, output_mode: str) -> Tensor:
    ids = t.checked_positions(t.cast(ids, t.INT), num_tokens, wrap=False, what="id")
    hot = site.floats(t.expand_dims(ids, -1) == t.arange(num_tokens))
    if output_mode == "one_hot":
        return t.squeeze(hot, -2) if ids.shape[-1] == 1 and ids.ndim > 1 else hot
    if output_mode not in ("multi_hot", "count") or ids.ndim != 2:
        raise UnsupportedError(f"output_mode={output_mode!r} is not supported here; register a converter")
    return t.sum(hot, 1) if output_mode == "count" else t.max(hot, 1)


@converts("Reshape")
def _reshape(site: Site, x: Tensor, *, target_shape: list[int]) -> Tensor:
    return t.reshape(x, [x.shape[0], *mapped(lambda size: -1 if size is None else size, target_shape)])


@converts("Flatten")
def _flatten(site: Site, x: Tensor, *, data_format: str | None = None) -> Tensor:
    x = t.moveaxis(x, 1, -1) if data_format == "channels_first" and x.ndim > 2 else x
    return t.reshape(x, [x.shape[0], dims.product(x.shape[1:])])


@converts("Permute")
def _permute(site: Site, x: Tensor, *, dims: list[int]) -> Tensor:
    return t.transpose(x, [0, *dims])


@converts("RepeatVector")
def _repeat_vector(site: Site, x: Tensor, *, n: int) -> Tensor:
    batch, width = x.shape
    return t.broadcast_to(t.expand_dims(x, 1), [batch, n, width])
