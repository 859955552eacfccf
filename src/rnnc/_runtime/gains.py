"""Whether sequences are faster in a batch than by themselves.

These are estimates and not timings, so that the same sequences always give the same bits. They lean towards
running alone, which costs what a loop does. For the same reason, each call must gain enough to pay for its
proof, even if an earlier call has already found that. Times are in microseconds.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

from rnnc._analysis.draws import samples
from rnnc._backends import Executable, RowTimes, Settings
from rnnc._host import fork_safety
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Graph
from rnnc._ops import Composite, Cond, Scan

_CALL = 1.2  # of one sequence, besides its ports
# Looking for batches, and keeping a row until then. The model's weights have pushed that code out of cache.
_PLANNING, _WAITING = 150, 8
_BATCH, _BATCH_PORT = 15, 8  # calling a batch, and making or opening the array of each port
_ROW_PORT = 0.8  # copying a row into or out of a port
_TENSOR_PORT = 2  # between a torch tensor and an array
_BYTES = 3000  # that are copied in a microsecond
_PROOF_OF_NODE = 80
_STAKE, _DOUBTFUL_STAKE = 0.25, 0.02


class Estimate:
    """The back end's times, with what `Engine.map` adds to them. Each part is found when first needed."""

    def __init__(self, executable: Executable, graph: Graph, batch: Expr | None) -> None:
        self._executable, self._graph, self._batch = executable, graph, batch
        self._bound: tuple[Dim, float] | None = None
        self._times: tuple[Callable[[Mapping[str, int]], RowTimes], int, Dim] | None = None

    @property
    def proof(self) -> float:
        return (self._bound or self._find_bound())[1]

    def at_best(self, sizes: Mapping[str, int]) -> RowTimes:
        """Only the gain is known, and that errs on the high side. It takes a tenth of the time of `at`."""
        gain, _ = self._bound or self._find_bound()
        return RowTimes(dims.evaluate(gain, _Sizes(sizes)) / 1000 + _CALL, 0, 0)

    def at(self, sizes: Mapping[str, int], is_torch: bool) -> RowTimes:
        native, ports, copied = self._times or self._find_times()
        alone, each, once, most = native(sizes)
        each += ports * (_ROW_PORT + is_torch * _TENSOR_PORT) + dims.evaluate(copied, _Sizes(sizes)) / _BYTES
        return RowTimes(alone + _CALL, each, once + _BATCH + ports * _BATCH_PORT, most)

    def fewest_rows(self, times: RowTimes) -> float:
        """With which it is worth looking for batches. Half of the gain is taken to go on padding.

        That caution does not apply to the proof, which `repays` weighs against the real batches.
        """
        gain = (times.alone - times.each - _WAITING) / 2
        is_enough = gain > 0 and gain * times.most_rows > times.once
        return max((times.once + _PLANNING + self.proof / 2) // gain + 1, 2) if is_enough else math.inf

    def repays(self, gain: float, loop: float, is_likely: bool) -> bool:
        """Whether to seek a proof. One that fails must cost little beside the `loop` that then runs."""
        return self.proof <= min(gain, loop * (_STAKE if is_likely else _DOUBTFUL_STAKE))

    def _settings(self) -> Settings:
        # What a row draws depends on its batch, and a seed must give the same numbers with any threads.
        return Settings(threads=1) if samples(self._graph) else self._executable.settings

    def _find_bound(self) -> tuple[Dim, float]:
        gain = self._executable.backend.most_gain(self._graph, self._settings())
        self._bound = gain, _PROOF_OF_NODE * _count(self._graph)
        return self._bound

    @fork_safety.delayed()
    def _find_times(self) -> tuple[Callable[[Mapping[str, int]], RowTimes], int, Dim]:
        native = self._executable.backend.row_times(self._graph, self._batch, self._settings())
        ports = (*self._graph.input_types, *self._graph.output_types)
        self._times = native, len(ports), sum(x.size * x.dtype.numpy.itemsize for x in ports)
        return self._times


def rows_that_gain(rows: Sequence[RowTimes], start: int, end: int) -> tuple[int, float]:
    """How many from `start` on should share a call, and the time saved. Each is padded like the first."""
    _, each, cost, most = rows[start]
    count, most = 0, min(end - start, most)
    while count < most and (gain := rows[start + count].alone - each) > 0:
        count, cost = count + 1, cost - gain
    return (count, -cost) if cost < 0 and count > 1 else (1, 0)


class _Sizes(dict[str, int]):
    def __missing__(self, name: str) -> int:
        """The longest axis stands in for the sizes that are measured."""
        return max(self.values())


def _count(graph: Graph) -> int:
    bodies = (node.op.graphs for node in graph.nodes if isinstance(node.op, Composite | Cond | Scan))
    return len(graph.nodes) + sum(map(_count, chain(*bodies)))
