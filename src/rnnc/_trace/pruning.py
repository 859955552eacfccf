"""Dropping what loops and branches take, carry or give in vain.

It takes two walks. The first goes forwards, and lets whoever reads a result that a body only passes on read
the operand instead. The second goes backwards, and keeps only what an output or an effect needs.

Nothing is traced, so it suits a graph that is still being built.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from rnnc._ir.dims import Symbol
from rnnc._ir.graph import Graph, Node, Op, Value
from rnnc._ops import Broadcast, Cond, Constant, Scan

T = TypeVar("T")


def without_unused(graph: Graph) -> Graph:
    """A graph with the same inputs and the same results, whose scans and branches hold nothing unused.

    Composites stay as they are, since a file must hold the library's own body for each.
    """
    return _Pruner().graph(_forwarded(graph, graph.inputs), range(len(graph.outputs)))


class _Copy:
    """A graph that is being copied. Nodes that need no change are shared with the original."""

    def __init__(self, inputs: Iterable[tuple[Value, Value]] = ()) -> None:
        self.nodes: list[Node] = []
        self.new = dict(inputs)

    def values(self, old: Iterable[Value]) -> tuple[Value, ...]:
        return tuple([self.new.get(value, value) for value in old])

    def add(self, node: Node, op: Op, operands: Sequence[Value], results: Sequence[Value]) -> None:
        """`op` in place of `node`. The operands are new values, and the results are old ones."""
        if op is not node.op or (tuple(operands), tuple(results)) != (node.inputs, node.outputs):
            node = Node(op, operands, node.source, [value.type for value in results])
        self.nodes.append(node)
        self.new.update(zip(results, node.outputs))

    def constant(self, value: Value) -> Value:
        """A copy of a constant from a body."""
        assert value.node is not None
        self.nodes.append(Node(value.node.op, [*map(self.constant, value.node.inputs)], value.node.source))
        return self.nodes[-1].outputs[0]


def _forwarded(graph: Graph, operands: Sequence[Value]) -> Graph:
    """Where several of the `operands` are one value, only the first of their inputs is read."""
    first: dict[Value, Value] = {}
    copy = _Copy((inner, first.setdefault(outer, inner)) for inner, outer in zip(graph.inputs, operands))
    for node in graph.nodes:
        match node.op:
            case Cond():
                _forward_cond(copy, node, node.op)
            case Scan(prologue=None):
                _forward_scan(copy, node, node.op)
            case _:
                copy.add(node, node.op, copy.values(node.inputs), node.outputs)
    return Graph(graph.inputs, tuple(copy.nodes), copy.values(graph.outputs))


def _forward_cond(copy: _Copy, node: Node, op: Cond) -> None:
    condition, *operands = copy.values(node.inputs)
    then, otherwise = (_forwarded(branch, operands) for branch in op.graphs)
    copy.add(node, Cond(then, otherwise), [condition, *operands], node.outputs)
    outer = dict(zip(then.inputs, operands)), dict(zip(otherwise.inputs, operands))
    first: dict[tuple[Value, Value], Value] = {}
    for result, a, b in zip(node.outputs, then.outputs, otherwise.outputs):
        if a in outer[0] and outer[0][a] is outer[1].get(b):
            copy.new[result] = outer[0][a]
        elif _is_same_constant(a, b):  # each side has its own copy of an outer constant
            copy.new[result] = copy.constant(a)
        else:
            copy.new[result] = first.setdefault((a, b), copy.new[result])


def _is_same_constant(a: Value, b: Value) -> bool:
    if a.node is None or b.node is None or not isinstance(a.node.op, Constant | Broadcast):
        return False
    return a.node.op == b.node.op and all(map(_is_same_constant, a.node.inputs, b.node.inputs))


def _forward_scan(copy: _Copy, node: Node, op: Scan) -> None:
    """A carry that no step changes becomes a constant."""
    operands, results = copy.values(node.inputs), node.outputs
    while True:
        constants, initial, _ = op.groups(operands)
        body = _forwarded(op.body, [*constants, *op.body.inputs[op.constants :]])
        carries = op.groups(body.inputs)[1]
        # The condition stays a carry, because that is where a scan looks for it.
        fixed = [i for i in range(op.early_exit, op.carries) if body.outputs[i] is carries[i]]
        if not fixed:
            copy.add(node, replace(op, body=body), operands, results)
            return
        copy.new.update((results[index], initial[index]) for index in fixed)
        moved = [*range(op.constants), *(op.constants + index for index in fixed)]
        order = moved + [index for index in range(len(operands)) if index not in moved]
        kept = [index for index in range(len(results)) if index not in fixed]
        body = Graph(_chosen(body.inputs, order), body.nodes, _chosen(body.outputs, kept))
        op = replace(op, body=body, constants=len(moved), carries=op.carries - len(fixed))
        operands, results = _chosen(operands, order), _chosen(results, kept)


class _Smaller(NamedTuple):
    """An op, with the positions of the operands and results that it keeps of another's."""

    op: Op
    operands: Sequence[int]
    results: Sequence[int]


