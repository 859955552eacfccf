"""Gathers, scatters, sorting, running sums, padding and tiling. A position out of range fails the call."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from rnnc import _trace as t
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import IllTypedError
from rnnc._ops import Concat, Iota, Reshape, Scatter, Slice, Take
from rnnc._ops.rules import replaced
from rnnc._trace import Operand, Tensor
from rnnc._trace.tensor import apply, emit, unstretched

_MOST_RUNS = 4  # constant positions in at most this many even runs are read as slices
_MOST_PARTS = 8  # of a concatenation that `piece` reads; unrolled loops make ones with thousands
_RANKED_UP_TO = 32  # an axis this short is sorted by comparing all pairs, however few are wanted

Box: TypeAlias = list[tuple[Dim, Dim]]  # (start, count) for each leading axis


def gather(x: Tensor, positions: Operand, axis: int = 0, *, wrap: bool = True) -> Tensor:
    """`take`, but constant positions that form a few consecutive runs are read as slices."""
    axis, positions = t.axis_of(axis, x.ndim), t.as_tensor(positions)
    known = positions.known
    if known is not None and known.dtype.kind == "i" and known.size > 1 and x.known is None:
        flat = known.ravel()
        runs = np.split(flat, np.flatnonzero((np.diff(flat) != 1) | (flat[1:] == 0)) + 1)
        if 1 < len(runs) <= _MOST_RUNS and len(runs) < flat.size:
            joined = t.concatenate([t.take(x, run, axis, wrap=wrap) for run in runs], axis)
            return t.reshape(joined, replaced(x.shape, axis, *known.shape))
    return t.take(x, positions, axis, wrap=wrap)


def gather_at(x: Tensor, indices: Sequence[Operand], *, wrap: bool = True) -> Tensor:
    """NumPy's x[i, j, ...]: one tensor of positions for each leading axis, broadcast together."""
    columns, grid = _broadcast_indices(x, indices)
    rest = x.shape[len(columns) :]
    if (box := _box(columns, grid)) is not None:
        for axis, (start, count) in enumerate(box):
            x = piece(x, axis, start, count)
        return t.reshape(x, (*grid, *rest))
    rows = t.reshape(x, [dims.product(x.shape[: len(columns)]), *rest])
    offsets = _offsets(x, columns, wrap)
    if offsets.known is not None:
        return gather(rows, offsets)
    return emit(Take(0), rows, offsets)


def scatter_at(
    x: Tensor, indices: Sequence[Operand], updates: Operand, combine: str = "set", *, wrap: bool = True
) -> Tensor:
    """A copy of `x` with x[i, j, ...] set to, or combined by "add", "mul", "max" or "min" with, `updates`."""
    if x.dtype == t.BOOL and combine != "set":
        return scatter_at(t.cast(x, t.INT), indices, updates, combine, wrap=wrap) != 0
    columns, grid = _broadcast_indices(x, indices)
    rest = x.shape[len(columns) :]
    updates = t.broadcast_to(t.as_tensor(updates, x.dtype), (*grid, *rest))
    if (box := _box(columns, grid)) is not None:
        block = t.reshape(updates, [*(count for _, count in box), *rest])
        return update_slice(x, block, [start for start, _ in box], combine)
    rows, count = t.reshape(x, [dims.product(x.shape[: len(columns)]), *rest]), dims.product(grid)
    offsets = t.reshape(_offsets(x, columns, wrap), [count])
    return t.reshape(emit(Scatter(combine), rows, offsets, t.reshape(updates, [count, *rest])), x.shape)


def gather_nd(x: Tensor, positions: Tensor, batch_dims: int = 0) -> Tensor:
    """The last axis of `positions` runs over the axes of `x` that follow `batch_dims` shared ones."""
    shared = [*x.shape[:batch_dims], *[None] * (positions.ndim - batch_dims)]
    positions = t.with_shape(positions, shared, "the positions have the batch axes of the data")
    batch = [_counting(positions.shape[:-1], axis) for axis in range(batch_dims)]
    return gather_at(x, [*batch, *_unstacked(positions)])


def scatter_nd(x: Tensor, positions: Tensor, updates: Operand, combine: str = "set") -> Tensor:
    """The last axis of `positions` runs over the leading axes of `x`."""
    return scatter_at(x, _unstacked(positions), updates, combine)


def take_along_axis(x: Tensor, positions: Tensor, axis: int, *, wrap: bool = True) -> Tensor:
    """torch.gather: the result has the shape of `positions`, which may be smaller than `x` on any axis."""
    axis = t.axis_of(axis, x.ndim)
    order, indices = _along(x, positions, axis)
    if len(indices) == 1:
        return gather(x, indices[0], axis, wrap=wrap)
    return t.transpose(gather_at(t.transpose(x, order), indices, wrap=wrap), _inverse(order))


