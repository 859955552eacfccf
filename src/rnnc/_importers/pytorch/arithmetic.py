"""Python's arithmetic on numbers that are only known when the model runs.

A result stays a formula in the sizes for as long as one gives Python's answer, and is a scalar of the graph
from there on. Such integers have 64 bits, so a call fails where Python would go beyond them.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from rnnc import _trace as t
from rnnc._importers.branches import refuse_empty_axes
from rnnc._importers.pytorch import rounding
from rnnc._importers.pytorch.conditions import Condition, decide
from rnnc._importers.pytorch.numbers import Ratio, Real, Size, Symbolic, Test, dim_of, is_symbolic, number
from rnnc._importers.pytorch.proxy import Proxy, number_from, tensor_of
from rnnc._importers.pytorch.session import refusal, session
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._library import special, trigonometry
from rnnc._library.casts import converted
from rnnc._trace import Tensor
from rnnc._trace.sizes import placed

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BITWISE = ("and", "or", "xor")
_LARGEST_DENOMINATOR = 1 << 12


def python_type(value: Any) -> type:
    """bool, int or float."""
    if isinstance(value, Proxy):
        return {t.BOOL: bool, t.INT: int}.get(value.form.dtype, float)
    if isinstance(value, bool | np.bool_ | Test):
        return bool
    return int if isinstance(value, int | np.integer | Size) else float


def combine(name: str, a: Any, b: Any) -> Any:
    """The operator `name` on two numbers, of which at least one is symbolic."""
    if narrow := [type(x) for x in (a, b) if isinstance(x, np.number) and x.itemsize < 8]:
        return _as_numpy(narrow[0], name, *map(_plain, (a, b)))
    a, b = _plain(a), _plain(b)
    kinds = {python_type(a), python_type(b)}
    _require_operands(name, a, b)
    if name == "pow" and type(b) is float and b == 0.5:
        return mathematical("sqrt", a)
    if name in ("lshift", "rshift") and float not in kinds:
        return combine("mul" if name == "lshift" else "floordiv", a, _power_of_two(b))
    if name == "pow" and float not in kinds and _is_negative(b):
        return combine("pow", as_float(a), b)
    if name == "and" and (low := _low_bits(a, b) or _low_bits(b, a)):
        return combine("mod", *low)
    if name in _BITWISE or isinstance(a, Proxy) or isinstance(b, Proxy):
        return _on_tensors(name, a, b)
    left, right, function = _fraction(a), _fraction(b), getattr(operator, name)
    mentions = tuple(dict.fromkeys(size for x in (a, b) if is_symbolic(x) for size in x.mentions))
    roundings = _roundings(a) + _roundings(b)

    def formula(sizes: Callable[[Dim], Any]) -> Any:
        return function(*(x.formula(sizes) if is_symbolic(x) else x for x in (a, b)))

    def exact(sizes: Callable[[Dim], Any]) -> Any:
        return function(*(Fraction(sizes(x[0]), x[1]) for x in (left, right) if x))

    may_jump = roundings > 1 if name in COMPARISONS else roundings and name in ("floordiv", "mod")
    if left and right and (not may_jump or rounding.rounds_alike(exact, formula, *mentions)):
        (p, q), (r, s) = left, right
        if name in COMPARISONS:
            return compare(name, p * s - r * q)
        if (result := _on_fractions(name, p, q, r, s)) is not None:
            top, bottom = result
            if name != "truediv" and float not in kinds:
                return number(top)
            roundings = 0 if name == "floordiv" else roundings + (bottom.bit_count() > 1)
            return top / bottom if isinstance(top, int) else Ratio(top, bottom, formula, mentions, roundings)
    if name != "truediv" and float not in kinds:
        return _on_tensors(name, a, b)
    reals = [x for x in (a, b) if isinstance(x, Real)]
    monotone = (
        is_symbolic(a) != is_symbolic(b)
        and all(x.monotone for x in reals)
        and name not in ("mod", "eq", "ne")
    )
    real = Real(formula, mentions, name == "pow" or any(x.inexact for x in reals), monotone)
    if name not in COMPARISONS:
        is_sum = name in ("add", "mul", "truediv") and _is_positive(b)
        real.is_positive = (is_sum or name == "pow") and _is_positive(a)
        return real
    table = rounding.tabulated(int, real)
    if table is None:
        return _on_tensors(name, a, b)
    return number_from(tensor_of(table) != 0) if isinstance(table, Proxy) else table != 0


def _plain(x: Any) -> Any:
    return x.item() if isinstance(x, np.generic) else x


def _as_numpy(kind: type, name: str, a: Any, b: Any) -> Any:
    """One of NumPy's narrow numbers gives its type to the result. An integer may not wrap round here."""
    result = combine(name, a, b)
    if python_type(result) is int and issubclass(kind, np.integer):
        for margin in (
            combine("sub", result, np.iinfo(kind).min),
            combine("sub", np.iinfo(kind).max, result),
        ):
            _require_sign(margin, f"a number is beyond the range of {kind.__name__}")
    elif python_type(result) is float and issubclass(kind, np.floating):
        return number_from(converted(tensor_of(result), kind.__name__))
    return result


