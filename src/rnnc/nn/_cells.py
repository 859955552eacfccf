"""The library's cells. Their weights have the names, shapes and gate orders of PyTorch's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnc import tensor
from rnnc._errors import InputError
from rnnc.nn import _checks, _gates
from rnnc.nn._cell import Cell, State
from rnnc.nn._layers import step_input
from rnnc.nn._norms import LayerNorm
from rnnc.nn._parameter import Parameter, Uniform
from rnnc.tensor import Tensor


class _Gated(_gates.Gates, Cell):
    """A built-in cell. It unrolls as the library's named layer, which exporters know."""

    weight_ih: Parameter

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        if x.ndim != 2:
            raise InputError(f"a step takes [batch, features], not {x.type}; a sequence needs unroll")
        new = type(self)._one_step(step_input(x, self.weight_ih), *state, **self._operands(vars(self)))
        return new[0], new

    def _run_steps(self, x: Tensor, state: State, mask: Tensor | None, reverse: bool) -> tuple[Tensor, State]:
        if x.ndim != 3:
            raise InputError(f"its input needs axes for batch, time and features, but has {x.ndim}")
        x = step_input(x, self.weight_ih)
        y, *final = type(self)._all_steps(x, *state, **self._operands(vars(self)), mask=mask, reverse=reverse)
        return y, final


class RNNCell(_gates.RNNGates, _Gated):
    """h = activation(W x + R h + b). The state is [h]."""

    def __init__(self, hidden: int, *, activation: str = "tanh", bias: bool = True) -> None:
        super().__init__(_checks.count("hidden", hidden))
        self.activation = _gates.activation_name(activation)
        vars(self).update(_gates.make_weights(1, hidden, bias))


class GRUCell(_gates.GRUGates, _Gated):
    """Gates are ordered r z n, and z weights the old state. The state is [h].

    With `reset_after`, r scales R h + b, as in PyTorch and cuDNN; without, it scales h before the product.
    """

    def __init__(self, hidden: int, *, reset_after: bool = True, bias: bool = True) -> None:
        super().__init__(_checks.count("hidden", hidden))
        self.reset_after = reset_after
        vars(self).update(_gates.make_weights(3, hidden, bias))


class LSTMCell(_gates.LSTMGates, _Gated):
    """Gates are ordered i f g o. The state is [h, c].

    Args:
        hidden: The width of c.
        projection: The width of h, which is then multiplied by `weight_hr` before it is given and fed back.
        peepholes: Adds `weight_peep`, [3, hidden] for i, f and o. i and f see the old c, and o the new one.
        cell_clip: Bounds the stored c, as in TensorFlow.
        gate_clip: Bounds the sum that enters each gate, as ONNX's `clip` does.
        forget_bias: Added inside f's sigmoid at every step. It is no part of the stored biases.
        bias: Whether there are biases.
    """

    def __init__(
        self,
        hidden: int,
        *,
        projection: int | None = None,
        peepholes: bool = False,
        cell_clip: float | None = None,
        gate_clip: float | None = None,
        forget_bias: float = 0.0,
        bias: bool = True,
    ) -> None:
        hidden, projection = _checks.count("hidden", hidden), _checks.optional_count("projection", projection)
        super().__init__(projection or hidden, hidden)
        self.cell_clip = _checks.limit("cell_clip", cell_clip)
        self.gate_clip = _checks.limit("gate_clip", gate_clip)
        self.forget_bias = _checks.number("forget_bias", forget_bias)
        vars(self).update(_gates.make_weights(4, hidden, bias, projection))
        self.weight_peep = Parameter((3, hidden), Uniform(hidden)) if peepholes else None

    def _operands(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        operands = super()._operands(weights)
        if self.forget_bias:
            offsets = tensor.asarray(np.repeat([0.0, self.forget_bias, 0.0, 0.0], self.state_shapes[1]))
            operands["bias"] = offsets if operands["bias"] is None else operands["bias"] + offsets
        peepholes = None if self.weight_peep is None else self.weight_peep.reshape(-1)
        return {**operands, "peepholes": peepholes, "clip": self.gate_clip, "cell_clip": self.cell_clip}


class LayerNormLSTMCell(Cell):
    """The LSTM of Ba, Kiros and Hinton's "Layer Normalization". The state is [h, c].

    i, f, g, o = norm_ih(W x) + norm_hh(R h), and h = sigmoid(o) * tanh(norm_c(c)). The norms hold the biases.
    """

    weight_ih: Parameter
    weight_hh: Parameter

    def __init__(self, hidden: int, *, forget_bias: float = 0.0, eps: float = 1e-5) -> None:
        super().__init__(_checks.count("hidden", hidden), hidden)
        self.forget_bias = _checks.number("forget_bias", forget_bias)
        vars(self).update(_gates.make_weights(4, hidden, bias=False))
        self.norm_ih, self.norm_hh, self.norm_c = (LayerNorm(eps=eps) for _ in range(3))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, c = state
        given = self.norm_ih(step_input(x, self.weight_ih) @ self.weight_ih.T)
        i, f, g, o = tensor.split(given + self.norm_hh(h @ self.weight_hh.T), 4, axis=-1)
        c = tensor.sigmoid(f + self.forget_bias) * c + tensor.sigmoid(i) * tensor.tanh(g)
        h = tensor.sigmoid(o) * tensor.tanh(self.norm_c(c))
        return h, [h, c]
