"""Making tensors, and changing their shapes."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from rnnc import _trace as t
from rnnc._importers import layers
from rnnc._importers.mxnet.elements import typed, wrapped_like
from rnnc._importers.mxnet.registry import as_type, listed, number, number_like, operator
from rnnc._importers.operators import choice, result_count
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import IllTypedError
from rnnc._library import indexing
from rnnc._ops import Concat
from rnnc._trace import Tensor

_COPY, _INFER, _COPY_REST, _MERGE, _SPLIT = 0, -1, -2, -3, -4  # the codes in a Reshape's shape


@operator("_full")
def full(*, shape: Sequence[Dim], value: float, dtype: str = "float32") -> Tensor:
    return typed(t.full(shape, number(value, dtype)), dtype)


@operator("_zeros", "_zeros_without_dtype")
def zeros(*, shape: Sequence[Dim], dtype: Any = "float32") -> Tensor:
    return full(shape=shape, value=0, dtype="float32" if dtype == -1 else dtype)


@operator("_ones")
def ones(*, shape: Sequence[Dim], dtype: str = "float32") -> Tensor:
    return full(shape=shape, value=1, dtype=dtype)


@operator("_arange")
def arange(
    *,
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    infer_range: bool = False,
    dtype: str = "float32",
) -> Tensor:
    choice("infer_range", infer_range and stop is None, False)
    first, end = (0, start) if stop is None else (start, stop)
    counts = layers.repeat(t.arange(max(math.ceil((end - first) / step), 0)), repeat, 0)
    return as_type(counts * number(step, dtype) + number(first, dtype), dtype)


@operator("_contrib_arange_like")
def arange_like(
    x: Tensor, *, start: float = 0.0, step: float = 1.0, repeat: int = 1, axis: int | None = None
) -> Tensor:
    shape = x.shape if axis is None else (x.shape[t.axis_of(axis, x.ndim)],)
    counts = t.arange(dims.product(shape))
    counts = counts if repeat == 1 else t.trunc_divide(counts, repeat)
    return wrapped_like(t.reshape(counts * number_like(step, x) + number_like(start, x), shape), x)


@operator("_eye")
def eye(*, N: int, M: int = 0, k: int = 0, dtype: str = "float32") -> Tensor:
    return as_type(t.expand_dims(t.arange(N) + k, 1) == t.arange(M or N), dtype)


@operator("shape_array")
def shape_array(x: Tensor) -> Tensor:
    return t.stack(x.shape)


@operator("size_array")
def size_array(x: Tensor) -> Tensor:
    return t.stack([x.type.size])


@operator("Reshape", "reshape")
def reshape(
    x: Tensor, *, shape: Any = (), reverse: bool = False, target_shape: Any = (), keep_highest: bool = False
) -> Tensor:
    if codes := listed(shape):
        order = slice(None, None, -1 if reverse else 1)
        return t.reshape(x, _decoded(x.shape[order], codes[order])[order])
    sizes = [size or -1 for size in listed(target_shape)]  # the older form, in which 0 is inferred
    if not sizes:
        raise IllTypedError("it has no shape to give")
    return t.reshape(x, [x.shape[0], *sizes[1:]] if keep_highest else sizes)


def _decoded(source: Sequence[Dim], codes: Sequence[int]) -> list[Dim]:
    """Each code uses up one axis of `source`, unless it merges two or copies the rest."""
    sizes: list[Dim] = []
    position, pending = 0, iter(codes)
    for code in pending:
        if code == _COPY_REST:
            sizes += source[position:]
            position = len(source) - 1
        elif code == _MERGE:
            sizes.append(source[position] * source[position + 1])
            position += 1
        elif code == _SPLIT:
            size, (first, second) = source[position], [next(pending, 0), next(pending, 0)]
            sizes += [size // second if first == -1 else first, size // first if second == -1 else second]
        elif code < _INFER:
            raise IllTypedError(f"{code} has no meaning in a shape")
        else:
            sizes.append(source[position] if code == _COPY else code)
        position += 1
    return sizes


@operator("reshape_like")
def reshape_like(
    x: Tensor,
    like: Tensor,
    *,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
) -> Tensor:
    shape = list(x.shape)
    shape[lhs_begin:lhs_end] = like.shape[rhs_begin:rhs_end]
    return t.reshape(x, shape)


@operator("Flatten", "flatten")
def flatten(x: Tensor) -> Tensor:
    return t.reshape(x, [x.shape[0], dims.product(x.shape[1:])])


@operator("expand_dims")
def expand_dims(x: Tensor, *, axis: int) -> Tensor:
    return t.expand_dims(x, axis)


@operator("squeeze")
def squeeze(x: Tensor, *, axis: Any = None) -> Tensor:
    axes = listed(axis)
    if axis is None:
        reason = "whether an axis is squeezed decides the rank"
        axes = tuple(a for a, size in enumerate(x.shape) if t.decide(size, 1, reason, exact=True))
    return _with_an_axis(t.squeeze(x, *axes))


def _with_an_axis(x: Tensor) -> Tensor:
    """MXNet has no scalars."""
    return x if x.ndim else t.reshape(x, [1])


@operator("transpose")
def transpose(x: Tensor, *, axes: Any = ()) -> Tensor:
    return t.transpose(x, listed(axes) or None)


@operator("SwapAxis", "swapaxes")
def swapaxes(x: Tensor, *, dim1: int = 0, dim2: int = 0) -> Tensor:
    return layers.swap_axes(x, dim1, dim2)


@operator("reverse", "flip")
def reverse(x: Tensor, *, axis: Any) -> Tensor:
    for one in listed(axis):
        x = t.flip(x, one)
    return x


@operator("Concat", "concat", "_rnn_param_concat")
def concat(*parts: Tensor, dim: int = 1) -> Tensor:
    """Steps that each join two directions are joined direction by direction, as scans will give them."""
    joins = [node for x in parts if (node := x.value.node) is not None and isinstance(node.op, Concat)]
    forms = {(node.op, node.input_types) for node in joins}
    if len(joins) == len(parts) > 2 and len(forms) == 1:
        inner = joins[0].op
        if isinstance(inner, Concat) and inner.axis != t.axis_of(dim, parts[0].ndim):
            columns = zip(*(map(Tensor, node.inputs) for node in joins))
            return t.concatenate([t.concatenate(column, dim) for column in columns], inner.axis)
    return t.concatenate(parts, dim)


@operator("stack")
def stack(*parts: Tensor, axis: int = 0) -> Tensor:
    return t.stack(parts, axis)


@operator("SliceChannel", "split")
def split(x: Tensor, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False) -> list[Tensor]:
    if not squeeze_axis:
        return t.split(x, result_count(num_outputs), axis)
    t.require_equal(x.shape[t.axis_of(axis, x.ndim)], num_outputs, f"it is unrolled over {num_outputs} steps")
    return [_with_an_axis(t.squeeze(part, axis)) for part in t.split(x, result_count(num_outputs), axis)]


@operator("_split_v2")
def split_v2(
    x: Tensor, *, indices: Any = (), axis: int = 1, squeeze_axis: bool = False, sections: int = 0
) -> list[Tensor]:
    """`indices` holds the start of each part, the first included."""
    if sections:
        return split(x, num_outputs=sections, axis=axis, squeeze_axis=squeeze_axis)
    starts = listed(indices)
    parts = [slice_axis(x, axis=axis, begin=a, end=b) for a, b in zip_longest(starts, starts[1:])]
    return [_with_an_axis(t.squeeze(part, axis)) for part in parts] if squeeze_axis else parts


@operator("slice", "crop")
def slice_(x: Tensor, *, begin: Any, end: Any, step: Any = ()) -> Tensor:
    return x[tuple(slice(*bounds) for bounds in zip_longest(listed(begin), listed(end), listed(step)))]


@operator("slice_axis")
def slice_axis(x: Tensor, *, axis: int, begin: int, end: int | None) -> Tensor:
    """Bounds beyond the axis are errors, not clamped."""
    size = x.shape[t.axis_of(axis, x.ndim)]
    first = begin + size if begin < 0 else begin
    last = size if end is None else end + size if end < 0 else end
    t.require_at_least(last, first + 1, "a slice holds something")
    return t.narrow(x, axis, first, last - first)


@operator("slice_like")
def slice_like(x: Tensor, like: Tensor, *, axes: Any = ()) -> Tensor:
    for axis in [t.axis_of(axis, x.ndim) for axis in listed(axes)] or range(x.ndim):
        x = t.narrow(x, axis, 0, like.shape[axis])
    return x


@operator("tile")
def tile(x: Tensor, *, reps: Any) -> Tensor:
    return indexing.tile(x, listed(reps))


@operator("repeat")
def repeat(x: Tensor, *, repeats: int, axis: int | None = None) -> Tensor:
    return layers.repeat(t.reshape(x, [-1]) if axis is None else x, repeats, axis or 0)


@operator("broadcast_to")
def broadcast_to(x: Tensor, *, shape: Any) -> Tensor:
    return t.broadcast_to(x, [size or own for size, own in zip(listed(shape), x.shape, strict=True)])


@operator("broadcast_axis", "broadcast_axes")
def broadcast_axis(x: Tensor, *, axis: Any = (), size: Any = ()) -> Tensor:
    shape = list(x.shape)
    for one, count in zip(listed(axis), listed(size), strict=True):
        t.require_equal(shape[one], 1, "only an axis of size 1 is broadcast")
        shape[one] = count
    return t.broadcast_to(x, shape)


@operator("broadcast_like")
def broadcast_like(x: Tensor, like: Tensor, *, lhs_axes: Any = None, rhs_axes: Any = None) -> Tensor:
    shape = list(like.shape if lhs_axes is None and rhs_axes is None else x.shape)
    for own, other in zip(listed(lhs_axes), listed(rhs_axes), strict=True):
        shape[own] = like.shape[other]
    return t.broadcast_to(x, shape)


@operator("Pad", "pad")
def pad(x: Tensor, *, mode: str, pad_width: Sequence[int], constant_value: float = 0.0) -> Tensor:
    widths = [(pad_width[2 * axis], pad_width[2 * axis + 1]) for axis in range(x.ndim)]
    return indexing.pad(x, widths, choice("mode", mode, "constant", "edge", "reflect"), constant_value)
