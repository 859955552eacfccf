"""The spectra of audio front ends. A complex tensor is a pair of real ones."""

from rnnc import _trace as t
from rnnc._importers import sizes
from rnnc._importers.tensorflow import values
from rnnc._importers.tensorflow.registry import operator
from rnnc._importers.tensorflow.values import Complex, Item
from rnnc._library.fourier import fourier_basis, transformed
from rnnc._library.special import hypot
from rnnc._trace import Tensor


@operator("RFFT", note="of a fixed length, at most 4,096")
def rfft(x: Tensor, length: Tensor) -> Item:
    count = sizes.integer_of(length, "the length")
    frames = t.expand_dims(t.narrow(x, -1, 0, count), -1)
    y = transformed(frames, fourier_basis(count, 1, onesided=1))
    return Complex(y[..., 0], y[..., 1])


@operator("IRFFT", takes_handles=True, note="of a fixed length, at most 4,096")
def irfft(x: Complex, length: Item) -> Tensor:
    count = sizes.integer_of(values.tensor(length, "the length"), "the length")
    bins = t.narrow(t.stack([x.real, x.imaginary], -1), -2, 0, count // 2 + 1)
    return transformed(bins, fourier_basis(count, 2, onesided=1, inverse=1))[..., 0]


@operator("Complex")
def pair(real: Tensor, imaginary: Tensor) -> Item:
    shape = t.broadcast_shapes(real.shape, imaginary.shape)
    return Complex(t.broadcast_to(real, shape), t.broadcast_to(imaginary, shape))


@operator("ComplexAbs", takes_handles=True)
def magnitude(x: Complex) -> Tensor:
    return hypot(x.real, x.imaginary)


@operator("Real", takes_handles=True)
def real(x: Complex) -> Tensor:
    return x.real


@operator("Imag", takes_handles=True)
def imaginary(x: Complex) -> Tensor:
    return x.imaginary
