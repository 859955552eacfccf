"""Ops that move elements and compute nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rnnc._ir import dims
from rnnc._ir.dims import Dim, Shape
from rnnc._ir.graph import AxisMap, Evaluator, Guard, Op, Value
from rnnc._ir.types import Array, TensorType
from rnnc._ops.rules import expect, not_negative, replaced


@dataclass(frozen=True)
class Broadcast(Op):
    """Stretches axes of size 1. The rank stays."""

    shape: Shape

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        (x,) = operands
        expect(x.rank == len(self.shape) and all(a in (1, b) for a, b in zip(x.shape, self.shape)), self, x)
        return (x.with_shape(self.shape),)

    def guards(self, *operands: TensorType) -> Iterable[Guard]:
        return not_negative(self.shape, "a size")

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        return [np.broadcast_to(operands[0], evaluator.shape(self.shape))]

    def axis_map(self, *operands: TensorType) -> AxisMap:
        pairs = enumerate(zip(operands[0].shape, self.shape))
        return tuple((axis if old == new else None,) for axis, (old, new) in pairs)


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        (x,) = operands
        return (x.with_shape(self.shape),)

    def guards(self, *operands: TensorType) -> Iterator[Guard]:
        (x,) = operands
        yield from not_negative(self.shape, "a size")
        rest, new = list(x.shape), []
        for size in self.shape:  # cancel what both sides share, so that the guard names the axis at fault
            if size in rest and dims.at_least(size, 1):
                rest.remove(size)
            else:
                new.append(size)
        reason = f"a tensor of shape {list(x.shape)} is reshaped to {list(self.shape)}"
        yield Guard(dims.product(rest), dims.product(new), True, reason)

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        return [operands[0].reshape(evaluator.shape(self.shape))]

    def axis_map(self, *operands: TensorType) -> AxisMap:
        old = operands[0].shape
        places = {(dims.product(old[:axis]), size): axis for axis, size in enumerate(old)}
        found = [places.pop((dims.product(self.shape[:a]), size), None) for a, size in enumerate(self.shape)]
        return tuple(None if axis is None else (axis,) for axis in found)


@dataclass(frozen=True)
class Transpose(Op):
    order: tuple[int, ...]

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        (x,) = operands
        expect(sorted(self.order) == list(range(x.rank)), self, x)
        return (x.with_shape(tuple(x.shape[axis] for axis in self.order)),)

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        return [operands[0].transpose(self.order)]

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return tuple((axis,) for axis in self.order)


@dataclass(frozen=True)
class Slice(Op):
    """Along `axis`, `count` elements from `start`, `step` apart. A negative step reads backwards."""

    axis: int
    start: Dim
    count: Dim
    step: int = 1

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        (x,) = operands
        expect(0 <= self.axis < x.rank and self.step != 0, self, x)
        return (x.with_shape(replaced(x.shape, self.axis, self.count)),)

    def guards(self, *operands: TensorType) -> Iterator[Guard]:
        size = operands[0].shape[self.axis]
        yield from not_negative([self.count], "the length of a slice")
        first, last = self.start, self.start + (self.count - 1) * self.step
        low, high = (first, last) if self.step > 0 else (last, first)
        for left, right in ((low, 0), (size, high + 1)):
            if not dims.at_least(left, right):
                reads = dims.minimum(self.count, 1)  # an empty slice may start anywhere
                reason = f"positions {first} to {last} are read from an axis of size {size}"
                yield Guard(left * reads, right * reads, False, reason)

    def spans(self, *operands: TensorType) -> Iterable[Shape]:
        shape = operands[0].shape
        return [replaced(shape, self.axis, size) for size in (self.start, -self.start, abs(self.step))]

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        start, count = evaluator.shape((self.start, self.count))
        before = (slice(None),) * self.axis
        return [operands[0][(*before, slice(start, None, self.step))][(*before, slice(count))]]

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return tuple(None if axis == self.axis else (axis,) for axis in range(operands[0].rank))


@dataclass(frozen=True)
class Window(Op):
    """Sliding windows: `axis` counts the windows, and a new last axis runs within each."""

    axis: int
    size: Dim
    stride: int = 1
    dilation: int = 1

    def count(self, length: Dim) -> Dim:
        return (length - self.dilation * (self.size - 1) - 1) // self.stride + 1

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        (x,) = operands
        expect(0 <= self.axis < x.rank and self.stride > 0 and self.dilation > 0, self, x)
        return (x.with_shape((*replaced(x.shape, self.axis, self.count(x.shape[self.axis])), self.size)),)

    def guards(self, *operands: TensorType) -> Iterable[Guard]:
        return not_negative([self.size - 1, self.count(operands[0].shape[self.axis])], "a count of windows")

    def spans(self, *operands: TensorType) -> Iterable[Shape]:
        return [replaced(operands[0].shape, self.axis, max(self.stride, self.dilation))]

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        (x,) = operands
        count, size = evaluator.shape((self.count(x.shape[self.axis]), self.size))
        positions = np.arange(count)[:, None] * self.stride + np.arange(size) * self.dilation
        return [np.moveaxis(np.take(x, positions, self.axis), self.axis + 1, -1)]

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return (*(None if axis == self.axis else (axis,) for axis in range(operands[0].rank)), None)


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        expect(bool(operands) and all(0 <= self.axis < x.rank for x in operands), self, *operands)
        expect(len({x.with_shape(replaced(x.shape, self.axis)) for x in operands}) == 1, self, *operands)
        total = sum(x.shape[self.axis] for x in operands)
        return (operands[0].with_shape(replaced(operands[0].shape, self.axis, total)),)

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        return [np.concatenate(operands, self.axis)]

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return tuple(None if a == self.axis else (a,) * len(operands) for a in range(operands[0].rank))


@dataclass(frozen=True)
class Pad(Op):
    before: Shape
    after: Shape
    value: float | int

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        (x,) = operands
        expect(len(self.before) == len(self.after) == x.rank, self, x)
        return (x.with_shape(tuple(a + b + c for a, b, c in zip(self.before, x.shape, self.after))),)

    def guards(self, *operands: TensorType) -> Iterable[Guard]:
        return not_negative(self.before + self.after, "padding")

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        widths = list(zip(evaluator.shape(self.before), evaluator.shape(self.after)))
        return [np.pad(operands[0], widths, constant_values=self.value)]

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return tuple((a,) if pair == (0, 0) else None for a, pair in enumerate(zip(self.before, self.after)))


def origin(value: Value, through: tuple[type[Op], ...] = (Broadcast, Reshape)) -> Value:
    """What `value` was before ops of these kinds moved its elements."""
    while value.node is not None and isinstance(value.node.op, through):
        value = value.node.inputs[0]
    return value
