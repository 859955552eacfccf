"""TensorRT has no float64. What rnnc widens for accuracy gets a float32 form, and the rest is refused."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._ir.graph import Node
from rnnc._ir.program import Program
from rnnc._ir.types import DOUBLE, FLOAT
from rnnc._passes.rewriting import Rewriter, rewrite
from rnnc._trace import Tensor


def without_doubles(program: Program) -> Program:
    for port, type in zip(program.inputs, program.graph.input_types):
        if type.dtype == DOUBLE:
            raise _refusal(f"the input {port.name!r} is")
    graph = rewrite(program.graph, _replace_widened)
    for node in graph.walk():
        if any(value.type.dtype == DOUBLE for value in node.outputs):
            raise _refusal(f"the layer {node.source!r} works in" if node.source else "the model works in")
    return replace(program, graph=graph)


def _refusal(subject: str) -> UnsupportedError:
    return UnsupportedError(
        f"{subject} float64, which TensorRT does not have; compile a float32 version of the model, "
        'or export this one with to="onnx", "tvm" or "c"'
    )


def _replace_widened(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Sequence[Tensor] | None:
    match node.op:
        case ops.Composite(name, _, attributes, body) if any(
            value.type.dtype == DOUBLE for inner in body.walk() for value in inner.outputs
        ):
            options = dict(attributes)
            if name not in ("cumsum", "in_double") or any(x.dtype == DOUBLE for x in operands):
                return rewriter.replay(body, operands)
            if options.get("function") == "add":
                return _compensated_cumsum(operands[0], options["exclusive"], options["reverse"])
            return Rewriter(_in_float32).replay(body, operands)
    return None


def _in_float32(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Sequence[Tensor] | Tensor | None:
    match node.op:
        case ops.Elementwise("to_double" | "to_float"):
            return t.cast(operands[0], FLOAT)
        case ops.Constant(array) if array.dtype == np.float64:
            return t.as_tensor(array, FLOAT)
        case ops.Composite(body=body):
            return rewriter.replay(body, operands)
    return None


def _compensated_cumsum(x: Tensor, exclusive: bool, reverse: bool) -> list[Tensor]:
    """The total is a pair: its nearest float32, and what that leaves over."""

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        rounded, lost = _exact_sum(state[0], items[0])
        total, rest = _exact_sum(rounded, lost + state[1])
        return [total, rest], [state[0] if exclusive else total]

    return t.scan(step, [t.zeros(x.shape[1:])] * 2, [x], reverse=reverse)[1]


def _exact_sum(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Knuth's two-sum: the rounded sum, and its rounding error."""
    total = a + b
    share = total - a
    return total, t.where(abs(total) < np.inf, (a - (total - share)) + (b - share), 0)
