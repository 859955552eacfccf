"""Finding the first layer whose results differ, by comparing the source's layers with the graph's values.

Importers do not say which value is which layer's result, so the two are matched by content. A layer has
diverged if one of its results in the source is nowhere in the graph, and the layer's nodes give a value of
the same shape that matches none of its results.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rnnc._backends import Settings, backend_for, build
from rnnc._ir import dims
from rnnc._ir.binding import bind_sizes
from rnnc._ir.graph import Value
from rnnc._ir.program import Port, Program
from rnnc._ir.types import Array
from rnnc._ops import Constant
from rnnc._verify.errors import agree, allowance, are_alike, differences, within
from rnnc._verify.frameworks.base import Framework, Observation
from rnnc._verify.recording import Recorder


@dataclass(frozen=True)
class Finding:
    layer: str
    step: int | None
    detail: str


@dataclass(frozen=True)
class _Sample:
    value: Value
    array: Array
    step: int | None = None  # which run of a loop's body gave it


class Locator:
    """Works on one set of inputs, in the order and types of the graph's."""

    def __init__(self, program: Program, inputs: Sequence[Array], time: str | None, tolerance: float) -> None:
        self._program, self._inputs, self._time, self._tolerance = program, inputs, time, tolerance
        self._recorder = Recorder(bind_sizes(program, [array.shape for array in inputs]))
        self.outputs = self._recorder.run(program.graph, inputs)  # what the graph means, in float64

    def in_graph(self, framework: Framework, observations: Sequence[Observation]) -> Finding | None:
        """For a graph that differs from the source."""
        borders: dict[str, tuple[list[Value], list[Value]]] = {}
        calls: dict[str, int] = defaultdict(int)
        for position, seen in enumerate(observations):
            if seen.layer not in borders:
                borders[seen.layer] = self._border(partial(framework.holds, seen.layer))
            entering, leaving = borders[seen.layer]
            call, calls[seen.layer] = calls[seen.layer], calls[seen.layer] + 1
            if (found := self._mismatch(leaving, seen.outputs, call)) is None:
                continue
            sources = {x.node.source for x in entering if x.node}
            before = (x for x in observations[:position] if any(framework.holds(x.layer, s) for s in sources))
            inputs = seen.inputs or [y for x in before for y in x.outputs]
            earlier = self._mismatch(entering, inputs, call, anywhere=False)
            if earlier is not None and earlier[0].value.node is not None and earlier[0].value.node.source:
                detail = f"It gives {seen.layer!r} an input that differs"
                return self._finding(earlier[0].value.node.source, *earlier, detail)
            return self._finding(framework.title(seen.layer), *found, "Its result differs")
        for seen in observations:
            given = [y for value in borders[seen.layer][1] for y in self._recorder.arrays[value]]
            if given and seen.outputs and not any(y.shape == z.shape for y in given for z in seen.outputs):
                shapes = f"{list(given[0].shape)}, not {list(seen.outputs[0].shape)}"
                if given[0].ndim == seen.outputs[0].ndim and given[0].size != seen.outputs[0].size:
                    return Finding(framework.title(seen.layer), None, f"Its result has shape {shapes}.")
        return None

    def in_native_code(self, threads: int | None) -> Finding | None:
        """For native code that differs from its own graph. Each layer's results become outputs."""
        graph = self._program.graph
        values = [
            value
            for node in graph.nodes
            for value in node.outputs
            if node.inputs
            and (value in graph.outputs or any(u.source != node.source for u in graph.users[value]))
        ]
        ports = tuple(Port(f"y{index}", value.type.dtype.value) for index, value in enumerate(values))
        probe = replace(self._program, graph=replace(graph, outputs=tuple(values)), outputs=ports, state=())
        for value, got in zip(values, build(backend_for(), probe, Settings(threads)).run(self._inputs)):
            expected = self._recorder.arrays[value][0]
            if (
                value.node is not None
                and got.shape == expected.shape
                and not agree(got, expected, self._tolerance)
            ):
                detail = "The graph agrees with the source, but the native code differs from the graph"
                return self._finding(value.node.source, _Sample(value, got), expected, detail)
        return None

    def first_step(self, value: Value, is_wrong: Array) -> int | None:
        """The first position along time that is wrong, if the value has a time axis."""
        axes = [
            a
            for a, size in enumerate(value.type.shape)
            if {s.name for s in dims.symbols(size)} == {self._time}
        ]
        if not axes or is_wrong.ndim != value.type.rank:
            return None
        wrong = np.argwhere(is_wrong)
        return int(wrong[:, axes[0]].min()) if len(wrong) else None

    def _border(self, is_inside: Callable[[str], bool]) -> tuple[list[Value], list[Value]]:
        """The values that enter a layer's nodes, and those that leave them."""
        entering: dict[Value, None] = {}
        leaving: dict[Value, None] = {}
        for graph in self._recorder.graphs:
            for node in (node for node in graph.nodes if is_inside(node.source)):
                entering |= {x: None for x in node.inputs if x.node and not is_inside(x.node.source)}
                for value in node.outputs:
                    if value in graph.outputs or not all(
                        is_inside(user.source) for user in graph.users[value]
                    ):
                        leaving[value] = None
        return [x for x in entering if x.node and not isinstance(x.node.op, Constant)], list(leaving)

    def _mismatch(
        self, values: list[Value], seen: Sequence[Array], call: int, anywhere: bool = True
    ) -> tuple[_Sample, Array] | None:
        """A value and an array of `seen` that it should equal, and that no value `anywhere` else does."""
        samples = []
        for value in values:
            runs = self._recorder.arrays[value]
            if len(runs) == 1 or call < len(runs):
                samples.append(
                    _Sample(value, runs[0]) if len(runs) == 1 else _Sample(value, runs[call], call)
                )
        strays = [x for x in samples if not any(agree(x.array, y, self._tolerance) for y in seen)]
        for expected in seen:
            rivals = [x for x in strays if are_alike(x.array, expected)]
            arrays = self._recorder.arrays.values() if anywhere else [[x.array for x in samples]]
            if rivals and not self._is_among(expected, (array for runs in arrays for array in runs)):
                return min(rivals, key=lambda x: differences(x.array, expected).mean()), expected
        return None

    def _is_among(self, expected: Array, arrays: Iterable[Array]) -> bool:
        allowed = allowance(expected, self._tolerance)
        return any(within(array, expected, allowed) for array in arrays)

    def _finding(self, layer: str, sample: _Sample, expected: Array, detail: str) -> Finding:
        apart = differences(sample.array, expected)
        step, largest = (
            self.first_step(sample.value, apart > allowance(expected, self._tolerance)),
            apart.max(),
        )
        return Finding(layer, sample.step if step is None else step, f"{detail}, by up to {largest:.1e}.")
