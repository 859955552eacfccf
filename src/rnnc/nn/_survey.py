"""What `fit` and `evaluate` learn from a model's graph: where the examples lie, and how scores are read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rnnc import _ops as ops
from rnnc._analysis.independence import Track, follow_rows, track_by_shape
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Graph, Value
from rnnc.nn._training import Trainable, batch_step, has_own_step

_Range = tuple[float, float]
_ANY: _Range = (-math.inf, math.inf)
_RANGES = {"sigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0), "erf": (-1.0, 1.0), "exp": (0.0, math.inf)}
_KEEP_RANGE = (ops.Broadcast, ops.Reshape, ops.Transpose, ops.Slice, ops.Take)


@dataclass(frozen=True)
class Survey:
    batch_axes: Sequence[int | None]  # of each array of a batch; None if it has none, or that is in doubt
    ignored_ids: Sequence[int]  # the labels that the loss leaves out
    threshold: float  # above which a single score stands for a 1


def survey(model: Trainable, batch: Sequence[Any]) -> Survey | None:
    """None if the model cannot take the batch, which a step will then explain."""
    try:
        step = batch_step(model, batch, {}, training=False, outputs=not has_own_step(model))
    except Exception:  # the model's own code may raise anything
        return None
    graph, notes = step._program.graph, step.loss_notes
    # The results are the loss and then the outputs.
    is_probability = notes.has_squared_error and not notes.has_sigmoid
    is_probability = is_probability or (len(graph.outputs) == 2 and _ranges(graph)[1][0] >= 0)
    return Survey(_batch_axes(graph, step.input_count), sorted(notes.ignored_ids), 0.5 * is_probability)


def _batch_axes(graph: Graph, count: int) -> list[int | None]:
    """The batch axis of each input: the first axis, unless a recurrence or a window runs along that."""
    shapes = [x.shape for x in graph.input_types[:count]]
    scans = [node.op for node in graph.walk() if isinstance(node.op, ops.Scan) and node.op.carries]
    windows = [x.input_types[0].shape[x.op.axis] for x in graph.walk() if isinstance(x.op, ops.Window)]
    walked = dims.symbols(*(op.length for op in scans), *windows)

    def is_time(size: Dim) -> bool:
        return bool(dims.symbols(size) & walked)

    arrays = [index for index, shape in enumerate(shapes) if shape]
    if not arrays:
        return [None] * count
    lead = next((index for index in arrays if any(map(is_time, shapes[index]))), arrays[0])
    first, *others = shapes[lead]
    batch = first
    if not _is_independent(graph, lead, 0):
        is_unrolled = isinstance(first, int) and first not in others and any(x.length == first for x in scans)
        if others and others[0] != 1 and _is_independent(graph, lead, 1):
            batch = others[0]
            if isinstance(batch, int):
                return [None] * count
        elif is_time(first) or is_unrolled:
            return [None] * count

    def axis(shape: Sequence[Dim]) -> int | None:
        if not isinstance(batch, int) and batch in shape:
            return shape.index(batch)
        return 0 if shape and batch == first and not is_time(shape[0]) else None

    return [axis(shape) for shape in shapes]


def _is_independent(graph: Graph, lead: int, axis: int) -> bool:
    """Whether the layers treat each position of this axis of an input alone. Only the loss may add them."""
    size = graph.input_types[lead].shape[axis]
    tracks = [track_by_shape(x.shape, size) for x in graph.input_types]
    tracks[lead] = Track(axis)
    found = follow_rows(graph, tracks, size)
    layers = [x.outputs for x in graph.nodes if isinstance(x.op, ops.Contract | ops.Scan | ops.Composite)]
    return all(y in found for group in (*layers, graph.outputs) for y in group if y.type.rank)


def _ranges(graph: Graph, inputs: Sequence[_Range] = ()) -> list[_Range]:
    """The least and greatest value of each output. It knows only the usual ways to make a probability."""
    found: dict[Value, _Range] = dict(zip(graph.inputs, inputs))
    for node in graph.nodes:
        op, operands = node.op, [found.get(x, _ANY) for x in node.inputs]
        if isinstance(op, ops.Composite):
            results = [(0.0, 1.0)] if op.name == "softmax" else _ranges(op.body, operands)
        elif isinstance(op, ops.Scan):
            results = _ranges(op.body)
        elif isinstance(op, ops.Constant) and op.array.size == 1:
            results = [(float(op.array.item()),) * 2]
        elif isinstance(op, ops.Size):
            results = [(0.0, math.inf)]
        elif isinstance(op, ops.Reduce):
            results = [(0.0, math.inf) if operands[0][0] >= 0 else _ANY]
        elif isinstance(op, ops.Elementwise):
            results = [_range_of(op.function, operands)]
        else:
            results = operands[:1] if isinstance(op, _KEEP_RANGE) else []
        found.update(zip(node.outputs, results))
    return [found.get(y, _ANY) for y in graph.outputs]


def _range_of(function: str, operands: list[_Range]) -> _Range:
    (a, b), (c, d) = operands[-2:] if len(operands) > 1 else operands * 2
    match function:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul":
            corners = [x * y if x and y else 0.0 for x in (a, b) for y in (c, d)]
            return min(corners), max(corners)
        case "div" if a >= 0 and c >= 0:
            return 0.0, b / c if 0 < c < math.inf else math.inf
        case "max":
            return max(a, c), max(b, d)
        case "min":
            return min(a, c), min(b, d)
        case "select":
            return min(a, c), max(b, d)
        case "to_float" | "to_double":
            return a, b
    return _RANGES.get(function, _ANY)
