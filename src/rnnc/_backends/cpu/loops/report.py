"""What a call tells its caller. The workspace begins with it, as 64-bit integers.

    0        0, or the number (from 1) of the first `Check` that failed
    1        the value that failed it
    2 ...    each measured size; then the clock ticks of each timed step

A failed check does not end the call: positions are clamped, so going on is safe.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rnnc._backends.cpu.loops import ir
from rnnc._backends.cpu.loops.addresses import WORKSPACE
from rnnc._backends.cpu.loops.ir import Address, Code
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Guard
from rnnc._ir.types import BOOL, INT
from rnnc._ops import Check, Measure
from rnnc._schedule import steps
from rnnc._schedule.bounds import longest
from rnnc._schedule.memory import aligned
from rnnc._schedule.sizes import ANY, nominal
from rnnc._schedule.steps import Define, Inspect, Step

_START = Address(WORKSPACE, 0, INT)
HEADER_WORDS = 2


class Report:
    def __init__(self, schedule: list[Step], guards: Sequence[Guard], timed_depth: int) -> None:
        inspections = [step for step in steps.walk(schedule) if isinstance(step, Inspect)]
        self.checks = [(step.op, step.source) for step in inspections if isinstance(step.op, Check)]
        self.measures = [step.op for step in inspections if isinstance(step.op, Measure)]
        self.timed = list(_outer_steps(schedule, timed_depth))
        self.words = HEADER_WORDS + len(self.measures) + len(self.timed)
        self.bytes = nominal(aligned(8 * self.words))
        self._guards = guards

    def largest(self, dim: Dim) -> Dim:
        """The most that a size can be, whatever is measured."""
        return longest(dim, {str(measure.size): measure.limit for measure in self.measures})

    def clear(self, code: Code) -> None:
        for word in [0, *range(HEADER_WORDS, self.words)]:
            code.add(ir.Store(_START + word, ir.Ramp(0)))

    def check(self, code: Code, check: Check, source: str, value: ir.Vector) -> None:
        found = code.register(value)
        below = ir.Compute("lt", (found, ir.Ramp(check.low)), BOOL, 1)
        above = ir.Compute("lt", (ir.Ramp(check.high), found), BOOL, 1)
        for _ in code.when(ir.Compute("or", (below, above), BOOL, 1)):
            for _ in code.when(ir.Compute("eq", (ir.Load(_START), ir.Ramp(0)), BOOL, 1)):
                code.add(ir.Store(_START, ir.Ramp(1 + self.checks.index((check, source)))))
                code.add(ir.Store(_START + 1, found))

    def measure(self, code: Code, measure: Measure, value: ir.Vector) -> None:
        """Ends the call if the size breaks a guard. The caller then finds that guard again."""
        found, least = code.let("found", value, ANY), int(dims.lower_bound(measure.size))
        code.add(ir.Let(measure.size, dims.minimum(dims.maximum(found, least), measure.limit)))
        index = self.measures.index(measure)
        code.add(ir.Store(_START + HEADER_WORDS + index, ir.Ramp(measure.size)))
        later = dims.symbols(*(other.size for other in self.measures[index + 1 :]))
        for guard in self._guards:
            involved = dims.symbols(guard.left, guard.right)
            if measure.size.symbols <= involved and involved.isdisjoint(later):
                for excess in [guard.right - guard.left] + [guard.left - guard.right] * guard.exact:
                    for _ in code.when(excess):
                        code.add(ir.Return())

    @contextmanager
    def timing(self, code: Code, step: Step) -> Iterator[None]:
        if step not in self.timed:
            yield
            return
        ticks = _START + HEADER_WORDS + len(self.measures) + self.timed.index(step)
        start = code.register(ir.Clock())
        yield
        taken = ir.Compute("sub", (ir.Clock(), start), INT, 1)
        code.add(ir.Store(ticks, ir.Compute("add", (ir.Load(ticks), taken), INT, 1)))


def _outer_steps(block: list[Step], depth: int) -> Iterator[Step]:
    for step in block if depth else ():
        if not isinstance(step, Define):
            yield step
        for inner in steps.blocks_of(step):
            yield from _outer_steps(inner, depth - 1)
