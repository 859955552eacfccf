"""Elementwise functions, activations, reductions and products."""

from collections.abc import Callable
from typing import Any, TypeAlias

from rnnc import _autodiff
from rnnc import _trace as t
from rnnc._library import activations, indexing, statistics
from rnnc._library import einsum as _einsum
from rnnc._trace import Tensor
from rnnc._trace.reductions import Axes
from rnnc._trace.tensor import copied

# A tensor, a number, a size, or anything that NumPy or PyTorch holds numbers in.
TensorLike: TypeAlias = Any


def floats(x: TensorLike, *beside: TensorLike) -> Tensor:
    """`x` as floats. It is float64 if it or anything `beside` it is a float64 tensor."""
    others = [y for y in beside if isinstance(y, Tensor)]
    return t.floating(t.promote(x, *others)[0])


def _elementwise(
    name: str, function: Callable[[Tensor], Tensor], text: str
) -> Callable[[TensorLike], Tensor]:
    def call(x: TensorLike) -> Tensor:
        return function(copied(x))

    call.__name__ = call.__qualname__ = name
    call.__doc__ = text
    return call


def _rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x) if x.dtype.is_float else x


abs = _elementwise("abs", Tensor.__abs__, "The magnitude.")
sign = _elementwise("sign", t.sign, "-1, 0 or 1.")
floor = _elementwise("floor", _rounding(t.floor), "Rounds down.")
ceil = _elementwise("ceil", _rounding(t.ceil), "Rounds up.")
round = _elementwise(
    "round", _rounding(t.round), "Rounds to the nearest whole number, and halves to the even one."
)
sqrt = _elementwise("sqrt", t.sqrt, "The square root.")
exp = _elementwise("exp", t.exp, "The exponential.")
expm1 = _elementwise("expm1", t.expm1, "exp(x) - 1, accurate near 0.")
log = _elementwise("log", t.log, "The natural logarithm.")
log1p = _elementwise("log1p", t.log1p, "log(1 + x), accurate near 0.")
sin = _elementwise("sin", t.sin, "The sine, of radians.")
cos = _elementwise("cos", t.cos, "The cosine, of radians.")
erf = _elementwise("erf", t.erf, "The error function.")
tanh = _elementwise("tanh", t.tanh, "The hyperbolic tangent.")
sigmoid = _elementwise("sigmoid", t.sigmoid, "1 / (1 + exp(-x)).")
relu = _elementwise("relu", t.relu, "maximum(x, 0).")
silu = _elementwise("silu", lambda x: x * t.sigmoid(x), "x * sigmoid(x).")
softplus = _elementwise("softplus", activations.softplus, "log(1 + exp(x)), without overflow.")
softsign = _elementwise("softsign", activations.softsign, "x / (1 + abs(x)).")


def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    """The larger of each pair."""
    return t.maximum(a, b)


def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    """The smaller of each pair."""
    return t.minimum(a, b)


def clip(x: TensorLike, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """Limits `x` from below, from above, or both."""
    return t.clip(copied(x), min, max)


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where the condition holds, and `b` elsewhere. Both are computed."""
    return t.where(copied(condition), a, b)


def leaky_relu(x: TensorLike, slope: TensorLike = 0.01) -> Tensor:
    """x * slope below 0, and x above."""
    return activations.leaky_relu(floats(x), slope)


def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """alpha * (exp(x) - 1) below 0, and x above."""
    return activations.elu(floats(x), alpha)


def gelu(x: TensorLike, *, approximate: bool = False) -> Tensor:
    """x times the normal distribution function; `approximate` takes the form with tanh."""
    return activations.gelu(floats(x), approximate not in (False, "none"))


def hard_sigmoid(x: TensorLike, slope: float) -> Tensor:
    """clip(x * slope + 0.5, 0, 1). PyTorch and Keras 3 have slope 1/6; Keras 2 and ONNX have 0.2."""
    return activations.hard_sigmoid(floats(x), slope)


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along an axis."""
    return activations.softmax(floats(x), axis)


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """log(softmax(x)), without underflow."""
    return activations.log_softmax(floats(x), axis)


def sum(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over some axes, or over all."""
    return t.sum(copied(x), axis, keepdims)


def prod(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product over some axes, or over all."""
    return t.reduce("mul", copied(x), axis, keepdims)


def mean(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over some axes, or over all."""
    return t.mean(copied(x), axis, keepdims)


def var(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean squared distance from the mean: it divides by n, as NumPy does."""
    return statistics.variance(floats(x), axis, keepdims)


def max(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest value over some axes, or over all."""
    return t.max(copied(x), axis, keepdims)


def min(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest value over some axes, or over all."""
    return t.min(copied(x), axis, keepdims)


def any(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some value is not zero."""
    return t.max(t.cast(copied(x), t.BOOL), axis, keepdims)


def all(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no value is zero."""
    return t.min(t.cast(copied(x), t.BOOL), axis, keepdims)


def logsumexp(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    return statistics.logsumexp(floats(x), axis, keepdims)


def argmax(x: TensorLike, axis: int, keepdims: bool = False) -> Tensor:
    """The first position of the largest value along an axis."""
    return indexing.argmax(copied(x), axis, keepdims)


def argmin(x: TensorLike, axis: int, keepdims: bool = False) -> Tensor:
    """The first position of the smallest value along an axis."""
    return indexing.argmin(copied(x), axis, keepdims)


def cumsum(x: TensorLike, axis: int) -> Tensor:
    """Running sums along an axis."""
    return indexing.cumsum(copied(x), axis)


def matmul(a: TensorLike, b: TensorLike) -> Tensor:
    """a @ b."""
    return t.matmul(a, b)


def einsum(equation: str, *operands: TensorLike) -> Tensor:
    """Einstein summation. The operands are multiplied from left to right."""
    return _einsum.einsum(equation, *(t.promote(*operands) if operands else ()))


def stop_gradient(x: Any) -> Tensor:
    """`x`, which training takes for a constant."""
    return _autodiff.stop_gradient(copied(x))
