"""Following the batch and time into merged axes, and out again."""

from collections.abc import Sequence

from rnnc._batching.facts import ROW, Parts, Runs, grows_with
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr, Shape


def plain(shape: Shape) -> tuple[Parts, ...]:
    return tuple((size,) for size in shape)


def has_head(runs: Runs, layout: Sequence[Parts]) -> bool:
    """Whether one row's own result can lie as a single block in a batch's tensor of this layout."""
    sizes = [size for parts in layout for size in parts if isinstance(size, Expr)]
    timed = [size for size in sizes if runs.has_time(size)]
    return sum(map(runs.has_batch, sizes)) <= 1 and all(
        runs.time is not None and (size == runs.time or grows_with(size, runs.time)) for size in timed
    )


def is_stretched(runs: Runs, parts: Parts) -> bool:
    """Whether a size such as `time * batch` comes from a broadcast, so that its factors have no set order."""
    return any(size != runs.batch and runs.has_batch(size) for size in parts)


def united(runs: Runs, options: Sequence[Parts]) -> Parts | None:
    """The order of merged sizes on which all operands agree for an axis; None if they differ."""
    if len(readings := set(options)) > 1:
        readings = {parts for parts in readings if not is_stretched(runs, parts)} or {options[0]}
    return readings.pop() if len(readings) == 1 else None


def regrouped(runs: Runs, layout: Sequence[Parts], shape: Shape) -> tuple[Parts, ...] | None:
    """The layout after a reshape; None if that cuts through the batch, or deals time out to other axes."""
    waiting = _merged(runs, [size for parts in layout for size in parts])
    if is_stretched(runs, tuple(waiting)) or 0 in waiting:
        return None
    result = []
    for size in shape:
        parts, rest = [], size
        while rest != 1:
            if not waiting:
                return None
            if (quotient := dims.exact_quotient(rest, waiting[0])) is not None:
                parts.append(waiting.pop(0))
                rest = quotient
            elif (quotient := dims.exact_quotient(waiting[0], rest)) is not None and runs.is_fixed(quotient):
                parts.append(rest)
                waiting[0], rest = quotient, 1
            else:
                return None
        is_one_run = not runs.has_batch(*parts) and runs.is_fixed(*parts[1:])
        result.append((size,) if is_one_run else tuple(parts))
    return tuple(result)


def stays_in_head(runs: Runs, parts: Parts, position: Dim) -> bool:
    """Whether a position along a merged axis is the same place of the row's own head in both runs."""
    for index, size in enumerate(parts):
        stride = dims.product(parts[index + 1 :])
        digit = ROW if size == runs.batch else _strides_in(position, stride)
        position -= digit * stride
        if size != runs.batch and not (
            runs.is_fixed(digit)
            and not runs.has_batch(size)
            and runs.is_within(digit, 0, runs.alone(size) - 1)
        ):
            return False
    return position == 0


def _merged(runs: Runs, sizes: Sequence[Dim]) -> list[Dim]:
    """Neighbours of fixed size as one, since a reshape may divide them anew."""
    merged: list[Dim] = []
    for size in sizes:
        if merged and runs.is_fixed(merged[-1], size):
            merged[-1] *= size
        elif size != 1:
            merged.append(size)
    return merged


def _strides_in(position: Dim, stride: Dim) -> Dim:
    """A guess at `position // stride`, term by term. The caller checks it."""
    whole: Dim = 0
    for atoms, factor in dims.terms(position):
        if not isinstance(stride, Expr) and not atoms:
            whole += factor // max(stride, 1)
        elif (quotient := dims.exact_quotient(dims.from_terms([(atoms, factor)]), stride)) is not None:
            whole += quotient
    return whole
