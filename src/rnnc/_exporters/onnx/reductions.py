"""Reductions and scatters. ONNX Runtime's own drop NaN from a maximum, and round integers and long sums."""

from functools import partial

import numpy as np

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._exporters.onnx.primitives import clamped
from rnnc._exporters.onnx.writer import Item, Items, Types, Writer, rule
from rnnc._exporters.preparation import LONGEST_PLAIN_SUM
from rnnc._ir import dims
from rnnc._ir.types import BOOL, FLOAT, INT
from rnnc._trace import Tensor
from rnnc._trace.tensor import apply, emit

_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_HALF_WORD = 1 << 32


@rule(ops.Reduce)
def _reduce(w: Writer, op: ops.Reduce, types: Types, xs: Items) -> str:
    (x,), (type,) = xs, types
    if not op.axes:
        return x.name

    def folded(name: str, kind: str = _REDUCTIONS[op.function]) -> Item:
        return Item(w.node(kind, name, w.constant(op.axes), keepdims=0), type)

    if op.function in ("max", "min") and type.dtype.is_float:
        return with_nans(w, folded(x.name), folded(w.node("Abs", x.name), "ReduceSum"))
    if op.function in ("max", "min") or w.dialect.tensorrt:
        return folded(x.name).name
    if type.dtype == INT and not _counts_booleans(x):
        if op.function == "mul":
            return w.compute(partial(_product_in_turn, op.axes), x).name
        # ONNX Runtime adds integers as doubles, which hold the sum of either half exactly.
        high = w.compute(lambda x: t.trunc_divide(x, _HALF_WORD), x)
        low = w.compute(lambda x, high: x - high * _HALF_WORD, x, high)
        return w.compute(lambda a, b: a * _HALF_WORD + b, folded(high.name), folded(low.name)).name
    terms = dims.product(x.type.shape[axis] for axis in op.axes)
    if type.dtype == FLOAT and op.function == "add" and not dims.at_least(LONGEST_PLAIN_SUM, terms):
        return w.cast(folded(w.cast(x.name, np.float64)).name, np.float32)
    return folded(x.name).name


def with_nans(w: Writer, y: Item, magnitudes: Item) -> str:
    """The maximum or minimum `y`, with NaN wherever the sum of its operands' `magnitudes` is NaN."""
    return w.node("Where", w.node("IsNaN", magnitudes.name), magnitudes.name, y.name)


def _counts_booleans(x: Item) -> bool:
    return x.op == ops.Elementwise("to_int") and x.operands[0].type.dtype == BOOL


def _product_in_turn(axes: tuple[int, ...], x: Tensor) -> Tensor:
    for axis in reversed(axes):
        rows = t.moveaxis(x, axis, 0)
        (x,), _ = t.scan(lambda old, new: ([old[0] * new[0]], []), [t.full(rows.shape[1:], 1)], [rows])
    return x


@rule(ops.Scatter)
def _scatter(w: Writer, op: ops.Scatter, types: Types, xs: Items) -> str:
    x, positions, updates = xs
    rows = Item(clamped(w, positions, x.type.shape[0]), positions.type)
    if op.combine == "set":
        known = positions.known
        if positions.type.size != 1 and (known is None or len(np.unique(known)) != positions.type.size):
            updates = w.compute(_last_updates, x, rows, updates)
        return w.node("ScatterND", x.name, w.node("Unsqueeze", rows.name, w.constant([1])), updates.name)
    if w.dialect.tensorrt:
        return w.compute(partial(_scatter_by_comparing, op.combine), x, rows, updates).name
    # With ScatterND, ONNX Runtime's threads overwrite each other's updates to a row.
    spread = w.compute(lambda i, y: t.broadcast_to(_as_column(i, y.ndim), y.shape), rows, updates)

    def scattered(base: str, new: str, combine: str) -> Item:
        return Item(w.node("ScatterElements", base, spread.name, new, axis=0, reduction=combine), x.type)

    y = scattered(x.name, updates.name, op.combine)
    if op.combine in ("max", "min") and x.type.dtype.is_float:
        return with_nans(w, y, scattered(w.node("Abs", x.name), w.node("Abs", updates.name), "add"))
    return y.name


def _as_column(x: Tensor, rank: int) -> Tensor:
    return t.reshape(x, [*x.shape, *[1] * (rank - x.ndim)])


def _last_updates(x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """ONNX leaves open which of several updates to one row wins, so each becomes the last of them."""
    last = emit(ops.Scatter("max"), t.zeros(x.shape[:1], t.INT), rows, t.arange(rows.shape[0]))
    return emit(ops.Take(0), updates, emit(ops.Take(0), last, rows))


def _scatter_by_comparing(combine: str, x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """TensorRT's scatters only set. This folds every update, or a neutral value, into every row."""
    hits = _as_column(t.expand_dims(rows, 1) == t.arange(x.shape[0]), x.ndim + 1)
    spread = t.where(hits, t.expand_dims(updates, 1), ops.Reduce(combine, ()).neutral(x.dtype))
    return apply(combine, x, t.reduce(combine, spread, [0]))
