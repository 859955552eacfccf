"""The check that ends a compile: a live model against its captured graph, at a few sizes.

The engine stands in for the graph, since it is far faster than the interpreter. Only where the engine differs
from the model is the graph itself run, in float64 and with its weights unrounded.
"""

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from rnnc._errors import InputError, RnncError, UnsupportedError
from rnnc._importers.options import Options
from rnnc._ir import dims
from rnnc._ir.binding import bind_sizes, evaluated
from rnnc._ir.program import Program
from rnnc._ir.types import Array
from rnnc._ops import Constant
from rnnc._runtime.engine import Engine
from rnnc._verify import distances, streams
from rnnc._verify.drift import TOLERANCES, least_tolerance
from rnnc._verify.explaining import explain
from rnnc._verify.frameworks import Framework, SourceError, live_framework
from rnnc._verify.frameworks.base import running_source
from rnnc._verify.judging import Comparison, Judge
from rnnc._verify.pair import Pair, Trial
from rnnc._verify.rough import RoughJudge
from rnnc._verify.rounding import NoisyInterpreter
from rnnc._verify.samples import Feeds, Sampler

_Outcome: TypeAlias = list[Array] | SourceError  # of a run of the model

_TOLERANCE = 1e-3  # this looks for a wrong graph; `verify` looks closer
_FLAT_TOLERANCE = 1e-5  # of an output's largest magnitude
_OUTLIERS = 0.05  # the share of elements that may miss the tolerance in lower precision
_SMALL = [(3, 5), (2, 1)]  # (rows, steps)
_LONGER = 64
_CALLS = 4  # in a row, of a model that keeps state
_MOST_ELEMENTS = 1 << 22  # of the weights, or of any array in a run, beyond which runs are kept short
_MOST_INTERPRETED = 1 << 24  # weights, beyond which a few near misses are not worth a run in float64

_quiet = threading.RLock()  # warning filters belong to the whole process


class CaptureCheck:
    """A live model, and the `program` that has just been imported from it."""

    def __init__(self, model: Any, options: Options, program: Program) -> None:
        self._model, self._options, self._program = model, options, program
        self._early: list[tuple[Feeds, _Outcome | None]] = []

    def run_model(self) -> None:
        """Does the model's half ahead of time, if that needs no engine. It need not be called."""
        with _quietly(), suppress(SourceError):
            example = self._framework.example
            if example is not None and not any(port.is_memory for port in self._program.inputs):
                runs = _inputs(self._program, Sampler(self._program), example)
                self._early = [(feeds, self._outcome(feeds)) for feeds in runs]

    def judge(self, engine: Engine) -> None:
        """Raises `UnsupportedError` if the model differs from the program, which `engine` runs."""
        program = self._program
        try:
            with _quietly():
                tolerances = [max(_TOLERANCE, least_tolerance(program))] * len(program.outputs)
                pair = Pair(self._framework, engine._with_every_axis(), program, tolerances)
                doubts = list(_judge(pair, self._trials(pair)))
        except SourceError as error:
            doubts = [
                f"the engine was not checked, since the model itself did not run ({error}); "
                "pass check=False if that is expected"
            ]
        if doubts:
            warnings.warn(doubts[0], stacklevel=3)

    @cached_property
    def _framework(self) -> Framework:
        with _as_source_error():
            return live_framework(self._model, self._program, self._options)

    def _outcome(self, feeds: Feeds) -> _Outcome:
        try:
            with _as_source_error():
                return self._framework.run(feeds)
        except SourceError as error:
            return error

    def _trials(self, pair: Pair) -> list[Trial]:
        """The runs that both sides take. Raises `SourceError` if the model takes none."""
        trials, refusals, runs = [], [], self._early
        if not runs and (example := _example(pair, self._options)) is not None:
            runs = [(feeds, None) for feeds in _inputs(pair.program, pair.sampler, example)]
        for number, (feeds, early) in enumerate(runs):
            if isinstance(got := pair.engine_results(feeds), str):
                continue  # a call that the engine refuses gives no wrong number
            if isinstance(expected := self._outcome(feeds) if early is None else early, SourceError):
                refusals.append(expected)
                continue
            if number:  # generated inputs may lie outside the model's domain
                expected = list(map(_where_finite, expected, got))
            shapes = ", ".join(f"{name}{list(x.shape)}" for name, x in feeds.items())
            trials.append(pair.without_randomness(Trial(shapes, feeds, expected, got)))
        if refusals and not trials:
            raise refusals[0]
        if trials and pair.has_memory and not any(pair.drawn):
            stream = streams.run_chunks(pair, [trials[min(1, len(trials) - 1)].feeds] * _CALLS)
            trials += [] if isinstance(stream.got, str) else [stream]
        return trials


