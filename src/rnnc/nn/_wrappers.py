"""Cells that take cells. The state is that of the inner cells, in order."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

from rnnc import _trace as t
from rnnc import tensor
from rnnc._errors import InputError, UnsupportedError
from rnnc._ir.dims import Dim
from rnnc.nn import _checks
from rnnc.nn._cell import Cell, State
from rnnc.nn._programs import mapped
from rnnc.nn._random import bernoulli, dropped
from rnnc.nn._scope import members
from rnnc.tensor import Tensor
from rnnc.tensor._control import select_rows


class _Wrapper(Cell):
    def _inner(self) -> Sequence[Cell]:
        """The cells inside. Most wrappers have one, in `cell`."""
        return [cell] if (cell := vars(self)["cell"]) is not None else []

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        return [shape for cell in self._inner() for shape in cell.state_shapes]

    def initial_state(self, batch: Dim) -> State:
        return [x for cell in self._inner() for x in cell.begin_state(batch)]

    def _check_steppable(self) -> None:
        for cell in self._inner():
            cell._check_steppable()

    def _with_states(self, state: State) -> Iterator[tuple[Cell, State]]:
        rest = iter(state)
        for cell in self._inner():
            yield cell, [next(rest) for _ in cell.state_shapes]


class _Chain(_Wrapper):
    """Each cell feeds the next. A sequence goes through one cell at a time, so that each is a tight loop."""

    def forward(self, x: Tensor, state: State) -> tuple[Any, State]:
        final: State = []
        for cell, own in self._with_states(state):
            x, new = cell(x, own)
            final += new
        return x, final

    def _run_steps(self, x: Tensor, state: State, mask: Tensor | None, reverse: bool) -> tuple[Any, State]:
        if not self._inner():
            return x if mask is None else select_rows(mask, x), []
        final: State = []
        for cell, own in self._with_states(state):
            x, new = cell._over_time(_single(x), own, mask, reverse)
            final += new
        return x, final


class SequentialCell(_Chain):
    """A stack: each cell's output is the next one's input."""

    def __init__(self, *cells: Cell) -> None:
        self.cells: list[Cell] = []
        self.add(*cells)

    def add(self, *cells: Cell) -> None:
        """Puts cells on top of the stack."""
        if any(item is self for cell in cells for _, item in members(cell)):
            raise InputError("a stack cannot hold itself")
        self.cells += [_cell(cell, self) for cell in cells]

    @overload
    def __getitem__(self, index: int) -> Cell: ...

    @overload
    def __getitem__(self, index: slice) -> "SequentialCell": ...

    def __getitem__(self, index: int | slice) -> Cell:
        """A cell, or for a slice a stack that shares its cells with this one."""
        return SequentialCell(*self.cells[index]) if isinstance(index, slice) else self.cells[index]

    def __len__(self) -> int:
        return len(self.cells)

    def __iter__(self) -> Iterator[Cell]:
        return iter(self.cells)

    def _inner(self) -> Sequence[Cell]:
        return self.cells


class DropoutCell(_Chain):
    """Dropout on the output of `cell`; with none, on the input, as a member of a stack.

    It acts only in training.
    """

    def __init__(self, rate: float, cell: Cell | None = None) -> None:
        self.rate = _checks.number("rate, the first argument,", rate, 0, 1)
        self.cell = None if cell is None else _cell(cell, self)

    def forward(self, x: Tensor, state: State) -> tuple[Any, State]:
        y, final = super().forward(x, state)
        return self._dropped(y), final

    def _run_steps(self, x: Tensor, state: State, mask: Tensor | None, reverse: bool) -> tuple[Any, State]:
        y, final = super()._run_steps(x, state, mask, reverse)
        return self._dropped(y), final

    def _dropped(self, outputs: Any) -> Any:
        return mapped(lambda y: dropped(y, self.rate), outputs) if self.training else outputs


class ZoneoutCell(_Chain):
    """In training, an element of the output or the state keeps its old value at the given rate.

    Otherwise it is `cell` itself, as in Gluon: old and new values are not blended.
    """

    def __init__(self, cell: Cell, *, outputs: float = 0.0, states: float = 0.0) -> None:
        self.cell = _cell(cell, self)
        try:
            cell._check_steppable()
        except UnsupportedError:
            raise InputError(
                "zoneout acts step by step; put it inside the BidirectionalCell, on each cell"
            ) from None
        self.outputs = _checks.number("outputs", outputs, 0, 1)
        self.states = _checks.number("states", states, 0, 1)

    def forward(self, x: Tensor, state: State) -> tuple[Any, State]:
        if self.training and self.outputs:
            raise UnsupportedError(
                "zoneout of outputs needs the output of the step before, which is no part of the state; "
                "use unroll, outside any cell that steps it, or zone out only the states"
            )
        return self._zoned_step(x, state)

    def _zoned_step(self, x: Tensor, state: State) -> tuple[Any, State]:
        y, new = self.cell(x, state)
        return y, [_zoned(a, b, self.states) for a, b in zip(new, state)] if self.training else new

    def _run_steps(self, x: Tensor, state: State, mask: Tensor | None, reverse: bool) -> tuple[Any, State]:
        if self.training and self.states:
            outputs, final = tensor.scan(self._zoned_step, x, state, mask=mask, reverse=reverse)
        else:
            outputs, final = super()._run_steps(x, state, mask, reverse)

        def held(y: Tensor) -> Tensor:
            def step(new: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
                kept = _zoned(new, old, self.outputs)
                return kept, kept

            return tensor.scan(step, y, t.zeros(y.shape[1:], y.dtype), mask=mask, reverse=reverse)[0]

        return mapped(held, outputs) if self.training and self.outputs else outputs, final


class ResidualCell(_Wrapper):
    """Adds the input to the output of `cell`, but not to its state."""

    def __init__(self, cell: Cell) -> None:
        self.cell = _cell(cell, self)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        y, final = self.cell(x, state)
        return self._added(x, y), final

    def _run_steps(self, x: Tensor, state: State, mask: Tensor | None, reverse: bool) -> tuple[Tensor, State]:
        y, final = self.cell._over_time(x, state, mask, reverse)
        return self._added(x if mask is None else select_rows(mask, x), y), final

    @staticmethod
    def _added(x: Tensor, y: Tensor) -> Tensor:
        return _single(y) + t.with_shape(x, y.shape, "a residual needs an input as wide as the cell's output")


class BidirectionalCell(_Wrapper):
    """Runs one cell forwards and one backwards, and joins their outputs along the axis after batch and time.

    The backward cell starts at each row's last real step. It can be unrolled, but not stepped.
    """

    def __init__(self, forward_cell: Cell, backward_cell: Cell) -> None:
        self.forward_cell, self.backward_cell = _cell(forward_cell, self), _cell(backward_cell, self)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        raise _needs_unroll()

    def _check_steppable(self) -> None:
        raise _needs_unroll()

    def _run_steps(self, x: Tensor, state: State, mask: Tensor | None, reverse: bool) -> tuple[Tensor, State]:
        (first, first_state), (second, second_state) = (
            cell._over_time(x, own, mask, direction)
            for (cell, own), direction in zip(self._with_states(state), (reverse, not reverse))
        )
        return tensor.concatenate([_single(first), _single(second)], 2), first_state + second_state

    def _inner(self) -> Sequence[Cell]:
        return [self.forward_cell, self.backward_cell]


def _zoned(new: Tensor, old: Tensor, rate: float) -> Tensor:
    return t.where(bernoulli(new.shape, rate), old, new) if rate else new


def _needs_unroll() -> UnsupportedError:
    return UnsupportedError(
        "a BidirectionalCell, or a cell that holds one, needs the whole sequence and cannot be stepped; "
        "use cell.unroll(inputs)"
    )


def _cell(cell: Any, holder: Cell) -> Cell:
    if not isinstance(cell, Cell):
        found = f"the class {cell.__name__}" if isinstance(cell, type) else f"a {type(cell).__name__}"
        raise InputError(f"{type(holder).__name__} takes cells, such as nn.LSTMCell(64), not {found}")
    return cell


def _single(output: Any) -> Tensor:
    if not isinstance(output, Tensor):
        raise InputError(f"the output of its inner cell must be one tensor, not a {type(output).__name__}")
    return output
