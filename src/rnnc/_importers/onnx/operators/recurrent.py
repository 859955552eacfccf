"""LSTM, GRU and RNN. Where ONNX Runtime and the specification differ, these follow the runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rnnc import _trace as t
from rnnc._errors import FormatError, UnsupportedError
from rnnc._importers import sizes
from rnnc._importers.onnx.registry import operator
from rnnc._importers.operators import choice
from rnnc._ir.dims import Dim
from rnnc._library import recurrent
from rnnc._library.activations import Activation
from rnnc._trace import Tensor
from rnnc._trace.tensor import unstretched

LSTM_GATES = (0, 2, 3, 1)  # ONNX's i o f g, as the library's i f g o
LSTM_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")
PEEPHOLES = (0, 2, 1)

# The library's name for each activation, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, Activation] = {
    "affine": ("affine", 0.0, 0.0),
    "elu": ("elu", 1.0),
    "hardsigmoid": ("hard_sigmoid", 0.2, 0.5),
    "leakyrelu": ("leaky_relu", 0.01),
    "relu": ("relu",),
    "scaledtanh": ("scaled_tanh", 0.0, 0.0),
    "sigmoid": ("sigmoid",),
    "softplus": ("softplus",),
    "softsign": ("softsign",),
    "tanh": ("tanh",),
    "thresholdedrelu": ("thresholded_relu", 0.0),
}


@dataclass(frozen=True)
class Layer:
    """What the three operators share, with time first."""

    x: Tensor
    lengths: Tensor | None
    hidden: Dim
    reverses: Sequence[bool]  # for each direction
    activations: Sequence[Sequence[Activation]]  # for each direction
    clip: float | None
    batch_first: bool

    @staticmethod
    def read(
        x: Tensor,
        hidden: Dim,
        lengths: Tensor | None,
        defaults: Sequence[str],
        /,
        *,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
    ) -> "Layer":
        x = t.with_shape(x, [None] * 3, "a recurrent layer takes time, batch and features")
        x = t.transpose(x, [1, 0, 2]) if choice("layout", layout, 0, 1) else x
        if hidden_size is not None:
            t.require_equal(hidden, hidden_size, "the weights must fit hidden_size")
        if clip is not None and not clip > 0:
            raise FormatError(f"its clip is {clip}, but must be positive")
        both = choice("direction", direction, "forward", "reverse", "bidirectional") == "bidirectional"
        reverses = [False, True] if both else [direction == "reverse"]
        count = len(defaults)
        names = activations or list(defaults) * len(reverses)
        if len(names) != count * len(reverses) and (count, len(names)) != (1, 2):  # RNN's default has two
            raise FormatError(f"it has {len(names)} activations, but takes {count} per direction")
        functions = _activations(names, activation_alpha, activation_beta)
        grouped = [functions[start : start + count] for start in range(0, len(names), count)]
        return Layer(x, _needed_lengths(lengths, x), hidden, reverses, grouped, clip, bool(layout))

    def blocks(self, stacked: Tensor, order: Sequence[int], *rest: Dim) -> list[Tensor]:
        """[directions, gates * hidden, *rest] as [*rest, gates * hidden] per direction, gates in `order`."""
        shape = [len(self.reverses), len(order) * self.hidden, *rest]
        stacked = t.with_shape(stacked, shape, f"weights of shape {list(stacked.shape)} must be {shape}")
        gates = t.split(stacked, len(order), 1)
        return [t.transpose(block) for block in t.concatenate([gates[index] for index in order], 1)]

    def optional(self, stacked: Tensor | None, order: Sequence[int]) -> Sequence[Tensor | None]:
        return [None] * len(self.reverses) if stacked is None else self.blocks(stacked, order)

    def run(self, cell: Callable[..., Sequence[Tensor]], *initial: Tensor | None) -> list[Tensor]:
        """`cell(direction, *states, mask=, reverse=, clip=)` gives the output and the last states."""
        steps, batch = self.x.shape[:2]
        mask = None if self.lengths is None else recurrent.length_mask(self.lengths, steps)
        states = [self._state(state) for state in initial]
        runs = [
            cell(index, *(state[index] for state in states), mask=mask, reverse=reverse, clip=self.clip)
            for index, reverse in enumerate(self.reverses)
        ]
        outputs, *finals = zip(*runs)
        # Exporters put the directions beside the features next, which then undoes the transposition.
        y = t.reshape(t.concatenate(outputs, -1), [steps, batch, len(runs), self.hidden])
        last = [t.stack(final) for final in finals]
        if self.lengths is not None:
            last = [t.where(t.expand_dims(self.lengths > 0, 1), state, 0) for state in last]
        if self.batch_first:
            return [t.transpose(state, [1, 0, *range(2, state.ndim)]) for state in (y, *last)]
        return [t.transpose(y, [0, 2, 1, 3]), *last]

    def _state(self, given: Tensor | None) -> Tensor:
        shape = [len(self.reverses), self.x.shape[1], self.hidden]
        if given is None:
            return t.zeros(shape, self.x.dtype)
        state = t.with_shape(given, [None] * 3, "an initial state has directions, batch and features")
        state = t.transpose(state, [1, 0, 2]) if self.batch_first else state
        state = t.with_shape(state, [shape[0], None, shape[2]], f"an initial state must have shape {shape}")
        return _for_each_row(state, 1, shape[1])


def _for_each_row(x: Tensor, axis: int, batch: Dim) -> Tensor:
    """`x` for the real batch. Exporters freeze their example's batch into states whose rows are alike."""
    core = unstretched(x)
    if x.shape[axis] != batch and isinstance(x.shape[axis], int):
        known = core.known
        if core.shape[axis] == 1 or (
            known is not None and known.size and (known == known.take([0], axis)).all()
        ):
            shape = [batch if index == axis else size for index, size in enumerate(x.shape)]
            return t.broadcast_to(t.narrow(core, axis, 0, 1), shape)
    wanted = [batch if index == axis else None for index in range(x.ndim)]
    return t.with_shape(x, wanted, "states and lengths have a row for each sequence")


