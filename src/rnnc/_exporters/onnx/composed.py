"""Functions that ONNX lacks, or that runtimes get wrong in their tails, from those that they get right."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._ir.graph import Graph, Node, Value
from rnnc._ir.types import DOUBLE, FLOAT, DType
from rnnc._passes.rewriting import Rewriter, rewrite
from rnnc._trace import Tensor
from rnnc._trace.builder import current

_SERIES_BELOW = 0.25
_SERIES_TERMS = {FLOAT: 4, DOUBLE: 10}  # enough for log1p and erf below that
_ERFC_FITS = {FLOAT: (10.0, 8), DOUBLE: (26.5, 22)}  # about where erfc underflows, and the degree of the fit
_MOVES = (ops.Slice, ops.Reshape, ops.Transpose, ops.Broadcast)


def expm1(x: Tensor) -> Tensor:
    return t.tanh(x * 0.5) * (t.exp(x) + 1)  # it does not cancel near zero


def log1p(x: Tensor) -> Tensor:
    """Near zero, the series of 2 * atanh(x / (2 + x))."""
    ratio = x / (2 + x)
    series = _polynomial(ratio * ratio, [1 / (2 * n + 1) for n in range(_SERIES_TERMS[x.dtype])])
    return t.where(abs(x) < _SERIES_BELOW, x * (series / (1 + 0.5 * x)), t.log(1 + x))


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + t.exp(-x))


def atan(x: Tensor) -> Tensor:
    """For float64: the float32 angle, corrected by a remainder so small that it equals its own tangent."""
    x = t.clip(x, -1e30, 1e30)
    near = t.cast(t.atan(t.cast(x, FLOAT)), DOUBLE)
    sine, cosine = t.sin(near), t.cos(near)
    return near + (x * cosine - sine) / (cosine + x * sine)


def erf(x: Tensor) -> Tensor:
    terms = [(-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(_SERIES_TERMS[x.dtype])]
    series = x * _polynomial(x * x, [term * 2 / math.sqrt(math.pi) for term in terms])
    tail = _upper_tail(x)
    return t.where(abs(x) < _SERIES_BELOW, series, t.where(x < 0, tail - 1, 1 - tail))


def erfc(x: Tensor) -> Tensor:
    tail = _upper_tail(x)
    return t.where(x < 0, 2 - tail, tail)


def _upper_tail(x: Tensor) -> Tensor:
    """erfc(|x|), as exp(-x * x) * u * p(u) with u = 2 / (2 + |x|)."""
    x = t.minimum(abs(x), 2 * _ERFC_FITS[x.dtype][0])
    u, coarse = 2 / (2 + x), t.floor(x * 16) / 16  # its square is exact, as the exponential needs
    fit = _erfc_fit(x.dtype)
    offset, scale = map(float, fit.mapparms())
    scaled = u * _polynomial(u * scale + offset, [float(each) for each in fit.coef.real])
    return t.exp((coarse - x) * (coarse + x)) * scaled * t.exp(-coarse * coarse)


@cache
def _erfc_fit(dtype: DType) -> Polynomial:
    """The p of `_upper_tail`."""
    end, degree = _ERFC_FITS[dtype]
    points = np.unique(np.float32(2 / np.linspace(2 / (2 + end), 1, 2000) - 2)).tolist()  # with exact squares
    u = 2 / (2 + np.array(points))
    fit = Chebyshev.fit(u, np.array([math.erfc(x) * math.exp(x * x) for x in points]) / u, degree)
    return Polynomial(np.polynomial.chebyshev.cheb2poly(fit.coef), fit.domain)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result = (result + coefficient) * x
    return result + coefficients[0]


def with_exact_sigmoids(graph: Graph) -> Graph:
    """ONNX Runtime's Sigmoid has no correct digit below 1e-7. It is kept only for the gates of a loop."""

    def expand(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | None:
        if node.op != ops.Elementwise("sigmoid"):
            return None
        is_gate = current().parent is not None and _only_scales(rewriter.graph, node.outputs[0])
        return None if is_gate and operands[0].dtype == FLOAT else sigmoid(operands[0])

    return rewrite(graph, expand)


def _only_scales(graph: Graph, value: Value) -> bool:
    """Whether the value, or 1 minus it, is only ever used as a factor."""
    for user in graph.users[value]:
        passes_on = isinstance(user.op, _MOVES) or user.op == ops.Elementwise("sub")
        if user.op != ops.Elementwise("mul") and not (passes_on and _only_scales(graph, user.outputs[0])):
            return False
    return value not in graph.outputs
