"""Convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rnnc import _trace as t
from rnnc._errors import FormatError
from rnnc._importers.layers import same_padding
from rnnc._importers.onnx.registry import operator
from rnnc._importers.onnx.scope import Call
from rnnc._importers.onnx.values import INT64, Typed
from rnnc._importers.operators import choice
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._library import convolution, indexing, pooling
from rnnc._trace import Tensor


@dataclass(frozen=True)
class Sliding:
    """The attributes that place a window, with their defaults filled in."""

    kernel: Sequence[Dim]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[Dim, Dim]]
    auto_pad: str

    @staticmethod
    def read(
        x: Tensor,
        weight: Tensor | None = None,
        /,
        *,
        kernel_shape: Sequence[int] = (),
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
    ) -> "Sliding":
        kernel = tuple(kernel_shape) if weight is None else weight.shape[2:]
        rank = len(kernel)
        strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
        if kernel_shape and any(dims.equal(a, b) is False for a, b in zip(kernel_shape, kernel, strict=True)):
            raise FormatError(
                f"its kernel_shape is {list(kernel_shape)}, but its weights have {list(kernel)}"
            )
        if [len(strides), len(dilations), len(pads)] != [rank, rank, 2 * rank] or min(
            *strides, *dilations
        ) < 1:
            raise FormatError(f"its strides, dilations and pads do not fit a kernel of shape {list(kernel)}")
        t.with_shape(x, [None] * (rank + 2), f"the kernel has shape {list(kernel)}")
        choice("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        if auto_pad not in ("", "NOTSET") and any(pads):
            raise FormatError(f"it has both pads and auto_pad={auto_pad!r}; remove one")
        return Sliding(kernel, strides, dilations, list(zip(pads[:rank], pads[rank:])), auto_pad)

    @property
    def spans(self) -> list[Dim]:
        return [dilation * (size - 1) + 1 for size, dilation in zip(self.kernel, self.dilations)]

    def halves(self, total: Dim) -> tuple[Dim, Dim]:
        less, more = total // 2, total - total // 2
        return (less, more) if self.auto_pad == "SAME_UPPER" else (more, less)

    def layout(self, x: Tensor) -> dict[str, Any]:
        """The arguments of the library's convolution and pooling."""
        padding = self.pads
        if self.auto_pad.startswith("SAME"):
            padding = [self.halves(sum(pair)) for pair in same_padding(x.shape[2:], self.spans, self.strides)]
        return {"strides": self.strides, "dilations": self.dilations, "padding": padding}


@operator("Conv")
def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **placing: Any) -> Tensor:
    return convolution.conv(x, weight, bias, groups=group, **Sliding.read(x, weight, **placing).layout(x))


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **placing: Any,
) -> Tensor:
    sliding = Sliding.read(x, weight, **placing)
    extras, cuts = output_padding or [0] * len(sliding.kernel), []
    axes = zip(x.shape[2:], sliding.strides, sliding.spans, sliding.pads, extras, strict=True)
    for axis, (size, stride, span, (before, after), extra) in enumerate(axes, start=2 - x.ndim):
        full = (size - 1) * stride + span + extra
        if output_shape:
            before = sliding.halves(dims.maximum(full - output_shape[axis], 0))[0]
            after = full - output_shape[axis] - before
        elif sliding.auto_pad.startswith("SAME"):
            before, after = sliding.halves(dims.maximum(full - size * stride, 0))
        cuts.append((before, after - extra))
    return convolution.conv_transpose(
        x, weight, bias, strides=sliding.strides, padding=cuts, dilations=sliding.dilations, groups=group
    )


def _pool(kind: str, x: Tensor, sliding: Sliding, ceil_mode: int, count_padding: int = 0) -> Tensor:
    return pooling.pool(
        kind,
        x,
        sliding.kernel,
        ceil_mode=bool(ceil_mode),
        count_padding=bool(count_padding),
        **sliding.layout(x),
    )


@operator("MaxPool")
def max_pool(
    call: Call, x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **placing: Any
) -> list[Tensor]:
    sliding = Sliding.read(x, **placing)
    y = _pool("max", x, sliding, ceil_mode)
    return [y] if call.outputs == 1 else [y, Typed(_winners(x, y, sliding, storage_order), INT64)]


def _winners(x: Tensor, pooled: Tensor, sliding: Sliding, column_major: int) -> Tensor:
    """The position in the flattened input of each window's first maximum."""
    space = range(2, x.ndim)
    order = [0, 1, *(reversed(space) if column_major else space)]
    places = t.transpose(t.reshape(t.arange(x.type.size), [x.shape[axis] for axis in order]), order)
    ends = [
        (count - 1) * s + span for count, s, span in zip(pooled.shape[2:], sliding.strides, sliding.spans)
    ]
    widths = [
        (a, end - a - size) for (a, _), end, size in zip(sliding.layout(x)["padding"], ends, x.shape[2:])
    ]

    def patches(padded: Tensor) -> Tensor:
        found = convolution.sliding_windows(padded, sliding.kernel, sliding.strides, sliding.dilations)
        return t.reshape(found, [*pooled.shape, dims.product(sliding.kernel)])

    best = indexing.argmax(patches(t.pad(t.floating(x), widths, -math.inf)), -1, keepdims=True)
    return t.squeeze(indexing.take_along_axis(patches(t.pad(places, widths)), best, -1), -1)


@operator("AveragePool")
def average_pool(x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **placing: Any) -> Tensor:
    return _pool("average", x, Sliding.read(x, **placing), ceil_mode, count_include_pad)


@operator("LpPool")
def lp_pool(x: Tensor, *, p: int = 2, ceil_mode: int = 0, **placing: Any) -> Tensor:
    return t.power(_pool("sum", t.power(abs(x), p), Sliding.read(x, **placing), ceil_mode), 1 / p)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return t.mean(x, range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return t.max(x, range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return t.power(t.sum(t.power(abs(x), p), range(2, x.ndim), keepdims=True), 1 / p)
