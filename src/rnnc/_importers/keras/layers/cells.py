"""Running one cell over a whole sequence. Sequences are [time, batch, ...] and masks [time, batch]."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers.keras import custom
from rnnc._importers.keras.layers.activations import activate, library_activation
from rnnc._importers.keras.layers.spatial import channels_first, convolved, in_layout
from rnnc._importers.keras.model import flatten
from rnnc._importers.keras.registry import Site
from rnnc._ir.dims import Dim
from rnnc._ir.types import DType
from rnnc._library import recurrent
from rnnc._library.activations import AnyActivation
from rnnc._trace import Tensor


@dataclass(frozen=True)
class Unroll:
    """A sequence to run a cell over. `start` gives the first states, from their shapes and type."""

    x: Tensor
    mask: Tensor | None
    reverse: bool
    start: Callable[[Sequence[Sequence[Dim]], DType], list[Tensor]]

    def states(self, *widths: Dim) -> list[Tensor]:
        return self.start([[self.x.shape[1], width] for width in widths], self.x.dtype)

    def through(self, cell: recurrent.Cell, states: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, which are zero where masked, and then the last states."""
        return recurrent.recur(cell, self.x, states, self.mask, self.reverse)

    def standard(self, layer: Any, step: Any, states: list[Tensor], *weights: Any, **options: Any) -> Any:
        """Runs the library's `layer`, which exporters know. An activation that it lacks needs its `step`."""
        if any(map(callable, flatten(options))):
            return self.through(lambda *arguments: step(*arguments, *weights, **options), states)
        return layer(self.x, *states, *weights, mask=self.mask, reverse=self.reverse, **options)


def run_cell(site: Site, unroll: Unroll) -> list[Tensor]:
    """`site.layer` is a cell, or a layer that has its cell's config and weights."""
    if (converter := custom.converter_for(site.layer)) is not None:
        return _custom(site, unroll, converter)
    kind = site.layer.kind
    if "ConvLSTM" in kind:
        return _conv_lstm(site, unroll)
    if "LSTM" in kind:
        return _lstm(site, unroll)
    if "GRU" in kind:
        return _gru(site, unroll)
    if "SimpleRNN" in kind:
        return _simple(site, unroll)
    raise UnsupportedError(f"{kind} is no recurrent cell that rnnc knows; register a converter for it")


def _matrices(site: Site, gates: int) -> tuple[int, Tensor, Tensor, Tensor | None]:
    units = site.layer.config["units"]
    kernel = site.weight("kernel", None, gates * units)
    hidden, bias = site.weight("recurrent_kernel", units, gates * units), site.weights.get("bias")
    # Files may hold cuDNN's weights under a plain LSTM or GRU. Their bias is flat and twice as long.
    if gates > 1 and bias is not None and bias.shape == (2 * gates * units,):
        kernel, hidden = (_from_cudnn(matrix, gates) for matrix in (kernel, hidden))
        bias = t.reshape(bias, [2, -1])
        bias = t.sum(bias, 0) if gates == 4 else bias
    return units, kernel, hidden, bias


def _from_cudnn(matrix: Tensor, gates: int) -> Tensor:
    """cuDNN reads each gate's block, though it is shaped [inputs, units], as [units, inputs]."""
    blocks = t.split(matrix, gates)
    return t.concatenate([t.reshape(block, block.shape[::-1]).T for block in blocks], 1)


def _activations(site: Site) -> list[AnyActivation]:
    """The activations of the gates and of the candidate. The CuDNN layers' configs name neither."""
    config, version = site.layer.config, site.version
    is_old = version.is_standalone and not version.since(2, 3) and "CuDNN" not in site.layer.kind
    gate = config.get("recurrent_activation", "hard_sigmoid" if is_old else "sigmoid")
    specs = gate, config.get("activation", "tanh")
    return [library_activation(spec, version) or partial(activate, site, spec) for spec in specs]


def _lstm(site: Site, unroll: Unroll) -> list[Tensor]:
    (units, *weights), (gate, squash) = _matrices(site, 4), _activations(site)
    states, activations = unroll.states(units, units), (gate, squash, squash)
    return unroll.standard(recurrent.lstm, recurrent.lstm_step, states, *weights, activations=activations)


def _gru(site: Site, unroll: Unroll) -> list[Tensor]:
    units, kernel, hidden, bias = _matrices(site, 3)
    reset_after = bool(site.layer.config.get("reset_after", "CuDNN" in site.layer.kind))
    biases: list[Tensor] = []
    if bias is not None:
        reason = f"reset_after={reset_after} decides the shape of the bias"
        bias = t.with_shape(bias, [2, 3 * units] if reset_after else [3 * units], reason)
        biases = list(bias) if reset_after else [bias]
    order = np.arange(3 * units).reshape(3, units)[[1, 0, 2]].ravel()  # from Keras's z r n to r z n
    weights = [t.take(x, order, -1) for x in (kernel, hidden, *biases)]
    options = {"reset_after": reset_after, "activations": _activations(site)}
    return unroll.standard(recurrent.gru, recurrent.gru_step, unroll.states(units), *weights, **options)


def _simple(site: Site, unroll: Unroll) -> list[Tensor]:
    units, *weights = _matrices(site, 1)
    states, activation = unroll.states(units), _activations(site)[1]
    return unroll.standard(recurrent.rnn, recurrent.rnn_step, states, *weights, activation=activation)


def _conv_lstm(site: Site, unroll: Unroll) -> list[Tensor]:
    config = site.layer.config
    layout, filters = config.get("data_format"), config["filters"]
    kernel = site.weight("kernel", *config["kernel_size"], None, 4 * filters)
    hidden = site.weight("recurrent_kernel", *config["kernel_size"], filters, 4 * filters)
    geometry = config["strides"], config["padding"], config.get("dilation_rate", 1)

    gate, squash = _activations(site)

    def given(x: Tensor) -> Tensor:
        return convolved(channels_first(x, layout), kernel, site.weights.get("bias"), *geometry)

    def step(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        # The gates are in the layer's own layout, since an activation such as softmax acts on the last axis.
        sums = in_layout(given(x) + convolved(channels_first(h, layout), hidden, None, 1, "same", 1), layout)
        axis = 1 if layout == "channels_first" else -1
        return recurrent.lstm_gates(sums, c, None, (gate, squash, squash), None, axis=axis)

    shape = in_layout(given(t.zeros(unroll.x.shape[1:], unroll.x.dtype))[:, :filters], layout).shape
    return unroll.through(step, unroll.start([shape, shape], unroll.x.dtype))


def _custom(site: Site, unroll: Unroll, converter: Callable[..., Any]) -> list[Tensor]:
    layer = site.layer
    widths = layer.config.get("state_size")
    if widths is None and "units" in layer.config:
        widths = [layer.config["units"]] * (len(inspect.signature(converter).parameters) - 2)
    if not widths:
        raise UnsupportedError(f"the config of the cell {layer.kind} needs `units` or `state_size`; add one")

    def step(x: Tensor, *states: Tensor) -> list[Tensor]:
        result = custom.call_converter(converter, layer, x, *states)
        if not isinstance(result, tuple | list) or len(result) != 2 or len(flatten(result[1])) != len(states):
            raise UnsupportedError(
                f"the converter of {layer.kind} must return (output, its {len(states)} states)"
            )
        return [result[0], *flatten(result[1])]

    return unroll.through(step, unroll.states(*flatten(widths)))
