"""The gradient of one value, kept as a sum of terms until something needs it whole."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import TypeAlias

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Shape
from rnnc._ir.types import DType
from rnnc._ops.rules import replaced
from rnnc._trace import Tensor
from rnnc._trace.tensor import emit


@dataclass(frozen=True, eq=False)
class Rows:
    """A sparse gradient: `values[i]` at row `positions[i]`, and zero elsewhere. Repeated positions add up."""

    positions: Tensor
    values: Tensor

    @staticmethod
    def flattened(positions: Tensor, values: Tensor) -> Rows:
        count, rest = positions.type.size, values.shape[positions.ndim :]
        return Rows(t.reshape(positions, [count]), t.reshape(values, [count, *rest]))


@dataclass(frozen=True, eq=False)
class Piece:
    """The gradient of a slice: `values` from `start` along `axis`, and zero elsewhere."""

    axis: int
    start: Dim
    values: Tensor

    @property
    def stop(self) -> Dim:
        return self.start + self.values.shape[self.axis]


class Cotangent:
    def __init__(self, shape: Shape, dtype: DType = t.FLOAT) -> None:
        self.shape, self.dtype = shape, dtype
        self.rows: list[Rows] = []
        self._whole: list[Tensor] = []
        self._pieces: list[Piece] = []

    def add(self, term: Term) -> None:
        if isinstance(term, Cotangent):
            self.rows += term.rows
            self._whole += term._whole
            self._pieces += term._pieces
        elif isinstance(term, Rows):
            self.rows.append(term)
        elif isinstance(term, Piece):
            self._pieces.append(term)
        else:
            assert term.shape == self.shape, (term, self.shape)
            self._whole.append(term)

    def without_rows(self) -> Tensor | None:
        """The sum of the other terms, if there are any."""
        terms = [*self._whole, *(self._joined(run) for run in _disjoint_runs(self._pieces))]
        return reduce(add, terms) if terms else None

    def dense(self) -> Tensor:
        total = self.without_rows()
        total = t.zeros(self.shape, self.dtype) if total is None else total
        for rows in self.rows:
            total = emit(ops.Scatter("add"), total, rows.positions, rows.values)
        return total

    def _joined(self, run: list[Piece]) -> Tensor:
        """Pieces that do not overlap as one concatenation, which is cheaper than a sum of padded ones."""
        axis, parts = run[0].axis, []
        reached: Dim = 0
        for piece in run:
            parts += [t.zeros(replaced(self.shape, axis, piece.start - reached)), piece.values]
            reached = piece.stop
        parts.append(t.zeros(replaced(self.shape, axis, self.shape[axis] - reached)))
        return t.concatenate(parts, axis)


Term: TypeAlias = Tensor | Rows | Piece | Cotangent


def _disjoint_runs(pieces: list[Piece]) -> list[list[Piece]]:
    """Groups of pieces along one axis, each in order and sure not to overlap."""

    def rough_start(piece: Piece) -> int:
        return dims.evaluate(piece.start, {item.name: 1 << 20 for item in dims.symbols(piece.start)})

    runs: list[list[Piece]] = []
    for piece in sorted(pieces, key=rough_start):
        for run in runs:
            if run[-1].axis == piece.axis and dims.at_least(piece.start, run[-1].stop):
                run.append(piece)
                break
        else:
            runs.append([piece])
    return runs
