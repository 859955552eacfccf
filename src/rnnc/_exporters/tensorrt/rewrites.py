"""Rewrites of what TensorRT rejects, computes inexactly or crashes on."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._exporters.preparation import LONGEST_PLAIN_SUM, Bounds, with_port_types
from rnnc._ir import dims
from rnnc._ir.graph import Graph, Node
from rnnc._ir.program import Program
from rnnc._passes.rewriting import Rewriter, rewrite
from rnnc._trace import Tensor
from rnnc._trace.builder import current
from rnnc._trace.tensor import apply

_Sizes: TypeAlias = Mapping[str, int]
_Results: TypeAlias = Sequence[Tensor] | Tensor | None  # of a rule; None keeps the node

_MOST_STEPS = 1 << 16  # of a loop that stops by itself, since here it must run to its limit
_PLACE_VALUES = 1 << np.arange(63, dtype=np.int64)
_DIGIT_BITS = 12
_PORT_TYPES = {"int8": "int32", "uint8": "int32", "int16": "int32", "uint16": "int32"}
_PORT_TYPES |= {"uint32": "int64", "uint64": "int64"}


def with_wide_ports(program: Program) -> Program:
    """TensorRT's integers have 32 or 64 bits."""
    return with_port_types(program, _PORT_TYPES)


def adapt(graph: Graph, bounds: Bounds, greatest: Mapping[str, int] | None = None) -> Graph:
    """Applies them all. `greatest` gives the most that the profile allows of each size."""
    sizes = greatest or {}
    ones = {name: size for name, size in sizes.items() if size == 1}
    first = (_exact_fmod, partial(_sum_in_blocks, sizes))
    for rule in (*first, partial(_avoid_empty, bounds), partial(_avoid_one_row, ones), _replace_unsupported):
        graph = rewrite(graph, rule)
    return graph


def _sum_in_blocks(greatest: _Sizes, rewriter: Rewriter, node: Node, operands: list[Tensor]) -> _Results:
    """TensorRT does not say in what order it adds, and a long sum taken term by term loses its digits."""
    if not (isinstance(node.op, ops.Reduce) and node.op.function == "add" and operands[0].dtype == t.FLOAT):
        return None
    (x,), axes = operands, node.op.axes
    terms = dims.product(x.shape[axis] for axis in axes)
    if not dims.at_least(dims.substitute(terms, greatest), 4 * LONGEST_PLAIN_SUM):
        return None
    kept, blocks = node.outputs[0].type.shape, dims.ceildiv(terms, LONGEST_PLAIN_SUM)
    rows = t.reshape(t.transpose(x, sorted(range(x.ndim), key=axes.__contains__)), [*kept, terms])
    rows = t.pad(rows, [(0, blocks * LONGEST_PLAIN_SUM - terms)])
    return t.sum(t.sum(t.reshape(rows, [*kept, blocks, LONGEST_PLAIN_SUM]), -1), -1)


