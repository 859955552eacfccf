"""Layers that join tensors. Keras 3.4 changed a step's mask from "all inputs valid" to "any"."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from rnnc import _trace as t
from rnnc._importers.keras.layers.norms import unit_length
from rnnc._importers.keras.registry import Masked, Site, converts
from rnnc._trace import Tensor

_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "Average": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "Maximum": t.maximum,
    "Minimum": t.minimum,
}


def _operands(site: Site, inputs: Any) -> list[Tensor]:
    if not isinstance(inputs, list | tuple):
        inputs = [inputs]  # Keras 2 files do not tell a list of one from a tensor
    return [x if isinstance(x, Tensor) else t.as_tensor(x, site.layer.float_type or t.FLOAT) for x in inputs]


def _masks(site: Site, count: int) -> list[Any]:
    masks = site.inherited
    return list(masks) if isinstance(masks, list | tuple) and len(masks) == count else [masks] * count


@converts(*_FUNCTIONS)
def _elementwise(site: Site, inputs: Any) -> Masked:
    kind, given = site.layer.kind, _operands(site, inputs)
    masks, rank = _masks(site, len(given)), max(x.ndim for x in given)
    present = [mask for mask in masks if mask is not None]
    # An input with fewer axes gains them after the batch axis, and is then a new tensor with no mask.
    parts = [t.expand_dims(x, *range(1, 1 + rank - x.ndim)) for x in given]
    live = [None if m is None or x.ndim < rank else t.expand_dims(m, -1) for x, m in zip(given, masks)]
    if not site.version.since(3, 4):
        mask = reduce(operator.and_, present) if present else None
    else:
        mask = reduce(operator.or_, present) if len(present) == len(masks) else None
        if kind == "Multiply":
            return Masked(_product_of_valid(parts, live), mask)
        if kind in ("Maximum", "Minimum"):
            return Masked(_extreme_of_valid(_FUNCTIONS[kind], parts, live), mask)
    y = reduce(_FUNCTIONS[kind], parts)
    return Masked(y / len(parts) if kind == "Average" else y, mask)


def _product_of_valid(parts: Sequence[Tensor], live: Sequence[Any]) -> Tensor:
    y = reduce(operator.mul, [x if mask is None else t.where(mask, x, 1) for x, mask in zip(parts, live)])
    return y if any(mask is None for mask in live) else t.where(reduce(operator.or_, live), y, 0)


def _extreme_of_valid(
    function: Callable[[Tensor, Tensor], Tensor], parts: Sequence[Tensor], live: Sequence[Any]
) -> Tensor:
    y, seen = parts[0], live[0]
    for x, mask in zip(parts[1:], live[1:]):
        x = x if mask is None else t.where(mask, x, y)
        y = function(y if seen is None else t.where(seen, y, x), x)
        seen = None if seen is None or mask is None else seen | mask
    return y


@converts("Concatenate")
def _concatenate(site: Site, inputs: Any, *, axis: int) -> Masked:
    parts = _operands(site, inputs)
    y, masks = t.concatenate(parts, axis), _masks(site, len(parts))
    if all(mask is None for mask in masks):
        return Masked(y, None)
    is_any = site.version.since(3, 4)
    steps = []
    for x, mask in zip(parts, masks):
        if mask is not None and mask.ndim == x.ndim:
            mask = t.max(mask, -1) if is_any else t.min(mask, -1)
        steps.append(t.full(x.shape[:-1], True) if mask is None else mask)
    axis = t.axis_of(axis, y.ndim)
    if axis < y.ndim - 1:
        return Masked(y, t.concatenate(steps, axis))
    return Masked(y, reduce(operator.or_ if is_any else operator.and_, steps))


@converts("Dot")
def _dot(site: Site, inputs: Any, *, axes: int | list[int], normalize: bool = False) -> Tensor:
    a, b = _operands(site, inputs)
    first, second = (axes, axes) if isinstance(axes, int) else axes
    a, b = t.moveaxis(a, first, -1), t.moveaxis(b, second, 1)
    if normalize:
        least = 1e-14 if site.version.since(3) else 1e-12
        a, b = unit_length(a, -1, least), unit_length(b, 1, least)
    columns = b.shape[2:]
    y = t.contract(a, t.reshape(b, [*b.shape[:2], -1]), batch=1)
    return y if not columns and a.ndim == 2 else t.reshape(y, [*y.shape[:-1], *columns])
