"""While, as a scan.

States that never change are passed from outside, counters are worked out from the number of the step, and a
list that each step writes one item of becomes a stacked result. Only the rest is carried.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers import sizes
from rnnc._importers.symbolic import is_pure
from rnnc._importers.tensorflow import values
from rnnc._importers.tensorflow.graph import COPIES, Function, Ref
from rnnc._importers.tensorflow.operators.branches import truth_of
from rnnc._importers.tensorflow.registry import operator
from rnnc._importers.tensorflow.scope import Call, live_states
from rnnc._importers.tensorflow.steps import Line, Step
from rnnc._importers.tensorflow.tensor_list import TensorList, WholeListNeeded
from rnnc._importers.tensorflow.trips import Trips, idles_after, trips_of
from rnnc._importers.tensorflow.values import Item, Typed, Variable
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.types import TensorType
from rnnc._ops.rules import replaced
from rnnc._trace import Tensor
from rnnc._trace.builder import Builder, current

_ENDLESS = 2**31 - 1
_MOST_STEPS = 4096  # the room kept for the results of a loop that no size bounds


@dataclass
class Body:
    """A traced step. The keys are the places of states."""

    step: Step
    carries: dict[int, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)  # initial, blank, next
    gathered: dict[int, tuple[Line, Tensor]] = field(default_factory=dict)  # where each step's item goes
    overwritten: set[int] = field(default_factory=set)  # lists of one item, which is carried
    lists: dict[int, TensorList] = field(default_factory=dict)
    gains: dict[int, Tensor] = field(default_factory=dict)  # of the tensors that grow
    following: dict[int, Item] = field(default_factory=dict)

    @property
    def stacked(self) -> list[Tensor]:
        return [*(item for _, item in self.gathered.values()), *self.gains.values()]

    @property
    def ends_in_zeros(self) -> bool:
        """Whether steps that do not run leave zeros in the results, rather than making them shorter."""
        return not self.gains and all(
            self.lists[i].is_blank and not self.lists[i].grows for i in self.gathered
        )


@dataclass(eq=False)
class Loop:
    call: Call
    cond: Function
    body: Function
    states: dict[int, Item]  # those that matter, at the start
    count: int  # of all states
    counters: dict[int, tuple[Dim, int]] = field(default_factory=dict)  # the start and the stride
    carried: list[int] = field(default_factory=list)
    lists: list[int] = field(default_factory=list)
    growths: dict[int, tuple[Ref, int]] = field(default_factory=dict)  # what each step appends, and the axis

    def run(self) -> dict[int, Item]:
        self._classify()
        while True:
            try:
                with sizes.dry_run() as builder:
                    step = Step(builder)
                    trips = trips_of(self._test(self._blanks(Body(step))), step)
                with Builder(current().sizes, current()).active() as builder:
                    body = self._trace(Step(builder))
                return self._scan(body, trips)
            except WholeListNeeded as need:
                keys = {(self, index): index for index in self.lists}
                if need.items.gatherer not in keys:
                    raise
                self._carry_whole(keys[need.items.gatherer], need.items)

    def _classify(self) -> None:
        origins = {index: self.body.nodes.origin(self.body.results[index]) for index in self.states}
        fixed = {
            index: item
            for index, item in self.states.items()
            if origins[index] == self.body.parameters[index] or isinstance(item, Variable)
        }
        for index, item in self.states.items():
            if index in fixed or type(item) is values.Handle:
                continue
            if isinstance(item, TensorList):
                self.lists.append(index)
            elif (counter := self._counter(index, values.tensor(item, "a state"), fixed)) is not None:
                self.counters[index] = counter
            elif (growth := self._growth(index)) is not None:
                self.growths[index] = growth
            else:
                self.carried.append(index)

    def _counter(self, index: int, start: Typed, fixed: dict[int, Item]) -> tuple[Dim, int] | None:
        """The start and the stride of a state that only has a constant added to it."""
        nodes, parameters = self.body.nodes, self.body.parameters
        node = nodes.get(nodes.origin(self.body.results[index]).node)
        if start.type != TensorType(t.INT, ()) or node is None or node.op not in ("Add", "AddV2", "Sub"):
            return None
        own, amount = map(nodes.origin, node.inputs)
        own, amount = (amount, own) if amount == parameters[index] and node.op != "Sub" else (own, amount)
        if amount in parameters:
            given = fixed.get(parameters.index(amount))
            stride = given.known if isinstance(given, Typed) else None
        else:
            stride = (
                nodes[amount.node].attributes["value"].array if nodes[amount.node].op == "Const" else None
            )
        if own != parameters[index] or stride is None or stride.ndim or not is_pure(sizes.scalar_of(start)):
            return None
        return sizes.scalar_of(start), -int(stride) if node.op == "Sub" else int(stride)

    def _growth(self, index: int) -> tuple[Ref, int] | None:
        """For a tensor that each step appends to, and that nothing else in the loop reads."""
        nodes, own = self.body.nodes, self.body.parameters[index]
        node = nodes.get(nodes.origin(self.body.results[index]).node)
        if (
            node is None
            or node.op != "ConcatV2"
            or len(node.inputs) != 3
            or nodes.origin(node.inputs[0]) != own
        ):
            return None
        axis = nodes.get(nodes.origin(node.inputs[2]).node)
        others = [node.inputs[1], *(self.body.results[other] for other in self.states if other != index)]
        if axis is None or axis.op != "Const" or _computes_with(self.body, others, index):
            return None
        is_tested = _computes_with(self.cond, self.cond.results, index)
        return None if is_tested else (node.inputs[1], int(axis.attributes["value"].array))

    def _carry_whole(self, index: int, seen: TensorList) -> None:
        items = self.states[index]
        assert isinstance(items, TensorList)
        if seen.grows:
            raise UnsupportedError("a step reads a list that it lengthens; give the list a fixed size")
        items = replace(items, shape=seen.item_shape)
        self.states[index] = items.holding(items.stacked())
        self.lists.remove(index)
        self.carried.append(index)

    def _counters_at(self, number: Tensor) -> dict[int, Item]:
        return {
            index: values.like(number if line == (0, 1) else number * line[1] + line[0], [self.states[index]])
            for index, line in self.counters.items()
        }

    def _blanks(self, body: Body) -> dict[int, Item]:
        """The states as a step sees them."""
        states = self.states | self._counters_at(body.step.number)
        for index in self.carried:
            initial = _as_carry(self.states[index])
            blank = body.step.blank(initial.type)
            body.carries[index] = (initial, blank, blank)
            states[index] = _from_carry(blank, self.states[index])
        for index in self.lists:
            items = self.states[index]
            assert isinstance(items, TensorList)
            shape = items.shape if items.stack is None and not items.writes else items.item_shape
            states[index] = replace(items, shape=shape, stack=None, writes=(), gatherer=(self, index))
        return states

    def _test(self, states: dict[int, Item]) -> Tensor:
        arguments = [states.get(index) for index in range(self.count)]
        (result,) = self.call.inner(self.cond, step=None).run(self.cond, arguments, self.cond.results)
        return truth_of(values.tensor(result, "its condition"))

    def _trace(self, step: Step) -> Body:
        body = Body(step)
        states, changing = self._blanks(body), self.carried + self.lists
        arguments = [states.get(index) for index in range(self.count)]
        wanted = {index: self.body.results[index] for index in [*changing, *self.counters]}
        wanted |= {index: block for index, (block, _) in self.growths.items()}
        scope = self.call.inner(self.body, step=step)
        # The counters are traced only for the assertions that may hang on them.
        results = dict(zip(wanted, scope.run(self.body, arguments, list(wanted.values()))))
        body.gains = {index: values.tensor(results[index], "a state") for index in self.growths}
        body.following = states | {index: results[index] for index in changing}
        for index in self.carried:
            initial, blank, _ = body.carries[index]
            new = _as_carry(results[index])
            reason = f"a loop's state must keep one shape, but {initial.type} becomes {new.type}"
            body.carries[index] = (initial, blank, t.with_shape(new, initial.shape, reason))
        for index in self.lists:
            self._gather(body, index, results[index])
        return body

    def _gather(self, body: Body, index: int, result: Item) -> None:
        items = self.states[index]
        if not isinstance(result, TensorList) or not isinstance(items, TensorList):
            raise UnsupportedError("a step replaces a list with something else; keep each state of one type")
        if result.gatherer != (self, index) or len(result.writes) != 1:
            raise WholeListNeeded(replace(result, gatherer=(self, index)))
        body.lists[index] = replace(items, grows=result.grows)
        position, item = result.writes[0].position, result.writes[0].item
        place = items.size + body.step.counter if position is None else sizes.scalar_of(position)
        line = body.step.line(place)
        if line is not None and abs(line.stride) == 1:
            body.gathered[index] = (line, item)
        elif place == 0 and items.size == 1 and items.is_blank:  # as Keras keeps only the last output
            body.overwritten.add(index)
            body.carries[index] = (t.zeros(item.shape, item.dtype), body.step.blank(item.type), item)
        else:
            raise WholeListNeeded(result)

    def _scan(self, body: Body, trips: Trips) -> dict[int, Item]:
        carries, items = list(body.carries.values()), body.stacked
        if trips.is_counted and not trips.limits:
            if not trips.bounds:
                raise UnsupportedError("nothing ends it; give it maximum_iterations")
            length = reduce(dims.minimum, trips.bounds)
            return self._results(body, t.as_tensor(length), length, body.step.scan(length, carries, items))
        rooms = [walk.line.room(walk.source.type.shape[walk.axis]) for walk in body.step.walks]
        for index, (line, _) in body.gathered.items():
            rooms += [] if body.lists[index].grows else [line.room(body.lists[index].size)]
        spare = [_MOST_STEPS if items or body.step.masks else _ENDLESS]
        most = reduce(dims.minimum, trips.bounds + rooms or spare)
        bound = reduce(dims.minimum, trips.bounds) if trips.bounds else None
        if not trips.is_counted or current().parent is not None or most == _ENDLESS:
            return self._until_exit(body, most, is_bound=most == bound)
        count = reduce(t.minimum, trips.counts())
        taken = t.clip(count, 0, bound)
        if most != bound:
            t.check_range(taken, 0, most, "length")
        idles = body.ends_in_zeros and idles_after(
            count, most, body.step, [row[1:] for row in carries], items
        )
        length = most if idles else t.measure(taken, most, "steps")
        return self._results(body, taken, length, body.step.scan(length, carries, items))

    def _until_exit(self, body: Body, most: Dim, is_bound: bool) -> dict[int, Item]:
        step = body.step
        with step.builder.active():
            number = step.number + 1
            going = self._test(body.following | self._counters_at(number))
        flags = [
            (self._test(self.states), step.blank(going.type), going),
            (t.as_tensor(0), step.number, number),
        ]
        going, taken, *results = step.scan(
            most, [*flags, *body.carries.values()], body.stacked, early_exit=True
        )
        if not is_bound:
            t.check_range(taken + going, 0, most, "the loop has run out of room: step")
        if body.ends_in_zeros:
            return self._results(body, taken, most, results)  # the steps that did not run gave zeros
        return self._results(body, taken, t.measure(taken, most, "steps"), results)

    def _results(self, body: Body, taken: Tensor, length: Dim, results: Sequence[Tensor]) -> dict[int, Item]:
        states = self.states | self._counters_at(taken)
        for index, final in zip(body.carries, results):
            is_item = index in body.overwritten
            states[index] = _from_carry(t.expand_dims(final, 0) if is_item else final, states[index])
        for (index, (line, _)), stack in zip(body.gathered.items(), results[len(body.carries) :]):
            stack = t.narrow(stack, 0, 0, length)
            if line.stride > 0:
                states[index] = body.lists[index].placed(line.start, stack)
            else:
                states[index] = body.lists[index].placed(line.start - length + 1, t.flip(stack, 0))
        for (index, (_, axis)), stack in zip(
            self.growths.items(), results[len(results) - len(self.growths) :]
        ):
            states[index] = _grown(
                values.tensor(states[index], "a state"), t.narrow(stack, 0, 0, length), axis
            )
        return states


def _computes_with(function: Function, wanted: Sequence[Ref], index: int) -> bool:
    """Whether a parameter is more than copied on the way to `wanted`."""
    nodes = [node for node in function.plan(wanted).nodes if node.op not in COPIES]
    reads = [*wanted, *(ref for node in nodes for ref in node.inputs)]
    return function.parameters[index] in map(function.nodes.origin, reads)


def _grown(start: Tensor, gains: Tensor, axis: int) -> Typed:
    axis = t.axis_of(axis, start.ndim)
    shape = replaced(gains.shape[1:], axis, gains.shape[0] * gains.shape[axis + 1])
    added = t.reshape(t.moveaxis(gains, 0, axis), shape)
    return values.like(t.concatenate([start, added], axis), [start])


def _as_carry(item: Item) -> Tensor:
    return item.stacked() if isinstance(item, TensorList) else values.tensor(item, "a state")


def _from_carry(x: Tensor, model: Item) -> Item:
    return model.holding(x) if isinstance(model, TensorList) else values.like(x, [model])


@operator("While", "StatelessWhile", inert="output_shapes parallel_iterations", takes_handles=True)
def loop(call: Call, *states: Item, cond: Function, body: Function) -> dict[int, Item]:
    live = live_states(cond, body, [int(port) for port in call.wanted])
    return Loop(call, cond, body, {index: states[index] for index in live}, len(states)).run()
