"""Fourier transforms of real signals, as frames times a matrix."""

from typing import Any

import numpy as np
import torch

from rnnc import _trace as t
from rnnc._importers.pytorch.converters.shapes import pad
from rnnc._importers.pytorch.proxy import Proxy, proxy_of
from rnnc._importers.pytorch.registry import Kind, converts
from rnnc._importers.pytorch.spectra import spectrum
from rnnc._library.fourier import fourier_basis, transformed
from rnnc._trace import Tensor

_SCALINGS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}  # powers of the length


@converts("stft")
def stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if align_to_window:
        raise TypeError("align_to_window is not supported")
    width = win_length or n_fft
    left = (n_fft - width) // 2
    taper = t.pad(
        t.full([width], 1, x.dtype) if window is None else t.promote(window, x)[0],
        [(left, n_fft - width - left)],
    )
    x = pad(x, [n_fft // 2] * 2, pad_mode) if center else x
    t.require_at_least(x.shape[-1], n_fft, "the signal must fill a frame")
    turns = np.outer(np.arange(n_fft), np.arange(n_fft if onesided is False else n_fft // 2 + 1)) % n_fft
    angles = 2 * np.pi * turns / n_fft
    # Exact zeros where the result is real keep the sign of its angle.
    basis = np.concatenate([np.cos(angles), np.where(2 * turns % n_fft, -np.sin(angles), 0)], 1)
    weights = t.expand_dims(taper, 1) * (basis / np.sqrt(n_fft) if normalized else basis)
    parts = t.split(t.moveaxis(t.windows(x, -1, n_fft, hop_length or n_fft // 4) @ weights, -1, -2), 2, -2)
    return spectrum(*map(Proxy.of, parts)) if return_complex else t.stack(parts, -1)


@converts(torch.fft.rfft)
def rfft(x: Tensor, n: Any = None, dim: int = -1, norm: str | None = None) -> Proxy:
    count = t.fix(x.shape[dim] if n is None else n, "it is the length of a Fourier transform")
    basis = fourier_basis(count, 1, onesided=True) / count ** _SCALINGS[norm]
    return spectrum(*map(Proxy.of, _along(dim, [x], basis)))


@converts(torch.fft.irfft, kind=Kind.RAW)
def irfft(x: torch.Tensor, n: Any = None, dim: int = -1, norm: str | None = None) -> Proxy:
    parts = [part.read() for part in proxy_of(x).parts or [proxy_of(x)]]
    bins = t.fix(parts[0].shape[dim], "it is the length of a Fourier transform")
    count = 2 * (bins - 1) if n is None else int(n)
    basis = fourier_basis(count, len(parts), onesided=True, inverse=True) * count ** _SCALINGS[norm]
    return Proxy.of(_along(dim, parts, basis)[0])


def _along(axis: int, parts: list[Tensor], basis: Any) -> list[Tensor]:
    """The parts of a transform. Its input is first cut, or padded with zeros, to fit the basis."""
    frames = t.stack([t.moveaxis(part, axis, -1) for part in parts], -1)
    y = transformed(t.pad(frames, [(0, len(basis) - frames.shape[-2]), (0, 0)]), basis)
    return [t.moveaxis(part, -1, axis) for part in t.moveaxis(y, -1, 0)]


@converts("imag", "angle", "view_as_real")
def of_complex_numbers(x: Tensor) -> Tensor:
    raise TypeError("it is supported only on complex tensors")
