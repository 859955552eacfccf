"""Scans and branches, as loops and conditions in TIR."""

from functools import partial

from tvm import tirx

from rnnc import _ops as ops
from rnnc._exporters.tvm.kernel import Expr, Index, Item, Kernel, integer, rule
from rnnc._exporters.tvm.primitives import Items, filled
from rnnc._ir.graph import Node
from rnnc._ir.types import INT, TensorType


@rule(ops.Scan)
def _scan(k: Kernel, node: Node, op: ops.Scan, xs: Items) -> Items:
    constants, initial, sequences = op.groups(xs)
    if op.prologue is not None:
        k.aliases[str(op.chunk)] = op.length
        sequences = k.write(op.prologue, [*constants, *sequences])
    carries = [k.copy(k.allocate(x.type), x) for x in initial]
    stacks = [k.allocate(value.type) for value in node.outputs[op.carries :]]

    def step(count: Expr) -> None:
        position = k.size(op.length - 1) - count if op.reverse else count
        items = [Item(x.type.with_shape(x.type.shape[1:]), partial(_row, x, position)) for x in sequences]
        results = k.write(op.body, [*constants, *carries, *items])
        for stack, y in zip(stacks, results[op.carries :]):
            k.copy(stack, y, [position])
        # A new state may be a formula over the old ones, or one of them, so all are read before any is set.
        following = [
            k.copy(k.allocate(y.type), y) if any(y is old for old in carries) else k.stored(y)
            for y in results[: op.carries]
        ]
        for carry, y in zip(carries, following):
            k.copy(carry, y)

    if not op.early_exit:
        with k.loops((op.length,)) as (count,):
            step(count)
        return [*carries, *stacks]
    for stack in stacks:
        k.copy(stack, filled(stack.type, 0))
    counter = k.allocate(TensorType(INT, ()))
    k.store(counter, [], integer(0))
    with k.block(partial(tirx.While, tirx.And(carries[0].at([]), counter.at([]) < k.size(op.length)))):
        step(counter.at([]))
        k.store(counter, [], counter.at([]) + 1)
    return [*carries, *stacks]


def _row(x: Item, position: Expr, index: Index) -> Expr:
    return x.at([position, *index])


@rule(ops.Cond)
def _cond(k: Kernel, node: Node, op: ops.Cond, xs: Items) -> Items:
    results, condition = [k.allocate(value.type) for value in node.outputs], k.stored(xs[0]).at([])
    for branch, holds in ((op.then, condition), (op.otherwise, tirx.Not(condition))):
        with k.block(partial(tirx.IfThenElse, holds, else_case=None)):
            for result, y in zip(results, k.write(branch, xs[1:])):
                k.copy(result, y)
    return results
