"""What each op without a body makes of its operands' facts. A rule that cannot tell gives None."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rnnc import _ops as ops
from rnnc._batching import elementwise, layouts
from rnnc._batching.facts import ROW, SAME, UNKNOWN, AbstractValue, Fact, Parts, Runs, grows_with
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Shape
from rnnc._ir.graph import AxisMap, Node

_INSPECTED = 1 << 16  # elements; a larger constant is weights, of which nothing need be known


@dataclass(frozen=True)
class Use:
    """A node with the facts of its operands. `op` and `shape`, the result's, are free of measured sizes."""

    runs: Runs
    node: Node
    op: Any
    shape: Shape
    operands: Sequence[Fact]
    in_loop: bool  # other rows may be in their padding by now
    in_padding: bool  # this row is in its padding

    @cached_property
    def _axis_map(self) -> AxisMap:
        return self.node.op.axis_map(*self.node.input_types)

    def sources(self, axis: int) -> list[tuple[Fact, int]]:
        """The operands' axes that an axis of the result runs along."""
        entry = self._axis_map[axis] or ()
        return [(fact, source) for fact, source in zip(self.operands, entry) if source is not None]

    def fact(
        self, head: AbstractValue, tail: Callable[[int, list[AbstractValue]], AbstractValue] | None = None
    ) -> Fact | None:
        """The result's fact. `tail` works out the padding along each time axis from that of the operands."""
        layout, tails = [], {}
        for axis, size in enumerate(self.shape):
            sources = self.sources(axis)
            readings = [fact.layout[source] for fact, source in sources if not fact.is_blank]
            if (parts := layouts.united(self.runs, readings or [(size,)])) is None:
                return None
            layout.append(parts)
            if tail is not None and self.runs.is_time(parts):
                tails[axis] = tail(axis, [fact.tail(source) for fact, source in sources])
        return Fact(tuple(layout), head, tails)

    def copied(self, *extra: AbstractValue, along: dict[int, AbstractValue] | None = None) -> Fact | None:
        """For ops whose every element is one of an operand's, or one of `extra`."""

        def tail(axis: int, found: list[AbstractValue]) -> AbstractValue:
            if along is not None and axis in along:
                return self.runs.moved(along[axis])
            return self.runs.moved(self.runs.joined([*found, *extra])) if found else UNKNOWN

        head = self.runs.joined([*(fact.head for fact in self.operands), *extra])
        return self.fact(self.runs.moved(head), tail)

    def computed(self, may_be_nan: bool = False) -> AbstractValue:
        """The head, for ops that read only their operands' heads."""
        heads = [fact.head for fact in self.operands]
        return AbstractValue(
            None, all(x.is_same for x in heads), may_be_nan or any(x.may_be_nan for x in heads)
        )

    def is_simple(self, parts: Parts) -> bool:
        """Whether a row's own elements come first along an axis that was merged from `parts`."""
        return self.runs.is_fixed(*parts) or self.runs.is_time(parts)


def _constant(use: Use) -> Fact | None:
    if use.op.is_opaque or not 0 < use.op.size <= _INSPECTED:
        return use.fact(SAME)
    array, runs = use.op.array, use.runs
    low, high = (elementwise.constant(end.item()) for end in (array.min(), array.max()))
    if low == high:
        return use.fact(runs.known(low))
    return use.fact(runs.known(runs.between(int(low), int(high))) if array.dtype.kind == "i" else SAME)


def _size(use: Use) -> Fact | None:
    return use.fact(use.runs.known(use.op.size))


def _iota(use: Use) -> Fact | None:
    runs, count = use.runs, use.op.count
    if runs.has_batch(count):
        return use.fact(runs.known(ROW)) if count == runs.batch else None
    end = runs.alone(count)
    return use.fact(runs.known(runs.between(0, end - 1)), lambda *_: AbstractValue(runs.between(end, None)))


def _elementwise(use: Use) -> Fact | None:
    def apply(found: Sequence[AbstractValue], in_padding: bool) -> AbstractValue:
        return elementwise.apply(use.runs, use.op.function, use.node.input_types[-1].dtype, found, in_padding)

    head = apply([fact.head for fact in use.operands], use.in_padding)
    return use.fact(head, lambda _, found: apply(found, True))


