"""What the built-in cells share with the layers of the same kind: their weights, and how those are used."""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import add
from typing import Any, ClassVar

from rnnc._library import recurrent
from rnnc.nn import _checks
from rnnc.nn._parameter import Parameter, Uniform
from rnnc.tensor import Tensor


class Gates:
    """A mixin for one kind of recurrence. Its weights have PyTorch's names and shapes."""

    _gate_count: ClassVar[int]
    _one_step: ClassVar[Callable[..., list[Tensor]]]
    _all_steps: ClassVar[Callable[..., list[Tensor]]]

    def _operands(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of `_one_step` and `_all_steps`, from the weights of one layer and direction."""
        biases = [bias for name in ("bias_ih", "bias_hh") if (bias := weights.get(name)) is not None]
        return _matrices(weights) | {"bias": reduce(add, biases) if biases else None}


class RNNGates(Gates):
    _gate_count, _one_step, _all_steps = 1, recurrent.rnn_step, recurrent.rnn
    activation: str

    def _operands(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        return super()._operands(weights) | {"activation": (activation_name(self.activation),)}


class GRUGates(Gates):
    _gate_count, _one_step, _all_steps = 3, recurrent.gru_step, recurrent.gru
    reset_after: bool

    def _operands(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        biases = {"bias": weights.get("bias_ih"), "recurrent_bias": weights.get("bias_hh")}
        return _matrices(weights) | biases | {"reset_after": bool(self.reset_after)}


class LSTMGates(Gates):
    _gate_count, _one_step, _all_steps = 4, recurrent.lstm_step, recurrent.lstm

    def _operands(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        projection = weights.get("weight_hr")
        return super()._operands(weights) | {"projection": None if projection is None else projection.T}


def make_weights(gates: int, hidden: int, bias: bool, projection: int | None = None) -> dict[str, Parameter]:
    shapes: dict[str, tuple[int | None, ...]] = {
        "weight_ih": (gates * hidden, None),
        "weight_hh": (gates * hidden, projection or hidden),
    }
    if bias:
        shapes |= {"bias_ih": (gates * hidden,), "bias_hh": (gates * hidden,)}
    if projection:
        shapes["weight_hr"] = (projection, hidden)
    return {name: Parameter(shape, Uniform(hidden)) for name, shape in shapes.items()}


def activation_name(name: Any) -> str:
    return _checks.choice("activation", name, ("tanh", "relu", "sigmoid", "softsign", "identity"))


def _matrices(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {"weight": weights["weight_ih"].T, "recurrent": weights["weight_hh"].T}
