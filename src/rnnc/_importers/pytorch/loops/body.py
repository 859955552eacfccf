"""One symbolic step of a loop, and the scan that it becomes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
from rnnc._ops import Broadcast, Composite, Constant, Scan
from rnnc._trace import Tensor
from rnnc._trace.builder import Builder, current, current_source
from rnnc._trace.tensor import emit_all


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


@dataclass(eq=False)
class Carry:
    initial: Tensor
    inner: Tensor
    following: Tensor
    final: Tensor
    wanted: bool  # after the loop
    blank: bool  # its initial value means nothing


@dataclass(eq=False)
class Result:
    inner: Tensor
    peeled: Tensor | None  # the same result of the step before the loop, if that was run alone
    stacked: Tensor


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
        self._items: dict[_Item, Value] = {}
        self._counter: Value | None = None
        self._carries: list[Carry] = []
        self._results: list[Result] = []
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
        if key not in self._items:
            self._items[key] = self._builder.input(x.type.with_shape(x.shape[:axis] + x.shape[axis + 1 :]))
        return Tensor(self._items[key])

    def counter(self) -> Tensor:
        if self._counter is None:
            self._counter = self._builder.input(t.as_tensor(0).type)
        return Tensor(self._counter)

    def carry(self, initial: Tensor, wanted: bool = True, blank: bool = False) -> Carry:
        inner = Tensor(self._builder.input(initial.type))
        self._carries.append(Carry(initial, inner, inner, initial, wanted, blank))
        return self._carries[-1]

    def result(self, inner: Tensor, peeled: Tensor | None = None) -> Result:
        self._results.append(Result(inner, peeled, inner))
        return self._results[-1]

    def gathered(self, item: Any) -> Any:
        """The columns of a comprehension, given the item that this pass of it made."""
        if id(item) not in self._gathered:
            self._results = []
            with self.running():
                results = map_leaves(lambda x: self.result(tensor_of(x)) if is_numeric(x) else x, item)
            self.close()
            columns = map_leaves(
                lambda y, x: Proxy.like(y.stacked, x) if isinstance(y, Result) else y, results, item
            )
            self._gathered[id(item)] = item, columns
            session().unclaimed = [body for body in session().unclaimed if body not in (self, self.partner)]
        return self._gathered[id(item)][1]

    def close(self, may_absorb: bool = False) -> None:
        """Emits the scan, and fills in the final carries and the stacked results."""
        if self.guessed:
            raise irregular(self.guessed, self)
        builder, carries = self._builder, self._needed_carries()
        outputs = [
            builder.adopt(y.value) for y in [c.following for c in carries] + [r.inner for r in self._results]
        ]
        used = {value for node in builder.finish([], outputs).nodes for value in node.inputs} | set(outputs)
        items = {key: value for key, value in self._items.items() if value in used}
        captures = {outer: inner for outer, inner in builder.captures.items() if inner in used}
        counters = [self._counter] if self._counter in used and self._counter is not None else []
        with builder.outer.active(), t.layer(self._source):
            initial = [carry.initial for carry in carries]
            if (
                may_absorb
                and not counters
                and (earlier := self._before_peeling(carries, outputs)) is not None
            ):
                initial, self.absorbed = earlier, 1
            count = self.count + self.absorbed
            reverse = bool(items) and all(key.stride < 0 for key in items)
            sequences = [self._sequence(key, count, reverse) for key in items]
            sequences += [flipped(t.arange(count)) if reverse else t.arange(count) for _ in counters]
            inputs = [
                *captures.values(),
                *(carry.inner.value for carry in carries),
                *items.values(),
                *counters,
            ]
            op = Scan(builder.finish(inputs, outputs), count, len(captures), len(carries), reverse)
            unchanged = dict(zip([*items.values(), *counters], sequences))
            if not carries and all(y in unchanged for y in outputs) and not op.body.has_effect:
                finals = [unchanged[y] for y in outputs]  # as in zip(*outputs)
            else:
                finals = emit_all(op, *map(Tensor, captures), *initial, *sequences)
            for carry, final in zip(carries, finals):
                carry.final = final
            for result, stacked in zip(self._results, finals[len(carries) :]):
                result.stacked = flipped(stacked) if reverse else stacked
        session().looped.add(count)

    def _needed_carries(self) -> list[Carry]:
        needed = {carry for carry in self._carries if carry.wanted}
        while True:
            roots = [y.value for y in [c.following for c in needed] + [r.inner for r in self._results]]
            used = {value for node in self._builder.finish([], roots).nodes for value in node.inputs} | set(
                roots
            )
            more = {carry for carry in self._carries if carry.inner.value in used} - needed
            if not more:
                return [carry for carry in self._carries if carry in needed]
            needed |= more

    def _sequence(self, key: _Item, count: Dim, reverse: bool) -> Tensor:
        start, stride = key.start - self.absorbed * key.stride, key.stride
        if reverse:
            start, stride = start + (count - 1) * stride, -stride
        return t.narrow(t.moveaxis(Tensor(key.source), key.axis, 0), 0, start, count, stride)

    def _before_peeling(self, carries: list[Carry], outputs: list[Value]) -> list[Tensor] | None:
        """If the step that was run alone is this step on some state, such as zeros for None, that state."""
        peeled = [None if carry.blank else carry.initial for carry in carries]
        if any(result.peeled is None for result in self._results):
            return None
        twins = {inner: outer for outer, inner in self._builder.captures.items()}
        try:
            for key, inner in self._items.items():
                twins[inner] = pick(Tensor(key.source), key.axis, key.start - key.stride).value
        except IllTypedError:
            return None
        pairs = zip(outputs, peeled + [result.peeled for result in self._results])
        pending = [(inner, outer.value) for inner, outer in pairs if outer is not None]
        while pending:
            inner, outer = pending.pop()
            is_new = inner not in twins
            if twins.setdefault(inner, outer) is not outer or inner.type != outer.type:
                return None
            if is_new and inner.node is not None:
                if outer.node is None or not _same_op(inner.node.op, outer.node.op):
                    return None
                if inner.node.outputs.index(inner) != outer.node.outputs.index(outer):
                    return None
                pending += zip(inner.node.inputs, outer.node.inputs, strict=False)
                if len(inner.node.inputs) != len(outer.node.inputs):
                    return None
        return [Tensor(twins.get(carry.inner.value, carry.initial.value)) for carry in carries]


def _same_op(a: Op, b: Op) -> bool:
    if isinstance(a, Composite) and isinstance(b, Composite):
        return (a.name, a.operands, a.attributes) == (b.name, b.operands, b.attributes)
    return a == b
