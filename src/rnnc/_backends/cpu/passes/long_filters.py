"""Long 1-D convolutions by Winograd's method, which needs under half of the multiplications.

A stride of s makes s neighbouring samples into one *position* with s times the channels. The taps go in
groups of 4, and the outputs in tiles of 4, so one transform of the input serves every group. Pieces of a few
tiles are taken one at a time, which keeps the transforms in cache.

As in `winograd`, a tile mixes inputs that some of its outputs must not see. So a piece is convolved directly
if, in one of its tiles, a part of the signal dwarfs another, nearly underflows or is not finite.
"""

import math
from dataclasses import dataclass

import numpy as np

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._backends.cpu.passes.winograd import is_balanced, may_transform
from rnnc._ir import dims
from rnnc._ir.graph import Graph, Node
from rnnc._ir.types import Array
from rnnc._passes.rewriting import Rewriter, made_by, outside_loops, rewrite
from rnnc._schedule.views import View
from rnnc._trace import Tensor

_OUT = 4
_PIECE = 24 * _OUT  # outputs
_LEAST_OUTPUTS = 2 * _PIECE  # with fewer, too much of the last piece would be wasted
_LEAST_TAPS = 5  # positions; so few are taken as one group
_LEAST_DEPTH = 32
_LEAST_CHANNELS = 32  # of the output; with fewer, the transforms cost more than the products save
_LEAST_RUN = 32  # numbers
_POINTS = (0, 1, -1, 1 / 2, -2, 2, -1 / 2)  # and infinity
_PRODUCT = ops.Contract(1, 2)


@dataclass(frozen=True)
class _Filter:
    x: Tensor  # [batch, channels, samples], with its padding
    weights: Array  # [taps, channels, outputs]
    stride: int

    @property
    def width(self) -> int:
        """The numbers in a position."""
        return self.stride * self.weights.shape[1]

    @property
    def grouping(self) -> tuple[int, int]:
        """The count of groups, and the positions in each."""
        taps = math.ceil(len(self.weights) / self.stride)
        return (1, taps) if taps <= _LEAST_TAPS else (math.ceil(taps / _OUT), _OUT)

    @property
    def reach(self) -> int:
        """The positions that a tile reads beyond its own."""
        return math.prod(self.grouping) - 1

    @property
    def run(self) -> int:
        """The positions that hold enough numbers to show how large the signal is there."""
        return math.ceil(_LEAST_RUN / self.width)


def shorten_long_filters(graph: Graph) -> Graph:
    chosen = {node for node in outside_loops(graph) if _filter_of(node, list(map(Tensor, node.inputs)))}

    def replace(_: Rewriter, node: Node, operands: list[Tensor]) -> list[Tensor] | None:
        if node not in chosen or (found := _filter_of(node, operands)) is None:
            return None
        shape = node.outputs[0].type.shape
        return t.cond(
            t.as_tensor(shape[2]) >= _LEAST_OUTPUTS,
            lambda: [t.expand_dims(_in_pieces(found, operands[1], shape[2]), 0)],
            lambda: [_direct(found.x, operands[1], found.stride)],
        )

    return rewrite(graph, replace) if chosen else graph


def _filter_of(node: Node, operands: list[Tensor]) -> _Filter | None:
    if node.op != _PRODUCT or operands[0].ndim != 5 or operands[0].dtype != t.FLOAT:
        return None
    if not operands[1].type.is_static or (source := _windowed(operands[0])) is None:
        return None
    (x, stride), (groups, taps, _, outputs) = source, operands[1].shape
    is_short = dims.at_least(operands[0].shape[2], _LEAST_OUTPUTS) is False
    if groups != 1 or is_short or not dims.at_least(taps, (_LEAST_TAPS - 1) * stride + 1):
        return None
    if (weights := operands[1].known) is None or not dims.at_least(outputs, _LEAST_CHANNELS):
        return None
    found = _Filter(x, weights[0], stride)
    is_deep = found.grouping[0] * found.width >= _LEAST_DEPTH and found.run <= len(weights[0]) // stride
    return found if is_deep and may_transform(weights) else None


def _windowed(patches: Tensor) -> tuple[Tensor, int] | None:
    """The signal and the stride, if these are a plain convolution's [1, batch, places, taps, channels]."""
    moves: list[ops.Transpose | ops.Reshape] = []
    node = patches.value.node
    while node is not None and isinstance(node.op, ops.Transpose | ops.Reshape):
        moves.insert(0, node.op)
        node = node.inputs[0].node
    if node is None or not isinstance(op := node.op, ops.Window) or node.inputs[0].type.rank != 3:
        return None
    view: View | None
    view = windows = View.dense(None, node.outputs[0].type.shape)
    for move in moves:
        if view is not None:
            view = view.transpose(move.order) if isinstance(move, ops.Transpose) else view.reshape(move.shape)
    is_plain = (op.axis, op.dilation) == (2, 1) and view == windows.transpose([0, 2, 3, 1]).insert(0, (1,))
    return (Tensor(node.inputs[0]), op.stride) if is_plain else None


