"""Loop states that only gather results. They become stacked outputs: a scan's states keep their size.

A step may read the last item that such a state has gathered, and how many there are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rnnc import _trace as t
from rnnc._importers import sizes
from rnnc._importers.loops import merged
from rnnc._importers.onnx import values
from rnnc._importers.onnx.model import Graph
from rnnc._importers.onnx.values import FAR, INT64, Item, ShapeChangeError, Stack, TensorList, Typed
from rnnc._ir import dims
from rnnc._trace import Tensor

_READERS = {"Gather", "SequenceAt", "SequenceLength", "Shape", "Slice"}  # those that `History` answers


@dataclass(frozen=True)
class Growth:
    """A list that gains an item at each step, or (with an `axis`) a tensor that gains a block."""

    in_front: bool
    axis: int | None = None
    gain: str = ""  # the body's name for the item or the block
    is_read: bool = False


@dataclass(frozen=True, eq=False)
class History(TensorList):
    """A growing sequence, or a tensor that grows along `axis`, where `last` has size 1."""

    last: Typed
    count: Tensor
    axis: int | None

    def holding(self, last: Tensor) -> "History":
        return replace(self, last=self.last.holding(last))

    def read(self, op: str, operands: Sequence[Item], attributes: Mapping[str, Any]) -> Item:
        """The result of an operator whose first input is this, and whose others are `operands`."""
        match op, operands:
            case "Identity", []:
                return self
            case (("Concat" | "SequenceInsert"), [Typed() as new]) if self._continues(new, attributes):
                return replace(self, last=new, count=self.count + 1)
            case "SequenceLength", []:
                return Typed(self.count, INT64)
            case "SequenceAt", [Typed() as position] if self._is_last(position):
                return self.last
            case "Shape", []:
                shape = [self.count if a == self.axis else size for a, size in enumerate(self.last.shape)]
                return Typed(t.stack(shape[attributes.get("start") : attributes.get("end")]), INT64)
            case "Gather", [Typed() as position] if self._is_along(attributes) and self._is_last(position):
                assert self.axis is not None
                return (
                    self.last if position.ndim else Typed(t.squeeze(self.last, self.axis), self.last.element)
                )
            case "Slice", [Typed(), Typed(), *_] if (kept := self._sliced(*operands)) is not None:
                return kept
        raise ShapeChangeError("a step reads more of a growing state than its last item and its length")

    def _is_along(self, attributes: Mapping[str, Any]) -> bool:
        return self.axis is None or t.axis_of(attributes.get("axis", 0), self.last.ndim) == self.axis

    def _continues(self, new: Typed, attributes: Mapping[str, Any]) -> bool:
        return new.type == self.last.type and self._is_along(attributes)

    def _is_last(self, position: Tensor) -> bool:
        if position.ndim > 1 or position.type.size != 1:
            return False
        return sizes.scalar_of(position) in (-1, sizes.scalar_of(self.count) - 1)

    def _sliced(self, starts: Item, ends: Item, axes: Item = None, steps: Item = None) -> Item:
        """For `[:]` and `[-1:]`; None for any other slice."""
        firsts, lasts, chosen, strides = (
            sizes.integers_of(x, "the slice") if isinstance(x, Typed) else []
            for x in (starts, ends, axes, steps)
        )
        if set(strides) - {1} or any(last < FAR for last in lasts):
            return None
        pairs = zip(chosen or range(len(firsts)), firsts, strict=True)
        cuts = [(t.axis_of(axis, self.last.ndim), first) for axis, first in pairs if first]
        return self.last if cuts == [(self.axis, -1)] else None if cuts else self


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
        parts = values.parts_of(start)
        if parts and isinstance(last := parts[-1], Typed):
            return History((None,), last, t.as_tensor(sum(map(values.count_of, parts))), None)
    elif start is not None and axis is not None:
        axis = t.axis_of(axis, start.ndim)
        if dims.at_least(count := start.shape[axis], 1):
            last = Typed(t.narrow(start, axis, count - 1, 1), start.element)
            return History((None,), last, t.as_tensor(count), axis)
    raise ShapeChangeError("a step reads a growing state that may be empty")


def gain(result: Item) -> Typed:
    if isinstance(result, TensorList):
        return next(part for part in result.parts if isinstance(part, Typed))
    return values.expect_tensor(result, "what a step appends")


def grown(start: Item, gains: Typed, growth: Growth) -> Item:
    gains = Typed(t.flip(gains, 0), gains.element) if growth.in_front else gains
    order = -1 if growth.in_front else 1
    if growth.axis is None:
        parts = start.parts if isinstance(start, TensorList) else ()
        return TensorList((Stack(gains), *parts) if growth.in_front else (*parts, Stack(gains)))
    blocks = [x for x in (values.expect_tensor(start, "a state"),) if x.type.size != 0]
    return Typed(t.concatenate([*blocks, merged(gains, growth.axis)][::order], growth.axis), gains.element)
