"""RNN, LSTM and GRU over whole sequences, with the parameters and states of PyTorch's."""

from collections.abc import Sequence
from typing import Any

from rnnc import _trace as t
from rnnc._errors import InputError
from rnnc._ir.dims import Dim
from rnnc._trace.tensor import copied
from rnnc.nn import _checks, _gates
from rnnc.nn._layers import step_input
from rnnc.nn._model import Model
from rnnc.nn._random import dropped
from rnnc.tensor import Tensor
from rnnc.tensor._control import step_mask
from rnnc.tensor._maths import floats


class _Recurrent(_gates.Gates, Model):
    def __init__(
        self,
        widths: Sequence[int],
        layers: int,
        bidirectional: bool,
        layout: str,
        bias: bool,
        dropout: float,
        projection: int | None = None,
    ) -> None:
        """`widths` are those of the states. The first is the output's, and the last the hidden size."""
        _checks.time_axis(layout)
        self.layout = layout
        self.dropout = _checks.number("dropout", dropout, 0, 1)
        self._widths = tuple(_checks.count("hidden", width) for width in widths)
        self._layers = _checks.count("layers", layers)
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(layers):
            for direction in self._directions:
                weights = _gates.make_weights(self._gate_count, widths[-1], bias, projection)
                if layer:
                    weights["weight_ih"]._initialise(widths[0] * len(self._directions))
                vars(self).update({f"{name}_l{layer}{direction}": item for name, item in weights.items()})

    def forward(
        self, x: Any, state: Any = None, *, lengths: Any = None, mask: Any = None
    ) -> tuple[Tensor, Any]:
        """Gives the last layer's output at each step, forward half first, and the last state.

        A state is [layers * directions, batch, width] in either layout, and starts at zero by default.
        Beyond its length, or where `mask` is false, a row keeps its state and gives zeros.
        `lengths` is [batch], and `mask` has the first two axes of `x`.
        """
        axis, y = _checks.time_axis(self.layout), floats(x)
        if y.ndim != 3:
            raise InputError(f"its input must have the three axes {self.layout}, not {y.type}")
        y = t.moveaxis(step_input(y, vars(self)["weight_ih_l0"]), axis, 0)
        live = step_mask(y.shape[0], lengths, mask, time_is_first=axis == 0)
        first = self._given_or_first(state, y.shape[1])
        finals: list[list[Tensor]] = []
        for layer in range(self._layers):
            y = dropped(y, self.dropout) if layer and self.training else y
            halves = []
            for direction in self._directions:
                suffix = f"_l{layer}{direction}"
                weights = {k.removesuffix(suffix): w for k, w in vars(self).items() if k.endswith(suffix)}
                own = [states[len(finals)] for states in first]
                operands = {**self._operands(weights), "mask": live, "reverse": bool(direction)}
                half, *final = type(self)._all_steps(y, *own, **operands)
                halves.append(half)
                finals.append(final)
            y = t.concatenate(halves, -1)
        last = tuple(t.stack(states) for states in zip(*finals))
        return t.moveaxis(y, 0, axis), last if len(last) > 1 else last[0]

    def _given_or_first(self, state: Any, batch: Dim) -> list[Tensor]:
        shapes = [(self._layers * len(self._directions), batch, width) for width in self._widths]
        if state is None:
            return [t.zeros(shape) for shape in shapes]
        given = list(state) if isinstance(state, tuple | list) else [state]
        if len(given) != len(shapes):
            wanted = "the pair (h, c)" if shapes[1:] else "one array"
            raise InputError(f"its state is {wanted}, not {len(given)}")
        reasons = (f"a state is [layers * directions, batch, width], here {list(shape)}" for shape in shapes)
        return list(map(t.with_shape, (copied(x, t.FLOAT) for x in given), shapes, reasons))


class RNN(_gates.RNNGates, _Recurrent):
    """Layers of `RNNCell`: `y, h = rnn(x)`. `dropout`, between layers, acts only in training."""

    def __init__(
        self,
        hidden: int,
        *,
        layers: int = 1,
        bidirectional: bool = False,
        layout: str = "NTC",
        activation: str = "tanh",
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__([hidden], layers, bidirectional, layout, bias, dropout)
        self.activation = _gates.activation_name(activation)


class GRU(_gates.GRUGates, _Recurrent):
    """Layers of `GRUCell`: `y, h = gru(x)`. `dropout`, between layers, acts only in training."""

    def __init__(
        self,
        hidden: int,
        *,
        layers: int = 1,
        bidirectional: bool = False,
        layout: str = "NTC",
        reset_after: bool = True,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__([hidden], layers, bidirectional, layout, bias, dropout)
        self.reset_after = reset_after


class LSTM(_gates.LSTMGates, _Recurrent):
    """Layers of `LSTMCell`: `y, (h, c) = lstm(x)`. `dropout`, between layers, acts only in training."""

    def __init__(
        self,
        hidden: int,
        *,
        layers: int = 1,
        bidirectional: bool = False,
        layout: str = "NTC",
        projection: int | None = None,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        projection = _checks.optional_count("projection", projection)
        widths = [projection or hidden, hidden]
        super().__init__(widths, layers, bidirectional, layout, bias, dropout, projection)
