"""Resize, and the Upsample that it replaced."""

import math
from collections.abc import Sequence

from rnnc import _trace as t
from rnnc._errors import FormatError
from rnnc._importers import scaled_sizes, sizes
from rnnc._importers.onnx.registry import operator
from rnnc._importers.onnx.scope import Call
from rnnc._importers.operators import choice
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._library import resize as library
from rnnc._ops.rules import replaced
from rnnc._trace import Tensor


@operator("Upsample")
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    factors = sizes.constant_of(t.as_tensor(scales), "the scales").tolist()
    for axis, (size, scale) in enumerate(zip(x.shape, factors, strict=True)):
        rounding = "ceil" if scale < 1 else "floor"  # as ONNX Runtime; the specification does not say
        length, kind = _scaled(size, scale), mode.removeprefix("bi")
        x = library.resize(
            x, axis, length, mode=kind, coordinates="asymmetric", scale=scale, rounding=rounding
        )
    return x


@operator("Resize")
def resize(
    call: Call,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    shape: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if call.opset < 11 and roi is not None:  # the second input was the scales then
        return t.cast(upsample(x, roi, mode=mode), x.dtype)
    chosen = [t.axis_of(axis, x.ndim) for axis in (range(x.ndim) if axes is None else axes)]
    targets = _targets([x.shape[axis] for axis in chosen], scales, shape, keep_aspect_ratio_policy)
    y, outside = x, t.as_tensor(False)
    for index, (axis, (length, scale)) in enumerate(zip(chosen, targets, strict=True)):
        if coordinate_transformation_mode == "tf_crop_and_resize":
            choice("antialias, with a crop,", antialias, 0)
            crop = (0.0, 1.0) if roi is None else (roi[index], roi[len(chosen) + index])
            share = t.where(
                t.as_tensor(length) > 1,
                t.arange(length) * (crop[1] - crop[0]) / (length - 1),
                (crop[1] - crop[0]) / 2,
            )
            places = (crop[0] + share) * (x.shape[axis] - 1)
            y = library.sample(y, axis, places, mode, nearest_mode, cubic_coeff_a, bool(exclude_outside))
            missed = (places < 0) | (places > x.shape[axis] - 1)
            outside = outside | t.reshape(missed, replaced((1,) * x.ndim, axis, length))
        else:
            y = library.resize(
                y,
                axis,
                length,
                mode=mode,
                coordinates=coordinate_transformation_mode,
                scale=scale,
                rounding=nearest_mode,
                cubic=cubic_coeff_a,
                exclude_outside=bool(exclude_outside),
                antialias=bool(antialias),
            )
    y = t.cast(t.where(outside, extrapolation_value, y) if outside.ndim else y, x.dtype)
    factors = [scale or 1 for _, scale in targets]
    return _unless_same_shape(x, y) if min(factors) >= 1 and 1 < max(factors) < 2 else y


def _unless_same_shape(x: Tensor, y: Tensor) -> Tensor:
    """ONNX Runtime copies `x` where the scales are too small to add an element."""
    growths = [new - old for old, new in zip(x.shape, y.shape)]
    if any(dims.equal(growth, 0) is False for growth in growths):
        return y
    return t.where(t.as_tensor(sum(growths)) == 0, t.pad(x, [(0, growth) for growth in growths]), y)


def _targets(
    old: Sequence[Dim], scales: Tensor | None, shape: Tensor | None, policy: str
) -> list[tuple[Dim, float | None]]:
    """The new length of each axis, and its scale where that is not just the ratio of the lengths."""
    scales, shape = (None if x is None or x.type.size == 0 else x for x in (scales, shape))
    if scales is not None and shape is None:
        factors = sizes.constant_of(scales, "the scales").tolist()
        return [(_scaled(size, scale), scale) for size, scale in zip(old, factors, strict=True)]
    if scales is not None or shape is None:
        raise FormatError("it needs either scales or sizes")
    new = sizes.sizes_of(shape, "the sizes")
    if choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller") == "stretch":
        return [(length, None) for length in new]
    before, after = ([t.fix(size, "the aspect ratio is kept") for size in side] for side in (old, new))
    scale = (min if policy == "not_larger" else max)(a / b for a, b in zip(after, before))
    return [(math.floor(scale * size + 0.5), scale) for size in before]


def _scaled(size: Dim, scale: float) -> Dim:
    if not 2**-8 <= scale <= 2**16:
        raise FormatError(f"the scale {scale} is out of range")
    return scaled_sizes.scaled(size, scale)
