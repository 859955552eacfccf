"""LSTM, GRU and RNN: one layer in one direction, written with the same API as a user's cell.

x is [time, batch, inputs] and states are [batch, width]. `weight` is [inputs, gates * hidden] and
`recurrent` is [width, gates * hidden]. `mask` is [time, batch]: where it is false, the row keeps its
state and gives zeros. `clip` bounds the sum that enters each gate's activation.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from rnnc import _trace as t
from rnnc._ir.dims import Dim
from rnnc._library.activations import Activation, AnyActivation, activate
from rnnc._trace import Tensor

# `cell(x, *state)` gives the next state, whose first item is the output; or the output, and then the state.
Cell: TypeAlias = Callable[..., Sequence[Tensor]]

SIGMOID: Activation = ("sigmoid",)
TANH: Activation = ("tanh",)


def length_mask(lengths: Tensor, steps: Dim, shortest: int = 0) -> Tensor:
    """[steps, batch]: true at the first `lengths` steps of each row. A length out of range fails the call."""
    t.check_range(lengths, shortest, steps, "length")
    return t.expand_dims(t.arange(steps), 1) < lengths


def where_rows(live: Tensor, x: Tensor, otherwise: t.Operand) -> Tensor:
    """`where`, for a condition that covers the leading axes of `x`."""
    return t.where(t.expand_dims(live, *range(live.ndim, x.ndim)), x, otherwise)


def recur(cell: Cell, x: Tensor, state: Sequence[Tensor], mask: Tensor | None, reverse: bool) -> list[Tensor]:
    """Runs a cell over time. Gives its output at each step, and then its last state."""

    def step(old: list[Tensor], items: list[Tensor]) -> tuple[Sequence[Tensor], list[Tensor]]:
        results = cell(items[0], *old)
        y, new = results[0], results[-len(old) :]
        if mask is None:
            return new, [y]
        return [where_rows(items[1], a, b) for a, b in zip(new, old)], [where_rows(items[1], y, 0)]

    final, (y,) = t.scan(step, state, [x] if mask is None else [x, mask], reverse=reverse)
    return [y, *final]


def lstm(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    *,
    peepholes: Tensor | None = None,
    projection: Tensor | None = None,
    mask: Tensor | None = None,
    reverse: bool = False,
    activations: Sequence[Activation] = (SIGMOID, TANH, TANH),
    clip: float | None = None,
    cell_clip: float | None = None,
    coupled: bool = False,
) -> list[Tensor]:
    """Gives y, h and c. Gates are ordered i f g o, and `peepholes` [3 * hidden] i f o.

    `projection` is [hidden, width]. `activations` are for the gates, the candidate and the cell's output.
    `cell_clip` bounds the stored cell. `coupled` sets f = 1 - i.
    """
    x, (h, c), mask = _with_shapes(x, weight, [(h, recurrent.shape[0]), (c, recurrent.shape[1] // 4)], mask)
    operands = {"x": x, "h": h, "c": c, "weight": weight, "recurrent": recurrent, "bias": bias}
    optional = {"peepholes": peepholes, "projection": projection, "mask": mask}
    options = {"activations": tuple(activations), "clip": clip, "cell_clip": cell_clip, "coupled": coupled}
    return t.composite("lstm", _lstm, {**operands, **optional}, reverse=reverse, **options)


def lstm_step(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    peepholes: Tensor | None = None,
    projection: Tensor | None = None,
    activations: Sequence[AnyActivation] = (SIGMOID, TANH, TANH),
    clip: float | None = None,
    cell_clip: float | None = None,
    coupled: bool = False,
) -> list[Tensor]:
    sums = _linear(x, weight, bias) + h @ recurrent
    h, c = lstm_gates(sums, c, peepholes, activations, clip, cell_clip, coupled)
    return [h if projection is None else h @ projection, c]


def lstm_gates(
    sums: Tensor,
    c: Tensor,
    peepholes: Tensor | None,
    activations: Sequence[AnyActivation],
    clip: float | None,
    cell_clip: float | None = None,
    coupled: bool = False,
    axis: int = -1,
) -> list[Tensor]:
    """The next h and c, from the gates' summed products and biases, which lie along `axis`."""
    gate, candidate, output = activations
    i, f, g, o = t.split(sums, 4, axis)
    peeps = None if peepholes is None else t.split(peepholes, 3)
    if peeps:
        i, f = i + peeps[0] * c, f + peeps[1] * c
    i = activate(gate, _bounded(i, clip))
    f = 1 - i if coupled else activate(gate, _bounded(f, clip))
    c = _bounded(f * c + i * activate(candidate, _bounded(g, clip)), cell_clip)
    h = activate(gate, _bounded(o + peeps[2] * c if peeps else o, clip)) * activate(output, c)
    return [h, c]


