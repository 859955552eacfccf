"""What an elementwise function makes of what is known about its operands."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rnnc._batching.facts import UNKNOWN, AbstractValue, Runs
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.types import BOOL, INT, DType
from rnnc._ops import FUNCTIONS

_ON_SIZES: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "max": dims.maximum,
    "min": dims.minimum,
}


def apply(
    runs: Runs, function: str, dtype: DType, abstracts: Sequence[AbstractValue], in_padding: bool
) -> AbstractValue:
    """`dtype` is the operands'. In the padding, a number that is unknown need not be finite."""
    if function == "select":
        return _select(runs, *abstracts)
    may_be_nan = any(abstract.may_be_nan for abstract in abstracts)
    if may_be_nan and FUNCTIONS[function].result in (BOOL, INT):
        return UNKNOWN  # the NaN, by which a wrong guess shows, would be lost
    values = [abstract.value for abstract in abstracts]
    if all(isinstance(value, int | float) for value in values):
        with np.errstate(all="ignore"):
            result = FUNCTIONS[function].reference(*(np.array(value, dtype.numpy) for value in values))
        return runs.known(constant(result.item()), may_be_nan)
    if (value := _formula(runs, function, dtype, values)) is not None:
        return runs.known(value)
    if (not dtype.is_float or in_padding) and (
        abstract := _shortcut(runs, function, dtype, abstracts)
    ) is not None:
        return replace(abstract, may_be_nan=abstract.may_be_nan or may_be_nan)
    is_same = all(abstract.is_same for abstract in abstracts)
    if is_same and (function, dtype) == ("to_int", BOOL):
        return runs.known(runs.between(0, 1))
    if (function, dtype) == ("eq", INT) and isinstance(values[0], Expr) and values[1] == 0:
        return AbstractValue(None, is_same, zero=values[0])
    return AbstractValue(None, is_same, may_be_nan)


def constant(number: bool | int | float) -> int | float:
    """Whole numbers are ints, whatever the tensor's type, so that they mix with sizes."""
    return int(number) if math.isfinite(number) and number == int(number) and abs(number) <= 2**63 else number


def _select(
    runs: Runs, condition: AbstractValue, chosen: AbstractValue, other: AbstractValue
) -> AbstractValue:
    if isinstance(condition.value, int):
        return chosen if condition.value else other
    a, b = chosen.value, other.value
    if condition.zero is not None and isinstance(a, Dim) and isinstance(b, Dim):
        agree_there = dims.exact_quotient(a - b, condition.zero) is not None  # as the two sides of `%` do
        if agree_there and not chosen.may_be_nan:
            return other
    either = runs.joined([chosen, other])
    return (
        either if either.value is not None else replace(either, is_same=either.is_same and condition.is_same)
    )


def _formula(runs: Runs, function: str, dtype: DType, values: Sequence[Dim | float | None]) -> Dim | None:
    sizes = [value for value in values if isinstance(value, Dim)]
    if len(sizes) < len(values):
        return None
    if function in ("to_int", "to_float", "to_double"):
        return sizes[0]
    if function in ("lt", "le", "eq", "ne"):
        return _compared(runs, function, *sizes)
    if dtype != INT:
        return None
    if function in ("max", "min"):
        for high, low in (sizes, sizes[::-1]):
            if runs.at_least(high, low):
                return high if function == "max" else low
    if function == "div" and isinstance(sizes[1], int) and sizes[1] > 0 and runs.at_least(sizes[0], 0):
        return sizes[0] // sizes[1]
    return _ON_SIZES[function](*sizes) if function in _ON_SIZES else None


def _compared(runs: Runs, function: str, a: Dim, b: Dim) -> int | None:
    if function in ("lt", "le"):
        least = a + (function == "lt")
        return 1 if runs.at_least(b, least) else 0 if runs.at_least(least, b + 1) else None
    if a == b or runs.at_least(a, b + 1) or runs.at_least(b, a + 1):
        return int((a == b) == (function == "eq"))
    return None


def _shortcut(
    runs: Runs, function: str, dtype: DType, abstracts: Sequence[AbstractValue]
) -> AbstractValue | None:
    """The result where one operand settles it, or leaves the other as it is."""
    for position, (own, other) in enumerate([abstracts, abstracts[::-1]] if len(abstracts) == 2 else []):
        is_first, rule = position == 0, (function, own.value)
        if rule in (("mul", 1), ("add", 0), ("or", 0)) or (rule == ("sub", 0) and not is_first):
            return other
        if rule == ("and", 1) and dtype == BOOL:
            return other
        settles = (
            rule in (("mul", 0), ("and", 0), ("add", -math.inf))
            or (rule == ("or", 1) and dtype == BOOL)
            or (rule in (("div", 0), ("sub", -math.inf)) and is_first)
        )
        if settles and own.value is not None:
            return runs.known(own.value, may_be_nan=dtype.is_float)
    return None
