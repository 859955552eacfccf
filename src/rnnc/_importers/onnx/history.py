"""What a loop's step may read of the results that it has gathered: the last one, and how many there are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rnnc import _trace as t
from rnnc._importers import sizes
from rnnc._importers.onnx.values import FAR, INT64, Item, ShapeChangeError, TensorList, Typed
from rnnc._trace import Tensor


@dataclass(frozen=True, eq=False)
class History(TensorList):
    """A growing sequence, or a tensor that grows along `axis`, where `last` has size 1."""

    last: Typed
    count: Tensor
    axis: int | None

    def holding(self, last: Tensor) -> "History":
        return replace(self, last=self.last.holding(last))

    def read(self, op: str, operands: Sequence[Item], attributes: Mapping[str, Any]) -> Item:
        """The result of an operator whose first input is this, and whose others are `operands`."""
        match op, operands:
            case "Identity", []:
                return self
            case (("Concat" | "SequenceInsert"), [Typed() as new]) if self._continues(new, attributes):
                return replace(self, last=new, count=self.count + 1)
            case "SequenceLength", []:
                return Typed(self.count, INT64)
            case "SequenceAt", [Typed() as position] if self._is_last(position):
                return self.last
            case "Shape", []:
                shape = [self.count if a == self.axis else size for a, size in enumerate(self.last.shape)]
                return Typed(t.stack(shape[attributes.get("start") : attributes.get("end")]), INT64)
            case "Gather", [Typed() as position] if self._is_along(attributes) and self._is_last(position):
                assert self.axis is not None
                return (
                    self.last if position.ndim else Typed(t.squeeze(self.last, self.axis), self.last.element)
                )
            case "Slice", [Typed(), Typed(), *_] if (kept := self._sliced(*operands)) is not None:
                return kept
        raise ShapeChangeError("a step reads more of a growing state than its last item and its length")

    def _is_along(self, attributes: Mapping[str, Any]) -> bool:
        return self.axis is None or t.axis_of(attributes.get("axis", 0), self.last.ndim) == self.axis

    def _continues(self, new: Typed, attributes: Mapping[str, Any]) -> bool:
        return new.type == self.last.type and self._is_along(attributes)

    def _is_last(self, position: Tensor) -> bool:
        if position.ndim > 1 or position.type.size != 1:
            return False
        return sizes.scalar_of(position) in (-1, sizes.scalar_of(self.count) - 1)

    def _sliced(self, starts: Item, ends: Item, axes: Item = None, steps: Item = None) -> Item:
        """For `[:]` and `[-1:]`; None for any other slice."""
        firsts, lasts, chosen, strides = (
            sizes.integers_of(x, "the slice") if isinstance(x, Typed) else []
            for x in (starts, ends, axes, steps)
        )
        if set(strides) - {1} or any(last < FAR for last in lasts):
            return None
        pairs = zip(chosen or range(len(firsts)), firsts, strict=True)
        cuts = [(t.axis_of(axis, self.last.ndim), first) for axis, first in pairs if first]
        return self.last if cuts == [(self.axis, -1)] else None if cuts else self
