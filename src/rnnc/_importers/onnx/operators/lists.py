"""Sequences of tensors and optionals. They exist only while compiling."""

from dataclasses import replace

from rnnc import _trace as t
from rnnc._errors import FormatError, UnsupportedError
from rnnc._importers import sizes
from rnnc._importers.loops import merged
from rnnc._importers.onnx.model import Graph
from rnnc._importers.onnx.operators.indexing import gather
from rnnc._importers.onnx.registry import operator
from rnnc._importers.onnx.scope import Call
from rnnc._importers.onnx.values import (
    INT64,
    Item,
    Stack,
    TensorList,
    Typed,
    count_of,
    expect_tensor,
    parts_of,
)
from rnnc._importers.operators import result_count
from rnnc._importers.symbolic import is_pure
from rnnc._ir import dims
from rnnc._ops.rules import replaced
from rnnc._trace import Tensor


@operator("Identity", "OptionalGetElement", takes_lists=True)
def identity(x: Item = None) -> Item:
    return x


@operator("Optional", takes_lists=True)
def optional(x: Item = None, *, type: object = None) -> Item:
    return x


@operator("OptionalHasElement", takes_lists=True)
def has_element(x: Item = None) -> Tensor:
    return t.as_tensor(x is not None)


@operator("SequenceEmpty")
def empty(*, dtype: int | None = None) -> TensorList:
    """The items bring their own type."""
    return TensorList(())


@operator("SequenceConstruct")
def construct(*items: Typed) -> TensorList:
    return TensorList(items)


@operator("SplitToSequence")
def split(x: Typed, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> TensorList:
    axis = t.axis_of(axis, x.ndim)
    size = x.shape[axis]
    if split is not None and split.ndim:
        widths = sizes.sizes_of(split, "the sizes of the parts")
        if split.known is None or not (split.known == 1).all():
            return TensorList(tuple(Typed(part, x.element) for part in t.split(x, widths, axis)))
        x = x.holding(t.with_shape(x, replaced(x.shape, axis, len(widths)), "it is split"))
    width = 1 if split is None or split.ndim else sizes.size_of(split, "the size of a part")
    # The specification ignores `keepdims` beside a size. ONNX Runtime does not, and PyTorch relies on that.
    if width == 1 and not keepdims and (split is None or not split.ndim):
        return TensorList((Stack(Typed(t.moveaxis(x, axis, 0), x.element)),))
    count = size // width
    rest = size - count * width
    if not isinstance(rest, int) and t.hint(rest) is None:
        t.require_equal(rest, 0, "the axis is split into equal parts")
    whole = t.reshape(t.narrow(x, axis, 0, count * width), replaced(x.shape, axis, count, width))
    parts: list[Typed | Stack] = [Stack(Typed(t.moveaxis(whole, axis, 0), x.element))]
    if t.hint(rest) is not None and t.decide(rest, 1, "a shorter part is left over"):
        parts.append(Typed(t.narrow(x, axis, count * width, rest), x.element))
    return TensorList(tuple(parts))


@operator("SequenceLength", takes_lists=True)
def length(items: TensorList) -> Tensor:
    return Typed(sum(map(count_of, parts_of(items))), INT64)


@operator("SequenceAt", takes_lists=True)
def item_at(call: Call, items: TensorList, position: Tensor) -> Tensor:
    parts, index = parts_of(items), sizes.scalar_of(position)
    if isinstance(index, int):
        skipped = index if index >= 0 else -1 - index
        for part in parts if index >= 0 else reversed(parts):
            if dims.at_least(skipped, count_of(part)):
                skipped = dims.evaluate(skipped - count_of(part), {})
            elif isinstance(part, Typed):
                return part
            elif len(parts) == 1 or dims.at_least(count_of(part), skipped + 1):
                return Typed(part.items[skipped if index >= 0 else -1 - skipped], part.items.element)
            else:
                break
    whole = _joined(parts, 0, new_axis=True)
    return Typed(gather(call, whole, t.reshape(position, ())), whole.element)


@operator("SequenceInsert", takes_lists=True)
def insert(items: TensorList, x: Typed, position: Tensor | None = None) -> TensorList:
    index = None if position is None else sizes.scalar_of(position)
    if index is None or index == 0:
        return TensorList((*items.parts, x) if index is None else (x, *items.parts))
    if is_pure(index) and index == sum(map(count_of, parts_of(items))):
        return TensorList((*items.parts, x))
    listed = _listed(items)
    listed.insert(_checked(position, len(listed), len(listed)), x)
    return TensorList(tuple(listed))


@operator("SequenceErase", takes_lists=True)
def erase(items: TensorList, position: Tensor | None = None) -> TensorList:
    listed = _listed(items)
    del listed[_checked(position, len(listed), len(listed) - 1)]
    return TensorList(tuple(listed))


@operator("SequenceMap", takes_lists=True, note="over a fixed number of items")
def map_items(call: Call, first: TensorList, *others: Typed | TensorList, body: Graph) -> list[TensorList]:
    leading = _listed(first)
    columns = [_listed(x) if isinstance(x, TensorList) else [x] * len(leading) for x in others]
    scope = replace(call.scope, step=None)
    rows = [scope.run_body(body, row) for row in zip(leading, *columns, strict=True)]
    return [
        TensorList(tuple(expect_tensor(row[i], "an item") for row in rows)) for i in range(len(body.outputs))
    ]


@operator("ConcatFromSequence", takes_lists=True)
def concatenate(items: TensorList, *, axis: int, new_axis: int = 0) -> Tensor:
    return _joined(parts_of(items), axis, bool(new_axis))


def _joined(parts: list[Typed | Stack], axis: int, new_axis: bool) -> Typed:
    def block(part: Typed | Stack) -> Tensor:
        if isinstance(part, Stack):
            return t.moveaxis(part.items, 0, axis) if new_axis else merged(part.items, axis)
        return t.expand_dims(part, axis) if new_axis else part

    if not parts:
        raise UnsupportedError("it joins an empty sequence, which has no shape; put an item in it first")
    first = parts[0].items if isinstance(parts[0], Stack) else parts[0]
    return Typed(t.concatenate([block(part) for part in parts], axis), first.element)


def _listed(items: TensorList) -> list[Typed]:
    listed = []
    for part in parts_of(items):
        if isinstance(part, Stack):
            count = result_count(t.fix(count_of(part), "a sequence is changed item by item"))
            listed += [Typed(part.items[index], part.items.element) for index in range(count)]
        else:
            listed.append(part)
    return listed


def _checked(position: Tensor | None, count: int, last: int) -> int:
    index = last if position is None else sizes.integer_of(position, "the position")
    if not -count <= index <= last or last < 0:
        raise FormatError(f"position {index} is outside a sequence of {count} items")
    return index
