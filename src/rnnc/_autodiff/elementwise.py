"""The derivatives of the elementwise functions."""

import math
from collections.abc import Callable

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._autodiff.tape import Site, Terms, rule
from rnnc._trace import Tensor
from rnnc._trace.tensor import unstretched

# The slope at x, where the function gives y.
_SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "abs": lambda x, y: t.sign(x),
    "sqrt": lambda x, y: 0.5 / y,
    "exp": lambda x, y: y,
    "expm1": lambda x, y: y + 1,
    "log": lambda x, y: 1 / x,
    "log1p": lambda x, y: 1 / (1 + x),
    "tanh": lambda x, y: 1 - y * y,
    "sigmoid": lambda x, y: y * (1 - y),
    "erf": lambda x, y: 2 / math.sqrt(math.pi) * t.exp(-x * x),
    "erfc": lambda x, y: -2 / math.sqrt(math.pi) * t.exp(-x * x),
    "sin": lambda x, y: t.cos(x),
    "cos": lambda x, y: -t.sin(x),
    "atan": lambda x, y: 1 / (1 + x * x),
}


def scaled(cotangent: Tensor, slope: Tensor) -> Tensor:
    """The product, which is zero for a cotangent of zero even where the slope is not finite."""
    return t.where(cotangent == 0, 0, cotangent * slope)


@rule(ops.Elementwise)
def _elementwise(site: Site, op: ops.Elementwise) -> Terms:
    g, y = site.cotangent, site.result
    a, b = site.operands[0], site.operands[-1]
    match op.function:
        case "add":
            return g, g
        case "sub":
            return g, -g
        case "neg":
            return [-g]
        case "mul":
            return [g * other if site.tape.is_finite(other) else scaled(g, other) for other in (b, a)]
        case "div":
            inverse = 1 / b
            return scaled(g, inverse), scaled(g, -y * inverse)
        case "max" | "min":
            return _extreme(g, y, a, b), _extreme(g, y, b, a)
        case "select":
            return None, t.where(a, g, 0), t.where(a, 0, g)
        case "floor" | "ceil" | "round":
            return [t.zeros(g.shape, g.dtype)]
        case "to_float" | "to_double" | "round_half" | "round_bfloat":
            return [t.cast(g, a.dtype)]
        case "fmod":
            return g, scaled(g, -t.round((a - y) / b))
        case "pow":  # at a base or an exponent of 0, the slopes are PyTorch's
            by_base, by_exponent = b * a ** (b - 1), y * t.log(a)
            first = scaled(g, t.where(b == 0, 0, by_base))
            return first, scaled(g, t.where((a == 0) & (b >= 0), 0, by_exponent))
    return [scaled(g, _SLOPES[op.function](a, y))]


def _extreme(g: Tensor, y: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """The gradient of max or min for `own`. A tie is split, but a constant wins it, so relu'(0) is 0."""
    if unstretched(other).known is not None:
        return t.where(y == other, 0, g)
    return t.where(y == own, t.where(y == other, 0.5 * g, g), 0)
