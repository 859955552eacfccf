"""Elementwise functions built from the primitives. They are right in their tails, and at 0, inf and NaN."""

import math

import numpy as np

from rnnc import _trace as t
from rnnc._trace import Operand, Tensor


def log2(x: Operand) -> Tensor:
    return _logarithm(t.floating(x), 2.0)


def log10(x: Operand) -> Tensor:
    return _logarithm(t.floating(x), 10.0)


def _logarithm(x: Tensor, base: float) -> Tensor:
    """Exact at the powers of `base`, since models round the result to count bits and digits."""
    scale = 1 / math.log(base)
    if x.dtype == t.FLOAT:
        return t.in_double(lambda x: t.log(x) * scale, x)
    most = math.floor(-math.log(np.finfo(np.float64).tiny) * scale)
    whole = t.clip(t.round(t.log(x) * scale), -most, most)
    return whole + t.log(x / t.power(base, whole)) * scale


def exp2(x: Operand) -> Tensor:
    return t.power(2.0, t.floating(x))


def signbit(x: Tensor) -> Tensor:
    """True for negative numbers and for -0."""
    return (x < 0) | (1 / x < 0) if x.dtype.is_float else x < 0


def copysign(a: Operand, b: Operand) -> Tensor:
    a, b = _floats(a, b)
    return t.where(signbit(b), -abs(a), abs(a))


def hypot(a: Operand, b: Operand) -> Tensor:
    """A power of two keeps the squares from overflowing or vanishing."""
    a, b = _floats(a, b)
    exponent, larger = np.finfo(a.dtype.numpy).maxexp, t.maximum(abs(a), abs(b))
    edge, step = 2.0 ** (exponent * 4 // 10), t.as_tensor(2.0 ** (exponent * 7 // 10), a.dtype)
    scale, inverse = (
        t.where(larger > edge, huge, t.where(larger < 1 / edge, tiny, 1))
        for huge, tiny in ((1 / step, step), (step, 1 / step))
    )
    x, y = a * scale, b * scale
    return t.where((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, t.sqrt(x * x + y * y) * inverse)


def atan2(y: Operand, x: Operand) -> Tensor:
    y, x = _floats(y, x)
    is_steep, turn = abs(y) > abs(x), copysign(t.as_tensor(math.pi, x.dtype), y)
    slope = t.where(is_steep, x, y) / t.where(is_steep, y, t.where(x == 0, 1, x))
    angle = t.atan(t.where((abs(x) == math.inf) & (abs(y) == math.inf), t.sign(x) * t.sign(y), slope))
    return t.where(is_steep, 0.5 * turn - angle, t.where(signbit(x), angle + turn, angle))


def logaddexp(a: Operand, b: Operand) -> Tensor:
    a, b = _floats(a, b)
    # One test picks both, so that the gradient is right at a tie too.
    larger, smaller = t.where(a > b, a, b), t.where(a > b, b, a)
    return t.where((a == b) & (abs(a) == math.inf), a, larger + t.log1p(t.exp(smaller - larger)))


def xlogy(a: Operand, b: Operand) -> Tensor:
    a, b = _floats(a, b)
    return t.where((a == 0) & (b == b), 0, a * t.log(b))


def lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """It counts from the nearer end, so that a weight of 0 or 1 gives that end exactly."""
    start, end, weight = _floats(start, end, weight)
    is_near = abs(weight) < 0.5
    if is_near.known is not None and is_near.ndim == 0:
        return start + weight * (end - start) if is_near.known else end + (weight - 1) * (end - start)
    return t.where(is_near, start, end) + t.where(is_near, weight, weight - 1) * (end - start)


def _floats(*operands: Operand) -> list[Tensor]:
    return t.promote(*operands, among=(t.FLOAT, t.DOUBLE))
