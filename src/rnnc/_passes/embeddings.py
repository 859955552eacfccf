"""Folding an embedding into the projection that follows it: a look-up then replaces a product."""

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._ir.graph import Graph, Node
from rnnc._ir.types import Array
from rnnc._passes.rewriting import Rewriter, made_by, rewrite
from rnnc._trace import Tensor
from rnnc._trace.tensor import emit

# In elements. A table may always double, grow fourfold up to the larger size, and at will up to the smaller.
_SMALL_TABLE, _MEDIUM_TABLE = 1 << 20, 1 << 23


def fold_embeddings(graph: Graph) -> Graph:
    if not any(isinstance(node.op, ops.Take) for node in graph.walk()):
        return graph
    return rewrite(rewrite(graph, _look_up_in_steps), _fold)


def _lookup(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """The constant table and the ids, if the last axis of `x` runs along rows of an embedding."""
    if found := made_by(x, ops.Take):
        table, ids = found[1]
        return (table, ids) if found[0].axis == 0 and table.ndim == 2 and table.known is not None else None
    moved = made_by(x, ops.Transpose)
    if moved and moved[0].order[-1] == x.ndim - 1 and (inner := _lookup(moved[1][0])):
        return inner[0], t.transpose(inner[1], moved[0].order[:-1])
    return None


def _look_up_in_steps(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> list[Tensor] | None:
    op = node.op
    if not isinstance(op, ops.Scan):
        return None
    constants, carries, sequences = op.groups(operands)
    lookups = [_lookup(x) if x.ndim > 1 else None for x in sequences]

    def body_inputs(state: list[Tensor], items: list[Tensor]) -> list[Tensor]:
        steps = [emit(ops.Take(0), found[0], item) if found else item for found, item in zip(lookups, items)]
        return [*constants, *state, *steps]

    return rewriter.scan(
        op, carries, [found[1] if found else x for found, x in zip(lookups, sequences)], body_inputs
    )


def _fold(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | None:
    if node.op != ops.Contract() or (found := _lookup(operands[0])) is None:
        return None
    table: Array | None = found[0].known
    weights = operands[1].known
    if table is None or weights is None:
        return None
    if len(table) * weights.shape[1] > max(_SMALL_TABLE, min(4 * table.size, _MEDIUM_TABLE), 2 * table.size):
        return None
    return emit(ops.Take(0), t.typed_constant(table @ weights), found[1])
