"""Recurrent products that read only half of their weights at each step.

With few rows, a step takes as long as reading its weights does. In most cells, unit u of the next state needs
only columns u, H + u, 2H + u, ... of the product, so a step can go through the units a block at a time. When
it reaches a block, the next state of the blocks before it is known already. The weights that join those to
this block are then applied to both states at once, and the second result is kept for the following step.
That step goes through the blocks the other way, and so reads just the weights that this one did not:

                 from block 0 1 2 3                      0 1 2 3
    to block 0              x . . .      next step       x x x x
             1              x x . .                      . x x x
             2              x x x .                      . . x x
             3              x x x x                      . . . x

The next state is zero where it is not known yet, so one product serves for the diagonal too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rnnc import _ops as ops
from rnnc._backends.cpu.loops.ir import is_equal, is_positive
from rnnc._backends.cpu.machine import CACHE_LINE, Machine
from rnnc._backends.cpu.scheduling.context import CpuContext, CpuScheduler
from rnnc._backends.cpu.scheduling.contractions import stored_type, takes_words, weight_bytes
from rnnc._backends.cpu.scheduling.parallel import product_cycles
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.types import FLOAT, Array
from rnnc._schedule import steps
from rnnc._schedule.formulas import Apply, Formula, Gather, Literal, Read, Total, map_views, parts
from rnnc._schedule.narrow import Element
from rnnc._schedule.overwriting import update_in_place
from rnnc._schedule.sizes import nominal
from rnnc._schedule.steps import Define, Kernel, Product, Repeat, Step
from rnnc._schedule.views import Buffer, View, reshaped

_LEAST_BLOCKS = 4
_LEAST_UNITS = 16  # in a block; the smaller the blocks, the less the diagonal adds to the half that is read
_LEAST_SHARED_CYCLES = 30_000  # in a whole step, for threads that share its columns to beat a sweep
_LEAST_STEPS = 4  # getting started takes as long as a step
_MOST_FAR_ROWS = 4
_SHARED_BLOCKS = 16  # threads meet after each, so they need fewer and larger ones


@dataclass(frozen=True)
class Sweep:
    """A body whose only product is `carry @ weights`, with weights of [units, gates * units]."""

    carry: int
    weights: ops.Constant
    stored: Element
    units: int
    gates: int
    block: int  # units
    most_rows: int  # with more, the arithmetic takes as long as the reading
    is_small: bool  # whether a whole step is too little work for threads to share
    is_far: bool  # see `Machine.far_bytes`
    most_shared: int  # threads times rows; with more, threads do better to read all of their own columns

    @property
    def blocks(self) -> int:
        return math.ceil(self.units / self.block)

    def pays(self, length: Dim, threads: Dim, rows: int) -> Dim:
        """1 or 0, for up to `most_rows` rows."""
        is_long = dims.minimum(length // _LEAST_STEPS, 1)
        return is_long * (1 if self.is_small else is_positive(max(self.most_shared // rows, 1) - threads + 1))


def find_sweep(op: ops.Scan, machine: Machine, threads: int) -> Sweep | None:
    products = [node for node in op.body.walk() if isinstance(node.op, ops.Contract)]
    if len(products) != 1 or op.early_exit or products[0].outputs[0].type.dtype != FLOAT:
        return None
    (node,), carries = products, op.groups(op.body.inputs)[1]
    state, matrix = ops.origin(node.inputs[0], (ops.Reshape,)), node.inputs[1]
    assert isinstance(node.op, ops.Contract)
    weights = matrix.node and matrix.node.op
    if state not in carries or not isinstance(weights, ops.Constant) or takes_words(node.op, machine):
        return None
    units, columns = math.prod(weights.array.shape[:-1]), weights.array.shape[-1]
    size = weight_bytes(node, machine)
    if size < 2 * machine.l1 or node.op.batch or columns % units or state.type.shape[-1:] != (units,):
        return None
    gates = columns // units
    block = max(machine.lanes, _LEAST_UNITS) * math.ceil(2 / gates)
    if units < _LEAST_BLOCKS * block or not np.isfinite(weights.array).all():  # 0 * inf would be NaN
        return None
    most_shared = size // (2 * machine.far_bytes) if threads > 1 else 0
    if most_shared > 1:
        block *= max(units // (_SHARED_BLOCKS * block), 1)
    stored = stored_type(node, machine)
    is_small = nominal(product_cycles(columns, units, columns, machine)) < _LEAST_SHARED_CYCLES
    is_far = size >= machine.far_bytes
    # On nearer weights, two rows gain only where a vector is a whole cache line, and the L1 holds few.
    waits_long = machine.lanes * stored.numpy.itemsize >= CACHE_LINE and size >= machine.l2 // 4
    fits = 4 * _panel_width(gates * block, machine, is_far) <= machine.accumulators * machine.lanes
    most_rows = _MOST_FAR_ROWS if is_far else 2 if waits_long and fits else 1
    return Sweep(
        carries.index(state), weights, stored, units, gates, block, most_rows, is_small, is_far, most_shared
    )


def swept_steps(
    s: CpuScheduler,
    sweep: Sweep,
    op: ops.Scan,
    inputs: list[View],
    stacks: list[View],
    step: Expr,
    length: Dim,
) -> list[Step] | None:
    """The whole loop for fixed rows, on views for step number `step`. None if the body mixes its units."""
    context, (constants, carries, items) = s.context, op.groups(inputs)
    carry = carries[sweep.carry]
    rows = nominal(dims.product(carry.shape[:-1]))
    states = View.fresh(FLOAT, (2 * rows, sweep.blocks * sweep.block))  # the old rows, then the new
    old, new = (_alias(context, half, carry) for half in _halves(states))
    olds = [old if view is carry else view for view in carries]
    news = [new if view is carry else View.fresh(view.memory.dtype, view.shape) for view in carries]
    body = s.nested(op.body, [*constants, *olds, *items], news + stacks)
    kernels = [kernel for kernel in body if isinstance(kernel, Kernel)]
    if len(kernels) < len(body) or not _keeps_units_apart(kernels, sweep.units, old, new, olds + news):
        return None
    copies = update_in_place(body, [pair for pair in zip(olds, news) if pair[0] is not old], context.shared)
    kernels = [kernel for kernel in kernels if kernel.stores]

    turn, count, block = (context.symbol(stem) for stem in ("turn", "count", "block"))
    backwards, last = context.symbol("backwards"), sweep.blocks - 1
    sums = View.fresh(FLOAT, (2 * rows, sweep.gates * sweep.block))
    ahead, kept = (View.fresh(FLOAT, (sweep.blocks, rows, sums.shape[1])) for _ in range(2))
    context.shared[kept.memory] = ahead
    (now, following), kept = _halves(sums), kept.select(0, block)
    results = (now, following, ahead.select(0, block), kept)
    depth = (dims.minimum(count, last) + 1) * sweep.block  # the limit shows that the sum is never too long
    left = states.narrow(1, backwards * block * sweep.block, depth)
    right = _packed(context, sweep, backwards, count, depth)
    product = Product(left, right, 0, 1, packed=True, is_far=sweep.is_far)
    # The weights push sequences out of the cache, and the next block waits for whatever this one waits for.
    parts_of_block = [_on_block(kernel, sweep, block, sweep.block, *results) for kernel in kernels]
    touched = dict.fromkeys(view for part in parts_of_block for view in part.loads() + part.results())
    sequences = steps.buffers([*items, *stacks])
    fetched = tuple(view for view in touched if view.buffer in sequences and view.strides[-1] == 1)
    source, zero = kernels[0].source, Literal(0.0, FLOAT)

    def copy(target: View, formula: Formula) -> Kernel:
        return Kernel(target.shape, [(target, formula)], source)

    # Turn 0 only works out the sums that the first step expects, so it takes the state to stay as it is.
    these_old, these_new = _halves(states.narrow(1, block * sweep.block, sweep.block))
    opening: list[Step] = [copy(kept, Read(following)), copy(these_new, Read(these_old))]
    is_step, rest = dims.minimum(turn, 1), sweep.units % sweep.block
    is_short = is_equal(block, last) if rest else 0
    one_block: list[Step] = [
        Define(block, count + backwards * (last - 2 * count), last),
        Kernel(sums.shape, [(sums, Total(FLOAT))], source, product, fetched=fetched),
        *context.only_if(1 - is_step, opening),
    ]
    for size, times in ((sweep.block, 1 - is_short), (rest, is_short)):
        if size:
            part: list[Step] = [_on_block(kernel, sweep, block, size, *results) for kernel in kernels]
            one_block += context.only_if(is_step * times, part)
    one_turn: list[Step] = [
        Define(step, dims.maximum(turn - 1, 0), length),
        Define(backwards, turn % 2, 1),
        Repeat(count, sweep.blocks, one_block),
        *context.only_if(is_step if copies else 0, copies),
        copy(old, Read(new)),
        copy(new, zero),
    ]
    return [
        copy(states, zero),
        copy(old, Read(carry)),
        Repeat(turn, length + 1, one_turn, [*olds, states, ahead], serial=sweep.most_shared < 2 * rows),
        copy(carry, Read(old)),
    ]


def _halves(view: View) -> list[View]:
    rows = view.shape[0] // 2
    return [view.narrow(0, start, rows) for start in (0, rows)]


def _alias(context: CpuContext, rows: View, like: View) -> View:
    """The leading units of `rows`, under a name of their own, so that fusion tells the two states apart."""
    whole = View.fresh(FLOAT, (*like.shape[:-1], rows.shape[-1]))
    context.shared[whole.memory] = rows
    return whole.narrow(len(like.shape) - 1, 0, like.shape[-1])


def _keeps_units_apart(kernels: list[Kernel], units: int, old: View, new: View, carries: list[View]) -> bool:
    """Whether each kernel runs along the units, and finds unit u of whatever changes at u, units + u, ..."""
    loads = [view for kernel in kernels for view in kernel.loads()]
    results = [view for kernel in kernels for view in kernel.results()]
    changing = steps.buffers(carries) | (steps.buffers(loads) & steps.buffers(results))
    gathered = [p.view for k in kernels for _, f in k.stores for p in parts(f) if isinstance(p, Gather)]
    totals = [kernel.total for kernel in kernels if kernel.total is not None]
    if len(totals) != 1 or not isinstance(totals[0], Product) or totals[0].left.reshape(old.shape) != old:
        return False
    if changing & steps.buffers(gathered) or any(not k.shape or k.shape[-1] % units != 0 for k in kernels):
        return False

    def starts_at_unit_zero(view: View) -> bool:
        pitch = old.memory.shape[-1] if view.buffer in (old.buffer, new.buffer) else units
        return all(size % pitch == 0 for size in (view.offset, *view.strides[:-1]))

    return all(v.strides[-1] == 1 and starts_at_unit_zero(v) for v in loads + results if v.buffer in changing)


def _on_block(
    kernel: Kernel, sweep: Sweep, block: Dim, size: int, now: View, following: View, ahead: View, kept: View
) -> Kernel:
    """The kernel for one block's units. What finished the product now adds the sums kept for this step."""

    def narrowed(view: View, run: int = sweep.units, start: Dim = block * sweep.block) -> View:
        split = reshaped(view, (*view.shape[:-1], view.shape[-1] // run, run))
        return split.narrow(len(view.shape), start, size)

    stores = [(narrowed(view), map_views(formula, narrowed)) for view, formula in kernel.stores]
    if kernel.total is not None:
        in_block = partial(narrowed, run=sweep.block, start=0)
        now, following, ahead, kept = (
            in_block(reshaped(view, (*kernel.shape[:-1], view.shape[-1])))
            for view in (now, following, ahead, kept)
        )
        total = Apply("add", (Read(now), Read(ahead)), FLOAT)
        stores = [*((view, _with_total(formula, total)) for view, formula in stores), (kept, Read(following))]
    return Kernel(stores[0][0].shape, stores, kernel.source)


def _with_total(formula: Formula, total: Formula) -> Formula:
    if isinstance(formula, Apply):
        return Apply(formula.function, tuple(_with_total(x, total) for x in formula.operands), formula.dtype)
    return total if isinstance(formula, Total) else formula


def _panel_width(columns: int, machine: Machine, is_far: bool) -> int:
    """As wide as a tile has room for: one of two rows, or on far weights one of full height."""
    widest = machine.panel if is_far else machine.accumulators // 2 * machine.lanes
    return next(width for width in range(widest, 0, -machine.lanes) if columns % width == 0)


def _packed(context: CpuContext, sweep: Sweep, backwards: Dim, count: Dim, depth: Dim) -> View:
    """The panels for the block that comes after `count` others. They lie in the order that they are read.

    A block's columns are its units of each gate in turn.
    """
    block, columns = sweep.block, sweep.gates * sweep.block
    width = _panel_width(columns, context.machine, sweep.is_far)
    triangle = sweep.blocks * (sweep.blocks + 1) // 2

    def contents() -> Array:
        spare = (0, sweep.blocks * block - sweep.units)
        matrix = np.pad(sweep.weights.array.reshape(sweep.units, sweep.gates, -1), [spare, (0, 0), spare])
        starts = range(0, len(matrix), block)
        pieces = [matrix[: start + block, :, start : start + block] for start in starts]
        pieces += [matrix[start:, :, start : start + block] for start in reversed(starts)]
        return np.concatenate(
            [piece.reshape(len(piece), -1, width).swapaxes(0, 1).ravel() for piece in pieces]
        )

    key = (sweep.weights, sweep.stored, "swept")
    if key not in context.constants:
        shape = (2 * triangle * block * columns,)
        context.constants[key] = View.dense(Buffer(sweep.stored, shape, contents), shape)
    before = backwards * triangle + count * (count + 1) // 2
    view = View.dense(context.constants[key].buffer, (columns // width, depth, width))
    return replace(view, offset=before * block * columns)
