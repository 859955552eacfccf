"""The CPU's fused LSTM and GRU operators. Their weights have the input's rows, then the state's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rnnc import _trace as t
from rnnc._importers import sizes
from rnnc._importers.tensorflow.registry import operator
from rnnc._importers.tensorflow.scope import Call
from rnnc._library import recurrent
from rnnc._library.recurrent import SIGMOID, TANH
from rnnc._trace import Tensor

_RESULTS = "i cs f o ci co h"
_H = 6


@dataclass(frozen=True)
class _Lstm:
    """In the library's layout."""

    weight: Tensor
    recurrent: Tensor
    bias: Tensor
    peepholes: Tensor | None
    cell_clip: float | None

    def step(self, x: Tensor, c: Tensor, h: Tensor) -> list[Tensor]:
        """All seven results. The gates are worked out again, for the rare model that reads them."""
        sums = x @ self.weight + self.bias + h @ self.recurrent
        new_h, new_c = recurrent.lstm_gates(
            sums, c, self.peepholes, (SIGMOID, TANH, TANH), None, self.cell_clip
        )
        i, f, g, o = t.split(sums, 4)
        if self.peepholes is not None:
            on_i, on_f, on_o = t.split(self.peepholes, 3)
            i, f, o = i + on_i * c, f + on_f * c, o + on_o * new_c
        return [t.sigmoid(i), new_c, t.sigmoid(f), t.sigmoid(o), t.tanh(g), t.tanh(new_c), new_h]


def _lstm_of(
    parameters: Sequence[Tensor], order: str, forget_bias: float, cell_clip: float, use_peephole: bool
) -> _Lstm:
    kernel, *peepholes, bias = parameters
    width = t.fix(bias.shape[0] // 4, "it is the width of the cell")
    kernel, bias = (
        t.concatenate([t.split(x, 4)[order.index(gate)] for gate in "ifgo"], -1) if order != "ifgo" else x
        for x in (kernel, bias)
    )
    weight, held = t.split(kernel, [kernel.shape[0] - width, width], 0)
    return _Lstm(
        weight,
        held,
        bias + np.repeat([0.0, forget_bias, 0.0, 0.0], width),
        peepholes=t.concatenate(peepholes) if use_peephole else None,
        cell_clip=cell_clip if cell_clip > 0 else None,
    )


@operator("LSTMBlockCell", results=_RESULTS)
def lstm_cell(
    x: Tensor,
    c: Tensor,
    h: Tensor,
    *parameters: Tensor,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> list[Tensor]:
    c, h = (t.with_shape(state, [x.shape[0], None], "a state has a row per sequence") for state in (c, h))
    return _lstm_of(parameters, "igfo", forget_bias, cell_clip, use_peephole).step(x, c, h)


@operator("BlockLSTM", results=_RESULTS)
def block_lstm(
    call: Call, *inputs: Tensor, forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False
) -> dict[int, Tensor]:
    return _over_time(call, _lstm_of(inputs[4:], "igfo", forget_bias, cell_clip, use_peephole), *inputs[:4])


@operator("BlockLSTMV2", results=_RESULTS)
def block_lstm_v2(
    call: Call, *inputs: Tensor, cell_clip: float = 0.0, use_peephole: bool = False
) -> dict[int, Tensor]:
    return _over_time(call, _lstm_of(inputs[4:], "ifgo", 0, cell_clip, use_peephole), *inputs[:4])


def _over_time(call: Call, cell: _Lstm, steps: Tensor, x: Tensor, c: Tensor, h: Tensor) -> dict[int, Tensor]:
    """Every result is zero from `steps` on."""
    ports = sorted(map(int, call.wanted))
    if ports == [_H]:
        parameters = cell.weight, cell.recurrent, cell.bias
        stacks = recurrent.lstm(x, h, c, *parameters, peepholes=cell.peepholes, cell_clip=cell.cell_clip)[:1]
    else:

        def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            results = cell.step(items[0], *state)
            return [results[1], results[_H]], [results[port] for port in ports]

        initial = [
            t.with_shape(state, [x.shape[1], None], "a state has a row per sequence") for state in (c, h)
        ]
        _, stacks = t.scan(step, initial, [x])
    if not sizes.is_all(steps, x.shape[0]):
        is_run = t.expand_dims(recurrent.length_mask(t.reshape(steps, [1]), x.shape[0]), -1)
        stacks = [t.where(is_run, y, 0) for y in stacks]
    return dict(zip(ports, stacks))


@operator("GRUBlockCell", results="r u c h")
def gru_cell(
    x: Tensor, h: Tensor, gates: Tensor, candidate: Tensor, gate_bias: Tensor, candidate_bias: Tensor
) -> list[Tensor]:
    """The gates are worked out again, for the rare model that reads them."""
    h = t.with_shape(h, [x.shape[0], candidate.shape[1]], "a state has a row per sequence")
    kernel, bias = t.concatenate([gates, candidate], 1), t.concatenate([gate_bias, candidate_bias])
    weight, held = t.split(kernel, [kernel.shape[0] - h.shape[1], h.shape[1]], 0)
    r, u = t.split(t.sigmoid(t.concatenate([x, h], 1) @ gates + gate_bias), 2)
    c = t.tanh(t.concatenate([x, r * h], 1) @ candidate + candidate_bias)
    return [r, u, c, *recurrent.gru_step(x, h, weight, held, bias, reset_after=False)]
