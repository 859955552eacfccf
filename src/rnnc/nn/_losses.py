"""Losses that compare each position with its target. They run while compiling, as `forward` does.

`mask` says which positions count: booleans shaped as the leading axes, or one length for each row of
[batch, time, ...]. Whatever the rest holds, NaN included, reaches neither the loss nor a gradient.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rnnc import _trace as t
from rnnc._autodiff import stop_gradient
from rnnc._errors import InputError, UnsupportedError
from rnnc._ir.graph import IllTypedError
from rnnc._library.recurrent import length_mask
from rnnc._trace import Tensor
from rnnc._trace.builder import is_tracing
from rnnc._trace.tensor import copied
from rnnc.nn import _checks
from rnnc.nn._variables import loss_notes


def softmax_cross_entropy(
    logits: Any,
    targets: Any,
    mask: Any = None,
    *,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of softmax(logits), with the classes on the last axis.

    Args:
        targets: Class ids, without the last axis; or probabilities, shaped as `logits`.
        mask: Booleans for the positions that count, or a length for each row.
        ignore_index: The id that marks padding. Any other id outside the classes is refused.
        label_smoothing: The share of each target that is spread evenly over the classes.
        reduction: "mean" or "sum" over the positions that count, or "none".
    """
    smoothing = _checks.number("label_smoothing", label_smoothing, 0, 1)
    with loss_scope("softmax_cross_entropy"):
        logits, targets = scores_of(logits), tensor_of(targets, "the targets")
        if logits.ndim == 0 or logits.shape[-1] == 1:
            raise InputError(
                f"the logits are {logits.type}, but need two or more classes on their last axis; "
                "for a single score, use binary_cross_entropy"
            )
        *positions, classes = logits.shape
        counted = _counted(mask, t.zeros(positions))
        if targets.ndim == logits.ndim - 1 and not targets.dtype.is_float:
            ids = t.with_shape(t.cast(targets, t.INT), positions, "each position has one label")
            if ignore_index is not None:
                counted &= ids != _checks.count("ignore_index", ignore_index, least=-(2**63))
                loss_notes().ignored_ids.add(int(ignore_index))
            t.check_range(t.where(counted, ids, 0), 0, classes - 1, "label")
            nll = -log_probabilities(logits, counted)
            losses = t.sum(t.where(t.expand_dims(ids, -1) == t.arange(classes), nll, 0), -1)
        elif targets.ndim == logits.ndim:
            reason = "targets with as many axes as the logits are probabilities, one for each class"
            wanted = _probabilities(t.with_shape(targets, logits.shape, reason), t.expand_dims(counted, -1))
            nll = -log_probabilities(logits, counted)
            # A class that a logit of -inf rules out costs nothing if it is not wanted.
            losses = t.sum(wanted * t.where((wanted == 0) & (nll == math.inf), 0, nll), -1)
        else:
            raise InputError(
                f"the targets are {targets.type} for logits {logits.type}; pass integer ids of shape "
                f"{positions}, or probabilities of shape {list(logits.shape)}"
            )
        if smoothing:
            losses = (1 - smoothing) * losses + smoothing * t.mean(nll, -1)
        return reduced(losses, counted, reduction)


