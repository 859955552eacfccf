"""Finding runs of nodes that repeat.

Labels only suggest where to look. A run is accepted when every operand of every repeat is shown to be wired
as a scan would wire it, so rolling changes no result.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from rnnc import _ops as ops
from rnnc._ir.graph import Graph, Node, Value

FEWEST_STEPS = 6  # shorter loops cost little as they are, and gates are cut into nearly so many slices
_MOST_PERIODS = 24
_SMALL = 16  # elements; a larger constant that changes from repeat to repeat is another layer's weight


class Inner(NamedTuple):
    """A result of the node at `place` in the same step."""

    place: int
    output: int


@dataclass(frozen=True)
class Carried:
    source: Inner  # in the step before
    initial: Value


@dataclass(frozen=True)
class Items:
    values: tuple[Value, ...]  # one for each step


Wire: TypeAlias = Inner | Carried | Items | Value  # a plain value is the same at every step


@dataclass(frozen=True)
class Loop:
    steps: Sequence[Sequence[Node]]
    wires: Sequence[Sequence[Wire]]  # for each operand of each node of a step


def floating_nodes(graph: Graph) -> set[Node]:
    """Constants, and the slices that cut a sequence into steps. Exporters put these anywhere."""
    starts: dict[Hashable, set[object]] = defaultdict(set)
    for node in graph.nodes:
        if isinstance(node.op, ops.Slice):
            starts[node.inputs[0], node.op.axis, node.op.count].add(node.op.start)
    floating: set[Node] = set()
    for node in graph.nodes:
        op = node.op
        is_cut = isinstance(op, ops.Slice) and len(starts[node.inputs[0], op.axis, op.count]) >= FEWEST_STEPS
        is_reshaped = isinstance(op, ops.Reshape | ops.Broadcast) and node.inputs[0].node in floating
        if is_cut or is_reshaped or isinstance(op, ops.Constant):
            floating.add(node)
    return floating


def find_loops(graph: Graph, floating: set[Node]) -> list[Loop]:
    nodes = [node for node in graph.nodes if node not in floating]
    numbers: dict[Hashable, int] = {}
    labels = np.array([numbers.setdefault(_label(graph, node), len(numbers)) for node in nodes])
    taken = np.zeros(len(nodes), bool)
    loops = []
    for start, end, period in sorted(_runs(labels), key=lambda run: (run[0] - run[1], run[2])):
        while start < end and taken[start]:
            start += 1
        while start < end and taken[end - 1]:
            end -= 1
        if end - start < FEWEST_STEPS * period or taken[start:end].any():
            continue
        start += _narrowest_cut(graph, nodes[start : start + 3 * period], period, (end - start) % period)
        # The first step may share nodes with what came before it, and then it stays outside.
        for first in (start, start + period):
            steps = [nodes[at : at + period] for at in range(first, end - period + 1, period)]
            if len(steps) >= FEWEST_STEPS - 1 and (loop := _wired(steps, floating)) is not None:
                loops.append(loop)
                taken[first : first + len(steps) * period] = True
                break
    return loops


def _label(graph: Graph, node: Node) -> Hashable:
    """Equal for nodes that do the same thing with the same weights."""
    shared = tuple(
        value if len(graph.users[value]) >= FEWEST_STEPS - 1 or _is_weight(value) else None
        for value in node.inputs
    )
    if isinstance(node.op, ops.Measure):
        return node
    return _meaning(node), node.input_types, shared


def _meaning(node: Node) -> Hashable:
    """The op, with bodies compared by what they compute."""
    op = node.op
    if not op.graphs:
        return op
    parts = tuple(_spelt(item) if isinstance(item, Graph) else item for item in vars(op).values())
    return type(op).__name__, parts


def _spelt(graph: Graph) -> Hashable:
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    numbers = {value: index for index, value in enumerate(values)}
    nodes = tuple((_meaning(node), *(numbers[value] for value in node.inputs)) for node in graph.nodes)
    return graph.input_types, nodes, tuple(numbers[value] for value in graph.outputs)


def _is_weight(value: Value) -> bool:
    node = ops.origin(value, (ops.Broadcast,)).node
    return node is not None and isinstance(node.op, ops.Constant) and node.op.array.size > _SMALL


def _runs(labels: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """(start, end, period) of each stretch in which the labels repeat often enough."""
    places: dict[int, list[int]] = defaultdict(list)
    for place, label in enumerate(labels.tolist()):
        places[label].append(place)
    gaps: Counter[int] = Counter()
    for found in places.values():
        if len(found) >= FEWEST_STEPS:
            for skip in (1, 2, 3, 4):  # a label may come several times in one step
                gaps.update(later - earlier for earlier, later in zip(found, found[skip:]))
    for period, _ in gaps.most_common(_MOST_PERIODS):
        repeats = np.concatenate([[False], labels[period:] == labels[:-period], [False]])
        for start, end in np.flatnonzero(np.diff(repeats)).reshape(-1, 2).tolist():
            if end + period - start >= FEWEST_STEPS * period:
                yield start, end + period, period


def _narrowest_cut(graph: Graph, nodes: Sequence[Node], period: int, preferred: int) -> int:
    """Where in the period a step should begin: where the least state crosses. `preferred` wins a tie."""
    place = {node: index for index, node in enumerate(nodes)}
    crossing = np.zeros(2 * len(nodes))
    for index, node in enumerate(nodes[: 2 * period]):
        for value in node.outputs:
            last = max((place[user] for user in graph.users[value] if user in place), default=index)
            crossing[index + 1 : last + 1] += np.prod([n for n in value.type.shape if isinstance(n, int)])
    widths = crossing[period : 2 * period]
    return preferred if widths[preferred] == widths.min() else int(np.argmin(widths))


def _wired(steps: Sequence[Sequence[Node]], floating: set[Node]) -> Loop | None:
    made = {
        value: (count, Inner(place, output))
        for count, step in enumerate(steps)
        for place, node in enumerate(step)
        for output, value in enumerate(node.outputs)
    }

    def is_outside(value: Value) -> bool:
        while value.node in floating and value.node is not None and value.node.inputs:
            value = value.node.inputs[0]
        return value not in made

    def wire(values: Sequence[Value]) -> Wire | None:
        if values[1] in made:
            count, source = made[values[1]]
            lag = 1 - count
            if any(
                made.get(value) != (index - lag, source) for index, value in enumerate(values) if index >= lag
            ):
                return None
            return source if lag == 0 else Carried(source, values[0]) if is_outside(values[0]) else None
        if not all(map(is_outside, values)):
            return None
        return values[0] if len(set(values)) == 1 else Items(tuple(values))

    wires: list[list[Wire]] = []
    for column in zip(*steps):
        found = [wire(values) for values in zip(*(node.inputs for node in column))]
        wires.append([item for item in found if item is not None])
        if len(wires[-1]) < len(found):
            return None
    # Without state there is no recurrence to gain, and a scan would run in turn what could run at once.
    return Loop(steps, wires) if any(isinstance(item, Carried) for row in wires for item in row) else None
