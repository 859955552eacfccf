"""Scheduling a scan: a loop over steps, within a loop over chunks if work was hoisted out of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from rnnc import _ops as ops
from rnnc._analysis.independence import independent_rows
from rnnc._backends.cpu.loops.ir import is_equal
from rnnc._backends.cpu.scheduling.context import CpuScheduler, Outermost
from rnnc._backends.cpu.scheduling.contractions import weight_bytes
from rnnc._backends.cpu.scheduling.parallel import LEAST_WINDOW
from rnnc._backends.cpu.scheduling.sweeps import find_sweep, swept_steps
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Graph, Node, Value
from rnnc._ir.types import BOOL, INT
from rnnc._passes.rewriting import may_not_end
from rnnc._schedule import steps
from rnnc._schedule.formulas import Apply, Formula, Literal, Read
from rnnc._schedule.fusion import Block
from rnnc._schedule.overwriting import like, scratch_of, update_in_place
from rnnc._schedule.scheduler import Scheduler
from rnnc._schedule.sizes import nominal
from rnnc._schedule.steps import THREADS, Define, Kernel, Product, Repeat, Rows, Step, Window
from rnnc._schedule.views import View

# Rows in one chunk's product: enough to repay the loading of its weights, few enough to stay in cache.
_CHUNK_ROWS = (24, 192)
_PRODUCT_ROWS = 48  # in a step, to repay the loading of its weights


@dataclass(frozen=True)
class _Running:
    """How many rows of a ragged batch have not finished. Those come first."""

    counts: View  # for each step, or at one step; of the whole batch
    first_row: Dim  # where the share of the batch that is in hand begins
    rows: Expr  # in that share


@dataclass(frozen=True)
class _Scan:
    """A scan, or part of one, with the memory that it works on."""

    op: ops.Scan
    constants: list[View]
    carries: list[View]
    sequences: list[View]
    stacks: list[View]
    running: _Running | None = None
    taken: View | None = None  # where to count the steps that run

    def some_rows(self, rows: Expr, start: Dim, count: Dim) -> _Scan:
        def narrowed(view: View) -> View:
            return view.narrow(view.shape.index(rows), start, count) if rows in view.shape else view

        op = self.op.renamed(lambda size: dims.substitute(size, {str(rows): count}))
        groups = (self.constants, self.carries, self.sequences, self.stacks)
        constants, carries, sequences, stacks = (list(map(narrowed, group)) for group in groups)
        return _Scan(op, constants, carries, sequences, stacks)

    def along_time(self, change: Callable[[View], View]) -> _Scan:
        sequences, stacks = list(map(change, self.sequences)), list(map(change, self.stacks))
        running = self.running and replace(self.running, counts=change(self.running.counts))
        return replace(self, sequences=sequences, stacks=stacks, running=running)

    def at_step(self, number: Dim, length: Dim) -> _Scan:
        return self.along_time(
            lambda view: view.select(0, length - 1 - number if self.op.reverse else number)
        )


def schedule_scan(s: CpuScheduler, node: Node, op: ops.Scan) -> list[Formula]:
    constants, initial, sequences = op.groups(node.inputs)
    # Such a loop has few steps, and its carries are whole results. Its work is in the scans that it holds.
    is_over_chunks = (
        op.holds_scan and bool(op.body.measured) and not op.early_exit and not s.context.outermost
    )
    carries = [
        carried_in_place(s, *values) if is_over_chunks else s.copied(values[0])
        for values in zip(initial, op.body.outputs, node.outputs)
    ]
    stacks = [s.placement.place(y, list(range(y.type.rank))) for y in node.outputs[op.carries :]]
    scan = _Scan(op, list(map(s.stored, constants)), carries, [_sequence(s, x) for x in sequences], stacks)
    results: list[Formula] = list(map(Read, carries))
    taken = View.fresh(INT, ())
    for y, stack in zip(node.outputs[op.carries :], stacks):
        if op.early_exit and _is_only_sliced(s.graph, y):
            results.append(_zero_where_skipped(stack, taken, op.reverse))
            s.lazy.add(y)
            continue
        if op.early_exit or op.running is not None:
            s.block.store(stack, Literal(0, stack.memory.dtype), node.source)
        results.append(Read(stack))
    if s.lazy.intersection(node.outputs):
        s.block.store(taken, Literal(0, INT), node.source)
        scan = replace(scan, taken=taken)

    batch, rows, length = independent_rows(op), None, op.length
    enclosing = s.context.outermost
    may_split = (enclosing is None or enclosing.forks_inside) and not is_over_chunks
    may_fork = may_split and s.context.threads > 1
    chunk = None if op.prologue is None else dims.minimum(_chunk_steps(op.prologue, op.early_exit), op.length)
    whole = scan
    if may_fork and not op.carries and chunk is None and not node.has_effect:  # its steps are independent
        rows = Rows(s.context.symbol("first"), s.context.symbol("rows"), length, 1)
        scan, length = (
            scan.along_time(partial(View.narrow, axis=0, start=rows.start, size=rows.count)),
            rows.count,
        )
    elif may_split and batch is not None:
        least = 2 if _stays_in_cache(s, op.body, s.context.machine.l2) else 12
        rows = Rows(
            s.context.symbol("first"), s.context.symbol("rows"), batch, least, _block_rows(s, op, batch)
        )
        # Steps per chunk follow the largest block, so that the memory for any other is known.
        chunk = None if chunk is None else dims.substitute(chunk, {str(batch): rows.largest})
        scan, batch = scan.some_rows(batch, rows.start, rows.count), rows.count
    window = _window(s, node, whole, chunk) if may_fork and enclosing is None else None

    known = dims.symbols(op.length, *(size for x in node.input_types for size in x.shape))
    outermost = s.context.outermost = enclosing or Outermost(s.block, steps.buffers(scan.constants), known)
    outermost.wholes |= {str(op.chunk): op.length} if op.prologue else {}
    outermost.wholes |= {str(rows.count): rows.total} if rows else {}
    outermost.wholes |= {str(window.count): op.length} if window else {}
    forked_inside, outermost.forks_inside = outermost.forks_inside, is_over_chunks
    if chunk is not None:
        chunk = dims.maximum(chunk, dims.minimum(_swept_chunk_steps(s, op), op.length))
        loop = _chunks(s, scan, chunk, batch, rows.start if rows else 0, window)
    elif window is not None:
        scan = scan.along_time(partial(View.narrow, axis=0, start=window.start, size=window.count))
        loop = replace(_steps(s, scan, window.count), takes_turns=True)
    else:
        loop = _steps(s, scan, length)
    s.context.outermost, outermost.forks_inside = enclosing, forked_inside
    s.block.append(replace(loop, rows=rows, source=node.source, forks_inside=is_over_chunks, window=window))
    return results


def _block_rows(s: CpuScheduler, op: ops.Scan, batch: Expr) -> int:
    """A block of rows goes through all the steps before the next, so that a step's values stay in cache."""

    def of_one_row(size: Dim) -> int:
        return max(nominal(dims.substitute(size, {str(batch): 1})), 1)

    values = [y.type for node in op.body.walk() for y in node.outputs if batch in y.type.shape]
    widest = max((of_one_row(y.size) * y.dtype.numpy.itemsize for y in values), default=1)
    products = [node.outputs[0].type for node in op.body.walk() if isinstance(node.op, ops.Contract)]
    least = max((_PRODUCT_ROWS // of_one_row(dims.product(y.shape[:-1])) for y in products), default=1)
    return max(s.context.machine.l2 // 4 // widest, least, 1)


def _window(s: CpuScheduler, node: Node, scan: _Scan, chunk: Dim | None) -> Window | None:
    """A scan may run a window at a time if each step must end, cannot fail, and needs the one before."""
    op = scan.op
    if (
        not op.carries
        or may_not_end(node)
        or node.has_effect
        or dims.at_least(2 * LEAST_WINDOW - 1, op.length)
    ):
        return None
    start, count, constants = (
        s.context.symbol("start"),
        s.context.symbol("steps"),
        steps.buffers(scan.constants),
    )
    return Window(
        start,
        count,
        op.length,
        op.reverse,
        0 if chunk is None else chunk,
        constants,
        scan.sequences,
        scan.stacks,
    )


def carried_in_place(s: CpuScheduler, initial: Value, following: Value, final: Value) -> View:
    """Memory for a carry, which is where its last value belongs if that is laid out well enough."""
    if s.is_body:  # that place may be the next value of an outer carry
        return s.copied(initial)
    order = list(range(final.type.rank))
    home = s.placement.place(final, order)
    if following.node is not None and isinstance(following.node.op, ops.Scatter):
        order = home.order()
    is_whole = dims.product(home.shape) == dims.product(home.memory.shape)
    if not is_whole or home != View.dense(home.buffer, home.shape, order):
        return s.copied(initial)
    s.write(initial, home)
    return home


def _sequence(s: CpuScheduler, x: Value) -> View:
    """A range stays arithmetic on the step's number, and takes no memory."""
    formula = s.formulas[x]
    return formula.view if isinstance(formula, Read) else s.stored(x)


def _is_only_sliced(graph: Graph, stack: Value) -> bool:
    def only_slices(node: Node) -> bool:
        if not isinstance(node.op, ops.Cond):
            return isinstance(node.op, ops.Slice) and node.op.axis == 0
        places = [index for index, x in enumerate(node.inputs[1:]) if x is stack]
        return all(_is_only_sliced(branch, branch.inputs[i]) for branch in node.op.graphs for i in places)

    return stack not in graph.outputs and all(map(only_slices, graph.users[stack]))


def _zero_where_skipped(stack: View, taken: View, reverse: bool) -> Formula:
    """The stack with its zeros given as it is read, which costs nothing for the steps that nobody reads."""
    length, dtype = stack.shape[0], stack.memory.dtype
    numbers = View(None, length - 1 if reverse else 0, (length,), (-1 if reverse else 1,))
    has_run = Apply(
        "lt", (Read(numbers.insert(1, stack.shape[1:])), Read(taken.insert(0, stack.shape))), BOOL
    )
    return Apply("select", (has_run, Read(stack), Literal(0, dtype)), dtype)


def _chunks(
    s: CpuScheduler, scan: _Scan, most: Dim, rows: Expr | None, first_row: Dim, window: Window | None
) -> Repeat:
    op, chunk = scan.op, scan.op.chunk
    assert chunk is not None
    counter, start = s.context.symbol("chunk"), s.context.symbol("start")
    first, length = (window.start, window.count) if window else (0, op.length)
    count = dims.ceildiv(length, most)
    # A window may be little longer than a chunk, and its last few steps would run slowly on their own.
    size = dims.ceildiv(length, count) if window else most
    done = counter * size
    block = Block()
    block.append(Define(chunk, dims.minimum(size, length - done), most))
    block.append(Define(start, first + (length - done - chunk if op.reverse else done), op.length))
    if op.running is not None and rows is not None:
        counts = scan.constants[op.running]
        definitions, ours = _count_rows(s, _Running(counts.select(0, start), first_row, rows))
        for definition in definitions:
            block.append(definition)
        scan = replace(scan.some_rows(rows, 0, ours), running=_Running(counts, first_row, ours))
    scan = scan.along_time(lambda view: view.narrow(0, start, chunk))
    assert scan.op.prologue is not None
    hoisted = Scheduler(s.context, block, scan.op.prologue).run(scan.constants + scan.sequences)
    loop = _steps(s, replace(scan, sequences=hoisted), chunk, done)
    block.append(replace(loop, takes_turns=window is not None))
    only_while = scan.carries[0] if op.early_exit else None
    return Repeat(counter, count, block.steps, only_while=only_while)


def _count_rows(s: CpuScheduler, running: _Running) -> tuple[list[Step], Expr]:
    """Steps that count a share's running rows at one step, and the symbol that they give the count."""
    total, ours, first = s.context.symbol("running"), s.context.symbol("rows"), running.first_row
    assert s.context.outermost is not None
    s.context.outermost.wholes[str(ours)] = running.rows
    return [
        Define(total, running.counts, first + running.rows),
        Define(ours, dims.minimum(dims.maximum(total - first, 0), running.rows), running.rows),
    ], ours


def _steps(s: CpuScheduler, scan: _Scan, length: Dim, done: Dim = 0) -> Repeat:
    """Whole steps, or else sweeps where the sizes of the call favour them."""
    whole, context = _whole_steps(s, scan, length, done), s.context
    if (sweep := find_sweep(scan.op, context.machine, context.threads)) is None:
        return whole
    rows = dims.product(scan.carries[sweep.carry].shape[:-1])
    threads = 1 if context.threads == 1 else THREADS
    if isinstance(rows, Expr) and independent_rows(scan.op) != rows:
        return whole
    body: list[Step] = []
    unswept: Dim = 1
    for count in range(1, sweep.most_rows + 1):
        if (is_chosen := sweep.pays(length, threads, count) * is_equal(rows, count)) == 0:
            continue
        counter, choice = context.symbol("step"), context.symbol("sweeps")
        part = (scan.some_rows(rows, 0, count) if isinstance(rows, Expr) else scan).at_step(counter, length)
        inputs = part.constants + part.carries + part.sequences
        if (swept := swept_steps(s, sweep, part.op, inputs, part.stacks, counter, length)) is None:
            break
        body += swept if is_chosen == 1 else [Define(choice, is_chosen, 1), *context.only_if(choice, swept)]
        unswept -= 1 if is_chosen == 1 else choice
    if not body:
        return whole
    body += context.only_if(unswept, [whole])
    return Repeat(context.symbol("once"), 1, body, whole.carries, serial=whole.serial, costs_like=[whole])


def _whole_steps(s: CpuScheduler, scan: _Scan, length: Dim, done: Dim) -> Repeat:
    counter, carries = s.context.symbol("step"), scan.carries
    scan = scan.at_step(counter, length)
    definitions: list[Step] = []
    if scan.running is not None:
        definitions, ours = _count_rows(s, scan.running)
        scan = scan.some_rows(scan.running.rows, 0, ours)
    op = scan.op
    following = [like(view) for view in scan.carries]
    assert s.context.outermost is not None
    s.context.outermost.lengths.append(length)
    body = s.nested(op.body, scan.constants + scan.carries + scan.sequences, following + scan.stacks)
    s.context.outermost.lengths.pop()
    scratch = scratch_of(body, following + scan.stacks)
    copies = update_in_place(body, zip(scan.carries, following), s.context.shared, scratch)
    if scan.taken is not None:
        copies.append(Kernel((), [(scan.taken, Read(View(None, done + counter + 1, (), ())))], s.source))
    products = [node for node in op.body.walk() if isinstance(node.op, ops.Contract)]
    for step in () if _stays_in_cache(s, op.body, s.context.machine.l1) else steps.own_kernels(body):
        # Walking far weights backwards is slower, and finds nothing in cache after other products.
        if isinstance(step.total, Product) and (len(products) == 1 or not step.total.is_far):
            step.total.turn, step.total.is_cold = done + counter, False
    # Many rows are shared out once for the whole scan; a few rows of small weights make no work to share.
    serial = independent_rows(op) is not None and _stays_in_cache(s, op.body, s.context.machine.l2 // 2)
    only_while = carries[0] if op.early_exit else None
    return Repeat(counter, length, definitions + body + copies, carries, only_while, serial=serial)


def _stays_in_cache(s: CpuScheduler, body: Graph, cache: int) -> bool:
    return sum(weight_bytes(node, s.context.machine) for node in body.walk()) <= cache * 3 // 4


def _swept_chunk_steps(s: CpuScheduler, op: ops.Scan) -> Dim:
    """A sweep takes an extra step to get started on each chunk, so one row gets the longest chunks."""
    if (sweep := find_sweep(op, s.context.machine, s.context.threads)) is None:
        return 0
    state = op.groups(op.body.inputs)[1][sweep.carry]
    return _CHUNK_ROWS[-1] * is_equal(dims.product(state.type.shape[:-1]), 1)


def _chunk_steps(prologue: Graph, early_exit: bool) -> Dim:
    rows, depth = dims.product(max(prologue.output_types, key=lambda y: nominal(y.size)).shape[:-1]), 0
    for node in prologue.nodes:
        if isinstance(node.op, ops.Contract):
            size = nominal(dims.product(node.inputs[1].type.shape[node.op.batch : -1]))
            if size > depth:
                rows, depth = dims.product(node.outputs[0].type.shape[node.op.batch : -1]), size
    low, high = _CHUNK_ROWS
    high = low if early_exit else high  # the rest of the last chunk is wasted
    per_step = dims.substitute(rows, {str(prologue.input_types[-1].shape[0]): 1})
    return dims.maximum(min(max(depth // 12 * 6, low), high) // per_step, 1)
