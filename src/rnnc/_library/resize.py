"""Resampling along one axis at a time. Terms and coordinate conventions are those of ONNX's Resize.

Each framework rounds on its way to a position, and a rounding may decide which element is the nearest. So
positions are worked out with the framework's own steps, each of them rounded by `t.in_double`.
"""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._ir.dims import Dim
from rnnc._library.indexing import gather
from rnnc._ops.rules import replaced
from rnnc._trace import Operand, Tensor

_TIE = 1e-6  # ONNX Runtime takes a position this near to a half for a tie
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": t.floor,
    "ceil": t.ceil,
    "round_prefer_floor": lambda x: t.floor(x) + (x - t.floor(x) - 0.5 > _TIE),
    "round_prefer_ceil": lambda x: t.floor(x) + (x - t.floor(x) - 0.5 >= -_TIE),
}
_ELEMENTS_TRIED = 1 << 10  # enough, since the pattern of float32's rounding repeats with each power of two

rounded_product, rounded_quotient, rounded_sum = (
    partial(t.in_double, function) for function in (operator.mul, operator.truediv, operator.add)
)


def resize(
    x: Tensor,
    axis: int,
    length: Dim,
    *,
    mode: str,
    coordinates: str = "half_pixel",
    scale: float | None = None,
    rounding: str = "floor",
    cubic: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    by_step: bool = False,
) -> Tensor:
    """`mode` is "nearest", "linear" or "cubic". `scale` defaults to the ratio of the lengths.

    ONNX Runtime divides each position by the scale. With `by_step` it is multiplied by the inverse ratio of
    the lengths instead, as in TensorFlow.
    """
    axis = t.axis_of(axis, x.ndim)
    size = x.shape[axis]
    if length == size and scale in (None, 1) and coordinates != "tf_half_pixel_for_nn":
        return x

    def ratio(size: Dim, length: Dim) -> Tensor:
        return rounded_quotient(length, size) if scale is None else t.as_tensor(scale, t.FLOAT)

    def source(places: Tensor, size: Dim, length: Dim) -> Tensor:
        if by_step:
            return _stepped_places(coordinates, mode, places, size, length)
        return _scaled_places(coordinates, places, size, length, ratio(size, length))

    may_repeat = mode == "nearest" and rounding in _ROUNDINGS and coordinates != "align_corners"
    if may_repeat and repeats(size, length, scale, lambda *where: _ROUNDINGS[rounding](source(*where))):
        return repeated(x, axis, length)
    stretch = filter_stretch(ratio(size, length)) if antialias else 1
    places = source(t.floating(t.arange(length)), size, length)
    return sample(x, axis, places, mode, rounding, cubic, exclude_outside, stretch)


def repeats(
    size: Dim, length: Dim, scale: float | None, source: Callable[[Tensor, Dim, Dim], Tensor]
) -> bool:
    """Whether nearest resizing only repeats each element. `source` gives the element for each place."""
    factor = length // size
    if not isinstance(factor, int) or factor * size != length or scale not in (None, factor):
        return False
    elements = np.arange(_ELEMENTS_TRIED)
    ends = t.floating(np.stack([elements * factor, elements * factor + factor - 1]))
    found = source(ends, _ELEMENTS_TRIED, _ELEMENTS_TRIED * factor).known
    return found is not None and bool((found == elements).all())


