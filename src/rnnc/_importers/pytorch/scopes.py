"""Where nodes go: the graph itself, one side of a branch, or the body of a loop. Each knows its own facts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rnnc import _trace as t
from rnnc._ir import dims, room
from rnnc._ir.bounds import longest
from rnnc._ir.dims import Dim, Symbol
from rnnc._ir.facts import Facts
from rnnc._ir.graph import Guard, Op, Value
from rnnc._ops import Broadcast, Constant, Require
from rnnc._trace import Tensor
from rnnc._trace.builder import Builder

_current: ContextVar[Scope] = ContextVar("scope")


def scope() -> Scope:
    return _current.get()


class Scope:
    def __init__(self, builder: Builder, parent: Scope | None = None, born: int = 0) -> None:
        self.builder, self.parent = builder, parent
        self.born = born  # by the session's clock; whatever is younger was made inside
        self.facts: Facts = parent.facts if parent else Facts(builder.sizes.limits)
        self.truths: dict[Value, bool] = parent.truths if parent else {}  # of boolean scalars; never changed
        self.measured: dict[Value, Dim] = {}  # the sizes that were read from data here
        self.enclosed: dict[Value, Tensor] = {}  # see `rounding.in_double`
        self.natives: set[int] = set()  # the ids of the NumPy arrays and generators that were made here
        self.tested: frozenset[Symbol] = parent.tested if parent else frozenset()  # by the branches round it
        self.equalities: list[tuple[Dim, str]] = parent.equalities if parent else []  # see `notes_equality`
        self.limits: dict[str, Dim] = {}  # of the symbols that are defined here
        self.originals: dict[Value, Value] = parent.originals if parent else {}  # of each captured value

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self.builder.active():
                yield
        finally:
            _current.reset(token)

    def running(self) -> Any:
        """`entered`, with whatever else holds while the model's code runs here."""
        return self.entered()

    def chain(self) -> Iterator[Scope]:
        """This scope and those round it."""
        found: Scope | None = self
        while found is not None:
            yield found
            found = found.parent

    def defines(self, *sizes: Dim) -> bool:
        return any(item.name in self.limits for item in dims.symbols(*sizes))

    def owns(self, x: Tensor) -> bool:
        return self.builder.owns(x.value) and x.known is None

    def bound(self, dim: Dim) -> Dim:
        """The most that `dim` can be, in terms that have a meaning outside."""
        return longest(dim, self.limits)

    def for_any_call(self, size: Dim) -> Dim:
        """A size such as `time - 4`, as one that is not negative in the calls that never get here."""
        guards = self.builder.sizes.guards
        if self.parent is None or dims.at_least(size, 0) or (size, False) in guards:
            return size
        facts = self.parent.facts
        for margin, is_exact in guards:
            facts = facts.assuming(margin, is_exact)
        return size if facts.proves(size) else dims.maximum(size, 0)

    def notes_equality(self, difference: Dim, reason: str) -> bool:
        """Input axes that must be equal here are one axis everywhere, unless they decide whether this runs.

        The importer unites them all at once, since each such change makes the trace start again.
        """
        sizes, symbols = self.builder.sizes, dims.symbols(difference)
        is_free = all(x.name in sizes.free for x in symbols) and symbols.isdisjoint(self.tested)
        if is_noted := is_free and _settles_an_axis(difference) and sizes.hint(difference) == 0:
            self.equalities.append((difference, reason))
        return is_noted

    def home(self, x: Tensor, limit: Dim) -> Scope:
        """Where to measure `x`. A loop leaves that to the scope round it if it can."""
        return self

    def rewritten(self, op: Op, operands: Sequence[Value]) -> Tensor | None:
        """Another way to the result of an op, which a loop may know."""
        return self.parent.rewritten(op, operands) if self.parent else None


class InnerBuilder(Builder):
    """Reuses what the graphs round it have computed, so that a test is known again on each of its sides."""

    def __init__(self, owner: Scope, parent: Builder) -> None:
        super().__init__(parent.sizes, parent)
        self.owner = owner

    def emit(self, op: Op, *operands: Value) -> tuple[Value, ...]:
        if (other := self.owner.rewritten(op, operands)) is not None:
            return (other.value,)
        assert self.parent is not None
        is_outer = not op.has_effect and not any(map(self.owns, operands))
        if is_outer and (found := self.parent.find(op, operands)) is not None:
            return found
        return self.emit_here(op, *operands)

    def add_requirement(self, guard: Guard) -> None:
        if guard.exact:
            self.owner.notes_equality(guard.left - guard.right, guard.reason)
        super().add_requirement(guard)

    def emit_here(self, op: Op, *operands: Value) -> tuple[Value, ...]:
        self.owner.limits |= {str(symbol): limit for symbol, limit in op.measures}
        if isinstance(op, Require) and not op.exact:
            self._assume(op.left - op.right)
        return super().emit(op, *operands)

    def _assume(self, margin: Dim) -> None:
        """Later sizes are then as simple as the need allows. One that is never met would prove anything."""
        facts = self.owner.facts
        if not room.is_in(margin) and facts.answer(margin) is None:
            self.owner.facts = facts.assuming(margin)

    def adopt(self, value: Value) -> Value:
        if self.owns(value):
            return value
        if value.node is not None and isinstance(value.node.op, Constant | Broadcast):
            return self.emit_here(value.node.op, *value.node.inputs)[0]  # cheaper to repeat than to store
        inner = super().adopt(value)
        self.owner.originals[inner] = self.owner.originals.get(value, value)
        return inner


def _settles_an_axis(difference: Dim) -> bool:
    """Whether it is one symbol less a number, or less another symbol."""
    axes = [dims.from_atom(x) for x in dims.symbols(difference)]
    if len(axes) == 2:
        return difference in (axes[0] - axes[1], axes[1] - axes[0])
    return len(axes) == 1 and any(isinstance(x, int) for x in (difference - axes[0], difference + axes[0]))


def padded(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x` in the first corner of a tensor of `shape`."""
    return t.pad(x, [(0, size - own) for own, size in zip(x.shape, shape)]) if x.shape != tuple(shape) else x


def widest(shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
    """A shape that holds each of `shapes`."""
    result = list(shapes[0])
    for shape in shapes[1:]:
        result = [
            a if a == b else scope().facts.simplified(dims.maximum(a, b)) for a, b in zip(result, shape)
        ]
    return result
