"""Scans and branches, as Scan, Loop and If."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._exporters.onnx.writer import Item, Items, Types, Writer, rule
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Graph
from rnnc._ir.types import BOOL, INT, TensorType

_FLAG, _COUNT = TensorType(BOOL, ()), TensorType(INT, ())
_Body: TypeAlias = Callable[[], Sequence[str]]  # writes nodes, and gives the names of its results


@rule(ops.Cond)
def _cond(w: Writer, op: ops.Cond, types: Types, xs: Items) -> list[str]:
    then, otherwise = (partial(_written, w, branch, xs[1:]) for branch in (op.then, op.otherwise))
    return _branch(w, xs[0], types, then, otherwise)


@rule(ops.Scan)
def _scan(w: Writer, op: ops.Scan, types: Types, xs: Items) -> Sequence[str]:
    constants, carries, sequences = op.groups(xs)
    if op.prologue is not None:
        w.aliases[str(op.chunk)] = op.length
        sequences = w.write(op.prologue, [*constants, *sequences])

    def run() -> list[str]:
        return (_as_loop if op.early_exit else _as_scan)(w, op, constants, carries, sequences)

    def skip() -> list[str]:
        return [*_names(carries), *(zeros(w, type) for type in types[op.carries :])]

    if op.early_exit and len(types) > op.carries and not carries[0].is_all(True):
        return _branch(w, carries[0], types, lambda: unless_empty(w, op.length, types, run, skip), skip)
    return unless_empty(w, op.length, types, run, skip)


def unless_empty(w: Writer, steps: Dim, types: Types, run: _Body, skip: _Body) -> Sequence[str]:
    """Runtimes fail on a recurrence or convolution of no steps, so one that may have none is in a branch."""
    if w.dialect.tensorrt or w.bounds.at_least(steps, 1):  # TensorRT's rewrites leave nothing without a step
        return run()
    if steps == 0:
        return skip()
    return _branch(w, w.compute(lambda: t.as_tensor(steps) > 0), types, run, skip)


def zeros(w: Writer, type: TensorType) -> str:
    return w.compute(lambda: t.zeros(type.shape, type.dtype)).name


def _as_scan(w: Writer, op: ops.Scan, constants: Items, carries: Items, sequences: Items) -> list[str]:
    scanned = sequences or [w.compute(lambda: t.arange(op.length))]  # a Scan takes its length from an input

    def step(*arguments: Item) -> list[str]:
        return _written(w, op.body, [*constants, *arguments[: op.carries + len(sequences)]])

    results = op.body.output_types
    if not results:
        return []

    stacks = len(results) - op.carries
    return w.multi_node(
        "Scan",
        _names([*carries, *scanned]),
        len(results),
        body=w.subgraph([*results[: op.carries], *map(_step_type, scanned)], results, step),
        num_scan_inputs=len(scanned),
        scan_input_directions=[1] * len(scanned) if op.reverse else None,
        scan_output_directions=[1] * stacks if op.reverse and stacks else None,
    )


def _as_loop(w: Writer, op: ops.Scan, constants: Items, carries: Items, sequences: Items) -> list[str]:
    """The first carry is both the condition and a carry, since a Loop does not return its condition."""

    def step(index: Item, condition: Item, *state: Item) -> list[str]:
        position = w.compute(lambda i: op.length - 1 - i, index) if op.reverse else index
        items = [Item(w.node("Gather", x.name, position.name, axis=0), _step_type(x)) for x in sequences]
        results = _written(w, op.body, [*constants, *state, *items])
        return [results[0], *results]

    def padded(name: str, step_type: TensorType) -> str:
        """A Loop that exits early stacks fewer steps, where a scan gives zeros for the rest."""
        missing = w.node("Sub", w.shape([op.length]), w.node("Shape", name, end=1))
        widths = w.node("Concat", w.constant([0]), missing, axis=0)
        name = w.node("Pad", name, widths, "", w.constant([0]))
        stack = Item(name, step_type.with_shape((op.length, *step_type.shape)))
        return w.compute(lambda y: t.flip(y, 0), stack).name if op.reverse else name

    results = op.body.output_types
    body = w.subgraph([_COUNT, _FLAG, *results[: op.carries]], [_FLAG, *results], step)
    inputs = [w.scalar(op.length), carries[0].name, *_names(carries)]
    names = w.multi_node("Loop", inputs, len(results), body=body)
    return [*names[: op.carries], *map(padded, names[op.carries :], results[op.carries :])]


def _branch(w: Writer, condition: Item, types: Types, then: _Body, otherwise: _Body) -> list[str]:
    if not types:
        return []
    first, second = (w.subgraph([], types, body) for body in (then, otherwise))
    return w.multi_node("If", [condition.name], len(types), then_branch=first, else_branch=second)


def _names(items: Items) -> list[str]:
    return [item.name for item in items]


def _written(w: Writer, graph: Graph, arguments: Items) -> list[str]:
    return _names(w.write(graph, arguments))


def _step_type(sequence: Item) -> TensorType:
    return sequence.type.with_shape(sequence.type.shape[1:])
