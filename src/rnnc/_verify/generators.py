"""Leaving the random generators of Python, NumPy and PyTorch as a compile found them."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


class Generators:
    """Winds the generators back at its end, since the model may draw from them while it is traced or checked.

    One that another thread is seen to draw from is left alone, or that thread would get its numbers twice.
    """

    def __init__(self, may_draw: bool) -> None:
        accessors: dict[Callable[[], Any], Callable[[Any], Any]] = {
            random.getstate: random.setstate,
            np.random.get_state: np.random.set_state,
        }
        if (torch := sys.modules.get("torch")) is not None:
            accessors[lambda: torch.get_rng_state().numpy()] = lambda x: torch.set_rng_state(torch.tensor(x))
        self._saved = {read: (write, read()) for read, write in accessors.items() if may_draw}

    def __enter__(self) -> "Generators":
        return self

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps code in which the model does not run, so that any draw in it must be another thread's."""
        before = {read: pickle.dumps(read()) for read in self._saved}
        yield
        self._saved = {read: x for read, x in self._saved.items() if pickle.dumps(read()) == before[read]}

    def __exit__(self, *details: object) -> None:
        for write, state in self._saved.values():
            write(state)
