"""What follows for a size from the limits of its measured symbols, before their values are known."""

from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import product

from rnnc._ir import dims
from rnnc._ir.dims import Atom, Dim


def longest(dim: Dim, limits: Mapping[str, Dim]) -> Dim:
    """A length that holds `dim` as each symbol in `limits` runs from its least to its limit.

    It is never negative, though `dim` may be: a guard on such a symbol is only checked once it is known.
    """
    return dims.maximum(_bound(dim, limits, upper=True), 0) if _varies(dim, limits) else dim


def never_negative(dim: Dim, limits: Mapping[str, Dim]) -> bool:
    """Whether the limits show that `dim >= 0`. Each limit mentions only the symbols listed before it."""
    if not _varies(dim, limits):
        return bool(dims.at_least(dim, 0))
    dim = without_factors(dim)
    names = {item.name for item in dims.symbols(dim)}
    for name, limit in reversed(list(limits.items())):
        if name in names:  # a deep model has many others
            dim = _bound(dim, {name: limit}, upper=False)
            names = {item.name for item in dims.symbols(dim)}
    return bool(dims.at_least(dim, 0))


def without_factors(dim: Dim) -> Dim:
    """`dim` without the factors of all its terms that are never negative. If this is not, nor is `dim`."""
    monomials = [monomial for monomial, _ in dims.terms(dim)]
    for atom in monomials[0] if monomials else ():
        if all(atom in monomial for monomial in monomials) and dims.at_least(dims.from_atom(atom), 0):
            rest = dims.exact_quotient(dim, dims.from_atom(atom))
            return dim if rest is None else without_factors(rest)
    return dim


def _varies(dim: Dim, limits: Mapping[str, Dim]) -> bool:
    return any(item.name in limits for item in dims.symbols(dim))


def _extreme(sizes: Iterable[Dim], upper: bool) -> Dim:
    return reduce(dims.maximum if upper else dims.minimum, sizes)


def _bound(dim: Dim, limits: Mapping[str, Dim], upper: bool) -> Dim:
    if not _varies(dim, limits):
        return dim
    total: Dim = 0
    for monomial, factor in dims.terms(dim):
        side = upper == (factor > 0)
        rises = len(monomial) == 1 or all(dims.at_least(dims.from_atom(atom), 0) for atom in monomial)
        ends = [
            [_atom_bound(atom, limits, end) for end in ([side] if rises else [False, True])]
            for atom in monomial
        ]
        total += factor * _extreme(map(dims.product, product(*ends)), side)
    return total


def _atom_bound(atom: Atom, limits: Mapping[str, Dim], upper: bool) -> Dim:
    whole = dims.from_atom(atom)
    if not _varies(whole, limits):
        return whole
    if isinstance(atom, dims.Symbol):
        return _bound(limits[atom.name], limits, upper) if upper else atom.low
    left, right = _bound(atom.left, limits, upper), atom.right
    if atom.function != "floordiv":
        end = _extreme([left, _bound(right, limits, upper)], atom.function == "max")
    elif isinstance(right, int) or (upper and dims.at_least(atom.left, 0) and dims.at_least(right, 0)):
        end = left // dims.maximum(_bound(right, limits, not upper), 1)
    else:  # a quotient is never further from 0 than its numerator
        furthest = dims.maximum(_bound(atom.left, limits, True), -_bound(atom.left, limits, False))
        end = furthest if upper else -furthest
    return dims.maximum(end, 0) if dims.at_least(whole, 0) else end
