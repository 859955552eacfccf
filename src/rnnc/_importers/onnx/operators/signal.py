"""Fourier transforms. A last axis holds the real and imaginary parts."""

from rnnc import _trace as t
from rnnc._importers import sizes
from rnnc._importers.onnx.registry import operator
from rnnc._importers.onnx.scope import Call
from rnnc._importers.operators import choice
from rnnc._library.fourier import fourier_basis, transformed
from rnnc._trace import Tensor


def _parts(x: Tensor) -> int:
    return choice("the size of the last axis", t.fix(x.shape[-1], "it tells real from complex"), 1, 2)


@operator("DFT", note="of a fixed length, at most 4,096")
def dft(
    call: Call,
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along = t.axis_of(
        sizes.integer_of(axis, "the axis") if axis is not None else 1 if call.opset < 20 else -2, x.ndim
    )
    given = x.shape[along]
    whole = 2 * (given - 1) if inverse and onesided else given
    count = t.fix(whole, "it is transformed") if length is None else sizes.integer_of(length, "the length")
    basis = fourier_basis(count, _parts(x), onesided, inverse)
    frames = t.pad(t.moveaxis(x, along, -2), [(0, len(basis) - given), (0, 0)])
    return t.moveaxis(transformed(frames, basis), -2, along)


@operator("STFT", note="frames of at most 4,096")
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    x = t.expand_dims(x, -1) if x.ndim == 2 else x
    if length is not None:
        count = sizes.integer_of(length, "the frame length")
    else:
        count = t.fix(x.shape[1] if window is None else window.shape[0], "it is the frame length")
    basis = t.as_tensor(fourier_basis(count, _parts(x), onesided), x.dtype)
    basis = basis if window is None else basis * t.reshape(window, [count, 1, 1, 1])
    t.require_at_least(x.shape[1], count, "the signal must fill a frame")
    return transformed(t.moveaxis(t.windows(x, 1, count, sizes.integer_of(step, "the step")), -1, -2), basis)