def gru(
    x: Tensor,
    h: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    *,
    reset_after: bool,
    mask: Tensor | None = None,
    reverse: bool = False,
    activations: Sequence[Activation] = (SIGMOID, TANH),
    clip: float | None = None,
) -> list[Tensor]:
    """Gives y and h. Gates are ordered r z n, and z weights the old state."""
    x, (h,), mask = _with_shapes(x, weight, [(h, recurrent.shape[0])], mask)
    operands = {"x": x, "h": h, "weight": weight, "recurrent": recurrent, "bias": bias}
    optional = {"recurrent_bias": recurrent_bias, "mask": mask}
    options = {"reset_after": reset_after, "activations": tuple(activations), "clip": clip}
    return t.composite("gru", _gru, {**operands, **optional}, reverse=reverse, **options)


def gru_step(
    x: Tensor,
    h: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    reset_after: bool = True,
    activations: Sequence[AnyActivation] = (SIGMOID, TANH),
    clip: float | None = None,
) -> list[Tensor]:
    gate, candidate = activations
    given = _linear(x, weight, bias)
    if reset_after:
        held_r, held_z, held_n = t.split(_linear(h, recurrent, recurrent_bias), 3)
    else:
        given = given if recurrent_bias is None else given + recurrent_bias
        gates, last = t.split(recurrent, [2 * h.shape[-1], h.shape[-1]])
        held_r, held_z = t.split(h @ gates, 2)
    r, z, n = t.split(given, 3)
    r, z = activate(gate, _bounded(r + held_r, clip)), activate(gate, _bounded(z + held_z, clip))
    n = activate(candidate, _bounded(n + (r * held_n if reset_after else (r * h) @ last), clip))
    return [n + z * (h - n)]


def rnn(
    x: Tensor,
    h: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    reverse: bool = False,
    activation: Activation = TANH,
    clip: float | None = None,
) -> list[Tensor]:
    """Gives y and h."""
    x, (h,), mask = _with_shapes(x, weight, [(h, recurrent.shape[0])], mask)
    operands = {"x": x, "h": h, "weight": weight, "recurrent": recurrent, "bias": bias, "mask": mask}
    return t.composite("rnn", _rnn, operands, reverse=reverse, activation=activation, clip=clip)


def rnn_step(
    x: Tensor,
    h: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    activation: AnyActivation = TANH,
    clip: float | None = None,
) -> list[Tensor]:
    return [activate(activation, _bounded(_linear(x, weight, bias) + h @ recurrent, clip))]


def _over_time(step: Cell, *states: str) -> Callable[..., list[Tensor]]:
    """The body of a named layer, from its step function and the names of the operands that are its state."""

    def body(x: Tensor, mask: Tensor | None, reverse: bool, **rest: Tensor) -> list[Tensor]:
        initial = [rest.pop(name) for name in states]
        return recur(lambda *arguments: step(*arguments, **rest), x, initial, mask, reverse)

    return body


_lstm, _gru, _rnn = _over_time(lstm_step, "h", "c"), _over_time(gru_step, "h"), _over_time(rnn_step, "h")


def _with_shapes(
    x: Tensor, weight: Tensor, states: Sequence[tuple[Tensor, Dim]], mask: Tensor | None
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    x = t.with_shape(x, [None, None, weight.shape[0]], f"the layer takes {weight.shape[0]} features per step")
    fitted = [t.with_shape(s, [x.shape[1], width], "a state has a row per sequence") for s, width in states]
    mask = None if mask is None else t.with_shape(mask, x.shape[:2], "each sequence has one length")
    return x, fitted, mask


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight if bias is None else x @ weight + bias


def _bounded(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else t.clip(x, -limit, limit)
