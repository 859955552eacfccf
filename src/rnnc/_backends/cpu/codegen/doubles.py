"""Elementary functions on vectors of doubles. Most are Taylor series on a short range.

A *pair* is a value and the small rest that its rounding lost, which together hold about 100 bits.
"""

import math
from typing import TypeAlias

from rnnc._backends.cpu.codegen import coefficients
from rnnc._backends.cpu.codegen.vectors import Recipe, Vector

Pair: TypeAlias = tuple[Vector, Vector]

_LN2_HIGH = round(math.log(2) * 2**32) / 2**32  # short enough that its product with any exponent is exact
_LN2_LOW = -4.2009150726810846e-11
_ROUNDER = 1.5 * 2**52  # adding it rounds to an integer, which lands in the low bits of the sum
_MANTISSA_BITS = 52
_BIAS = 1023
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_SMALLEST_NORMAL = 2.0**-1022
_DIGIT_BITS = 26  # of `coefficients.TURN_DIGITS`; a digit times half of a double is exact
_DIGITS_USED = 7

_EXPM1 = [1 / math.factorial(k) for k in range(2, 14)]
_ATANH = [2 / (2 * k + 1) for k in range(1, 12)]
_ATAN = [(-1) ** k / (2 * k + 1) for k in range(1, 21)]
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 11)]
_ERF = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(13)]


def _bits(x: Vector) -> Vector:
    return x.cast("bitcast", "i64")


def _double(bits: Vector) -> Vector:
    return bits.cast("bitcast", "double")


def _power_of_two(exponent: Vector) -> Vector:
    return _double((exponent + _BIAS) << _MANTISSA_BITS)


def _times_power_of_two(x: Vector, exponent: Vector) -> Vector:
    """In two halves, so that overflow and underflow happen just where they should."""
    half = exponent >> 1
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def _halves(x: Vector) -> Pair:
    """The upper 26 bits and the lower 27."""
    high = _double(_bits(x) & -(1 << 27))
    return high, x - high


def _exact_sum(a: Vector, b: Vector) -> Pair:
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


def _exact_product(a: Vector, b: Vector) -> Pair:
    product = a * b
    if a.body.target.fuses_multiply_add:
        return product, a.times_plus(b, -product)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _split_exponential(x: Vector, rest: Vector | None = None) -> tuple[Vector, Vector]:
    """An integer n and a small q with exp(x + rest) = 2^n (1 + q)."""
    rounded = x.times_plus(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x))
    r = r if rest is None else r + rest
    return _bits(rounded) - _bits(x.like(_ROUNDER)), (r * r).times_plus(r.polynomial(_EXPM1), r)


def _exp(x: Vector, rest: Vector | None = None) -> Vector:
    limited = x.clamp(-750, 710)
    rest = None if rest is None else rest.replace(limited.compare("une", x), 0)
    n, q = _split_exponential(limited, rest)
    return _times_power_of_two(q + 1, n)


def _expm1(x: Vector) -> Vector:
    n, q = _split_exponential(x.clamp(-40, 710))
    finite = n.intrinsic("smin", _BIAS)
    scale = _power_of_two(finite)
    return (q.times_plus(scale, scale - 1) * _power_of_two(n - finite)).intrinsic("copysign", x)


def _tanh(x: Vector) -> Vector:
    grown = _expm1((abs(x) * 2).at_most(40))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _sigmoid(x: Vector) -> Vector:
    small = _exp(-abs(x))
    return small.replace(x.compare("ogt", 0), 1) / (small + 1)


def _normalised(x: Vector) -> tuple[Vector, Vector]:
    """A normal number, and the exponent that a denormal `x` was raised by to give it."""
    denormal = x.compare("olt", _SMALLEST_NORMAL)
    return x.replace(denormal, x * 2.0**_MANTISSA_BITS), _bits(x.like(0)).replace(denormal, _MANTISSA_BITS)


