"""Taking a large state through all its steps one tile at a time, so that it stays in the L1 cache.

A tile is one row's share of the heads or channels. Tiles never meet, so threads can share them as well.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from rnnc import _ops as ops
from rnnc._analysis.cuts import Cut, find_cut, one_part, part_sizes
from rnnc._backends.cpu.machine import Machine
from rnnc._backends.cpu.scheduling import scans
from rnnc._backends.cpu.scheduling.context import CpuScheduler
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Graph, Node, Value
from rnnc._schedule import steps
from rnnc._schedule.formulas import Formula, Read
from rnnc._schedule.fusion import Block, fold_while_storing
from rnnc._schedule.overwriting import like, scratch_of, update_in_place
from rnnc._schedule.scheduler import Scheduler
from rnnc._schedule.sizes import nominal
from rnnc._schedule.steps import Define, Kernel, Repeat, Rows
from rnnc._schedule.views import View

_LEAST_ROW = 2048  # elements of state; with fewer, a step of one row is too short to repay its calls
_CHUNK_STEPS = 64  # of a prologue; a tile comes back into the cache once for each chunk
_LEAST_VECTORS = 4  # along the last axis of a tile


@dataclass(frozen=True)
class _Tile:
    """A scan over one tile. `places` has, for each cut, the symbol that picks a part, and their count."""

    op: ops.Scan
    operands: list[View]  # constants, carries and sequences
    stacks: list[View]
    places: tuple[tuple[Expr, Dim], ...] = ()
    innermost: tuple[int | None, ...] = ()  # for each operand, the axis that vectors are to run along


def schedule_scan(s: CpuScheduler, node: Node, op: ops.Scan) -> list[Formula]:
    """By tiles if the state is large and can be cut, and otherwise by whole steps."""
    if not _is_worth_cutting(op):
        return scans.schedule_scan(s, node, op)
    constants, initial, sequences = op.groups(node.inputs)
    carries = [scans.carried_in_place(s, *values) for values in zip(initial, op.body.outputs, node.outputs)]
    stacks = [s.placement.place(y, list(range(y.type.rank))) for y in node.outputs[op.carries :]]
    fixed, stepped = list(map(s.stored, constants)), list(map(s.stored, sequences))
    enclosing = s.context.outermost
    may_fork = s.context.threads > 1 and (enclosing is None or enclosing.forks_inside)
    if op.prologue is None or op.chunk is None:
        loop = _over_tiles(s, _Tile(op, fixed + carries + stepped, stacks), op.length, may_fork)
    else:
        block, counter, start = Block(), s.context.symbol("chunk"), s.context.symbol("start")
        done, most = counter * _CHUNK_STEPS, dims.minimum(_CHUNK_STEPS, op.length)
        block.append(Define(op.chunk, dims.minimum(_CHUNK_STEPS, op.length - done), most))
        block.append(Define(start, op.length - done - op.chunk if op.reverse else done, op.length))
        stepped, ours = ([view.narrow(0, start, op.chunk) for view in views] for views in (stepped, stacks))
        hoisted = Scheduler(s.context, block, op.prologue).run(fixed + stepped)
        block.append(_over_tiles(s, _Tile(op, fixed + carries + hoisted, ours), op.chunk, may_fork))
        loop = Repeat(counter, dims.ceildiv(op.length, _CHUNK_STEPS), block.steps, forks_inside=may_fork)
    s.block.append(replace(loop, source=node.source))
    return list(map(Read, carries + stacks))


def _is_worth_cutting(op: ops.Scan) -> bool:
    if op.early_exit or op.running is not None or not op.carries:
        return False
    if _fixed_size(op.body.outputs[_largest(op)]) < _LEAST_ROW:
        return False
    operands = [View.fresh(x.dtype, x.shape) for x in op.body.input_types]
    bare = _with_views_outside({}, _Tile(op, operands, [])).op
    carry = bare.body.inputs[bare.constants + _largest(op)]
    return any(size != 1 and find_cut(bare, carry, axis) for axis, size in enumerate(carry.type.shape))


def _largest(op: ops.Scan) -> int:
    return max(range(op.carries), key=lambda index: _fixed_size(op.body.outputs[index]))


def _over_tiles(s: CpuScheduler, tile: _Tile, length: Dim, may_fork: bool) -> Repeat:
    context, largest = s.context, _largest(tile.op)
    whole = list(tile.op.groups(tile.operands)[1])
    tile = _with_views_outside(context.constants, tile)
    for axis in range(len(whole[largest].shape)):
        carry = tile.op.body.inputs[tile.op.constants + largest]
        if carry.type.shape[axis] != 1 and (cut := find_cut(tile.op, carry, axis)) is not None:
            parts = _parts(tile.op, cut, carry, context.machine)
            if (lengths := part_sizes(cut, parts)) is None:
                continue
            if _suits_vectors(tile, cut, lengths[carry], carry, context.machine):
                tile = replace(tile, innermost=tuple(map(cut.get, tile.op.body.inputs)))
            if parts != 1:
                tile = _cut(tile, cut, lengths, context.symbol("part"), parts)
    count, counter, block = dims.product(parts for _, parts in tile.places), context.symbol("tile"), Block()
    rows = Rows(context.symbol("first"), context.symbol("tiles"), count, 1) if may_fork else None
    number = counter + rows.start if rows else counter
    for place, parts in reversed(tile.places):
        block.append(Define(place, number % parts, parts))
        number //= parts
    _add_steps(s, block, tile, length)
    return Repeat(counter, rows.count if rows else count, block.steps, whole, rows=rows)


def _add_steps(s: CpuScheduler, block: Block, tile: _Tile, length: Dim) -> None:
    op, counter = tile.op, s.context.symbol("step")
    constants, homes, sequences = op.groups(tile.operands)
    # Rows with gaps between them would fall in a few sets of the cache.
    carries = [
        home if home.reshape((dims.product(home.shape),)) else View.fresh(home.memory.dtype, home.shape)
        for home in homes
    ]
    for index, (home, axis) in enumerate(zip(homes, tile.innermost[op.constants :])):
        carries[index] = View.fresh(home.memory.dtype, home.shape, _ending_in(axis, home))
    constants = [_laid_along(s, block, *pair) for pair in zip(constants, tile.innermost)] or constants
    moved = [(home, carry) for home, carry in zip(homes, carries) if home != carry]
    position = length - 1 - counter if op.reverse else counter
    items, stacks = ([view.select(0, position) for view in views] for views in (sequences, tile.stacks))
    following = list(map(like, carries))
    step = Scheduler(s.context, Block(), op.body, is_body=True)
    step.repeats_cheap_formulas = not tile.places  # a reduction will store them on its way
    step.run([*constants, *carries, *items], following + stacks)
    body = step.block.steps
    scratch = scratch_of(body, following + stacks)
    pairs, shared = list(zip(carries, following)), s.context.shared
    update_in_place(body, pairs, shared, scratch, only_copies=False)
    if tile.places:
        fold_while_storing(body, steps.buffers(following + carries + stacks), shared)
    # A state that is read out before it changes can be overwritten once the two are one pass.
    body += update_in_place(body, [(old, new) for old, new in pairs if new.buffer not in shared], shared)
    # A tile's steps lie too far apart for the processor to foresee.
    if tile.places and body and isinstance(body[0], Kernel):
        following_step = position + (-1 if op.reverse else 1)
        body[0].fetched = _runs([view.select(0, following_step) for view in (*sequences, *tile.stacks)])
    for home, carry in moved:
        block.store(carry, Read(home), s.source)
    block.append(Repeat(counter, length, body, carries, serial=bool(tile.places)))
    for home, carry in moved:
        block.append(Kernel(home.shape, [(home, Read(carry))], s.source))


def _runs(views: list[View]) -> tuple[View, ...]:
    """The first stretch of each view that lies in one piece."""
    return tuple(
        View(view.buffer, view.offset, (size,), (1,))
        for view in views
        for size, stride in zip(view.shape, view.strides)
        if stride == 1 and view.buffer is not None and view.buffer.contents is None
    )


def _fixed_size(x: Value) -> int:
    return nominal(dims.product(size for size in x.type.shape if isinstance(size, int)))


def _parts(op: ops.Scan, cut: Cut, carry: Value, machine: Machine) -> Dim:
    """Each row is a part. A fixed axis has the fewest parts whose state and constants fit the L1 cache."""
    size = carry.type.shape[cut[carry]]
    if not isinstance(size, int):
        return size
    held = [x for x in op.body.inputs[: op.constants + op.carries] if x in cut]
    total = sum(_fixed_size(x) * x.type.dtype.numpy.itemsize for x in held)
    least = _LEAST_VECTORS * machine.lanes if cut[carry] == carry.type.rank - 1 else 1
    counts = [n for n in range(1, max(size // least, 1) + 1) if size % n == 0 and part_sizes(cut, n)]
    counts = [n for n in counts if n == 1 or 2 * total >= n * _LEAST_ROW * carry.type.dtype.numpy.itemsize]
    return next((n for n in counts if total <= n * machine.l1 * 3 // 4), counts[-1])


def _suits_vectors(tile: _Tile, cut: Cut, length: Dim, carry: Value, machine: Machine) -> bool:
    """Whether the last axis is short or summed over, while this one is long, and innermost in sequences.

    A long formula needs several vectors side by side, or else the processor waits for each instruction.
    """
    op, least = tile.op, _LEAST_VECTORS * machine.lanes
    if not isinstance(length, int) or length % least:
        return False
    if nominal(carry.type.shape[-1]) >= least and find_cut(op, carry, carry.type.rank - 1):
        return False
    views = zip([*op.body.inputs, *op.body.outputs[op.carries :]], tile.operands + tile.stacks)
    copied = op.body.inputs[: op.constants + op.carries]
    return all(
        view.strides[cut[x] - x.type.rank] in (0, 1) for x, view in views if x in cut and x not in copied
    )


def _laid_along(s: CpuScheduler, block: Block, view: View, axis: int | None) -> View:
    """The tile's part of a constant, as a copy with that axis innermost unless it is so already."""
    if axis is None or view.buffer is None or view.strides[axis] in (0, 1):
        return view
    return block.laid_out(view, _ending_in(axis, view), s.source)


