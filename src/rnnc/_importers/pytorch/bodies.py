"""One symbolic step of a loop, and the scan that it becomes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce

from rnnc import _trace as t
from rnnc._importers.gradients import OWN_GRADIENT
from rnnc._importers.pytorch.sameness import first_difference
from rnnc._importers.pytorch.scopes import InnerBuilder, Scope, padded, scope
from rnnc._importers.pytorch.session import refusal, session
from rnnc._importers.weights import are_kept_apart
from rnnc._ir import dims
from rnnc._ir.dims import Atom, Call, Dim
from rnnc._ir.graph import IllTypedError, Node, Op, Value
from rnnc._ops import Composite, Measure, Slice, Transpose
from rnnc._ops.rules import replaced
from rnnc._trace import Tensor
from rnnc._trace.builder import current_source
from rnnc._trace.loops import Carry, ScanBuilder, Stack

STEP_PREFIX = "_step"
_ENDLESS = 1 << 40  # steps


class _StepBuilder(InnerBuilder):
    """Whatever does not depend on the step is built outside it. That is how x[t] is known for a sequence."""

    owner: Body

    def emit(self, op: Op, *operands: Value) -> tuple[Value, ...]:
        body = self.owner
        may_fail_early = op.has_effect and not op.measures and not body.surely_runs
        if may_fail_early or any(map(self.owns, operands)) or any(x.name in body.limits for x in op.symbols):
            return super().emit(op, *operands)
        with body.outer.entered():
            if body.count is None or body.surely_runs or self._fits_any_call(op, operands):
                return body.outer.builder.emit(op, *operands)
        with self.sizes.conditional():
            return super().emit(op, *operands)

    def _fits_any_call(self, op: Op, operands: Sequence[Value]) -> bool:
        """A call in which no step runs need not have the sizes that a step would."""
        guards = op.guards(*(x.type for x in operands))
        return all(x.exact or x.verdict or self.sizes.shows(x.left - x.right) for x in guards)


@dataclass(frozen=True)
class _Item:
    source: Value
    axis: int
    start: Dim
    stride: int
    is_chunk: bool = False  # each step takes `stride` rows, not one


class Body(Scope):
    """`count` is None for as long as nothing limits the steps."""

    def __init__(self, count: Dim | None = None, stops: bool = False) -> None:
        self.outer = outer = scope()
        super().__init__(_StepBuilder(self, outer.builder), outer, session().tick())
        self.step = outer.builder.sizes.fresh(STEP_PREFIX, 0)
        self._first_heap, self._first_facts = session().heap.fork(), outer.facts
        self.count: Dim | None = None
        self.stops = stops  # it may exit early
        self.ends: list[Dim] = []  # margins that fall with each step; the scan ends before one is negative
        self.surely_runs = False
        # What a loop of the model's allows: to end the scan before the loop ends, to run its first steps
        # alone, and to take an exit that is the same at every step as not taken.
        self.may_end = self.may_peel = self.may_guess = self.has_guessed = False
        self.questions = 0  # see `conditions.goes_on`
        self.gathers = False  # a list or a tensor grows with the steps
        self.may_absorb = True
        self.absorbed = 0  # 1 if the scan also does the step before its first
        self.rewrites: list[Callable[[Op, Sequence[Value]], Tensor | None]] = []
        self.scan, self._reverse, self._source = ScanBuilder(self.builder), False, current_source()
        self._peeled: dict[Carry | Stack, Tensor | None] = {}  # as the step that was run alone left each
        with self.entered():
            self.builder.emit(Measure(self.step, 0), self.scan.counter.value)  # `close` knows the limit
        self._limit_steps(dims.ROOM)
        session().measurer.formulas[self.scan.counter.value] = self.step
        if count is not None:
            self.end_before(count - 1 - self.step)

    @contextmanager
    def beforehand(self) -> Iterator[None]:
        """For a look at objects as they were before the loop.

        What the step has required of the sizes is left out, since another pass will begin without it.
        """
        later, self.outer.facts = self.outer.facts, self._first_facts
        try:
            with session().looking_at(self._first_heap), self.outer.entered():
                yield
        finally:
            self.outer.facts = later

    def end_before(self, margin: Dim) -> None:
        """Keeps the scan to the steps at which `margin` is not negative."""
        facts, fall = self.outer.facts, -self.stride(margin)
        count = self.at(margin, 0) // fall + 1
        count = count if facts.proves(count) else dims.maximum(count, 0)
        self.count = count if self.count is None else facts.simplified(dims.minimum(self.count, count))
        self.ends.append(margin)
        for inner in {self, *(x for x in scope().chain() if x.born > self.born)}:
            inner.facts = inner.facts.assuming(margin)
        self._limit_steps(dims.maximum(self.count - 1, 0))
        self.surely_runs = facts.proves(self.count - 1)

    def _limit_steps(self, limit: Dim) -> None:
        self.limits[str(self.step)] = self.builder.sizes.limits[str(self.step)] = limit

    def home(self, x: Tensor, limit: Dim) -> Scope:
        return self if self.builder.owns(x.value) or self.defines(limit) else self.outer.home(x, limit)

    def rewritten(self, op: Op, operands: Sequence[Value]) -> Tensor | None:
        for rewrite in self.rewrites:
            if (found := rewrite(op, operands)) is not None:
                return found
        return super().rewritten(op, operands)

    def at(self, dim: Dim, step: Dim) -> Dim:
        return dims.substitute(dim, {str(self.step): step})

    def stride(self, dim: Dim) -> Dim:
        return self.at(dim, self.step + 1) - dim

    def moves_evenly(self, dim: Dim) -> bool:
        """Whether `dim` is a start and a stride that are both known before the loop."""
        inner = [x for x in scope().chain() if x.born >= self.born]
        return not any(x.defines(self.at(dim, 0), self.stride(dim)) for x in inner)

    def item(self, x: Tensor, axis: int, start: Dim, stride: int, is_chunk: bool = False) -> Tensor:
        key = _Item(x.value, axis, start, stride, is_chunk)
        shape = replaced(x.shape, axis, stride) if is_chunk else replaced(x.shape, axis)
        return self.scan.item(key, x.type.with_shape(shape), partial(self._sequence, key))

    def carry(self, initial: Tensor, blank: bool = False) -> Carry:
        """The initial value of a `blank` carry means nothing."""
        carry = self.scan.carry(initial)
        self._peeled[carry] = None if blank else initial
        return carry

    def result(self, inner: Tensor, peeled: Tensor | None = None) -> Stack:
        """`peeled` is the same result of the step before the loop, if that was run alone."""
        stack = self.scan.stack(padded(inner, [*map(self.bound, inner.shape)]))
        self._peeled[stack] = peeled
        return stack

    def close(self, going: Carry | None = None, may_absorb: bool = False) -> None:
        """Emits the scan, and fills in the final carries and the stacked results. Call it from outside."""
        with self.entered():
            carries, step = self.scan.needed()
        if measure := next((x for x in step.nodes if self._measures_step(x)), None):
            measure.op = Measure(self.step, self.limits[str(self.step)])
        # A gradient saves something of each step.
        needs_room = measure is not None or bool(self.scan.stacks) or self.gathers or are_kept_apart()
        self.length = self.count if self.count is not None else dims.ROOM if needs_room else _ENDLESS
        items = [key for key, x in self.scan.items.items() if step.use_count(x.value)]
        with t.layer(self._source):
            if may_absorb and self.may_absorb and not step.use_count(self.scan.counter.value):
                self._absorb_peeled(carries, step.outputs)
            self._reverse = bool(items) and all(key.stride < 0 for key in items) and going is None
            self.scan.finish(self.length + self.absorbed, reverse=self._reverse, only_while=going)
            for stack, y in zip(self.scan.stacks, step.outputs[len(carries) :]):
                stacked = self.scan.sequences.get(y, stack.stacked)  # as in zip(*outputs)
                stack.stacked = flipped(stacked) if self._reverse else stacked

    def _measures_step(self, node: Node) -> bool:
        return isinstance(node.op, Measure) and node.op.size == self.step

    def _sequence(self, key: _Item, count: Dim) -> Tensor:
        x, start, stride = Tensor(key.source), key.start - self.absorbed * key.stride, key.stride
        if key.is_chunk:
            whole = t.narrow(x, key.axis, start, count * stride)
            return t.moveaxis(t.reshape(whole, replaced(x.shape, key.axis, count, stride)), key.axis, 0)
        if self._reverse:
            start, stride = start + (count - 1) * stride, -stride
        return t.narrow(t.moveaxis(x, key.axis, 0), 0, start, count, stride)

    def _absorb_peeled(self, carries: list[Carry], outputs: tuple[Value, ...]) -> None:
        """If the step that was run alone is this step on some state, such as zeros for None, start there."""
        results = [self._peeled[stack] for stack in self.scan.stacks]
        if any(result is None for result in results):
            return
        twins = {inner: outer for outer, inner in self.builder.captures.items()}
        for key, item in self.scan.items.items():
            x, start = Tensor(key.source), key.start - key.stride
            if not self.outer.facts.proves(start) or not self.outer.facts.proves(
                x.shape[key.axis] - start - 1
            ):
                return
            try:
                rows = t.narrow(x, key.axis, start, key.stride if key.is_chunk else 1)
            except IllTypedError:
                return
            twins[item.value] = (rows if key.is_chunk else t.squeeze(rows, key.axis)).value
        pairs = zip(outputs, [self._peeled[carry] for carry in carries] + results)
        pending = [(inner, outer.value) for inner, outer in pairs if outer is not None]
        while pending:
            inner, outer = pending.pop()
            outer = self.originals.get(outer, outer)
            is_new, twin = inner not in twins, twins.setdefault(inner, outer)
            if self.originals.get(twin, twin) is not outer or inner.type != outer.type:
                return
            if is_new and inner.node is not None:
                if outer.node is None or not _same_op(inner.node.op, outer.node.op):
                    return
                if inner.node.outputs.index(inner) != outer.node.outputs.index(outer):
                    return
                if len(inner.node.inputs) != len(outer.node.inputs):
                    return
                pending += zip(inner.node.inputs, outer.node.inputs)
        for carry in carries:
            carry.initial = Tensor(twins.get(carry.inner.value, carry.initial.value))
        self.absorbed = 1


def _same_op(a: Op, b: Op) -> bool:
    if isinstance(a, Composite) and isinstance(b, Composite):
        if a.name == OWN_GRADIENT and first_difference(a.body, b.body) is not None:
            return False  # only the body says which backward it has
        return (a.name, a.operands, a.attributes) == (b.name, b.operands, b.attributes)
    return a == b


def bodies() -> list[Body]:
    """The loops that are running as scans, innermost first."""
    return [x for x in scope().chain() if isinstance(x, Body)]


def varies(dim: Dim) -> bool:
    return any(item.name.startswith(STEP_PREFIX) for item in dims.symbols(dim))


def loop_of(dim: Dim) -> Body | None:
    """The innermost running loop whose step `dim` mentions."""
    return next((body for body in bodies() if body.step.symbols <= dims.symbols(dim)), None)


def as_scalar(dim: Dim) -> Tensor:
    """A size as a tensor. A step enters as its counter, so the graph needs its symbol only for shapes."""
    if not varies(dim):
        return t.as_tensor(dim)
    parts = []
    for monomial, factor in dims.terms(dim):
        factors: list[t.Operand] = [
            *map(_atom_as_scalar, monomial),
            *([factor] if factor != 1 or not monomial else []),
        ]
        parts.append(t.as_tensor(reduce(operator.mul, factors)))
    result = sum(parts[1:], parts[0])
    session().measurer.formulas[result.value] = dim
    return result


def _atom_as_scalar(atom: Atom) -> Tensor:
    dim = dims.from_atom(atom)
    if not varies(dim):
        return t.as_tensor(dim)
    if isinstance(atom, Call):
        function = {"floordiv": t.floor_divide, "min": t.minimum, "max": t.maximum}[atom.function]
        return function(as_scalar(atom.left), as_scalar(atom.right))
    if (body := loop_of(dim)) is None:
        raise refusal("a number from one step of a loop is used outside it; return it from the loop")
    return body.scan.counter


def flipped(x: Tensor, axis: int = 0) -> Tensor:
    """Reversed along `axis`, undoing an earlier reversal where there is one."""
    node, size = x.value.node, x.shape[axis]
    if node is not None and node.op == Slice(axis, size - 1, size, -1) and node.inputs[0].type == x.type:
        return Tensor(node.inputs[0])
    if node is not None and isinstance(node.op, Transpose):
        return t.transpose(flipped(Tensor(node.inputs[0]), node.op.order[axis]), node.op.order)
    return t.flip(x, axis)