def _require_operands(name: str, a: Any, b: Any) -> None:
    """Fails the calls in which Python would raise an error, or give a complex number."""
    if name in ("lshift", "rshift"):
        _require_sign(b, "a number is shifted by a negative count")
    elif name in ("truediv", "floordiv", "mod") and not _is_positive(b):
        _is_zero(b, negated=True).require("a number is divided by zero")
    elif name == "pow" and not _is_positive(a):
        if python_type(b) is float and not (type(b) is float and b.is_integer()):
            _require_sign(a, "a negative number has a fractional power")
        if not _is_positive(b) and not (type(b) in (int, float) and b == 0):
            is_defined = combine("or", _compared("ne", a, 0), _compared("ge", b, 0))
            condition_of(is_defined).require("zero has a negative power")


def require_domain(name: str, x: Any) -> None:
    """Fails the calls in which a function of the `math` module would raise an error."""
    why = f"{name}() is not defined for its argument"
    if name in ("sqrt", "log", "log2", "log10"):
        _require_sign(x, why, strictly=name != "sqrt")
    elif name == "log1p":
        _require_sign(combine("add", x, 1), why, strictly=True)
    elif name in ("exp", "expm1") and isinstance(x, Proxy):
        _require_sign(combine("sub", math.log(sys.float_info.max), x), why)


def _is_positive(x: Any) -> bool:
    if isinstance(x, Size | Ratio):
        return bool(Condition(x.dim - 1).answer())
    return x.is_positive if isinstance(x, Real) else not isinstance(x, Proxy) and bool(x > 0)


def _is_zero(x: Any, negated: bool) -> Condition:
    if isinstance(x, Size | Ratio):
        return Condition(x.dim, exact=True, negated=negated)
    return condition_of(_compared("ne" if negated else "eq", x, 0))


def _require_sign(x: Any, why: str, strictly: bool = False) -> None:
    """That `x` is not negative. Python lets NaN through."""
    if isinstance(x, Size | Ratio):
        Condition(x.dim - strictly).require(why)
    elif not _is_positive(x):
        (~condition_of(_compared("le" if strictly else "lt", x, 0))).require(why)


def _compared(name: str, a: Any, b: int) -> Any:
    return combine(name, a, b) if is_symbolic(a) or isinstance(a, Proxy) else getattr(operator, name)(a, b)


def compare(name: str, difference: Dim) -> Any:
    exact = name in ("eq", "ne")
    margin = {"gt": difference - 1, "le": -difference, "lt": -difference - 1}.get(name, difference)
    verdict = partial(dims.equal if exact else dims.at_least, b=0)
    frames = session().frames
    if verdict(margin) is not None and frames and frames[-1].is_users:
        names = {symbol.name for symbol in dims.symbols(margin)}
        refuse_empty_axes(
            lambda name: name in names and verdict(dims.substitute(margin, {name: 0})) != verdict(margin),
            placed("the model goes another way for an empty axis"),
        )
    return Test.of(Condition(margin, exact, negated=name == "ne"))


def condition_of(value: Any) -> Condition:
    """Whether a symbolic number is not zero."""
    if python_type(value) is not bool and not isinstance(value, Proxy):
        value = combine("ne", value, 0)
    if isinstance(value, bool):
        return Condition(0, negated=not value)
    return value.condition if isinstance(value, Test) else Condition.of(tensor_of(value))


def truth_of(condition: Condition) -> Any:
    """The bool that a condition stands for."""
    return Test.of(condition) if condition.tensor is None else number_from(condition.scalar())


