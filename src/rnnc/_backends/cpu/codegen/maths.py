"""Elementary functions on vectors of floats, as LLVM text that calls no library.

Only correctly rounded operations are used, so a result does not depend on the number of lanes.
"""

import math

from rnnc._backends.cpu.codegen import coefficients, doubles
from rnnc._backends.cpu.codegen.vectors import Recipe, Vector

_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 2**15) / 2**15  # short enough that its product with any exponent is exact
_LN2_LOW = _LN2 - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which lands in the low bits of the sum
_MANTISSA_BITS = 23
_BIAS = 127
_EXPONENT_BITS = 0x7F800000
_LARGEST_HALF = 65504
_SQRT_HALF_BITS = 0x3F3504F3
_SMALLEST_NORMAL = 2.0**-126


def _tanh(x: Vector) -> Vector:
    """Only the square is limited. Past the limit, the quotient grows with x, and is clamped to exactly 1."""
    p, q = coefficients.TANH_P, coefficients.TANH_Q
    z = (x * x).at_most(coefficients.TANH_LIMIT**2)
    z2 = z * z
    # Estrin's scheme, with x multiplied in early, so that both sides reach the division together.
    upper_p = z2.times_plus(p[4], z.polynomial(p[2:4]))
    upper_q = z2.times_plus(q[4], z.polynomial(q[2:4]))
    numerator = upper_p.times_plus(x * z2, x * z.polynomial(p[:2]))
    denominator = upper_q.times_plus(z2, z.polynomial(q[:2]))
    return _within_one(numerator / denominator)


def _erf(x: Vector) -> Vector:
    """Saturates as tanh does."""
    z = (x * x).at_most(coefficients.ERF_LIMIT**2)
    return _within_one(x * z.polynomial(coefficients.ERF_P) / z.polynomial(coefficients.ERF_Q))


def _within_one(x: Vector) -> Vector:
    """Clamps to [-1, 1]. In the other order, LLVM would emit a slower comparison and blend."""
    return x.at_most(1).at_least(-1)


def _sigmoid(x: Vector) -> Vector:
    """1 / (1 + 2^n exp(-r)), where x = r - n ln 2.

    With tanh(r/2) = odd / even, exp(-r) = (even - odd) / (even + odd), so one division serves for both.
    """
    x = x.clamp(-128 * _LN2, 127 * _LN2)  # at these ends, the bits of 2^n spell infinity and zero
    rounded = x.times_plus(-1 / _LN2, _ROUNDER + _BIAS)
    scale = (rounded.cast("bitcast", "i32") << _MANTISSA_BITS).cast("bitcast", "float")
    n = rounded - (_ROUNDER + _BIAS)
    if x.body.target.fuses_multiply_add:
        r = n.times_plus(_LN2, x)  # ln 2 is so near a float that one step costs only 2e-9 n
    else:
        r = n.times_plus(_LN2_LOW, n.times_plus(_LN2_HIGH, x))
    square = r * r
    odd_over_r = square.polynomial(coefficients.HALF_TANH_P)
    even = square.polynomial(coefficients.HALF_TANH_Q)
    rising = r.times_plus(odd_over_r, even)
    falling = (-r).times_plus(odd_over_r, even)
    return rising / scale.times_plus(falling, rising)


def _split_exponential(x: Vector, bias: int = 2 * _BIAS) -> tuple[Vector, Vector]:
    """With exp(x) = 2^n (1 + q) for a small q: an integer whose low 22 bits hold n + bias, and q."""
    rounded = x.times_plus(1 / _LN2, _ROUNDER + bias)
    n = rounded - (_ROUNDER + bias)
    r = n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x))
    p, z = coefficients.EXPM1, r * r
    upper = z.times_plus(p[4], r.polynomial(p[2:4]))  # Estrin's scheme takes no more operations here
    q = z.times_plus(z.times_plus(upper, r.polynomial(p[:2])), r)
    # From the bits, because converting NaN to an integer would make the whole result undefined.
    return rounded.cast("bitcast", "i32"), q


def _power_of_two(exponent: Vector) -> Vector:
    return ((exponent + _BIAS) << _MANTISSA_BITS).cast("bitcast", "float")


def _exp(x: Vector) -> Vector:
    """2^n is applied in two halves, so that overflow and underflow happen just where they should."""
    bits, q = _split_exponential(x.clamp(-105, 89))
    half = bits >> 1 << _MANTISSA_BITS  # the shift drops all but the biased exponent
    scale, rest = (part.cast("bitcast", "float") for part in (half, (bits << _MANTISSA_BITS) - half))
    return q.times_plus(scale, scale) * rest


def _exp_of_negative(x: Vector) -> Vector:
    """It cannot overflow, so 2^n is applied at once. At the limit, the bits of 2^n spell zero."""
    bits, q = _split_exponential(x.at_least(-_BIAS * _LN2), _BIAS)
    scale = (bits << _MANTISSA_BITS).cast("bitcast", "float")
    return q.times_plus(scale, scale)


