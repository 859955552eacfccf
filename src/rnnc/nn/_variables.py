"""Arrays that a compiled step takes as inputs and updates in place: weights, moments and counters."""

from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from rnnc import _trace as t
from rnnc._autodiff import Differentiator, stop_gradient
from rnnc._errors import UnsupportedError
from rnnc._host.allocation import aligned_bytes
from rnnc._ir.types import Array, DType, TensorType
from rnnc._trace import Tensor
from rnnc._trace.builder import current


class Variable:
    """An array that is copied on write: once it has been lent out, the next update works on a copy."""

    def __init__(self, array: Array | None) -> None:
        self._array = array
        self._is_lent = True

    def _values(self) -> Array:
        """The live array."""
        assert self._array is not None
        return self._array

    def _lent(self) -> Array:
        """An array that will never change."""
        self._is_lent = True
        return self._values()

    def _writable(self) -> Array:
        if self._is_lent:
            old = self._values()
            self._array = aligned_bytes(old.nbytes).view(old.dtype).reshape(old.shape)
            np.copyto(self._array, old)
            self._is_lent = False
        return self._values()

    def _store(self, array: Array) -> None:
        self._array, self._is_lent = array, True


@dataclass
class LossNotes:
    """What the built-in losses of a step say about its outputs and targets, for the metrics."""

    ignored_ids: set[int] = field(default_factory=set)
    has_sigmoid: bool = False
    has_squared_error: bool = False


def loss_notes() -> LossNotes:
    step = current_step.get()
    return LossNotes() if step is None else step.loss_notes


class StepTrace:
    """One trace of a step: the variables that it reads and writes, and what must be finite."""

    def __init__(self, random: Variable, training: bool, kept_in_eval: Collection[int]) -> None:
        """`kept_in_eval` are the ids of layers that stay in eval mode."""
        self.random = random  # a seed and a count of steps
        self.training = training
        self.kept_in_eval = kept_in_eval
        self.builder = current()
        self.differentiator = Differentiator()
        self.versions: dict[Variable, list[Tensor]] = {}  # the first is an input of the graph
        self.must_be_finite: list[Tensor] = []  # a loss and its gradient's norm, for each `minimize`
        self.draws = 0  # the random masks made so far
        self.loss_notes = LossNotes()

    def read(self, variable: Variable) -> Tensor:
        if variable not in self.versions:
            array = variable._values()
            type = TensorType(DType.of(array.dtype), array.shape)
            self.versions[variable] = [Tensor(self.builder.input(type))]
        return self.versions[variable][-1]

    def write(self, variable: Variable, value: Tensor) -> None:
        """A later loss sees the new value, and its gradient does not run back through the update."""
        old = self.read(variable)
        value = t.with_shape(t.cast(value, old.dtype), old.shape, "an update keeps the shape")
        self.versions[variable].append(stop_gradient(value))

    def require_top_level(self, what: str, remedy: str) -> None:
        if current() is not self.builder:
            raise UnsupportedError(f"{what} inside a scan or a cond; {remedy}")


current_step: ContextVar[StepTrace | None] = ContextVar("current_step", default=None)
