"""How large a constant is added to each product, against what its weights make of inputs of size 1.

A large one cancels an offset in the inputs, such as the 101,325 Pa in a reading of pressure. The result is
then a small difference of large numbers, which rounded weights would lose.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from rnnc import _ops as ops
from rnnc._ir import dims
from rnnc._ir.graph import Graph, Node
from rnnc._ir.stores import in_memory_order
from rnnc._ir.types import Array, stored_elements

_MOVES = (ops.Broadcast, ops.Reshape, ops.Transpose, ops.Slice, ops.Concat, ops.Pad)
_SAMPLE = 1 << 16  # elements

# The typical size of a constant; or, for each product that a value is a sum of, that of its share.
_Size: TypeAlias = float | dict[Node, float]


def relative_offsets(graph: Graph) -> dict[Node, float]:
    found: dict[Node, float] = {}
    _follow(graph, [{} for _ in graph.inputs], found)
    return found


def _follow(graph: Graph, inputs: Sequence[_Size], found: dict[Node, float]) -> list[_Size]:
    sizes = dict(zip(graph.inputs, inputs))
    for node in graph.nodes:
        op, operands = node.op, [sizes[value] for value in node.inputs]
        results: list[_Size] = [{} for _ in node.outputs]
        if isinstance(op, ops.Composite):
            results = _follow(op.body, operands, found)
        elif isinstance(op, ops.Cond):
            for branch in op.graphs:
                _follow(branch, operands[1:], found)
        elif isinstance(op, ops.Scan):
            constants, carries, sequences = op.groups(operands)
            _follow(op.body, [*constants, *({} for _ in carries), *sequences], found)
        elif results and not all(isinstance(x.op, ops.Take) for x in graph.users[node.outputs[0]] or [node]):
            results = [_result(node, operands, found)]
        sizes.update(zip(node.outputs, results))
    return [sizes[value] for value in graph.outputs]


def _result(node: Node, operands: list[_Size], found: dict[Node, float]) -> _Size:
    constants = [size for size in operands if isinstance(size, float)]
    shares = {key: share for size in operands if isinstance(size, dict) for key, share in size.items()}
    match node.op:
        case ops.Constant() as constant if node.outputs[0].type.dtype.is_float:
            return constant.summary(typical_size)
        case ops.Contract(_, depth) if constants:
            terms = dims.product(node.inputs[0].type.shape[-depth:])
            return {node: constants[0] * math.sqrt(terms)} if isinstance(terms, int) else {}
        case ops.Elementwise("add" | "sub") if len(constants) < 2:
            for product, share in shares.items() if constants else ():
                found[product] = max(found.get(product, 0), constants[0] / share if share else 0)
            return shares
        case ops.Elementwise("mul") if len(constants) == 1:
            return {product: share * constants[0] for product, share in shares.items()}
        case ops.Elementwise("add" | "sub"):
            return max(constants)
        case op if isinstance(op, _MOVES):
            return max(constants) if len(constants) == len(operands) else shares
    return {}


def typical_size(array: Array) -> float:
    stored = in_memory_order(stored_elements(array)).reshape(-1)
    sample = stored[:: stored.size // _SAMPLE | 1].astype(np.float64)
    sample = sample[np.abs(sample) < 1e30]  # the rest are masks
    return math.sqrt(np.square(sample).sum() / max(sample.size, 1))