def _ending_in(axis: int | None, view: View) -> list[int]:
    return sorted(range(len(view.shape)), key=lambda other: other == axis)


def _cut(tile: _Tile, cut: Cut, lengths: dict[Value, Dim], place: Expr, parts: Dim) -> _Tile:
    def narrowed(view: View, x: Value) -> View:
        leading = len(view.shape) - x.type.rank  # a sequence or a stack has its steps first
        return view.narrow(leading + cut[x], place * lengths[x], lengths[x]) if x in cut else view

    op, body = tile.op, tile.op.body
    return _Tile(
        replace(op, body=one_part(body, cut, lengths)),
        list(map(narrowed, tile.operands, body.inputs)),
        list(map(narrowed, tile.stacks, body.outputs[op.carries :])),
        (*tile.places, (place, parts)),
        tile.innermost,
    )


def _with_views_outside(known: dict[object, View], tile: _Tile) -> _Tile:
    """With the step's constants, and the views that it takes of its operands, as operands themselves."""
    op, body = tile.op, tile.op.body
    constants, carries, sequences = op.groups(body.inputs)
    views = dict(zip(body.inputs, tile.operands))
    fixed, stepped, nodes = list(constants), list(sequences), []
    for node in body.nodes:
        x = node.inputs[0] if node.inputs else None
        if isinstance(node.op, ops.Constant) and node.outputs[0].type.size != 1:
            view: View | None = known.setdefault(node.op, View.constant(node.op.array))
        else:
            view = _viewed(views[x], node) if x in views and x is not None and x not in carries else None
        if view is None:
            nodes.append(node)
            continue
        views[node.outputs[0]] = view
        (stepped if x in stepped else fixed).append(node.outputs[0])
    used = {*body.outputs, *(x for node in nodes for x in node.inputs)}
    fixed, stepped = ([x for x in group if x in used] for group in (fixed, stepped))
    inputs = (*fixed, *carries, *stepped)
    body = Graph(inputs, tuple(nodes), body.outputs).map_ops(lambda same: same)
    bare = replace(op, body=body, constants=len(fixed), prologue=None, chunk=None)
    return _Tile(bare, [views[x] for x in inputs], tile.stacks)


def _viewed(view: View, node: Node) -> View | None:
    leading = len(view.shape) - node.inputs[0].type.rank
    match node.op:
        case ops.Slice(axis, start, count, step):
            return view.narrow(leading + axis, start, count, step)
        case ops.Transpose(order):
            return view.transpose([*range(leading), *(leading + axis for axis in order)])
        case ops.Reshape(shape):
            return view.reshape(view.shape[:leading] + shape)
    return None
