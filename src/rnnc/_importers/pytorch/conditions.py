"""Questions whose answers may differ from call to call, and values that depend on those answers.

Code that needs an answer calls `decide`. If the facts do not give one, it raises `Undecided`, and the
interpreter runs the same instruction twice more, once on each side of a branch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rnnc import _trace as t
from rnnc._importers.pytorch.bodies import Body, as_scalar, bodies, loop_of, varies
from rnnc._importers.pytorch.scopes import scope
from rnnc._importers.pytorch.session import RefusalError, Signal, at_line, refusal, session
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.facts import Facts
from rnnc._ir.graph import Value
from rnnc._ops import Elementwise, Reshape
from rnnc._trace import Tensor

MOST_APART = 2  # steps at each end of a loop that are run by themselves
_MOST_QUESTIONS = 16  # in one step, about whether its loop goes on


class Undecided(Signal):
    def __init__(self, condition: Condition) -> None:
        self.condition = condition


class StepDiffers(Signal):
    """The next step of a loop cannot be the first of its scan. `what` is the same each time that it is so."""

    def __init__(self, body: Body, what: Any, why: str) -> None:
        self.body, self.what, self.why = body, what, why


@dataclass(frozen=True, eq=False)
class Condition:
    """`margin >= 0`, or `margin == 0` if `exact`, or else the boolean scalar `tensor`."""

    margin: Dim | None = None
    exact: bool = False
    tensor: Tensor | None = None
    negated: bool = False
    terms: tuple[Dim, ...] = ()  # all are zero just when `margin` is

    @staticmethod
    def all_zero(sizes: Sequence[Dim]) -> Condition:
        terms = tuple(size for size in sizes if size != 0)
        if len(terms) == 1:
            return Condition(terms[0], exact=True)
        return Condition(sum(dims.maximum(size, -size) for size in terms), exact=True, terms=terms)

    @staticmethod
    def of(x: Tensor) -> Condition:
        """Whether the one element of `x` is not zero."""
        x = t.cast(t.reshape(x, ()), t.BOOL)
        known: Condition | None = session().tests.get(scope().originals.get(x.value, x.value))
        return known or Condition(tensor=x)

    def __invert__(self) -> Condition:
        return replace(self, negated=not self.negated)

    def answer(self, facts: Facts | None = None) -> bool | None:
        if self.tensor is not None:
            found = _truth(self.tensor.value)
        else:
            assert self.margin is not None
            facts, unreadable = facts or scope().facts, session().unreadable_sizes
            for symbol in (x for x in dims.symbols(self.margin) if x.name in unreadable):
                raise refusal(unreadable[symbol.name])
            answers = [facts.answer(size, self.exact) for size in self.terms or [self.margin]]
            is_denied = False in answers or (self.exact and self.margin in facts.nonzero)
            found = False if is_denied else None if None in answers else True
        return None if found is None else found != self.negated

    def assume(self, answer: bool) -> None:
        here, answer = scope(), answer != self.negated
        if self.tensor is not None:
            here.truths = here.truths | _consequences(self.tensor.value, answer)
        elif self.margin is not None:
            for size in (answer and self.terms) or [self.margin]:
                here.facts = here.facts.assuming(size, self.exact, answer)

    def in_example(self) -> bool | None:
        margin = None if self.margin is None else t.hint(self.margin)
        return None if margin is None else (margin == 0 if self.exact else margin >= 0) != self.negated

    def scalar(self) -> Tensor:
        if self.tensor is not None:
            return ~self.tensor if self.negated else self.tensor
        assert self.margin is not None
        margin = as_scalar(self.margin)
        if self.exact:
            result = margin != 0 if self.negated else margin == 0
        else:
            result = margin < 0 if self.negated else margin >= 0
        session().tests[result.value] = self
        return result

    def indicator(self) -> Dim:
        """1 or 0, for a test of sizes."""
        assert self.margin is not None
        margin = dims.minimum(self.margin, -self.margin) if self.exact else self.margin
        holds = dims.minimum(dims.maximum(margin + 1, 0), 1)
        return 1 - holds if self.negated else holds

    def require(self, reason: str) -> None:
        """Fails the calls in which it does not hold."""
        if self.answer():
            return
        if self.margin is None or varies(self.margin):
            failures = t.cast((~self).scalar(), t.INT)
            place, session().checks_data = at_line(session().line()), True
            t.check_range(failures, 0, 0, f"{reason.partition('; ')[0]}{place}: error flag")
        elif self.exact and not self.negated:
            for size in self.terms or [self.margin]:
                t.require_equal(*dims.sides(size), reason)
        elif self.exact:
            t.require_at_least(dims.maximum(self.margin, -self.margin), 1, reason)
        else:
            t.require_at_least(*dims.sides(-self.margin - 1 if self.negated else self.margin), reason)
        self.assume(True)


def _logic(value: Value) -> tuple[str, list[Value]]:
    """How a boolean is made from others: by "not", "and" or "or", or as a "copy"."""
    node = value.node
    if node is not None and isinstance(node.op, Reshape):
        return "copy", [*node.inputs]
    if node is not None and isinstance(node.op, Elementwise) and node.op.function in ("not", "and", "or"):
        return node.op.function, [*node.inputs]
    return "", []


def _truth(value: Value) -> bool | None:
    value = scope().originals.get(value, value)
    if (known := Tensor(value).known) is not None:
        return bool(known)
    if value in scope().truths:
        return scope().truths[value]
    if (test := session().tests.get(value)) is not None:
        answer: bool | None = test.answer()
        return answer
    function, operands = _logic(value)
    answers = [*map(_truth, operands)]
    if function in ("and", "or") and (function == "or") in answers:
        return function == "or"
    return None if not answers or None in answers else answers[0] != (function == "not")


def _consequences(value: Value, answer: bool) -> dict[Value, bool]:
    value = scope().originals.get(value, value)
    if (test := session().tests.get(value)) is not None:
        test.assume(answer)
    found, (function, operands) = {value: answer}, _logic(value)
    if function in ("not", "copy", "and" if answer else "or"):
        for operand in operands:
            found |= _consequences(operand, answer != (function == "not"))
    return found


def decide(condition: Condition) -> bool:
    answer = settle(condition)
    if answer is None:
        raise Undecided(condition)
    return answer


def settle(condition: Condition) -> bool | None:
    """The answer, if the facts give it, or would once the steps at the ends of a loop are run alone."""
    answer = condition.answer()
    body = None if condition.margin is None or answer is not None else loop_of(condition.margin)
    if body is None:
        return answer
    facts, apart = scope().facts, range(MOST_APART + 1)
    choices = [(first, last) for first in apart if body.may_peel or not first for last in apart]
    for first, last in sorted(choices, key=sum)[1:]:
        if last and not body.may_end:
            continue
        ends = [body.at(end, body.step + last) for end in body.ends] if last else []
        inside = facts.assuming(body.step - first)
        for end in ends:
            inside = inside.assuming(end)
        if inside.proves(-body.step - 1) or (answer := condition.answer(inside)) is None:
            continue  # a loop with no such steps would prove anything
        if first:
            raise StepDiffers(body, "first steps", "its first steps are treated apart")
        for end in ends:
            body.end_before(end)
        return answer
    return None


def goes_on(condition: Condition) -> bool:
    """`decide`, for a condition under which a loop goes on.

    If it holds for the first so many steps, the scan is kept to those. Any others are run after the scan.
    """
    body = next(iter(bodies()), None)
    if (answer := condition.answer()) is not None:
        return answer
    if body is None or condition.margin is None or not body.may_end:
        return decide(condition)
    if not all(getattr(x, "is_rest", False) for x in scope().chain() if x.born > body.born):
        return decide(condition)
    margin, body.questions = condition.margin, body.questions + 1
    if body.questions > _MOST_QUESTIONS:  # a generator that gives nothing would be told to go on for ever
        return decide(condition)
    if body.may_guess and not body.step.symbols <= dims.symbols(margin):
        body.has_guessed = True
        body.builder.sizes.is_conditional |= not condition.in_example()  # the example need not fit this pass
        condition.assume(True)
        return True
    if condition.exact:  # as in `if t == limit: break`, which ends the loop only if t starts below the limit
        margin = margin if body.stride(margin) == -1 else -margin
        is_met = body.stride(margin) == -1 and body.facts.proves(body.at(margin, 0))
        margin = margin - 1 if is_met and condition.negated else 0
    elif condition.negated:
        margin = -margin - 1
    if not body.moves_evenly(margin) or not body.outer.facts.proves(-body.stride(margin) - 1):
        return decide(condition)
    body.end_before(margin)
    return True


def follow(condition: Condition, reason: str) -> bool:
    """`decide`, but a test of sizes goes the example's way, and calls that would go the other are refused."""
    answer = settle(condition)
    if answer is None and (answer := condition.in_example()) is not None:
        if "; " not in reason:
            reason += "; for an engine that goes the other way, compile with an example that does"
        (condition if answer else ~condition).require(reason)
    return decide(condition) if answer is None else answer