def _needed_lengths(lengths: Tensor | None, x: Tensor) -> Tensor | None:
    """None where every sequence is known to be whole."""
    if lengths is None:
        return None
    lengths = _for_each_row(t.with_shape(lengths, [None], "the lengths are a vector"), 0, x.shape[1])
    return None if sizes.is_all(lengths, x.shape[0]) else lengths


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Only an activation that has an alpha or a beta uses one up."""
    supplies = iter(alphas), iter(betas)
    found: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"ONNX has no activation {name!r}; use one of {list(_ACTIVATIONS)}")
        usual = _ACTIVATIONS[name.lower()]
        found.append((usual[0], *(next(supply, default) for supply, default in zip(supplies, usual[1:]))))
    return found


def summed_halves(bias: Tensor | None) -> Tensor | None:
    if bias is None:
        return None
    given, held = t.split(bias, 2)
    return given + held


@operator("LSTM")
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **shared: Any,
) -> list[Tensor]:
    layer = Layer.read(x, recurrence.shape[-1], lengths, LSTM_ACTIVATIONS, **shared)
    weights = layer.blocks(weight, LSTM_GATES, weight.shape[-1])
    recurrences = layer.blocks(recurrence, LSTM_GATES, layer.hidden)
    biases, peeps = layer.optional(summed_halves(bias), LSTM_GATES), layer.optional(peepholes, PEEPHOLES)

    def cell(index: int, h: Tensor, c: Tensor, **options: Any) -> list[Tensor]:
        options.update(
            peepholes=peeps[index], activations=layer.activations[index], coupled=bool(input_forget)
        )
        return recurrent.lstm(layer.x, h, c, weights[index], recurrences[index], biases[index], **options)

    return layer.run(cell, h, c)


@operator("GRU")
def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **shared: Any,
) -> list[Tensor]:
    layer = Layer.read(x, recurrence.shape[-1], lengths, ("Sigmoid", "Tanh"), **shared)
    gates = (1, 0, 2)  # ONNX's z r n, as the library's r z n
    parameters = [
        layer.blocks(weight, gates, weight.shape[-1]),
        layer.blocks(recurrence, gates, layer.hidden),
    ]
    parameters += [] if bias is None else [layer.blocks(half, gates) for half in t.split(bias, 2)]

    def cell(index: int, h: Tensor, **options: Any) -> list[Tensor]:
        options.update(activations=layer.activations[index], reset_after=bool(linear_before_reset))
        return recurrent.gru(layer.x, h, *(stacked[index] for stacked in parameters), **options)

    return layer.run(cell, h)


@operator("RNN")
def rnn(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    **shared: Any,
) -> list[Tensor]:
    layer = Layer.read(x, recurrence.shape[-1], lengths, ("Tanh",), **shared)
    weights = layer.blocks(weight, [0], weight.shape[-1])
    recurrences = layer.blocks(recurrence, [0], layer.hidden)
    biases = layer.optional(summed_halves(bias), [0])

    def cell(index: int, h: Tensor, **options: Any) -> list[Tensor]:
        options.update(activation=layer.activations[index][0])
        return recurrent.rnn(layer.x, h, weights[index], recurrences[index], biases[index], **options)

    return layer.run(cell, h)