def _exact_fmod(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | None:
    """TensorRT's Mod rounds its quotient times the divisor. In this long division no product rounds."""
    if node.op != ops.Elementwise("fmod"):
        return None
    a, b = operands[0], abs(operands[1])
    high = t.rounded_to(b, "bfloat16")
    middle = t.rounded_to(b - high, "bfloat16")
    parts = high, middle, b - high - middle  # of 8 bits each

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        rest, root = state[0], items[0]  # a digit's place value may be too large for float32; its root is not
        digit = t.round(rest / (b * root * root))
        for part in parts:
            rest = rest - part * root * digit * root
        return [t.where((digit == 0) | (b * root * root == np.inf), state[0], rest)], []

    (rest,), _ = t.scan(step, [abs(a)], [t.as_tensor(2.0 ** np.arange(126, -1, -_DIGIT_BITS // 2))])
    rest = t.where(abs(a) == np.inf, np.nan, t.where(rest < 0, rest + b, rest))
    return t.where(a < 0, -rest, rest)


def _avoid_one_row(ones: _Sizes, rewriter: Rewriter, node: Node, operands: list[Tensor]) -> _Results:
    """On a product of one row inside a loop, the builder may fail or never end. So it gets a second row."""
    match node.op:
        case ops.Composite("lstm" | "gru" | "rnn") if dims.substitute(operands[0].shape[1], ones) == 1:
            return rewriter.replay(node.op.body, operands)
        case ops.Contract(batch, depth) if current().parent is not None:
            a, b = operands
            rows = dims.product(a.shape[batch:-depth])
            if dims.substitute(rows, ones) == 1:
                a = t.reshape(a, [*a.shape[:batch], rows, *a.shape[-depth:]])
                y = t.contract(t.pad(a, [(0, 1), *[(0, 0)] * depth]), b, batch=batch, depth=depth)
                return t.reshape(t.narrow(y, batch, 0, rows), node.outputs[0].type.shape)
    return None


def _avoid_empty(bounds: Bounds, rewriter: Rewriter, node: Node, operands: list[Tensor]) -> _Results:
    """Gives every loop at least one step. An empty one needs a branch, on which the builder may crash."""
    op = node.op
    if isinstance(op, ops.Composite) and not all(bounds.at_least(n, 1) for n in node.outputs[0].type.shape):
        return rewriter.replay(op.body, operands)
    if not isinstance(op, ops.Scan) or bounds.at_least(op.length, 1):
        return None
    constants, carries, sequences = op.groups(operands)
    steps = op.length + 1  # the added one is last in the order of running, and changes nothing
    width = (1, 0) if op.reverse else (0, 1)
    padded = [t.pad(x, [width, *[(0, 0)] * (x.ndim - 1)]) for x in sequences]
    is_real = t.arange(steps) != (0 if op.reverse else op.length)

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = rewriter.replay(op.body, [*constants, *state, *items[1:]])
        return [t.where(items[0], new, old) for new, old in zip(results, state)], results[op.carries :]

    finals, stacks = t.scan(step, carries, [is_real, *padded], reverse=op.reverse, early_exit=op.early_exit)
    return finals + [t.narrow(y, 0, width[0], op.length) for y in stacks]


def _replace_unsupported(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> _Results:
    is_inner = current().parent is not None
    match node.op:
        case ops.Elementwise("not") if operands[0].dtype == t.INT:
            return -1 - operands[0]
        case ops.Elementwise("and" | "or" | "xor" as function) if operands[0].dtype == t.INT:
            return _bit_by_bit(function, *operands)
        case ops.Cond(then, otherwise) if is_inner:  # it cannot branch on a value that a loop computes
            pairs = zip(rewriter.replay(then, operands[1:]), rewriter.replay(otherwise, operands[1:]))
            return [t.where(operands[0], *pair) for pair in pairs]
        case ops.Composite("lstm" | "gru" | "rnn", body=body) if is_inner:
            return rewriter.replay(body, operands) if not isinstance(operands[0].shape[0], int) else None
        case ops.Scan() as op:
            return _plain_scan(rewriter, node, op, operands)
    return None


def _plain_scan(rewriter: Rewriter, node: Node, op: ops.Scan, operands: list[Tensor]) -> list[Tensor]:
    """The scan as TensorRT needs it: with no early exit, and with at least one carry.

    Inside another loop it cannot stack along a dynamic axis. There each stack becomes a carry, of which
    every step sets one row.
    """
    carries_stacks = current().parent is not None and not isinstance(op.length, int)
    if op.early_exit and isinstance(op.length, int) and op.length > _MOST_STEPS:
        raise UnsupportedError(
            f"the loop {node.source!r} has no limit on its steps, and in TensorRT a loop always runs to its "
            f"limit; give it one of at most {_MOST_STEPS} in the model"
        )
    constants, carries, sequences = op.groups(operands)
    stack_types = [value.type for value in node.outputs[op.carries :]] if carries_stacks else []
    extra = [t.zeros(x.shape, x.dtype) for x in stack_types] or ([] if carries else [t.zeros([1])])

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        own, held = state[: op.carries], state[op.carries :]
        results = rewriter.replay(op.body, [*constants, *own, *items[: len(sequences)]])
        following, ys = results[: op.carries], results[op.carries :]
        if op.early_exit:
            following = [t.where(own[0], new, old) for new, old in zip(following, own)]
            ys = [t.where(own[0], y, t.zeros([], y.dtype)) for y in ys]
        if not stack_types:
            return following + held, ys
        is_now = t.arange(op.length) == items[-1]
        rows = (t.reshape(is_now, [op.length, *[1] * y.ndim]) for y in ys)
        return following + [t.where(*each) for each in zip(rows, ys, held)], []

    scanned = [*sequences, t.arange(op.length)] if stack_types else sequences
    finals, stacks = t.scan(step, [*carries, *extra], scanned, length=op.length, reverse=op.reverse)
    return finals if stack_types else finals[: op.carries] + stacks


def _bit_by_bit(function: str, a: Tensor, b: Tensor) -> Tensor:
    """TensorRT has these functions for booleans alone."""
    places = t.as_tensor(_PLACE_VALUES)

    def bits(x: Tensor) -> Tensor:
        shifted = apply("div", t.expand_dims(t.where(x < 0, -1 - x, x), -1), places)
        return (shifted != apply("div", shifted, 2) * 2) != t.expand_dims(x < 0, -1)

    is_negative = apply(function, a < 0, b < 0)
    flipped = apply(function, bits(a), bits(b)) != t.expand_dims(is_negative, -1)
    magnitude = t.sum(t.cast(flipped, t.INT) * places, [-1])
    return t.where(is_negative, -1 - magnitude, magnitude)
