"""The claim about a whole program, and the search for padding under which it holds."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product

from rnnc._batching import elementwise, layouts
from rnnc._batching.facts import SAME, UNTOLD, Fact, Parts, Runs
from rnnc._batching.walk import UnprovedError, Walk
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr, Symbol
from rnnc._ir.graph import Graph, Value
from rnnc._ir.program import Program
from rnnc._ir.types import BOOL, DType
from rnnc._ops import Constant, Elementwise, Scan, origin

_MOST_TRIES = 12
_LARGEST_MINIMUM = 4096

_log = logging.getLogger("rnnc")


@dataclass(frozen=True)
class Proof:
    """Each row's head of each output is what that row gives alone, or else holds a NaN.

    That takes a batch whose longest row has no padding, and whose other rows have at least one step.
    """

    fills: tuple[float, ...]  # what each input is padded with
    layouts: tuple[tuple[Parts, ...], ...]  # of the outputs
    measured: Mapping[str, Dim]  # sizes that the data decides, in terms of the inputs' sizes


def prove(program: Program, batch: Expr, time: Expr | None, known: Mapping[int, Dim]) -> Proof | None:
    """With no `time`, nothing is padded. `known` has the inputs that hold one number, or a row's own size."""
    if program.extents.has_room:
        _log.info("sequences run one at a time, since the model has a size with no limit")
        return None
    types = program.graph.input_types
    runs = Runs(batch, time, {item: _least(program, item) for x in types for item in dims.symbols(*x.shape)})
    for index, type in enumerate(types):
        layout = layouts.plain(type.shape)
        if not layouts.has_head(runs, layout) or any(layouts.is_stretched(runs, parts) for parts in layout):
            return None
        if runs.has_time(*type.shape, known.get(index, 0)) and batch not in type.shape:
            return None
    choices = [
        _fills(program, type.dtype) if runs.has_time(*type.shape) and index not in known else [0]
        for index, type in enumerate(types)
    ]
    culprit = ""
    for fills in islice(product(*choices), _MOST_TRIES):
        walk = Walk(runs)
        try:
            outputs = walk.graph(program.graph, list(_inputs(runs, program, known, fills)))
        except UnprovedError as error:
            culprit = culprit or walk.culprit or str(error)
            continue
        if all(y.head.is_same and not any(layouts.is_stretched(runs, x) for x in y.layout) for y in outputs):
            told = {name: x for name, x in walk.measured.items() if not UNTOLD.symbols <= dims.symbols(x)}
            return Proof(fills, tuple(y.layout for y in outputs), told)
        culprit = culprit or walk.culprit
    layer = f"layer {culprit!r}" if culprit else "the model"
    if time is None:
        _log.info("sequences run one at a time, since %s may mix the rows of a batch", layer)
    else:
        _log.info("sequences are not padded, since %s may see the padding", layer)
    return None


def may_pad(graph: Graph, time: Expr, known: Mapping[int, Dim]) -> bool:
    """A quick guess at whether `prove` will allow padding.

    A model with no lengths and no mask is seldom safe unless it runs forwards and gives every step.
    """
    nodes = list(graph.walk())
    if known or any(x.type.dtype == BOOL for node in nodes for x in node.inputs):
        return True
    is_forward = not any(isinstance(node.op, Scan) and node.op.reverse for node in nodes)
    return is_forward and all(time.symbols <= dims.symbols(*y.shape) for y in graph.output_types)


def _inputs(runs: Runs, program: Program, known: Mapping[int, Dim], fills: Sequence[float]) -> Iterator[Fact]:
    for index, (type, fill) in enumerate(zip(program.graph.input_types, fills)):
        head = runs.known(runs.alone(known[index])) if index in known else SAME
        tails = {axis: runs.known(fill) for axis, size in enumerate(type.shape) if runs.has_time(size)}
        yield Fact(layouts.plain(type.shape), head, tails)


def _least(program: Program, size: Symbol) -> int:
    """A value that the size reaches in every call, since the guards refuse any smaller one."""
    guards = [guard for guard in program.guards if dims.symbols(guard.left, guard.right) == {size}]
    values = range(size.low, _LARGEST_MINIMUM)
    return next((value for value in values if all(x.holds({size.name: value}) for x in guards)), size.low)


def _fills(program: Program, dtype: DType) -> list[float]:
    """0, and then whatever the model compares such values with, as in `ids != padding_id`."""
    if dtype == BOOL:
        return [0, 1]
    compared = (
        value
        for node in program.graph.nodes
        if node.op in (Elementwise("eq"), Elementwise("ne")) and node.input_types[0].dtype == dtype
        for value in node.inputs
    )
    return list(dict.fromkeys([0, *(number for x in compared if (number := _number(x)) is not None)]))


def _number(value: Value) -> float | None:
    node = origin(value).node
    op = node and node.op
    return elementwise.constant(op.array.item()) if isinstance(op, Constant) and op.array.size == 1 else None
