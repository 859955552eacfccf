"""The base of recurrent cells: stepping, first states and unrolling."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from rnnc import _trace as t
from rnnc import tensor
from rnnc._errors import InputError, UnsupportedError
from rnnc._importers.signature import as_array
from rnnc._ir.dims import Dim
from rnnc._trace.builder import is_tracing
from rnnc.nn import _checks
from rnnc.nn._model import Model
from rnnc.nn._programs import Method, mapped
from rnnc.nn._scope import layer_scope
from rnnc.tensor import Tensor
from rnnc.tensor._control import output_and_state, step_mask
from rnnc.tensor._maths import floats
from rnnc.tensor._trees import flatten

State: TypeAlias = list[Tensor]


class Cell(Model):
    """One step of a recurrence. Write `forward(x, state)`, which returns `(output, state)`.

    A state is a flat list of tensors, each with a row for every sequence. Pass the width, or the shape after
    the batch axis, of each to `__init__`: an LSTM would call `super().__init__(hidden, hidden)`.
    """

    def __init__(self, *state_sizes: int | Sequence[int]) -> None:
        shapes = [size if isinstance(size, tuple | list) else [size] for size in state_sizes]
        self._state_shapes = tuple(tuple(_checks.count("a state's size", n) for n in x) for x in shapes)

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each state, without the batch axis."""
        if "_state_shapes" not in vars(self):
            raise UnsupportedError(f"{type(self).__name__}.__init__ must call super().__init__(*state_sizes)")
        return list(self._state_shapes)

    def initial_state(self, batch: Dim) -> Sequence[Tensor]:
        """Zeros. Override it, with `rnnc.tensor`, for a learned or other first state."""
        return [tensor.zeros((batch, *shape)) for shape in self.state_shapes]

    def begin_state(self, batch: Dim = 1) -> list[Any]:
        """The first state of `batch` sequences: arrays, or tensors inside a `forward`."""
        if is_tracing():
            with layer_scope(self):
                return self._checked_state(self.initial_state(batch), batch, "initial_state gives")
        rows = np.zeros(_checks.count("batch", batch), np.float32)
        method = Method.of(self, self._state_for)
        return self._run(method, [rows], {}) if self.state_shapes else []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """One step: `output, state = cell(x, state)`. Without a state, it starts from `begin_state`."""
        self._check_steppable()
        return super().__call__(*args, **kwargs)

    def unroll(
        self,
        inputs: Any,
        state: Any = None,
        *,
        layout: str = "NTC",
        merge: bool | None = None,
        lengths: Any = None,
        mask: Any = None,
        reverse: bool = False,
    ) -> tuple[Any, list[Any]]:
        """Runs the cell over sequences, as one compiled loop. Gives the outputs and the last state.

        Args:
            inputs: One array in `layout`, or a list with a [batch, ...] array for each step.
            state: The first state. The default is `begin_state`.
            layout: "NTC" for [batch, time, ...], or "TNC" for [time, batch, ...].
            merge: Whether the outputs are one array or a list of steps. The default is as the inputs are.
            lengths: [batch]. Beyond its length, a row keeps its state and gives zeros.
            mask: Does the same wherever it is false. It has the first two axes of `layout`.
            reverse: Runs from the last step to the first. Each output stays at the position of its input.
        """
        axis = _checks.time_axis(layout)
        # A list is stacked before the compiled part and split after it, so one engine serves every length.
        is_list = isinstance(inputs, list | tuple) and flatten(inputs, []) != 0
        if is_list:
            inputs = _stacked(inputs, axis)
        arguments = (inputs, state, lengths, mask, axis, bool(reverse))
        outputs, final = self._run(Method.of(self, self._unroll), arguments, {})
        if not is_list if merge is None else merge:
            return outputs, final
        if not hasattr(outputs, "shape"):
            raise InputError("the cell has several outputs, which make no list of steps; pass merge=True")
        steps = tensor.fixed_size(outputs, axis) if is_tracing() else outputs.shape[axis]
        return [outputs[:, step] if axis else outputs[step] for step in range(steps)], final

    def _method(self) -> Method:
        return Method.of(self, self._step)

    def _check_steppable(self) -> None:
        """Raises for a cell that needs the whole sequence."""

    def _state_for(self, rows: Tensor) -> list[Any]:
        """`begin_state` as a function of a tensor, so that the batch size stays dynamic."""
        return self.begin_state(rows.shape[0])

    def _step(self, x: Any, state: Any = None, *context: Any, **named: Any) -> tuple[Any, State]:
        self._check_steppable()

        def step() -> tuple[Any, State]:
            given = tensor.asarray(x)
            if given.ndim == 0:
                raise InputError("a step's input must be [batch, ...], not a scalar")
            old = self._given_or_first(state, given.shape[0])
            output, new = output_and_state(self.forward(given, old, *context, **named))
            return output, self._checked_state(new, given.shape[0], "forward returns")

        return self._traced(step, x)

    def _unroll(
        self, x: Any, state: Any, lengths: Any, mask: Any, axis: int, reverse: bool
    ) -> tuple[Any, State]:
        with layer_scope(self):
            steps = tensor.asarray(x)
            if steps.ndim < 2:
                raise InputError(f"unroll takes an array with axes for batch and time, not {steps.type}")
            steps = t.moveaxis(steps, axis, 0)
            live = step_mask(steps.shape[0], lengths, mask, time_is_first=axis == 0)
            if live is not None:
                live = t.with_shape(live, steps.shape[:2], "lengths and masks have an entry for each row")
            outputs, final = self._over_time(
                steps, self._given_or_first(state, steps.shape[1]), live, reverse
            )
            return mapped(lambda y: t.moveaxis(y, 0, axis), outputs), final

    def _over_time(self, x: Tensor, state: State, mask: Tensor | None, reverse: bool) -> tuple[Any, State]:
        """x is [time, batch, ...] and mask is [time, batch]."""
        # A class's `_run_steps` repeats its own `forward`, and cannot stand in for an overridden one.
        owner = next(kind for kind in type(self).__mro__ if "forward" in vars(kind))
        own = {} if "forward" in vars(self) else vars(owner)
        scan = own.get("_run_steps", Cell._run_steps)
        return self._traced(lambda: scan(self, x, state, mask, reverse), x[0])

    def _run_steps(self, x: Tensor, state: State, mask: Tensor | None, reverse: bool) -> tuple[Any, State]:
        """Runs the cell over time. A subclass may do the same in a faster way."""
        return tensor.scan(self._step, x, state, mask=mask, reverse=reverse)

    def _given_or_first(self, state: Any, batch: Dim) -> State:
        return self._checked_state(self.begin_state(batch) if state is None else state, batch, "it was given")

    def _checked_state(self, state: Any, batch: Dim, origin: str) -> State:
        shapes = [(batch, *shape) for shape in self.state_shapes]
        if not isinstance(state, list | tuple) or len(state) != len(shapes):
            found = f"a list of {len(state)}" if isinstance(state, list | tuple) else f"{state!r:.80}"
            raise InputError(
                f"its state is a list of {len(shapes)} tensors, as from begin_state, but {origin} {found}"
            )
        reasons = (f"state {i} must have shape {list(x)}, but {origin} another" for i, x in enumerate(shapes))
        return list(map(t.with_shape, map(floats, state), shapes, reasons))


def _stacked(steps: Sequence[Any], axis: int) -> Any:
    if is_tracing():
        return tensor.stack(steps, axis)
    arrays = [as_array(x, f"step {index}") for index, x in enumerate(steps)]
    if len(shapes := {x.shape for x in arrays}) != 1 or () in shapes:
        raise InputError(f"unroll takes one or more steps of one shape, [batch, ...], not {sorted(shapes)}")
    return np.stack(arrays, axis)
