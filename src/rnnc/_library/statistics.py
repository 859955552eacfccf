"""Reductions that are composed of others."""

import math
from functools import partial

from rnnc import _trace as t
from rnnc._ir import dims
from rnnc._library.special import logaddexp
from rnnc._trace import Operand, Tensor
from rnnc._trace.reductions import Axes


def variance(x: Tensor, axis: Axes = None, keepdims: bool = False, correction: Operand = 0) -> Tensor:
    """The summed squares about the mean, divided by their count less `correction`."""
    return _spread(*_centred(x, axis), correction, axis=axis, keepdims=keepdims)


def deviation(x: Tensor, axis: Axes = None, keepdims: bool = False, correction: Operand = 0) -> Tensor:
    """The root of `variance`, even where that is too large or too small for float32."""

    def root(*operands: Tensor) -> Tensor:
        return t.sqrt(_spread(*operands, axis=axis, keepdims=keepdims))

    return t.in_double(root, *_centred(x, axis), correction)


def _centred(x: Tensor, axis: Axes) -> tuple[Tensor, Tensor]:
    """`x` less its rounded mean, and the mean that the rounding leaves in that."""
    mean = partial(t.mean, axis=axis, keepdims=True)
    centred = x - t.in_double(mean, x)
    if centred.dtype == t.DOUBLE:
        return centred, mean(centred)
    return centred, t.in_double(lambda x: mean(x) - t.cast(mean(x), t.FLOAT), x)


def _spread(centred: Tensor, drift: Tensor, correction: Operand, *, axis: Axes, keepdims: bool) -> Tensor:
    axes = t.axes_of(axis, centred.ndim)
    count = t.as_tensor(dims.product(centred.shape[a] for a in axes), centred.dtype)
    squares = t.sum(centred * centred, axes, keepdims=True)
    total = t.where(squares == math.inf, squares, t.relu(squares - drift * drift * count))
    result = total / t.relu(count - correction)
    return result if keepdims else t.squeeze(result, *axes)


def logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = t.floating(x)
    largest = t.max(x, axis, keepdims=True)
    shift = t.where(abs(largest) < math.inf, largest, 0)
    result = t.log(t.sum(t.exp(x - shift), axis, keepdims=True)) + shift
    return result if keepdims else t.squeeze(result, *t.axes_of(axis, x.ndim))


def logcumsumexp(x: Tensor, axis: int) -> Tensor:
    """The total is kept in float64, where a late item still changes it."""

    def step(totals: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        total = logaddexp(totals[0], items[0])
        return [total], [total]

    def running(rows: Tensor) -> Tensor:
        return t.scan(step, [t.full(rows.shape[1:], -math.inf, rows.dtype)], [rows])[1][0]

    return t.moveaxis(t.in_double(running, t.moveaxis(x, axis, 0)), 0, axis)
