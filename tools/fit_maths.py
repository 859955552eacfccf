"""Fit the coefficients of the vector maths functions.

    python tools/fit_maths.py > src/rnnc/_backends/cpu/codegen/coefficients.py

Each fit is a near-minimax one: weighted least squares on Chebyshev points, where every round moves weight to
the points with the largest error (Lawson's iteration).
"""

import math

import mpmath
import numpy as np

POINTS = 2000
ROUNDS = 400
TANH_LIMIT = 8.5  # from these on, the functions are within two units in the last place of 1
ERF_LIMIT = 3.875
ERFC_CENTRE = 3.0
ERFC_LIMIT = 27.5  # from here on, erfc is below the least double
HALF_LN2 = 0.3467  # a little over, as the reduction rounds


def nodes(low, high):
    angles = np.pi * (np.arange(POINTS) + 0.5) / POINTS
    return (low + high) / 2 - (high - low) / 2 * np.cos(angles)


def fit(z, wanted, weight, top, bottom=0, constant=None):
    """Minimise max |weight * (P(z) / Q(z) - wanted)|, with Q(0) = 1 and, if given, P(0) = constant.

    Returns the coefficients of P and of Q, lowest first, and that error.
    """
    fixed = [] if constant is None else [constant]
    columns = [z**power for power in range(len(fixed), top + 1)]
    columns += [-wanted * z**power for power in range(1, bottom + 1)]
    matrix = np.stack(columns, axis=1)
    emphasis, denominator = np.ones_like(z), np.ones_like(z)
    best = (None, None, np.inf)
    for _ in range(ROUNDS):
        rows = np.sqrt(emphasis) * weight / denominator
        system = matrix * rows[:, None]
        norms = np.linalg.norm(system, axis=0)
        solution = np.linalg.lstsq(system / norms, (wanted - sum(fixed)) * rows, rcond=None)[0] / norms
        split = len(solution) - bottom
        p, q = [*fixed, *solution[:split]], [1.0, *solution[split:]]
        denominator = np.polyval(q[::-1], z)
        error = np.abs(weight * (np.polyval(p[::-1], z) / denominator - wanted))
        if error.max() < best[2]:
            best = (p, q, error.max())
        emphasis *= error / error.max() + 1e-3
        emphasis /= emphasis.max()
    return best


def fit_odd(function, limit, top, bottom=0, constant=None):
    """function(x) = x P(x^2) / Q(x^2), for the least relative error up to `limit`."""
    x = nodes(0, limit)
    wanted = function(x) / x
    return fit(x * x, wanted, 1 / wanted, top, bottom, constant)


def fit_remainder(function, low, high, leading, degree):
    """function(x) = x + leading(x) P(x), for the least relative error."""
    x = nodes(low, high)
    return fit(x, (function(x) - x) / leading(x), np.abs(leading(x) / function(x)), degree)


def turns_per_radian(pieces, bits):
    """The digits of 1 / 2 pi in base 2^bits."""
    with mpmath.workprec(pieces * bits + 64):
        return [int(mpmath.ldexp(0.5 / mpmath.pi, bits * (k + 1))) % (1 << bits) for k in range(pieces)]


def fit_erfc(terms):
    """For doubles, by Chebyshev interpolation in many digits."""

    def scaled(t):
        x = ERFC_CENTRE * (1 + t) / (1 - t)
        return mpmath.erfc(x) * mpmath.exp(x * x) * (x + ERFC_CENTRE)

    with mpmath.workprec(200):
        end = (ERFC_LIMIT - ERFC_CENTRE) / (ERFC_LIMIT + ERFC_CENTRE)
        p, error = mpmath.chebyfit(scaled, [-1, end], terms, error=True)
        return [float(value) for value in reversed(p)], [1.0], float(error / scaled(mpmath.mpf(end)))


def show_tuple(name, values):
    print(f"{name} = (", *(f"    {value!s}," for value in values), ")", sep="\n")


def show(name, form, result, precision=np.float32):
    p, q, error = result
    print(f"\n# {form}; relative error {error:.1e} before rounding")
    for label, coefficients in [(f"{name}_P", p), (f"{name}_Q", q)] if len(q) > 1 else [(name, p)]:
        show_tuple(label, map(precision, coefficients))


def main():
    print('"""Polynomials, lowest power first. Written by tools/fit_maths.py: change that, not this."""')
    print(f"\nTANH_LIMIT = {TANH_LIMIT}\nERF_LIMIT = {ERF_LIMIT}")
    show("TANH", "tanh(x) = x P(x^2) / Q(x^2)", fit_odd(np.tanh, TANH_LIMIT, 4, 4, 1.0))
    show("ERF", "erf(x) = x P(x^2) / Q(x^2)", fit_odd(np.vectorize(math.erf), ERF_LIMIT, 5, 5))
    show("HALF_TANH", "tanh(r/2) = r P(r^2) / Q(r^2)", fit_odd(lambda r: np.tanh(r / 2), HALF_LN2, 1, 1, 0.5))
    show("EXPM1", "expm1(r) = r + r^2 P(r)", fit_remainder(np.expm1, -HALF_LN2, HALF_LN2, np.square, 4))
    show("LOG1P", "log1p(f) = f + f^2 P(f)", fit_remainder(np.log1p, 0.5**0.5 - 1, 2**0.5 - 1, np.square, 8))
    show("FRACTION_LOG1P", "log1p(f) = f + f^2 P(f) from 0 to 1", fit_remainder(np.log1p, 0, 1, np.square, 8))
    show("ATAN", "atan(x) = x P(x^2)", fit_odd(np.arctan, 1, 8, constant=1.0))
    sine = fit_odd(lambda t: np.sin(2 * np.pi * t), 0.25, 5, constant=2 * np.pi)
    show("SINE", "sin(2 pi t) = t P(t^2)", sine, np.float64)
    print("\n# These add up to 1 / 2 pi")
    digits = enumerate(turns_per_radian(7, 28), 1)
    show_tuple("TURNS_PER_RADIAN", (math.ldexp(digit, -28 * place) for place, digit in digits))
    print("\n# The digits of 1 / 2 pi in base 2^26, as far as the largest double needs them")
    show_tuple("TURN_DIGITS", turns_per_radian(45, 26))
    print(f"\nERFC_CENTRE = {ERFC_CENTRE}\nERFC_LIMIT = {ERFC_LIMIT}")
    show(
        "ERFC", "erfc(x) = exp(-x^2) P((x - centre) / (x + centre)) / (x + centre)", fit_erfc(25), np.float64
    )


if __name__ == "__main__":
    main()
