"""Reductions and products. MXNet has no scalars, so a full reduction has the shape [1]."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rnnc import _trace as t
from rnnc._importers.mxnet.elements import wrapped_like
from rnnc._importers.mxnet.registry import as_type, listed, operator
from rnnc._importers.operators import choice
from rnnc._ir import dims
from rnnc._library import indexing
from rnnc._trace import Tensor

Reduction = Callable[[Tensor, Any, bool], Tensor]


def _mean(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    if x.dtype.is_float:
        return t.mean(x, axes, keepdims)
    total = wrapped_like(t.sum(x, axes, keepdims), x)
    return t.trunc_divide(total, dims.product(x.shape[axis] for axis in axes))


_REDUCTIONS: dict[str, Reduction] = {
    "sum sum_axis": t.sum,
    "mean": _mean,
    "max max_axis": t.max,
    "min min_axis": t.min,
    "prod": partial(t.reduce, "mul"),
    "nansum": lambda x, axes, keep: t.sum(t.where(x == x, x, 0), axes, keep),
    "nanprod": lambda x, axes, keep: t.reduce("mul", t.where(x == x, x, 1), axes, keep),
}


def _reduce(
    function: Reduction, x: Tensor, /, *, axis: Any = None, keepdims: bool = False, exclude: bool = False
) -> Tensor:
    axes = t.axes_of(listed(axis) or None, x.ndim)
    if exclude and listed(axis):
        axes = tuple(a for a in range(x.ndim) if a not in axes)
    y = wrapped_like(function(x, axes, keepdims), x)
    return y if y.ndim else t.reshape(y, [1])


def _position(
    function: Reduction, x: Tensor, /, *, axis: int | None = None, keepdims: bool = False
) -> Tensor:
    if axis is None:
        y = t.reshape(function(t.reshape(x, [-1]), 0, False), [1] * (x.ndim if keepdims else 1))
    else:
        y = function(x, axis, keepdims or x.ndim == 1)
    return wrapped_like(y, x)


for _names, _function in _REDUCTIONS.items():
    operator(*_names.split())(partial(_reduce, _function))
operator("argmax")(partial(_position, indexing.argmax))
operator("argmin")(partial(_position, indexing.argmin))


@operator("argmax_channel")
def argmax_channel(x: Tensor) -> Tensor:
    return _position(indexing.argmax, x, axis=1)


@operator("norm")
def norm(
    x: Tensor, *, ord: int = 2, axis: Any = None, keepdims: bool = False, out_dtype: str | None = None
) -> Tensor:
    def length(x: Tensor) -> Tensor:
        return t.sqrt(_reduce(t.sum, x * x, axis=axis, keepdims=keepdims))

    if choice("ord", ord, 1, 2) == 1:
        return as_type(_reduce(t.sum, abs(x), axis=axis, keepdims=keepdims), out_dtype)
    return as_type(t.in_double(length, x), out_dtype)  # MXNet's squares neither overflow nor vanish


@operator("moments")
def moments(x: Tensor, *, axes: Any = None, keepdims: bool = False) -> list[Tensor]:
    centred = x - _reduce(t.mean, x, axis=axes, keepdims=True)
    return [_reduce(t.mean, y, axis=axes, keepdims=keepdims) for y in (x, centred * centred)]


@operator("cumsum", "_np_cumsum")
def cumsum(x: Tensor, *, axis: int | None = None, dtype: str | None = None) -> Tensor:
    x = as_type(x, dtype)
    return wrapped_like(indexing.cumsum(t.reshape(x, [-1]) if axis is None else x, axis or 0), x)


@operator("dot")
def dot(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """Over the last axis of `a` and the first of `b`. Transposing moves that axis from the other end."""
    a = t.moveaxis(a, 0, -1) if transpose_a else a
    b = t.moveaxis(b, -1, 0) if transpose_b else b
    return t.reshape(a @ t.reshape(b, [b.shape[0], -1]), [*a.shape[:-1], *b.shape[1:]] or [1])


@operator("batch_dot")
def batch_dot(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    b = t.with_shape(b, [*a.shape[:-2], None, None], "both operands have the same batch axes")
    return (t.moveaxis(a, -1, -2) if transpose_a else a) @ (t.moveaxis(b, -1, -2) if transpose_b else b)


@operator("_linalg_gemm2", "linalg_gemm2")
def gemm2(
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    axis: int = -2,
) -> Tensor:
    a, b = t.moveaxis(a, axis, -2), t.moveaxis(b, axis, -2)
    return t.moveaxis(alpha * batch_dot(a, b, transpose_a=transpose_a, transpose_b=transpose_b), -2, axis)
