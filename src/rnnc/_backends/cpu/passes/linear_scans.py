"""Running a linear recurrence on many blocks of time at once, where one step would not fill a vector.

If a step is affine in the carries, so is a block of steps: `end = factors @ start + offsets`. Hence:

1. Each block runs from a state of zero, which gives its offsets. Its factors are multiplied up in float64.
2. A short scan over the blocks, in float64, works out where each one starts.
3. Each block runs again from there, with the model's own step.

The blocks of a tile lie side by side in the lanes of the vectors, and threads share out the tiles. The result
stands only if every block ends where the next one starts, to within rounding, and if later blocks do not
magnify that rounding. Otherwise the plain loop runs. That covers NaNs and infinities, and whatever overflows,
underflows or cancels in only one of the two ways.

The framework's loop gathers rounding for as long as the state remembers it, and the blocks gather other
rounding. In float32 the two soon part, so there the state must also forget within some hundreds of steps.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain

import numpy as np

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._backends.cpu.machine import STEP_CYCLES, Machine
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Graph, Node, Value
from rnnc._ir.types import DOUBLE
from rnnc._passes.rewriting import Rewriter, outside_loops, rewrite
from rnnc._schedule.formulas import Apply, cost
from rnnc._trace import Tensor
from rnnc._trace.pruning import without_unused
from rnnc._trace.tensor import apply, emit, emit_all

_STEPS, _BLOCKS = 32, 32  # in a block, and in a tile
_TILE = _STEPS * _BLOCKS
_MOST_CARRIES = 4
_MOST_ERROR = 1e-4  # from the plain loop, relative to the state, if every step rounds the worst way
_SOURCES = (ops.Constant, ops.Size, ops.Iota)
_LIFTED = (
    *_SOURCES,
    ops.Elementwise,
    ops.Broadcast,
    ops.Reshape,
    ops.Transpose,
    ops.Slice,
    ops.Concat,
    ops.Reduce,
)


def split_linear_scans(graph: Graph, machine: Machine, threads: int) -> Graph:
    found = {node: scan for node in outside_loops(graph) if (scan := _linear(node)) is not None}
    margins = {node: scan.margin(machine, threads) for node, scan in found.items()}
    margins = {node: margin for node, margin in margins.items() if dims.at_least(margin, 0) is not False}

    def split(_: Rewriter, node: Node, operands: list[Tensor]) -> list[Tensor] | None:
        if node not in margins:
            return None
        pays = t.as_tensor(margins[node]) >= 0
        return t.cond(pays, lambda: found[node].in_blocks(operands), lambda: emit_all(node.op, *operands))

    return without_unused(rewrite(graph, split)) if margins else graph


def _linear(node: Node) -> "_LinearScan | None":
    """The scan, if each element of its next carries is affine in that same element of the last ones."""
    op = node.op
    if not isinstance(op, ops.Scan) or op.prologue or op.early_exit or not 1 <= op.carries <= _MOST_CARRIES:
        return None
    _, carries, items = op.groups(op.body.inputs)
    if len({x.type for x in carries}) > 1 or not carries[0].type.dtype.is_float:
        return None
    if not all(isinstance(inner.op, _LIFTED) for inner in op.body.nodes):
        return None
    carried, stepwise, path, varies = set(carries), set(items), [], False
    for inner in replace(op.body, outputs=op.body.outputs[: op.carries]).pruned().nodes:
        flags = [x in carried for x in inner.inputs]
        if not any(flags):
            stepwise.update(inner.outputs if stepwise.intersection(inner.inputs) else ())
        elif (factors := _factors(inner, flags)) is not None:
            carried.update(inner.outputs)
            path.append(inner)
            varies |= not stepwise.isdisjoint(factors)
        else:
            return None
    # A total forgets nothing until it is reset, and often meets a floor or a threshold at an exact tie.
    is_total = not any(inner.op in (ops.Elementwise("mul"), ops.Elementwise("div")) for inner in path)
    return None if is_total and carries[0].type.dtype != DOUBLE else _LinearScan(op, path, varies)


def _factors(node: Node, is_carried: list[bool]) -> Sequence[Value] | None:
    """The operands that the node's slopes depend on. None if it is not affine in the carried ones."""
    match node.op, is_carried:
        case (ops.Reshape() | ops.Elementwise("add" | "sub" | "neg"), _):
            return []
        case (ops.Elementwise("mul" | "div"), [True, False]):
            return node.inputs[1:]
        case (ops.Elementwise("mul" | "select"), [False, *_]):
            return node.inputs[:1]
    return None


