"""What `x.size(0)` gives while tracing: numbers that stay symbolic under Python's arithmetic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from rnnc import _trace as t
from rnnc._importers.branches import refuse_empty_axes
from rnnc._importers.pytorch import steps
from rnnc._importers.pytorch.frames import caller, feeds_loop, repeats_loop, site_of
from rnnc._importers.pytorch.session import session
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._trace import Tensor

_UFUNCS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "floor_divide": "floordiv",
}
_LARGEST_DENOMINATOR = 1 << 12
_SIZES_TRIED = 1 << 14  # how doubles round repeats with each power of two

Formula: TypeAlias = Callable[[Callable[[Dim], Any]], Any]  # given what gives the value of a size


def number(dim: Dim) -> Any:
    """A size as the model sees it."""
    return dim if isinstance(dim, int) else Size(dim)


def dim_of(value: Any) -> Dim | None:
    """The size that a Python integer or its stand-in holds."""
    if type(value) is Size:
        return value.dim
    return int(value) if isinstance(value, int | np.integer) else None


def fixed(dim: Dim, use: str) -> int:
    """For Python code that must have a real number: by a stand-in for its built-in, or by fixing the axis."""
    frame = caller()
    session().capture.overlay.cover(frame)
    if not steps.varies(dim) and feeds_loop(frame):
        raise steps.irregular(
            "its steps are not counted by range() or a tensor", steps.Extent(dim, site_of(frame))
        )
    while steps.varies(dim):  # as in outputs[t - 1], on a list that a later pass will replace
        body = steps.loop_of(dim)
        body.guessed, dim = f"{site_of(frame)} needs the step as a Python number", body.at(dim, 0)
    return t.fix(dim, f"{site_of(frame)} needs {use}")


class _Symbolic:
    """The value `dim / divisor`. PyTorch's argument parser lets it through as a SymInt or a SymFloat."""

    dim: Dim
    divisor: int
    formula: Formula  # what Python itself would compute, in doubles
    roundings: int  # on the way to that

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        from rnnc._importers.pytorch.proxy import Proxy

        name = ufunc.__name__
        if (
            method == "__call__"
            and not kwargs
            and not any(isinstance(x, np.ndarray) and x.ndim for x in inputs)
        ):
            if name in _UFUNCS:
                return _combine(
                    _UFUNCS[name], *(x.item() if isinstance(x, np.ndarray) else x for x in inputs)
                )
            if name in ("floor", "ceil"):
                return getattr(math, name)(self) * 1.0
            if name in ("sqrt", "log", "exp", "sin", "cos"):
                return getattr(Proxy.of_numbers(self.tensor()), name)()
        plain = (x if not is_symbolic(x) else int(x) if type(x) is Size else float(x) for x in inputs)
        return getattr(ufunc, method)(*plain, **kwargs)

    def tensor(self) -> Tensor:
        """A float is a double, rounded step by step as Python would."""
        if type(self) is Size:
            return steps.as_scalar(self.dim)
        return t.as_tensor(self.formula(lambda dim: t.cast(steps.as_scalar(dim), t.DOUBLE)), t.DOUBLE)

    def __repr__(self) -> str:
        return str(self.dim) if self.divisor == 1 else f"({self.dim})/{self.divisor}"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: object) -> _Symbolic:
        return self

    def __hash__(self) -> int:
        return hash(float(self))

    def __float__(self) -> float:
        def fixed_value(dim: Dim) -> int:
            use = "a size as a Python float"
            return dims.evaluate(dim, {x.name: fixed(dims.from_atom(x), use) for x in dims.symbols(dim)})

        return float(self.formula(fixed_value))

    def __int__(self) -> int:
        return int(float(self))

    def __bool__(self) -> bool:
        return _compare("ne", self.dim)

    def __floor__(self) -> Any:
        return self._whole(math.floor, self.dim // self.divisor)

    def __ceil__(self) -> Any:
        return self._whole(math.ceil, dims.ceildiv(self.dim, self.divisor))

    def _whole(self, function: Callable[[float], int], exact: Dim) -> Any:
        return number(exact) if self.rounds_to(function, exact) else function(float(self))

    def rounds_to(self, function: Callable[[float], int], exact: Dim) -> bool:
        """One rounding never crosses a whole number."""
        return self.roundings < 2 or _rounds_alike(
            lambda sizes: sizes(exact), lambda sizes: function(self.formula(sizes)), self.dim
        )

    def __trunc__(self) -> Any:
        return self.__floor__() if self.divisor == 1 or _compare("ge", self.dim) else self.__ceil__()

    def __round__(self, digits: int | None = None) -> Any:
        return self.__floor__() if self.divisor == 1 else round(float(self), digits)

    def __neg__(self) -> Any:
        return _combine("mul", self, -1)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        magnitude = dims.maximum(self.dim, -self.dim)
        if type(self) is Size:
            return Size(magnitude)
        return Ratio(magnitude, self.divisor, lambda sizes: abs(self.formula(sizes)), self.roundings)


class Size(_Symbolic, torch.SymInt):
    def __init__(self, dim: Dim) -> None:
        self.dim, self.divisor, self.formula, self.roundings = dim, 1, lambda sizes: sizes(dim), 0

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int  # so that models which test `isinstance(size, int)` take their usual path

    def __index__(self) -> int:
        return fixed(self.dim, "a size as a Python integer")


class Ratio(_Symbolic, torch.SymFloat):
    def __init__(self, dim: Dim, divisor: int, formula: Formula, roundings: int) -> None:
        self.dim, self.divisor, self.formula, self.roundings = dim, divisor, formula, roundings

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float


class Shape(tuple[Any, ...]):
    """Stands for torch.Size."""

    def numel(self) -> Any:
        return number(dims.product(size.dim if type(size) is Size else size for size in self))

    def prod(self, **options: Any) -> Any:
        """np.prod looks for this."""
        return self.numel()

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Shape(found) if isinstance(key, slice) else found

    def __add__(self, other: tuple[Any, ...]) -> Shape:
        return Shape((*self, *other))


def is_symbolic(value: Any) -> bool:
    return type(value) in (Size, Ratio)


def whole_above(value: Size | Ratio, step: float) -> Dim | None:
    """ceil(value / step) as Python computes it, if a formula in the sizes gives that."""
    quotient = value / step if _fraction(step) else None
    if type(quotient) is not Ratio:
        return None
    exact = dims.ceildiv(quotient.dim, quotient.divisor)
    return exact if quotient.rounds_to(math.ceil, exact) else None


def _fraction(value: Any) -> tuple[Dim, int] | None:
    """A float counts as the simple fraction that it is nearest to, such as 7/10."""
    if is_symbolic(value):
        return value.dim, value.divisor
    if isinstance(value, int | np.integer):
        return int(value), 1
    if isinstance(value, float | np.floating) and np.isfinite(value):
        simple = Fraction(float(value)).limit_denominator(_LARGEST_DENOMINATOR)
        return (simple.numerator, simple.denominator) if float(simple) == float(value) else None
    return None


def _roundings(value: Any) -> int:
    if is_symbolic(value):
        return value.roundings
    return int(
        isinstance(value, float | np.floating) and Fraction(float(value)).denominator > _LARGEST_DENOMINATOR
    )


def _in_python(value: Any, sizes: Callable[[Dim], Any]) -> Any:
    return value.formula(sizes) if is_symbolic(value) else value


def _rounds_alike(exact: Formula, rounded: Formula, *mentioned: Dim) -> bool:
    """Whether fractions and doubles give one answer. They may not: int(90 * 0.7) is 62."""
    names = [item.name for item in dims.symbols(*mentioned)]
    trials = (partial(dims.evaluate, values=dict.fromkeys(names, size)) for size in range(1, _SIZES_TRIED))
    try:
        return len(names) < 2 and all(exact(sizes) == rounded(sizes) for sizes in trials)
    except (ZeroDivisionError, KeyError):  # a size that cancels out still affects the rounding
        return False


def _combine(name: str, a: Any, b: Any) -> Any:
    """Python's operator `name`: exactly where that can be done, and otherwise on scalar tensors."""
    from rnnc._importers.pytorch.proxy import Proxy
    from rnnc._importers.pytorch.sequences import repeated

    if name == "mul" and any(isinstance(x, list | tuple) for x in (a, b)):
        return repeated(*((a, b) if is_symbolic(b) else (b, a)))
    if not all(isinstance(x, int | float | np.number | torch.Tensor) for x in (a, b)):
        return NotImplemented
    function, left, right = getattr(operator, name), _fraction(a), _fraction(b)
    roundings = _roundings(a) + _roundings(b)
    may_jump = roundings > 1 if name in _COMPARISONS else roundings and name in ("floordiv", "mod")

    def formula(sizes: Callable[[Dim], Any]) -> Any:
        return function(_in_python(a, sizes), _in_python(b, sizes))

    def exact(sizes: Callable[[Dim], Any]) -> Any:
        return function(*(Fraction(sizes(x[0]), x[1]) for x in (left, right) if x))

    if left and right:
        (p, q), (r, s) = left, right
        if may_jump and not _rounds_alike(exact, formula, p, r):
            return function(float(a), float(b))
        if name in _COMPARISONS:
            return _compare(name, p * s - r * q)
        result = _on_fractions(name, p, q, r, s)
        if result is not None:
            top, bottom = result
            if name != "truediv" and dim_of(a) is not None and dim_of(b) is not None:
                return number(top)
            roundings = 0 if name == "floordiv" else roundings + (bottom.bit_count() > 1)
            return top / bottom if isinstance(top, int) else Ratio(top, bottom, formula, roundings)
    if not any(isinstance(x, torch.Tensor) for x in (a, b)) and name in _COMPARISONS:
        return function(float(a), float(b))
    operands = (Proxy.of_numbers(x.tensor()) if is_symbolic(x) else x for x in (a, b))
    return function(*(x.item() if isinstance(x, np.number) else x for x in operands))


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


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _compare(name: str, difference: Dim) -> bool:
    frame = caller()
    if {"min", "max"} & set(frame.f_code.co_names):
        session().capture.overlay.cover(frame)
    reason = f"{site_of(frame)} branches on a size"
    if not isinstance(difference, int) and repeats_loop(frame):
        extent = steps.Extent(difference, site_of(frame))
        raise steps.irregular("a while loop tests a size, where `for t in range(...)` is needed", extent)
    is_exact = name in ("eq", "ne")
    margin = {"gt": difference - 1, "le": -difference, "lt": -difference - 1}.get(name, difference)
    known = partial(dims.equal if is_exact else dims.at_least, b=0)
    if known(margin) is not None and not frame.f_globals.get("__name__", "").startswith("torch."):
        refuse_empty_axes(
            lambda name: known(dims.substitute(margin, {name: 0})) != known(margin),
            f"{site_of(frame)} goes another way for an empty axis",
        )
    return steps.holds(margin, is_exact, reason) != (name == "ne")


def _method(name: str, reflected: bool) -> Callable[[Any, Any], Any]:
    return lambda self, other: _combine(name, other, self) if reflected else _combine(name, self, other)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", *_COMPARISONS):
    setattr(_Symbolic, f"__{_name}__", _method(_name, False))
    if _name not in _COMPARISONS:
        setattr(_Symbolic, f"__r{_name}__", _method(_name, True))
