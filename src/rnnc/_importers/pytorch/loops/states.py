"""The ways in which a step changes what was there before the loop, each with its place in a scan.

A state is made as a step begins. `entering` is what the step finds; `leave` is shown what the step left, and
says whether that is of this kind; `final` is what the code after the loop finds.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from rnnc import _trace as t
from rnnc._importers.pytorch.loops.body import Body
from rnnc._importers.pytorch.loops.heap import Entry
from rnnc._importers.pytorch.numbers import dim_of, number
from rnnc._importers.pytorch.proxy import Proxy, is_number, is_numeric, proxy_of, tensor_of
from rnnc._importers.pytorch.sequences import Collected, Earlier, Run, useless
from rnnc._importers.pytorch.steps import irregular, pick, varies
from rnnc._importers.pytorch.storage import Contents, Row, Storage, write_slice
from rnnc._importers.pytorch.trees import leaves, map_leaves
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ops import Concat, Slice
from rnnc._trace import Tensor
from rnnc._trace.loops import Carry, Stack


class State(Protocol):
    entering: Any
    kept: list[Any]  # what `leave` found that outlives the step

    def leave(self, after: Entry) -> bool: ...

    def final(self) -> Any: ...


def _fitted(x: Tensor, like: Tensor) -> Tensor | None:
    """`x` with the type of `like`, if the example shows no difference between them."""
    pairs = list(zip(x.shape, like.shape))
    alike = all(a == b or (1 not in (a, b) and t.hint(a) == t.hint(b)) for a, b in pairs)
    if x.dtype != like.dtype or x.ndim != like.ndim or not alike:
        return None
    return t.with_shape(x, like.shape, "a state must keep its shape from step to step")


class Carried:
    """A tensor or number that is replaced."""

    def __init__(self, body: Body, before: Entry, wanted: bool) -> None:
        doubt = before.value.memory.in_doubt if isinstance(before.value, Proxy) else ""
        if doubt:  # harmless if a step replaces it unread
            t.require_at_least(body.count, 1, f"the loop at {body.site} needs that many steps")
        initial = (
            t.zeros(before.value.form.shape, before.value.form.dtype) if doubt else tensor_of(before.value)
        )
        self._carry = body.carry(initial, wanted)
        self._width = proxy_of(before.value).width if isinstance(before.value, torch.Tensor) else None
        self.entering, self.kept = Proxy.of(self._carry.inner, self._width), list[Any]()
        self.entering.memory.in_doubt, self.entering.holds_numbers = doubt, is_number(before.value)

    def leave(self, after: Entry) -> bool:
        keeps_kind = is_numeric(after.value) and self._keeps_kind(after.value)
        following = _fitted(tensor_of(after.value), self._carry.inner) if keeps_kind else None
        if following is not None:
            self._carry.following, self.kept = following, [after.value]
        return following is not None

    def _keeps_kind(self, value: Any) -> bool:
        """A Python float and a float64 tensor are held alike, but only the tensor widens what it meets."""
        if self._carry.inner.dtype == t.DOUBLE:
            return is_number(value) == self.entering.holds_numbers
        return not isinstance(value, torch.Tensor) or proxy_of(value).width == self.entering.width

    def final(self) -> Any:
        final = Proxy.of(self._carry.final, self._width)
        final.holds_numbers = all(map(is_number, self.kept))
        return final


class Counted:
    """An integer that goes up by `stride`."""

    def __init__(self, stride: Dim, body: Body, before: Entry, wanted: bool) -> None:
        start = dim_of(before.value)
        assert start is not None
        self._body, self._value = body, start + stride * body.step
        self.entering, self.kept = number(self._value), list[Any]()

    def leave(self, after: Entry) -> bool:
        return dim_of(after.value) == self._body.at(self._value, self._body.step + 1)

    def final(self) -> Any:
        return number(self._body.at(self._value, self._body.count))


class Appended:
    """A list that gets `count` more items, at its end or its front."""

    def __init__(self, count: int, at_front: bool, body: Body, before: Entry, wanted: bool) -> None:
        self._body, self._count, self._order = body, count, -1 if at_front else 1
        self._old = before.items[:: self._order]  # from here on, as if items were appended
        self._latest: Any = None
        self._results: list[Any] = []
        length = Collected(self._old).length + body.step * count
        self._earlier = Earlier(length, None, 0 if at_front else length - 1, self._read_latest)
        self.entering, self.kept = Collected([self._earlier]), list[Any]()

    def _read_latest(self) -> Any:
        if not self._old:
            raise irregular("the first step reads from an empty list", self._body)
        if self._latest is None:
            initial = Collected(self._old[:: self._order])[min(-self._order, 0)]
            self._latest = map_leaves(lambda x: self._body.carry(tensor_of(x), wanted=False), initial)
            self._latest_items = map_leaves(
                lambda carry, x: Proxy.like(carry.inner, x), self._latest, initial
            )
        return self._latest_items

    def leave(self, after: Entry) -> bool:
        parts = after.items[:: self._order]
        if len(parts) != self._count + 1 or parts[0] is not self._earlier:
            return False
        self.kept = new = parts[1:]
        if any(isinstance(leaf, Run | Collected) for leaf in leaves(new)):
            raise irregular("each step adds a list of its own steps to a list; torch.stack that first")
        peeled = self._old[-self._count :]
        if len(peeled) < self._count or any(len(leaves(a)) != len(leaves(b)) for a, b in zip(peeled, new)):
            peeled = [map_leaves(lambda _: None, item) for item in new]
        self._results = [map_leaves(self._result, item, old) for item, old in zip(new, peeled)]
        if self._latest is None:
            return True
        for carry, value in zip(leaves(self._latest), leaves(new[-1]), strict=True):
            if (following := _fitted(tensor_of(value), carry.inner)) is None:
                return False
            carry.following = following
        return not any(x.memory.is_written for x in leaves(self._latest_items))

    def grew_at_front(self, after: Entry) -> bool:
        return self._order > 0 and len(after.items) > 1 and after.items[-1] is self._earlier

    def _result(self, value: Any, peeled: Any) -> Any:
        if not is_numeric(value):
            return value
        earlier = tensor_of(peeled) if is_numeric(peeled) else None
        return self._body.result(tensor_of(value), earlier)

    def final(self) -> Any:
        def column(item: Any, *results: Any) -> Any:
            if not isinstance(results[0], Stack):
                return results[0]
            stacks = [result.stacked for result in results]
            shape = [stacks[0].shape[0] * len(stacks), *stacks[0].shape[1:]]
            return Proxy.like(stacks[0] if len(stacks) == 1 else t.reshape(t.stack(stacks, 1), shape), item)

        absorbed = self._body.absorbed * self._count
        columns = map_leaves(column, self.kept[0], *self._results)
        run = Collected([Run(self._body.count * self._count + absorbed, columns)])
        old = self._old[: len(self._old) - absorbed]
        return Collected(old + run.parts if self._order > 0 else run[::-1].parts + old[::-1])


def joined_piece(before: Tensor, after: Tensor) -> tuple[int, bool, Tensor] | None:
    """For `after = cat([before, piece])` or its mirror: the axis, whether at the front, and the piece."""
    node = after.value.node
    if node is None or not isinstance(node.op, Concat) or node.inputs.count(before.value) != 1:
        return None
    if before.value not in (node.inputs[0], node.inputs[-1]):
        return None
    others = [Tensor(value) for value in node.inputs if value is not before.value]
    return node.op.axis, before.value is node.inputs[-1], t.concatenate(others, node.op.axis)


class Joined:
    """A tensor that grows along `axis` by torch.cat. A step may read its last rows, and no more of it."""

    def __init__(self, axis: int, body: Body, before: Entry, wanted: bool) -> None:
        self._axis, self._body, self._old = axis, body, tensor_of(before.value)
        self._inner, self._width = body.carry(self._old, wanted=False).inner, proxy_of(before.value).width
        self._tails: dict[int, tuple[Carry, Proxy]] = {}  # by their number of rows
        self.entering, self.kept = Proxy.of(self._inner, self._width), list[Any]()
        self.entering.memory.growth = axis, self._read_tail

    def _read_tail(self, count: int) -> Proxy:
        if count not in self._tails:
            reason = f"the loop at {self._body.site} reads that many rows"
            t.require_at_least(self._old.shape[self._axis], count, reason)
            carry = self._body.carry(self._last(self._old, count), wanted=False)
            self._tails[count] = carry, Proxy.of(carry.inner, self._width)
        return self._tails[count][1]

    def _last(self, x: Tensor, count: int) -> Tensor:
        return t.narrow(x, self._axis, x.shape[self._axis] - count, count)

    def leave(self, after: Entry) -> bool:
        grown, memory = after.value, self.entering.memory
        is_written = memory.is_written or any(tail.memory.is_written for _, tail in self._tails.values())
        is_unread = len(memory.reads) == 1 and not memory.asked and not is_written
        if not isinstance(grown, Proxy) or not is_unread or grown.memory.reads or grown.memory.asked:
            raise irregular(
                "a tensor that grows is also used inside the loop, other than at its end", self._body
            )
        if (found := joined_piece(self._inner, grown.read())) is None:
            return False
        axis, self._at_front, piece = found
        if axis != self._axis or (self._at_front and self._tails):
            return False
        self._result = self._body.result(piece, self._old if self._old.type == piece.type else None)
        for count, (carry, _) in self._tails.items():
            is_enough = dims.at_least(piece.shape[axis], count)
            carry.following = self._last(
                piece if is_enough else t.concatenate([carry.inner, piece], axis), count
            )
        return True

    def final(self) -> Any:
        run = Collected([Run(self._result.stacked.shape[0], Proxy.of(self._result.stacked))])
        new = torch.cat(run[::-1] if self._at_front else run, self._axis).read()  # type: ignore[attr-defined]
        parts = [new] if self._body.absorbed else [self._old, new]
        return Proxy.of(t.concatenate(parts[::-1] if self._at_front else parts, self._axis), self._width)


def last_value(body: Body, value: Any) -> Any:
    """For a variable that a step sets before reading it: for each leaf, a way to get the last value."""

    def later(leaf: Any) -> Any:
        if isinstance(leaf, Proxy) and leaf.scope is body and not leaf.memory.in_doubt:
            x = leaf.read()
            carry = body.carry(t.zeros(x.shape, x.dtype), blank=True)
            carry.following = x
            return lambda: (
                Proxy.of_numbers(carry.final) if is_number(leaf) else Proxy.of(carry.final, leaf.width)
            )
        if (dim := dim_of(leaf)) is not None and varies(dim):
            return lambda: number(body.at(dim, body.count - 1))
        if isinstance(leaf, Collected):
            return lambda: useless("a list that was built inside a loop is used after it; stack it inside")
        return lambda: leaf

    return map_leaves(later, value)


class WholeMemory:
    """Memory that is changed in place, as by `total += x`."""

    def __init__(self, body: Body, storage: Storage) -> None:
        self._storage, self._carry = storage, body.carry(storage.read())
        storage.replace(Contents(self._carry.inner))

    def leave(self) -> bool:
        self._carry.following = self._storage.read()
        return True

    def finish(self) -> None:
        self._storage.write(self._carry.final)


@dataclass
class RowPerStep:
    """Memory of which each step writes the next row, as by `out[t] = h`. The rows are a stacked result."""

    row: Row
    body: Body
    storage: Storage

    def __post_init__(self) -> None:
        body, (axis, position) = self.body, self.row
        self._stride, self._old = int(str(body.stride(position))), self.storage.contents
        self._base, self._previous = self._old.whole(), Row(axis, position - self._stride)
        self._first = body.at(position, 0)
        self._carry: Carry | None = None
        rows = {}
        earlier = self._first - self._stride
        if dims.at_least(earlier, 0) and dims.at_least(self._base.shape[axis], earlier + 1):
            initial = self._old.rows.get(Row(axis, earlier))
            self._carry = body.carry(pick(self._base, axis, earlier) if initial is None else initial, False)
            rows[self._previous] = self._carry.inner
        self.storage.replace(Contents(self._base, rows))
        self._reads = len(self.storage.reads)

    def leave(self) -> bool:
        contents, carried = self.storage.contents, {self._previous} if self._carry else set()
        if contents.base is not self._base or set(contents.rows) != {self.row, *carried}:
            return False
        for row in set(self.storage.reads[self._reads :]) - carried:  # only rows yet to be written
            ahead = None if row is None or row.axis != self.row.axis else row.position - self.row.position
            if not isinstance(ahead, int) or ahead * self._stride < 0:
                return False
        if self._carry is not None:
            if contents.rows[self._previous] is not self._carry.inner:
                return False
            self._carry.following = contents.rows[self.row]
        peeled = self._old.rows.get(Row(self.row.axis, self._first - self._stride))
        self._result = self.body.result(contents.rows[self.row], peeled)
        return True

    def finish(self) -> None:
        axis, stacked = self.row.axis, self._result.stacked
        where = Slice(axis, self._first - self.body.absorbed * self._stride, stacked.shape[0], self._stride)
        self.storage.write(write_slice(self._base, where, t.moveaxis(stacked, 0, axis)))
