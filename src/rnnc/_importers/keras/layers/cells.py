"""Running one cell over a whole sequence. Sequences are [time, batch, ...] and masks [time, batch]."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers.keras import custom
from rnnc._importers.keras.layers.activations import activate, library_activation
from rnnc._importers.keras.layers.spatial import channels_first, convolved, restored
from rnnc._importers.keras.model import flatten
from rnnc._importers.keras.registry import Site
from rnnc._ir.dims import Dim
from rnnc._ir.types import DType
from rnnc._library import recurrent
from rnnc._trace import Tensor

Step: TypeAlias = Callable[..., tuple[Tensor, Sequence[Tensor]]]  # (x, *states) to (output, states)


@dataclass(frozen=True)
class Sweep:
    """`start` gives the initial states, from the shapes and the type that the cell needs."""

    x: Tensor
    mask: Tensor | None
    reverse: bool
    start: Callable[[Sequence[Sequence[Dim]], DType], list[Tensor]]

    def states(self, *widths: Dim) -> list[Tensor]:
        return self.start([[self.x.shape[1], width] for width in widths], self.x.dtype)

    def through(self, step: Step, states: Sequence[Tensor], x: Tensor | None = None) -> list[Tensor]:
        """The outputs, which are zero where masked, and then the last states."""

        def body(old: list[Tensor], items: list[Tensor]) -> tuple[Sequence[Tensor], list[Tensor]]:
            y, new = step(items[0], *old)
            if self.mask is None:
                return new, [y]
            return [where_rows(items[1], *pair) for pair in zip(new, old)], [where_rows(items[1], y, 0)]

        sequences = [self.x if x is None else x, *([] if self.mask is None else [self.mask])]
        final, outputs = t.scan(body, states, sequences, reverse=self.reverse)
        return [*outputs, *final]


def where_rows(live: Tensor, x: Tensor, otherwise: t.Operand) -> Tensor:
    return t.where(t.expand_dims(live, *range(live.ndim, x.ndim)), x, otherwise)


def run_cell(site: Site, sweep: Sweep) -> list[Tensor]:
    """`site.layer` is a cell, or a layer that has its cell's config and weights."""
    if (converter := custom.converter_for(site.layer)) is not None:
        return _custom(site, sweep, converter)
    kind = site.layer.kind
    if "ConvLSTM" in kind:
        return _conv_lstm(site, sweep)
    if "LSTM" in kind:
        return _lstm(site, sweep)
    if "GRU" in kind:
        return _gru(site, sweep)
    if "SimpleRNN" in kind:
        return _simple(site, sweep)
    raise UnsupportedError(f"{kind} is no recurrent cell")


def _matrices(site: Site, gates: int) -> tuple[int, Tensor, Tensor, Tensor | None]:
    units = site.layer.config["units"]
    kernel = site.weight("kernel", None, gates * units)
    hidden, bias = site.weight("recurrent_kernel", units, gates * units), site.weights.get("bias")
    # A GPU's weights were also saved under the plain layers' names; the flat, doubled bias gives them away.
    if gates > 1 and bias is not None and bias.shape == (2 * gates * units,):
        kernel, hidden = (_from_cudnn(matrix, gates) for matrix in (kernel, hidden))
        bias = t.reshape(bias, [2, -1])
        bias = t.sum(bias, 0) if gates == 4 else bias
    return units, kernel, hidden, bias


def _from_cudnn(matrix: Tensor, gates: int) -> Tensor:
    """cuDNN reads each gate's block, though it is shaped [inputs, units], as [units, inputs]."""
    blocks = t.split(matrix, gates)
    return t.concatenate([t.reshape(block, block.shape[::-1]).T for block in blocks], 1)


def _activations(site: Site) -> tuple[Any, Any]:
    """For the gates, and for the rest. The CuDNN layers have no such keys."""
    config = site.layer.config
    is_old = site.version.is_standalone and not site.version.since(2, 3) and "CuDNN" not in site.layer.kind
    return config.get("recurrent_activation", "hard_sigmoid" if is_old else "sigmoid"), config.get(
        "activation", "tanh"
    )


def _lstm_gates(site: Site, sums: Tensor, c: Tensor) -> tuple[Tensor, list[Tensor]]:
    gate, squash = (partial(activate, site, spec) for spec in _activations(site))
    i, f, g, o = t.split(sums, 4, 1)
    c = gate(f) * c + gate(i) * squash(g)
    h = gate(o) * squash(c)
    return h, [h, c]


