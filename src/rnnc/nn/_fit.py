"""Epochs of training and passes of evaluation."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rnnc._archive.atomic import as_path
from rnnc._errors import FormatError, InputError
from rnnc.nn import _checkpoints, _checks, _fingerprints
from rnnc.nn._batches import Batches, rows_of
from rnnc.nn._metrics import Metric, Metrics, Totals, accuracy, add, losses_in, means, metrics_of
from rnnc.nn._progress import Progress
from rnnc.nn._state import setup_of
from rnnc.nn._survey import Survey, survey
from rnnc.nn._training import Trainable

_START_ANEW = "call model.load_checkpoint, and then fit with another file as checkpoint="


@dataclass
class _Run:
    """How far a call of `fit` has come. A checkpoint holds it, under these names."""

    plan: dict[str, Any]  # how arrays are batched; under "data", the fingerprints of the data
    order: list[int] = field(default_factory=list)  # the random state as this epoch began, which shuffles it
    epoch: int = 0
    batch: int = 0
    totals: Totals = field(default_factory=dict)  # of this epoch so far
    history: dict[str, list[float]] = field(default_factory=dict)
    has_stopped: bool = False


def fit(
    model: Trainable,
    /,
    data: Any,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = True,
    validation: Any = None,
    metrics: Metrics = None,
    on_epoch: Callable[[int, dict[str, float]], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    progress: bool = True,
) -> dict[str, list[float]]:
    """Trains a compiled model, and gives each loss and metric for every epoch.

    Args:
        data: A tuple of arrays of examples, in the order that `train_one_batch` takes them;
            or any other iterable, which gives such tuples as batches.
        batch_size: For arrays. The default is 32, and the last batch may be smaller.
        shuffle: For arrays: a new order of rows in each epoch.
        validation: Data to evaluate after each epoch. Its names in the history begin with "validation_".
        metrics: ["accuracy"], or a dict of functions `f(outputs, *targets)` on arrays.
        on_epoch: Is given the number of epochs done, and the last one's figures. True ends the run.
        checkpoint: A file that is written after each epoch, and after every `checkpoint_every` batches.
            Unless it is resumed, it must not exist.
        resume: Goes on from `checkpoint` if that exists, on the same data. `epochs` includes those done.
        progress: Shows a bar and a line for each epoch on stderr.
    """
    epochs, functions = _checks.count("epochs", epochs), metrics_of(metrics)
    batches = Batches(model, data, batch_size, "the data")
    held_out = None if validation is None else Batches(model, validation, batch_size, "the validation data")
    _check_batching(batch_size, epochs, [batches] if held_out is None else [batches, held_out])
    if on_epoch is not None and not callable(on_epoch):
        raise InputError(f"on_epoch= takes a function of the epoch and its figures, not {on_epoch!r:.80}")
    path = _checkpoint_path(checkpoint, resume or checkpoint_every is not None)
    every = 0 if checkpoint_every is None else _checks.count("checkpoint_every", checkpoint_every)
    run, rest = _Run({} if path is None else _plan(batches, shuffle)), None
    is_own_file = path is not None and resume and path.exists()
    if path is not None and is_own_file:
        run, rest = _resumed(model, path, run.plan, batches)
    elif path is not None:
        _refuse_to_replace(path)
    hashes_batches = path is not None and not batches.rows

    def save() -> None:
        nonlocal is_own_file
        if path is not None:
            if not is_own_file:  # another run may have begun at the same time
                _refuse_to_replace(path)
            _checkpoints.save(model, path, run=asdict(run))
            is_own_file = True

    while run.epoch < epochs and not run.has_stopped:
        display = Progress(f"epoch {run.epoch + 1}/{epochs}", progress)
        if not run.batch:
            run.order = setup_of(model).random._values().tolist()
        training = _Pass(model, model.train_one_batch, functions, run.totals)
        with display.bar(batches.count) as advance:
            order = run.order if shuffle else None
            for batch in rest or itertools.islice(batches.epoch(order), run.batch, None):
                training.run(batch, f"epoch {run.epoch + 1}, batch {run.batch + 1}")
                run.batch += 1
                if hashes_batches:
                    run.plan["data"]["done"] = _fingerprints.with_batch(run.plan["data"]["done"], batch)
                advance(run.batch, means(run.totals))
                if every and run.batch % every == 0:
                    save()
        if hashes_batches:
            _note_epoch(run)
        rest = None
        figures = means(run.totals)
        if held_out is not None:
            found = _evaluated(
                model, held_out, functions, Progress("validation", progress), "validation batch"
            )
            figures |= {f"validation_{name}": value for name, value in found.items()}
        display.finish(figures)
        for name, value in figures.items():
            run.history.setdefault(name, []).append(value)
        run.epoch, run.batch, run.totals = run.epoch + 1, 0, {}
        # Before the checkpoint, which then holds whatever it changes, such as a learning rate.
        answer = None if on_epoch is None else on_epoch(run.epoch, figures)
        run.has_stopped = answer is True or answer is np.True_
        save()
    return run.history


def evaluate(
    model: Trainable,
    /,
    data: Any,
    *,
    batch_size: int | None = None,
    metrics: Metrics = None,
    progress: bool = False,
) -> dict[str, float]:
    """The mean loss and metrics in eval mode. It changes nothing. The arguments are those of `fit`."""
    batches, display = Batches(model, data, batch_size, "the data"), Progress("evaluation", progress)
    _check_batching(batch_size, 1, [batches])
    figures = _evaluated(model, batches, metrics_of(metrics), display, "batch")
    display.finish(figures)
    return figures


def _evaluated(
    model: Trainable, batches: Batches, functions: dict[str, Metric], display: Progress, what: str
) -> dict[str, float]:
    totals: Totals = {}
    evaluation = _Pass(model, model.test_one_batch, functions, totals)
    with display.bar(batches.count) as advance:
        for number, batch in enumerate(batches.epoch(), 1):
            evaluation.run(batch, f"{what} {number}")
            advance(number, means(totals))
    return means(totals)


class _Pass:
    """Runs the batches of one pass over the data, and adds their figures to `totals`."""

    def __init__(
        self, model: Trainable, step: Callable[..., Any], metrics: dict[str, Metric], totals: Totals
    ) -> None:
        self._model, self._step, self._metrics, self._totals = model, step, metrics, totals
        self._survey: Survey | None = None

    def run(self, batch: tuple[Any, ...], place: str) -> None:
        try:
            result, y = self._step(*batch, outputs=True) if self._metrics else (self._step(*batch), None)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        found = self._survey = self._survey or survey(self._model, batch) or Survey([0] * len(batch), (), 0.0)
        rows = rows_of(batch, found.batch_axes)
        for name, value in losses_in(result).items():
            add(self._totals, name, value, rows)
        for name, metric in self._metrics.items():
            if metric is accuracy:
                metric = partial(accuracy, ignored_ids=found.ignored_ids, threshold=found.threshold)
            add(self._totals, name, metric(y, *batch[setup_of(self._model).inputs :]), rows)


def _check_batching(batch_size: int | None, epochs: int, sources: list[Batches]) -> None:
    if batch_size is not None and all(source.rows is None for source in sources):
        raise InputError("batch_size= is for a tuple of arrays; leave it out, as this is batched already")
    if epochs > 1 and any(source.runs_once for source in sources):
        raise InputError(
            f"a generator or iterator can be read once, but there are {epochs} epochs; "
            "pass a list, or an object whose __iter__ starts again"
        )


def _checkpoint_path(checkpoint: str | os.PathLike[str] | None, is_needed: bool) -> Path | None:
    """Checks the path now, so that a bad one does not fail after an epoch of training."""
    if checkpoint is None:
        if is_needed:
            raise InputError("resume= and checkpoint_every= need checkpoint=, the path of the file")
        return None
    path = as_path(checkpoint)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise FormatError(f"cannot write {path}; name a file in a folder that exists and may be written to")
    return path


def _plan(batches: Batches, shuffle: bool) -> dict[str, Any]:
    if not batches.rows:
        return {"data": {"count": batches.count, "epoch": None, "done": _fingerprints.NOTHING}}
    data = {"arrays": _fingerprints.of_arrays(batches.arrays)}
    return {"rows": batches.rows, "batch_size": batches.size, "shuffle": bool(shuffle), "data": data}


def _refuse_to_replace(path: Path) -> None:
    if path.is_file() and path.stat().st_size:
        raise InputError(
            f"{path} exists already, and fit would replace it; pass resume=True to go on with that run, "
            "or name another file, or delete this one"
        )


def _resumed(
    model: Trainable, path: Path, plan: dict[str, Any], batches: Batches
) -> tuple[_Run, Iterator[Any] | None]:
    """The saved run, and the rest of its epoch if that had to be read from an iterable."""
    saved = _checkpoints.read(path)
    if saved.run is None:
        raise InputError(f"{path} was not written by fit; {_START_ANEW}")
    try:
        run = _Run(**saved.run)
        before, now = ({key: x for key, x in each.items() if key != "data"} for each in (run.plan, plan))
        known = dict(run.plan.get("data", {}))
    except (TypeError, AttributeError, ValueError) as error:
        raise FormatError(f"{path} is damaged ({error}); use an earlier checkpoint") from None
    if before != now:
        raise InputError(
            f"{path} is from a run on {before or 'an iterable'}, and this is on {now or 'an iterable'}; "
            f"give the same data, or {_START_ANEW}"
        )
    rest = None
    if batches.rows:
        is_same = known in ({}, plan["data"])
        run.plan = plan
    else:
        rest = batches.epoch()
        done = _fingerprints.of_batches(itertools.islice(rest, run.batch))
        is_same = known.get("done", done) == done and known.get("count") in (None, batches.count)
        if is_same and known.get("epoch") and (not run.batch or batches.is_stored):
            is_same, rest = _gives_again(batches, known["epoch"]), None
        run.plan["data"] = plan["data"] | known | {"done": done}
    if not is_same:
        raise InputError(f"{path} is from a run on other data; give the same data, or {_START_ANEW}")
    _checkpoints.restore(model, saved, path)
    return run, rest


def _gives_again(batches: Batches, fingerprint: str) -> bool:
    """Whether an epoch has this fingerprint. It passes if no two epochs agree, as with augmentation."""
    found = _fingerprints.of_batches(batches.epoch())
    if found == fingerprint or batches.runs_once:
        return found == fingerprint
    return found != _fingerprints.of_batches(batches.epoch())


def _note_epoch(run: _Run) -> None:
    """Keeps the fingerprint of an iterable's epochs, for as long as they agree."""
    data = run.plan["data"]
    is_steady = not run.epoch or data["epoch"] == data["done"]
    data["epoch"], data["done"] = data["done"] if is_steady else None, _fingerprints.NOTHING