@contextmanager
def _quietly() -> Iterator[None]:
    """The model may warn of sizes that the user never gave it."""
    with _quiet, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


@contextmanager
def _as_source_error() -> Iterator[None]:
    """Any failure to run the model only skips the check, since it shows no difference from the graph."""
    try:
        with running_source():
            yield
    except RnncError as error:
        raise SourceError(str(error)) from error


def _judge(pair: Pair, trials: list[Trial]) -> Iterator[str]:
    """Raises for a difference that the graph has too. Yields those that cannot be settled."""
    judge, precision = Judge(pair, trials), pair.engine._program.precision
    rough = RoughJudge(pair, trials) if _weights(pair.program) > _MOST_INTERPRETED else None
    allowed = TOLERANCES[precision] if precision else max(pair.tolerances)
    for number, trial in enumerate(trials):
        if rough is not None and rough.agrees(trial, allowed):
            continue
        # Lower precision hides small faults, so one short run is held to the strict tolerance all the same.
        if precision is None or (number == min(1, len(trials) - 1) and not _is_large(pair.program)):
            agrees = judge.agrees(trial, max(pair.tolerances))
        else:
            agrees = judge.agrees(trial, TOLERANCES[precision], _OUTLIERS)
        # From an example of zeros, a state settles and then varies by rounding alone. The other runs vary.
        is_flat = number == 0 and len(trials) > 1 and all(map(_is_flat, trial.feeds.values()))
        if not agrees and not (is_flat and judge.agrees(trial, _FLAT_TOLERANCE, outliers=1)):
            try:
                exact = pair.interpret(trial, NoisyInterpreter())
            except InputError as error:
                yield (
                    f"the engine differs from the model with inputs {trial.name}, and rnnc cannot tell "
                    f"whether rounding explains that ({error}); compare them on your data with rnnc.verify"
                )
            else:
                _settle(pair, judge, rough, trial, exact)


def _settle(pair: Pair, judge: Judge, rough: RoughJudge | None, trial: Trial, exact: list[Array]) -> None:
    """Raises if the graph's `exact` results, too, differ from the model by more than rounding explains."""
    assert not isinstance(trial.got, str)
    # Where float32 overflows, the engine follows the model and the interpreter does not.
    trial = replace(trial, got=list(map(_nearer, exact, trial.got, trial.expected)))
    if rough is not None and rough.agrees(trial, max(pair.tolerances)):
        return
    outputs = judge.settle(trial)
    for index, comparison in enumerate(outputs):
        if not comparison.ok:
            raise _refusal(pair, trial, outputs, index)


def _refusal(pair: Pair, trial: Trial, outputs: list[Comparison], index: int) -> UnsupportedError:
    found, wrong = explain(pair, trial, outputs), outputs[index]
    node = pair.program.graph.outputs[index].node
    last = node.source if node is not None and node.source else pair.framework.model_name
    where = f"in layer {found.layer!r}" if found.layer else f"in or before layer {last!r}"
    when = f", from time step {found.step}" if found.step else ""
    if not (how := wrong.fault):
        worst = np.where(wrong.apart > wrong.allowed, wrong.shares, 0).argmax()
        ours, theirs = wrong.got.flat[worst], wrong.expected.flat[worst]
        how = f"the graph gives {ours:.7g} where the model gives {theirs:.7g}"
    return UnsupportedError(
        f"the captured graph differs from {pair.framework.name} {where}{when}. With inputs {trial.name}, in "
        f"output {pair.program.outputs[index].name!r}, {how}. Correct that layer's converter if it has one; "
        "otherwise write it with plain tensor operations, or describe it with @rnnc.converter. "
        "check=False compiles the model as it is"
    )


def _where_finite(expected: Array, got: Array) -> Array:
    """`expected`, with the engine's value wherever it is not finite, so that those elements agree."""
    is_kept = (
        expected.dtype.kind != "f" or not distances.are_alike(got, expected) or np.isfinite(expected).all()
    )
    return expected if is_kept else np.where(np.isfinite(expected), expected, got)


def _nearer(exact: Array, got: Array, expected: Array) -> Array:
    """Element by element, whichever of the graph's and the engine's result is nearer to the model's."""
    if not distances.are_alike(got, expected):
        return exact
    if not distances.are_alike(exact, expected):
        return got
    return np.where(distances.differences(got, expected) < distances.differences(exact, expected), got, exact)


