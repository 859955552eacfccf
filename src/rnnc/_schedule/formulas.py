"""Formulas: elementwise values that are not stored yet. All the views in one formula have one shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from rnnc._ir.dims import Dim
from rnnc._ir.types import INT
from rnnc._schedule.narrow import Element
from rnnc._schedule.views import View


@dataclass(frozen=True)
class Literal:
    value: float | int | bool
    dtype: Element


@dataclass(frozen=True)
class Read:
    view: View

    @property
    def dtype(self) -> Element:
        return INT if self.view.buffer is None else self.view.buffer.dtype


@dataclass(frozen=True)
class Gather:
    """The element `position * stride` beyond the view's, with the position clamped below `limit`."""

    view: View
    position: Formula
    stride: Dim
    limit: Dim

    @property
    def dtype(self) -> Element:
        return self.view.memory.dtype


@dataclass(frozen=True)
class Apply:
    function: str
    operands: tuple[Formula, ...]
    dtype: Element


@dataclass(frozen=True)
class Total:
    """What the kernel's reduction or product gave for this element."""

    dtype: Element


@dataclass(frozen=True)
class Storing:
    """`formula`, after the stores of a map at the same element. Only a `Reduction` folds one."""

    stores: tuple[tuple[View, Formula], ...]
    unstored: tuple[bool, ...]  # for each store, whether its result stays in a register
    formula: Formula

    @property
    def dtype(self) -> Element:
        return self.formula.dtype

    @property
    def results(self) -> list[View]:
        return [view for (view, _), is_unstored in zip(self.stores, self.unstored) if not is_unstored]


Formula: TypeAlias = Literal | Read | Gather | Apply | Total | Storing

_COSTS = {"div": 4, "sqrt": 6, "exp": 12, "expm1": 16, "tanh": 14, "sigmoid": 14}
_COSTS |= dict.fromkeys(["log", "log1p", "erf", "sin", "cos", "atan"], 24)
_COSTS |= {"exp_of_negative": 10, "log1p_of_fraction": 10}
_COSTS |= {"round_half": 8, "round_bfloat": 6, "erfc": 120, "pow": 120, "fmod": 120}


def parts(formula: Formula) -> Iterator[Formula]:
    yield formula
    if isinstance(formula, Apply):
        for operand in formula.operands:
            yield from parts(operand)
    elif isinstance(formula, Gather):
        yield from parts(formula.position)
    elif isinstance(formula, Storing):
        for view, stored in formula.stores:
            yield Read(view)
            yield from parts(stored)
        yield from parts(formula.formula)


def views_of(formula: Formula) -> list[View]:
    return [part.view for part in parts(formula) if isinstance(part, Read | Gather)]


def cost(formula: Formula) -> int:
    """Roughly the instructions per vector, loads aside."""
    return sum(_COSTS.get(part.function, 1) for part in parts(formula) if isinstance(part, Apply))


def map_views(formula: Formula, change: Callable[[View], View]) -> Formula:
    match formula:
        case Read(view):
            return Read(change(view))
        case Gather(view, position):
            return replace(formula, view=change(view), position=map_views(position, change))
        case Apply(function, operands, dtype):
            return Apply(function, tuple(map_views(operand, change) for operand in operands), dtype)
        case Storing(stores, unstored, after):
            changed = tuple((change(view), map_views(stored, change)) for view, stored in stores)
            return Storing(changed, unstored, map_views(after, change))
    return formula
