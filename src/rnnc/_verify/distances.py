"""How far one array is from another, and the scale on which to measure that."""

from collections.abc import Sequence

import numpy as np

from rnnc._ir.types import Array

_SAMPLES = 32  # the values of a channel that are sampled from one run
_ENOUGH = 12  # with fewer samples than this, a channel's spread is measured over other runs too
_LEAST_GAPS = 3
_ULPS = 4


def magnitude(array: Array) -> float:
    """The largest absolute value that is finite."""
    return float(magnitudes(array).max(initial=0))


def magnitudes(array: Array) -> Array:
    """Absolute values, with zero for NaN and infinity."""
    return np.where(np.isfinite(array), np.abs(array, dtype=np.float64), 0)


def differences(got: Array, expected: Array) -> Array:
    """Absolute differences: zero where both have the same NaN or infinity, infinite where only one has."""
    with np.errstate(all="ignore"):
        apart = np.abs(got.astype(np.float64) - expected.astype(np.float64))
    if expected.dtype.kind != "f":  # large integers may be equal as floats
        apart = np.maximum(apart, 1)
    same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


def are_alike(got: Array, expected: Array) -> bool:
    """Whether the two can be compared element by element."""
    return got.shape == expected.shape and (got.dtype.kind == "f") == (expected.dtype.kind == "f")


def last_digits(dtype: str) -> float:
    """The relative error of a few roundings."""
    return _ULPS * float(np.finfo(dtype).eps)


def variation(array: Array, channel_axes: Sequence[int] = (), others: Sequence[Array] = ()) -> Array:
    """How much each element varies: its channel's spread, plus its own distance from the channel's middle.

    The spread is the median gap between a channel's distinct values, times their number. For noise that is
    about 2.5 standard deviations, and no offset, repeated value or far cluster (a mask's -1e9) adds to it.
    `others` are the same output in other runs, which count where this one is too small to show a spread.
    """
    shape = [size if axis in channel_axes else 1 for axis, size in enumerate(array.shape)]
    if not array.size:
        return np.zeros(array.shape)
    samples = _by_channel(array, channel_axes)
    if samples.shape[1] < _ENOUGH:
        samples = np.hstack([samples, *(_by_channel(x, channel_axes, _ENOUGH) for x in others if x.size)])
    spread, middle = _spread_and_middle(samples)
    own = magnitudes(array)
    if np.isnan(spread).any():
        # A channel with too few distinct values has no spread. It gets the least of its own middle, the
        # spread of the whole array, and the array's median magnitude.
        across = _spread_and_middle(_by_channel(samples, ()))[0][0]
        usual = _median(np.where(samples == 0, np.nan, np.abs(samples)).reshape(1, -1))[0]
        spread = np.where(np.isnan(spread), np.fmin(np.abs(middle), np.fmin(across, usual)), spread)
    with np.errstate(all="ignore"):
        return np.nan_to_num(spread).reshape(shape) + np.fmin(own, np.abs(array - middle.reshape(shape)))


def allowance(expected: Array, tolerance: float) -> Array:
    """The difference allowed in each element, for an array whose channel axes are not known."""
    if expected.dtype.kind != "f":
        return np.zeros(expected.shape)
    return tolerance * variation(expected) + min(last_digits("float32"), tolerance) * magnitudes(expected)


def within(got: Array, expected: Array, allowed: Array) -> bool:
    return got.shape == expected.shape and bool((differences(got, expected) <= allowed).all())


def agree(got: Array, expected: Array, tolerance: float) -> bool:
    return got.shape == expected.shape and within(got, expected, allowance(expected, tolerance))


def _by_channel(array: Array, channel_axes: Sequence[int], most: int = _SAMPLES) -> Array:
    """[channels, samples], with NaN for whatever is not finite."""
    rows = np.moveaxis(array, channel_axes, range(len(channel_axes)))
    rows = rows.reshape(int(np.prod(rows.shape[: len(channel_axes)])), -1)
    most = most if len(rows) > 1 else most * 64
    if rows.shape[1] > most:  # an even stride could fall in step with a mask
        rows = rows[:, np.random.default_rng(0).choice(rows.shape[1], most, replace=False)]
    return np.where(np.isfinite(rows), rows, np.nan).astype(np.float64)


def _spread_and_middle(samples: Array) -> tuple[Array, Array]:
    """The spread and the median of each row. With too few distinct values, the spread is NaN."""
    ordered = np.sort(samples, axis=1)
    with np.errstate(all="ignore"):
        gaps = np.diff(ordered, axis=1, prepend=np.nan)
        ordered[gaps == 0], gaps[gaps == 0] = np.nan, np.nan
        count = (gaps > 0).sum(1)
        return np.where(count >= _LEAST_GAPS, _median(gaps) * count, np.nan), _median(ordered)


def _median(rows: Array) -> Array:
    """The lower median of the numbers in each row."""
    position = np.maximum((~np.isnan(rows)).sum(1) - 1, 0) // 2
    return np.sort(rows, axis=1)[np.arange(len(rows)), position]


def has_numbers(array: Array) -> bool:
    return bool(np.isfinite(array).any())
