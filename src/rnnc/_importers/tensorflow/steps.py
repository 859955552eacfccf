"""The body of a scan, whose sequences are found while it is traced.

TensorFlow's loops fetch their input with a counter. Handing each step its slice instead lets the passes hoist
the input projection, skip finished rows, and stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rnnc import _trace as t
from rnnc._importers import sizes
from rnnc._importers.symbolic import is_pure
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Graph, Value
from rnnc._ir.types import TensorType
from rnnc._ops import Scan
from rnnc._ops.rules import replaced
from rnnc._trace import Tensor
from rnnc._trace.builder import Builder, current
from rnnc._trace.tensor import emit_all


@dataclass(frozen=True)
class Line:
    """A position that moves evenly with the count of steps."""

    start: Dim
    stride: int

    def room(self, size: Dim) -> Dim:
        """How many steps stay inside an axis, if the first does."""
        return dims.maximum(
            (size - 1 - self.start if self.stride > 0 else self.start) // abs(self.stride) + 1, 0
        )


@dataclass(frozen=True)
class Walk:
    """An outer tensor that each step reads one slice of."""

    source: Value
    axis: int
    line: Line


class Step:
    """Made inside the builder of the body."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.counter = sizes.evaluator().unknown(low=0)
        self.number = self.blank(TensorType(t.INT, ()))  # of steps taken
        sizes.evaluator().found[self.number.value] = np.array(self.counter, object)
        self.walks: dict[Walk, Tensor] = {}
        self.masks: dict[tuple[Value, Line], Tensor] = {}  # position < each element of an outer tensor

    def blank(self, type: TensorType) -> Tensor:
        return Tensor(self.builder.input(type))

    def line(self, position: Dim) -> Line | None:
        start = dims.substitute(position, {str(self.counter): 0})
        stride = dims.exact_quotient(position - start, self.counter)
        return Line(start, stride) if is_pure(start) and isinstance(stride, int) and stride else None

    def read(self, x: Tensor, axis: int, position: Dim) -> Tensor | None:
        """`x` at `position` along `axis`, if the scan can hand that to the step."""
        line = self.line(position)
        if line is None or not self._is_outer(x) or not dims.at_least(line.start, 0):
            return None
        if (walk := Walk(x.value, axis, line)) not in self.walks:
            self.walks[walk] = self.blank(x.type.with_shape(replaced(x.shape, axis)))
        return self.walks[walk]

    def is_before(self, position: Tensor, lengths: Tensor) -> Tensor | None:
        """position < lengths, if the scan can hand that to the step."""
        if position.type != self.number.type or not lengths.ndim or not self._is_outer(lengths):
            return None
        if (line := self.line(sizes.scalar_of(position))) is None:
            return None
        if (lengths.value, line) not in self.masks:
            self.masks[lengths.value, line] = self.blank(TensorType(t.BOOL, lengths.shape))
        return self.masks[lengths.value, line]

    def scan(
        self,
        length: Dim,
        carries: Sequence[tuple[Tensor, Tensor, Tensor]],
        results: Sequence[Tensor],
        early_exit: bool = False,
    ) -> list[Tensor]:
        """Called outside the body. A carry is its initial value, its blank and its next value."""
        with self.builder.active():
            outputs = tuple(self.builder.adopt(y.value) for y in [*(row[2] for row in carries), *results])
        used = self.builder.finish([], outputs)
        sequences: dict[Value, Tensor] = {}
        for walk, item in self.walks.items():
            if used.use_count(item.value):
                steps = t.narrow(Tensor(walk.source), walk.axis, walk.line.start, length, walk.line.stride)
                sequences[item.value] = t.moveaxis(steps, walk.axis, 0)
        for (lengths, line), item in self.masks.items():
            if used.use_count(item.value):
                positions = (
                    t.arange(length) if line == Line(0, 1) else t.arange(length) * line.stride + line.start
                )
                sequences[item.value] = t.expand_dims(positions, *range(1, item.ndim + 1)) < Tensor(lengths)
        blanks = [row[1].value for row in carries]
        if used.use_count(self.number.value) and self.number.value not in blanks:
            sequences[self.number.value] = t.arange(length)
        captures = {outer: inner for outer, inner in self.builder.captures.items() if used.use_count(inner)}
        body = Graph((*captures.values(), *blanks, *sequences), used.nodes, outputs)
        op = Scan(body, length, len(captures), len(carries), early_exit=early_exit)
        return emit_all(op, *map(Tensor, captures), *(row[0] for row in carries), *sequences.values())

    def _is_outer(self, x: Tensor) -> bool:
        return current() is self.builder and (x.known is not None or not self.builder.owns(x.value))
