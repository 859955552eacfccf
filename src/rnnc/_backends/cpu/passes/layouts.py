"""Keeping a scan's carries and stacks in the layout that its step makes them in.

The scheduler lays both out in row-major order, while a convolution writes its channels innermost.
"""

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._ir import dims
from rnnc._ir.graph import Graph, Node, Value
from rnnc._passes.rewriting import Rewriter, rewrite
from rnnc._schedule.sizes import nominal
from rnnc._trace import Tensor

_LEAST_COLUMNS = 8


def lay_out_scans(graph: Graph) -> Graph:
    def lay_out(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> list[Tensor] | None:
        if not isinstance(op := node.op, ops.Scan) or not any(axes := _moved_axes(op)):
            return None
        constants, carries, sequences = op.groups(operands)

        def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            results = rewriter.replay(op.body, [*constants, *map(_back, state, axes), *items])
            results = list(map(_last, results, axes))
            return results[: op.carries], results[op.carries :]

        initial = list(map(_last, carries, axes))
        finals, stacks = t.scan(
            step, initial, sequences, length=op.length, reverse=op.reverse, early_exit=op.early_exit
        )
        return list(map(_back, finals + stacks, axes))

    scans = (node.op for node in graph.walk() if isinstance(node.op, ops.Scan))
    return rewrite(graph, lay_out) if any(any(_moved_axes(op)) for op in scans) else graph


def _last(x: Tensor, axis: int) -> Tensor:
    return t.moveaxis(x, axis, -1) if axis else x


def _back(x: Tensor, axis: int) -> Tensor:
    return t.moveaxis(x, -1, axis) if axis else x


def _moved_axes(op: ops.Scan) -> list[int]:
    """For each result, the axis that belongs last, counted from the end; or 0 if it is well as it is."""
    columns = column_axes(op.body)
    return [
        axis - y.type.rank if any(size != 1 for size in y.type.shape[axis + 1 :]) else 0
        for y in op.body.outputs
        for axis in [columns.get(y, y.type.rank)]
    ]


def column_axes(graph: Graph) -> dict[Value, int]:
    """For the values that take their layout from a product, the axis that holds its columns."""
    found: dict[Value, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Contract):
            if nominal(node.outputs[0].type.shape[-1]) >= _LEAST_COLUMNS:
                found[node.outputs[0]] = node.outputs[0].type.rank - 1
        elif isinstance(node.op, ops.Slice | ops.Pad | ops.Concat | ops.Elementwise):
            made = (x for x in node.inputs if x in found)
            if (x := max(made, key=lambda x: nominal(x.type.size), default=None)) is not None:
                found[node.outputs[0]] = found[x]
        elif isinstance(node.op, ops.Reshape) and (whole := node.inputs[0]) in found:
            # The axis may be split or merged, as by a group norm. Its innermost part is followed.
            shape, after = node.op.shape, dims.product(whole.type.shape[found[whole] + 1 :])
            for axis, size in enumerate(shape):
                if size != 1 and dims.product(shape[axis + 1 :]) == after:
                    found[node.outputs[0]] = axis
        elif isinstance(node.op, ops.Transpose | ops.Window | ops.Reduce):
            entries, wanted = node.op.axis_map(*node.input_types), (found.get(node.inputs[0], -1),)
            found.update((node.outputs[0], axis) for axis, entry in enumerate(entries) if entry == wanted)
    return found
