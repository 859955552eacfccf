"""From a graph to steps. Elementwise and reshaping ops pile up in formulas until something needs memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Generic, TypeVar

from rnnc import _ops as ops
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Graph, Node, Op, Value
from rnnc._ops.rules import replaced
from rnnc._schedule import formulas, steps
from rnnc._schedule.formulas import Apply, Formula, Gather, Literal, Read, Total, map_views, views_of
from rnnc._schedule.fusion import Block
from rnnc._schedule.overwriting import parts_read_later
from rnnc._schedule.placement import Placement, piece
from rnnc._schedule.sizes import nominal
from rnnc._schedule.steps import Choose, Inspect, Kernel, Reduction, Repeat, Step, Update
from rnnc._schedule.views import Buffer, View, reshaped

_LARGEST_FORMULA = 64
_MOST_DEFERRED_COST = 2  # a bias and a ReLU
_WIDE_ROW = 8
_READS_THAT_REPAY_A_COPY = 16


@dataclass
class Context:
    """What all the graphs of one program share."""

    rules: Mapping[type[Op], Rule]  # `COMMON_RULES`, and a back end's own for `Contract` and `Scan`
    shared: dict[Buffer, View] = field(default_factory=dict)  # a next carry: the carry that it overwrites
    constants: dict[object, View] = field(default_factory=dict)
    serial: count[int] = field(default_factory=count)

    def symbol(self, stem: str) -> Expr:
        return steps.local_symbol(f"{stem}{next(self.serial)}")

    def only_if(self, condition: Dim, block: list[Step]) -> list[Step]:
        """`condition` is 1 or 0."""
        if isinstance(condition, int):
            return block if condition else []
        return [Repeat(self.symbol("once"), condition, block)]


C = TypeVar("C", bound=Context, covariant=True)


class Scheduler(Generic[C]):
    """Schedules one graph into `block`."""

    def __init__(self, context: C, block: Block, graph: Graph, is_body: bool = False) -> None:
        self.context = context
        self.block = block
        self.graph = graph
        self.formulas: dict[Value, Formula] = {}
        self.source = ""
        self.is_body = is_body  # of a scan or a branch, so that its operands may be carries
        self.lazy: set[Value] = set()  # only parts of these are read, so they are never stored whole
        self.repeats_cheap_formulas = True  # where a store would need a kernel of its own

    def run(self, inputs: Sequence[View | Formula], targets: Sequence[View] | None = None) -> list[View]:
        """Stores the outputs in `targets`, or wherever suits them. Gives their views."""
        graph = self.graph
        self.placement = Placement(graph, dict(reversed(list(zip(graph.outputs, targets or ())))))
        for value, given in zip(graph.inputs, inputs):
            self.formulas[value] = Read(given) if isinstance(given, View) else given
            self.lazy.update([] if isinstance(given, View) else [value])
        for node in graph.nodes:
            self.source = node.source
            if node.outputs and all(0 in value.type.shape for value in node.outputs) and not node.has_effect:
                self.formulas.update((value, Literal(0, value.type.dtype)) for value in node.outputs)
                continue
            for value in parts_read_later(graph, node, self.formulas) if self.is_body else ():
                self.formulas[value] = Read(self.copied(value))
            self.formulas.update(
                zip(node.outputs, self.context.rules[type(node.op)](self, node, node.op), strict=True)
            )
            for value in node.outputs:
                uses = graph.outputs.count(value) + sum(
                    user.inputs.count(value) for user in graph.users[value]
                )
                formula = self.formulas[value]
                too_long = sum(1 for _ in formulas.parts(formula)) > _LARGEST_FORMULA
                is_repeated = self.repeats_cheap_formulas and _is_cheaper_repeated(formula)
                is_reused = uses > 1 and value not in self.lazy and not is_repeated
                if too_long or (is_reused and not self._stays_in_pieces(value)):
                    self.settled(value)
                elif targets and not self.is_body and _is_excerpt(formula, value) and value in graph.outputs:
                    self.write(value, home := self.placement.place(value, list(range(value.type.rank))))
                    self.formulas[value] = Read(home)
        if targets is None:
            return [self.stored(value) for value in graph.outputs]
        for value, target in zip(graph.outputs, targets):
            self.write(value, target)
        return list(targets)

    def _stays_in_pieces(self, value: Value) -> bool:
        """Whether it is cut into pieces that are each used once, as gates are, and is left for their maps."""
        users = self.graph.users[value]
        if value in self.graph.outputs:
            return False
        pieces = [user.outputs[0] for user in users if isinstance(user.op, ops.Slice)]
        readers = [reader for y in pieces for reader in self.graph.users[y]]
        if (
            not len(users) == len(pieces) == len(readers)
            or sum(y.type.size for y in pieces) != value.type.size
        ):
            return False
        return all(isinstance(reader.op, ops.Elementwise) for reader in readers) and self.is_deferred(value)

    def is_deferred(self, value: Value) -> bool:
        """Leaves a cheap formula to its readers, unless a kernel that exists can store it."""
        formula = self.formulas[value]
        if not isinstance(formula, Apply) or formulas.cost(formula) > _MOST_DEFERRED_COST:
            return False
        if any(isinstance(part, Gather) for part in formulas.parts(formula)):
            return False
        view = View.fresh(value.type.dtype, value.type.shape, natural_order(formula, value.type.rank))
        if self.block.join(view, formula):
            self.formulas[value] = Read(view)
        return True

    def write(self, value: Value, target: View) -> None:
        if self.formulas[value] != Read(target):
            self.block.store(target, self.formulas[value], self.source)

    def settled(self, value: Value) -> Formula:
        """The value as a formula that costs nothing to repeat."""
        formula = self.formulas[value]
        return formula if isinstance(formula, Read | Literal) else Read(self.stored(value))

    def stored(self, value: Value) -> View:
        """The value in memory."""
        formula = self.formulas[value]
        if isinstance(formula, Read) and formula.view.buffer is not None:
            return formula.view
        view = self.placement.place(value, natural_order(formula, value.type.rank))
        self.write(value, view)
        self.formulas[value] = Read(view)
        return view

    def copied(self, value: Value) -> View:
        """The value in row-major memory of its own."""
        view = View.fresh(value.type.dtype, value.type.shape)
        self.write(value, view)
        return view

    def nested(self, graph: Graph, inputs: Sequence[View | Formula], targets: Sequence[View]) -> list[Step]:
        block = Block()
        Scheduler(self.context, block, graph, is_body=True).run(inputs, targets)
        return block.steps


def _is_excerpt(formula: Formula, value: Value) -> bool:
    """Such as the last steps of a sequence. Left until the end, it would keep the whole sequence alive."""
    if not isinstance(formula, Read) or formula.view.buffer is None or not value.type.rank:
        return False
    return not dims.symbols(*formula.view.buffer.shape) <= dims.symbols(*value.type.shape)


def _is_cheaper_repeated(formula: Formula) -> bool:
    """Whether computing it twice beats storing it. x - max(x) is one instruction, but would need a kernel."""
    if not isinstance(formula, Apply) or formulas.cost(formula) > 1:
        return False
    views = [operand.view for operand in formula.operands if isinstance(operand, Read)]
    stretched = [any(step == 0 and size != 1 for size, step in zip(v.shape, v.strides)) for v in views]
    return sorted(stretched) == [False, True] and not any(view.is_movable for view in views)


def natural_order(formula: Formula, rank: int) -> list[int]:
    """The order in memory of the formula's largest operand, so that a layout lasts from layer to layer."""

    def weight(view: View) -> tuple[bool, int]:
        size = dims.product(size for size, stride in zip(view.shape, view.strides) if stride != 0)
        return not view.is_movable, nominal(size)

    views = [part.view for part in formulas.parts(formula) if isinstance(part, Read) and part.view.buffer]
    if not views or any(isinstance(part, Gather) for part in formulas.parts(formula)):
        return list(range(rank))
    largest = max(views, key=weight)
    # A per-row value broadcast over the features has no order to keep, and there may be just one row.
    is_spread = rank > 1 and largest.strides[-1] == 0 and nominal(largest.shape[-1]) >= _WIDE_ROW
    return list(range(rank)) if is_spread else largest.order()


