"""Element and tensor types."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rnnc._ir import dims
from rnnc._ir.dims import Dim, Shape

Array: TypeAlias = NDArray[Any]


def stored_elements(array: Array) -> Array:
    """A view with size 1 on each axis that the array is stretched along."""
    return array[(*(slice(None if step else 1) for step in array.strides), ...)]


class DType(Enum):
    """The element types inside a graph. Other widths are converted at the engine's edge."""

    BOOL = "bool"
    INT = "int64"
    FLOAT = "float32"
    DOUBLE = "float64"

    __hash__ = object.__hash__  # that of Enum is written in Python

    @property
    def is_float(self) -> bool:
        return self in FLOATS

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.value)

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        """The type that holds values of a NumPy type; a KeyError for text, objects and complex numbers."""
        dtype = np.dtype(dtype)
        return {"b": BOOL, "i": INT, "u": INT, "f": DOUBLE if dtype.itemsize > 4 else FLOAT}[dtype.kind]


BOOL, INT, FLOAT, DOUBLE = DType.BOOL, DType.INT, DType.FLOAT, DType.DOUBLE
FLOATS = (FLOAT, DOUBLE)


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_static(self) -> bool:
        return dims.Expr not in map(type, self.shape)

    def with_shape(self, shape: Shape) -> TensorType:
        return TensorType(self.dtype, shape)

    def __str__(self) -> str:
        return f"{self.dtype.value}[{', '.join(map(str, self.shape))}]"
