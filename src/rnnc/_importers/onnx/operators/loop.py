"""Loop, as a scan.

The body first gets a dry run to learn its form: which states are constants, counters or growing lists, which
tensors it walks along, and whether its condition is a count in disguise. What is left becomes the scan.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from rnnc import _trace as t
from rnnc._errors import FormatError, UnsupportedError
from rnnc._importers import sizes
from rnnc._importers.onnx.history import History
from rnnc._importers.onnx.model import Graph
from rnnc._importers.onnx.operators.growth import (
    Growth,
    appending,
    concatenation,
    gain,
    grown,
    history_of,
    passes_on,
)
from rnnc._importers.onnx.registry import operator
from rnnc._importers.onnx.scope import Call, Scope
from rnnc._importers.onnx.values import BOOL, INT64, Item, ShapeChangeError, TensorList, Typed, expect_tensor
from rnnc._importers.symbolic import Comparison, Condition, conjuncts, is_pure
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Value
from rnnc._ir.types import TensorType
from rnnc._ops.rules import replaced
from rnnc._trace import Tensor
from rnnc._trace.builder import current

_ENDLESS = 2**31 - 1  # files write "no limit" as the largest int32 or int64
_MOST_STEPS = 4096  # the room kept for the results of a loop whose limit comes with each call
_MOST_UNROLLED = 256

# An outer tensor that each step reads one slice of: the tensor, the axis, the first position, the stride.
Walk: TypeAlias = tuple[Value, int, Dim, int]


@dataclass(frozen=True)
class Step:
    """What one trace of the body gave."""

    condition: Tensor
    carried: list[Typed]
    stacked: list[Typed]  # the gains of the growing states, then the loop's scan outputs


@dataclass
class Loop:
    """Each state's index is in one of `carried`, `strides` and `growths`, or else the state never changes.

    A growing state that the body reads is in `histories`, and its last item is also carried.
    """

    scope: Scope
    body: Graph
    states: list[Item]
    first: int  # the number of the first step
    counter: Expr = field(default_factory=lambda: sizes.evaluator().unknown(low=0))
    carried: list[int] = field(default_factory=list)
    strides: dict[int, Dim] = field(default_factory=dict)
    growths: dict[int, Growth] = field(default_factory=dict)
    histories: dict[int, History] = field(default_factory=dict)
    walks: list[Walk] = field(default_factory=list)

    def run(self, limit: Tensor | None, proceed: Tensor) -> list[Item]:
        self._classify()
        with sizes.dry_run() as builder:
            number = builder.input(TensorType(t.INT, ()))
            trial = self._dry_run(Tensor(number))
            kept = [builder.adopt(y.value) for y in trial.carried + trial.stacked]
            needs_number = builder.finish([], kept).use_count(number) > 0
            terms = list(conjuncts(sizes.scalar_of(trial.condition)))
        bounds = [bound for term in terms if (bound := self._bound(term)) is not None]
        counted = len(bounds) == len(terms) and sizes.scalar_of(proceed) is True
        most = _ENDLESS if limit is None else sizes.scalar_of(limit)
        if not is_pure(most):
            counted = False
            if limit is not None and not terms and not bounds:
                bounds = self._bound_by_walks(limit)
        elif not dims.at_least(most, _ENDLESS - self.first):
            bounds.append(dims.maximum(most, 0))
        capped = not bounds and bool(trial.stacked)
        if capped and not is_pure(most) and limit is not None:
            bounds = [t.measure(limit, _MOST_STEPS, "limit")]
        elif capped and any(map(self._counts_to_data, terms)):
            bounds = [_MOST_STEPS]
        elif not bounds and (counted or capped):
            raise UnsupportedError("nothing bounds its number of steps; give it a trip count")
        length: Dim = bounds[0] if bounds else _ENDLESS
        for bound in bounds:
            length = dims.minimum(length, bound)
        wanted, self.walks = self.walks, [walk for walk in self.walks if _stays_inside(walk, length, counted)]
        if counted:
            return self._counted(length, needs_number or self.walks != wanted)
        return self._until_exit(length, limit, proceed, capped)

    def _classify(self) -> None:
        for index, start in enumerate(self.states):
            if (appender := appending(self.body, index)) is not None:
                self.histories[index] = history_of(start, appender)
                self.growths[index] = Growth(False, self.histories[index].axis)
                self.carried.append(index)
        try:
            self._classify_others()
        except UnsupportedError as error:
            if not self.histories:
                raise
            raise ShapeChangeError(str(error)) from None  # unrolled steps may still get through

    def _classify_others(self) -> None:
        with sizes.dry_run() as builder:
            blanks: list[Item] = [
                Typed(Tensor(builder.input(x.type)), x.element)
                if isinstance(x, Typed)
                else TensorList((None,))
                for x in self.states
            ]
            for index, state in enumerate(self.states):
                if (history := self.histories.get(index)) is not None:
                    last, count = (Tensor(builder.input(x.type)) for x in (history.last, history.count))
                    blanks[index] = replace(history, last=Typed(last, history.last.element), count=count)
                elif passes_on(self.body, index):  # as tf2onnx hands in weights, limits and strides
                    blanks[index] = state
                elif state is None:
                    raise ShapeChangeError("a step fills an optional state that starts empty")
                elif isinstance(state, Typed) and (found := concatenation(self.body, index)):
                    self.growths[index] = Growth(
                        found.inputs[1] == self.body.inputs[index + 2], found.attributes["axis"]
                    )
            results = self._trace(self.scope, Tensor(builder.input(TensorType(t.INT, ()))), blanks)[1:]
            for index, (old, new) in enumerate(zip(blanks, results)):
                if isinstance(old, History) and expect_tensor(new, "an item").type != old.last.type:
                    raise ShapeChangeError("a step must add one item like the last to a state that it reads")
                if index in self.growths or new is old or passes_on(self.body, index):
                    continue
                if isinstance(old, Typed) and isinstance(new, Typed):
                    self._classify_tensor(index, old, new)
                elif isinstance(new, TensorList) and [type(part) for part in new.parts] in (
                    [type(None), Typed],
                    [Typed, type(None)],
                ):
                    self.growths[index] = Growth(in_front=new.parts[0] is not None)
                else:
                    raise ShapeChangeError(
                        "a step must add exactly one item, at one end, to each sequence that it changes"
                    )

    def _classify_tensor(self, index: int, old: Typed, new: Typed) -> None:
        if new.value is old.value:
            return
        pairs = list(zip(old.shape, new.shape))
        if old.ndim != new.ndim or any(a != b and (a == 1 or dims.equal(a, b) is False) for a, b in pairs):
            name = self.body.inputs[index + 2]
            raise ShapeChangeError(f"a step changes the state {name!r} from {old.type} to {new.type}")
        if old.dtype == new.dtype == t.INT and old.type.size == 1:
            stride = sizes.scalar_of(new) - sizes.scalar_of(old)
            if is_pure(stride):
                self.strides[index] = stride
                return
        self.carried.append(index)

    def _trace(self, scope: Scope, number: Tensor, states: Sequence[Item]) -> list[Item]:
        """The body's results, with the block that a growing tensor gains in place of that tensor."""
        outputs = list(self.body.outputs)
        for index, growth in self.growths.items():
            if (found := concatenation(self.body, index) or appending(self.body, index)) is not None:
                outputs[index + 1] = found.inputs[0 if growth.in_front else 1]
        arguments = [Typed(number + self.first if self.first else number, INT64), Typed(True, BOOL), *states]
        return scope.run_body(self.body, arguments, outputs)

    def _step(self, number: Tensor, carries: Sequence[Tensor], read: Callable[[Walk], Tensor | None]) -> Step:
        builder = current()
        sizes.evaluator().found[number.value] = np.array(self.counter, object)

        def read_step(x: Tensor, axis: int, position: Dim) -> Tensor | None:
            line = self._line(position)
            if line is None or current() is not builder or x.known is not None or builder.owns(x.value):
                return None
            return read((x.value, axis, *line))

        states = self._states_at(number, carries)
        for index, growth in self.growths.items():
            if (history := self.histories.get(index)) is not None:
                last = expect_tensor(states[index], "a state")
                states[index] = replace(history, last=last, count=history.count + number)
            elif growth.axis is None:
                states[index] = TensorList((None,))
        condition, *results = self._trace(replace(self.scope, read_step=read_step), number, states)
        gains = [gain(results[index]) for index in self.growths]
        return Step(
            t.reshape(t.cast(expect_tensor(condition, "the condition"), t.BOOL), ()),
            [expect_tensor(results[index], "a state") for index in self.carried],
            gains + [expect_tensor(y, "a scan output") for y in results[len(states) :]],
        )

    def _dry_run(self, number: Tensor) -> Step:
        """A step on blank inputs, which notes the walks that it wants."""
        builder = current()

        def read(walk: Walk) -> Tensor:
            x, axis = walk[:2]
            self.walks += [] if walk in self.walks else [walk]
            return Tensor(builder.input(x.type.with_shape(replaced(x.type.shape, axis))))

        return self._step(number, [Tensor(builder.input(x.type)) for x in self._initial()], read)

    def _initial(self) -> list[Typed]:
        lasts = {index: history.last for index, history in self.histories.items()}
        return [expect_tensor(lasts.get(index, self.states[index]), "a state") for index in self.carried]

    def _states_at(self, number: Tensor, carries: Sequence[Tensor]) -> list[Item]:
        states = list(self.states)
        for index, stride in self.strides.items():
            start = expect_tensor(states[index], "a counter")
            states[index] = Typed(start + number * stride, start.element)
        for index, x, start in zip(self.carried, carries, self._initial()):
            states[index] = Typed(x, start.element)
        return states

    def _line(self, position: Dim) -> tuple[Dim, int] | None:
        """The start and the stride, if `position` moves evenly with the counter."""
        start = dims.substitute(position, {str(self.counter): 0})
        stride = dims.exact_quotient(position - start, self.counter)
        return (start, stride) if is_pure(start) and isinstance(stride, int) and stride else None

    def _bound(self, term: Condition) -> Dim | None:
        """The number of steps that `term` allows, if it only counts them."""
        if term is False:
            return 1
        line = self._line(term.difference) if isinstance(term, Comparison) and term.relation == ">=" else None
        return dims.maximum(line[0] // -line[1] + 2, 1) if line is not None and line[1] < 0 else None

    def _counts_to_data(self, term: Condition) -> bool:
        return isinstance(term, Comparison) and self.counter.symbols <= dims.symbols(term.difference)

    def _bound_by_walks(self, limit: Tensor) -> list[Dim]:
        """A loop that never exits early cannot take more steps than a tensor that it walks along has."""
        room = [
            x.type.shape[axis] - start
            for x, axis, start, stride in self.walks
            if stride == 1 and dims.at_least(start, 0)
        ]
        for steps in room:
            t.check_range(t.maximum(limit, 0), 0, steps, "trip count")
        return room

    def _sequences(self, length: Dim) -> list[Tensor]:
        return [
            t.moveaxis(t.narrow(Tensor(x), axis, start, length, stride), axis, 0)
            for x, axis, start, stride in self.walks
        ]

    def _counted(self, length: Dim, needs_number: bool) -> list[Item]:
        steps: list[Step] = []

        def step(carries: list[Tensor], items: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            # A loop that only walks gets no sequence of numbers, which would stop it from streaming.
            number = items[-1] if needs_number else Tensor(current().input(TensorType(t.INT, ())))
            steps.append(self._step(number, carries, dict(zip(self.walks, items)).get))
            return steps[0].carried, steps[0].stacked

        sequences = self._sequences(length) + ([t.arange(length)] if needs_number else [])
        finals, stacks = t.scan(step, self._initial(), sequences, length=length)
        return self._results(t.as_tensor(length), finals, stacks, steps[0])

    def _until_exit(self, length: Dim, limit: Tensor | None, proceed: Tensor, capped: bool) -> list[Item]:
        steps: list[Step] = []

        def allowed(condition: Tensor, taken: Tensor) -> Tensor:
            return condition if limit is None else condition & (taken < limit)

        def step(carries: list[Tensor], items: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            steps.append(self._step(carries[1], carries[2:], dict(zip(self.walks, items)).get))
            taken = carries[1] + 1
            return [allowed(steps[0].condition, taken), taken, *steps[0].carried], steps[0].stacked

        initial = [allowed(proceed, t.as_tensor(0)), t.as_tensor(0), *self._initial()]
        (going, taken, *finals), stacks = t.scan(
            step, initial, self._sequences(length), length=length, early_exit=True
        )
        if capped:
            what = "its limit is an input, which pin= can make a constant; without that, step"
            t.check_range(taken + going, 0, _MOST_STEPS, what)
        if stacks:
            count = t.measure(taken, length, "steps", low=int(sizes.scalar_of(initial[0]) is True))
            stacks = [t.narrow(y, 0, 0, count) for y in stacks]
        return self._results(taken, finals, stacks, steps[0])

    def _results(self, taken: Tensor, finals: list[Tensor], stacks: list[Tensor], step: Step) -> list[Item]:
        states = self._states_at(taken, finals)
        stacked = [Typed(y, item.element) for y, item in zip(stacks, step.stacked)]
        for (index, growth), gains in zip(self.growths.items(), stacked):
            states[index] = grown(self.states[index], gains, growth)
        return [*states, *stacked[len(self.growths) :]]


@operator("Loop", takes_lists=True)
def loop(
    call: Call, limit: Tensor | None = None, proceed: Tensor | None = None, *states: Item, body: Graph
) -> list[Item]:
    if len(body.outputs) < 1 + len(states):
        raise FormatError(
            f"its body gives {len(body.outputs)} results for a condition and {len(states)} states"
        )
    limit = None if limit is None else t.reshape(t.cast(limit, t.INT), ())
    proceed = t.reshape(t.as_tensor(True if proceed is None else proceed, t.BOOL), ())
    scope, current_states = replace(call.scope, read_step=None), list(states)
    peeled: list[list[Item]] = []  # the scan outputs of steps that were traced one by one
    while True:
        left = None if limit is None else limit - len(peeled)
        most = _ENDLESS if left is None else sizes.scalar_of(left)
        if peeled and (sizes.scalar_of(proceed) is False or most == 0):
            return [*current_states, *_prefixed(peeled, [None] * len(peeled[0]))]
        try:
            results = Loop(scope, body, current_states, len(peeled)).run(left, proceed)
            return [*results[: len(states)], *_prefixed(peeled, results[len(states) :])]
        except ShapeChangeError as error:
            # One step may settle the shapes, as when a state is broadcast to the batch. Else unroll them all.
            few = isinstance(most, int) and most + len(peeled) <= _MOST_UNROLLED
            if sizes.scalar_of(proceed) is not True or not is_pure(most) or (peeled and not few):
                raise UnsupportedError(
                    f"{error}; keep its states at one size, or give the loop a small fixed count"
                ) from None
        t.require_at_least(most, 1, "the first step settles the shapes of the loop's states")
        condition, *results = scope.run_body(
            body, [Typed(len(peeled), INT64), Typed(True, BOOL), *current_states]
        )
        proceed, current_states = (
            t.reshape(expect_tensor(condition, "the condition"), ()),
            results[: len(states)],
        )
        peeled.append(results[len(states) :])


def _prefixed(peeled: Sequence[Sequence[Item]], stacks: Sequence[Item]) -> Iterator[Item]:
    for index, stack in enumerate(stacks):
        items = [expect_tensor(row[index], "a scan output") for row in peeled]
        blocks = [*(t.expand_dims(y, 0) for y in items), *([stack] if isinstance(stack, Typed) else [])]
        yield Typed(t.concatenate(blocks), items[0].element) if items else stack


def _stays_inside(walk: Walk, length: Dim, counted: bool) -> bool:
    """Whether a slice can stand for the walk. If every step runs, a guard may check the far end."""
    x, axis, start, stride = walk
    low, high = (start, start + (length - 1) * stride)[:: 1 if stride > 0 else -1]
    return bool(dims.at_least(low, 0) and (counted or dims.at_least(x.type.shape[axis], high + 1)))
