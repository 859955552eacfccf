"""Ops that hold graphs, and ops that act on the run itself."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rnnc._errors import InputError
from rnnc._ir import dims, room
from rnnc._ir.binding import check_guards
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Evaluator, Graph, Guard, Op, Value
from rnnc._ir.types import BOOL, INT, Array, TensorType
from rnnc._ops.conditions import as_size
from rnnc._ops.rules import expect, not_negative

T = TypeVar("T")


@dataclass(frozen=True)
class Scan(Op):
    """The one recurrence. It runs `body` along axis 0 of the sequences.

        operands  constants, carries, sequences        body's inputs   constants, carries, one step of each
        results   final carries, stacked steps         body's outputs  next carries, one step of each result

    With `reverse`, steps run from last to first, and results stay at the position of their inputs.
    With `early_exit`, the first carry is a boolean scalar: steps run while it holds, and the rest give zeros.
    """

    body: Graph
    length: Dim
    constants: int
    carries: int
    reverse: bool = False
    early_exit: bool = False
    # Set by hoisting alone. It maps the constants and `chunk` steps of each sequence to the body's sequences.
    prologue: Graph | None = None
    chunk: Expr | None = None
    # Also set by a pass: the constant that counts, for each step, the leading rows that are still running.
    running: int | None = None

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,) if self.prologue is None else (self.body, self.prologue)

    @property
    def always_steps(self) -> bool:
        """Whether the body is sure to run."""
        return not self.early_exit and bool(dims.at_least(self.length, 1))

    @property
    def holds_scan(self) -> bool:
        return any(isinstance(node.op, Scan) for node in self.body.nodes)

    def groups(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """Constants, carries and sequences."""
        end = self.constants + self.carries
        return operands[: self.constants], operands[self.constants : end], operands[end:]

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        constants, carries, sequences = self.groups(operands)
        expect((len(constants), len(carries)) == (self.constants, self.carries), self, *operands)
        expect(all(x.shape[:1] == (self.length,) for x in sequences), self, *operands)
        if self.prologue is not None:
            assert self.chunk is not None
            chunks = (x.with_shape((self.chunk, *x.shape[1:])) for x in sequences)
            expect(self.prologue.input_types == (*constants, *chunks), self, *operands)
            sequences = self.prologue.output_types
        steps = (x.with_shape(x.shape[1:]) for x in sequences)
        expect(self.body.input_types == (*constants, *carries, *steps), self, *operands)
        expect(self.body.output_types[: self.carries] == tuple(carries), self, *operands)
        expect(not self.early_exit or tuple(carries[:1]) == (TensorType(BOOL, ()),), self, *operands)
        return (
            *carries,
            *(y.with_shape((self.length, *y.shape)) for y in self.body.output_types[self.carries :]),
        )

    def guards(self, *operands: TensorType) -> Iterable[Guard]:
        return not_negative([self.length], "a count of steps")

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        constants, carries, sequences = self.groups(operands)
        (length,) = evaluator.shape((self.length,))
        if self.prologue is not None:
            evaluator.sizes[str(self.chunk)] = length
            sequences = evaluator.run(self.prologue, [*constants, *sequences])
        stacks = [
            np.zeros((length, *evaluator.shape(y.shape)), np.float64 if y.dtype.is_float else y.dtype.numpy)
            for y in self.body.output_types[self.carries :]
        ]
        for step in reversed(range(length)) if self.reverse else range(length):
            if self.early_exit and not carries[0]:
                break
            results = evaluator.run(self.body, [*constants, *carries, *(x[step, ...] for x in sequences)])
            carries = results[: self.carries]
            for stack, y in zip(stacks, results[self.carries :]):
                stack[step] = y
        return [*carries, *stacks]


@dataclass(frozen=True)
class Cond(Op):
    """Runs one of two graphs on the operands after the first, which is a boolean scalar."""

    then: Graph
    otherwise: Graph

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        for branch in self.graphs:
            expect(operands == (TensorType(BOOL, ()), *branch.input_types), self, *operands)
        expect(self.then.output_types == self.otherwise.output_types, self, *operands)
        return self.then.output_types

    def conditions(self, *operands: Value) -> tuple[Dim, ...]:
        holds = as_size(operands[0])
        return (1, 1) if holds is None else (holds, 1 - holds)

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        return evaluator.run(self.then if operands[0] else self.otherwise, operands[1:])


@dataclass(frozen=True)
class Composite(Op):
    """A named layer, such as "lstm". The body alone gives its meaning; the rest lets exporters know it."""

    name: str
    operands: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]  # numbers, text, None, dims and tuples of them
    body: Graph

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        expect(operands == self.body.input_types and len(operands) == len(self.operands), self, *operands)
        return self.body.output_types

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        return evaluator.run(self.body, operands)


@dataclass(frozen=True)
class Check(Op):
    """Fails the call unless every integer in the operand is from `low` to `high`, both included."""

    low: Dim
    high: Dim
    what: str  # what one element is, as in "id" or "length"

    @property
    def has_effect(self) -> bool:
        return True

    def infer(self, *operands: TensorType) -> tuple[()]:
        (x,) = operands
        expect(x.dtype == INT, self, x)
        return ()

    def error(self, found: int, sizes: dict[str, int], source: str) -> InputError:
        low, high = (dims.evaluate(end, sizes) for end in (self.low, self.high))
        where = f"{source}: " if source else ""
        return InputError(f"{where}{self.what} {found} is out of range; it must be from {low} to {high}")

    def offenders(self, evaluator: Evaluator, x: Array) -> Array:
        low, high = evaluator.shape((self.low, self.high))
        return x[(x < low) | (x > high)]

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        for found in self.offenders(evaluator, operands[0]):
            raise self.error(int(found), evaluator.sizes, "")
        return []


@dataclass(frozen=True)
class Require(Op):
    """A guard that is checked only where the run reaches it. The nodes after it may rely on it."""

    left: Dim
    right: Dim
    exact: bool
    reason: str

    @property
    def has_effect(self) -> bool:
        return True

    @property
    def guard(self) -> Guard:
        return Guard(self.left, self.right, self.exact, self.reason)

    def infer(self, *operands: TensorType) -> tuple[()]:
        expect(not operands, self, *operands)
        return ()

    def enforce(self, sizes: Mapping[str, int]) -> None:
        guard = self.guard
        if not guard.holds(sizes) and guard.holds({**sizes, room.NAME: room.MOST}):
            raise room.OutOfRoomError(self.left - self.right, sizes)
        check_guards([guard], sizes)

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        self.enforce(evaluator.sizes)
        return []


@dataclass(frozen=True)
class Measure(Op):
    """Gives the symbol `size` the value of an integer scalar, clamped from the symbol's least to `limit`.

    This is the only way for a shape to depend on data. The symbol lasts to the end of the graph that holds
    the node. If `limit` mentions `dims.ROOM`, a value above it makes the call start again with more room.
    """

    size: Expr
    limit: Dim
    guarded: bool | None = None  # whether the caller needs the symbol, as a guard of the program may

    @property
    def has_effect(self) -> bool:
        return bool(self.guarded) or self.asks_for_room

    @property
    def asks_for_room(self) -> bool:
        return room.is_in(self.limit)

    @property
    def least(self) -> int:
        return int(dims.lower_bound(self.size))

    def infer(self, *operands: TensorType) -> tuple[()]:
        expect(operands == (TensorType(INT, ()),) and dims.as_symbol(self.size) is not None, self, *operands)
        return ()

    def guards(self, *operands: TensorType) -> Iterable[Guard]:
        return (
            [] if self.asks_for_room else [Guard(self.limit, self.least, False, f"{self.size} has no room")]
        )

    @property
    def measures(self) -> tuple[tuple[Expr, Dim], ...]:
        return ((self.size, self.limit),)

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        (limit,) = evaluator.shape((self.limit,))
        found = max(int(operands[0]), self.least)
        if found > limit and self.asks_for_room:
            raise room.OutOfRoomError(self.limit - found, evaluator.sizes)
        evaluator.sizes[str(self.size)] = min(found, limit)
        return []
