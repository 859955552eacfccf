"""Turning an integer that the graph computes into a size."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import TypeAlias

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._errors import InputError
from rnnc._importers.pytorch.scopes import Scope, scope
from rnnc._ir import dims, room
from rnnc._ir.binding import bind_sizes
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Value
from rnnc._ir.program import Branch, Port, Program
from rnnc._ir.types import Array
from rnnc._reference import Interpreter, with_room
from rnnc._trace import Tensor
from rnnc._trace.builder import known_array

Extent: TypeAlias = tuple[Dim | None, Dim | None]  # the least and the most; None is no bound

_MOVES = (ops.Broadcast, ops.Reshape, ops.Slice, ops.Take, ops.Transpose)
_DEPTH = 12


class UsedAsSize(BaseException):
    """The input at `position` was guessed to be a number that the model does not read."""

    def __init__(self, position: int) -> None:
        self.position = position


class Measurer:
    def __init__(self, inputs: Sequence[Tensor], example: Sequence[Array], unread: Iterable[int]) -> None:
        self._inputs, self._example = inputs, example
        self._unread = {inputs[position].value: position for position in unread}
        self.formulas: dict[Value, Dim] = {}  # of the integer scalars that are sizes already
        self.extents: dict[Value, Extent] = {}  # where their makers know more than the graph shows
        self.cuts: dict[tuple[Value, int], Dim] = {}  # the true size of an axis of a padded leaf
        self.weights: dict[Value, Array] = {}  # the further inputs of a live capture, with their values
        self._found: dict[Value, int | None] = {}
        self._checks: dict[Value, tuple[Dim, Dim]] = {}

    def formula(self, count: Tensor) -> Dim | None:
        if count.dtype != t.INT or count.shape:
            return None
        if count.known is not None:
            return int(count.known)
        value = scope().originals.get(count.value, count.value)
        if value.node is not None and isinstance(value.node.op, ops.Size):
            return value.node.op.size
        measured = (x.measured[value] for x in scope().chain() if value in x.measured)
        return self.formulas.get(value, next(measured, None))

    def measure(self, count: Tensor, limit: Dim | None = None, low: int = 0) -> Dim:
        """A size that is read from data. A call fails if it is below `low`, or above a given `limit`."""
        count = t.reshape(count, ())
        count = Tensor(scope().originals.get(count.value, count.value))
        if (known := self.formula(count)) is not None:
            if count.value in self._checks:  # a step that was thrown away may have taken the check with it
                t.check_range(count, *self._checks[count.value], "length")
            return known
        least, most = self.extent(count.value)
        found = self._in_example(count)
        if found is not None and found < 0 and not low:  # as in x[:, -longest:]
            return -self.measure(-count, limit)
        if limit is None and most is None and self._is_length(count.value, found):
            limit = self._longest_axis()
            low = max(low, min(found or 0, 1))
        if limit is not None or least is None or not dims.at_least(least, low):
            self._checks[count.value] = low, room.MOST if limit is None or room.is_in(limit) else limit
            t.check_range(count, *self._checks[count.value], "length")
        limit = limit if limit is not None else dims.ROOM if most is None else dims.maximum(most, low)
        return self.clamped(count, limit, low, "longest", found)

    def is_count(self, count: Tensor) -> bool:
        """Whether `count` is bounded and never negative, or is a length that the inputs give."""
        count = Tensor(scope().originals.get(count.value, count.value))
        least, most = self.extent(count.value)
        if least is not None and most is not None and dims.at_least(least, 0):
            return True
        found = self._in_example(count)
        return found is not None and self._is_length(count.value, abs(found))

    def clamped(
        self, count: Tensor, limit: Dim, low: int = 0, name: str = "size", hint: int | None = None
    ) -> Dim:
        """For a count that is known to be from `low` to `limit`."""
        if (known := self.formula(count)) is not None:
            return known
        count = Tensor(scope().originals.get(count.value, count.value))
        self._refuse_unread(count.value)
        home = scope().home(count, limit)
        with home.entered():
            size = home.measured[count.value] = t.measure(count, limit, name, low)
        if hint is not None:
            home.builder.sizes.hints[str(size)] = hint
        return size

    def _refuse_unread(self, value: Value, depth: int = _DEPTH) -> None:
        """The capture would only find that at its end, and then begin again."""
        value = scope().originals.get(value, value)
        if value in self._unread:
            raise UsedAsSize(self._unread[value])
        if self._unread and depth and value.node and isinstance(value.node.op, ops.Elementwise):
            for operand in {*value.node.inputs}:
                self._refuse_unread(operand, depth - 1)

    def extent(self, value: Value, depth: int = _DEPTH) -> Extent:
        """Bounds on every element of an integer or boolean tensor."""
        value = scope().originals.get(value, value)
        if (size := self.formula(Tensor(value))) is not None:
            return size, size
        if value in self.extents or value.type.dtype == t.BOOL:
            return self.extents.get(value, (0, 1))
        if value.node is None or value.type.dtype != t.INT or not depth:
            return None, None
        if (array := known_array(value)) is not None:
            return (int(array.min()), int(array.max())) if array.size else (0, 0)
        op, operands = value.node.op, value.node.inputs
        if isinstance(op, ops.Iota):
            return 0, op.count - 1
        if isinstance(op, _MOVES) or (isinstance(op, ops.Reduce) and op.function in ("max", "min")):
            return self.extent(operands[0], depth - 1)
        if isinstance(op, ops.Reduce) and op.function == "add":
            terms = dims.product(operands[0].type.shape[axis] for axis in op.axes)
            low, high = self.extent(operands[0], depth - 1)
            return (None if low is None else low * terms), (None if high is None else high * terms)
        if not isinstance(op, ops.Elementwise):
            return None, None
        return _elementwise(op.function, [self.extent(x, depth - 1) for x in operands[-2:]])

    def _longest_axis(self) -> Dim:
        return reduce(dims.maximum, [1, *(size for x in self._inputs for size in x.shape)])

    def _is_length(self, value: Value, found: int | None) -> bool:
        """Whether it is picked from a vector of inputs, and fits an input's axis in the example."""
        if found is None or found > (t.hint(self._longest_axis()) or 0):
            return False
        pending, seen = [value], {value}
        while pending:
            if (node := (value := pending.pop()).node) is None:
                if not value.type.rank or (value.type.rank > 1 and value.type.dtype in (t.FLOAT, t.DOUBLE)):
                    return False
            elif (
                node.op.graphs
                or isinstance(node.op, ops.Contract)
                or (isinstance(node.op, ops.Reduce) and node.op.function == "add")
            ):
                return False
            else:
                pending += set(node.inputs) - seen
                seen.update(node.inputs)
        return any(x.node is None for x in seen)

    def _in_example(self, count: Tensor) -> int | None:
        """None for what a step or a side of a branch has computed."""
        *inner, outermost = scope().chain()
        if any(x.builder.owns(count.value) for x in inner):
            return None
        if self._inputs and not self._example:  # a Keras layer is captured with no values
            return None
        if count.value not in self._found:
            self._found[count.value] = self._evaluated(outermost, count)
        return self._found[count.value]

    def _evaluated(self, outermost: Scope, count: Tensor) -> int | None:
        graph = outermost.builder.finish([*(x.value for x in self._inputs), *self.weights], [count.value])
        example = [*self._example, *self.weights.values()]
        program = Program(graph, (), (Port("", ""),) * len(example), (), Branch("dict", ()), 0)
        try:
            sizes = bind_sizes(program, [x.shape for x in example])
            return int(with_room(graph, sizes, lambda given: Interpreter(given).run(graph, example))[0])
        except InputError:
            return None


def _elementwise(function: str, operands: list[Extent]) -> Extent:
    (a, b), (c, d) = operands[0], operands[-1]

    def both(combine: Callable[[Dim, Dim], Dim], x: Dim | None, y: Dim | None) -> Dim | None:
        return None if x is None or y is None else combine(x, y)

    def either(combine: Callable[[Dim, Dim], Dim], x: Dim | None, y: Dim | None) -> Dim | None:
        return y if x is None else x if y is None else both(combine, x, y)

    match function:
        case "to_int":
            return a, b
        case "neg":
            return both(operator.sub, 0, b), both(operator.sub, 0, a)
        case "add":
            return both(operator.add, a, c), both(operator.add, b, d)
        case "sub":
            return both(operator.sub, a, d), both(operator.sub, b, c)
        case "min":
            return both(dims.minimum, a, c), either(dims.minimum, b, d)
        case "max":
            return either(dims.maximum, a, c), both(dims.maximum, b, d)
        case "select":
            return both(dims.minimum, a, c), both(dims.maximum, b, d)
        case "mul" if a is not None and c is not None and dims.at_least(a, 0) and dims.at_least(c, 0):
            return a * c, both(operator.mul, b, d)
    return None, None
