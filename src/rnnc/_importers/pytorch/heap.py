"""What the model has changed so far. No real object is ever written to: its new contents are kept here.

A branch gives each side a fork of the heap and merges the two, and a loop compares it before and after a
step. The user's model, globals and caches therefore stay as they were, whatever happens.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from contextvars import ContextVar
from typing import Any, NamedTuple

CONTAINERS = (list, dict, set, deque)
_EXACT = (*CONTAINERS, OrderedDict)


class Mutable:
    """What has contents in the heap, beside the built-in containers."""

    initial: Any
    born: int


class Entry(NamedTuple):
    owner: Any  # a list, dict, set or deque, or the storage of tensors
    contents: Any
    changed: int  # by the session's clock


class Heap:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}  # by the id of the owner
        self.doubts: dict[int, str] = {}  # why an object can no longer be read, by its id
        self.private: set[int] = set()  # the entries whose contents no other heap shares

    def fork(self) -> Heap:
        other = Heap()
        other.entries, other.doubts = dict(self.entries), dict(self.doubts)
        self.private.clear()
        return other

    def get(self, owner: Any) -> Any:
        entry = self.entries.get(id(owner))
        return initial_contents(owner) if entry is None else entry.contents

    def snapshot(self, owner: Any) -> Any:
        """The contents as a value of their own, which no later change to the owner reaches."""
        held = self.get(owner)
        return plain_copy(held) if held is owner else held


def initial_contents(owner: Any) -> Any:
    """A container is of its built-in type here, so that using it runs none of the user's methods."""
    if type(owner) in _EXACT:
        return owner
    return plain_copy(owner) if isinstance(owner, CONTAINERS) else owner.initial


# While it is set, it collects each copy by its id, so that none is taken for an object of the model's.
working_copies: ContextVar[dict[int, Any] | None] = ContextVar("working_copies", default=None)


def plain_copy(container: Any) -> Any:
    copy = _copied(container)
    if (copies := working_copies.get()) is not None:
        copies[id(copy)] = copy
    return copy


def _copied(container: Any) -> Any:
    if isinstance(container, OrderedDict):
        return OrderedDict(OrderedDict.items(container))
    if isinstance(container, dict):
        return dict(dict.items(container))
    if isinstance(container, deque):
        return deque(deque.__iter__(container), container.maxlen)
    return list(list.__iter__(container)) if isinstance(container, list) else set(set.__iter__(container))


def built_in_base(kind: type) -> type:
    """The class written in C that gives a container its storage."""
    return next(x for x in kind.__mro__ if x in (*CONTAINERS, OrderedDict, defaultdict))


def fill(container: Any, items: Any) -> None:
    """Replaces the real contents, past any methods of the container's own class. A dict takes pairs."""
    base: Any = built_in_base(type(container))
    items = [*items]
    base.clear(container)
    if isinstance(container, dict):
        for key, item in items:
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)