def _expm1(x: Vector) -> Vector:
    bits, q = _split_exponential(x.clamp(-20, 89))
    n = bits - x.like(_ROUNDER + 2 * _BIAS).cast("bitcast", "i32")
    finite = n.intrinsic("smin", _BIAS)
    scale = _power_of_two(finite)
    return (q.times_plus(scale, scale - 1) * _power_of_two(n - finite)).intrinsic("copysign", x)


def _log_of_normal(x: Vector, addend: Vector) -> Vector:
    """log(x) + addend, from x = 2^n (1 + f) with 1 + f between the roots of a half and of two."""
    bits = x.cast("bitcast", "i32")
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    f = (bits - (exponent << _MANTISSA_BITS)).cast("bitcast", "float") - 1
    n = exponent.cast("sitofp", "float")
    small = (f * f).times_plus(f.polynomial(coefficients.LOG1P), n.times_plus(_LN2_LOW, addend))
    return n.times_plus(_LN2_HIGH, small + f)


def _log(x: Vector) -> Vector:
    denormal = x.compare("olt", _SMALLEST_NORMAL)
    normal = x.replace(denormal, x * 2.0**_MANTISSA_BITS)
    addend = x.like(0).replace(denormal, -_MANTISSA_BITS * _LN2)
    return doubles.with_ends_of_log(_log_of_normal(normal, addend), x)


def _log1p(x: Vector) -> Vector:
    total = x + 1
    lost = x - (total - 1)
    return doubles.with_ends_of_log(_log_of_normal(total, lost / total).intrinsic("copysign", x), total)


def _log1p_of_fraction(x: Vector) -> Vector:
    """For x from 0 to 1."""
    return (x * x).times_plus(x.polynomial(coefficients.FRACTION_LOG1P), x)


def _atan(x: Vector) -> Vector:
    size = abs(x)
    t = size.at_most(1) / size.at_least(1)
    z = t * t
    angle = (t * z).times_plus(z.polynomial(coefficients.ATAN[1:]), t)
    return angle.replace(size.compare("ogt", 1), math.pi / 2 - angle).intrinsic("copysign", x)


def _turns(x: Vector) -> Vector:
    """|x| / 2 pi less the nearest integer, as doubles, right for every float.

    A float times a piece of 1 / 2 pi is exact in a double, so whole turns drop out with no rounding.
    """
    wide = _wide(abs(x))
    turns = wide.like(0)
    for piece in coefficients.TURNS_PER_RADIAN:
        turns = wide.times_plus(piece, turns)
        turns = turns - turns.intrinsic("roundeven")
    return turns


def _sine_of_turns(t: Vector) -> Vector:
    """For at most a quarter of a turn either way."""
    return (t * (t * t).polynomial(coefficients.SINE)).cast("fptrunc", "float")


def _sin(x: Vector) -> Vector:
    turns = _turns(x)
    mirrored = turns.like(0.5).intrinsic("copysign", turns) - turns
    folded = turns.replace(abs(turns).compare("ogt", 0.25), mirrored)
    return _sine_of_turns(folded) * x.like(1).intrinsic("copysign", x)


def _cos(x: Vector) -> Vector:
    return _sine_of_turns(0.25 - abs(_turns(x)))


def _round_half(x: Vector) -> Vector:
    """A sum with 2^13 times the leading bit keeps 11 bits. Below 2^-14, a half has a fixed last place."""
    size = abs(x)
    leading = (size.clamp(2.0**-14, 2.0**16).cast("bitcast", "i32") & _EXPONENT_BITS).cast("bitcast", "float")
    rounded = (size + leading * 2.0**13) - leading * 2.0**13
    return rounded.replace(rounded.compare("ogt", _LARGEST_HALF), math.inf).intrinsic("copysign", x)


def _round_bfloat(x: Vector) -> Vector:
    bits = x.cast("bitcast", "i32")
    rounded = (bits + (bits >> 16 & 1) + 0x7FFF) & -0x10000
    return rounded.cast("bitcast", "float").replace(x.compare("uno", x), x)


def _wide(x: Vector) -> Vector:
    return x.cast("fpext", "double")


RECIPES: dict[str, Recipe] = {
    "round_half": _round_half,
    "round_bfloat": _round_bfloat,
    "erfc": lambda x: doubles.erfc(_wide(x)).cast("fptrunc", "float"),
    "pow": lambda x, y: doubles.rough_power(_wide(x), _wide(y)).cast("fptrunc", "float"),
    "fmod": lambda x, y: doubles.fmod(_wide(x), _wide(y), digits=24).cast("fptrunc", "float"),
    "exp": _exp,
    "exp_of_negative": _exp_of_negative,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log1p_of_fraction": _log1p_of_fraction,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "erf": _erf,
    "sin": _sin,
    "cos": _cos,
    "atan": _atan,
}
