"""TF2's TensorList and TF1's TensorArray. A list exists only while tracing, and ends as a stacked tensor."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers import sizes
from rnnc._importers.symbolic import is_pure
from rnnc._importers.tensorflow.arrays import Element
from rnnc._importers.tensorflow.values import Handle, Typed
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Shape
from rnnc._library import indexing
from rnnc._trace import Tensor


class WholeListNeeded(BaseException):
    """A step reads a list that its loop only gathers, so the loop is traced again with that as a state."""

    def __init__(self, items: TensorList) -> None:
        self.items = items


@dataclass(frozen=True, eq=False)
class Write:
    position: Tensor | None  # None appends, inside a loop
    item: Tensor


@dataclass(frozen=True, eq=False)
class TensorList(Handle):
    """The items are `stack`, or else zeros, and then `writes` in order."""

    size: Dim
    element: Element
    shape: Shape | None = None  # of an item, where the graph says
    stack: Tensor | None = None
    writes: tuple[Write, ...] = ()
    grows: bool = False  # a write beyond the end lengthens it
    gatherer: object = None  # inside a loop that has left the earlier items outside: its key for the list
    refusal = "a list, where only a tensor is supported; stack() it first"

    @property
    def item_shape(self) -> Shape:
        if self.stack is not None:
            return self.stack.shape[1:]
        if self.writes:
            return self.writes[0].item.shape
        if self.shape is None:
            raise UnsupportedError("a list is read before any item gives its shape; give it an element_shape")
        return self.shape

    def stacked(self) -> Typed:
        if self.gatherer is not None:
            raise WholeListNeeded(self)
        positions = [sizes.scalar_of(write.position) for write in self.writes if write.position is not None]
        if self.size == len(set(positions)) != 0 and all(isinstance(x, int) for x in positions):
            items = {position: write.item for position, write in zip(positions, self.writes)}
            return Typed(t.stack([items[index] for index in range(len(items))]), self.element)
        stack = self._padded(self.size, self.item_shape)
        for position, write in zip(positions, self.writes):
            item = t.with_shape(write.item, stack.shape[1:], "the items of a list must have one shape")
            if is_pure(position):
                stack = indexing.update_slice(stack, t.expand_dims(item, 0), [position])
            elif write.position is not None:
                t.check_range(write.position, 0, self.size - 1, "position")
                stack = t.scatter(stack, write.position, item)
        return Typed(stack, self.element)

    def holding(self, stack: Tensor) -> TensorList:
        return replace(self, size=stack.shape[0], stack=stack, writes=(), gatherer=None)

    def written(self, position: Tensor, item: Tensor, grows: bool = False) -> TensorList:
        size, place = self.size, sizes.scalar_of(position)
        if (grows or self.grows) and self.gatherer is None:
            size = dims.maximum(size, sizes.size_of(position, "a position that lengthens a list") + 1)
        if is_pure(place) and self.gatherer is None:
            t.require_at_least(dims.minimum(place, size - 1 - place), 0, "a write must lie inside its list")
        return replace(
            self, size=size, writes=(*self.writes, Write(position, item)), grows=grows or self.grows
        )

    def appended(self, item: Tensor) -> TensorList:
        if self.gatherer is not None:
            return replace(self, writes=(*self.writes, Write(None, item)), grows=True)
        return self.written(t.as_tensor(self.size), item, grows=True)

    def placed(self, start: Dim, block: Tensor) -> TensorList:
        """With the items of `block` written from `start` on."""
        end = start + block.shape[0]
        size = dims.maximum(self.size, end) if self.grows else self.size
        t.require_at_least(dims.minimum(start, size - end), 0, "a write must lie inside its list")
        if self.gatherer is not None:
            raise WholeListNeeded(replace(self, shape=block.shape[1:]))
        if self.is_blank or (start, end) == (0, size):
            return self.holding(t.pad(block, [(start, size - end), *[(0, 0)] * (block.ndim - 1)]))
        earlier = self.holding(self.stacked())._padded(size, block.shape[1:])
        return self.holding(indexing.update_slice(earlier, block, [start]))

    def resized(self, size: Dim) -> TensorList:
        if self.is_blank:
            return replace(self, size=size)
        return self.holding(self.holding(self.stacked())._padded(size, self.item_shape))

    @property
    def is_blank(self) -> bool:
        return self.stack is None and not self.writes and self.gatherer is None

    def _padded(self, size: Dim, shape: Shape) -> Tensor:
        """`stack`, cut or filled to `size` items."""
        if self.stack is None:
            return t.broadcast_to(Typed(0, self.element), (size, *shape))
        return t.pad(self.stack, [(0, size - self.stack.shape[0]), *[(0, 0)] * len(shape)])