@dataclass(frozen=True, eq=False)
class Either:
    """What the two sides of a branch left, if they have no one form, as with a tensor and None."""

    condition: Condition
    then: Any
    otherwise: Any
    born: int = field(default_factory=lambda: session().tick())


@dataclass(frozen=True, eq=False)
class Unknown:
    """A value that rnnc has lost track of. It may be kept and passed on, and any other use is refused."""

    why: str

    def error(self) -> BaseException:
        return refusal(self.why)


class Inert(Unknown):
    """A plain value that cannot be known, such as the time. What is computed from it alone is inert too."""


def settled(value: Any) -> Any:
    while type(value) is Either:
        value = value.then if decide(value.condition) else value.otherwise
    return value


def known(value: Any) -> Any:
    """`settled`, for a value that is about to matter."""
    if type(value) is Either:
        value = settled(value)
    if isinstance(value, Unknown):
        raise value.error()
    return value


class IrregularLoopError(RefusalError):
    """A loop whose steps differ too much. `count` is its length, if it has one."""

    count: Dim = 0

    @staticmethod
    def like(error: RefusalError, count: Dim | None) -> IrregularLoopError:
        result = IrregularLoopError(*error.args)
        result.count = next((x for x in (count, *(body.count for body in bodies())) if x is not None), 0)
        return result


def irregular(why: str, count: Dim | None = None) -> IrregularLoopError:
    plain = refusal(
        f"a loop is not the same at every step: {why}; rewrite it so that it is, or fix its length with "
        "shapes= to have it unrolled"
    )
    return IrregularLoopError.like(plain, count)
