"""Reductions that are composed of others."""

import math

from rnnc import _trace as t
from rnnc._ir import dims
from rnnc._library.special import logaddexp
from rnnc._trace import Operand, Tensor
from rnnc._trace.reductions import Axes


def variance(x: Tensor, axis: Axes = None, keepdims: bool = False, correction: Operand = 0) -> Tensor:
    """The summed squares about the mean, divided by their count less `correction`."""
    count = dims.product(x.shape[a] for a in t.axes_of(axis, x.ndim))
    centred = x - t.mean(x, axis, keepdims=True)
    drift = t.sum(centred, axis, keepdims)  # what rounding the mean has left over
    squares = t.sum(centred * centred, axis, keepdims)
    spread = t.where(squares == math.inf, squares, t.relu(squares - drift * (drift / count)))
    return spread / t.relu(t.as_tensor(count, spread.dtype) - correction)


def deviation(x: Tensor, axis: Axes = None, keepdims: bool = False, correction: Operand = 0) -> Tensor:
    """The root of `variance`, even where that is too large or too small for float32."""
    return t.in_double(lambda x, fewer: t.sqrt(variance(x, axis, keepdims, fewer)), x, correction)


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