def _broadcast(use: Use) -> Fact | None:
    stretched = [axis for axis in range(len(use.shape)) if not use.sources(axis)]
    return use.copied(along=dict.fromkeys(stretched, use.operands[0].head))


def _reshape(use: Use) -> Fact | None:
    (x,), runs = use.operands, use.runs
    if (layout := layouts.regrouped(runs, x.layout, use.shape)) is None:
        return None
    tails = {
        axis: runs.moved(x.tail(source))
        for axis, parts in enumerate(layout)
        for _, source in use.sources(axis)
        if runs.is_time(parts)
    }
    return Fact(layout, runs.moved(x.head), tails)


def _slice(use: Use) -> Fact | None:
    (x,), op, runs = use.operands, use.op, use.runs
    parts = x.layout[op.axis]
    if not use.is_simple(parts) or not runs.is_fixed(op.start) or runs.has_batch(op.count):
        return None
    following = op.start + runs.alone(op.count) * op.step
    reaches_tail = op.step > 0 and runs.at_least(following, runs.alone(parts[0]))
    return use.copied(along={op.axis: x.tail(op.axis) if reaches_tail else UNKNOWN})


def _window(use: Use) -> Fact | None:
    fits = use.is_simple(use.operands[0].layout[use.op.axis]) and use.runs.is_fixed(use.op.size)
    return use.copied() if fits else None


def _concat(use: Use) -> Fact | None:
    axis, (*first, last) = use.op.axis, use.operands
    if all(use.runs.is_fixed(*fact.layout[axis]) for fact in first) and use.is_simple(last.layout[axis]):
        return use.copied(along={axis: last.tail(axis)})
    return None


def _pad(use: Use) -> Fact | None:
    """Where the lone run pads the end of time, the batch has its tail, which must then hold the same."""
    (x,), op, runs = use.operands, use.op, use.runs
    fill = runs.known(elementwise.constant(op.value))
    padded = [axis for axis, widths in enumerate(zip(op.before, op.after)) if widths != (0, 0)]
    extended = [axis for axis in padded if runs.is_time(x.layout[axis]) and op.after[axis] != 0]
    others = [op.after[axis] for axis in padded if axis not in extended]
    if not all(use.is_simple(x.layout[axis]) for axis in padded) or not runs.is_fixed(*op.before, *others):
        return None
    if not extended:
        return use.copied(fill, along={axis: runs.joined([x.tail(axis), fill]) for axis in padded})
    axis = extended[0]
    if len(extended) > 1 or runs.has_batch(op.after[axis]) or x.tail(axis).value != fill.value:
        return None
    fill = replace(fill, may_be_nan=x.tail(axis).may_be_nan)
    return use.copied(fill, along=dict.fromkeys(range(len(use.shape)), UNKNOWN) | {axis: fill})


def _reduce(use: Use) -> Fact | None:
    (x,), op, runs = use.operands, use.op, use.runs
    if x.layout == ((runs.batch,),) and op.axes:
        return _over_rows(use, x.head.value)
    timed = [axis for axis in op.axes if not runs.is_fixed(*x.layout[axis])]
    count = runs.alone(dims.product(size for axis in op.axes for size in x.layout[axis]))
    if not timed:
        return use.fact(_folded(use, x.head, count), lambda _, found: _folded(use, found[0], count))
    if len(timed) > 1 or not runs.is_time(x.layout[timed[0]]):
        return None
    tail, head = x.tail(timed[0]), _folded(use, x.head, count)
    is_neutral = tail.value == op.neutral(use.node.input_types[0].dtype)
    if op.function in ("max", "min") and isinstance(tail.value, Dim) and isinstance(head.value, Dim):
        high, low = (head.value, tail.value) if op.function == "max" else (tail.value, head.value)
        is_neutral = is_neutral or runs.at_least(high, low)
    return use.fact(replace(head, may_be_nan=head.may_be_nan or tail.may_be_nan)) if is_neutral else None