Rule = Callable[[Scheduler[Any], Node, Any], Sequence[Formula]]
COMMON_RULES: dict[type[Op], Rule] = {}
R = TypeVar("R", bound=Rule)


def _rule(op: type[Op]) -> Callable[[R], R]:
    def register(function: R) -> R:
        COMMON_RULES[op] = function
        return function

    return register


@_rule(ops.Constant)
def _constant(s: Scheduler[Context], node: Node, op: ops.Constant) -> list[Formula]:
    if op.place is not None and all(op.place.strides):
        return [Read(s.context.constants.setdefault(op, View.placed(op.place)))]
    if op.array.size == 1 or not any(op.array.strides):
        return [Literal(op.array.flat[0].item(), node.outputs[0].type.dtype)]
    if op not in s.context.constants:
        s.context.constants[op] = View.constant(op.array)
    return [Read(s.context.constants[op])]


@_rule(ops.Size)
def _size(s: Scheduler[Context], node: Node, op: ops.Size) -> list[Formula]:
    return [Read(View(None, op.size, (), ()))]


@_rule(ops.Iota)
def _iota(s: Scheduler[Context], node: Node, op: ops.Iota) -> list[Formula]:
    return [Read(View.dense(None, (op.count,)))]


@_rule(ops.Elementwise)
def _elementwise(s: Scheduler[Context], node: Node, op: ops.Elementwise) -> list[Formula]:
    return [Apply(op.function, tuple(s.formulas[value] for value in node.inputs), node.outputs[0].type.dtype)]


