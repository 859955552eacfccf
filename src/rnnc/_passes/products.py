"""Giving matrix products the forms that the kernels run best."""

import numpy as np

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._ir import dims
from rnnc._ir.graph import Graph, Node
from rnnc._ir.types import BOOL, Array
from rnnc._passes.rewriting import Rewriter, made_by, rewrite
from rnnc._trace import Tensor
from rnnc._trace.builder import known_array

_SHALLOW = 2


def merge_sibling_products(graph: Graph) -> Graph:
    """Products of one operand with several weights, such as a gate each, become one wide product."""
    merged: dict[Node, Tensor] = {}

    def weights(node: Node) -> Array | None:
        return known_array(node.inputs[1]) if isinstance(node.op, ops.Contract) else None

    def merge(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | None:
        if node in merged or weights(node) is None:
            return merged.pop(node, None)
        users = rewriter.graph.users[node.inputs[0]]
        siblings = {
            user: matrix for user in users if user.op == node.op and (matrix := weights(user)) is not None
        }
        if len(siblings) < 2:
            return None
        (wide,) = rewriter.emit(
            node.op, [operands[0], t.typed_constant(np.concatenate(list(siblings.values()), -1))]
        )
        merged.update(zip(siblings, t.split(wide, [matrix.shape[-1] for matrix in siblings.values()])))
        return merged.pop(node)

    return rewrite(graph, merge)


def split_joined_products(graph: Graph) -> Graph:
    """In a scan, concat(x, h) @ w becomes x @ w1 + h @ w2, so that the part on x can be hoisted."""

    def split(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | None:
        if node.op != ops.Contract() or rewriter.graph not in bodies or operands[1].known is None:
            return None
        joined = made_by(operands[0], ops.Concat)
        if joined is None or joined[0].axis != operands[0].ndim - 1:
            return None
        first, *others = (
            x @ w for x, w in zip(joined[1], t.split(operands[1], [x.shape[-1] for x in joined[1]], 0))
        )
        return sum(others, first)

    bodies = _scan_bodies(graph)
    return rewrite(graph, split) if bodies else graph


def spell_out_shallow_products(graph: Graph) -> Graph:
    """In a scan, a product of one or two features, such as an audio sample, becomes elementwise.

    The processor then does it while it waits for the last step. A masked scan keeps its product, and with
    that the prologue which it needs to skip finished rows.
    """

    def spell_out(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | None:
        if node.op != ops.Contract() or rewriter.graph not in bodies:
            return None
        x, weights = operands[0], operands[1].known
        if weights is None or not 1 <= len(weights) <= _SHALLOW:
            return None
        first, *others = (t.narrow(x, x.ndim - 1, index, 1) * row for index, row in enumerate(weights))
        return sum(others, first)

    bodies = {body for body in _scan_bodies(graph) if all(x.dtype != BOOL for x in body.input_types)}
    return rewrite(graph, spell_out) if bodies else graph


def _scan_bodies(graph: Graph) -> set[Graph]:
    return {node.op.body for node in graph.walk() if isinstance(node.op, ops.Scan)}


def reshape_products(graph: Graph) -> Graph:
    return rewrite(graph, _reshape_product)


def _reshape_product(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | None:
    if not isinstance(node.op, ops.Contract):
        return None
    (a, b), batch, depth = operands, node.op.batch, node.op.depth
    rows, columns = a.shape[batch:-depth], b.shape[-1]
    if (
        depth == len(rows) == 1
        and b.known is None
        and (weights := _same_in_every_batch(a, batch)) is not None
    ):
        # Only the right operand is packed, and has its columns in vectors.
        return t.moveaxis(t.moveaxis(b, -1, -2) @ weights.T, -1, -2)
    narrow = isinstance(columns, int) and dims.at_least(dims.product(b.shape[batch:-1]), 16 * columns**2)
    if (narrow and columns in (1, 2)) or (b.known is None and all(size == 1 for size in rows)):
        # Vectors along the columns would be mostly empty, or the right operand is read only once.
        spread = t.expand_dims(b, *range(batch, batch + len(rows)))
        return t.sum(t.expand_dims(a, -1) * spread, range(-1 - depth, -1))
    return None


def _same_in_every_batch(a: Tensor, batch: int) -> Array | None:
    stretched = made_by(a, ops.Broadcast)
    core = stretched[1][0] if stretched else a
    return (
        None
        if core.known is None or core.shape != (1,) * batch + a.shape[batch:]
        else core.known[(0,) * batch]
    )
