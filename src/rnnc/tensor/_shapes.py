"""Making tensors, rearranging them, and reading them by position."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from rnnc import _trace as t
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import IllTypedError
from rnnc._library import indexing
from rnnc._trace import Tensor
from rnnc._trace.maths import astype
from rnnc._trace.tensor import copied
from rnnc.tensor._maths import TensorLike

Sizes: TypeAlias = Dim | Sequence[Dim]


def asarray(x: TensorLike, dtype: Any = None) -> Tensor:
    """A tensor from a number, a size, or a copy of an array or of a PyTorch parameter."""
    return copied(x) if dtype is None else astype(x, dtype)


def full(shape: Sizes, value: TensorLike, dtype: Any = None) -> Tensor:
    """`value` everywhere."""
    return broadcast_to(asarray(value, dtype), shape)


def zeros(shape: Sizes, dtype: Any = None) -> Tensor:
    """0 everywhere. The default type is float32."""
    return full(shape, 0.0, dtype)


def ones(shape: Sizes, dtype: Any = None) -> Tensor:
    """1 everywhere. The default type is float32."""
    return full(shape, 1.0, dtype)


def zeros_like(x: TensorLike) -> Tensor:
    """Zeros of the shape and type of `x`."""
    x = copied(x)
    return zeros(x.shape, x.dtype)


def ones_like(x: TensorLike) -> Tensor:
    """Ones of the shape and type of `x`."""
    x = copied(x)
    return ones(x.shape, x.dtype)


def arange(count: Dim) -> Tensor:
    """The integers from 0 to count - 1."""
    return t.arange(*_sizes([count]))


def fixed_size(x: TensorLike, axis: int) -> int:
    """The size of an axis as a Python int. The input axes that it comes from stop being dynamic."""
    x = copied(x)
    return t.fix(x.shape[t.axis_of(axis, x.ndim)], "fixed_size is asked for a number")


def reshape(x: TensorLike, shape: Sizes) -> Tensor:
    """The same elements in another shape. One size may be -1."""
    return t.reshape(copied(x), _sizes(shape))


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in a given order, or reversed."""
    return t.transpose(copied(x), axes)


def moveaxis(x: TensorLike, source: int, destination: int) -> Tensor:
    """Moves one axis, and keeps the order of the others."""
    return t.moveaxis(copied(x), source, destination)


def expand_dims(x: TensorLike, axis: int | Sequence[int]) -> Tensor:
    """Adds axes of size 1, at these positions of the result."""
    return t.expand_dims(copied(x), *_axes(axis))


def squeeze(x: TensorLike, axis: int | Sequence[int]) -> Tensor:
    """Removes axes of size 1."""
    return t.squeeze(copied(x), *_axes(axis))


def broadcast_to(x: TensorLike, shape: Sizes) -> Tensor:
    """Repeats `x` along new leading axes, and along those of size 1."""
    return t.broadcast_to(copied(x), _sizes(shape))


def concatenate(parts: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Joins tensors along an axis that they have."""
    return t.concatenate(_parts(parts), axis)


def stack(parts: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Joins tensors along a new axis."""
    return t.stack(_parts(parts), axis)


def split(x: TensorLike, sections: int | Sequence[Dim], axis: int) -> list[Tensor]:
    """Cuts an axis into a number of equal parts, or at each of a list of positions."""
    x = copied(x)
    if isinstance(sections, int | np.integer):
        if sections < 1:
            raise IllTypedError(f"an axis cannot be split into {sections} parts")
        return t.split(x, int(sections), t.axis_of(axis, x.ndim))
    whole = [slice(None)] * t.axis_of(axis, x.ndim)
    return [x[(*whole, slice(*ends))] for ends in pairwise([None, *_sizes(sections), None])]


def flip(x: TensorLike, axis: int) -> Tensor:
    """Reverses an axis."""
    return t.flip(copied(x), axis)


def tile(x: TensorLike, repeats: Sizes) -> Tensor:
    """Repeats the whole of `x` along its last axes."""
    return indexing.tile(copied(x), _sizes(repeats))


def pad(
    x: TensorLike, widths: Sequence[Sequence[Dim]], mode: str = "constant", *, value: float = 0
) -> Tensor:
    """`widths` holds (before, after) for every axis. `mode` is "constant", "reflect", "edge" or "wrap"."""
    x = copied(x)
    pairs = [_sizes(pair) for pair in widths] if isinstance(widths, Sequence) else []
    if len(pairs) != x.ndim or any(len(pair) != 2 for pair in pairs):
        raise IllTypedError(f"pad takes (before, after) for each axis of {x.type}, not {widths!r}")
    return indexing.pad(x, [(before, after) for before, after in pairs], mode, value)


def take(x: TensorLike, indices: TensorLike, axis: int) -> Tensor:
    """Replaces an axis by the elements at `indices`. An index out of range fails the call."""
    return t.take(copied(x), copied(indices), axis)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int) -> Tensor:
    """Reads `axis` at `indices`, which has as many axes as `x` and broadcasts against the others."""
    x, indices = copied(x), copied(indices)
    axis = t.axis_of(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise IllTypedError(f"indices into {x.type} need {x.ndim} axes, but are {indices.type}")
    shared = t.broadcast_shapes(*(y.shape[:axis] + y.shape[axis + 1 :] for y in (x, indices)))
    x, indices = (t.broadcast_to(y, (*shared[:axis], y.shape[axis], *shared[axis:])) for y in (x, indices))
    return indexing.take_along_axis(x, indices, axis)


def _sizes(shape: Any) -> list[Dim]:
    sizes = list(shape) if isinstance(shape, Sequence | np.ndarray) else [shape]
    if not all(isinstance(size, int | np.integer | Expr) for size in sizes):
        raise IllTypedError(f"a size is an int or comes from a tensor's shape, unlike {shape!r}")
    return [size if isinstance(size, Expr) else int(size) for size in sizes]


def _axes(axis: int | Sequence[int]) -> Sequence[int]:
    return axis if isinstance(axis, Sequence) else [axis]


def _parts(parts: Sequence[TensorLike]) -> list[Tensor]:
    if not (items := list(parts)):
        raise IllTypedError("there are no tensors to join")
    return t.promote(*items)