@_rule(ops.Broadcast)
def _broadcast(s: Scheduler[Context], node: Node, op: ops.Broadcast) -> list[Formula]:
    return [map_views(s.settled(node.inputs[0]), lambda view: view.broadcast(op.shape))]


@_rule(ops.Transpose)
def _transpose(s: Scheduler[Context], node: Node, op: ops.Transpose) -> list[Formula]:
    return [map_views(s.formulas[node.inputs[0]], lambda view: view.transpose(op.order))]


@_rule(ops.Slice)
def _slice(s: Scheduler[Context], node: Node, op: ops.Slice) -> list[Formula]:
    return [map_views(s.formulas[node.inputs[0]], lambda v: v.narrow(op.axis, op.start, op.count, op.step))]


@_rule(ops.Window)
def _window(s: Scheduler[Context], node: Node, op: ops.Window) -> list[Formula]:
    def windowed(view: View) -> View:
        stride = view.strides[op.axis]
        strides = (*replaced(view.strides, op.axis, stride * op.stride), stride * op.dilation)
        return replace(view, shape=node.outputs[0].type.shape, strides=strides)

    (x,) = node.inputs
    is_read_once = op.dilation == 1 and dims.at_least(op.stride, op.size)
    return [map_views(s.formulas[x] if is_read_once and s.is_deferred(x) else s.settled(x), windowed)]


@_rule(ops.Reshape)
def _reshape(s: Scheduler[Context], node: Node, op: ops.Reshape) -> list[Formula]:
    (x,) = node.inputs

    def fits() -> bool:
        return all(view.reshape(op.shape) is not None for view in views_of(s.formulas[x]))

    if not fits():
        s.settled(x)
    if fits():
        return [map_views(s.formulas[x], lambda view: reshaped(view, op.shape))]
    home = s.placement.place(node.outputs[0], list(range(len(op.shape))))
    if (target := home.reshape(x.type.shape)) is None:
        return [Read(View.dense(s.copied(x).buffer, op.shape))]
    s.write(x, target)
    return [Read(home)]


@_rule(ops.Concat)
def _concat(s: Scheduler[Context], node: Node, op: ops.Concat) -> list[Formula]:
    largest = max(node.inputs, key=lambda value: nominal(value.type.size))
    whole = s.placement.whole(node, natural_order(s.formulas[largest], largest.type.rank))
    for index, value in enumerate(node.inputs):
        s.write(value, piece(node, whole, index))
    return [Read(whole)]


@_rule(ops.Pad)
def _pad(s: Scheduler[Context], node: Node, op: ops.Pad) -> list[Formula]:
    (x,) = node.inputs
    rest = whole = s.placement.whole(node, natural_order(s.formulas[x], x.type.rank))
    s.write(x, piece(node, whole, 0))
    for axis in whole.order():
        before, size = op.before[axis], x.type.shape[axis]
        for margin in (rest.narrow(axis, 0, before), rest.narrow(axis, before + size, op.after[axis])):
            s.block.store(margin, Literal(op.value, x.type.dtype), node.source)
        rest = rest.narrow(axis, before, size)
    return [Read(whole)]


