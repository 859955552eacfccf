"""Convolutions of any rank on [batch, channels, *space], as windows and a product."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from rnnc import _trace as t
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import IllTypedError
from rnnc._library.norms import per_channel
from rnnc._trace import Tensor

Padding: TypeAlias = Sequence[tuple[Dim, Dim]]  # (before, after) for each spatial axis


def sliding_windows(
    x: Tensor, kernel: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """[batch, channels, *space] to [batch, channels, *places, *kernel]."""
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True), start=2):
        t.require_at_least(x.shape[axis], dilation * (size - 1) + 1, "the padded input must cover the kernel")
        x = t.windows(x, axis, size, stride, dilation)
    return x


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    groups: int = 1,
) -> Tensor:
    """`weight` is [outputs, channels / groups, *kernel]."""
    operands = {"x": _with_channels(x, weight, weight.shape[1] * groups), "weight": weight, "bias": bias}
    return t.composite("conv", _conv, operands, groups=groups, **geometry(strides, padding, dilations))[0]


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    groups: int = 1,
    skips_zeros: bool = True,
) -> Tensor:
    """`weight` is [channels, outputs / groups, *kernel]. `padding` is cut from the full result.

    A negative width lengthens the result instead, which is how output padding is given.
    `skips_zeros=False` builds the body that engine files of format 1 hold, so that it is recognised there.
    """
    operands = {"x": _with_channels(x, weight, weight.shape[0]), "weight": weight, "bias": bias}
    options = geometry(strides, padding, dilations) | ({"skips_zeros": True} if skips_zeros else {})
    return t.composite("conv_transpose", _conv_transpose, operands, groups=groups, **options)[0]


def geometry(strides: Sequence[int], padding: Padding, dilations: Sequence[int]) -> dict[str, Any]:
    """These options as the attributes of a named layer, which must be hashable."""
    return {"strides": tuple(strides), "padding": tuple(map(tuple, padding)), "dilations": tuple(dilations)}


def _with_channels(x: Tensor, weight: Tensor, channels: Dim) -> Tensor:
    if x.ndim != weight.ndim or x.ndim < 3:
        raise IllTypedError(f"a kernel of shape {list(weight.shape)} cannot convolve {x.type}")
    return t.with_shape(x, [None, channels, *x.shape[2:]], f"the convolution takes {channels} channels")


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    groups: int,
) -> list[Tensor]:
    outputs, inputs, *kernel = weight.shape
    rank, batch = len(kernel), x.shape[0]
    patches = sliding_windows(t.pad(x, padding), kernel, strides, dilations)
    places = patches.shape[2 : 2 + rank]
    patches = t.reshape(patches, [batch, groups, inputs, *places, *kernel])
    if inputs == 1 and groups > 1:  # depthwise: nothing is shared between outputs, so it is no product
        taps = t.reshape(weight, [groups, outputs // groups, *[1] * rank, *kernel])
        y = t.sum(patches * taps, range(-rank, 0))
    else:
        patches = t.transpose(patches, [1, 0, *range(3, 3 + 2 * rank), 2])
        taps = t.reshape(weight, [groups, outputs // groups, inputs, *kernel])
        taps = t.transpose(taps, [0, *range(3, 3 + rank), 2, 1])
        y = t.contract(patches, taps, batch=1, depth=rank + 1)
        y = t.transpose(y, [1, 0, 2 + rank, *range(2, 2 + rank)])
    y = t.reshape(y, [batch, outputs, *places])
    return [y if bias is None else y + per_channel(bias, y)]


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    groups: int,
    skips_zeros: bool = False,
) -> list[Tensor]:
    """With a stride of s, every s-th place of the result (a *phase*) is a plain convolution of `x`.

    The phases are computed as further channels, and then interleaved. Those that read other offsets get a
    convolution of their own: filling the gaps with zero weights would spread a NaN in `x`.
    """
    channels, outputs, *kernel = weight.shape
    rank = len(kernel)
    spans = [dilation * (size - 1) + 1 for size, dilation in zip(kernel, dilations)]
    lengths = [(n - 1) * s + span - sum(cut) for n, s, span, cut in zip(x.shape[2:], strides, spans, padding)]
    taps = t.reshape(weight, [groups, channels // groups, outputs, *kernel])
    for index, (stride, dilation) in enumerate(zip(strides, dilations)):
        taps = _phases(taps, 3 + 2 * index, stride, dilation if stride > 1 else 1)
    # Compute only the places that the result keeps.
    firsts = [cut[0] // stride for cut, stride in zip(padding, strides)]
    ends = [dims.ceildiv(cut[0] + n, stride) for cut, n, stride in zip(padding, lengths, strides)]

    def convolved(taps: Tensor, widths: Padding, steps: list[int]) -> Tensor:
        """[batch, groups, *phases, outputs, *places]. `widths` and `steps` cover the axes done so far."""
        index = len(steps)
        if index == rank:
            phases = taps.shape[4::2]
            # [groups, inputs, outputs, (tap, phase) per axis] to [groups * phases * outputs, inputs, *taps]
            taps = t.transpose(taps, [0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)])
            weights = t.reshape(taps, [-1, *taps.shape[2 + rank :]])
            (y,) = _conv(x, weights, None, [1] * rank, widths, steps, groups)
            return t.reshape(y, [x.shape[0], groups, *phases, outputs, *y.shape[2:]])
        axis, stride, parts, done = 3 + 2 * index, strides[index], [], 0
        whole = _Run(0, stride, taps.shape[axis] - 1, taps.shape[axis], 1)
        runs = _runs(kernel[index], stride, dilations[index]) if skips_zeros and stride > 1 else [whole]
        for run in runs:
            own = t.narrow(taps, axis + 1, run.phase, run.phases)
            own = t.narrow(own, axis, taps.shape[axis] - 1 - run.farthest, run.taps, run.step)
            step = run.step if stride > 1 else dilations[index]
            reach = run.farthest * (1 if stride > 1 else step)
            after = ends[index] - x.shape[2 + index] - (reach - step * (run.taps - 1))
            y = convolved(own, [*widths, (reach - firsts[index], after)], [*steps, step])
            idle = (run.phase - done, stride - run.phase - run.phases if run is runs[-1] else 0)
            parts.append(t.pad(y, [idle, *[(0, 0)] * (y.ndim - 3 - index)]))
            done = run.phase + run.phases
        return t.concatenate(parts, 2 + index)

    y = convolved(taps, [], [])
    places = y.shape[3 + rank :]
    y = t.transpose(y, [0, 1, 2 + rank, *(axis for i in range(rank) for axis in (3 + rank + i, 2 + i))])
    y = t.reshape(y, [x.shape[0], groups * outputs, *(n * stride for n, stride in zip(places, strides))])
    for axis, (cut, first, stride, length) in enumerate(zip(padding, firsts, strides, lengths), start=2):
        y = t.narrow(y, axis, cut[0] - first * stride, length)
    return [y if bias is None else y + per_channel(bias, y)]


class _Run(NamedTuple):
    """Neighbouring phases that read the same inputs: `taps` of them, `step` apart, back to `farthest`."""

    phase: int
    phases: int
    farthest: Dim
    taps: Dim
    step: int


def _runs(size: Dim, stride: int, dilation: int) -> list[_Run]:
    """The phases that have any weight."""
    offsets: dict[int, list[int]] = {}
    for tap in range(t.fix(size, "a transposed convolution's kernel is split by its stride")):
        offsets.setdefault(tap * dilation % stride, []).append(tap * dilation // stride)
    runs: list[_Run] = []
    for phase, own in sorted(offsets.items()):
        if offsets.get(phase - 1) == own:
            runs[-1] = runs[-1]._replace(phases=runs[-1].phases + 1)
        else:
            runs.append(_Run(phase, 1, own[-1], len(own), own[1] - own[0] if len(own) > 1 else 1))
    return runs


def _phases(taps: Tensor, axis: int, stride: int, dilation: int) -> Tensor:
    """Spreads `axis` by `dilation`, and splits it into (taps in reverse order, phase)."""
    taps = t.moveaxis(taps, axis, -1)
    *others, size = taps.shape
    span = dilation * (size - 1) + 1
    spread = t.reshape(t.pad(t.expand_dims(taps, -1), [(0, dilation - 1)]), [*others, size * dilation])
    count = dims.ceildiv(span, stride)
    split = t.reshape(t.pad(spread, [(0, count * stride - size * dilation)]), [*others, count, stride])
    return t.moveaxis(t.moveaxis(t.flip(split, -2), -1, axis), -1, axis)
