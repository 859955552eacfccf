"""What is known of a tensor in two runs: one of a padded batch, and one of any of its rows alone.

In the batch a tensor has sizes in the symbols for the batch and for time. Alone, those are 1 and the row's
own length. The *head* is the part of the batch's tensor that the lone run has too: that row, and the start
of each axis. A *tail* lies beyond the head along one time axis, and within it along all others.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations
from typing import TypeAlias

from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr, Symbol

ROW = dims.symbol("_row", low=0)  # the row's position in the batch; alone it is 0
UNTOLD = dims.symbol("_untold", low=0)  # a measured size that depends on the rows in some unknown way

# The sizes that an axis was merged from, outermost first. An axis that was not merged has one.
Parts: TypeAlias = tuple[Dim, ...]


@dataclass(frozen=True)
class AbstractValue:
    """What holds for each element of a head or a tail."""

    value: Dim | float | None = None  # booleans are 0 and 1
    is_same: bool = False  # as in the lone run
    may_be_nan: bool = False  # it rests on `0 * padding`, which is NaN if the padding is not finite
    carry: int | None = None  # it is this carry of the scan in hand, untouched
    zero: Expr | None = None  # it is true only where this is 0


UNKNOWN, SAME = AbstractValue(), AbstractValue(is_same=True)


@dataclass(frozen=True)
class Fact:
    layout: tuple[Parts, ...]
    head: AbstractValue = UNKNOWN
    tails: Mapping[int, AbstractValue] = field(default_factory=dict)

    @property
    def is_blank(self) -> bool:
        return self.head == UNKNOWN and all(abstract == UNKNOWN for abstract in self.tails.values())

    def tail(self, axis: int) -> AbstractValue:
        return self.tails.get(axis, UNKNOWN)


class Runs:
    """The symbols of the two runs, and arithmetic on them.

    A value may hold *stand-ins*: symbols for a number in a known range, which varies from element to element
    but is the same in both runs. They are renamed whenever elements move, lest two be taken for one.
    """

    def __init__(self, batch: Expr, time: Expr | None, least: Mapping[Symbol, int]) -> None:
        """`least` has, for sizes of the inputs, the values below which guards refuse a call."""
        self.batch, self.time = batch, time
        self._rows, self._steps = dims.symbols(batch, UNTOLD), dims.symbols(1 if time is None else time)
        self._varying = self._rows | self._steps | ROW.symbols
        self.length = dims.symbol("_length", low=max((least[item] for item in self._steps), default=1))
        self._alone: dict[str, Dim] = {str(batch): 1, str(ROW): 0}
        self._alone |= {item.name: self.length for item in self._steps}
        self._raised = {item.name: dims.from_atom(item) + value - item.low for item, value in least.items()}
        self._highs: dict[Symbol, Dim | None] = {}  # of the stand-ins, whose least is 0

    def has_batch(self, *sizes: Dim) -> bool:
        return not self._rows.isdisjoint(dims.symbols(*sizes))

    def has_time(self, *sizes: Dim) -> bool:
        return not self._steps.isdisjoint(dims.symbols(*sizes))

    def is_fixed(self, *sizes: Dim) -> bool:
        """Whether they are the same in both runs."""
        return self._varying.isdisjoint(dims.symbols(*sizes))

    def is_time(self, parts: Parts) -> bool:
        return len(parts) == 1 and self.has_time(*parts) and not self.has_batch(*parts)

    def alone(self, size: Dim) -> Dim:
        return dims.substitute(size, self._alone)

    def known(self, value: Dim | float, may_be_nan: bool = False) -> AbstractValue:
        return AbstractValue(value, isinstance(value, float) or self.is_fixed(value), may_be_nan)

    def between(self, low: Dim, high: Dim | None) -> Dim:
        if low == high:
            return low
        stand_in = Symbol(f"_any{len(self._highs)}", 0)
        self._highs[stand_in] = None if high is None else high - low
        return low + dims.from_atom(stand_in)

    def stand_ins(self, value: Dim | float | None) -> list[Symbol]:
        found = value.symbols if isinstance(value, Expr) else ()
        return sorted((item for item in found if item in self._highs), key=lambda item: item.name)

    def moved(self, abstract: AbstractValue) -> AbstractValue:
        """The same knowledge, for elements that are now in other places."""
        value = abstract.value
        if isinstance(value, Expr):
            renamed = {item.name: self.between(0, self._highs[item]) for item in self.stand_ins(value)}
            value = dims.substitute(value, renamed)
        return AbstractValue(value, abstract.is_same, abstract.may_be_nan)

    def joined(self, abstracts: Iterable[AbstractValue]) -> AbstractValue:
        """What holds for elements that come from any of `abstracts`."""

        def join(a: AbstractValue, b: AbstractValue) -> AbstractValue:
            value = a.value if a.value == b.value and not self.stand_ins(a.value) else None
            carry = a.carry if a.carry == b.carry else None
            return AbstractValue(value, a.is_same and b.is_same, a.may_be_nan or b.may_be_nan, carry)

        return reduce(join, abstracts)

    def at_least(self, a: Dim, b: Dim) -> bool:
        """Whether a >= b can be shown. Symbols have only a least value, so stand-ins also count downwards."""
        if isinstance(gap := a - b, int):
            return gap >= 0
        highs = {item: high for item in self.stand_ins(gap) if (high := self._highs[item]) is not None}
        for count in range(min(len(highs), 3) + 1):
            for flipped in combinations(highs, count):
                values = {item.name: highs[item] - dims.from_atom(item) for item in flipped}
                if dims.at_least(dims.substitute(dims.substitute(gap, values), self._raised), 0):
                    return True
        return False

    def is_within(self, value: Dim, low: Dim, high: Dim) -> bool:
        return self.at_least(value, low) and self.at_least(high, value)


def grows_with(size: Dim, symbol: Expr) -> bool:
    """Whether `size` is sure not to shrink as `symbol` grows."""

    def is_rising(atom: dims.Atom) -> bool:
        if isinstance(atom, Symbol) or not symbol.symbols <= dims.symbols(atom.left, atom.right):
            return True
        if atom.function == "floordiv":
            return isinstance(atom.right, int) and atom.right > 0 and grows_with(atom.left, symbol)
        return grows_with(atom.left, symbol) and grows_with(atom.right, symbol)

    return all(
        factor > 0 and all(map(is_rising, atoms))
        for atoms, factor in dims.terms(size)
        if symbol.symbols <= dims.symbols(*map(dims.from_atom, atoms))
    )
