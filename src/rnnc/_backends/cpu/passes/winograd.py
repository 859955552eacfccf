"""Winograd's convolutions F(4x4, 3x3) and F(2x2, 5x5), which need 25% and 36% of the multiplications.

Tiles of 6x6 inputs are transformed, multiplied by the transformed weights in 36 independent products, and
transformed back into outputs. Each transform evaluates polynomials at the same few points.

Every input of a tile enters every output, and cancels out only up to rounding. So a tile in which one pixel
dwarfs another, nearly underflows or is not finite is found as the model runs, and is worked out directly.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Graph, Node
from rnnc._ir.types import Array
from rnnc._passes.rewriting import Rewriter, made_by, rewrite
from rnnc._trace import Tensor

_LEAST_CHANNELS = 16  # with fewer, the transforms cost more than the products save
_IN = 6
_OUTS = {3: 4, 5: 2}  # a tile's outputs along each axis, by the taps
# The points are 0, +-_NEAR, +-_FAR and infinity. Reciprocals near 1 keep the rounding error least.
_NEAR, _FAR = 2 / 3, 3 / 2
_MOST_CONTRAST = 16  # between the pixels of a tile; the rounding of the largest is then 3e-5 of the least
_LARGEST = 1e25  # the transforms cannot overflow
_LEAST = 1e-28  # nor lose more to underflow than to rounding
_LEAST_WEIGHT = 1e-12  # so that a channel which could overflow passes `_LARGEST`, even with weights of zero
_WHOLE_BITS = 16
_LEAST_SIDE = 3


def use_winograd(graph: Graph, is_narrow: bool) -> Graph:
    """Its weights stay in float32. So where they could be narrow, it is used only if it gains the most."""
    least = {3: 2 * _LEAST_CHANNELS} if is_narrow else dict.fromkeys(_OUTS, _LEAST_CHANNELS)
    is_needed = any(_suits(node, least) for node in graph.walk())
    return rewrite(graph, partial(_replace, least)) if is_needed else graph


def _suits(node: Node, least_channels: Mapping[int, int]) -> bool:
    """Whether this is a product over square windows, a step apart, of enough channels."""
    if node.op != ops.Contract(1, 3) or node.inputs[0].type.rank != 7:
        return False
    if node.inputs[0].type.dtype != t.FLOAT:
        return False
    groups, *kernel, channels, outputs = node.inputs[1].type.shape
    least = next((count for taps, count in least_channels.items() if kernel == [taps, taps]), None)
    if groups != 1 or least is None or not dims.at_least(dims.minimum(channels, outputs), least):
        return False
    if (weights := Tensor(node.inputs[1]).known) is None:
        return False
    # A last tile is mostly wasted on an image that is known to be thin.
    roomy = all(dims.at_least(size, _LEAST_SIDE) is not False for size in node.outputs[0].type.shape[2:4])
    return roomy and _image(Tensor(node.inputs[0]), weights.shape[1]) is not None and may_transform(weights)


def may_transform(weights: Array) -> bool:
    """Not if they are small whole numbers, up to a power of two. A model may rely on exact sums of those."""
    peak = np.abs(weights).max()
    return bool(peak <= _LARGEST and (np.ldexp(weights, _WHOLE_BITS - np.frexp(peak)[1]) % 1).any())


def is_balanced(largest: Tensor, least: Tensor) -> Tensor:
    """Whether a tile whose parts have sizes in this range may be transformed. One of all zeros may."""
    return largest <= t.where(least < _LEAST, 0.0, t.minimum(least * _MOST_CONTRAST, _LARGEST))


def _image(patches: Tensor, taps: int) -> Tensor | None:
    """The padded image [batch, channels, height, width] that a plain convolution's patches come from."""
    value = patches.value
    for expected in (ops.Transpose((1, 0, 3, 4, 5, 6, 2)), None, ops.Window(3, taps), ops.Window(2, taps)):
        node = value.node
        if node is None or not (
            isinstance(node.op, ops.Reshape) if expected is None else node.op == expected
        ):
            return None
        value = node.inputs[0]
    return Tensor(value) if value.type.shape[:2] == (patches.shape[1], patches.shape[-1]) else None