def _log_pair(x: Vector) -> Pair:
    """With x = 2^n (1 + f) and s = f / (2 + f), the logarithm is n ln 2 + 2 atanh(s)."""
    normal, raised = _normalised(x)
    exponent = (_bits(normal) - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    f = _double(_bits(normal) - (exponent << _MANTISSA_BITS)) - 1
    n = (exponent - raised).cast("trunc", "i32").cast("sitofp", "double")
    divisor, divisor_rest = _exact_sum(f.like(2), f)
    s = f / divisor
    product, product_rest = _exact_product(s, divisor)
    s_rest = (((f - product) - product_rest) - s * divisor_rest) / divisor
    square = s * s
    series = (s * square).times_plus(square.polynomial(_ATANH), s_rest * square.times_plus(2, 2))
    total, rest = _exact_sum(n * _LN2_HIGH, s * 2)
    total, more = _exact_sum(total, series)
    total, rest = _exact_sum(total, n.times_plus(_LN2_LOW, rest + more))
    return with_ends_of_log(total, x), rest


def with_ends_of_log(result: Vector, x: Vector) -> Vector:
    result = result.replace(x.compare("oeq", math.inf), math.inf)
    result = result.replace(x.compare("oeq", 0), -math.inf)
    return result.replace(x.compare("ult", 0), math.nan)


def _log1p(x: Vector) -> Vector:
    total, lost = _exact_sum(x.like(1), x)
    log, rest = _log_pair(total)
    return with_ends_of_log((log + (rest + lost / total)).intrinsic("copysign", x), total)


def _power(x: Vector, y: Vector) -> Vector:
    log, log_rest = _log_pair(abs(x))
    product, rest = _exact_product(y, log)
    return _signed_power(_exp(product, y.times_plus(log_rest, rest)), x, y)


def rough_power(x: Vector, y: Vector) -> Vector:
    """To about 45 bits, which is plenty for floats."""
    return _signed_power(_exp(y * _log_pair(abs(x))[0]), x, y)


def _signed_power(magnitude: Vector, x: Vector, y: Vector) -> Vector:
    """From exp(y log |x|), with the special cases of C's pow."""
    magnitude = magnitude.replace(abs(x).compare("oeq", 1), 1)
    is_whole = y.intrinsic("floor").compare("oeq", y)
    is_odd = is_whole & (y * 0.5).intrinsic("floor").compare("one", y * 0.5)
    result = magnitude.replace(is_odd, magnitude.intrinsic("copysign", x))
    is_complex = x.compare("olt", 0) & x.compare("ogt", -math.inf) & y.intrinsic("floor").compare("une", y)
    return result.replace(is_complex, math.nan).replace(y.compare("oeq", 0), 1)


def fmod(x: Vector, y: Vector, digits: int = 53) -> Vector:
    """Long division of the mantissas, as integers of `digits` bits, which is exact."""

    def parts(value: Vector) -> tuple[Vector, Vector]:
        normal, raised = _normalised(value)
        mantissa = _bits(normal) & (1 << _MANTISSA_BITS) - 1 | 1 << _MANTISSA_BITS
        return mantissa >> 53 - digits, (_bits(normal) >> _MANTISSA_BITS) - raised

    (dividend, high), (divisor, low) = parts(abs(x)), parts(abs(y))
    is_undefined = abs(x).compare("ueq", math.inf) | y.compare("ueq", 0)

    def step(rest: Vector, places: Vector) -> tuple[Vector, Vector, Vector]:
        shift = places.intrinsic("smin", 64 - digits)
        return (places - shift).compare("sgt", 0), (rest << shift).binary("urem", divisor), places - shift

    rest, _ = x.body.repeat(step, dividend, (high - low).intrinsic("smax", 0).replace(is_undefined, 0))
    size = _times_power_of_two(rest.cast("sitofp", "double"), low - (_BIAS + digits - 1))
    return (
        size.intrinsic("copysign", x)
        .replace(abs(x).compare("olt", abs(y)), x)
        .replace(is_undefined, math.nan)
    )


def _erfc_of_size(size: Vector) -> Vector:
    x = size.at_most(coefficients.ERFC_LIMIT)
    divisor = x + coefficients.ERFC_CENTRE
    square, rest = _exact_product(x, x)
    return _exp(-square, -rest) * (
        ((x - coefficients.ERFC_CENTRE) / divisor).polynomial(coefficients.ERFC) / divisor
    )


def erfc(x: Vector) -> Vector:
    tail = _erfc_of_size(abs(x))
    return tail.replace(x.compare("olt", 0), 2 - tail).replace(abs(x).compare("olt", 0.5), 1 - _small_erf(x))


def _small_erf(x: Vector) -> Vector:
    return x * (x * x).polynomial(_ERF)


def _erf(x: Vector) -> Vector:
    large = (1 - _erfc_of_size(abs(x))).intrinsic("copysign", x)
    return large.replace(abs(x).compare("olt", 0.5), _small_erf(x))


def _atan(x: Vector) -> Vector:
    """The angle is taken from the nearest of 0, an eighth and a quarter of a turn."""
    size = abs(x)
    is_middle, is_large = (size.compare("ogt", math.sqrt(2) + side) for side in (-1, 1))
    above = size.replace(is_middle, size - 1).replace(is_large, -1)
    t = above / x.like(1).replace(is_middle, size + 1).replace(is_large, size)
    start = x.like(0).replace(is_middle, math.pi / 4).replace(is_large, math.pi / 2)
    return (start + (t * t * t).times_plus((t * t).polynomial(_ATAN), t)).intrinsic("copysign", x)


def _turns(x: Vector) -> Pair:
    """|x| / 2 pi less the nearest integer, right for every double.

    Digits of 1 / 2 pi whose products with x are whole numbers are skipped, and the other products are exact.
    """
    exponent = (_bits(abs(x)) >> _MANTISSA_BITS) - (_BIAS + _MANTISSA_BITS)  # of the last place
    skipped = exponent.intrinsic("smax", 0).binary("udiv", _DIGIT_BITS)
    halves = _halves(abs(x) * _power_of_two(skipped.binary("mul", -_DIGIT_BITS)))
    total = rest = x.like(0)
    for place, digit in enumerate(x.body.look_up(coefficients.TURN_DIGITS, skipped, _DIGITS_USED), 1):
        for half in halves:
            term = half * (digit * 2.0 ** (-_DIGIT_BITS * place))
            total, lost = _exact_sum(total, term - term.intrinsic("roundeven"))
            total, rest = total - total.intrinsic("roundeven"), rest + lost
    return total, rest


def _sine_of_turns(t: Vector) -> Vector:
    """For at most a quarter of a turn either way."""
    angle = t * math.tau
    return (angle * angle * angle).times_plus((angle * angle).polynomial(_SINE), angle).clamp(-1, 1)


def _sin(x: Vector) -> Vector:
    turns, rest = _turns(x)
    mirrored = (turns.like(0.5).intrinsic("copysign", turns) - turns) - rest
    folded = (turns + rest).replace(abs(turns).compare("ogt", 0.25), mirrored)
    return (_sine_of_turns(folded) * x.like(1).intrinsic("copysign", x)).replace(
        abs(x).compare("olt", 1e-9), x
    )


def _cos(x: Vector) -> Vector:
    turns, rest = _turns(x)
    result = _sine_of_turns((0.25 - abs(turns)) - rest * turns.like(1).intrinsic("copysign", turns))
    return result.replace(abs(x).compare("olt", 1e-9), 1)


RECIPES: dict[str, Recipe] = {
    "exp": lambda x: _exp(x),
    "expm1": _expm1,
    "log": lambda x: _log_pair(x)[0],
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "erf": _erf,
    "erfc": erfc,
    "sin": _sin,
    "cos": _cos,
    "atan": _atan,
    "pow": _power,
    "fmod": lambda x, y: fmod(x, y),
}
