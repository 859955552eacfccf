"""Gives `Tensor` the methods that call the other modules here, which could not be imported by its own."""

from collections.abc import Sequence
from typing import Any

from rnnc._trace import indexing, maths, reductions, shaping
from rnnc._trace.tensor import Tensor


def transpose(self: Tensor, *order: Any) -> Tensor:
    return shaping.transpose(self, _spread(order) or None)


def reshape(self: Tensor, *shape: Any) -> Tensor:
    return shaping.reshape(self, _spread(shape))


def _spread(sizes: tuple[Any, ...]) -> Any:
    """NumPy's methods take sizes one by one, or as one sequence."""
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


Tensor.transpose, Tensor.reshape, Tensor.astype = transpose, reshape, maths.astype
Tensor.sum, Tensor.mean = reductions.sum, reductions.mean
Tensor.max, Tensor.min = reductions.max, reductions.min
Tensor.__getitem__, Tensor.__matmul__ = indexing.subscript, reductions.matmul
Tensor.__floordiv__, Tensor.__mod__, Tensor.__pow__ = maths.floor_divide, maths.remainder, maths.power