def negate(x: Any) -> Any:
    is_float = isinstance(x, Proxy) and python_type(x) is float
    return number_from(-tensor_of(x)) if is_float else combine("mul", x, -1)


def absolute(x: Any) -> Any:
    if isinstance(x, Size):
        return number(dims.maximum(x.dim, -x.dim))
    if isinstance(x, Ratio):
        magnitude = dims.maximum(x.dim, -x.dim)
        return Ratio(
            magnitude, x.divisor, lambda sizes: abs(x.formula(sizes)), (*x.mentions, magnitude), x.roundings
        )
    if isinstance(x, Real):
        return Real(lambda sizes: abs(x.formula(sizes)), x.mentions, x.inexact, False)
    return number_from(abs(_widened(x)))


def as_float(x: Any) -> Any:
    if isinstance(x, Size):
        return Ratio(x.dim, 1, lambda sizes: x.formula(sizes) * 1.0, x.mentions, 0)
    if python_type(x) is float or not isinstance(x, Proxy):
        return x if is_symbolic(x) or isinstance(x, Proxy) else float(x)
    return number_from(t.cast(tensor_of(x), t.DOUBLE))


def extreme(name: str, a: Any, b: Any, keeps_nan: bool = False) -> Any:
    """The "min" or the "max" of two numbers of one type. Python keeps the first if the second is NaN."""
    if (p := dim_of(a)) is not None and (q := dim_of(b)) is not None:
        return number(getattr(dims, f"{name}imum")(p, q))
    x, y = t.promote(_widened(a), _widened(b))
    if x.dtype == t.INT:
        return number_from(getattr(t, f"{name}imum")(x, y))
    is_second = y < x if name == "min" else y > x
    return number_from(t.where(is_second | (y != y) if keeps_nan else is_second, y, x))


def _logarithm(base: float) -> Callable[[Tensor], Tensor]:
    """Exact at the whole powers of the base, as the C library's is."""

    def function(x: Tensor) -> Tensor:
        y = t.log(x) / math.log(base)
        return t.where((abs(y - t.round(y)) < 1e-13) & (x == t.round(x)), t.round(y), y)

    return function


MATHS: dict[str, Callable[[Tensor], Tensor]] = {
    "sqrt": t.sqrt, "exp": t.exp, "expm1": t.expm1, "log": t.log, "log1p": t.log1p, "log2": _logarithm(2),
    "log10": _logarithm(10), "tanh": t.tanh, "atan": t.atan, "erf": t.erf, "exp2": special.exp2,
    "sin": t.sin, "cos": t.cos, "tan": trigonometry.tan,
}  # fmt: skip


def mathematical(name: str, x: Any) -> Any:
    """A function of the `math` module."""
    if isinstance(x, Proxy):
        return number_from(MATHS[name](t.cast(tensor_of(x), t.DOUBLE)))

    def formula(sizes: Callable[[Dim], Any]) -> Any:
        inner = x.formula(sizes)
        return MATHS[name](inner) if isinstance(inner, Tensor) else getattr(math, name)(inner)

    monotone = getattr(x, "monotone", True) and name not in ("sin", "cos", "tan")
    result = Real(formula, x.mentions, name != "sqrt" or getattr(x, "inexact", False), monotone)
    result.is_positive = name == "sqrt" and _is_positive(x)
    return result


def _is_negative(exponent: Any) -> bool:
    """An integer to a negative power is a float."""
    if isinstance(exponent, Proxy):
        least = session().measurer.extent(tensor_of(exponent).value)[0]
        if least is not None and dims.at_least(least, 0):
            return False
    return exponent < 0 if isinstance(exponent, int) else decide(condition_of(combine("lt", exponent, 0)))


def _power_of_two(exponent: Any) -> Any:
    return 1 << exponent if isinstance(exponent, int) else _on_tensors("pow", 2, exponent)


def _low_bits(x: Any, mask: Any) -> tuple[Any, int] | None:
    """`x & 7` is `x % 8`."""
    is_mask = type(mask) is int and mask >= 0 and (mask + 1).bit_count() == 1
    return (x, mask + 1) if type(x) is Size and is_mask else None


