"""Tests such as `time > 0`, which a graph keeps only for empty inputs. In a stream they are constants."""

from dataclasses import replace

import numpy as np

from rnnc._ir import dims
from rnnc._ir.graph import Graph, Node, Value
from rnnc._ops import Constant, Elementwise, Size, origin


def without_size_tests(graph: Graph) -> tuple[Graph, dict[Value, bool]]:
    """The nodes that are still needed once those tests are known, and the result of each test."""
    known = {node: result for node in graph.nodes if (result := _settled(node)) is not None}
    rest = replace(graph, nodes=tuple(node for node in graph.nodes if node not in known))
    return rest.pruned() if known else graph, {node.outputs[0]: result for node, result in known.items()}


def _settled(node: Node) -> bool | None:
    if not isinstance(node.op, Elementwise) or node.op.function not in ("lt", "le", "eq", "ne"):
        return None
    match [x.node and x.node.op for x in map(origin, node.inputs)]:
        case [Size(a), Constant(b)] | [Constant(a), Size(b)] if node.outputs[0].type.size == 1:
            left, right = (x.item() if isinstance(x, np.ndarray) else x for x in (a, b))
            if node.op.function in ("lt", "le"):
                return dims.at_least(right, left + (node.op.function == "lt"))
            return None if dims.equal(left, right) is None else node.op.function == "ne"
    return None
