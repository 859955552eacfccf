"""Tracing again and again, until a run learns nothing that it should have known from its start."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers.pytorch.layouts import without_guesses
from rnnc._importers.pytorch.scopes import scope
from rnnc._importers.pytorch.session import CaptureState, Restart, session
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Graph, Guard, Value
from rnnc._ir.types import TensorType
from rnnc._trace import Tensor
from rnnc._trace.builder import current
from rnnc._trace.pruning import without_unused
from rnnc._trace.sizes import Refinement

_MOST_WASTED = 5000


class Tracing:
    """A run may add to `types` and `hints`, and then raise `Restart`."""

    def __init__(
        self,
        capture: CaptureState,
        types: Sequence[TensorType],
        hints: Mapping[str, int],
        keep: Sequence[str],
    ) -> None:
        self.capture, self.types, self.hints, self._keep = capture, types, dict(hints), list(keep)
        self.equalities: list[tuple[Dim, str]] = []  # that the branches of the last run needed
        self.late_inputs: list[Value] = []  # that a run makes as it goes
        self._wasted = 0  # ticks of the session's clock, in the runs that settled one axis each

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """For a call of the model. If it leaves `equalities`, its results are no use and it must restart.

        An axis is usually settled at once. A deep model with a state for each layer would then run its first
        layers again for every later one, so after a while a call goes on to its end, and settles them all.
        """
        running, sizes = session(), current().sizes
        usual = sizes.postpones
        if self._wasted > _MOST_WASTED:
            sizes.postpones = _postponed
        try:
            yield
        except Refinement:
            self._wasted += running.clock
            raise
        finally:
            self.equalities, sizes.postpones = running.outermost.equalities, usual

    def trace(self, run: Callable[..., Sequence[Tensor]]) -> tuple[Graph, tuple[Guard, ...]]:
        capture, first_error = self.capture, None

        def fresh_run(*inputs: Tensor) -> Sequence[Tensor]:
            self._unite_axes(inputs)
            capture.forked.clear()
            self.late_inputs.clear()
            return run(*inputs)

        while True:
            try:
                graph, guards = t.trace(fresh_run, self.types, self.hints, self._keep, late=self.late_inputs)
                return without_guesses(without_unused(graph)), guards
            except Restart:
                self._rename_axes()
            except UnsupportedError as error:
                if self.equalities:
                    continue
                if capture.follows_example or not capture.forked:
                    raise first_error or error from None
                # What cannot be compiled for every size may yet be for those that go the example's way.
                capture.follows_example, first_error = True, error

    def _rename_axes(self) -> None:
        names = self.capture.names
        values = {old: dims.symbol(new) for old, new in names.items()}
        self.types = [x.with_shape(tuple(dims.substitute(n, values) for n in x.shape)) for x in self.types]
        self._substitute(values)
        self.hints |= {new: self.hints[old] for old, new in names.items()}
        self._keep += names.values()
        names.clear()

    def _unite_axes(self, inputs: Sequence[Tensor]) -> None:
        """Applies what the last run's branches needed. Each axis that this settles restarts the trace."""
        pairs = [pair for old, x in zip(self.types, inputs) for pair in zip(old.shape, x.shape)]
        self._substitute({str(old): new for old, new in pairs if dims.as_symbol(old)})
        # A restart begins from what has been settled.
        self.types = [*(x.type for x in inputs), *self.types[len(inputs) :]]
        while self.equalities:
            difference, why = self.equalities.pop(0)
            current().sizes.refine(difference, why)

    def _substitute(self, values: Mapping[str, Dim]) -> None:
        self.equalities = [(dims.substitute(difference, values), why) for difference, why in self.equalities]


def _postponed(difference: Dim, reason: str) -> bool:
    if is_noted := session().outermost.notes_equality(difference, reason):
        for each in scope().chain():  # lest the model's tests of these sizes go both ways
            each.facts = each.facts.assuming(difference, exact=True)
    return is_noted
