"""Reductions, sorting, running sums and matrix products."""

import math
from collections.abc import Callable

from rnnc import _trace as t
from rnnc._importers import sizes
from rnnc._importers.layers import typed_mean
from rnnc._importers.onnx.registry import operator
from rnnc._importers.onnx.scope import Call
from rnnc._importers.onnx.values import INT64, Typed, limits, wrapped
from rnnc._importers.sizes import Integers
from rnnc._ir import dims
from rnnc._library import indexing, statistics
from rnnc._library.einsum import einsum
from rnnc._trace import Tensor

Reduction = Callable[[Typed, tuple[int, ...]], Tensor]


def _extreme(function: str) -> Reduction:
    def reduce(x: Typed, axes: tuple[int, ...]) -> Tensor:
        y = t.reduce(function, x, axes)
        may_be_empty = x.dtype == t.INT and x.element != INT64 and not dims.at_least(x.type.size, 1)
        return t.clip(y, *(min(end, 2**63 - 1) for end in limits(x.element))) if may_be_empty else y

    return reduce


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: t.sum(abs(x), axes),
    "ReduceL2": lambda x, axes: t.sqrt(t.sum(x * x, axes)),
    "ReduceLogSum": lambda x, axes: t.log(t.sum(x, axes)),
    "ReduceLogSumExp": statistics.logsumexp,
    "ReduceMax": _extreme("max"),
    "ReduceMean": typed_mean,
    "ReduceMin": _extreme("min"),
    "ReduceProd": lambda x, axes: t.reduce("mul", x, axes),
    "ReduceSum": t.sum,
    "ReduceSumSquare": lambda x, axes: t.sum(x * x, axes),
}


def _register(key: str, reduction: Reduction) -> None:
    @operator(key)
    def reduce(
        x: Typed, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        given = [] if axes is None else sizes.integers_of(axes, "the axes")
        chosen = t.axes_of(given if given or noop_with_empty_axes else None, x.ndim)
        y = wrapped(reduction(x, chosen), x.element)
        return t.expand_dims(y, *chosen) if keepdims else y


for _key, _reduction in _REDUCTIONS.items():
    _register(_key, _reduction)


@operator("ArgMax", "ArgMin")
def extreme_position(
    call: Call, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    """ONNX Runtime keeps an element until another beats it, so a NaN wins only if it comes first."""
    find, worst = (indexing.argmax, -math.inf) if call.node.op == "ArgMax" else (indexing.argmin, math.inf)
    if x.dtype.is_float:
        is_first = t.expand_dims(t.arange(x.shape[axis]) == 0, *range(1, x.ndim - t.axis_of(axis, x.ndim)))
        x = t.where((x == x) | is_first, x, worst)
    return Typed(find(x, axis, bool(keepdims), bool(select_last_index)), INT64)


@operator("TopK")
def topk(x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """`sorted=0` allows any order, so the result is sorted either way."""
    best, positions = indexing.topk(x, sizes.size_of(k, "k"), axis, bool(largest))
    return [best, Typed(positions, INT64)]


@operator("CumSum", "CumProd")
def running(call: Call, x: Typed, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along, function = sizes.integer_of(axis, "the axis"), "add" if call.node.op == "CumSum" else "mul"
    y = indexing.cumsum(x, along, exclusive=bool(exclusive), reverse=bool(reverse), function=function)
    return wrapped(y, x.element)


@operator("MatMul")
def matmul(a: Typed, b: Tensor) -> Tensor:
    return wrapped(a @ b, a.element)


@operator("Gemm")
def gemm(
    a: Typed,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    right = t.with_shape(b, [None, None], "its second operand is a matrix")
    y = (t.moveaxis(a, -1, -2) if transA and a.ndim > 1 else a) @ (t.transpose(right) if transB else right)
    y = y if alpha == 1 else alpha * y
    if c is not None and beta != 0:
        y = y + t.broadcast_to(c if beta == 1 else beta * c, y.shape)
    return wrapped(y, a.element)


@operator("Einsum")
def contraction(*operands: Typed, equation: str) -> Tensor:
    return wrapped(einsum(equation, *operands), operands[0].element)
