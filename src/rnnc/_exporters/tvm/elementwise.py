"""Elementwise functions as TIR expressions."""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from rnnc import _ops as ops
from rnnc._exporters.tvm.kernel import Expr, Formula, Item, Kernel, integer, literal, rule
from rnnc._ir.graph import Node
from rnnc._ir.types import BOOL, DOUBLE, FLOAT, INT, DType


@rule(ops.Elementwise)
def _elementwise(k: Kernel, node: Node, op: ops.Elementwise, xs: Sequence[Item]) -> Formula:
    apply = function(op.function, xs[-1].type.dtype)
    if apply is _tanh:  # it repeats its operand many times
        xs = [k.stored(xs[0])]
    return lambda index: apply(*(x.at(index) for x in xs))


def _rounded_product(a: Expr, b: Expr) -> Expr:
    """The Select keeps LLVM from fusing the product with a sum, which could make a variance negative."""
    return tirx.Select(tirx.isnan(a * b), _like(a, math.nan), a * b)


def function(name: str, dtype: DType) -> Callable[..., Expr]:
    return _BY_TYPE[dtype].get(name) or _ANY_TYPE[name]


def _like(x: Expr, value: float) -> Expr:
    return literal(value, str(x.ty.dtype))


def _from_libm(name: str, dtype: DType) -> Callable[..., Expr]:
    """TVM lacks some of these, and composes others in ways that cancel or overflow."""
    return lambda *xs: tirx.call_pure_extern(dtype.value, name + "f" * (dtype == FLOAT), *xs)


def _rounded(digits: int, least_exponent: int, largest: float) -> Callable[[Expr], Expr]:
    """To a float of fewer bits, in arithmetic that every processor has."""

    def rounded(x: Expr) -> Expr:
        wide = tirx.Cast("float64", x)
        exponent = tirx.max(_from_libm("logb", DOUBLE)(wide), _like(wide, least_exponent))
        unit = _from_libm("exp2", DOUBLE)(tirx.min(exponent, _like(wide, 128)) - _like(wide, digits - 1))
        near = tirx.nearbyint(wide / unit) * unit
        overflows = tirx.abs(near) > _like(wide, largest)
        return tirx.Cast("float32", tirx.Select(overflows, near * _like(wide, math.inf), near))

    return rounded


def _tanh(x: Expr) -> Expr:
    """For float32, where it is faster than libm's. The series does not cancel near zero."""
    square, series = x * x, _like(x, 62 / 2835)
    for coefficient in (-17 / 315, 2 / 15, -1 / 3, 1):
        series = series * square + _like(x, coefficient)
    far = _like(x, 1) - _like(x, 2) / (tirx.exp(x + x) + _like(x, 1))
    return tirx.Select(square < _like(x, 1 / 16), x * series, far)


def _passing_nan(is_chosen: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: tirx.Select(tirx.Or(is_chosen(a, b), tirx.isnan(a)), a, b)


def _to_int(x: Expr) -> Expr:
    inside = tirx.Cast("int64", tirx.Select(tirx.abs(x) < _like(x, 2.0**63), x, _like(x, 0)))
    low = tirx.Select(x <= _like(x, -(2.0**63)), tirx.min_value("int64"), inside)
    return tirx.Select(x >= _like(x, 2.0**63), tirx.max_value("int64"), low)


def _quotient(a: Expr, b: Expr) -> Expr:
    """The processor traps on a division by 0, and on the least integer over -1."""
    is_unsafe = tirx.And(b >= -1, b <= 0)
    return tirx.Select(is_unsafe, a * b, tirx.truncdiv(a, tirx.Select(is_unsafe, integer(1), b)))


def _differ(a: Expr, b: Expr) -> Expr:
    return tirx.Or(tirx.And(a, tirx.Not(b)), tirx.And(tirx.Not(a), b))


_ANY_TYPE: dict[str, Callable[..., Expr]] = {
    **{name: getattr(tirx, name.title()) for name in ("add", "sub", "mul", "min", "max", "select")},
    **{name: getattr(tirx, name.upper()) for name in ("eq", "ne", "lt", "le")},
    "neg": lambda x: -x,
    "abs": tirx.abs,
    "to_float": lambda x: tirx.Cast("float32", x),
    "to_double": lambda x: tirx.Cast("float64", x),
}
_LIBM = ("tanh", "erf", "erfc", "atan", "expm1", "log1p", "pow", "fmod")
_BUILT_IN = ("sqrt", "floor", "ceil", "exp", "log", "sigmoid", "sin", "cos")
_ANY_FLOAT: dict[str, Callable[..., Expr]] = {
    **{name: getattr(tirx, name) for name in _BUILT_IN},
    "mul": _rounded_product,
    "div": tirx.Div,
    "max": _passing_nan(tirx.GT),
    "min": _passing_nan(tirx.LT),
    "ne": lambda a, b: tirx.Or(tirx.NE(a, b), tirx.Or(tirx.isnan(a), tirx.isnan(b))),
    "round": tirx.nearbyint,
    "round_half": _rounded(11, -14, 65504.0),
    "round_bfloat": _rounded(8, -126, 2.0**128 - 2.0**120),
    "to_int": _to_int,
}


def _with_libm(dtype: DType, **own: Callable[..., Expr]) -> dict[str, Callable[..., Expr]]:
    return _ANY_FLOAT | {name: _from_libm(name, dtype) for name in _LIBM} | own


_BY_TYPE: dict[DType, dict[str, Callable[..., Expr]]] = {
    FLOAT: _with_libm(FLOAT, tanh=_tanh),
    DOUBLE: _with_libm(DOUBLE),
    INT: {
        **{name: getattr(tirx, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
        "div": _quotient,
    },
    BOOL: {
        "and": tirx.And,
        "or": tirx.Or,
        "not": tirx.Not,
        "xor": _differ,
        "ne": _differ,
        "eq": lambda a, b: tirx.Not(_differ(a, b)),
        "to_float": lambda x: tirx.Select(x, literal(1, "float32"), literal(0, "float32")),
        "to_double": lambda x: tirx.Select(x, literal(1, "float64"), literal(0, "float64")),
        "to_int": lambda x: tirx.Select(x, integer(1), integer(0)),
    },
}
