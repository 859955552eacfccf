"""Circular and hyperbolic functions built from the primitives."""

import math

from rnnc import _trace as t
from rnnc._trace import Tensor

_LARGE = 1e9  # from here on, x * x + 1 rounds to x * x


def tan(x: Tensor) -> Tensor:
    return t.sin(x) / t.cos(x)


def asin(x: Tensor) -> Tensor:
    return t.atan(x / t.sqrt((1 - x) * (1 + x)))


def acos(x: Tensor) -> Tensor:
    return 2 * t.atan(t.sqrt((1 - x) / (1 + x)))


def sinh(x: Tensor) -> Tensor:
    """From the half angle, since exp(x) overflows before the result does."""
    up, down = t.expm1(0.5 * x), t.expm1(-0.5 * x)
    return 0.5 * (up - down) * (up + down + 2)


def cosh(x: Tensor) -> Tensor:
    up, down = t.exp(0.5 * x), t.exp(-0.5 * x)
    return 0.5 * up * up + 0.5 * down * down


def asinh(x: Tensor) -> Tensor:
    size = t.where(x < 0, -x, x)  # with abs, the slope at 0 would be 0
    near = t.log1p(size + x * x / (1 + t.sqrt(1 + x * x)))
    y = t.where(size < _LARGE, near, t.log(size) + math.log(2))
    return t.where(x < 0, -y, y)


def acosh(x: Tensor) -> Tensor:
    near = t.log1p(x - 1 + t.sqrt(x - 1) * t.sqrt(x + 1))
    return t.where(x < _LARGE, near, t.log(x) + math.log(2))


def atanh(x: Tensor) -> Tensor:
    return 0.5 * (t.log1p(x) - t.log1p(-x))
