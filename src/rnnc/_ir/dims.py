"""Symbolic sizes: integer polynomials over symbols, floor divisions, minima and maxima.

A `Dim` is a plain `int` whenever it is known. Expressions are kept in a normal form, so `==` says
"the same expression". Whether two dims are equal *in value* is `equal`, which may not know.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from threading import RLock
from typing import Literal, TypeAlias
from weakref import WeakValueDictionary

from rnnc._ir import limits


@dataclass(frozen=True, slots=True)
class Symbol:
    name: str
    low: int  # the least value that it takes

    @property
    def text(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Call:
    function: Literal["floordiv", "min", "max"]
    left: Dim
    right: Dim
    text: str = field(compare=False)


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]
Interval: TypeAlias = tuple[float, float]  # both ends included; each is an integer, or infinite

_interned: WeakValueDictionary[object, Expr] = WeakValueDictionary()  # by their terms
interning = RLock()


class Expr:
    """A sum of monomials with integer coefficients, at least one of them not constant.

    Equal expressions are one object, so comparing and hashing shapes runs no Python code.
    """

    __slots__ = ("__weakref__", "depth", "parts", "symbols", "terms")
    terms: tuple[tuple[Monomial, int], ...]
    symbols: frozenset[Symbol]
    parts: int  # terms and factors, written out in full
    depth: int  # of calls inside calls

    def __new__(cls, terms: tuple[tuple[Monomial, int], ...]) -> Expr:
        if (known := _interned.get(terms)) is not None:
            return known
        found: set[Symbol] = set()
        parts, depth = len(terms), 0
        for monomial, _ in terms:
            parts += len(monomial)
            for atom in monomial:
                if isinstance(atom, Symbol):
                    found.add(atom)
                    continue
                for side in (atom.left, atom.right):
                    if isinstance(side, Expr):
                        found |= side.symbols
                        parts, depth = parts + side.parts, max(depth, side.depth + 1)
        if parts > limits.WORKING_SIZE_PARTS:
            raise limits.too_complex()
        self = super().__new__(cls)
        self.terms, self.symbols, self.parts, self.depth = terms, frozenset(found), parts, depth
        with interning:
            return _interned.setdefault(terms, self)

    def __reduce__(self) -> tuple[type[Expr], tuple[object, ...]]:
        return Expr, (self.terms,)

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is only known when the model runs, so Python cannot branch on it")

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, (int, Expr)) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, (int, Expr)) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __sub__(self, other: Dim) -> Dim:
        return _add(self, -other) if isinstance(other, (int, Expr)) else NotImplemented

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other) if isinstance(other, (int, Expr)) else NotImplemented

    def __rfloordiv__(self, other: int) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other if isinstance(other, (int, Expr)) else NotImplemented

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in sorted(self.terms, key=lambda term: (term[1] < 0, not term[0])):
            parts = [atom.text for atom in monomial]
            if len(parts) > 1 or abs(factor) != 1 or (factor < 0 and not text):
                parts = [f"({part})" if "//" in part else part for part in parts]
            if abs(factor) != 1 or not parts:
                parts.insert(0, str(abs(factor)))
            text += (" - " if factor < 0 else " + ") + "*".join(parts)
        return text[3:] if text[1] == "+" else "-" + text[3:]


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str, low: int = 1) -> Expr:
    """A size that is known at run time. Axes of inputs are at least 1; counters start at 0."""
    if not name.isidentifier():
        raise ValueError(f"{name!r} cannot name a size")
    return from_atom(Symbol(name, low))


@lru_cache(maxsize=1 << 14)
def from_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


# The size of whatever has no known limit. The engine chooses it, and results never depend on it.
ROOM = from_atom(Symbol("$room", 1))


def as_symbol(dim: Dim) -> Symbol | None:
    """The symbol, if `dim` is nothing more than one."""
    if isinstance(dim, Expr) and dim.parts == 2 and dim.terms[0][1] == 1:  # one term of one factor
        return atom if isinstance(atom := dim.terms[0][0][0], Symbol) else None
    return None


def symbols(*dims: Dim) -> frozenset[Symbol]:
    found: frozenset[Symbol] = frozenset()
    for dim in dims:
        if isinstance(dim, Expr):
            found = found | dim.symbols if found else dim.symbols
    return found


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Expr):
        return dim.terms
    return (((), dim),) if dim else ()


def from_terms(items: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, factor in items:
        total[monomial] = total.get(monomial, 0) + factor
    kept = [term for term in total.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return int(total.get((), 0))
    return Expr(tuple(sorted(kept, key=lambda term: [atom.text for atom in term[0]])))


def sum_of(sizes: Iterable[Dim]) -> Dim:
    """As `sum`, but it makes no expression for each partial sum."""
    return from_terms(term for size in sizes for term in terms(size))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceildiv(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def minimum(a: Dim, b: Dim) -> Dim:
    return b if at_least(a, b) else a if at_least(b, a) else call("min", *sorted((a, b), key=str))


def maximum(a: Dim, b: Dim) -> Dim:
    return a if at_least(a, b) else b if at_least(b, a) else call("max", *sorted((a, b), key=str))


def at_least(a: Dim, b: Dim) -> bool | None:
    """Whether a >= b at every size; None where that depends on the sizes, or cannot be shown."""
    difference = a - b
    if isinstance(difference, int):
        return difference >= 0
    if lower_bound(difference) >= 0:
        return True
    return False if lower_bound(-difference) > 0 else None


def equal(a: Dim, b: Dim) -> bool | None:
    above, below = at_least(a, b), at_least(b, a)
    if above is False or below is False:
        return False
    return True if above and below else None


@lru_cache(maxsize=1 << 14)
def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b, if b divides a as a polynomial."""
    if b == 0:
        return None
    divisor, scale = max(terms(b), key=_degree_order)
    quotient: Dim = 0
    while a != 0:
        monomial, factor = max(terms(a), key=_degree_order)
        rest = list(monomial)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % scale:
            return None
        step = from_terms([(tuple(rest), factor // scale)])
        quotient, a = quotient + step, a - step * b
    return quotient


def sides(difference: Dim) -> tuple[Dim, Dim]:
    """`a` and `b` of `a - b`, for a guard that reads well."""
    left = from_terms(term for term in terms(difference) if term[1] > 0)
    return left, left - difference


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    if isinstance(dim, int) or not any(item.name in values for item in dim.symbols):
        return dim
    return map_atoms(dim, lambda atom: _substitute_atom(atom, values))


def map_atoms(dim: Dim, change: Callable[[Atom], Dim]) -> Dim:
    products = [factor * product(map(change, monomial)) for monomial, factor in terms(dim)]
    return products[0] if len(products) == 1 else sum_of(products)


def evaluate(dim: Dim, values: Mapping[str, int]) -> int:
    """The value at given sizes. A symbol with no value is a KeyError; division by zero gives 0."""
    if isinstance(dim, int):
        return dim
    total = 0
    for monomial, factor in dim.terms:
        for atom in monomial:
            if isinstance(atom, Symbol):
                factor *= values[atom.name]
            else:
                left, right = evaluate(atom.left, values), evaluate(atom.right, values)
                if atom.function == "floordiv":
                    factor *= left // right if right else 0
                else:
                    factor *= min(left, right) if atom.function == "min" else max(left, right)
        total += factor
    return total


@lru_cache(maxsize=1 << 14)
def lower_bound(dim: Dim, depth: int = 6) -> float:
    """A number that `dim` never falls below; may be -inf."""
    if isinstance(dim, int):
        return dim
    best = _interval(dim)[0]
    # Intervals forget that T and T//2 move together, so open the most deeply nested call and look again.
    calls = [(m[0], factor) for m, factor in dim.terms if len(m) == 1 and isinstance(m[0], Call)]
    if not calls or not depth:
        return best
    call, factor = max(calls, key=lambda item: len(item[0].text))
    rest = dim - factor * from_atom(call)
    if call.function != "floordiv":
        sides = [lower_bound(rest + factor * side, depth - 1) for side in (call.left, call.right)]
        return max(best, min(sides) if (call.function == "min") == (factor > 0) else max(sides))
    if isinstance(call.right, int) and call.right > 0:
        numerator = call.left - (call.right - 1) if factor > 0 else call.left
        scaled = lower_bound(rest * call.right + factor * numerator, depth - 1)
        if math.isfinite(scaled):
            return max(best, -(-int(scaled) // call.right))
    return best


def interval(dim: Dim, of_atom: Callable[[Atom], Interval]) -> Interval:
    """Interval arithmetic: the least and the most that `dim` can be, given those of its atoms."""
    low: float = 0
    high: float = 0
    for monomial, factor in terms(dim):
        ends: list[float] = [factor]
        for atom in monomial:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in of_atom(atom)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def call_interval(call: Call, of_operand: Callable[[Dim], Interval]) -> Interval:
    (a, b), (c, d) = of_operand(call.left), of_operand(call.right)
    if call.function == "min":
        return min(a, c), min(b, d)
    if call.function == "max":
        return max(a, c), max(b, d)
    if c == d and c > 0:
        return (a if a == -math.inf else a // c), (b if b == math.inf else b // c)
    return (0, b) if a >= 0 and c >= 0 else (-max(-a, b), max(-a, b))  # no quotient is further from 0


@lru_cache(maxsize=1 << 14)
def _interval(dim: Dim) -> Interval:
    """At every value of the symbols."""
    return interval(dim, atom_interval)


def atom_interval(atom: Atom) -> Interval:
    return call_interval(atom, _interval) if isinstance(atom, Call) else (atom.low, math.inf)


def _degree_order(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), [atom.text for atom in term[0]]


@lru_cache(maxsize=1 << 14)
def _add(a: Expr, b: Dim) -> Dim:
    return from_terms(a.terms + terms(b))


@lru_cache(maxsize=1 << 14)
def _multiply(a: Expr, b: Dim) -> Dim:
    if isinstance(b, Expr):
        degree = sum(max(len(monomial) for monomial, _ in side.terms) for side in (a, b))
        if degree > limits.SIZE_DEGREE or len(a.terms) * len(b.terms) > limits.SIZE_PARTS:
            raise limits.too_complex()
    return from_terms(
        (tuple(sorted(left + right, key=lambda atom: atom.text)), x * y)
        for left, x in a.terms
        for right, y in terms(b)
    )


def call(function: Literal["floordiv", "min", "max"], left: Dim, right: Dim) -> Expr:
    """As it stands, with no simplification."""
    if function == "floordiv":
        text = "//".join(str(d) if isinstance(d, int) or as_symbol(d) else f"({d})" for d in (left, right))
    else:
        text = f"{function}({left}, {right})"
    return from_atom(Call(function, left, right, text))


def _floordiv(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    if isinstance(b, Expr):
        quotient = exact_quotient(a, b) if at_least(b, 1) else None
        return call("floordiv", a, b) if quotient is None else quotient
    if b < 0:
        return _floordiv(-a, -b)
    whole = from_terms(
        (monomial, factor // b) for monomial, factor in terms(a) if not monomial or factor % b == 0
    )
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(factor for monomial, factor in rest.terms if monomial))
    if common > 1:
        return whole + _floordiv(from_terms((m, factor // common) for m, factor in rest.terms), b // common)
    for monomial, factor in rest.terms:
        match monomial:
            case (Call("floordiv", inner, int(divisor)) as quotient_call,) if factor == 1:
                return whole + _floordiv(inner + (rest - from_atom(quotient_call)) * divisor, divisor * b)
    low, high = _interval(rest)
    return whole if low >= 0 and high < b else whole + call("floordiv", rest, b)


def _substitute_atom(atom: Atom, values: Mapping[str, Dim]) -> Dim:
    if isinstance(atom, Symbol):
        return values.get(atom.name, from_atom(atom))
    left, right = substitute(atom.left, values), substitute(atom.right, values)
    return {"floordiv": _floordiv, "min": minimum, "max": maximum}[atom.function](left, right)