def scatter_along_axis(
    x: Tensor, positions: Tensor, updates: Operand, axis: int, combine: str = "set", *, wrap: bool = True
) -> Tensor:
    """torch.scatter. `updates` broadcasts to the shape of `positions`."""
    order, indices = _along(x, positions, t.axis_of(axis, x.ndim))
    updates = t.transpose(t.broadcast_to(updates, positions.shape), order)
    scattered = scatter_at(t.transpose(x, order), indices, updates, combine, wrap=wrap)
    return t.transpose(scattered, _inverse(order))


def update_slice(x: Tensor, block: Tensor, starts: Sequence[Dim], combine: str = "set") -> Tensor:
    """A copy of `x` with `block` written at `starts`, which covers the leading axes."""

    def write(x: Tensor, axis: int) -> Tensor:
        if axis == len(starts):
            return block if combine == "set" else apply(combine, x, block)
        start, end = starts[axis], starts[axis] + block.shape[axis]
        middle = write(piece(x, axis, start, block.shape[axis]), axis + 1)
        before, after = piece(x, axis, 0, start), piece(x, axis, end, x.shape[axis] - end)
        return t.concatenate([before, middle, after], axis)

    return write(x, 0)


def piece(x: Tensor, axis: int, start: Dim, count: Dim, depth: int = 6) -> Tensor:
    """`narrow` that reads a concatenation's parts, so that a chain of slice updates copies only once."""
    node = x.value.node
    worthwhile = depth and node is not None and len(node.inputs) <= _MOST_PARTS
    if worthwhile and node and isinstance(node.op, Concat) and (start, count) != (0, x.shape[axis]):
        parts = [Tensor(value) for value in node.inputs]
        if node.op.axis != axis:
            return t.concatenate([piece(part, axis, start, count, depth - 1) for part in parts], node.op.axis)
        if all(isinstance(size, int) for size in (start, count, *(part.shape[axis] for part in parts))):
            kept, offset = [], start
            for part in parts:
                low, high = dims.maximum(offset, 0), dims.minimum(offset + count, part.shape[axis])
                if dims.at_least(high, low + 1):
                    kept.append(piece(part, axis, low, high - low, depth - 1))
                offset -= part.shape[axis]
            if kept and sum(part.shape[axis] for part in kept) == count:
                return t.concatenate(kept, axis)
    return t.narrow(x, axis, start, count)


