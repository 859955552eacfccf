"""Connectionist temporal classification: the loss, and the greedy decoder."""

from typing import Any

import numpy as np

from rnnc import _trace as t
from rnnc._errors import InputError
from rnnc._importers.signature import as_array
from rnnc._trace import Tensor
from rnnc.nn import _checks
from rnnc.nn._losses import log_probabilities, loss_scope, reduced, scores_of, steps_within, tensor_of

_NEVER = -1e30  # the logarithm of 0; -inf would make differences, and so gradients, NaN


def ctc_loss(
    logits: Any,
    labels: Any,
    lengths: Any = None,
    label_lengths: Any = None,
    *,
    blank: int = 0,
    layout: str = "NTC",
    zero_infinity: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability of each row's labels, summed over all ways to align them with its frames.

    Args:
        logits: [batch, time, classes]. Log-probabilities give the same result.
        labels: [batch, longest] ids, none of them the blank.
        lengths: The frames in each row. By default, all.
        label_lengths: The labels in each row. By default, rows are padded at the end with a negative id.
        blank: The class that stands for no label. A negative one counts from the end.
        layout: "TNC" takes logits of [time, batch, classes].
        zero_infinity: A row with too few frames for its labels adds 0, and is not refused.
        reduction: "mean" divides each row by its number of labels, as PyTorch does, and averages the rows.
            The others are "sum" and "none".
    """
    with loss_scope("ctc_loss"):
        logits, labels = scores_of(logits), tensor_of(labels, "the labels")
        logits = t.with_shape(logits, [None] * 3, "the logits have a batch, frames and classes")
        logits = t.moveaxis(logits, _checks.time_axis(layout), 1)
        classes = t.fix(logits.shape[2], "the blank is one of the classes")
        blank = _blank(blank, classes)
        if labels.dtype != t.INT:
            raise InputError(f"the labels are {labels.type}; pass integer ids")
        labels = t.with_shape(labels, [logits.shape[0], None], "the labels are padded to [batch, longest]")
        live = t.full(logits.shape[:2], True)
        if lengths is not None:
            live = steps_within(tensor_of(lengths, "the lengths"), logits.shape)
        if label_lengths is None:  # up to the last real label, so that a negative id before it is refused
            label_lengths = t.max(t.where(labels >= 0, t.arange(labels.shape[1]) + 1, 0), 1)
        present = steps_within(tensor_of(label_lengths, "the label lengths"), labels.shape)
        t.check_range(t.where(present, labels, 0), 0, classes - 1, "label")
        blanks = t.sum(present & (labels == blank), 1)
        t.check_range(blanks, 0, 0, f"class {blank} is the blank, and cannot be a label; its count in a row,")
        labels = t.where(present, labels, blank)

        repeats = present & (labels == t.pad(labels, [(1, -1)], -1))  # these need a blank before them
        count = t.sum(present, 1)
        shortfall = t.maximum(count + t.sum(repeats, 1) - t.sum(live, 1), 0)
        if not zero_infinity:
            what = "a row has too few frames for its labels (zero_infinity=True skips it); the shortfall"
            t.check_range(shortfall, 0, 0, what)
        scores = t.maximum(log_probabilities(logits, live), _NEVER)
        ends = _forward(scores, labels, repeats, live, blank)
        losses = -t.sum(t.where(t.arange(ends.shape[1]) == t.expand_dims(count, 1), ends, 0), 1)
        losses = t.where(losses > -_NEVER / 2, 0 if zero_infinity else float("inf"), losses)
        losses = losses / t.maximum(count, 1) if reduction == "mean" else losses
        return reduced(losses, t.full(losses.shape, True), reduction)


def ctc_greedy_decode(
    scores: Any, lengths: Any = None, *, blank: int = 0, layout: str = "NTC"
) -> list[list[int]]:
    """For each row of an array of scores: the best class of each frame, without repeats and blanks."""
    scores = as_array(scores, "the scores")
    if scores.ndim != 3 or not scores.shape[2]:
        raise InputError(f"the scores have shape {list(scores.shape)}; pass a batch, frames and classes")
    scores = np.moveaxis(scores, _checks.time_axis(layout), 1)
    batch, frames, classes = scores.shape
    lengths = np.full(batch, frames) if lengths is None else as_array(lengths, "the lengths")
    is_valid = lengths.shape == (batch,) and lengths.dtype.kind in "iu"
    if not is_valid or np.any((lengths < 0) | (lengths > frames)):
        raise InputError(f"the lengths must be {batch} whole numbers from 0 to {frames}, not {lengths!r:.80}")
    live = np.arange(frames) < lengths[:, None]
    if np.isnan(scores[live]).any():
        raise InputError("the scores hold NaN, so no class is best; check the model's inputs")
    best = scores.argmax(-1)
    kept = live & (best != _blank(blank, classes)) & (np.diff(best, axis=1, prepend=-1) != 0)
    return [row[chosen].tolist() for row, chosen in zip(best, kept)]


def _blank(blank: Any, classes: int) -> int:
    if _checks.count("blank", blank, least=-classes) >= classes:
        raise InputError(f"blank={blank} is none of the {classes} classes; give the model one more output")
    return int(blank) % classes


def _forward(scores: Tensor, labels: Tensor, repeats: Tensor, live: Tensor, blank: int) -> Tensor:
    """[batch, longest + 1]: for each n, the log-probability that a row's frames spell its first n labels.

    This is CTC's forward algorithm, with its states split in two: `on_blank[n]` is a path that rests on a
    blank after n labels, and `on_label[n]` is one that rests on label n.
    """
    batch, frames, classes = scores.shape
    longest = labels.shape[1]
    by_class = t.reshape(t.transpose(scores, [0, 2, 1]), [batch * classes, frames])
    rows = t.expand_dims(t.arange(batch), 1) * classes + labels
    emissions = t.moveaxis(t.take(by_class, rows, wrap=False, what="label"), 2, 0)

    def completed(on_blank: Tensor, on_label: Tensor) -> Tensor:
        return _log_add(on_blank, t.pad(on_label, [(1, 0)], _NEVER))

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (on_blank, on_label), (of_labels, of_blank, running) = state, items
        done = completed(on_blank, on_label)
        entering = t.where(repeats, t.narrow(on_blank, 1, 0, longest), t.narrow(done, 1, 0, longest))
        following = [done + t.expand_dims(of_blank, 1), _log_add(on_label, entering) + of_labels]
        return [t.where(t.expand_dims(running, 1), new, old) for new, old in zip(following, state)], []

    start = t.broadcast_to(t.where(t.arange(longest + 1) == 0, 0.0, _NEVER), [batch, longest + 1])
    sequences = [emissions, t.transpose(scores[:, :, blank]), t.transpose(live)]
    first = [t.cast(start, scores.dtype), t.full(labels.shape, _NEVER, scores.dtype)]
    return completed(*t.scan(step, first, sequences)[0])


def _log_add(a: Tensor, b: Tensor) -> Tensor:
    first = a > b
    larger, smaller = t.where(first, a, b), t.where(first, b, a)
    return larger + t.log1p(t.exp(smaller - larger))