class _LinearScan:
    """Within a tile, every tensor has a last axis of blocks."""

    def __init__(self, op: ops.Scan, path: list[Node], varies: bool) -> None:
        """`path` leads from the carries to the next ones. If it `varies`, its slopes depend on the step."""
        self.op, self.path, self.varies = op, path, varies
        self.carries = op.groups(op.body.inputs)[1]
        self.type = self.carries[0].type

    def margin(self, machine: Machine, threads: int) -> Dim:
        """It is not negative at the sizes where blocks should be faster."""
        body, count = self.op.body, self.op.carries
        functions = (node.op.function for node in body.nodes if isinstance(node.op, ops.Elementwise))
        work = sum(cost(Apply(function, (), DOUBLE)) for function in functions)
        moved = (*self.op.groups(body.inputs)[2], *body.outputs[count:])
        instructions = 2 * work + 4 * count**2 + 4 * count * len(self.path) * self.varies
        each = instructions * self.type.dtype.numpy.itemsize / (8 * machine.lanes) + len(moved)
        most = int(0.75 * threads * (STEP_CYCLES + work / 2) / each)
        elements = reduce(dims.maximum, (x.type.size for x in (*self.carries, *moved)))
        return dims.minimum(most - elements, self.op.length - 2 * _TILE)

    def in_blocks(self, operands: list[Tensor]) -> list[Tensor]:
        op, (constants, initial, sequences) = self.op, self.op.groups(operands)
        tiles, rest = op.length // _TILE, op.length % _TILE
        first, left = (rest, 0) if op.reverse else (0, tiles * _TILE)
        tiled = [
            t.reshape(t.narrow(x, 0, first, tiles * _TILE), (tiles, _TILE, *x.shape[1:])) for x in sequences
        ]

        def each_tile(function: Callable[..., list[Tensor]], *more: Tensor) -> list[Tensor]:
            def step(_: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
                return [], function(
                    constants, [_side_by_side(x) for x in items[len(more) :]], *items[: len(more)]
                )

            return t.scan(step, [], [*more, *tiled], length=tiles)[1]

        responses = [_by_block(y) for y in each_tile(self._responses)]
        if not self.varies:  # all blocks have the same factors, so one block of any inputs gives them
            inputs = [t.zeros((_STEPS, *x.shape[1:], 1), x.dtype) for x in sequences]
            factors = (t.moveaxis(x, -1, 0) for x in self._responses(constants, inputs, 1)[op.carries :])
            responses[op.carries :] = (t.broadcast_to(x, responses[0].shape) for x in factors)
        start = [t.cast(x, DOUBLE) for x in initial] + [t.zeros(self.type.shape, DOUBLE)] * (op.carries + 1)
        (*_, drift), edges = t.scan(self._leap, start, responses, reverse=op.reverse)
        edges = [t.moveaxis(t.reshape(x, (tiles, _BLOCKS, *x.shape[1:])), 1, -1) for x in edges]
        faults, *results = each_tile(self._checked_run, *edges)

        def finished() -> list[Tensor]:
            ends = [y[0, ..., 0] if op.reverse else y[-1, ..., -1] for y in results[: op.carries]]
            tail = emit_all(
                replace(op, length=rest), *constants, *ends, *(t.narrow(x, 0, left, rest) for x in sequences)
            )
            blocks = (t.moveaxis(y, -1, 1) for y in results[op.carries :])
            pairs = (
                [t.reshape(y, (tiles * _TILE, *y.shape[3:])), end]
                for y, end in zip(blocks, tail[op.carries :])
            )
            return [
                *tail[: op.carries],
                *(t.concatenate(pair[::-1] if op.reverse else pair, 0) for pair in pairs),
            ]

        # A plain sum may gather one rounding at each step, so up to that much drift is allowed.
        most = dims.minimum(op.length, int(_MOST_ERROR / (_STEPS * np.finfo(self.type.dtype.numpy).eps)))
        is_sound = (t.max(faults) < 0.5) & (t.max(drift) <= t.cast(t.as_tensor(most), DOUBLE))
        return t.cond(is_sound, finished, lambda: emit_all(op, *operands))

    def _responses(
        self, constants: Sequence[Tensor], sequences: list[Tensor], blocks: int = _BLOCKS
    ) -> list[Tensor]:
        """The offsets of each block, and then its factors, a column at a time."""
        count, shape = self.op.carries, (*self.type.shape, blocks)

        def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            values = self._step(constants, state[:count], items)
            columns = (self._slopes(values, state[at : at + count]) for at in range(count, len(state), count))
            return [*(values[y] for y in self.op.body.outputs[:count]), *chain(*columns)], []

        start = [t.zeros(shape, self.type.dtype)] * count + [
            t.full(shape, x, DOUBLE) for x in np.eye(count).flat
        ]
        return t.scan(step, start, sequences, length=_STEPS, reverse=self.op.reverse)[0]

    def _leap(self, state: list[Tensor], responses: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Over one block. It stacks the carries before and after.

        The state also holds their drift, which an error of about 1 in each block causes, and its peak.
        """
        count = self.op.carries

        def moved(starts: list[Tensor], offsets: Iterable[Tensor]) -> list[Tensor]:
            return [
                sum((x * factor for x, factor in zip(starts, responses[count + row :: count])), offset)
                for row, offset in enumerate(offsets)
            ]

        starts = state[:count]
        ends = moved(starts, (t.cast(offset, DOUBLE) for offset in responses[:count]))
        # Equal errors would miss a recurrence that magnifies only the differences between its carries.
        # Each goes the way of the drift so far, or else those of an oscillator would cancel.
        drifts = moved(state[count:-1], [t.zeros((), DOUBLE)] * count)
        drifts = [t.where(x * e < 0, x - e, x + e) for x, e in zip(drifts, np.cos(range(count)).tolist())]
        peak = reduce(t.maximum, map(abs, drifts), state[-1])
        return [*ends, *drifts, peak], [t.cast(x, self.type.dtype) for x in starts + ends]

    def _checked_run(
        self, constants: Sequence[Tensor], sequences: list[Tensor], *edges: Tensor
    ) -> list[Tensor]:
        """1 if a block misses its expected end and otherwise 0; then the ends, and the stacks.

        Rounding is measured against the largest recent state, which fades as the step makes it fade.
        """
        count, dtype = self.op.carries, self.type.dtype

        def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            values = self._step(constants, state[:count], items)
            results = [values[y] for y in self.op.body.outputs]
            scales = [abs(y) for y in results[:count]]
            for column, scale in enumerate(state[count:]):
                unit = [t.full(scale.shape, 1, dtype) if row == column else None for row in range(count)]
                slopes = self._slopes(values, unit)
                scales = [t.maximum(x, t.minimum(abs(slope), 1) * scale) for x, slope in zip(scales, slopes)]
            return results[:count] + scales, results[count:]

        start = [*edges[:count], *map(abs, edges[:count])]
        ends, stacks = t.scan(step, start, sequences, length=_STEPS, reverse=self.op.reverse)
        tolerance = float(np.finfo(dtype.numpy).eps) * _STEPS * count**2
        # A NaN fails the comparison, and an infinite scale gives one.
        fits = [
            abs(y - x) - tolerance * scale <= scale * 0
            for x, y, scale in zip(edges[count:], ends, ends[count:])
        ]
        return [t.max(t.where(reduce(Tensor.__and__, fits), 0.0, 1.0)), *ends[:count], *stacks]

    def _step(
        self, constants: Sequence[Tensor], carries: list[Tensor], items: list[Tensor]
    ) -> dict[Value, Tensor]:
        """Every value of the body."""
        body, blocks = self.op.body, carries[0].shape[-1]

        def spread(x: Tensor) -> Tensor:
            return t.broadcast_to(t.expand_dims(x, -1), (*x.shape, blocks))

        values = dict(zip(body.inputs, [*map(spread, constants), *carries, *items]))
        for node in body.nodes:
            (y,), operands = node.outputs, [values[x] for x in node.inputs]
            match node.op:
                case ops.Elementwise(function):
                    values[y] = apply(function, *operands)
                case ops.Broadcast(shape):
                    values[y] = t.broadcast_to(operands[0], (*shape, blocks))
                case ops.Reshape(shape):
                    values[y] = t.reshape(operands[0], (*shape, blocks))
                case ops.Transpose(order):
                    values[y] = t.transpose(operands[0], (*order, len(order)))
                case op:
                    values[y] = emit(op, *operands) if operands else spread(emit(op))
        return values

    def _slopes(self, values: Mapping[Value, Tensor], changes: Sequence[Tensor | None]) -> list[Tensor]:
        """What `changes` of the carries add to the next ones, in the type of the changes."""
        known = {x: change for x, change in zip(self.carries, changes) if change is not None}
        some = next(iter(known.values()))
        for node in (node for node in self.path if not known.keys().isdisjoint(node.inputs)):
            (y,), op = node.outputs, node.op
            if not isinstance(op, ops.Elementwise):
                known[y] = t.reshape(known[node.inputs[0]], values[y].shape)
                continue
            factors = _factors(node, [x in known for x in node.inputs]) or ()
            operands = (
                (t.cast(values[x], some.dtype) if x.type.dtype.is_float else values[x])
                if x in factors
                else known.get(x, 0.0)
                for x in node.inputs
            )
            known[y] = apply(op.function, *operands)
        return [
            known.get(y, t.zeros(some.shape, some.dtype)) for y in self.op.body.outputs[: self.op.carries]
        ]


def _side_by_side(tile: Tensor) -> Tensor:
    """[steps of a tile, ...] to [steps of a block, ..., blocks]. Flattening it makes a copy in that order."""
    turned = t.moveaxis(t.reshape(tile, (_BLOCKS, _STEPS, *tile.shape[1:])), 0, -1)
    return t.reshape(t.reshape(turned, (tile.type.size,)), turned.shape)


def _by_block(x: Tensor) -> Tensor:
    """[tiles, ..., blocks] to [blocks of all the tiles, ...]."""
    return t.reshape(t.moveaxis(x, -1, 1), (x.shape[0] * _BLOCKS, *x.shape[1:-1]))
