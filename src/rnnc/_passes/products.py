"""Merging and splitting matrix products, so that there are few and the hoisting pass can move them."""

import numpy as np

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._ir.graph import Graph, Node, Value
from rnnc._ir.types import Array
from rnnc._passes.rewriting import Rewriter, is_worth_copying, made_by, rewrite, spread_constant
from rnnc._trace import Tensor
from rnnc._trace.builder import is_known, known_array

_ADD = ops.Elementwise("add")


def merge_sibling_products(graph: Graph) -> Graph:
    """Products of one operand with several weights, such as a gate each, become one wide product."""
    merged: dict[Node, Tensor] = {}
    bodies = {body for body in scan_bodies(graph) if not scan_bodies(body)}

    def may_join(node: Node, is_in_step: bool) -> bool:
        """In an innermost step, one product may also be swept, which repays a copy of any size."""
        has_weights = isinstance(node.op, ops.Contract) and is_known(node.inputs[1])
        return has_weights and (is_in_step or is_worth_copying(node.inputs[1]))

    def merge(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | None:
        if node in merged or not may_join(node, is_in_step := rewriter.graph in bodies):
            return merged.pop(node, None)
        users = [
            x for x in rewriter.graph.users[node.inputs[0]] if x.op == node.op and may_join(x, is_in_step)
        ]
        if len(users) < 2:
            return None
        siblings = {x: matrix for x in users if (matrix := known_array(x.inputs[1])) is not None}
        (wide,) = rewriter.emit(
            node.op, [operands[0], t.typed_constant(np.concatenate(list(siblings.values()), -1))]
        )
        widths = [matrix.shape[-1] for matrix in siblings.values()]
        merged.update(zip(siblings, t.split(wide, widths)))
        adders, biases = zip(*(_bias_after(rewriter.graph, x) for x in siblings))
        if None not in adders:  # they are then added as each tile of the product ends
            merged.update(zip(adders, t.split(wide + np.concatenate(biases), widths)))
        return merged.pop(node)

    return rewrite(graph, merge)


def _bias_after(graph: Graph, product: Node) -> tuple[Node, Array] | tuple[None, None]:
    """The product's only user, if that adds a constant to each column, and those constants."""
    (y,) = product.outputs
    if graph.use_count(y) == 1 and y not in graph.outputs:
        (user,) = graph.users[y]
        bias = spread_constant(Tensor(user.inputs[user.inputs[0] is y])) if user.op == _ADD else None
        if bias is not None and (bias.size,) == bias.shape[-1:] == y.type.shape[-1:]:
            return user, bias.ravel()
    return None, None


def split_joined_products(graph: Graph) -> Graph:
    """In a scan, concat(x, h) @ w becomes x @ w1 + h @ w2, so that the part on x can be hoisted."""

    def split(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | None:
        if node.op != ops.Contract() or rewriter.graph not in bodies or not operands[1].type.is_static:
            return None
        joined = made_by(operands[0], ops.Concat)
        if joined is None or joined[0].axis != operands[0].ndim - 1:
            return None
        if not is_known(operands[1].value) and not _has_early_part(node.inputs[0], bodies[rewriter.graph]):
            return None
        first, *others = (
            x @ w for x, w in zip(joined[1], t.split(operands[1], [x.shape[-1] for x in joined[1]], 0))
        )
        return sum(others, first)

    bodies = scan_bodies(graph)
    return rewrite(graph, split) if bodies else graph


def _has_early_part(joined: Value, scan: ops.Scan) -> bool:
    """Whether one of the joined values does not wait for the last step."""
    late = set(scan.groups(scan.body.inputs)[1])
    for node in scan.body.nodes:
        late.update(() if late.isdisjoint(node.inputs) else node.outputs)
    return joined.node is not None and not late.issuperset(joined.node.inputs)


def scan_bodies(graph: Graph) -> dict[Graph, ops.Scan]:
    return {node.op.body: node.op for node in graph.walk() if isinstance(node.op, ops.Scan)}
