"""Rewriting a graph by tracing it again. The tracer folds constants and shares equal nodes on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._ir import dims
from rnnc._ir.graph import Graph, Node, Op, Value
from rnnc._ir.types import Array
from rnnc._trace import Tensor
from rnnc._trace.builder import Builder, current
from rnnc._trace.sizes import Sizes
from rnnc._trace.tensor import apply, emit_all, unstretched

# Given a node of the old graph and its operands in the new one: its results, or None to keep it as it is.
Rule: TypeAlias = Callable[["Rewriter", Node, list[Tensor]], Sequence[Tensor] | Tensor | None]
OpType = TypeVar("OpType", bound=Op)
_LEAST_UNCOPIED = 1 << 18  # elements
_SEEN_THROUGH = (ops.Constant, ops.Broadcast)


def rewrite(graph: Graph, rule: Rule) -> Graph:
    with Builder(Sizes(trusting=True)).active() as builder:
        inputs = [builder.input(type) for type in graph.input_types]
        outputs = Rewriter(rule).replay(graph, [Tensor(value) for value in inputs])
        return builder.finish(inputs, [builder.adopt(y.value) for y in outputs])


class Rewriter:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.graph: Graph  # the old graph, or body, that holds the node in hand
        self._uses: dict[Value, int] = {}

    def replay(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        graph = current().claim(graph)
        new = dict(zip(graph.inputs, inputs))
        uses, counts = self._uses, graph.use_counts
        for x in inputs:
            uses[x.value] = 2  # whoever passed it in may use it too
        for node in graph.nodes:
            self.graph = graph
            operands = [new[value] for value in node.inputs]
            with t.layer(node.source):
                results = self.rule(self, node, operands)
                results = self._kept(node, operands) if results is None else results
            for old, result in zip(
                node.outputs, [results] if isinstance(results, Tensor) else results, strict=True
            ):
                new[old] = result
                uses[result.value] = uses.get(result.value, 0) + counts.get(old, 0)
        return [new[value] for value in graph.outputs]

    def _kept(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        """Most passes change few nodes, so one that tracing has once left as it was is only copied."""
        builder, values = current(), [x.value for x in operands]
        if node.is_plain and builder.is_rewriting and all(map(_are_alike, node.inputs, values)):
            return [Tensor(value) for value in builder.repeat(node, values)]
        results = self.emit(node.op, operands)
        made = results[0].value.node if len(results) == 1 else None
        if made is not None and made.op == node.op and not (node.op.graphs or node.has_effect):
            made.is_plain = all(map(_are_alike, made.inputs, values))
        return results

    def is_sole_use(self, x: Tensor) -> bool:
        """Whether `x` has only one user, so that the node which made it may be changed."""
        return self._uses.get(x.value, 0) <= 1

    def emit(self, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
        match op:
            case ops.Elementwise(function):
                return [apply(function, *operands)]
            case ops.Broadcast(shape):
                return [t.broadcast_to(operands[0], shape)]
            case ops.Reshape(shape):
                return [t.reshape(operands[0], shape)]
            case ops.Transpose(order):
                return [t.transpose(operands[0], order)]
            case ops.Slice(axis, start, count, step):
                return [t.narrow(operands[0], axis, start, count, step)]
            case ops.Cond(then, otherwise):
                rest = operands[1:]
                return t.cond(
                    operands[0], lambda: self.replay(then, rest), lambda: self.replay(otherwise, rest)
                )
            case ops.Scan(prologue=None):
                constants, carries, sequences = op.groups(operands)
                return self.scan(op, carries, sequences, lambda state, items: [*constants, *state, *items])
        return emit_all(op, *operands)

    def scan(
        self,
        op: ops.Scan,
        carries: Sequence[Tensor],
        sequences: Sequence[Tensor],
        body_inputs: Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]],
    ) -> list[Tensor]:
        """`op` again, over other sequences, from which `body_inputs` makes what its body takes."""

        def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            results = self.replay(op.body, body_inputs(state, items))
            return results[: op.carries], results[op.carries :]

        finals, stacks = t.scan(
            step, carries, sequences, length=op.length, reverse=op.reverse, early_exit=op.early_exit
        )
        return finals + stacks


def _are_alike(a: Value, b: Value) -> bool:
    """To the tracer, which looks at an operand's type, and at whether it is a constant or is broadcast."""
    if a.type is not b.type and a.type != b.type:
        return False
    first = a.node if a.node and isinstance(a.node.op, _SEEN_THROUGH) else None
    second = b.node if b.node and isinstance(b.node.op, _SEEN_THROUGH) else None
    if first is None or second is None:
        return first is second
    return type(first.op) is type(second.op) and all(map(_are_alike, first.inputs, second.inputs))


def made_by(x: Tensor, kind: type[OpType]) -> tuple[OpType, list[Tensor]] | None:
    """The op that made `x`, with its operands, if it is of this kind."""
    node = x.value.node
    return (
        (node.op, list(map(Tensor, node.inputs))) if node is not None and isinstance(node.op, kind) else None
    )


def is_worth_copying(weights: Value) -> bool:
    """Whether a small saving repays a changed copy. The program keeps the original, for files and streams."""
    return dims.evaluate(weights.type.size, {}) < _LEAST_UNCOPIED


def spread_constant(x: Tensor) -> Array | None:
    """The contents of a constant, with size 1 on each axis that it was broadcast along."""
    return unstretched(x).known


def outside_loops(graph: Graph) -> Iterator[Node]:
    """The nodes of the graph and of its branches, which run at most once."""
    for node in graph.nodes:
        yield node
        for branch in node.op.graphs if isinstance(node.op, ops.Cond) else ():
            yield from outside_loops(branch)


def is_safe_anywhere(node: Node) -> bool:
    """Whether the node ends and stays in bounds at any sizes, so that it may run unasked."""
    return not (node.has_effect or node.op.measures or may_not_end(node) or any(node.assumptions()))


def may_not_end(node: Node) -> bool:
    """Whether it is, or holds, a scan that goes on for as long as its data say."""
    nodes = (node, *(inner for graph in node.op.graphs for inner in graph.walk()))
    return any(isinstance(inner.op, ops.Scan) and inner.op.early_exit for inner in nodes)
