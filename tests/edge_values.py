"""Values at which composed functions go wrong, and a comparison that holds each element to its own size."""

import numpy as np

_MAGNITUDES = [0, 1e-30, 1e-10, 1e-4, 0.1, 0.3, 0.5, 0.999, 1, 1.001, 1.5, 2, 2.5, 3, 6, 8, 12, 27, 50, 80]
_MAGNITUDES += [89, 100, 1000, 12345.678, 1e7, 1e10, 1e20, 1e30, 3e38, np.inf]


def edges(dtype):
    return np.array([*_MAGNITUDES, *(-float(x) for x in _MAGNITUDES), np.nan], dtype)


def edge_pairs(dtype):
    return [x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype), indexing="ij")]


def differences(got, expected, *inputs, tolerance=None, floor=0.0):
    """A line for the first few elements that differ. `floor` is an absolute error that is allowed too."""
    got, expected = np.asarray(got), np.asarray(expected)
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return [f"{got.dtype}{list(got.shape)} is not {expected.dtype}{list(expected.shape)}"]
    if got.dtype.kind == "f":
        tolerance = tolerance or (1e-12 if got.dtype == np.float64 else 1e-5)
        floor = max(floor, float(np.finfo(got.dtype).tiny))
        is_same = np.isclose(got, expected, rtol=tolerance, atol=floor, equal_nan=True)
    else:
        is_same = got == expected
    places = np.flatnonzero(~is_same)
    shown = [x for x in inputs if np.shape(x) == got.shape]
    return [
        f"{[float(f'{x.flat[i]:.8g}') for x in shown]}: {got.flat[i]!s}, not {expected.flat[i]!s}"
        for i in places[:: len(places) // 4 + 1]
    ]
