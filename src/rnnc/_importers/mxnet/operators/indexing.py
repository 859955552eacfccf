"""Reading by position. Positions arrive as floats, and MXNet drops their fractions."""

from rnnc import _trace as t
from rnnc._importers.mxnet.elements import typed
from rnnc._importers.mxnet.registry import as_type, number, operator, whole
from rnnc._importers.operators import choice
from rnnc._ir.dims import Dim
from rnnc._library import indexing
from rnnc._ops.rules import replaced
from rnnc._trace import Tensor


@operator("Embedding", "_contrib_SparseEmbedding", ignores="dtype deterministic")
def embedding(ids: Tensor, weight: Tensor, *, input_dim: int, output_dim: int) -> Tensor:
    """MXNet reads the nearest row for an id out of range. That hides a mistake, so here it fails the call."""
    weight = t.with_shape(weight, [input_dim, output_dim], "the table is input_dim by output_dim")
    return t.take(weight, whole(ids), wrap=False, what="id")


def _within(positions: Tensor, size: Dim, mode: str) -> Tensor:
    if choice("mode", mode, "clip", "wrap", "raise") == "raise":
        return whole(positions)
    positions = t.cast(positions, t.INT)
    return t.clip(positions, 0, size - 1) if mode == "clip" else t.remainder(positions, size)


@operator("take")
def take(x: Tensor, positions: Tensor, *, axis: int = 0, mode: str = "clip") -> Tensor:
    return t.take(x, _within(positions, x.shape[t.axis_of(axis, x.ndim)], mode), axis, wrap=False)


@operator("pick", "choose_element_0index")
def pick(
    x: Tensor, positions: Tensor, *, axis: int = -1, keepdims: bool = False, mode: str = "clip"
) -> Tensor:
    axis = t.axis_of(axis, x.ndim)
    positions = positions if positions.ndim == x.ndim else t.expand_dims(positions, axis)
    positions = t.with_shape(positions, replaced(x.shape, axis, 1), "one element is picked along the axis")
    picked = indexing.take_along_axis(x, _within(positions, x.shape[axis], mode), axis, wrap=False)
    return picked if keepdims or x.ndim == 1 else t.squeeze(picked, axis)


@operator("batch_take")
def batch_take(x: Tensor, positions: Tensor) -> Tensor:
    return pick(x, positions, axis=1)


@operator("gather_nd")
def gather_nd(x: Tensor, positions: Tensor) -> Tensor:
    """The first axis of `positions` runs over the axes of `x`."""
    found = indexing.gather_nd(x, t.moveaxis(t.cast(positions, t.INT), 0, -1))
    return found if found.ndim else t.reshape(found, [1])


@operator("one_hot")
def one_hot(
    ids: Tensor, *, depth: int, on_value: float = 1.0, off_value: float = 0.0, dtype: str = "float32"
) -> Tensor:
    """An id out of range gives a row that is all off."""
    hits = t.expand_dims(whole(ids), -1) == t.arange(depth)
    return typed(t.where(hits, number(on_value, dtype), number(off_value, dtype)), dtype)


def _along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    return (t.reshape(x, [-1]), 0) if axis is None else (x, t.axis_of(axis, x.ndim))


@operator("topk")
def topk(
    x: Tensor,
    *,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: str = "indices",
    is_ascend: bool = False,
    dtype: str = "float32",
) -> list[Tensor]:
    choice("ret_typ", ret_typ, "indices", "value", "both", "mask")
    keys, axis = _along(x, axis)
    values, positions = indexing.topk(keys, k if k > 0 else keys.shape[axis], axis, not is_ascend)
    if ret_typ == "mask":
        mask = indexing.scatter_along_axis(t.zeros(keys.shape, x.dtype), positions, 1, axis)
        return [t.reshape(mask, x.shape)]
    both = [values, as_type(positions, dtype)]
    return both[1:] if ret_typ == "indices" else both[:1] if ret_typ == "value" else both


@operator("sort")
def sort(x: Tensor, *, axis: int | None = -1, is_ascend: bool = True) -> list[Tensor]:
    return topk(x, axis=axis, k=0, ret_typ="value", is_ascend=is_ascend)


@operator("argsort")
def argsort(
    x: Tensor, *, axis: int | None = -1, is_ascend: bool = True, dtype: str = "float32"
) -> list[Tensor]:
    return topk(x, axis=axis, k=0, is_ascend=is_ascend, dtype=dtype)
