"""Means of losses and metrics over the batches of an epoch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rnnc._errors import InputError
from rnnc._importers.signature import as_array
from rnnc._ir.types import Array
from rnnc.nn import _checks

Metric: TypeAlias = Callable[..., Any]
Totals: TypeAlias = dict[str, list[float]]  # a sum and a count for each name
Metrics: TypeAlias = Sequence[str] | Mapping[str, Metric | str] | None


def accuracy(
    outputs: Any, targets: Any, mask: Any = None, *, ignored_ids: Sequence[int] = (), threshold: float = 0.0
) -> Array:
    """Whether each position that counts is right. It takes what the cross-entropies take.

    A single score stands for a 1 if it is above `threshold`.
    """
    if isinstance(outputs, tuple | list | Mapping):
        raise InputError(f"accuracy takes one output, not a {type(outputs).__name__}; write a metric for it")
    scores, wanted = as_array(outputs, "the output"), as_array(targets, "the targets")
    if scores.shape[-1:] == (1,) and scores.ndim > 1:
        scores, wanted = scores[..., 0], wanted[..., 0] if wanted.ndim == scores.ndim else wanted
    elif wanted.shape == scores.shape and scores.ndim > 1:
        raise InputError(
            "accuracy cannot tell whether targets shaped as the output are one distribution or several "
            'labels; write a metric, as in {"accuracy": lambda y, p: y.argmax(-1) == p.argmax(-1)}'
        )
    if wanted.shape not in (scores.shape, scores.shape[:-1]):
        raise InputError(
            f"accuracy got targets of shape {list(wanted.shape)} for {list(scores.shape)} scores; "
            "pass one class id for each position"
        )
    is_single = wanted.shape == scores.shape
    right = (scores > threshold) == (wanted > 0.5) if is_single else scores.argmax(-1) == wanted
    counts = (wanted >= 0) & ~np.isin(wanted, ignored_ids)
    if mask is not None:
        mask = as_array(mask, "the mask")
        mask = mask if mask.dtype == bool else np.arange(wanted.shape[1]) < mask[:, None]
        counts &= mask.reshape(mask.shape + (1,) * (wanted.ndim - mask.ndim))
    return right[counts]


def metrics_of(given: Metrics) -> dict[str, Metric]:
    if not isinstance(given, Mapping | list | tuple | None):
        raise InputError(f'metrics= takes ["accuracy"], or a dict of functions by name, not {given!r:.80}')
    found: dict[str, Metric] = {}
    for key in given or ():
        name, x = (key, given[key]) if isinstance(given, Mapping) else (getattr(key, "__name__", key), key)
        if not callable(x):
            _checks.choice("a metric", x, ["accuracy"])
        found[str(name)] = x if callable(x) else accuracy
    if "loss" in found or len(found) < len(given or ()):
        raise InputError("each metric needs a name of its own, other than 'loss'; pass a dict by name")
    return found


def losses_in(result: Any) -> dict[str, float]:
    """The numbers that a step returned. A dict names them; otherwise the first is the loss."""
    if isinstance(result, Mapping):
        return {str(name): x for name, x in result.items() if isinstance(x, float | int)}
    if isinstance(result, tuple | list):
        return next(filter(None, map(losses_in, result)), {})
    return {"loss": result} if isinstance(result, float) else {}


def add(totals: Totals, name: str, value: Any, rows: int) -> None:
    """A number is taken as a mean over `rows` examples, and an array as one value for each item."""
    if not isinstance(value, float):
        value = as_array(value, f"what the metric {name!r} returns")
    total = totals.setdefault(name, [0.0, 0.0])
    is_mean = isinstance(value, float) or value.ndim == 0
    total[0] += float(value) * rows if is_mean else float(value.sum(dtype=np.float64))
    total[1] += rows if is_mean else value.size


def means(totals: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: total / count if count else float("nan") for name, (total, count) in totals.items()}
