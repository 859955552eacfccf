"""Giving matrix products the forms that the CPU's kernels run best."""

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._ir import dims
from rnnc._ir.graph import Graph, Node
from rnnc._ir.types import BOOL, Array
from rnnc._passes.products import scan_bodies
from rnnc._passes.rewriting import Rewriter, made_by, rewrite
from rnnc._trace import Tensor
from rnnc._trace.builder import is_known

_SHALLOW = 2


def spell_out_shallow_products(graph: Graph) -> Graph:
    """In a scan, a product of one or two features, such as an audio sample, becomes elementwise.

    The processor then does it while it waits for the last step. A masked scan keeps its product, and with
    that the prologue which it needs to skip finished rows.
    """

    def spell_out(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | None:
        if node.op != ops.Contract() or rewriter.graph not in bodies:
            return None
        x, matrix = operands
        if matrix.shape[0] not in range(1, _SHALLOW + 1) or (weights := matrix.known) is None:
            return None
        first, *others = (t.narrow(x, x.ndim - 1, index, 1) * row for index, row in enumerate(weights))
        return sum(others, first)

    bodies = {body for body in scan_bodies(graph) if all(x.dtype != BOOL for x in body.input_types)}
    return rewrite(graph, spell_out) if bodies else graph


def reshape_products(graph: Graph) -> Graph:
    return rewrite(graph, _reshape_product)


def _reshape_product(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | None:
    if not isinstance(node.op, ops.Contract):
        return None
    (a, b), batch, depth = operands, node.op.batch, node.op.depth
    rows, columns = a.shape[batch:-depth], b.shape[-1]
    if (
        depth == len(rows) == 1
        and not is_known(b.value)
        and (weights := _same_in_every_batch(a, batch)) is not None
    ):
        # Only the right operand is packed, and has its columns in vectors.
        return t.moveaxis(t.moveaxis(b, -1, -2) @ weights.T, -1, -2)
    narrow = isinstance(columns, int) and dims.at_least(dims.product(b.shape[batch:-1]), 16 * columns**2)
    is_shared = is_known(b.value) or (b.type.is_static and all(size == 1 for size in b.shape[:batch]))
    is_flat = 1 in (dims.product(rows), dims.product(b.shape[batch:-1]), columns)
    if (narrow and columns in (1, 2)) or (is_flat and not is_shared):
        # Vectors along the columns would be mostly empty, or a tile would reuse nothing.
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
