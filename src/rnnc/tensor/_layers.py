"""Convolution, pooling and norms, with PyTorch's layouts."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from rnnc import _trace as t
from rnnc._ir.graph import IllTypedError
from rnnc._library import convolution, norms, pooling
from rnnc._trace import Tensor
from rnnc.tensor._maths import TensorLike, floats

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]


def conv(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves [batch, channels, *space] with [outputs, channels / groups, *kernel].

    `padding` is a width, one width or (before, after) for each axis, "valid", "same" or "causal".
    "same" and "causal" keep the length at stride 1; "causal" pads in front alone.
    """
    x, weight = floats(x, weight), floats(weight, x)
    if weight.ndim < 3 or groups < 1 or t.fix(weight.shape[0], "a kernel is split into groups") % groups:
        raise IllTypedError(
            f"a kernel is [outputs, channels, *sizes] in {groups} equal groups, not {weight.type}"
        )
    kernel = [t.fix(size, "a kernel's size decides its padding") for size in weight.shape[2:]]
    strides, dilations = per_axis("stride", stride, len(kernel)), per_axis("dilation", dilation, len(kernel))
    return convolution.conv(
        x,
        weight,
        _vector(bias, x, weight.shape[:1], "a bias"),
        strides=strides,
        padding=padding_widths(padding, kernel, dilations),
        dilations=dilations,
        groups=groups,
    )


def max_pool(
    x: TensorLike, kernel: PerAxis, *, stride: PerAxis | None = None, padding: Padding = 0
) -> Tensor:
    """The maximum of each window of [batch, channels, *space]. The default stride is the kernel's size."""
    return _pool("max", floats(x), kernel, stride, padding)


def avg_pool(
    x: TensorLike, kernel: PerAxis, *, stride: PerAxis | None = None, padding: Padding = 0
) -> Tensor:
    """The mean of each window of [batch, channels, *space]. Padding counts as zeros."""
    return _pool("average", floats(x), kernel, stride, padding)


def layer_norm(
    x: TensorLike,
    weight: TensorLike = None,
    bias: TensorLike = None,
    *,
    axis: PerAxis = -1,
    eps: float = 1e-5,
) -> Tensor:
    """Brings `x` to mean 0 and variance 1 over `axis`. `weight` and `bias` broadcast against the result."""
    x = floats(x)
    return norms.layer_norm(x, t.axes_of(axis, x.ndim), _optional(weight, x), _optional(bias, x), float(eps))


def rms_norm(x: TensorLike, weight: TensorLike = None, *, axis: PerAxis = -1, eps: float = 1e-5) -> Tensor:
    """x / sqrt(mean(x * x) + eps) * weight, with the mean over `axis`."""
    x = floats(x)
    return norms.rms_norm(x, t.axes_of(axis, x.ndim), _optional(weight, x), float(eps))


def group_norm(
    x: TensorLike, groups: int, weight: TensorLike = None, bias: TensorLike = None, *, eps: float = 1e-5
) -> Tensor:
    """Normalises each group of channels of [batch, channels, ...]. `weight` and `bias` are [channels]."""
    x = _with_channels(x)
    channels = t.fix(x.shape[1], "channels are split into groups")
    if groups < 1 or channels % groups:
        raise IllTypedError(f"{channels} channels do not make {groups} equal groups")
    weight, bias = _vector(weight, x, [channels], "a weight"), _vector(bias, x, [channels], "a bias")
    return norms.group_norm(x, groups, weight, bias, float(eps))


def batch_norm(
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    weight: TensorLike = None,
    bias: TensorLike = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises [batch, channels, ...] by given statistics. The other operands are [channels]."""
    x = _with_channels(x)
    mean = t.with_shape(floats(mean, x), [None], "a batch norm has one mean per channel")
    variance = t.with_shape(floats(variance, x), mean.shape, "a batch norm has one variance per channel")
    weight, bias = _vector(weight, x, mean.shape, "a weight"), _vector(bias, x, mean.shape, "a bias")
    return norms.batch_norm(x, mean, variance, weight, bias, float(eps))


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> list[int]:
    """One whole number for each of `rank` axes."""
    values = list(value) if isinstance(value, tuple | list) else [value] * rank
    if len(values) != rank or not all(isinstance(x, int | np.integer) and x >= least for x in values):
        raise IllTypedError(
            f"{name}= takes a whole number of at least {least}, or {rank} of them, not {value!r}"
        )
    return [int(x) for x in values]


def padding_widths(
    padding: Padding, kernel: Sequence[int], dilations: Sequence[int]
) -> list[tuple[int, int]]:
    spans = [dilation * (size - 1) for size, dilation in zip(kernel, dilations)]
    named = {
        "valid": [(0, 0) for _ in spans],
        "same": [(span // 2, span - span // 2) for span in spans],
        "causal": [(span, 0) for span in spans],
    }
    if isinstance(padding, str) and padding in named:
        return named[padding]
    items = list(padding) if isinstance(padding, tuple | list) else [padding] * len(kernel)
    if isinstance(padding, str) or len(items) != len(kernel):
        raise IllTypedError(
            f"padding= takes a width, a width or (before, after) for each of {len(kernel)} axes, "
            f"or one of {list(named)}, not {padding!r}"
        )
    return [(before, after) for before, after in (per_axis("padding", item, 2, least=0) for item in items)]


def _pool(kind: str, x: Tensor, kernel: PerAxis, stride: PerAxis | None, padding: Padding) -> Tensor:
    if x.ndim < 3:
        raise IllTypedError(f"pooling takes [batch, channels, *space], not {x.type}")
    sizes, ones = per_axis("kernel", kernel, x.ndim - 2), [1] * (x.ndim - 2)
    strides = sizes if stride is None else per_axis("stride", stride, len(sizes))
    widths = padding_widths(padding, sizes, ones)
    return pooling.pool(kind, x, sizes, strides=strides, padding=widths, dilations=ones, count_padding=True)


def _with_channels(x: TensorLike) -> Tensor:
    x = floats(x)
    if x.ndim < 2:
        raise IllTypedError(f"the norm takes [batch, channels, ...], not {x.type}")
    return x


def _optional(values: TensorLike, x: Tensor) -> Tensor | None:
    return None if values is None else floats(values, x)


def _vector(values: TensorLike, x: Tensor, shape: Sequence[Any], what: str) -> Tensor | None:
    return (
        None
        if values is None
        else t.with_shape(floats(values, x), shape, f"{what} has one value per channel")
    )
