"""What a trace knows and assumes about symbolic sizes."""

from __future__ import annotations

import inspect
import linecache
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Protocol

from rnnc._errors import UnsupportedError
from rnnc._ir import dims, room
from rnnc._ir.bounds import never_negative, without_factors
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Guard, IllTypedError
from rnnc._ir.wording import filled_in

LIBRARIES = ("rnnc", "torch", "keras", "tf_keras", "tensorflow", "numpy", "contextlib")


class Refinement(BaseException):
    """An input axis turned out to equal something else, so the trace starts again with that in its place.

    It is no `Exception`, so that a converter's own error handling lets it through.
    """

    def __init__(self, name: str, value: Dim, reason: str) -> None:
        self.name, self.value, self.reason = name, value, reason


class Scope(Protocol):
    """The graph that is being built."""

    def add_requirement(self, guard: Guard) -> None: ...

    def has_required(self, guard: Guard) -> bool: ...


class Sizes:
    """`free` lists the input symbols that may be refined, those to keep longest first.

    `hints` holds the example's sizes. A `trusting` trace rewrites a graph whose guards are already known.
    `opened` holds the sizes that a file declared for axes which are now symbols.
    """

    def __init__(
        self, free: tuple[str, ...] = (), hints: Mapping[str, int] | None = None, trusting: bool = False
    ):
        self.free = free
        self.hints = dict(hints or {})
        self.trusting = trusting
        self.guards: dict[tuple[Dim, bool], Guard] = {}
        self.opened: dict[str, int] = {}
        self.scope: Scope | None = None  # the active builder
        self.limits: dict[str, Dim] = {}  # of each measured symbol
        self.inner: set[str] = set()  # the symbols that are measured inside a body
        self.proves: Callable[[Dim], bool] = lambda _: False  # that a size is not negative on this path
        # An importer may take an equality in hand, so as to settle many axes with one restart.
        self.postpones: Callable[[Dim, str], bool] = lambda difference, reason: False
        self.is_conditional = False
        self._names = set(free)

    @contextmanager
    def conditional(self) -> Iterator[None]:
        """For code that may not run. Its needs are checked when it does, and say nothing of the inputs."""
        before, self.is_conditional = self.is_conditional, True
        try:
            yield
        finally:
            self.is_conditional = before

    @contextmanager
    def trusted(self) -> Iterator[None]:
        """For code whose needs are known to be met, though that cannot be shown."""
        before, self.trusting = self.trusting, True
        try:
            yield
        finally:
            self.trusting = before

    def fresh(self, stem: str, low: int) -> Expr:
        """A symbol that this trace has not used."""
        name, count = stem, 1
        while name in self._names:
            count += 1
            name = f"{stem}{count}"
        self._names.add(name)
        return dims.symbol(name, low)

    def reserve(self, *used: Dim) -> None:
        self._names.update(item.name for item in dims.symbols(*used))

    def hint(self, dim: Dim) -> int | None:
        """The value in the example, if there is one."""
        known = all(item.name in self.hints for item in dims.symbols(dim))
        return dims.evaluate(dim, self.hints) if known else None

    def shows(self, dim: Dim) -> bool:
        """Whether `dim >= 0` here, by the limits of measured sizes or by the facts of the current path."""
        return never_negative(dim, self.limits) or self.proves(dim) or self.proves(without_factors(dim))

    def require(self, guard: Guard, source: str, scope: Scope | None = None) -> None:
        known = guard.verdict
        if known or (self.trusting and known is None):
            return
        difference = guard.left - guard.right
        if known is False:
            raise IllTypedError(f"{guard.reason}, which needs {guard}")
        if self.shows(difference) and (not guard.exact or self.shows(-difference)):
            return
        is_inner = any(item.name in self.inner for item in dims.symbols(guard.left, guard.right))
        if self.is_conditional or is_inner or room.is_in(guard.left, guard.right):
            scope = scope or self.scope
            assert scope is not None
            if not scope.has_required(guard):
                scope.add_requirement(replace(guard, reason=placed(guard.reason, source)))
            return
        if (hint := self.hint(difference)) is not None and (hint != 0 if guard.exact else hint < 0):
            given = ", ".join(sorted(f"{s.name} = {self.hints[s.name]}" for s in dims.symbols(difference)))
            raise IllTypedError(
                f"{filled_in(guard.reason, self.hints)}, which needs {guard}, but it is given {given}; "
                "give sizes that fit"
            )
        if not guard.exact and (difference, False) in self.guards:
            return
        reason = placed(guard.reason, source)
        if guard.exact and not self.postpones(difference, reason):
            self.refine(difference, reason)
        self.guards.setdefault((difference, guard.exact), replace(guard, reason=reason))

    def fix(self, dim: Dim, reason: str, source: str) -> int:
        """The value of `dim`, by fixing the axes behind it to the example's sizes."""
        if isinstance(dim, int):
            return dim
        if self.is_conditional:
            raise unknown_size(reason, dim, "fix it with shapes=, since this code does not always run")
        for item in sorted(dim.symbols, key=lambda item: item.name):
            if item.name in self.hints and item.name in self.free:
                raise Refinement(item.name, self.hints[item.name], placed(reason, source))
        raise unknown_size(reason, dim)

    def refine(self, difference: Dim, reason: str) -> None:
        """Restarts the trace if `difference == 0` settles an input symbol."""
        involved = {item.name: item for item in dims.symbols(difference)}
        if not set(involved) <= set(self.free):
            return
        for name in sorted(involved, key=self.free.index, reverse=True):
            rest = dims.substitute(difference, {name: 0})
            factor = dims.exact_quotient(difference - rest, dims.from_atom(involved[name]))
            if factor is None or involved[name] in dims.symbols(factor) or dims.equal(factor, 0) is not False:
                continue
            value = dims.exact_quotient(-rest, factor)
            if value is not None and dims.at_least(value, 1) is not False:
                if not dims.at_least(value, 1):
                    continue  # stay with a guard, or solve for another symbol: axes are at least 1
                raise Refinement(name, value, reason)
        if len(involved) == 1 and (name := next(iter(involved))) in self.hints:
            # A few sizes near the example's work, as with a height that must pool to 1.
            far = [abs(dims.evaluate(difference, {name: size})) for size in (1 << 30, 1 << 40)]
            # A limit, as in min(n, 50) == n, allows every size up to it.
            is_limit = re.search(r"m(in|ax)\(", str(difference)) and dims.evaluate(difference, {name: 1}) == 0
            if far[1] > 2 * far[0] > 1 << 10 and not is_limit:
                raise Refinement(name, self.hints[name], reason)


