"""Estimating what a row costs by itself and in a batch, from the graph as it was imported.

A batch runs at the speed of its arithmetic. One row also waits: for weights that it uses only once as they
arrive from a cache, and for each step's last instructions, which nothing overlaps. Its steps are often too
small for threads to share, too.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from rnnc import _ops as ops
from rnnc._backends.cpu.machine import Machine
from rnnc._backends.cpu.scheduling.parallel import CYCLES_PER_FORK, CYCLES_PER_THREAD
from rnnc._backends.interface import RowTimes
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Graph, Node, Value
from rnnc._schedule.formulas import Apply, cost

_CYCLES = 3000  # in a microsecond
_STEP_CYCLES = 40
# A batch's results lie further from the core than one row's do, and its threads seldom finish together.
_BATCH_LOSS, _SHARED_BATCH_LOSS = 1.06, 1.18
_ROWS_PER_THREAD, _BATCH_CYCLES = 12, 10_000_000  # a batch that has both has nothing more to gain
# Bytes of weights that arrive in a cycle, from the L2 cache and from beyond, with the help of sweeps.
_NEAR_RATE, _FAR_RATE = 48, 40


class _Part(NamedTuple):
    """What a loop does with its carries, or else all the other work of a call."""

    runs: Dim
    operations: list[Dim]  # of each node, in one run
    weights: list[tuple[int, Dim]]  # the bytes that each product reads, with its operations


def most_gain(graph: Graph, machine: Machine, threads: int) -> Dim:
    """In nanoseconds. It is as if all weights were far, and threads could share no step of a lone row."""
    unshared = 1 - 1 / threads
    per_weight = 4 / _FAR_RATE - _BATCH_LOSS / (2 * machine.lanes * threads)

    def gain(graph: Graph, cycles: float) -> Dim:
        inner: Dim = 0
        for node in graph.nodes:
            op = node.op
            if type(op) is ops.Elementwise:
                cycles += unshared * _fixed_size(node.outputs[0]) / machine.lanes
            elif type(op) is ops.Contract:
                cycles += per_weight * _fixed_size(node.inputs[1])
            elif type(op) is ops.Scan:
                inner += op.length * gain(op.body, _STEP_CYCLES)
            elif isinstance(op, ops.Composite | ops.Cond):
                inner += gain(op.graphs[0], 0)
        return inner + int(cycles * 1000 / _CYCLES)

    return gain(graph, unshared * CYCLES_PER_FORK)


def _fixed_size(value: Value) -> int:
    return math.prod([size for size in value.type.shape if type(size) is int])


class Estimate:
    def __init__(self, graph: Graph, batch: Expr | None, machine: Machine, threads: int) -> None:
        self._machine, self._threads, self._batch = machine, threads, batch
        self._limits: dict[str, Dim] = {}
        self._parts = [_Part(1, [], [])]
        self._walk(graph, {}, 1)
        self._totals = [(x.runs, dims.sum_of(x.operations), self._reads(x.weights)) for x in self._parts]
        self._by_row = [batch is not None and batch.symbols <= dims.symbols(x.runs) for x in self._parts]

    def at(self, sizes: Mapping[str, int]) -> RowTimes:
        known, rate = dict(sizes), 2 * self._machine.lanes
        for name, limit in self._limits.items():
            known[name] = dims.evaluate(limit, known)
        work = waits = longest = 0.0
        for index, (runs, operations, reads) in enumerate(self._totals):
            count, own = dims.evaluate(runs, known), dims.evaluate(operations, known) / rate
            wait = _STEP_CYCLES if index else 0.0
            for (read, use), products in reads.items():
                wait += products * max(read - dims.evaluate(use, known) / rate, 0)
            if self._by_row[index]:  # so a batch waits as long for each row
                own, wait = own + wait, 0
            elif index:  # threads meet at each step, and read the weights that a sweep would skip
                shared = (own + wait) * (2 if wait > _STEP_CYCLES else 1) / self._threads + CYCLES_PER_THREAD
                longest = max(longest, count * min(own + wait, shared))
            work, waits = work + count * own, waits + count * wait
        alone = work + waits
        alone = max(alone / self._threads, longest) if alone >= CYCLES_PER_FORK else alone
        each = work * (_BATCH_LOSS if self._threads == 1 else _SHARED_BATCH_LOSS) / self._threads
        most = self._threads * max(_ROWS_PER_THREAD, _BATCH_CYCLES // max(work, 1))
        # A batch waits as one row does, and its first few rows are not shared between threads.
        once = max(alone - each, 0) * (1.25 if self._threads == 1 else 2)
        return RowTimes(alone / _CYCLES, each / _CYCLES, once / _CYCLES, most)

    def _walk(self, graph: Graph, late: dict[Value, _Part], runs: Dim) -> None:
        """`late` has the values that wait for a carry. The work of all others is hoisted out of its loops."""
        for node in graph.nodes:
            for symbol, limit in node.op.measures:
                self._limits[str(symbol)] = limit
            part = next(filter(None, map(late.get, node.inputs)), None)
            if part is not None:
                late.update(dict.fromkeys(node.outputs, part))
            for body in node.op.graphs[:1]:  # one side stands for a branch
                operands = node.inputs[len(node.inputs) - len(body.inputs) :]
                inner = {x: late[operand] for x, operand in zip(body.inputs, operands) if operand in late}
                steps = runs * node.op.length if isinstance(node.op, ops.Scan) else runs
                if isinstance(node.op, ops.Scan) and node.op.carries:
                    self._parts.append(loop := _Part(steps, [], []))
                    inner = dict.fromkeys([*inner, *node.op.groups(body.inputs)[1]], loop)
                self._walk(body, inner, steps)
            if (operations := self._operations(node)) == 0:
                continue
            if part is None:
                part, operations = self._parts[0], operations * runs
            part.operations.append(operations)
            if isinstance(node.op, ops.Contract) and isinstance(size := node.inputs[1].type.size, int):
                part.weights.append((size * node.inputs[1].type.dtype.numpy.itemsize, operations))

    def _operations(self, node: Node) -> Dim:
        match node.op:
            case ops.Contract():
                return self._in_row(node.inputs[0], node.inputs[1].type.shape[-1])
            case ops.Elementwise(function):
                return self._in_row(node.outputs[0], cost(Apply(function, (), node.outputs[0].type.dtype)))
            case ops.Reduce():
                return self._in_row(node.inputs[0], 1)
        return 0

    def _in_row(self, value: Value, each: Dim) -> Dim:
        """So much for each element. Plain numbers are multiplied first, since that is far quicker."""
        varying = (size for size in value.type.shape if isinstance(size, Expr) and size != self._batch)
        return dims.product([_fixed_size(value), each, *varying])

    def _reads(self, weights: list[tuple[int, Dim]]) -> dict[tuple[float, Dim], int]:
        """How many products take so many cycles to read, beside so much arithmetic."""
        total, counts = sum(size for size, _ in weights), defaultdict[tuple[float, Dim], int](int)
        for size, operations in weights if total > self._machine.l1 else ():
            counts[size / (_NEAR_RATE if total <= self._machine.l2 else _FAR_RATE), operations] += 1
        return counts
