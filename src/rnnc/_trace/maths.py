"""Elementwise functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rnnc._ir.types import BOOL, FLOAT, INT, DType
from rnnc._trace.tensor import (
    Operand,
    Tensor,
    apply,
    as_tensor,
    broadcast_shapes,
    broadcast_to,
    cast,
    copied,
    element_type,
    promote,
)

_MOST_FACTORS = 4  # a power of more would gather too much rounding as a product


def _unary(function: str) -> Callable[[Operand], Tensor]:
    def call(x: Operand) -> Tensor:
        return apply(function, x)

    call.__name__ = call.__qualname__ = function
    return call


sqrt, exp, expm1, log, log1p = map(_unary, ["sqrt", "exp", "expm1", "log", "log1p"])
tanh, sigmoid, erf, erfc = map(_unary, ["tanh", "sigmoid", "erf", "erfc"])
sin, cos, atan = map(_unary, ["sin", "cos", "atan"])
floor, ceil, round = map(_unary, ["floor", "ceil", "round"])


def rounded_to(x: Tensor, name: str) -> Tensor:
    """The float32 tensor that holds what a cast to "float16" or "bfloat16" gives."""
    return apply({"float16": "round_half", "bfloat16": "round_bfloat"}[name], cast(x, FLOAT))


def converted(x: Tensor, name: str) -> Tensor:
    """What a cast to the NumPy type `name`, or to "bfloat16", gives. Narrow types are held widened."""
    if name in ("float16", "bfloat16"):
        return rounded_to(x, name)
    dtype = np.dtype(name)
    if dtype.kind not in "iu":
        return cast(x, DType.of(dtype))
    if x.dtype.is_float:  # as on x86, NaN and what does not fit become the least int32 or int64
        limit = 2 ** (31 if dtype.kind == "i" and dtype.itemsize <= 4 else 63)
        return _wrapped(where(abs(x) < float(limit), cast(x, INT), -limit), name)
    return cast(x, INT) if x.dtype == BOOL else _wrapped(x, name)


def _wrapped(x: Tensor, name: str) -> Tensor:
    """Integers brought into the range of the NumPy type `name`, as overflow does."""
    if x.dtype != INT or np.dtype(name).itemsize == 8:
        return x
    limits = np.iinfo(name)
    return ((x - limits.min) & (limits.max - limits.min)) + limits.min if limits.min else x & limits.max


def astype(x: Operand, dtype: Any) -> Tensor:
    """`x` in a type that a user names: the graph's, Python's or NumPy's, which may round or wrap."""
    held = element_type(dtype)
    if isinstance(dtype, DType) or dtype is float or np.dtype(dtype) == held.numpy:
        return copied(x, held)
    return converted(copied(x), np.dtype(dtype).name)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    return apply("select", condition, a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return apply("min", a, b)


def relu(x: Operand) -> Tensor:
    return maximum(x, 0)


def clip(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def sign(x: Tensor) -> Tensor:
    rest = apply("floor", x) if x.dtype.is_float else x  # zero or NaN, with a slope of 0
    return where(x > 0, 1, where(x < 0, -1, rest))


def trunc(x: Tensor) -> Tensor:
    return where(x < 0, ceil(x), floor(x)) if x.dtype.is_float else x


def trunc_divide(a: Operand, b: Operand) -> Tensor:
    """Rounds towards zero. An integer divided by zero gives 0."""
    return trunc(apply("div", a, b))


def fmod(a: Operand, b: Operand) -> Tensor:
    """The remainder with the sign of `a`."""
    a, b = promote(a, b)
    if a.dtype.is_float:
        return apply("fmod", a, b)
    quotient = trunc_divide(a, b)
    return where(quotient == 0, a, a - quotient * b)


def remainder(a: Operand, b: Operand) -> Tensor:
    """The remainder with the sign of `b`, as Python's %."""
    a, b = promote(a, b)
    rest = fmod(a, b)
    return where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def floor_divide(a: Operand, b: Operand) -> Tensor:
    a, b = promote(a, b)
    if not a.dtype.is_float:
        return apply("div", a - remainder(a, b), b)
    rest = fmod(a, b)
    quotient = (a - rest) / b
    quotient = where((rest != 0) & ((rest < 0) != (b < 0)), quotient - 1, quotient)
    whole = floor(quotient)  # the division may have rounded either way
    return where(b == 0, a / b, where(quotient - whole > 0.5, whole + 1, whole))


def power(base: Operand, exponent: Operand) -> Tensor:
    x, y = promote(base, exponent)
    shape = broadcast_shapes(x.shape, y.shape)
    known = y.known
    if known is not None and known.size and (known == known.flat[0]).all():
        n = float(known.flat[0])
        is_short = abs(n) <= _MOST_FACTORS and (2 * n).is_integer() and x.known is None
        if is_short if x.dtype.is_float else 0 <= n <= 64:
            result = _repeated_product(x, int(abs(n)))
            if not n.is_integer():
                result = sqrt(x) if abs(n) < 1 else where(x == -math.inf, math.inf, result * sqrt(x))
            return broadcast_to(1 / result if n < 0 else result, shape)
    return _integer_power(x, y) if x.dtype == INT else apply("pow", x, y)


def _repeated_product(x: Tensor, count: int) -> Tensor:
    if count <= 1:
        return x if count else as_tensor(1, x.dtype)
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    """By squaring. It wraps round, as the hashes that are written with it expect."""
    bits = 63 if y.known is None else int(y.known.max(initial=1)).bit_length()
    result, square = cast(as_tensor(1), INT), x
    for bit in range(bits):
        result, square = where((y & (1 << bit)) != 0, result * square, result), square * square
        if bit < 62 and square.known is not None and not square.known.any():  # an even base, as in a shift
            result = where(y >= 2 << bit, 0, result)
            break
    return where((abs(x) != 1) & (y < 0), 0, result)