def binary_cross_entropy(
    logits: Any, targets: Any, mask: Any = None, *, positive_weight: Any = 1.0, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of sigmoid(logits), element by element.

    Args:
        targets: From 0 to 1, shaped as `logits`. A last axis of size 1 may be left out.
        mask: Booleans for the positions that count, or a length for each row.
        positive_weight: A factor on the loss of positive targets: a number, or one for each class.
        reduction: "mean" or "sum" over the elements that count, or "none".
    """
    with loss_scope("binary_cross_entropy"):
        loss_notes().has_sigmoid = True
        logits, targets = _paired(logits, targets)
        counted = _counted(mask, logits)
        x, wanted = t.where(counted, logits, 0), _probabilities(targets, counted)
        # One test picks every branch, so that the gradient is right at 0 too.
        negative = x < 0
        shared = t.log1p(t.exp(t.where(negative, x, -x)))
        if_true, if_false = shared - t.where(negative, x, 0), shared + t.where(negative, 0, x)
        losses = copied(positive_weight) * wanted * if_true + (1 - wanted) * if_false
        return reduced(losses, counted, reduction)


def mean_squared_error(outputs: Any, targets: Any, mask: Any = None, *, reduction: str = "mean") -> Tensor:
    """The squared difference, element by element.

    Args:
        targets: Shaped as `outputs`; nothing is broadcast. A last axis of size 1 may be left out.
        mask: Booleans for the positions that count, or a length for each row.
        reduction: "mean" or "sum" over the elements that count, or "none".
    """
    with loss_scope("mean_squared_error"):
        loss_notes().has_squared_error = True
        outputs, targets = _paired(outputs, targets)
        counted = _counted(mask, outputs)
        difference = t.where(counted, outputs - targets, 0)
        return reduced(difference * difference, counted, reduction)


@contextmanager
def loss_scope(loss: str) -> Iterator[None]:
    """Puts the loss's name on its nodes and its errors."""
    if not is_tracing():
        raise UnsupportedError(
            f"{loss} is compiled, and cannot be called on arrays; pass it as model.compile(inputs, loss=...) "
            "and use model.evaluate, or call it in `forward` or `train_step`"
        )
    try:
        with t.layer(loss):
            yield
    except (IllTypedError, InputError) as error:
        raise InputError(f"{loss}: {error}") from None


def tensor_of(value: Any, what: str) -> Tensor:
    if value is None or isinstance(value, tuple | Mapping | str):
        raise InputError(
            f"{what} must be one tensor, not a {type(value).__name__}; pick it out in a loss of your own, "
            "as in lambda outputs, targets: loss(outputs[0], targets)"
        )
    return copied(value)


def scores_of(value: Any) -> Tensor:
    scores = tensor_of(value, "the model's output")
    if not scores.dtype.is_float:
        raise InputError(f"the model's output is {scores.type}; a loss needs floats, and takes them first")
    return scores


def log_probabilities(logits: Tensor, counted: Tensor) -> Tensor:
    """The log-softmax over the last axis. Positions that do not count get a uniform distribution."""
    logits = t.where(t.expand_dims(counted, -1), logits, 0)
    shifted = logits - stop_gradient(t.max(logits, -1, keepdims=True))
    return shifted - t.log(t.sum(t.exp(shifted), -1, keepdims=True))


def steps_within(lengths: Tensor, shape: tuple[Any, ...]) -> Tensor:
    """[batch, time]: true at the first `lengths` steps of each row."""
    if lengths.dtype != t.INT:
        raise InputError(f"lengths must be integers, not {lengths.type}")
    return t.transpose(length_mask(t.with_shape(lengths, shape[:1], "each row has one length"), shape[1]))


def reduced(losses: Tensor, counted: Tensor, reduction: str) -> Tensor:
    """Reduces over the positions that count. The mean of none is 0, so a batch of only padding is fine."""
    losses = t.where(counted, losses, 0)
    if _checks.choice("reduction", reduction, ("mean", "sum", "none")) == "none":
        return losses
    return t.sum(losses) if reduction == "sum" else t.sum(losses) / t.maximum(t.sum(counted), 1)


def _counted(mask: Any, x: Tensor) -> Tensor:
    """Whether each element of `x` counts."""
    if mask is None:
        return t.full(x.shape, True)
    mask = tensor_of(mask, "the mask")
    if mask.dtype == t.INT and mask.ndim == 1 and x.ndim > 1:
        mask = steps_within(mask, x.shape)
    if mask.dtype != t.BOOL or mask.ndim > x.ndim:
        raise InputError(
            f"the mask is {mask.type} for positions of shape {list(x.shape)}; "
            "pass booleans, or one integer length for each row of a sequence"
        )
    mask = t.with_shape(mask, x.shape[: mask.ndim], "the mask has one entry for each position")
    return t.broadcast_to(t.expand_dims(mask, *range(mask.ndim, x.ndim)), x.shape)


def _paired(outputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
    outputs, targets = scores_of(outputs), t.floating(tensor_of(targets, "the targets"))
    if outputs.ndim == targets.ndim + 1 and t.hint(outputs.shape[-1]) == 1:
        targets = t.expand_dims(targets, -1)
    return outputs, t.with_shape(targets, outputs.shape, f"the targets must be shaped as {outputs.type}")


def _probabilities(targets: Tensor, counted: Tensor) -> Tensor:
    """The targets, checked to lie in [0, 1] with slack for rounding; zero where they do not count."""
    targets = t.where(counted, t.floating(targets), 0)
    outwards = t.where(targets < 0, t.floor(targets + 1e-5), t.ceil(targets - 1e-5))
    t.check_range(t.cast(outwards, t.INT), 0, 1, "a target near")
    return targets
