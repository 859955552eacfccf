"""Float64 for TensorRT, which lacks it. A model's own float64 tensors are refused.

Python's floats, and the doubles that rnnc adds for accuracy, are emulated in double-float arithmetic. Each
is a *pair* along a new last axis: the nearest float32, and the remainder. Arithmetic, logarithms and casts
keep both parts. Any other op works on the first alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._exporters.preparation import traced, with_port_types
from rnnc._ir import dims
from rnnc._ir.graph import Graph, Node
from rnnc._ir.program import Program
from rnnc._ir.types import DOUBLE, FLOAT, Array, TensorType
from rnnc._passes.rewriting import Rewriter
from rnnc._trace import Tensor
from rnnc._trace.tensor import emit

_WIDENING_LAYERS = ("cumsum", "in_double")
_NEED_EVERY_DIGIT = tuple(map(ops.Elementwise, ("sin", "cos", "fmod")))
_NOISE = 2.0**-46  # a pair this near to a whole number, for its size, is taken to be that number
_EXPONENTS = np.arange(-126, 127)


def refuse_doubles(program: Program) -> None:
    for port, type in zip(program.inputs, program.graph.input_types):
        if type.dtype == DOUBLE:
            raise _refusal(f"the input {port.name!r} is")
    _refuse_layers(program.graph)


def _refuse_layers(graph: Graph) -> None:
    for node in graph.nodes:
        most = 0 if node.op in _NEED_EVERY_DIGIT else 1
        if any(y.type.dtype == DOUBLE and not dims.at_least(most, y.type.size) for y in node.outputs):
            raise _refusal(f"the layer {node.source!r} works in" if node.source else "the model works in")
        if not (isinstance(node.op, ops.Composite) and node.op.name in _WIDENING_LAYERS):
            for body in node.op.graphs:
                _refuse_layers(body)


def _refusal(subject: str) -> UnsupportedError:
    return UnsupportedError(
        f"{subject} float64, which TensorRT does not have; compile a float32 version of the model, "
        'or export this one with to="onnx", "tvm" or "c"'
    )


def with_pairs(program: Program) -> Program:
    """Emulates every double. Ports change too, since a stream keeps its running totals in float64."""

    def emulated(*inputs: Tensor) -> list[Tensor]:
        outputs = Rewriter(_emulate).replay(program.graph, inputs)
        fed_back = dict(program.state).values()
        is_result = [port.dtype == "float64" and port.name not in fed_back for port in program.outputs]
        return [y[..., 0] if rounds else y for y, rounds in zip(outputs, is_result)]

    types = [TensorType(FLOAT, (*x.shape, 2)) if x.dtype == DOUBLE else x for x in program.graph.input_types]
    return with_port_types(replace(program, graph=traced(emulated, types)), {"float64": "float32"})


def _emulate(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Sequence[Tensor] | Tensor | None:
    inner = (each for body in node.op.graphs for each in body.walk())
    if not any(x.type.dtype == DOUBLE for each in (node, *inner) for x in (*each.inputs, *each.outputs)):
        return None
    match node.op:
        case ops.Scan() | ops.Cond():
            return None
        case ops.Composite(body=body):
            return rewriter.replay(body, operands)
        case ops.Constant(array):
            return _constant(array)
        case ops.Broadcast(shape) | ops.Reshape(shape):
            return rewriter.emit(replace(node.op, shape=(*shape, 2)), operands)
        case ops.Elementwise("select"):
            return t.where(t.expand_dims(operands[0], -1), *operands[1:])
        case ops.Elementwise(function) if function in _FUNCTIONS:
            return _FUNCTIONS[function](*operands)
    rounded = [x[..., 0] if type.dtype == DOUBLE else x for x, type in zip(operands, node.input_types)]
    (y,) = rewriter.emit(node.op, rounded)
    return _exact(y) if node.outputs[0].type.dtype == DOUBLE else y


def _constant(array: Array) -> Tensor:
    with np.errstate(all="ignore"):
        high = array.astype(np.float32)
        return t.as_tensor(np.stack([high, np.where(np.isfinite(high), array - high, 0)], -1))


def _exact(x: Tensor) -> Tensor:
    return t.stack([x, t.zeros(x.shape)], -1)


def _pair(large: Tensor, small: Tensor) -> Tensor:
    """Renormalises a result and its correction into a pair. After an overflow the correction is dropped."""
    small = t.where(abs(small) < math.inf, small, 0)
    high = large + small
    return t.stack([high, t.where(abs(high) < math.inf, small - (high - large), 0)], -1)


def _add(a: Tensor, b: Tensor) -> Tensor:
    """Knuth's two-sum gives the rounding error of the first parts."""
    x, y = a[..., 0], b[..., 0]
    share = (x + y) - x
    return _pair(x + y, (x - ((x + y) - share)) + (y - share) + (a[..., 1] + b[..., 1]))


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """Dekker's product gives the rounding error, from each factor's leading bits and the rest."""
    x, y = a[..., 0], b[..., 0]
    lead_x, lead_y = t.rounded_to(x, "bfloat16"), t.rounded_to(y, "bfloat16")
    rest_x, rest_y = x - lead_x, y - lead_y
    error = lead_x * lead_y - x * y + lead_x * rest_y + rest_x * lead_y + rest_x * rest_y
    return _pair(x * y, error + (x * b[..., 1] + a[..., 1] * y))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    quotient = a[..., 0] / b[..., 0]
    return _pair(quotient, _add(a, -_multiply(b, _exact(quotient)))[..., 0] / b[..., 0])


def _log(a: Tensor) -> Tensor:
    """The nearest power of two is taken out, and its logarithm is added as a pair."""
    x = a[..., 0]
    exponent = t.cast(t.round(t.log(x) / math.log(2)), t.INT)
    row = t.clip(exponent, _EXPONENTS[0], _EXPONENTS[-1]) - _EXPONENTS[0]
    power, whole = (emit(ops.Take(0), _constant(y), row) for y in (2.0**_EXPONENTS, math.log(2) * _EXPONENTS))
    return _add(whole, _pair(t.log(x / power[..., 0]), a[..., 1] / x))


def _widened(x: Tensor) -> Tensor:
    high = t.cast(x, FLOAT)
    return _pair(high, t.cast(x - t.cast(high, t.INT), FLOAT)) if x.dtype == t.INT else _exact(high)


def _floor(a: Tensor) -> Tensor:
    whole = t.floor(a[..., 0])
    return _pair(whole, t.where(whole == a[..., 0], t.floor(a[..., 1] + _NOISE * abs(whole)), 0))


def _to_int(a: Tensor) -> Tensor:
    whole = t.where(a[..., :1] < 0, -_floor(-a), _floor(a))
    return t.cast(whole[..., 0], t.INT) + t.cast(whole[..., 1], t.INT)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, -b),
    "neg": lambda a: -a,
    "mul": _multiply,
    "div": _divide,
    "log": _log,
    "floor": _floor,
    "ceil": lambda a: -_floor(-a),
    "to_double": _widened,
    "to_float": lambda a: a[..., 0],
    "to_int": _to_int,
}
