"""The constants that kernels read, in one block of memory. For large ones, that becomes the only copy."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from rnnc._backends.building import MOST_CACHED_WEIGHTS
from rnnc._host.allocation import returnable_bytes
from rnnc._ir import dims
from rnnc._ir.rounding import from_bfloat_bits
from rnnc._ir.stores import Place, Store, is_dense, restored_briefly
from rnnc._ir.types import Array, DType
from rnnc._schedule.memory import aligned
from rnnc._schedule.narrow import Element, Narrow, assignable
from rnnc._schedule.sizes import nominal
from rnnc._schedule.views import Buffer

_PART_ELEMENTS = 1 << 17  # converted at a time, which keeps temporary arrays small and in cache
_WORD = 8  # bytes


@dataclass(frozen=True)
class Panels:
    """Lays out [*batch, *depth, columns] as [*batch, panel, *depth, column within it].

    Each step along the last axis of the depth holds `group` neighbouring weights of each column. With
    `scales`, one for each column, the panels hold the nearest multiples of those.
    """

    batch: int
    width: int
    group: int
    element: Element
    scales: Array | None = None

    def shape(self, matrix: Array | Place) -> tuple[int, ...]:
        *leading, depth, columns = matrix.shape
        panels, steps = math.ceil(columns / self.width), math.ceil(depth / self.group)
        return *leading[: self.batch], panels, *leading[self.batch :], steps, self.width * self.group

    def write(self, matrix: Array, memory: Array) -> bool:
        """Gives whether `read` will give back every bit."""
        if memory.size > matrix.size:
            memory[...] = 0
        is_exact = True
        for part, packed, scales in self._parts(matrix, memory):
            packed[...] = assignable(part if scales is None else np.rint(part / scales), self.element)
            if is_exact and not isinstance(self.element, DType):
                is_exact = part.dtype == np.float32 and _have_same_bits(self._widened(packed, scales), part)
        return is_exact

    def read(self, matrix: Array, memory: Array) -> None:
        for part, packed, scales in self._parts(matrix, memory):
            part[...] = self._widened(packed, scales)

    def _widened(self, packed: Array, scales: Array | None) -> Array:
        values = from_bfloat_bits(packed) if self.element == Narrow.BFLOAT else packed
        return values if scales is None else values * scales

    def _parts(self, matrix: Array, memory: Array) -> Iterator[tuple[Array, Array, Array | None]]:
        """Views of one shape, [*batch, *depth, panel, column], and the scales of their last two axes."""
        split = memory.reshape(*self.shape(matrix)[:-1], self.width, self.group)
        by_depth = np.moveaxis(split, self.batch, -3)
        whole, rest = divmod(matrix.shape[-1], self.width)
        most = max(_PART_ELEMENTS // (math.prod(matrix.shape[:-1]) * self.width), 1)
        runs = [(first, min(most, whole - first), self.width) for first in range(0, whole, most)]
        for first, count, size in runs + [(whole, 1, rest)] * bool(rest):
            columns = slice(first * self.width, first * self.width + count * size)
            scales = None if self.scales is None else self.scales[columns].reshape(count, size)
            for member in range(self.group):
                part = matrix[..., member :: self.group, columns]
                packed = by_depth[..., : part.shape[-2], first : first + count, :size, member]
                yield part.reshape(packed.shape), packed, scales  # splitting an axis never copies


class PackedBuffer(Buffer):
    def __init__(self, matrix: Array | Place, panels: Panels) -> None:
        super().__init__(panels.element, panels.shape(matrix), _unavailable)
        self.place = matrix if isinstance(matrix, Place) else Place.of(matrix)
        self.matrix, self.panels = [self.place or matrix], panels  # in a list, from which it is taken once


def _layout(buffer: Buffer, place: Place) -> Hashable:
    """Scales follow from the matrix, so equal layouts in one store mean equal bytes."""
    if isinstance(buffer, PackedBuffer):
        return place[1:], replace(buffer.panels, scales=None), buffer.panels.scales is None
    return place[1:]


class _Copy(NamedTuple):
    """A dense part of a store, and what writes it from the block."""

    place: Place
    read: Callable[[Array], None]


class Weights:
    """The constants lie one after another, in the order of their first use.

    With `may_borrow`, constants that an earlier block holds are read there, as when a stream follows its
    engine. This block then holds their distance from its start.
    """

    def __init__(self, may_borrow: bool) -> None:
        self.bytes, self._may_borrow = 0, may_borrow
        self.borrowed: dict[Buffer, Array] = {}
        self._offsets: dict[Buffer, int] = {}

    def offset(self, buffer: Buffer) -> int:
        if buffer not in self._offsets:
            if self._may_borrow and buffer.place is not None:
                known = buffer.place.store.layouts.get(_layout(buffer, buffer.place))
                self.borrowed |= {} if known is None else {buffer: known}
            self._offsets[buffer] = self.bytes
            self.bytes += nominal(aligned(_WORD if buffer in self.borrowed else _bytes(buffer)))
        return self._offsets[buffer]

    @restored_briefly()
    def fill(self, memory: Array) -> None:
        """Moves the constants in, so it serves once. A store gives up its memory when all of it is here."""
        copies: dict[Store, list[_Copy]] = defaultdict(list)
        may_lend = self._may_borrow and self.bytes > MOST_CACHED_WEIGHTS  # a borrower is never cached
        for buffer, offset in self._offsets.items():
            if (other := self.borrowed.get(buffer)) is not None:
                if isinstance(buffer, PackedBuffer):
                    buffer.matrix.clear()
                memory[offset : offset + _WORD].view(np.int64)[0] = other.ctypes.data - memory.ctypes.data
                continue
            own = memory[offset : offset + _bytes(buffer)].view(buffer.dtype.numpy)
            copy = _moved(buffer, own)
            if may_lend and buffer.place is not None:
                buffer.place.store.layouts[_layout(buffer, buffer.place)] = own
            if copy is not None:
                (parts := copies[copy.place.store]).append(copy)
                if _are_whole([part.place for part in parts]):
                    copy.place.store.back_with(partial(_restored, tuple(parts)))
        for store in copies:  # a later buffer may have restored it
            store.release()


def _moved(buffer: Buffer, memory: Array) -> _Copy | None:
    """Afterwards the buffer no longer keeps its source alive."""
    if isinstance(buffer, PackedBuffer):
        matrix, read = buffer.matrix.pop(), partial(buffer.panels.read, memory=memory)
        source = matrix.array() if isinstance(matrix, Place) else matrix
        is_exact = buffer.panels.write(source, memory)
    else:
        assert buffer.contents is not None
        source, buffer.contents = buffer.contents(), _unavailable
        memory = memory.reshape(source.shape)
        memory[...] = assignable(source, buffer.dtype)
        read, is_exact = partial(np.copyto, src=memory), source.dtype == memory.dtype
    place = Place.of(source) if is_exact and is_dense(source) else None
    return None if place is None else _Copy(place, read)


def _are_whole(places: Sequence[Place]) -> bool:
    end = 0
    for place in sorted(places, key=lambda place: place.offset):
        if place.offset <= end:
            end = max(end, place.offset + place.size * place.dtype.itemsize)
    return end == places[0].store.bytes


def _restored(copies: Sequence[_Copy]) -> Array:
    memory = returnable_bytes(copies[0].place.store.bytes)
    for place, read in copies:
        read(place.within(memory))
    return memory


def _bytes(buffer: Buffer) -> int:
    return nominal(dims.product(buffer.shape)) * buffer.dtype.numpy.itemsize


def _have_same_bits(values: Array, floats: Array) -> bool:
    return np.array_equal(values.astype(np.float32, copy=False).view(np.uint32), floats.view(np.uint32))


def _unavailable() -> NoReturn:
    raise AssertionError("these weights exist only in their block")