def _replace(least: Mapping[int, int], _: Rewriter, node: Node, operands: list[Tensor]) -> Tensor | None:
    if not _suits(node, least):
        return None
    weights = np.asarray(operands[1].known)
    x, out = _image(operands[0], taps := weights.shape[1]), _OUTS[taps]
    assert x is not None
    batch, height, width, outputs = node.outputs[0].type.shape[1:]
    tiles = [dims.ceildiv(size, out) for size in (height, width)]
    x, margins = _margins(x, taps, [count * out - size for count, size in zip(tiles, (height, width))])
    x = t.transpose(t.pad(x, margins), [0, 2, 3, 1])  # [batch, height, width, channels]
    # Merging the last two axes puts the channels innermost in memory, whatever the image's own layout.
    x = t.reshape(t.reshape(x, [*x.shape[:2], x.shape[2] * x.shape[3]]), x.shape)
    is_even = _even_tiles(x, margins, weights[0])
    direct = _uneven_tiles(x, is_even, operands[1][0], taps)
    for axis in (1, 2):
        x = t.stack(_into([t.narrow(x, axis - 4, start, tiles[axis - 1], out) for start in range(_IN)]))
    y = t.contract(
        x, t.as_tensor(_transformed(weights[0])), batch=2
    )  # [across, down, batch, *tiles, outputs]
    y = t.stack(_back(list(y), out), -2)  # [down, batch, *tiles, across, outputs]
    is_even = t.expand_dims(is_even, 3, 4)
    rows = [t.where(is_even, row, direct[:, :, :, i]) for i, row in enumerate(_back(list(y), out))]
    y = t.stack(rows, 2)
    y = t.reshape(y, [1, batch, tiles[0] * out, tiles[1] * out, outputs])
    return t.narrow(t.narrow(y, 2, 0, height), 3, 0, width)


def _margins(x: Tensor, taps: int, extra: list[Dim]) -> tuple[Tensor, list[tuple[Dim, Dim]]]:
    """The image without the convolution's own padding, and that padding with `extra` after it.

    Each output has some pixel of the image in its window, or else is cut off afterwards.
    """
    padded = made_by(x, ops.Pad)
    if padded is not None and padded[0].value == 0:
        widths = list(zip(padded[0].before, padded[0].after))
        if widths[:2] == [(0, 0)] * 2 and all(n in range(taps) for pair in widths for n in pair):
            return padded[1][0], [(a, b + more) for (a, b), more in zip(widths[2:], extra)]
    return x, [(0, more) for more in extra]


def _tiled(x: Tensor, out: int) -> Tensor:
    """[batch, height, width, ...] to [batch, *tiles, ..., down, across]."""
    return t.windows(t.windows(x, 1, _IN, out), 2, _IN, out)


def _even_tiles(x: Tensor, margins: list[tuple[Dim, Dim]], weights: Array) -> Tensor:
    """[batch, *tiles]. A pixel's size is the most that it can add to an output."""
    sizes = t.sum(abs(x) * np.maximum(np.abs(weights).max((0, 1, 3)), _LEAST_WEIGHT), -1)
    for axis, (before, after) in enumerate(margins, 1):
        sizes = t.narrow(sizes, axis, before, sizes.shape[axis] - before - after)
    out = _OUTS[len(weights)]
    largest = t.max(_tiled(t.pad(sizes, margins), out), (-2, -1))
    least = t.min(_tiled(t.pad(sizes, margins, np.inf), out), (-2, -1))
    return is_balanced(largest, least)


def _uneven_tiles(x: Tensor, is_even: Tensor, weights: Tensor, taps: int) -> Tensor:
    """[batch, *tiles, down, across, outputs]: the plain convolution, and zeros for even tiles."""
    out = _OUTS[taps]

    def convolved(tile: Tensor) -> list[Tensor]:
        patches = t.windows(t.windows(tile, 1, taps), 2, taps)
        return [t.contract(t.moveaxis(patches, 0, -1), weights, depth=3)]

    def each(_: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        tile, skips = items
        if skips.ndim:
            return t.scan(each, [], items)
        return [], t.cond(skips, lambda: [t.zeros([out, out, weights.shape[-1]])], lambda: convolved(tile))

    return each([], [_tiled(x, out), is_even])[1][0]


def _into(d: list[Tensor]) -> list[Tensor]:
    """Row p holds the coefficients of the polynomial that is zero at every finite point but p."""
    middle = _NEAR**2 + _FAR**2
    rows = [d[0] - middle * d[2] + d[4]]
    for point, other in ((_NEAR, _FAR), (_FAR, _NEAR)):
        even, odd = d[4] - other**2 * d[2], d[3] - other**2 * d[1]
        rows += [even + point * odd, even - point * odd]
    return [*rows, d[1] - middle * d[3] + d[5]]


def _back(m: list[Tensor], out: int) -> list[Tensor]:
    """Output i is the sum of each product times its point to the power i."""
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    rows = [m[0] + sums[0] + sums[1]]
    for power in range(1, out):
        near, far = differences if power % 2 else sums
        rows.append(
            _NEAR**power * near + (_FAR**power * far + m[5] if power == out - 1 else _FAR**power * far)
        )
    return rows


def _transformed(weights: Array) -> Array:
    """[down, across, channels, outputs] at each pair of points, as [across, down, channels, outputs]."""
    points = np.array([0, _NEAR, -_NEAR, _FAR, -_FAR])
    scales = np.array([np.prod([p - q for q in points if q != p]) for p in points])
    taps = len(weights)
    matrix = np.vstack([np.vander(points, taps, increasing=True) / scales[:, None], np.eye(taps)[-1]])
    return np.einsum("ai,bj,ijco->baco", matrix, matrix, weights, optimize=True).astype(np.float32)
