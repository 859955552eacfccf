"""Counts of frames, as functions of how many frames have entered the model.

A count is a `Dim` in the one symbol `ELAPSED`. Made of sums, floor divisions, minima and maxima, it is
sooner or later a line plus a periodic part, so its values up to a horizon settle any question about it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import numpy as np

from rnnc._ir import dims
from rnnc._ir.dims import Call, Dim, Symbol
from rnnc._ir.types import Array

ELAPSED = dims.symbol("_elapsed", low=0)
OTHER_SIZE = 2  # stands for any further symbol in a guard
_LONGEST_HORIZON = 1 << 22
_NUMPY: dict[str, Callable[..., Any]] = {"floordiv": np.floor_divide, "min": np.minimum, "max": np.maximum}


@dataclass(frozen=True)
class Clock:
    """With strides, a step's sizes depend on the frames so far. After `warm_up` they repeat with `period`."""

    warm_up: int
    period: int
    source: str  # the first layer that makes it so

    def advance(self, phase: int, frames: int) -> int:
        phase += frames
        return phase if phase < self.warm_up else self.warm_up + (phase - self.warm_up) % self.period


@dataclass(frozen=True)
class _Trend:
    """From `since` on, a count less `slope * ELAPSED` is periodic, and from `low` to `high`."""

    slope: Fraction
    low: Fraction
    high: Fraction
    since: Fraction = Fraction(0)

    @property
    def last_zero(self) -> Fraction:
        return max(-self.low / self.slope, -self.high / self.slope) + 1 if self.slope else Fraction(0)


def at(count: Dim, elapsed: Dim) -> Dim:
    return dims.substitute(count, {str(ELAPSED): elapsed})


def compute(dim: Dim, values: Mapping[str, Any], functions: Mapping[str, Callable[..., Any]] = _NUMPY) -> Any:
    """`dims.evaluate` for arrays or tensors."""

    @cache  # sizes repeat their parts many times over
    def of_atom(atom: Symbol | Call) -> Any:
        if isinstance(atom, Symbol):
            return values[atom.name]
        return functions[atom.function](of_dim(atom.left), of_dim(atom.right))

    def of_dim(dim: Dim) -> Any:
        return sum(math.prod(map(of_atom, monomial), start=factor) for monomial, factor in dims.terms(dim))

    try:
        return of_dim(dim)
    finally:
        of_atom.cache_clear()


def horizon(*counts: Dim) -> Array:
    """Enough values of `ELAPSED`, from 0, that in their second half each count has become periodic."""
    period = math.lcm(*map(_period, counts))
    settled = max(max(trend.since, trend.last_zero) for trend in map(_trend, counts))
    return np.arange(min(2 * (math.ceil(settled) + period) + 2, _LONGEST_HORIZON), dtype=np.int64)


def table(count: Dim, elapsed: Array) -> Array:
    return np.broadcast_to(compute(count, {str(ELAPSED): elapsed}), elapsed.shape)


def greatest(count: Dim, since: int = 0) -> int | None:
    """The largest value from `since` on; None if there is no bound."""
    if isinstance(count, int):
        return count
    return None if _trend(count).slope > 0 else int(table(count, horizon(count) + since).max())


def least(*counts: Dim) -> Dim:
    """The minimum. If one count is never above the others, it is that count, which keeps formulas short."""
    result = counts[0]
    for count in counts[1:]:
        if _never_above(count, result):
            result = count
        elif not _never_above(result, count):
            result = dims.minimum(result, count)
    return result


def not_negative(count: Dim) -> Dim:
    if _never_above(0, count):
        return count
    return dims.maximum(_without_needless_floor(count), 0)


def is_steady(count: Dim) -> bool:
    """Whether each frame that enters adds the same number."""
    return all(not monomial or monomial == ELAPSED.terms[0][0] for monomial, _ in dims.terms(count))


def clock_of(counts: Iterable[Dim], source: str) -> Clock:
    """The shortest clock by whose phase the growth of each of these counts can be told."""
    counts = list(counts)
    period, warm_up = math.lcm(*map(_period, counts)), 0
    for count in counts:
        elapsed = horizon(count)
        growth = table(count, elapsed + period) - table(count, elapsed)
        warm_up = max(warm_up, int(np.flatnonzero(growth != growth[-1]).max(initial=-1)) + 1)
    return Clock(warm_up, period, source)


def _never_above(a: Dim, b: Dim) -> bool:
    excess = greatest(a - b)
    return excess is not None and excess <= 0


def _without_needless_floor(count: Dim) -> Dim:
    """max(0, max(0, x) - 2) is max(0, x - 2). Without this, counts nest as deeply as the model's layers."""
    simpler = _without_floors(count)
    elapsed = horizon(count, simpler)
    same = np.array_equal(table(count, elapsed).clip(0), table(simpler, elapsed).clip(0))
    return simpler if same else count


def _without_floors(count: Dim) -> Dim:
    def strip(atom: Symbol | Call) -> Dim:
        if isinstance(atom, Call) and atom.function == "floordiv":
            return _without_floors(atom.left) // atom.right
        if isinstance(atom, Call) and atom.function == "max" and 0 in (atom.left, atom.right):
            return atom.left + atom.right
        return dims.from_atom(atom)

    return sum(factor * dims.product(map(strip, monomial)) for monomial, factor in dims.terms(count))


def _calls(count: Dim) -> list[Call]:
    return [atom for monomial, _ in dims.terms(count) for atom in monomial if isinstance(atom, Call)]


@lru_cache(maxsize=1 << 12)
def _period(count: Dim) -> int:
    period = 1
    for call in _calls(count):
        divisor = call.right if call.function == "floordiv" and isinstance(call.right, int) else 1
        period = math.lcm(period, divisor * math.lcm(_period(call.left), _period(call.right)))
    return period


@lru_cache(maxsize=1 << 12)
def _trend(count: Dim) -> _Trend:
    slope, low, high, since = Fraction(0), Fraction(0), Fraction(0), Fraction(0)
    for monomial, factor in dims.terms(count):
        parts = sorted(map(_atom_trend, monomial), key=lambda part: abs(part.slope))
        part = parts.pop() if parts else _Trend(Fraction(0), Fraction(1), Fraction(1))
        scale = factor * math.prod(other.high or 1 for other in parts)  # only guards have products
        ends = sorted([part.low * scale, part.high * scale])
        slope, low, high = slope + part.slope * scale, low + ends[0], high + ends[1]
        since = max(since, part.since)
    return _Trend(slope, low, high, since)


def _atom_trend(atom: Symbol | Call) -> _Trend:
    if isinstance(atom, Symbol):
        slope, offset = (1, 0) if atom in ELAPSED.symbols else (0, OTHER_SIZE)
        return _Trend(Fraction(slope), Fraction(offset), Fraction(offset))
    left, right = _trend(atom.left), _trend(atom.right)
    since = max(left.since, right.since)
    if atom.function == "floordiv":
        divisor = max(right.high, Fraction(1))
        return _Trend(left.slope / divisor, (left.low - divisor + 1) / divisor, left.high / divisor, since)
    pick = min if atom.function == "min" else max
    if left.slope == right.slope:
        return _Trend(left.slope, pick(left.low, right.low), pick(left.high, right.high), since)
    gap = _Trend(left.slope - right.slope, left.low - right.high, left.high - right.low)
    return replace(pick(left, right, key=lambda side: side.slope), since=max(since, gap.last_zero))
