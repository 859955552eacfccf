"""The weights in an imported graph, and their names."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._importers.weights import NamedWeight, looks_learned
from rnnc._ir.graph import Graph, Node
from rnnc._ir.types import Array, stored_elements
from rnnc._passes.rewriting import Rewriter, rewrite
from rnnc._trace import Tensor
from rnnc._trace.tensor import emit


class FoundWeight(NamedTuple):
    origin: Hashable
    array: Array
    names: list[str]  # a tied weight has several
    is_trainable: bool


def found_weights(graph: Graph, model: Any) -> list[FoundWeight]:
    """The weights that the graph uses. A PyTorch module gives their names, order and `requires_grad`."""
    used = {node.op.origin: node.op for node in graph.walk() if isinstance(node.op, NamedWeight)}
    found: dict[Hashable, FoundWeight] = {}
    is_module = hasattr(model, "named_modules") and hasattr(model, "training")
    named = model.named_parameters(remove_duplicate=False) if is_module else ()
    for name, item in named:
        if (origin := id(item)) in used:
            entry = FoundWeight(origin, used[origin].array, [], item.requires_grad)
            found.setdefault(origin, entry).names.append(name)
    # A weight that a module uses but does not hold stays frozen, as it would under PyTorch's optimizers.
    rest = [
        FoundWeight(key, op.array, [op.name], op.is_trainable and not is_module)
        for key, op in used.items()
        if key not in found
    ]
    return [*found.values(), *rest]


def with_named_weights(graph: Graph) -> Graph:
    """Marks the constants that look learned, in a graph whose importer has marked none.

    Constants are folded by now, so a tied weight shows as views of one array, with the axes reordered.
    """
    if any(isinstance(node.op, NamedWeight) for node in graph.walk()):
        return graph
    weights: dict[Hashable, NamedWeight] = {}
    counts: Counter[str] = Counter()

    def mark(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | list[Tensor] | None:
        op = node.op
        if isinstance(op, ops.Composite) and any(map(_is_weight, op.body.walk())):
            return rewriter.replay(op.body, operands)
        if not isinstance(op, ops.Constant) or not _is_weight(node):
            return None
        core = stored_elements(op.array)
        order = sorted(range(core.ndim), key=lambda axis: -abs(core.strides[axis]))
        stored = core.transpose(order).squeeze()
        key = (stored.__array_interface__["data"][0], stored.shape, stored.strides)
        if key not in weights:
            layer = node.source or "weight"
            weights[key] = NamedWeight(stored, len(weights), f"{layer}.{counts[layer]}")
            counts[layer] += 1
        x = t.reshape(emit(weights[key]), [core.shape[axis] for axis in order])
        return t.broadcast_to(t.transpose(x, np.argsort(order).tolist()), op.array.shape)

    return rewrite(graph, mark)


def _is_weight(node: Node) -> bool:
    return isinstance(node.op, ops.Constant) and looks_learned(node.op.array)
