"""Fourier transforms, as products with a constant basis. A last axis holds the real and imaginary parts."""

import numpy as np

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._ir.types import Array
from rnnc._trace import Tensor

_LONGEST = 4096  # the basis grows with the square of the length


def fourier_basis(length: int, parts: int, onesided: int, inverse: int = 0) -> Array:
    """[samples, parts, bins, parts of the result], in float64."""
    if not 0 < length <= _LONGEST:
        raise UnsupportedError(f"a transform of length {length} is too long; use frames of up to {_LONGEST}")
    turns = np.outer(np.arange(length), np.arange(length)) % length / length
    waves = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    half = np.arange(length // 2 + 1)
    if onesided and inverse:  # each bin stands for its mirror image too
        waves = waves[half] * np.where(2 * half % length == 0, 1, 2)[:, None]
    elif onesided:
        waves = waves[:, half]
    waves = np.stack([waves, 1j * waves][:parts], 1)
    basis = np.stack([waves.real] if onesided and inverse else [waves.real, waves.imag], -1)
    # With the 1e-16 that sin(pi) leaves, a real bin's angle would come out as -pi half of the time.
    return np.where(np.abs(basis) < 1e-12 * np.abs(basis).max(), 0.0, basis)


def transformed(frames: Tensor, basis: Tensor | Array) -> Tensor:
    frames, basis = t.promote(frames, basis)
    y = t.contract(frames, t.reshape(basis, [*basis.shape[:2], -1]), depth=2)
    return t.reshape(y, [*y.shape[:-1], *basis.shape[2:]])
