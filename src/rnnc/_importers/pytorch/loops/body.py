"""One symbolic step of a loop, and the scan that it becomes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from rnnc import _trace as t
from rnnc._importers.pytorch.proxy import Proxy, is_numeric, tensor_of
from rnnc._importers.pytorch.session import session
from rnnc._importers.pytorch.steps import STEP_PREFIX, irregular, pick
from rnnc._importers.pytorch.storage import Contents, Storage, flipped
from rnnc._importers.pytorch.trees import map_leaves
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import IllTypedError, Op, Value
from rnnc._ops import Broadcast, Composite, Constant
from rnnc._ops.rules import replaced
from rnnc._trace import Tensor
from rnnc._trace.builder import Builder, current, current_source
from rnnc._trace.loops import Carry, ScanBuilder, Stack


class _StepBuilder(Builder):
    """Whatever does not depend on the step is built outside it. That is how x[t] is known for a sequence."""

    def __init__(self, parent: Builder) -> None:
        super().__init__(parent.sizes, parent)
        self.outer = parent

    def emit(self, op: Op, *operands: Value) -> tuple[Value, ...]:
        return (
            super().emit(op, *operands) if any(map(self.owns, operands)) else self.outer.emit(op, *operands)
        )

    def adopt(self, value: Value) -> Value:
        node = value.node
        if not self.owns(value) and node is not None and isinstance(node.op, Constant | Broadcast):
            return super().emit(node.op, *node.inputs)[0]  # cheaper to repeat than to store
        return super().adopt(value)


@dataclass(frozen=True)
class _Item:
    source: Value
    axis: int
    start: Dim
    stride: int


def new_step() -> Expr:
    return dims.symbol(f"{STEP_PREFIX}{session().tick()}", 0)


class Body:
    def __init__(self, count: Dim, site: str, step: Expr | None = None) -> None:
        self.count, self.site = count, site
        self.step = new_step() if step is None else step
        self.born = session().tick()
        self.first_differs = self.last_differs = False
        self.guessed = ""  # why this pass stands for the first step alone
        self.overwritten: dict[Storage, Contents] = {}
        self.partner: Body | None = None  # the other pass of a comprehension
        self.absorbed = 0  # 1 if the scan also does the step before its first
        self._builder, self._source = _StepBuilder(current()), current_source()
        self._scan, self._reverse = ScanBuilder(self._builder), False
        self._peeled: dict[Carry | Stack, Tensor | None] = {}  # as the step that was run alone left each
        self._gathered: dict[int, Any] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        bodies = session().bodies
        bodies.append(self)
        try:
            with self._builder.active():
                yield
        finally:
            bodies.remove(self)

    def owns(self, value: Value) -> bool:
        return self._builder.owns(value)

    def inside(self, x: Tensor) -> Tensor:
        """`x` as the nodes of the step refer to it."""
        return Tensor(self._builder.adopt(x.value))

    def at(self, dim: Dim, step: Dim) -> Dim:
        return dims.substitute(dim, {str(self.step): step})

    def stride(self, dim: Dim) -> Dim:
        return self.at(dim, self.step + 1) - dim

    def item(self, x: Tensor, axis: int, start: Dim, stride: int) -> Tensor:
        key = _Item(x.value, axis, start, stride)
        return self._scan.item(key, x.type.with_shape(replaced(x.shape, axis)), partial(self._sequence, key))

    def counter(self) -> Tensor:
        return self._scan.counter

    def carry(self, initial: Tensor, wanted: bool = True, blank: bool = False) -> Carry:
        """The initial value of a `blank` carry means nothing."""
        carry = self._scan.carry(initial, wanted)
        self._peeled[carry] = None if blank else initial
        return carry

    def result(self, inner: Tensor, peeled: Tensor | None = None) -> Stack:
        """`peeled` is the same result of the step before the loop, if that was run alone."""
        stack = self._scan.stack(inner)
        self._peeled[stack] = peeled
        return stack

    def gathered(self, item: Any) -> Any:
        """The columns of a comprehension, given the item that this pass of it made."""
        if id(item) not in self._gathered:
            self._scan.stacks.clear()
            with self.running():
                results = map_leaves(lambda x: self.result(tensor_of(x)) if is_numeric(x) else x, item)
            self.close()
            columns = map_leaves(
                lambda y, x: Proxy.like(y.stacked, x) if isinstance(y, Stack) else y, results, item
            )
            self._gathered[id(item)] = item, columns
            session().unclaimed = [body for body in session().unclaimed if body not in (self, self.partner)]
        return self._gathered[id(item)][1]

    def close(self, may_absorb: bool = False) -> None:
        """Emits the scan, and fills in the final carries and the stacked results."""
        if self.guessed:
            raise irregular(self.guessed, self)
        carries, step = self._scan.needed()
        items = [key for key, x in self._scan.items.items() if step.use_count(x.value)]
        with self._builder.outer.active(), t.layer(self._source):
            if may_absorb and not step.use_count(self.counter().value):
                self._absorb_peeled(carries, step.outputs)
            self._reverse = bool(items) and all(key.stride < 0 for key in items)
            self._scan.finish(self.count + self.absorbed, reverse=self._reverse)
            sequences = self._scan.sequences
            only_restacks = not carries and not step.has_effect and all(y in sequences for y in step.outputs)
            for stack, y in zip(self._scan.stacks, step.outputs[len(carries) :]):
                stacked = sequences[y] if only_restacks else stack.stacked  # as in zip(*outputs)
                stack.stacked = flipped(stacked) if self._reverse else stacked
        session().looped.add(self.count + self.absorbed)

    def _sequence(self, key: _Item, count: Dim) -> Tensor:
        start, stride = key.start - self.absorbed * key.stride, key.stride
        if self._reverse:
            start, stride = start + (count - 1) * stride, -stride
        return t.narrow(t.moveaxis(Tensor(key.source), key.axis, 0), 0, start, count, stride)

    def _absorb_peeled(self, carries: list[Carry], outputs: tuple[Value, ...]) -> None:
        """If the step that was run alone is this step on some state, such as zeros for None, start there."""
        results = [self._peeled[stack] for stack in self._scan.stacks]
        if any(result is None for result in results):
            return
        twins = {inner: outer for outer, inner in self._builder.captures.items()}
        try:
            for key, item in self._scan.items.items():
                twins[item.value] = pick(Tensor(key.source), key.axis, key.start - key.stride).value
        except IllTypedError:
            return
        pairs = zip(outputs, [self._peeled[carry] for carry in carries] + results)
        pending = [(inner, outer.value) for inner, outer in pairs if outer is not None]
        while pending:
            inner, outer = pending.pop()
            is_new = inner not in twins
            if twins.setdefault(inner, outer) is not outer or inner.type != outer.type:
                return
            if is_new and inner.node is not None:
                if outer.node is None or not _same_op(inner.node.op, outer.node.op):
                    return
                if inner.node.outputs.index(inner) != outer.node.outputs.index(outer):
                    return
                pending += zip(inner.node.inputs, outer.node.inputs, strict=False)
                if len(inner.node.inputs) != len(outer.node.inputs):
                    return
        for carry in carries:
            carry.initial = Tensor(twins.get(carry.inner.value, carry.initial.value))
        self.absorbed = 1


def _same_op(a: Op, b: Op) -> bool:
    if isinstance(a, Composite) and isinstance(b, Composite):
        return (a.name, a.operands, a.attributes) == (b.name, b.operands, b.attributes)
    return a == b