@_rule(ops.Take)
def _take(s: Scheduler[Context], node: Node, op: ops.Take) -> list[Formula]:
    x, positions = node.inputs
    table = s.stored(x)
    before, after = table.shape[: op.axis], table.shape[op.axis + 1 :]
    position = s.settled(positions) if before + after else s.formulas[positions]
    position = map_views(position, lambda view: view.insert(len(view.shape), after).insert(0, before))
    first = table.select(op.axis, 0).insert(op.axis, positions.type.shape)
    return [Gather(first, position, table.strides[op.axis], table.shape[op.axis])]


@_rule(ops.Scatter)
def _scatter(s: Scheduler[Context], node: Node, op: ops.Scatter) -> list[Formula]:
    x, positions, updates = node.inputs
    operands = s.stored(positions), s.stored(updates)
    keeps_layout = s.is_body and isinstance(s.formulas[x], Read)  # a carry can then be changed in place
    target = s.placement.whole(node, s.stored(x).order() if keeps_layout else list(range(x.type.rank)))
    s.write(x, target)
    s.block.append(Update(target, *operands, op.combine, node.source))
    return [Read(target)]


@_rule(ops.Reduce)
def _reduce(s: Scheduler[Context], node: Node, op: ops.Reduce) -> list[Formula]:
    (x,), (y,) = node.inputs, node.outputs
    neutral = op.neutral(x.type.dtype)
    if 0 in x.type.shape:
        return [Literal(neutral, x.type.dtype)]
    kept = [axis for axis in range(x.type.rank) if axis not in op.axes]
    layout = natural_order(s.formulas[x], x.type.rank)
    order = [kept.index(axis) for axis in layout if axis in kept]
    formula = map_views(_laid_alike(s, s.formulas[x], layout), lambda view: view.transpose([*kept, *op.axes]))
    total = Reduction(op.function, neutral, tuple(x.type.shape[axis] for axis in op.axes), formula)
    target = s.placement.place(y, order)
    s.block.append(Kernel(y.type.shape, [(target, Total(y.type.dtype))], node.source, total))
    return [Read(target)]


def _laid_alike(s: Scheduler[Context], formula: Formula, order: list[int]) -> Formula:
    """With a copy in `order` of each small operand that is read many times against the grain."""

    def laid(view: View) -> View:
        core = view.core_shape
        along = next((view.strides[axis] for axis in reversed(order) if view.shape[axis] != 1), 0)
        if view.buffer is None or view.is_movable or along in (0, 1) or dims.symbols(*core):
            return view
        if nominal(dims.product(view.shape)) < _READS_THAT_REPAY_A_COPY * nominal(dims.product(core)):
            return view
        return s.block.laid_out(view, order, s.source)

    gathers = any(isinstance(part, Gather) for part in formulas.parts(formula))
    return formula if gathers else map_views(formula, laid)


@_rule(ops.Check)
@_rule(ops.Measure)
def _inspect(s: Scheduler[Context], node: Node, op: ops.Check | ops.Measure) -> list[Formula]:
    s.block.append(Inspect(op, s.stored(node.inputs[0]), node.source))
    s.placement.reach(node)
    return []


@_rule(ops.Require)
def _require(s: Scheduler[Context], node: Node, op: ops.Require) -> list[Formula]:
    s.block.append(Inspect(op, View(None, 0, (), ()), node.source))
    s.placement.reach(node)
    return []


@_rule(ops.Cond)
def _cond(s: Scheduler[Context], node: Node, op: ops.Cond) -> list[Formula]:
    condition = s.stored(node.inputs[0])
    operands = [s.formulas[x] if x in s.lazy else s.stored(x) for x in node.inputs[1:]]
    given = [] if s.is_body else [x for x in operands if isinstance(x, View)]
    targets = [s.placement.place(value, _order_among(given, value)) for value in node.outputs]
    then, otherwise = (s.nested(graph, operands, targets) for graph in op.graphs)
    s.block.append(Choose(condition, then, otherwise, op.conditions(*node.inputs)))
    return list(map(Read, targets))


def _order_among(operands: Sequence[View], result: Value) -> list[int]:
    """That of an operand which a branch may have padded or cut, so that its layout lasts."""
    shape = result.type.shape
    for view in operands:
        if len(view.shape) == len(shape) > 2 and sum(a != b for a, b in zip(view.shape, shape)) <= 1:
            return natural_order(Read(view), len(shape))
    return list(range(len(shape)))
