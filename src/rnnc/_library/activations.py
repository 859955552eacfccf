"""Activation functions."""

import math
from collections.abc import Callable
from typing import TypeAlias

from rnnc import _trace as t
from rnnc._trace import Operand, Tensor


def leaky_relu(x: Tensor, slope: Operand) -> Tensor:
    return t.where(x < 0, x * slope, x)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return t.where(x < 0, alpha * t.expm1(x), x)


def hard_sigmoid(x: Tensor, slope: float, offset: float = 0.5) -> Tensor:
    return t.clip(x * slope + offset, 0, 1)


def softplus(x: Tensor) -> Tensor:
    return t.relu(x) + t.log1p(t.exp(t.where(x > 0, -x, x)))  # with abs, the slope at 0 would be 0


def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    if approximate:
        return x * t.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * (1 + t.erf(x * math.sqrt(0.5)))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    def body(x: Tensor, axis: int) -> list[Tensor]:
        powers = t.exp(x - t.max(x, axis, keepdims=True))
        return [powers * (1 / t.sum(powers, axis, keepdims=True))]

    return t.composite("softmax", body, {"x": x}, axis=t.axis_of(axis, x.ndim))[0]


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    def body(x: Tensor, axis: int) -> list[Tensor]:
        shifted = x - t.max(x, axis, keepdims=True)
        return [shifted - t.log(t.sum(t.exp(shifted), axis, keepdims=True))]

    return t.composite("log_softmax", body, {"x": x}, axis=t.axis_of(axis, x.ndim))[0]


# A name in `_BY_NAME` and its parameters, as in ("hard_sigmoid", 0.2, 0.5). Cells record these as attributes.
Activation: TypeAlias = tuple[str, *tuple[float, ...]]

_BY_NAME: dict[str, Callable[..., Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": t.sigmoid,
    "tanh": t.tanh,
    "relu": t.relu,
    "affine": lambda x, scale, offset: x * scale + offset,
    "leaky_relu": leaky_relu,
    "thresholded_relu": lambda x, threshold: t.where(x <= threshold, 0, x),
    "scaled_tanh": lambda x, outer, inner: outer * t.tanh(inner * x),
    "hard_sigmoid": hard_sigmoid,
    "elu": elu,
    "softsign": softsign,
    "softplus": softplus,
}


# One step of a cell also takes any function, which a named layer could not record.
AnyActivation: TypeAlias = Activation | Callable[[Tensor], Tensor]


def activate(activation: AnyActivation, x: Tensor) -> Tensor:
    return activation(x) if callable(activation) else _BY_NAME[activation[0]](x, *activation[1:])