class _Pruner:
    def __init__(self) -> None:
        # A scan's body is pruned several times. Remembering keeps that from multiplying as scans nest.
        self._known: dict[tuple[Node, tuple[int, ...]], _Smaller] = {}

    def graph(self, graph: Graph, wanted: Iterable[int]) -> Graph:
        """With all the inputs, and the `wanted` outputs."""
        outputs = _chosen(graph.outputs, wanted)
        live, kept = set(outputs), []
        sizes: set[Symbol] = set()
        for node in reversed(graph.nodes):
            is_read = not live.isdisjoint(node.outputs)
            if is_read or node.has_effect or any(size.symbols <= sizes for size, _ in node.op.measures):
                op, given, made = self._node(node, live)
                kept.append((node, op, given, made))
                live.update(given)
                sizes.update(op.symbols if graph.measured else ())
        copy = _Copy()
        for node, op, given, made in reversed(kept):
            copy.add(node, op, copy.values(given), made)
        return Graph(graph.inputs, tuple(copy.nodes), copy.values(outputs))

    def _node(self, node: Node, live: set[Value]) -> tuple[Op, Sequence[Value], Sequence[Value]]:
        """Its op, with the operands and the results that stay."""
        op = node.op
        if not (isinstance(op, Cond) or (isinstance(op, Scan) and op.prologue is None)):
            return op, node.inputs, node.outputs
        read = tuple(index for index, value in enumerate(node.outputs) if value in live)
        if (node, read) not in self._known:
            self._known[node, read] = self._cond(op, read) if isinstance(op, Cond) else self._scan(op, read)
        smaller = self._known[node, read]
        return smaller.op, _chosen(node.inputs, smaller.operands), _chosen(node.outputs, smaller.results)

    def _cond(self, op: Cond, read: Sequence[int]) -> _Smaller:
        branches = [self.graph(branch, read) for branch in op.graphs]
        used = sorted({index for branch in branches for index in _used_inputs(branch)})
        smaller = Cond(*(replace(branch, inputs=_chosen(branch.inputs, used)) for branch in branches))
        return _Smaller(smaller, [0, *(index + 1 for index in used)], read)

    def _scan(self, op: Scan, read: Sequence[int]) -> _Smaller:
        kept = {*read, *range(op.early_exit)}
        while True:
            body = self.graph(op.body, sorted(kept))
            used = _used_inputs(body)
            needed = {index for index in range(op.carries) if op.constants + index in used}
            if needed <= kept:
                break
            kept |= needed
        carries = {op.constants + index for index in kept if index < op.carries}
        inputs = sorted(used | carries)
        body = replace(body, inputs=_chosen(body.inputs, inputs))
        constants = sum(index < op.constants for index in inputs)
        return _Smaller(
            replace(op, body=body, constants=constants, carries=len(carries)), inputs, sorted(kept)
        )


def _used_inputs(graph: Graph) -> set[int]:
    return {index for index, value in enumerate(graph.inputs) if graph.use_count(value)}


def _chosen(items: Sequence[T], positions: Iterable[int]) -> tuple[T, ...]:
    return tuple(items[index] for index in positions)