def _lstm(site: Site, sweep: Sweep) -> list[Tensor]:
    units, kernel, hidden, bias = _matrices(site, 4)
    h, c = sweep.states(units, units)
    gate, squash = (library_activation(spec, site.version) for spec in _activations(site))
    if gate is None or squash is None:
        shift = 0 if bias is None else bias
        return sweep.through(lambda x, h, c: _lstm_gates(site, x @ kernel + shift + h @ hidden, c), [h, c])
    return recurrent.lstm(
        sweep.x, h, c, kernel, hidden, bias,
        mask=sweep.mask, reverse=sweep.reverse, activations=(gate, squash, squash),
    )  # fmt: skip


def _gru(site: Site, sweep: Sweep) -> list[Tensor]:
    units, kernel, hidden, bias = _matrices(site, 3)
    reset_after = bool(site.layer.config.get("reset_after", "CuDNN" in site.layer.kind))
    biases: list[Tensor] = []
    if bias is not None:
        reason = f"reset_after={reset_after} decides the shape of the bias"
        bias = t.with_shape(bias, [2, 3 * units] if reset_after else [3 * units], reason)
        biases = list(bias) if reset_after else [bias]
    order = np.arange(3 * units).reshape(3, units)[[1, 0, 2]].ravel()  # from Keras's z r n to r z n
    kernel, hidden, *biases = (t.take(x, order, -1) for x in (kernel, hidden, *biases))
    (h,) = sweep.states(units)
    gate, squash = (library_activation(spec, site.version) for spec in _activations(site))
    if gate is not None and squash is not None:
        return recurrent.gru(
            sweep.x, h, kernel, hidden, *biases,
            reset_after=reset_after, mask=sweep.mask, reverse=sweep.reverse, activations=(gate, squash),
        )  # fmt: skip
    gating, squashing = (partial(activate, site, spec) for spec in _activations(site))
    shifts: list[Any] = [*biases, 0, 0]

    def step(x: Tensor, h: Tensor) -> tuple[Tensor, list[Tensor]]:
        given, held = t.split(x @ kernel + shifts[0], 3), t.split(h @ hidden + shifts[1], 3)
        r, z = gating(given[0] + held[0]), gating(given[1] + held[1])
        n = squashing(given[2] + (r * held[2] if reset_after else (r * h) @ hidden[:, 2 * units :]))
        return n + z * (h - n), [n + z * (h - n)]

    return sweep.through(step, [h])


def _simple(site: Site, sweep: Sweep) -> list[Tensor]:
    units, kernel, hidden, bias = _matrices(site, 1)
    (h,), spec = sweep.states(units), _activations(site)[1]
    if (named := library_activation(spec, site.version)) is not None:
        return recurrent.rnn(
            sweep.x, h, kernel, hidden, bias, mask=sweep.mask, reverse=sweep.reverse, activation=named
        )

    def step(x: Tensor, h: Tensor) -> tuple[Tensor, list[Tensor]]:
        h = activate(site, spec, x @ kernel + (0 if bias is None else bias) + h @ hidden)
        return h, [h]

    return sweep.through(step, [h])


def _conv_lstm(site: Site, sweep: Sweep) -> list[Tensor]:
    config = site.layer.config
    layout, filters = config.get("data_format"), config["filters"]
    kernel = site.weight("kernel", *config["kernel_size"], None, 4 * filters)
    hidden = site.weight("recurrent_kernel", *config["kernel_size"], filters, 4 * filters)
    geometry = config["strides"], config["padding"], config.get("dilation_rate", 1)

    def given(x: Tensor) -> Tensor:
        return convolved(channels_first(x, layout), kernel, site.weights.get("bias"), *geometry)

    def step(x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, list[Tensor]]:
        h, states = _lstm_gates(site, given(x) + convolved(h, hidden, None, 1, "same", 1), c)
        return restored(h, layout), states

    shape = restored(given(t.zeros(sweep.x.shape[1:], sweep.x.dtype))[:, :filters], layout).shape
    states = sweep.start([shape, shape], sweep.x.dtype)
    y, *last = sweep.through(step, [channels_first(state, layout) for state in states])
    return [y, *(restored(state, layout) for state in last)]


def _custom(site: Site, sweep: Sweep, converter: Callable[..., Any]) -> list[Tensor]:
    layer = site.layer
    widths = layer.config.get("state_size")
    if widths is None and "units" in layer.config:
        widths = [layer.config["units"]] * (len(inspect.signature(converter).parameters) - 2)
    if not widths:
        raise UnsupportedError(f"the config of the cell {layer.kind} needs `units` or `state_size`; add one")

    def step(x: Tensor, *states: Tensor) -> tuple[Tensor, list[Tensor]]:
        result = custom.call_converter(converter, layer, x, *states)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise UnsupportedError(f"the converter of the cell {layer.kind} must return (output, states)")
        return result[0], flatten(result[1])

    return sweep.through(step, sweep.states(*flatten(widths)))
