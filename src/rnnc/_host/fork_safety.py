"""Keeping `fork` safe while other threads compile or stream.

A compilation holds locks that are not ours to repair in a child: those of imports, of `cached_property` and
of the source framework. So a fork waits for compilations, and new ones wait for the fork. The waits poll,
since a lock of their own would be one more for Ctrl-C or a fork to strand.
"""

import importlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from rnnc._host.systems import SYSTEM
from rnnc._ir.dims import interning

_PATIENCE_SECONDS = 30  # after this the fork goes ahead, in case the compilation is waiting for it
_POLL_SECONDS = 0.001

generation = 0  # how many forks this process descends from
_compiling: dict[object, int] = {}  # the thread of each compilation
_forking: set[int] = set()
_locks: list[Any] = [interning]
_held: dict[int, list[Any]] = {}  # those of `_locks` that each forking thread took


def hold_across_forks(lock: Any) -> None:
    """Takes the lock during each fork, so that a child never inherits it locked by a thread that is gone."""
    _locks.append(lock)


@contextmanager
def delayed() -> Iterator[None]:
    """No other thread forks during this. It nests, and serves as a decorator too."""
    token, thread = object(), get_ident()
    is_nested = thread in list(_compiling.values())
    try:
        _compiling[token] = thread
        while _forking - {thread} and not is_nested:
            del _compiling[token]
            time.sleep(_POLL_SECONDS)
            _compiling[token] = thread
        yield
    finally:
        _compiling.pop(token, None)


def _await_compilations() -> None:
    _forking.add(get_ident())
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while set(_compiling.values()) - {get_ident()} and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    held = _held[get_ident()] = []
    for lock in list(_locks):
        lock.acquire()
        held.append(lock)


def _end_fork() -> None:
    for lock in _held.pop(get_ident(), ()):
        lock.release()
    _forking.discard(get_ident())


def _enter_child() -> None:
    global generation
    _end_fork()
    generation += 1
    _forking.clear()
    for token in [token for token, thread in _compiling.items() if thread != get_ident()]:
        del _compiling[token]


# These modules' fork hooks take locks that a compilation needs. Registering later makes ours run first.
for _name in ("logging", "concurrent.futures.thread"):
    importlib.import_module(_name)
SYSTEM.register_at_fork(before=_await_compilations, after_in_parent=_end_fork, after_in_child=_enter_child)
