"""Weights as 8-bit codes with a scale for each channel, and as the bits of bfloat16."""

import numpy as np

from rnnc._ir.types import Array

LEVELS = 127
_RUN_SIZE = 1 << 17
_SCALE_BITS = 0xFFFFFF80  # 17 significant bits, so that a scale times a 7-bit code is exact in float32


def channel_codes(weights: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """int8 codes for finite weights, and scales that are constant along `axes`.

    The product of the two gives these very codes and scales again, so rounding twice changes nothing.
    """
    scales = channel_scales(weights, axes)
    return np.rint(weights / scales).astype(np.int8), scales


def channel_scales(weights: Array, axes: tuple[int, ...]) -> Array:
    peaks = np.maximum(weights.max(axes, keepdims=True), -weights.min(axes, keepdims=True))
    scales = ((peaks / np.float32(LEVELS)).view(np.uint32) & np.uint32(_SCALE_BITS)).view(np.float32)
    scales[scales < np.finfo(np.float32).tiny] = 1
    return scales


def column_scales(matrix: Array) -> Array:
    return channel_scales(matrix, tuple(range(matrix.ndim - 1))).ravel()


def channel_runs(matrix: Array) -> list[Array]:
    """Views of a few whole columns each, so that temporary arrays are small and stay in cache."""
    return np.array_split(matrix, min(matrix.size // _RUN_SIZE + 1, matrix.shape[-1]), -1)


def bfloat_bits(weights: Array) -> Array:
    """The nearest bfloat16 to each float32 that is no NaN, which is its upper half. Ties go to even."""
    bits = weights.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def from_bfloat_bits(bits: Array) -> Array:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