def repeated(x: Tensor, axis: int, length: Dim) -> Tensor:
    size = x.shape[axis]
    copies = t.broadcast_to(t.expand_dims(x, axis + 1), replaced(x.shape, axis, size, length // size))
    return t.reshape(copies, replaced(x.shape, axis, length))


def filter_stretch(scale: Tensor) -> float:
    """How much wider antialiasing makes the filter."""
    if scale.known is None:
        raise UnsupportedError("antialiasing needs a fixed scale; fix the resized axes with shapes=")
    return max(1 / float(scale.known), 1)


def sample(
    x: Tensor,
    axis: int,
    places: Tensor,
    mode: str,
    rounding: str = "floor",
    cubic: float = -0.75,
    exclude_outside: bool = False,
    stretch: float = 1,
) -> Tensor:
    """`x` at fractional `places` along `axis`. `stretch` widens the filter. Edges repeat unless excluded."""
    last = x.shape[axis] - 1

    def read(positions: Tensor) -> Tensor:
        return gather(x, t.clip(t.cast(positions, t.INT), 0, last), axis, wrap=False)

    if mode == "nearest" and rounding in _ROUNDINGS:
        return read(_ROUNDINGS[rounding](places))
    if mode not in ("linear", "cubic"):
        raise UnsupportedError(
            f"resizing in mode {mode!r} with rounding {rounding!r} is not supported; use linear, cubic, "
            f"or nearest with one of {list(_ROUNDINGS)}"
        )
    reach = math.ceil((1 if mode == "linear" else 2) * stretch)
    places = t.promote(places, t.floating(x))[0]
    taps = [t.floor(places) + offset for offset in range(1 - reach, reach + 1)]
    distances = [abs(tap - places) / stretch for tap in taps]
    weights = [t.relu(1 - d) if mode == "linear" else _cubic_weight(d, cubic) for d in distances]
    if exclude_outside:
        weights = [t.where((tap >= 0) & (tap <= last), weight, 0) for tap, weight in zip(taps, weights)]
    if exclude_outside or stretch != 1:
        total = sum(weights[1:], weights[0])
        weights = [weight / total for weight in weights]
    along = replaced((1,) * x.ndim, axis, *places.shape)
    terms = [read(tap) * t.reshape(weight, along) for tap, weight in zip(taps, weights)]
    if exclude_outside or stretch != 1:  # a NaN beyond the filter's reach stays there
        terms = [t.where(t.reshape(weight, along) == 0, 0, term) for weight, term in zip(weights, terms)]
    return sum(terms[1:], terms[0])


def _scaled_places(coordinates: str, places: Tensor, size: Dim, length: Dim, scale: Tensor) -> Tensor:
    middles = rounded_quotient(places + 0.5, scale)
    match coordinates:
        case "half_pixel":
            return rounded_sum(middles, -0.5)
        case "pytorch_half_pixel":
            return t.where(t.as_tensor(length) > 1, rounded_sum(middles, -0.5), 0)
        case "half_pixel_symmetric":
            share = rounded_quotient(length, rounded_product(scale, size))
            offset = rounded_product(size, 0.5 * (1 - share))
            return t.in_double(lambda a, b, c: a + b / c - 0.5, offset, places + 0.5, scale)
        case "tf_half_pixel_for_nn":
            return middles
        case "asymmetric":
            return rounded_quotient(places, scale)
        case "align_corners":
            return rounded_quotient(rounded_product(places, size - 1), t.maximum(length - 1, 1))
    raise UnsupportedError(f"resizing with {coordinates!r} coordinates is not supported; use half_pixel")


def _stepped_places(coordinates: str, mode: str, places: Tensor, size: Dim, length: Dim) -> Tensor:
    ends: tuple[Operand, Operand] = (size, length)
    if coordinates == "align_corners":
        ends = (size - 1, t.maximum(length - 1, 1))
    if coordinates != "half_pixel":
        places = rounded_product(places, rounded_quotient(*ends))
        rounds = mode == "nearest" and coordinates == "align_corners"
        return t.floor(places) + (places >= t.floor(places) + 0.5) if rounds else places
    middles = rounded_product(places + 0.5, rounded_quotient(*ends))
    return t.floor(middles) if mode == "nearest" else rounded_sum(middles, -0.5)


def _cubic_weight(d: Tensor, a: float) -> Tensor:
    """Keys' kernel at distance `d`."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return t.where(d <= 1, near, t.where(d < 2, far, 0))
