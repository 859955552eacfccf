"""Reductions and products."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from rnnc._ir import dims
from rnnc._ir.graph import IllTypedError
from rnnc._ir.types import BOOL, INT
from rnnc._ops import Contract, Reduce
from rnnc._trace.shaping import axis_of, expand_dims, reshape, squeeze
from rnnc._trace.tensor import (
    Operand,
    Tensor,
    broadcast_shapes,
    broadcast_to,
    cast,
    emit,
    floating,
    promote,
    with_shape,
)

Axes: TypeAlias = int | Sequence[int] | None


def axes_of(axes: Axes, rank: int) -> tuple[int, ...]:
    """Ascending axes; None means all of them."""
    chosen = range(rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    return tuple(sorted({axis_of(axis, rank) for axis in chosen}))


def reduce(function: str, x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`function` is "add", "mul", "max" or "min". On booleans, max is any and min is all."""
    if x.dtype == BOOL:
        result = reduce(function, cast(x, INT), axis, keepdims)
        return result > 0 if function in ("max", "min") else result
    axes = axes_of(axis, x.ndim)
    result = squeeze(x, *axes) if all(x.shape[a] == 1 for a in axes) else emit(Reduce(function, axes), x)
    return expand_dims(result, *axes) if keepdims else result


def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return reduce("add", x, axis, keepdims)


def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return reduce("max", x, axis, keepdims)


def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return reduce("min", x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return sum(floating(x), axis, keepdims) / dims.product(x.shape[a] for a in axes_of(axis, x.ndim))


def contract(a: Tensor, b: Tensor, batch: int = 0, depth: int = 1) -> Tensor:
    """[*batch, *rows, *depth] times [*batch, *depth, columns]; `batch` and `depth` count axes."""
    rows = a.ndim - batch - depth
    shared = [*b.shape[:batch], *[None] * rows, *b.shape[batch:-1]]
    a = with_shape(a, shared, f"shape {list(a.shape)} is multiplied by a matrix of shape {list(b.shape)}")
    if a.dtype.is_float and b.dtype.is_float:
        return emit(Contract(batch, depth), *promote(a, b))
    return sum(expand_dims(a, -1) * expand_dims(b, *range(batch, batch + rows)), range(-1 - depth, -1))


def matmul(a: Operand, b: Operand) -> Tensor:
    """NumPy's matmul."""
    a, b = promote(a, b)
    if a.ndim == 0 or b.ndim == 0:
        raise IllTypedError("a matrix product cannot take a scalar")
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if b.ndim == 2:
        return contract(a, b)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = broadcast_to(a, batch + a.shape[-2:])
    if all(size == 1 for size in b.shape[:-2]):
        return contract(a, reshape(b, b.shape[-2:]))
    return contract(a, broadcast_to(b, batch + b.shape[-2:]), len(batch))
