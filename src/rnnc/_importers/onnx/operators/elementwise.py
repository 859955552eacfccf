"""Arithmetic, comparisons, activations and casts."""

import math
from collections.abc import Callable
from functools import reduce

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers import casts, scaled_sizes, sizes
from rnnc._importers.elementwise import UNARY
from rnnc._importers.onnx import values
from rnnc._importers.onnx.registry import operator
from rnnc._importers.onnx.scope import Call
from rnnc._importers.onnx.values import Typed, wrapped
from rnnc._importers.operators import choice
from rnnc._importers.symbolic import is_pure
from rnnc._ir import dims
from rnnc._library import activations
from rnnc._trace import Operand, Tensor

_UNARY: dict[str, Callable[[Typed], Tensor]] = {
    **UNARY,
    "Abs": lambda x: wrapped(abs(x), x.element),
    "BitwiseNot": lambda x: wrapped(~x, x.element),
    "Exp": t.exp,
    "Floor": t.floor,
    "HardSwish": lambda x: x * activations.hard_sigmoid(x, 1 / 6),
    "IsNaN": lambda x: x != x,
    "Mish": lambda x: x * t.tanh(activations.softplus(x)),
    "Neg": lambda x: wrapped(-x, x.element),
    "Not": lambda x: ~x,
    "Reciprocal": lambda x: 1 / x,
    "Round": t.round,
    "Sign": t.sign,
    "Softplus": activations.softplus,
    "com.microsoft.Gelu": lambda x: activations.gelu(x),
}

_BINARY: dict[str, Callable[[Typed, Typed], Tensor]] = {
    "Add": lambda a, b: wrapped(a + b, a.element),
    "And": lambda a, b: a & b,
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: a ^ b,
    "Div": lambda a, b: a / b if a.dtype.is_float else t.trunc_divide(a, b),
    "Equal": lambda a, b: a == b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Mul": lambda a, b: wrapped(a * b, a.element),
    "Or": lambda a, b: a | b,
    "PRelu": lambda x, slope: activations.leaky_relu(x, slope),
    "Sub": lambda a, b: wrapped(a - b, a.element),
    "Xor": lambda a, b: a ^ b,
    "com.microsoft.BiasGelu": lambda x, bias: activations.gelu(x + bias),
}

for _key, _function in (_UNARY | _BINARY).items():
    operator(_key)(_function)


@operator("Pow")
def power(base: Typed, exponent: Tensor) -> Tensor:
    is_mixed = base.dtype == t.INT and exponent.dtype.is_float
    return wrapped(t.power(t.cast(base, t.DOUBLE) if is_mixed else base, exponent), base.element)


@operator("Max")
def maximum(*operands: Tensor) -> Tensor:
    return reduce(t.maximum, operands)


@operator("Min")
def minimum(*operands: Tensor) -> Tensor:
    return reduce(t.minimum, operands)


@operator("Sum")
def total(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first)


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return total(*operands) / len(operands)


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return t.where(condition, a, b)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not fmod and a.dtype == t.INT and a.type.size == b.type.size == 1:
        size, divisor = sizes.scalar_of(a), sizes.scalar_of(b)
        if is_pure(size) and is_pure(divisor) and dims.at_least(divisor, 1):
            return t.full(t.broadcast_shapes(a.shape, b.shape), size % divisor)
    return t.fmod(a, b) if fmod else t.remainder(a, b)


@operator("BitShift")
def bit_shift(x: Typed, count: Tensor, *, direction: str) -> Tensor:
    bits = values.bits_of(x.element)
    inside, factor = (count >= 0) & (count < bits), t.power(2, count)
    if choice("direction", direction, "LEFT", "RIGHT") == "LEFT":
        return wrapped(t.where(inside, x * factor, 0), x.element)
    size = t.where(inside & (count < 63), t.trunc_divide(t.where(x < 0, ~x, x), factor), 0)
    return t.where(x < 0, ~size, size)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@operator("Clip")
def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    return t.clip(x, min, max)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return activations.leaky_relu(x, alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return t.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.elu(x, alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return t.relu(x) + t.minimum(alpha * t.expm1(x / alpha), 0)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319217681885, gamma: float = 1.05070102214813232) -> Tensor:
    return gamma * activations.elu(x, alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return activations.hard_sigmoid(x, alpha, beta)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * t.sigmoid(alpha * x)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return activations.gelu(x, choice("approximate", approximate, "none", "tanh") == "tanh")


@operator("Shrink")
def shrink(x: Typed, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return wrapped(t.where(x < -lambd, x + bias, t.where(x > lambd, x - bias, 0)), x.element)


@operator("Dropout", note="not in training mode")
def dropout(
    call: Call, x: Tensor, ratio: Operand | None = None, training: Tensor | None = None, *, seed: int = 0
) -> list[Tensor]:
    """At inference the ratio and the seed have no effect."""
    trains = training is not None and sizes.constant_of(training, "the training mode").any()
    if trains and (ratio is None or sizes.constant_of(t.as_tensor(ratio), "the ratio").any()):
        raise UnsupportedError("it is in training mode, and so random; export the model in eval mode")
    return [x, t.full(x.shape, True, t.BOOL if call.opset >= 10 else x.dtype)]


@operator("Cast", note="not to text or to floats of 8 bits or fewer")
def cast(x: Typed, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` act only on the narrow floats, which are refused."""
    dtype = values.dtype_of(to)
    if to == x.element:
        return x
    if dtype.is_float:
        if values.is_narrow(to):
            raise UnsupportedError(f"rounding to {values.name_of(to)} is not supported; export wider floats")
        y, name = x if dtype == t.DOUBLE else values.as_floats(x), values.name_of(to)
        return Typed(casts.cast(y, name) if name.endswith("16") else y, to)
    if dtype == t.BOOL or x.dtype == t.BOOL:
        return Typed(x, to)
    if x.dtype == t.INT:
        (low, high), (least, most) = values.limits(x.element), values.limits(to)
        if least <= low and high <= most:
            return Typed(x, to, x.floats)
    whole = scaled_sizes.truncated(x)
    return wrapped(x if whole is None else whole, to)


@operator("CastLike", note="as Cast")
def cast_like(x: Typed, other: Typed, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, to=other.element, saturate=saturate, round_mode=round_mode)
