"""Storing rounded weights in fewer bytes, with no loss."""

import math
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from rnnc._archive.schema import require
from rnnc._host.narrow_weights import NarrowWeights
from rnnc._ir.rounding import bfloat_bits, channel_codes, from_bfloat_bits
from rnnc._ir.types import Array

_LEAST_SIZE = 256
_LEAST_CHANNEL = 16  # elements that share a scale


def compacted(tensor: Array) -> tuple[Array, Array | None]:
    """The tensor as int8 codes with scales, or as 16-bit floats, if that loses no bit; else as it is."""
    if tensor.dtype != np.float32 or tensor.size < _LEAST_SIZE:
        return tensor, None
    if np.isfinite(tensor).all():
        for axes in _channel_axes(tensor.shape):
            first = tensor[tuple(slice(None if axis in axes else 1) for axis in range(tensor.ndim))]
            if _exact_codes(first, axes) and (found := _exact_codes(tensor, axes)):
                return found
    with np.errstate(all="ignore"):
        halves = tensor.astype(np.float16)
    if _same_bits(halves.astype(np.float32), tensor):
        return halves, None
    bits = bfloat_bits(tensor)
    return bits if _same_bits(from_bfloat_bits(bits), tensor) else tensor, None


def narrow_form(entry: Mapping[str, Any], tensors: Mapping[str, Array]) -> NarrowWeights | None:
    """The elements of an entry of `arrays`, if they were compacted."""
    tensor = tensors[entry["tensor"]]
    if "bits" in entry:
        is_known = entry["bits"] == "bfloat16" and tensor.dtype == np.uint16 and "scales" not in entry
        require(is_known, "a constant's bits are not those of bfloat16")
        return NarrowWeights(tensor)
    if "scales" not in entry:
        return NarrowWeights(tensor) if tensor.dtype == np.float16 else None
    scales = tensors[entry["scales"]]
    fits = scales.ndim == tensor.ndim and all(a in (1, b) for a, b in zip(scales.shape, tensor.shape))
    require(fits and tensor.dtype == np.int8 and scales.dtype == np.float32, "scales do not fit their codes")
    return NarrowWeights(tensor, scales)


def _channel_axes(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The axes that a scale may be constant along, when it varies along at most two."""
    for count in range(max(len(shape) - 1, 1), max(len(shape) - 3, 0), -1):
        for axes in combinations(range(len(shape)), count):
            if math.prod(shape[axis] for axis in axes) >= _LEAST_CHANNEL:
                yield axes


def _exact_codes(tensor: Array, axes: tuple[int, ...]) -> tuple[Array, Array] | None:
    codes, scales = channel_codes(tensor, axes)
    return (codes, scales) if _same_bits(codes * scales, tensor) else None


def _same_bits(a: Array, b: Array) -> bool:
    return np.array_equal(a.view(np.uint32), b.view(np.uint32))
