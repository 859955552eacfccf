"""Loop states that only gather results. They become stacked outputs: a scan's states keep their size."""

from dataclasses import dataclass

from rnnc import _trace as t
from rnnc._importers.loops import merged
from rnnc._importers.onnx.history import History
from rnnc._importers.onnx.model import Graph
from rnnc._importers.onnx.values import (
    Item,
    ShapeChangeError,
    Stack,
    TensorList,
    Typed,
    count_of,
    expect_tensor,
    parts_of,
)
from rnnc._ir import dims

_READERS = {"Gather", "SequenceAt", "SequenceLength", "Shape", "Slice"}  # those that `History` answers


@dataclass(frozen=True)
class Growth:
    """A list that gains an item at each step, or (with an `axis`) a tensor that gains a block."""

    in_front: bool
    axis: int | None = None
    gain: str = ""  # the body's name for the item or the block
    is_read: bool = False


def _origin(body: Graph, name: str) -> str:
    while (node := body.makers.get(name)) is not None and node.key == "Identity":
        name = node.inputs[0]
    return name


def passes_on(body: Graph, index: int) -> bool:
    return _origin(body, body.outputs[index + 1]) == body.inputs[index + 2]


def growth_of(body: Graph, index: int) -> Growth | None:
    """For a state to which one node adds, if the body looks at no more than its end and its length."""
    state, result = body.inputs[index + 2], _origin(body, body.outputs[index + 1])
    node, given = body.makers.get(result), [_origin(body, name) for name in body.outputs]
    if node is None or node.key not in ("Concat", "SequenceInsert") or len(node.inputs) != 2:
        return None
    joined = [_origin(body, name) for name in node.inputs]
    if joined.count(state) != 1 or state in given or given.count(result) != 1:
        return None
    others = [other for other in body.live if other.key != "Identity" and other is not node]
    readers = {x.key for x in others if {state, result} & {_origin(body, name) for name in x.reads}}
    in_front = joined[1] == state
    if not readers <= _READERS or (in_front and readers):
        return None
    axis = node.attributes["axis"] if node.key == "Concat" else None
    return Growth(in_front, axis, node.inputs[0 if in_front else 1], is_read=bool(readers))


def history_of(start: Item, axis: int | None) -> History:
    """The state before the first step."""
    if isinstance(start, TensorList):
        parts = parts_of(start)
        if parts and isinstance(last := parts[-1], Typed):
            return History((None,), last, t.as_tensor(sum(map(count_of, parts))), None)
    elif start is not None and axis is not None:
        axis = t.axis_of(axis, start.ndim)
        if dims.at_least(count := start.shape[axis], 1):
            last = Typed(t.narrow(start, axis, count - 1, 1), start.element)
            return History((None,), last, t.as_tensor(count), axis)
    raise ShapeChangeError("a step reads a growing state that may be empty")


def gain(result: Item) -> Typed:
    if isinstance(result, TensorList):
        return next(part for part in result.parts if isinstance(part, Typed))
    return expect_tensor(result, "what a step appends")


def grown(start: Item, gains: Typed, growth: Growth) -> Item:
    gains = Typed(t.flip(gains, 0), gains.element) if growth.in_front else gains
    order = -1 if growth.in_front else 1
    if growth.axis is None:
        parts = start.parts if isinstance(start, TensorList) else ()
        return TensorList((Stack(gains), *parts) if growth.in_front else (*parts, Stack(gains)))
    blocks = [x for x in (expect_tensor(start, "a state"),) if x.type.size != 0]
    return Typed(t.concatenate([*blocks, merged(gains, growth.axis)][::order], growth.axis), gains.element)