def argmax(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    """The first (or `last`) position of the maximum. NaN counts as the maximum."""
    return _position_of("max", x, axis, keepdims, last)


def argmin(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    """The first (or `last`) position of the minimum. NaN counts as the minimum."""
    return _position_of("min", x, axis, keepdims, last)


def topk(x: Tensor, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Values and positions, best first. Equal values keep their order, and NaN is larger than any number."""
    keys = t.moveaxis(t.cast(x, t.INT) if x.dtype == t.BOOL else x, axis, -1)
    size = keys.shape[-1]
    t.require_at_least(size, k, f"{k} elements are chosen from an axis")
    if k == size or dims.at_least(_RANKED_UP_TO, size):
        positions = t.narrow(_sorting_order(keys, largest), -1, 0, k)
    else:
        positions = _select_in_rounds(keys, k, largest)
    positions = t.moveaxis(positions, -1, axis)
    return take_along_axis(x, positions, axis, wrap=False), positions


def sort(x: Tensor, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Values and positions of a stable sort. It takes time quadratic in the axis."""
    return topk(x, x.shape[t.axis_of(axis, x.ndim)], axis, descending)


def cumsum(
    x: Tensor, axis: int, *, exclusive: bool = False, reverse: bool = False, function: str = "add"
) -> Tensor:
    """Running sums; with `function="mul"`, running products."""
    steps = t.moveaxis(t.cast(x, t.INT) if x.dtype == t.BOOL else x, axis, 0)
    attributes = {"function": function, "exclusive": exclusive, "reverse": reverse}
    return t.moveaxis(t.composite("cumsum", _running, {"x": steps}, **attributes)[0], 0, axis)


def _running(x: Tensor, function: str, exclusive: bool, reverse: bool) -> list[Tensor]:
    """Along axis 0. The total of floats is kept in float64, so that rounding does not build up."""

    def step(totals: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        total = apply(function, totals[0], items[0])
        return [total], [t.cast(totals[0] if exclusive else total, x.dtype)]

    start = t.full(x.shape[1:], {"add": 0, "mul": 1}[function], t.DOUBLE if x.dtype.is_float else x.dtype)
    return t.scan(step, [start], [x], reverse=reverse)[1]


def pad(x: Tensor, widths: Sequence[tuple[Dim, Dim]], mode: str = "constant", value: Operand = 0) -> Tensor:
    """`mode` is "constant", "reflect", "edge" or "wrap". `widths` is for the last axes, and may crop."""
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise IllTypedError(f"{mode!r} is no way of padding")
    fill = t.reshape(t.as_tensor(value, x.dtype), ())
    if mode == "constant" and fill.known is not None:
        return t.pad(x, widths, fill.known.item())
    if mode == "constant":
        return t.where(t.pad(t.full(x.shape, 1), widths) == 1, t.pad(x, widths), fill)
    x = t.pad(x, [(dims.minimum(before, 0), dims.minimum(after, 0)) for before, after in widths])
    for axis, (before, after) in enumerate(widths, start=x.ndim - len(widths)):
        if (before, after) != (0, 0):
            x = _extended(x, axis, dims.maximum(before, 0), dims.maximum(after, 0), mode)
    return x


def reverse_sequence(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    """Reverses the first `lengths` steps of each row, and leaves the rest in place."""
    lengths = t.with_shape(lengths, [x.shape[batch_axis]], "each sequence has one length")
    t.check_range(lengths, 0, x.shape[time_axis], "length")
    steps = t.expand_dims(t.arange(x.shape[time_axis]), *(a for a in range(x.ndim) if a != time_axis))
    ends = t.expand_dims(lengths, *(a for a in range(x.ndim) if a != batch_axis))
    sources = t.where(steps < ends, ends - 1 - steps, steps)
    return take_along_axis(x, t.broadcast_to(sources, x.shape), time_axis, wrap=False)


def tile(x: Tensor, repeats: Sequence[Dim]) -> Tensor:
    """NumPy's tile."""
    x = t.expand_dims(x, *range(len(repeats) - x.ndim))
    pairs = list(zip([1] * (x.ndim - len(repeats)) + list(repeats), x.shape))
    shape = [count * size for count, size in pairs]
    if all(1 in pair for pair in pairs):
        return t.broadcast_to(x, shape)
    spread = t.expand_dims(x, *range(0, 2 * x.ndim, 2))
    return t.reshape(t.broadcast_to(spread, [size for pair in pairs for size in pair]), shape)


def _broadcast_indices(x: Tensor, indices: Sequence[Operand]) -> tuple[list[Tensor], dims.Shape]:
    columns = [t.as_tensor(index) for index in indices]
    if not 0 < len(columns) <= x.ndim or any(column.dtype != t.INT for column in columns):
        raise IllTypedError(f"{x.type} cannot be indexed by {[str(column.type) for column in columns]}")
    grid = t.broadcast_shapes(*(column.shape for column in columns))
    return [t.broadcast_to(column, grid) for column in columns], grid


def _offsets(x: Tensor, columns: Sequence[Tensor], wrap: bool) -> Tensor:
    """Positions in the flattened leading axes. Each axis is checked alone, since a sum can hide a fault."""
    total: Tensor | None = None
    for column, size in zip(columns, x.shape):
        core = unstretched(column)
        if (start := _run_start(core)) is not None:
            t.require_at_least(size, start + core.type.size, "an axis must hold the positions that index it")
        else:
            core = t.checked_positions(core, size, wrap=wrap)
        total = core if total is None else total * size + core
    assert total is not None
    return t.broadcast_to(total, columns[0].shape)


def _without_repeats(positions: Tensor) -> Tensor:
    """`positions` with size 1 on each axis along which it is known not to change."""
    core = unstretched(positions)
    known = core.known
    if known is None or not known.size:
        return core
    for axis in range(known.ndim):
        first = known.take([0], axis)
        known = first if (known == first).all() else known
    return t.as_tensor(known)


def _run_start(core: Tensor) -> Dim | None:
    """The first position, if the positions count up by one from there and are not negative."""
    if (known := core.known) is not None:
        flat = known.ravel()
        return int(flat[0]) if flat.size and flat[0] >= 0 and (np.diff(flat) == 1).all() else None
    node = core.value.node
    start: Dim = 0
    while node is not None and not isinstance(node.op, Iota):
        if isinstance(node.op, Slice) and node.op.step == 1 and node.outputs[0].type.rank == 1:
            start += node.op.start
        elif not isinstance(node.op, Reshape):
            return None
        node = node.inputs[0].node
    return None if node is None else start


def _box(columns: Sequence[Tensor], grid: dims.Shape) -> Box | None:
    """The block that the positions cover, if they list one in row-major order."""
    box: Box = []
    walked = []
    for column in columns:
        core = _without_repeats(column)
        if (start := _run_start(core)) is None:
            return None
        box.append((start, core.type.size))
        walked += [axis for axis, size in enumerate(core.shape) if size != 1]
    return box if walked == [axis for axis, size in enumerate(grid) if size != 1] else None


def _counting(shape: Sequence[Dim], axis: int) -> Tensor:
    """0, 1, ... along `axis`, ready to broadcast to `shape`."""
    return t.reshape(t.arange(shape[axis]), replaced((1,) * len(shape), axis, shape[axis]))


def _unstacked(positions: Tensor) -> list[Tensor]:
    if not positions.ndim:
        raise IllTypedError("the positions need a last axis that lists coordinates")
    depth = t.fix(positions.shape[-1], "the last axis of the positions counts the axes indexed")
    return [t.squeeze(piece(positions, positions.ndim - 1, axis, 1), -1) for axis in range(depth)]


def _along(x: Tensor, positions: Tensor, axis: int) -> tuple[list[int], list[Tensor]]:
    """Turns `positions` along one axis into an index for `gather_at`, and an order of axes to go with it.

    Axes along which the positions do not vary need no index, and come last in that order.
    """
    if positions.ndim != x.ndim:
        raise IllTypedError(f"positions {positions.type} must have as many axes as {x.type}")
    core = _without_repeats(positions)
    others = (a for a in range(x.ndim) if a != axis)
    whole = [a for a in others if core.shape[a] == 1 and positions.shape[a] == x.shape[a]]
    indexed = [a for a in range(x.ndim) if a not in whole]
    grid = [positions.shape[a] for a in indexed]
    chosen = t.broadcast_to(t.squeeze(core, *whole), grid)
    return indexed + whole, [chosen if a == axis else _counting(grid, i) for i, a in enumerate(indexed)]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _position_of(function: str, x: Tensor, axis: int, keepdims: bool, last: bool) -> Tensor:
    axis, x = t.axis_of(axis, x.ndim), t.cast(x, t.INT) if x.dtype == t.BOOL else x
    t.require_at_least(x.shape[axis], 1, f"an empty axis has no {function}imum")
    hit = x == t.reduce(function, x, axis, keepdims=True)
    hit = hit | (x != x) if x.dtype.is_float else hit
    positions = t.where(hit, _counting(x.shape, axis), 0 if last else x.shape[axis] - 1)
    return t.reduce("max" if last else "min", positions, axis, keepdims)


def _sorting_order(keys: Tensor, descending: bool) -> Tensor:
    """The positions that sort the last axis. An element's rank is the number that go before it."""
    own, other = t.expand_dims(keys, -1), t.expand_dims(keys, -2)
    high, low = (other, own) if descending else (own, other)
    beats, ties = high > low, high == low
    if keys.dtype.is_float:
        beats, ties = beats | ((high != high) & (low == low)), ties | ((high != high) & (low != low))
    places = t.arange(keys.shape[-1])
    ranks = t.sum(beats | (ties & (places < t.expand_dims(places, 1))), -1)
    return scatter_along_axis(t.zeros(keys.shape, t.INT), ranks, places, -1, wrap=False)


def _select_in_rounds(keys: Tensor, k: Dim, largest: bool) -> Tensor:
    """The positions of the best `k` along the last axis, found by taking the best one `k` times."""
    size, far = keys.shape[-1], np.inf if keys.dtype.is_float else 2**63 - 1
    places, number = t.arange(size), keys == keys

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (free,) = state
        if largest:
            best = t.max(t.where(free, keys, -far - 1), -1, keepdims=True)
            rank = t.where(free & (~number | (keys == best)), places, 2 * size)
        else:
            best = t.min(t.where(free & number, keys, far), -1, keepdims=True)
            rank = t.where(free, t.where(keys == best, places, places + size), 2 * size)
        chosen = t.min(rank, -1)
        chosen = t.where(chosen < size, chosen, chosen - size)  # only NaN is left
        return [free & (places != t.expand_dims(chosen, -1))], [chosen]

    return t.moveaxis(t.scan(step, [t.full(keys.shape, True)], length=k)[1][0], 0, -1)


def _extended(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    size = x.shape[axis]
    if mode == "edge":
        left, right = (
            t.broadcast_to(t.narrow(x, axis, start, 1), replaced(x.shape, axis, width))
            for start, width in ((0, before), (size - 1, after))
        )
    elif dims.at_least(size - (mode == "reflect"), dims.maximum(before, after)) is False:  # goes round again
        period = dims.maximum(2 * size - 2, 1) if mode == "reflect" else size
        phase = t.remainder(t.arange(before + size + after) - before, period)
        return t.take(x, t.where(phase < size, phase, period - phase), axis, wrap=False)
    elif mode == "reflect":
        left, right = t.narrow(x, axis, before, before, -1), t.narrow(x, axis, size - 2, after, -1)
    else:
        left, right = t.narrow(x, axis, size - before, before), t.narrow(x, axis, 0, after)
    return t.concatenate([left, x, right], axis)
