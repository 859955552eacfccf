"""Buffers, and strided views of them. Every reshaping op but a true copy is arithmetic on a view."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from rnnc._ir import dims
from rnnc._ir.dims import Dim, Shape
from rnnc._ir.stores import Place
from rnnc._ir.types import Array, DType, stored_elements
from rnnc._ops.rules import replaced
from rnnc._schedule.narrow import Element
from rnnc._schedule.sizes import nominal

_serial = count()


class Buffer:
    """Memory for a tensor of `shape`. `contents` gives a constant's elements, in row-major order."""

    def __init__(self, dtype: Element, shape: Shape, contents: Callable[[], Array] | None = None) -> None:
        self.dtype = dtype
        self.shape = shape
        self.contents = contents
        self.serial = next(_serial)
        self.place: Place | None = None  # of a large constant that it holds whole
        self.derivation: tuple[Buffer, Callable[[Array], Array]] | None = None

    def derived(self, shape: Shape, change: Callable[[Array], Array]) -> Buffer:
        """A constant whose elements `change` makes from this one's."""
        contents = self.contents
        assert contents is not None
        result = Buffer(self.dtype, shape, lambda: change(contents()))
        result.derivation = self, change
        return result

    def __hash__(self) -> int:
        return self.serial  # so that sets of buffers iterate in one order, whatever their addresses


@dataclass(frozen=True)
class View:
    """Element `index` is at `offset + index . strides`. With no buffer, that number itself is the element."""

    buffer: Buffer | None
    offset: Dim
    shape: Shape
    strides: Shape

    def __post_init__(self) -> None:
        if 1 in self.shape:  # one spelling for each view, so that == finds equal ones
            object.__setattr__(
                self, "strides", tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides))
            )

    @property
    def core_shape(self) -> Shape:
        """With size 1 on each axis that it is broadcast along."""
        return tuple(size if stride != 0 else 1 for size, stride in zip(self.shape, self.strides))

    @staticmethod
    def dense(buffer: Buffer | None, shape: Shape, order: Sequence[int] | None = None) -> View:
        """`order` lists the axes from the outermost in memory to the innermost."""
        strides: list[Dim] = [0] * len(shape)
        stride: Dim = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], stride = stride, stride * shape[axis]
        return View(buffer, 0, shape, tuple(strides))

    @staticmethod
    def fresh(dtype: Element, shape: Shape, order: Sequence[int] | None = None) -> View:
        return View.dense(Buffer(dtype, shape), shape, order)

    @staticmethod
    def constant(array: Array) -> View:
        core = stored_elements(array)
        buffer = Buffer(DType.of(array.dtype), core.shape, lambda: core)
        return View.dense(buffer, core.shape).broadcast(array.shape)

    @staticmethod
    def placed(place: Place) -> View:
        """`constant` for an array that is not stretched. It is only read if the weights need it."""
        buffer = Buffer(DType.of(place.dtype), place.shape, place.array)
        buffer.place = place
        return View.dense(buffer, place.shape)

    @property
    def memory(self) -> Buffer:
        assert self.buffer is not None
        return self.buffer

    @property
    def is_movable(self) -> bool:
        """Whether it shows a constant that could be stored in any other order."""
        sizes = (size for size, stride in zip(self.shape, self.strides) if stride != 0)
        is_constant = self.buffer is not None and self.buffer.contents is not None
        return is_constant and not dims.symbols(self.offset, *self.strides, *sizes)

    def order(self) -> list[int]:
        """The axes from outermost to innermost. An axis with no stride goes just outside the next one."""
        keys, key = [], float("inf")
        for stride in reversed(self.strides):
            key = abs(nominal(stride)) if stride != 0 else key
            keys.append(key)
        return sorted(range(len(keys)), key=lambda axis: -keys[-1 - axis])

    def at(self, index: Sequence[Dim]) -> Dim:
        return self.offset + sum(position * stride for position, stride in zip(index, self.strides))

    def transpose(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(side[axis] for axis in order) for side in (self.shape, self.strides))
        return View(self.buffer, self.offset, shape, strides)

    def broadcast(self, shape: Shape) -> View:
        return replace(self, shape=shape)

    def narrow(self, axis: int, start: Dim, size: Dim, step: int = 1) -> View:
        stride = self.strides[axis]
        shape, strides = replaced(self.shape, axis, size), replaced(self.strides, axis, stride * step)
        return View(self.buffer, self.offset + start * stride, shape, strides)

    def select(self, axis: int, position: Dim) -> View:
        offset = self.offset + position * self.strides[axis]
        return View(self.buffer, offset, replaced(self.shape, axis), replaced(self.strides, axis))

    def insert(self, axis: int, shape: Shape) -> View:
        """With new axes, along which nothing changes."""
        strides = (*self.strides[:axis], *[0] * len(shape), *self.strides[axis:])
        return View(self.buffer, self.offset, self.shape[:axis] + shape + self.shape[axis:], strides)

    def reshape(self, shape: Shape) -> View | None:
        """None where the new axes would cut across a gap in memory."""
        runs: list[tuple[Dim, Dim]] = []  # (size, stride) of evenly spaced stretches, innermost first
        for size, stride in zip(reversed(self.shape), reversed(self.strides)):
            if runs and size != 1 and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            elif size != 1:
                runs.append((size, stride))
        strides: list[Dim] = []
        used: Dim = 1
        for size in reversed(shape):
            if size != 1 and not runs:
                return None
            strides.append(0 if size == 1 else runs[0][1] * used)
            used = used * size
            if runs and used == runs[0][0]:
                runs, used = runs[1:], 1
        return None if runs else View(self.buffer, self.offset, shape, tuple(reversed(strides)))

    def rearranged(self, order: Sequence[int]) -> View:
        """A movable constant, stored afresh with its axes in `order`."""
        buffer, offset = self.memory, nominal(self.offset)
        core = tuple(nominal(size) if stride != 0 else 1 for size, stride in zip(self.shape, self.strides))
        if (stored := View.dense(buffer, core, order).broadcast(self.shape)).strides == self.strides:
            return self

        def change(contents: Array) -> Array:
            flat = contents.ravel()
            steps = [nominal(stride) * flat.itemsize for stride in self.strides]
            return np.lib.stride_tricks.as_strided(flat[offset:], core, steps).transpose(order)

        return replace(stored, buffer=buffer.derived(core, change))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def merged_shape(shape: Shape, views: Sequence[View], axes: range) -> Shape:
    """The sizes of `axes`, without those of 1, and with neighbours joined wherever every view allows."""
    merged: list[Dim] = []
    outer = None
    for axis in axes:
        if shape[axis] == 1:
            continue
        if outer is not None and all(v.strides[outer] == v.strides[axis] * shape[axis] for v in views):
            merged[-1] *= shape[axis]
        else:
            merged.append(shape[axis])
        outer = axis
    return tuple(merged)


def reshaped(view: View, shape: Shape) -> View:
    """For shapes that `merged_shape` found."""
    result = view.reshape(shape)
    assert result is not None, (view, shape)
    return result
