"""From an optimised graph to steps. Products go to a library, and a scan keeps what a plan will need."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rnnc import _ops as ops
from rnnc._backends.gpu.bundles import bundle
from rnnc._backends.gpu.kernels.persistent import Operands
from rnnc._backends.gpu.kernels.plain import Share
from rnnc._ir import dims
from rnnc._ir.dims import Symbol
from rnnc._ir.graph import Graph, Node, Value
from rnnc._ir.types import INT
from rnnc._schedule import steps
from rnnc._schedule.forks import fork_scans
from rnnc._schedule.formulas import Formula, Gather, Literal, Read, Total, cost, map_views, parts
from rnnc._schedule.fusion import Block, drop_unread_stores
from rnnc._schedule.overwriting import like, scratch_of, update_in_place
from rnnc._schedule.scheduler import COMMON_RULES, Context, Scheduler
from rnnc._schedule.sizes import nominal
from rnnc._schedule.steps import Kernel, Product, Reduction, Repeat, Step, Update
from rnnc._schedule.views import Buffer, View

_CHEAP = 4  # the cost of a formula that a scan may as well work out as it reads it
_FEW_TOTALS, _DEPTH_OF_SHARE, _MOST_SHARES = 4096, 512, 64


@dataclass
class LibraryProduct(Product):
    half: str | None = None  # the type that its operands are rounded to


@dataclass(eq=False, kw_only=True)
class Recurrence(Repeat):
    """A scan. To the shared passes it is a loop of one turn, which sets the carries and runs the steps."""

    operands: Operands


@dataclass
class GpuContext(Context):
    # A loop counts its steps on the device, so that every step is the same launches with the same arguments.
    counters: dict[Symbol, Buffer] = field(default_factory=dict)


@dataclass(frozen=True)
class Schedule:
    block: list[Step]
    inputs: list[Buffer]
    outputs: list[Buffer]
    counters: dict[Symbol, Buffer]
    homes: dict[Buffer, Buffer]  # the carry whose memory each of these buffers is


def schedule(graph: Graph) -> Schedule:
    context, block = GpuContext({**COMMON_RULES, ops.Contract: _product, ops.Scan: _scan}), Block()
    inputs = [View.fresh(x.dtype, x.shape) for x in graph.input_types]
    outputs = [View.fresh(y.dtype, y.shape) for y in graph.output_types]
    Scheduler(context, block, graph).run(inputs, outputs)
    result = fork_scans(block.steps)
    drop_unread_stores(result, {*steps.buffers(outputs), *context.shared})
    _expand(result, context)
    homes = {alias: view.memory for alias, view in context.shared.items()}
    bundle(result, {*context.counters.values()}, homes)
    return Schedule(result, [x.memory for x in inputs], [y.memory for y in outputs], context.counters, homes)


def _product(s: Scheduler[GpuContext], node: Node, op: ops.Contract) -> list[Formula]:
    (a, b), (y,) = node.inputs, node.outputs
    if 0 in a.type.shape:
        return [Literal(0.0, y.type.dtype)]
    left, right, last = s.stored(a), s.stored(b), y.type.rank - 1
    # Rows are taken in the order that they lie in, so that they may form one matrix without a copy.
    order = [*range(op.batch), *(axis for axis in left.order() if op.batch <= axis < last)]
    target = s.placement.place(y, [*order, last])
    left = left.transpose([*order, *range(last, a.type.rank)])
    total = LibraryProduct(left, right, op.batch, op.depth, False, has_epilogue=False, half=op.precision)
    ordered = target.transpose([*order, last])
    s.block.append(Kernel(ordered.shape, [(ordered, Total(y.type.dtype))], node.source, total))
    return [Read(target)]


def _scan(s: Scheduler[GpuContext], node: Node, op: ops.Scan) -> list[Formula]:
    given, initial, items = op.groups(node.inputs)
    constants: list[Formula] = [Read(s.stored(x)) for x in given]
    # A scan that may stop runs in slices, and each writes the next one's first carries.
    first = [Read(s.copied(x)) if op.early_exit else _as_it_is(s, x) for x in initial]
    sequences = [_as_it_is(s, x) for x in items]
    last = [View.fresh(x.type.dtype, x.type.shape) for x in initial]
    stacks = [s.placement.place(y, [*range(y.type.rank)]) for y in node.outputs[op.carries :]]
    for stack in stacks if op.early_exit else ():
        s.block.store(stack, Literal(0, stack.memory.dtype), node.source)

    counter, count = s.context.symbol("step"), View.fresh(INT, ())
    s.context.counters.update(dict.fromkeys(counter.symbols, count.memory))
    time, following = op.length - 1 - counter if op.reverse else counter, [*map(like, last)]
    steps_of = [map_views(formula, lambda view: view.select(0, time)) for formula in sequences]
    inputs = [x.view if isinstance(x, Read) and x.view.buffer else x for x in (*constants, *steps_of)]
    inputs[op.constants : op.constants] = last
    body = s.nested(op.body, inputs, following + [stack.select(0, time) for stack in stacks])
    scratch = scratch_of(body, following + stacks)
    body += update_in_place(body, zip(last, following), s.context.shared, scratch)
    body.append(Kernel((), [(count, Read(View(None, counter + 1, (), ())))], node.source))
    start = Block()
    for view, formula in zip([count, *last], [Literal(0, INT), *first]):
        start.store(view, formula, node.source)
    loop = Repeat(counter, op.length, body, [*last, count], last[0] if op.early_exit else None)

    known = dict(zip(op.body.inputs, constants))
    for inner in (inner for inner in op.body.nodes if isinstance(inner.op, ops.Constant)):
        if 0 not in inner.outputs[0].type.shape:
            known.update(zip(inner.outputs, COMMON_RULES[ops.Constant](s, inner, inner.op)))
    operands = Operands(op, known, sequences, first, last, stacks)
    once = s.context.symbol("once")
    s.block.append(Recurrence(once, 1, [*start.steps, loop], last, source=node.source, operands=operands))
    return [*map(Read, last + stacks)]


def _as_it_is(s: Scheduler[GpuContext], x: Value) -> Formula:
    formula = s.formulas[x]
    is_cheap = cost(formula) <= _CHEAP and not any(isinstance(part, Gather) for part in parts(formula))
    return formula if is_cheap else Read(s.stored(x))


def _expand(block: list[Step], context: GpuContext) -> None:
    for step in block:
        for inner in steps.blocks_of(step):
            _expand(inner, context)
    block[:] = [new for step in block for new in _expanded(step, context)]


def _expanded(step: Step, context: GpuContext) -> Iterator[Step]:
    if isinstance(step, Kernel) and isinstance(step.total, Reduction):
        yield from _in_shares(step, step.total)
        return
    before, after = list[Step](), list[Step]()

    def staged(view: View, is_read: bool = True, is_written: bool = False) -> View:
        """PyTorch has no negative strides, and cannot see a counter that is on the device."""
        if context.counters.keys().isdisjoint(dims.symbols(view.offset)) and not any(
            dims.lower_bound(stride) < 0 for stride in view.strides
        ):
            return view
        copy = View.fresh(view.memory.dtype, view.shape)
        before.extend([Kernel(view.shape, [(copy, Read(view))], "")] * is_read)
        after.extend([Kernel(view.shape, [(view, Read(copy))], "")] * is_written)
        return copy

    if isinstance(step, Kernel) and isinstance(total := step.total, Product):
        ((target, formula),) = step.stores
        total = replace(total, left=staged(total.left), right=staged(total.right))
        step = replace(step, stores=[(staged(target, is_read=False, is_written=True), formula)], total=total)
    elif isinstance(step, Update):
        target = staged(step.target, is_written=True)
        step = replace(step, target=target, positions=staged(step.positions), updates=staged(step.updates))
    yield from (*before, step, *after)


def _in_shares(kernel: Kernel, total: Reduction) -> list[Step]:
    """A few long totals would leave most of the chip idle, and would gather much rounding error."""
    depth, rank = dims.product(total.depth), len(kernel.shape)
    is_short = isinstance(depth, int) and depth <= 8 * _DEPTH_OF_SHARE
    if is_short or nominal(dims.product(kernel.shape)) > _FEW_TOTALS:
        return [kernel]
    count = dims.maximum(dims.minimum(depth // _DEPTH_OF_SHARE, _MOST_SHARES), 1)
    shares = View.fresh(total.formula.dtype, (count, *kernel.shape))
    formula = map_views(total.formula, lambda view: view.insert(0, (count,)))
    first = Share(total.function, total.neutral, total.depth, formula)
    second = replace(total, depth=(count,), formula=Read(shares.transpose([*range(1, rank + 1), 0])))
    stores: list[tuple[View, Formula]] = [(shares, Total(formula.dtype))]
    return [Kernel(shares.shape, stores, kernel.source, first), replace(kernel, total=second)]