def _fraction(value: Any) -> tuple[Dim, int] | None:
    """A float counts as the simple fraction that it is nearest to, such as 7/10."""
    if isinstance(value, Size | Ratio):
        return value.dim, value.divisor
    if isinstance(value, int):
        return int(value), 1
    if isinstance(value, float) and math.isfinite(value):
        simple = Fraction(value).limit_denominator(_LARGEST_DENOMINATOR)
        return (simple.numerator, simple.denominator) if float(simple) == value else None
    return None


def _roundings(value: Any) -> int:
    if isinstance(value, Size | Ratio):
        return value.roundings
    is_finite = isinstance(value, float) and math.isfinite(value)
    return int(is_finite and Fraction(value).denominator > _LARGEST_DENOMINATOR)


def _on_fractions(name: str, p: Dim, q: int, r: Dim, s: int) -> tuple[Dim, int] | None:
    """The operator on p / q and r / s, if the result has a small constant divisor."""
    if name in ("add", "sub", "mod"):
        result = getattr(operator, name)(p * s, r * q), q * s
    elif name == "mul":
        result = p * r, q * s
    elif name == "floordiv":
        result = (p * s) // (r * q), 1
    elif name == "truediv" and isinstance(r, int) and r:
        result = (p * s, q * r) if r > 0 else (-p * s, -q * r)
    elif name == "pow" and isinstance(r, int) and s == 1 and 0 <= r <= 8:
        result = dims.product([p] * r), q**r
    else:
        return None
    return result if result[1] < 1 << 32 else None


def _widened(value: Any) -> Tensor:
    """As Python holds it: a bool counts as an integer, and a float is a double."""
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise refusal("an integer of over 64 bits meets a size or a value; use a float")
    x = tensor_of(value)
    return t.cast(x, t.DOUBLE if x.dtype.is_float else t.INT)


def _on_tensors(name: str, a: Any, b: Any) -> Any:
    function = getattr(operator, f"__{name}__")
    if name in _BITWISE and python_type(a) is python_type(b) is bool:
        return number_from(function(tensor_of(a), tensor_of(b)))
    if (answer := _by_range(name, a, b)) is not None:
        return answer
    x, y = _widened(a), _widened(b)
    if name == "truediv" or t.DOUBLE in (x.dtype, y.dtype):
        x, y = t.cast(x, t.DOUBLE), t.cast(y, t.DOUBLE)
    if x.dtype == t.INT and _may_overflow(name, x, y):
        size = abs(function(t.cast(x, t.DOUBLE), t.cast(y, t.DOUBLE)))
        Condition.of(rounding.in_double(size < 2.0**63)).require("an integer needs over 64 bits")
    return number_from(rounding.in_double(function(x, y)))


def _may_overflow(name: str, x: Tensor, y: Tensor) -> bool:
    """Only growth by a factor, or from a huge start, gets there in any time that a call could take."""
    if name in ("add", "sub") and any(z.known is not None and abs(int(z.known)) > 2**62 for z in (x, y)):
        return True
    doubles = name == "add" and x.value is y.value
    return doubles or name == "pow" or (name == "mul" and not any(_is_unit(z) for z in (x, y)))


def _is_unit(x: Tensor) -> bool:
    return x.known is not None and abs(int(x.known)) <= 1


def _by_range(name: str, a: Any, b: Any) -> bool | None:
    """A comparison that the range of a random number settles, as with teacher forcing at a ratio of 0."""
    ranges = [x.between if isinstance(x, Proxy) else (x, x) for x in (a, b)]
    if name not in COMPARISONS[2:] or None in ranges or is_symbolic(a) or is_symbolic(b):
        return None
    answers = {getattr(operator, name)(x, y) for x in ranges[0] or () for y in ranges[1] or ()}
    return answers.pop() if len(answers) == 1 else None


def _method(name: str, reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float | np.number | Symbolic):
            return NotImplemented
        return combine(name, other, self) if reflected else combine(name, self, other)

    return method


# rnnc's own code, such as the replay of an archive, computes with sizes too.
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", *_BITWISE, *COMPARISONS):
    setattr(Symbolic, f"__{_name}__", _method(_name, False))
    if _name not in COMPARISONS:
        setattr(Symbolic, f"__r{_name}__", _method(_name, True))
for _name in ("floor", "ceil", "trunc"):
    setattr(Symbolic, f"__{_name}__", lambda self, name=_name: rounding.whole(name, self))
for _name, _function in (("neg", negate), ("abs", absolute)):
    setattr(Symbolic, f"__{_name}__", _function)
