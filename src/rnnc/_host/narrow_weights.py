"""Rounded weights, which stay in their narrow form for as long as nothing reads them."""

from typing import NamedTuple

import numpy as np

from rnnc._host.allocation import returnable_bytes
from rnnc._ir.stores import Store
from rnnc._ir.types import Array


class NarrowWeights(NamedTuple):
    """Float32 numbers as int8 codes with `scales`, as float16, or as the bits of bfloat16."""

    elements: Array  # dense, with the axes in any order
    scales: Array | None = None

    def widened(self) -> Array:
        return self._widened_in(returnable_bytes(4 * self.elements.size))

    def store(self) -> Store:
        """It has the numbers in the same order in memory."""
        return Store(4 * self.elements.size, self._restored)

    def _restored(self) -> Array:
        self._widened_in(memory := returnable_bytes(4 * self.elements.size))
        return memory

    def _widened_in(self, memory: Array) -> Array:
        elements = self.elements
        wide = np.ndarray(elements.shape, np.float32, memory, 0, wide_strides(elements))
        if self.scales is not None:
            with np.errstate(all="ignore"):
                np.multiply(elements, self.scales, out=wide)
        elif elements.dtype == np.uint16:
            np.left_shift(elements, 16, dtype=np.uint32, out=wide.view(np.uint32))
        else:
            wide[...] = elements
        return wide


def wide_strides(view: Array) -> tuple[int, ...]:
    """Those that a view of narrow elements has once they are widened."""
    return tuple(stride // view.itemsize * 4 for stride in view.strides)