def _direct(x: Tensor, weights: Tensor, stride: int) -> Tensor:
    patches = t.transpose(t.windows(x, 2, weights.shape[1], stride), [0, 2, 3, 1])
    return t.contract(t.expand_dims(patches, 0), weights, batch=1, depth=2)


def _in_pieces(f: _Filter, weights: Tensor, length: dims.Dim) -> Tensor:
    batch, channels, _ = f.x.shape
    count, span, outputs = dims.ceildiv(length, _PIECE), _PIECE + f.reach, f.weights.shape[-1]
    used = (length - 1) * f.stride + len(f.weights)
    x = t.transpose(t.narrow(f.x, 2, 0, used), [0, 2, 1])
    x = t.pad(x, [(0, (count * _PIECE + f.reach) * f.stride - used), (0, 0)])
    x = t.reshape(x, [batch, count * _PIECE + f.reach, f.width])
    pieces = t.reshape(t.moveaxis(t.windows(x, 1, span, _PIECE), -1, 2), [batch * count, span, f.width])

    def directly(piece: Tensor) -> Tensor:
        signal = t.reshape(piece, [1, span * f.stride, channels])
        signal = t.narrow(signal, 1, 0, (_PIECE - 1) * f.stride + len(f.weights))
        return _direct(t.transpose(signal, [0, 2, 1]), weights, f.stride)[0, 0]

    def each(_: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        piece, is_even = items
        return [], t.cond(is_even, lambda: [_transformed_product(f, piece)], lambda: [directly(piece)])

    (y,) = t.scan(each, [], [pieces, t.reshape(_even_pieces(f, x, used), [batch * count])])[1]
    return t.narrow(t.reshape(y, [batch, count * _PIECE, outputs]), 1, 0, length)


def _even_pieces(f: _Filter, x: Tensor, samples: dims.Dim) -> Tensor:
    """[batch, pieces]. Every output sees a whole run of real positions, so the padding's are left out."""
    sizes = t.sum(abs(x) * np.tile(np.abs(f.weights).max((0, 2)), f.stride), -1)
    before, after = _own_margins(f)
    real = t.narrow(sizes, 1, before, samples // f.stride - before - after)
    runs = t.max(t.windows(real, 1, f.run), -1)
    runs = t.pad(runs, [(before, sizes.shape[1] - f.run + 1 - before - runs.shape[1])], np.inf)
    largest = t.max(t.windows(sizes, 1, _OUT + f.reach, _OUT), -1)
    least = t.min(t.windows(runs, 1, _OUT + f.reach - f.run + 1, _OUT), -1)
    is_uneven = t.where(is_balanced(largest, least), 0.0, 1.0)
    return t.max(t.windows(is_uneven, 1, _PIECE // _OUT, _PIECE // _OUT), -1) < 1


def _own_margins(f: _Filter) -> tuple[dims.Dim, dims.Dim]:
    """The convolution's own padding, if each output still sees a run beside it."""
    padded = made_by(f.x, ops.Pad)
    if padded is None or padded[0].value != 0 or (f.stride, f.run) != (1, 1):
        return 0, 0
    margins = padded[0].before[2], padded[0].after[2]
    return margins if all(n in range(min(len(f.weights), _PIECE)) for n in margins) else (0, 0)


def _transformed_product(f: _Filter, piece: Tensor) -> Tensor:
    (groups, taps), outputs = f.grouping, f.weights.shape[-1]
    points = _OUT + taps - 1

    def powers(count: int) -> Array:
        return np.vstack([np.vander(_POINTS[: points - 1], count, increasing=True), np.eye(count)[-1]])

    # No row adds up to 1, so a finite input has a finite transform, even where its weights are zero.
    into = np.linalg.inv(powers(points)).T
    scales = 2 * _OUT * np.abs(into).max(1, keepdims=True)
    weights = np.pad(f.weights, [(0, groups * taps * f.stride - len(f.weights)), (0, 0), (0, 0)])
    weights = np.einsum("pk,gkco->pgco", powers(taps) * scales, weights.reshape(groups, taps, -1, outputs))
    x = t.sum(t.windows(piece, 0, points, _OUT) * (into / scales)[:, None, None], -1)
    x = t.reshape(x, [points, x.shape[1] * f.width])
    y = t.contract(
        t.windows(x, 1, groups * f.width, f.width),
        t.as_tensor(weights.reshape(points, -1, outputs).astype(np.float32)),
        batch=1,
    )
    y = t.sum(t.expand_dims(y, 2) * powers(_OUT)[:, None, :, None], 0)
    return t.reshape(y, [_PIECE, outputs])
