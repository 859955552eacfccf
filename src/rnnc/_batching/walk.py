"""Carrying facts through a graph, with its loops, branches and checks."""

from collections.abc import Sequence
from dataclasses import replace

from rnnc._analysis.draws import is_draw
from rnnc._batching import layouts
from rnnc._batching.facts import SAME, UNKNOWN, UNTOLD, AbstractValue, Fact, Runs
from rnnc._batching.rules import RULES, Use
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Shape
from rnnc._ir.graph import Graph, Node
from rnnc._ops import Check, Composite, Cond, Constant, Measure, Require, Scan, Seed


class UnprovedError(Exception):
    """A `Check` or a `Require` that would fail for one row alone might pass when that row is in a batch."""


class Walk:
    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self.measured: dict[str, Dim] = {}  # in terms of the inputs' sizes
        self.culprit = ""  # the first layer at which the two runs may part

    def graph(
        self, graph: Graph, inputs: Sequence[Fact], in_loop: bool = False, in_padding: bool = False
    ) -> list[Fact]:
        facts = dict(zip(graph.inputs, inputs))
        for node in graph.nodes:
            operands = [facts[value] for value in node.inputs]
            if isinstance(node.op, Check):
                facts[node.inputs[0]] = (
                    operands[0] if in_padding else self._checked(node, node.op, operands[0])
                )
            elif isinstance(node.op, Require):
                if not in_padding and not self.runs.is_fixed(*self._shape((node.op.left, node.op.right))):
                    raise UnprovedError(node.source)
            elif isinstance(node.op, Measure):
                self._measure(node.op, operands[0].head.value)
            else:
                results = self._node(node, operands, in_loop, in_padding)
                results = [self._sound(value.type.shape, fact) for value, fact in zip(node.outputs, results)]
                if not in_padding and any(fact.head == UNKNOWN for fact in results):
                    self.culprit = self.culprit or node.source
                facts.update(zip(node.outputs, results))
        return [facts[value] for value in graph.outputs]

    def _shape(self, shape: Shape) -> Shape:
        return tuple([dims.substitute(size, self.measured) for size in shape]) if self.measured else shape

    def _sound(self, shape: Shape, fact: Fact | None) -> Fact:
        if fact is None or not layouts.has_head(self.runs, fact.layout):
            return Fact(layouts.plain(self._shape(shape)))
        return fact

    def _node(
        self, node: Node, operands: list[Fact], in_loop: bool, in_padding: bool
    ) -> Sequence[Fact | None]:
        op = node.op
        if isinstance(op, Seed) or is_draw(op):
            # Numbers that a row has to itself are as good as those of a run of its own. Shared ones are not.
            shape = self._shape(node.outputs[0].type.shape)
            is_own = isinstance(op, Seed) or self.runs.batch in shape
            return [Fact(layouts.plain(shape), SAME) if is_own else None]
        if isinstance(op, Composite):
            return self.graph(op.body, operands, in_loop, in_padding)
        if isinstance(op, Scan | Cond):
            if any(body.measured for body in op.graphs):  # its sizes may differ from row to row
                results = None
            elif isinstance(op, Scan):
                results = self._scan(op, operands, in_loop, in_padding)
            else:
                results = self._cond(op, operands, in_loop, in_padding)
            if results is None and node.has_effect and not in_padding:
                raise UnprovedError(node.source)
            return [None] * len(node.outputs) if results is None else results
        op = op if isinstance(op, Constant) or not self.measured else op.substitute(self.measured)
        use = Use(self.runs, node, op, self._shape(node.outputs[0].type.shape), operands, in_loop, in_padding)
        return [RULES[Constant if isinstance(op, Constant) else type(op)](use)]

    def _measure(self, op: Measure, value: Dim | float | None) -> None:
        runs, (limit,), least = self.runs, self._shape((op.limit,)), int(dims.lower_bound(op.size))
        size: Dim = UNTOLD
        if (
            isinstance(value, Dim)
            and not runs.stand_ins(value)
            and not runs.length.symbols <= dims.symbols(value)
        ):
            size = value if runs.at_least(runs.alone(value), least) else dims.maximum(value, least)
            size = dims.minimum(size, limit)
        self.measured[str(op.size)] = size

    def _checked(self, node: Node, op: Check, x: Fact) -> Fact:
        runs, head, (low, high) = self.runs, x.head, self._shape((op.low, op.high))
        value = runs.alone(head.value) if isinstance(head.value, Dim) else None
        for bound, sign in ((low, 1), (high, -1)):
            fails_alike = head.is_same and runs.is_fixed(bound)
            if not fails_alike and (
                value is None or not runs.at_least(sign * value, sign * runs.alone(bound))
            ):
                raise UnprovedError(node.source)
        return replace(x, head=runs.known(runs.between(low, high))) if value is None else x

    def _joined(self, a: Fact, b: Fact) -> Fact:
        layout = [layouts.united(self.runs, pair) for pair in zip(a.layout, b.layout)]
        if a.is_blank or b.is_blank or None in layout:
            return Fact(a.layout)
        tails = {axis: self.runs.joined([abstract, b.tail(axis)]) for axis, abstract in a.tails.items()}
        return Fact(tuple(filter(None, layout)), self.runs.joined([a.head, b.head]), tails)

    def _cond(self, op: Cond, operands: list[Fact], in_loop: bool, in_padding: bool) -> list[Fact] | None:
        if not operands[0].head.is_same or in_padding:
            return None
        branches = (self.graph(graph, operands[1:], in_loop) for graph in op.graphs)
        return [self._joined(a, b) for a, b in zip(*branches)]

    def _scan(self, op: Scan, operands: list[Fact], in_loop: bool, in_padding: bool) -> list[Fact] | None:
        """Along time, a row's steps are followed by steps of padding, or in reverse preceded by them."""
        runs, length = self.runs, self._shape((op.length,))
        constants, carries, sequences = ([self._moved(x) for x in group] for group in op.groups(operands))
        is_timed = not runs.is_fixed(*length)
        if is_timed and (op.early_exit or not layouts.has_head(runs, [length]) or not runs.is_time(length)):
            return None
        if is_timed and any(x.layout[0] != length for x in sequences):
            return None
        idle = self._idle_step(op, constants, carries, sequences) if is_timed else []
        if is_timed and op.reverse:
            carries = [_after_padding(i, x, idle[i], x.head.value) for i, x in enumerate(carries)]
        items = [Fact(x.layout[1:], x.head, _shifted(x, -1)) for x in sequences]
        while True:
            results = self.graph(op.body, [*constants, *carries, *items], in_loop or is_timed, in_padding)
            following = [self._joined(old, new) for old, new in zip(carries, results)]
            if following == carries:
                break
            carries = following
        if op.early_exit and not carries[0].head.is_same:
            return None
        if is_timed and not op.reverse:
            carries = [_after_padding(i, x, idle[i], None) for i, x in enumerate(carries)]
        stacks = []
        for index, y in enumerate(map(self._moved, results[op.carries :]), op.carries):
            if op.early_exit:  # the steps not run give zeros
                y = Fact(y.layout, replace(y.head, value=None))
            tails = _shifted(y, 1) | ({0: runs.moved(idle[index])} if is_timed else {})
            stacks.append(Fact((length, *y.layout), y.head, tails))
        return [*carries, *stacks]

    def _idle_step(
        self, op: Scan, constants: list[Fact], carries: list[Fact], sequences: list[Fact]
    ) -> list[AbstractValue]:
        """What a step of padding gives, whatever the carries hold."""
        held = [Fact(x.layout, AbstractValue(carry=index)) for index, x in enumerate(carries)]
        items = [Fact(x.layout[1:], x.tail(0)) for x in sequences]
        return [y.head for y in self.graph(op.body, [*constants, *held, *items], True, True)]

    def _moved(self, x: Fact) -> Fact:
        return Fact(x.layout, self.runs.moved(x.head), {a: self.runs.moved(c) for a, c in x.tails.items()})


def _after_padding(index: int, carry: Fact, idle: AbstractValue, start: Dim | float | None) -> Fact:
    """A carry survives steps of padding that leave it alone, or that set it to the number it starts from."""
    if idle.carry != index and not (isinstance(start, int | float) and idle.value == start):
        return Fact(carry.layout)
    return Fact(carry.layout, replace(carry.head, may_be_nan=carry.head.may_be_nan or idle.may_be_nan))


def _shifted(x: Fact, by: int) -> dict[int, AbstractValue]:
    return {axis + by: abstract for axis, abstract in x.tails.items() if axis + by >= 0}
