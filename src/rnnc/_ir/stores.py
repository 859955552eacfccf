"""The memory behind large constants, which can be given up while a back end holds the same numbers.

A weight, its transpose and its slices are places in one store. A graph holds the places, so the store alone
decides whether the memory exists.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from rnnc._ir.types import Array

LEAST_BYTES = 1 << 18
_MOST_RESTORED = 32 << 20  # bytes, at one time

_by_root: WeakValueDictionary[int, Store] = WeakValueDictionary()
_restored: ContextVar[list[Store] | None] = ContextVar("restored", default=None)  # the oldest comes first


@contextmanager
def restored_briefly() -> Iterator[None]:
    """For work that goes through the weights in turn. Restoring a store gives up those restored before it."""
    recent: list[Store] = []
    token = _restored.set(recent)
    try:
        yield
    finally:
        _restored.reset(token)
        for store in recent:
            store.release()


class _Memory(NamedTuple):
    root: Array  # dense, with its axes in any order
    views: dict[tuple[Any, ...], Array]  # so that a place gives the same object each time


class Store:
    """Its contents never change, so threads may race to give up its memory and to restore it."""

    def __init__(self, size: int, restore: Callable[[], Array] | None = None) -> None:
        """`restore` serves until the store is backed."""
        self.bytes, self._restore, self._is_backed = size, restore, False
        self._memory: _Memory | None = None
        self.layouts: dict[Hashable, Array] = {}  # a back end's copies, for its later code to read too
        self.summaries: dict[Hashable, Any] = {}  # see `Constant.summary`

    @staticmethod
    def holding(root: Array) -> Store:
        store = Store(root.nbytes)
        store._hold(root)
        return store

    def __reduce__(self) -> tuple[Any, ...]:
        return Store.holding, (_bytes_of(self.memory().root),)

    @property
    def is_given_up(self) -> bool:
        return self._memory is None

    def memory(self) -> _Memory:
        if (memory := self._memory) is None:
            assert self._restore is not None
            if (recent := _restored.get()) is not None:
                recent.append(self)
                while recent[0] is not self and sum(store.bytes for store in recent) > _MOST_RESTORED:
                    recent.pop(0).release()
            memory = self._hold(self._restore())
        return memory

    def back_with(self, restore: Callable[[], Array]) -> None:
        """`restore` gives the contents as new bytes. The first such function is kept."""
        if not self._is_backed:
            self._restore, self._is_backed = restore, True
        self.release()

    def release(self) -> None:
        """Gives up the memory, if it can be restored."""
        if self._restore is not None:
            self._memory = None

    def detach(self) -> None:
        """Stops using memory that belongs to something else, such as a framework's tensor."""
        self.release()
        if (memory := self._memory) is not None and not memory.root.flags.owndata:
            self._hold(_bytes_of(memory.root).copy())

    def _hold(self, root: Array) -> _Memory:
        memory = self._memory = _Memory(root, {})
        _by_root[id(root)] = self
        return memory


class Place(NamedTuple):
    store: Store
    dtype: np.dtype[Any]
    offset: int  # this and the strides are in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(array: Array) -> Place | None:
        """None for an array that is no part of a large and dense one."""
        root = link = array
        while (link := getattr(link, "base", None)) is not None:  # type: ignore[assignment]
            root = link if isinstance(link, np.ndarray) else root
        if root.nbytes < LEAST_BYTES or not array.size or not is_dense(root):
            return None
        store = _by_root.get(id(root))
        if store is None or (memory := store._memory) is None or memory.root is not root:
            store = Store.holding(root)
        return Place(store, array.dtype, array.ctypes.data - root.ctypes.data, array.shape, array.strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def array(self) -> Array:
        root, views = self.store.memory()
        if (view := views.get(self[1:])) is None:
            view = views[self[1:]] = self.within(_bytes_of(root))
        return view

    def within(self, memory: Array) -> Array:
        """The same view of other bytes."""
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)


def is_dense(array: Array) -> bool:
    """Whether its elements fill one stretch of memory, once each, from its first element on."""
    return in_memory_order(array).flags.c_contiguous


def in_memory_order(array: Array) -> Array:
    return array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))


def _bytes_of(root: Array) -> Array:
    return in_memory_order(root).reshape(-1).view(np.uint8)