def _over_rows(use: Use, value: Dim | float | None) -> Fact | None:
    """The longest row has no padding, so the greatest length is the size of the time axis."""
    runs = use.runs
    if use.op.function != "max" or use.in_loop or not isinstance(value, Dim) or runs.stand_ins(value):
        return None
    if not runs.is_fixed(value) or not grows_with(value, runs.length):
        return None
    return use.fact(
        runs.known(dims.substitute(value, {} if runs.time is None else {str(runs.length): runs.time}))
    )


def _folded(use: Use, abstract: AbstractValue, count: Dim) -> AbstractValue:
    runs, value, function = use.runs, abstract.value, use.op.function
    unknown = AbstractValue(None, abstract.is_same, abstract.may_be_nan)
    if function in ("max", "min"):
        is_one_of_them = runs.at_least(count, 1) and (abstract.is_same or not runs.stand_ins(value))
        return runs.moved(abstract) if is_one_of_them else unknown
    if function != "add" or not isinstance(value, Dim):
        return unknown
    if not runs.stand_ins(value):
        is_exact = not use.node.input_types[0].dtype.is_float or value in (0, 1)
        return runs.known(value * count, abstract.may_be_nan) if is_exact else unknown
    counts_truths = abstract.is_same and runs.is_within(value, 0, 1)
    return runs.known(runs.between(0, count)) if counts_truths else unknown


def _contract(use: Use) -> Fact | None:
    (a, b), op, runs = use.operands, use.op, use.runs
    pairs = [(len(a.layout) - op.depth + index, op.batch + index) for index in range(op.depth)]
    timed = [(left, right) for left, right in pairs if not runs.is_fixed(*a.layout[left])]
    if not timed:
        return use.fact(use.computed())
    left, right = timed[0]
    if len(timed) > 1 or not (runs.is_time(a.layout[left]) and runs.is_time(b.layout[right])):
        return None
    return use.fact(use.computed(may_be_nan=True)) if 0 in (a.tail(left).value, b.tail(right).value) else None


def _take(use: Use) -> Fact | None:
    (x, positions), runs = use.operands, use.runs
    parts, position = x.layout[use.op.axis], positions.head.value
    if runs.is_fixed(*parts):
        head = use.computed()
    elif isinstance(position, Dim) and layouts.stays_in_head(runs, parts, position):
        head = AbstractValue(None, x.head.is_same, x.head.may_be_nan)
    else:
        return None

    def tail(axis: int, found: list[AbstractValue]) -> AbstractValue:
        if 0 <= axis - use.op.axis < len(positions.layout):
            return _looked_up(use, found[0].value)
        return runs.moved(found[0]) if runs.is_fixed(*parts) else UNKNOWN

    return use.fact(head, tail)


def _looked_up(use: Use, position: Dim | float | None) -> AbstractValue:
    """An embedding's row for the padding id is often all zeros."""
    table = use.node.inputs[0].node
    if table and isinstance(table.op, ops.Constant) and not table.op.is_opaque and isinstance(position, int):
        row = table.op.array.take(position, use.op.axis, mode="clip")
        if row.size and row.min() == row.max() and math.isfinite(row.min()):
            return AbstractValue(elementwise.constant(row.min().item()))
    return UNKNOWN


def _scatter(use: Use) -> Fact | None:
    is_fixed = all(use.runs.is_fixed(*fact.layout[0]) for fact in use.operands)
    return use.fact(use.computed()) if is_fixed else None


RULES: dict[type, Callable[[Use], Fact | None]] = {
    ops.Broadcast: _broadcast,
    ops.Concat: _concat,
    ops.Constant: _constant,
    ops.Contract: _contract,
    ops.Elementwise: _elementwise,
    ops.Iota: _iota,
    ops.Pad: _pad,
    ops.Reduce: _reduce,
    ops.Reshape: _reshape,
    ops.Scatter: _scatter,
    ops.Size: _size,
    ops.Slice: _slice,
    ops.Take: _take,
    ops.Transpose: Use.copied,
    ops.Window: _window,
}