def unknown_size(
    reason: str, dim: Dim, remedy: str = "give an example or fix it with shapes="
) -> UnsupportedError:
    names = " and ".join(sorted(item.name for item in dims.symbols(dim)))
    cause = reason.partition("; ")[0]
    return UnsupportedError(f"{cause}, so {names} must be known; {remedy}")


def placed(reason: str, source: str = "") -> str:
    """With the layer, and with the innermost line of the user's own code that is being traced."""
    place = user_line.get()()
    line = f"{os.path.basename(place[0])}:{place[1]}" if place else ""
    if place and f"{line} (`" not in reason:
        code = linecache.getline(*place).strip().removesuffix(":")
        cause, semicolon, advice = reason.partition("; ")
        quoted = f"{line} (`{code}`)" if re.fullmatch(r"[^`;#]{1,80}", code) else line
        cause = (
            re.sub(rf"{re.escape(line)}\b", lambda _: quoted, cause)
            if line in cause
            else f"{cause}, at {quoted}"
        )
        reason = cause + semicolon + advice
    return f"{source}: {reason}" if source else reason


def _line_on_stack() -> tuple[str, int] | None:
    place, frame = None, inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if (module, frame.f_code.co_name) == ("rnnc._trace.tracing", "trace"):
            return place
        if place is None and module.partition(".")[0] not in LIBRARIES:
            place = frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


# An importer that interprets the user's code has frames of its own.
user_line: ContextVar[Callable[[], tuple[str, int] | None]] = ContextVar("user_line", default=_line_on_stack)
