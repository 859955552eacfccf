"""Slices, gathers and scatters."""

from collections.abc import Callable

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers import sizes
from rnnc._importers.onnx.registry import operator
from rnnc._importers.onnx.scope import Call
from rnnc._importers.onnx.values import FAR, Typed, wrapped
from rnnc._importers.operators import choice
from rnnc._importers.sizes import Integers
from rnnc._importers.symbolic import is_pure
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._library import indexing
from rnnc._ops.rules import replaced
from rnnc._trace import Operand, Tensor
from rnnc._trace.tensor import unstretched


@operator("Slice", note="a start may depend on data, if the length does not")
def slice_axes(
    call: Call,
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts, lasts = _bounds(starts), _bounds(ends)
    chosen = range(len(firsts)) if axes is None else sizes.integers_of(axes, "the axes")
    strides = [1] * len(firsts) if steps is None else sizes.integers_of(steps, "the steps")
    for index, (axis, first, last, step) in enumerate(zip(chosen, firsts, lasts, strides, strict=True)):
        axis = t.axis_of(axis, x.ndim)
        if is_pure(first) and is_pure(last):
            start, count = _clamped(x.shape[axis], first, last, step)
            x = indexing.piece(x, axis, start, count) if step == 1 else t.narrow(x, axis, start, count, step)
        elif step >= FAR and dims.at_least(last, FAR):
            x = gather(call, x, t.reshape(t.as_tensor(starts)[index], [1]), axis=axis)
        elif not is_pure(last - first) or step < 1:
            raise sizes.depends_on_data("the length of the slice")
        elif last - first == 1 and (item := _step_of(call, x, axis, first)) is not None:
            x = t.expand_dims(item, axis)
        else:
            offsets = t.arange(dims.maximum(dims.ceildiv(last - first, step), 0)) * step
            x = t.take(x, t.as_tensor(starts)[index] + offsets, axis, wrap=False, what="position")
    return x


def _bounds(given: Integers) -> list[Dim]:
    found = sizes.elements_of(given) if isinstance(given, Tensor) and given.dtype == t.INT else None
    return sizes.sizes_of(given, "the bounds") if found is None else found


def _clamped(size: Dim, start: Dim, stop: Dim, step: int) -> tuple[Dim, Dim]:
    """The first position and the count."""
    if not dims.at_least(size, 0):  # only a guard says so, as after a convolution; a stand-in shows it
        stand_in = sizes.evaluator().unknown(low=0)
        first, count = (
            dims.substitute(x, {str(stand_in): size}) for x in _clamped(stand_in, start, stop, step)
        )
        return first, count
    start, stop = (x * FAR if x in (FAR, -FAR) else x for x in (start, stop))
    if step >= FAR and isinstance(stop, int) and stop >= FAR:
        first, count = t.slice_bounds(size, start, stop, 1)
        return first, dims.minimum(count, 1)
    if step < 0 and isinstance(start, int) and start < -1:
        # From before the axis, ONNX reads one element where Python reads none.
        start = dims.maximum(start + size, 0) if start > -(2**31 - 1) else 0
    return t.slice_bounds(size, start, stop, step)


def _step_of(call: Call, x: Tensor, axis: int, position: Dim) -> Tensor | None:
    return None if call.scope.step is None else call.scope.step.read(x, axis, position)


@operator("Gather")
def gather(call: Call, x: Tensor, positions: Tensor, *, axis: int = 0) -> Tensor:
    axis = t.axis_of(axis, x.ndim)
    if positions.type.size == 1 and positions.dtype == t.INT:
        position, shape = sizes.scalar_of(positions), replaced(x.shape, axis, *positions.shape)
        if is_pure(position) and (ahead := dims.at_least(position, 0)) is not None:
            return t.reshape(
                indexing.piece(x, axis, position if ahead else position + x.shape[axis], 1), shape
            )
        if (item := _step_of(call, x, axis, position)) is not None:
            return t.reshape(item, shape)
    return indexing.gather(x, positions, axis)


@operator("GatherElements")
def gather_elements(x: Tensor, positions: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.take_along_axis(x, positions, axis)


@operator("GatherND")
def gather_nd(x: Tensor, positions: Tensor, *, batch_dims: int = 0) -> Tensor:
    return indexing.gather_nd(x, positions, batch_dims)


def _scattered(
    write: Callable[[Tensor, Operand, str], Tensor], x: Typed, updates: Tensor, reduction: str
) -> Tensor:
    if choice("reduction", reduction, "none", "add", "mul", "max", "min", "mean") == "mean":
        total, count = write(x, updates, "add"), write(t.full(x.shape, 1, x.dtype), 1, "add")
        return total / count if x.dtype.is_float else t.floor_divide(total, count)
    y = write(x, updates, "set" if reduction == "none" else reduction)
    return wrapped(y, x.element) if reduction in ("add", "mul") else y


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Typed, positions: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    def write(base: Tensor, new: Operand, combine: str) -> Tensor:
        return indexing.scatter_along_axis(base, positions, new, axis, combine)

    return _scattered(write, x, updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Typed, positions: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    def write(base: Tensor, new: Operand, combine: str) -> Tensor:
        return indexing.scatter_nd(base, positions, new, combine)

    return _scattered(write, x, updates, reduction)


@operator("Compress", note="with a constant condition")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.known is None:
        raise UnsupportedError(
            "the size of its result depends on data; pin the condition, or mask with Where"
        )
    return indexing.gather(t.reshape(x, [-1]) if axis is None else x, condition.known.nonzero()[0], axis or 0)


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise UnsupportedError("its batch and time axes must be the first two")
    whole = unstretched(lengths)
    if whole.type.size == 1 and sizes.scalar_of(whole) == x.shape[time_axis]:  # tf2onnx's plain reversal
        t.with_shape(lengths, [x.shape[batch_axis]], "each sequence has one length")
        return t.flip(x, time_axis)
    return indexing.reverse_sequence(x, lengths, batch_axis, time_axis)