def _example(pair: Pair, options: Options) -> Feeds | None:
    sampler, example = pair.sampler, pair.framework.example
    if example is None and options.example is not None:
        with suppress(RnncError):  # it may hold only some of the inputs
            example = pair.feeds_of(options.example)
    if example is None:
        if (sizes := sampler.nearest(sampler.wanted(2, 7, 4))) is None:
            return None
        example = sampler.feeds(sizes, 1)
    if pair.has_memory:
        with suppress(RnncError):
            example = pair.feeds_of(example)
    return example


def _inputs(program: Program, sampler: Sampler, example: Feeds) -> Iterator[Feeds]:
    """The example first. Then several rows of a few steps, one step, and one longer row."""
    yield example
    try:
        seen = [own := bind_sizes(program, [x.shape for x in example.values()])]
    except InputError:
        return
    lengths = [name for name in own if name != sampler.batch]

    def resized(rows: int, steps: Mapping[str, int]) -> dict[str, int] | None:
        wanted = {name: steps.get(name, rows) for name in own}
        if sampler.batch is not None:
            # An axis as long as the example's batch may be that batch, though the graph never says so.
            twins = [name for name in lengths if name != sampler.time and own[name] == own[sampler.batch] > 1]
            wanted |= dict.fromkeys(twins, rows)
        return sampler.nearest(wanted)

    # A large model is slow to run, so it skips the runs that are much like its example.
    is_large = _is_large(program)
    small = _SMALL[1:] if is_large and min(own.values(), default=1) > 1 else _SMALL
    plan = [resized(rows, dict.fromkeys(lengths, steps)) for rows, steps in small]
    for least in (0,) if is_large else (_LONGER, 0):
        grown = [name for name in lengths if sampler.time is None or own[name] == own[sampler.time]]
        steps = {name: max(own[name] + 1, least) for name in grown}
        longer = resized(1, own | steps | {str(sampler.batch): 1})
        if longer is not None and (not least or sampler.largest_value(longer) <= _MOST_ELEMENTS):
            plan.append(longer)
            break
    noise = np.random.default_rng(0)
    for sizes in plan:
        if sizes is not None and sizes not in seen:
            seen.append(sizes)
            generated = sampler.feeds(sizes, 1)
            yield {
                name: generated[name]
                if sampler.bounds(index, sizes) or (x.dtype.kind == "f" and x.ndim > 1 and _is_flat(x))
                else _rescaled(_resembling(x, sampler.types[name].shape, sizes, noise), x, own, sizes)
                for index, (name, x) in enumerate(example.items())
            }


def _rescaled(y: Array, x: Array, old: Mapping[str, int], new: Mapping[str, int]) -> Array:
    """If the example `x` looks like the lengths of some axis, scales `y` to that axis's new size."""
    if x.ndim != 1 or x.dtype.kind not in "iu" or x.min() < 1:
        return y
    axes = [name for name, size in old.items() if size == x.max()]
    return np.ceil(y * (new[axes[-1]] / old[axes[-1]])).clip(1, new[axes[-1]]).astype(y.dtype) if axes else y


def _is_flat(x: Array) -> bool:
    return not x.size or bool((x == x.flat[0]).all())


def _is_large(program: Program) -> bool:
    return _weights(program) > _MOST_ELEMENTS


def _weights(program: Program) -> int:
    return sum(node.op.size for node in program.graph.walk() if isinstance(node.op, Constant))


def _resembling(x: Array, shape: dims.Shape, sizes: Mapping[str, int], noise: np.random.Generator) -> Array:
    """The example at other sizes. Stretching keeps masks, codes and sorted values valid."""
    wanted = evaluated(shape, sizes)
    positions = [np.arange(new) * old // new for old, new in zip(x.shape, wanted)]
    grids = list(np.ix_(*positions))
    if x.ndim > 1 and shape[-1] == shape[-2] and not isinstance(shape[-1], int):
        # An attention mask keeps its diagonals, so a causal one stays causal.
        offsets = np.arange(wanted[-1]) - np.arange(wanted[-1])[:, None]
        grids[-2:] = [(sign * offsets).clip(0, x.shape[-1] - 1) for sign in (-1, 1)]
    y = np.array(x[tuple(grids)])
    if y.dtype.kind == "f" and (y != np.round(y)).any():  # stretched frames would be equal
        y *= noise.uniform(0.5, 1, y.shape).astype(y.dtype)
    return y
