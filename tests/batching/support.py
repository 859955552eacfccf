"""Comparing `Engine.map` with a run of each sequence by itself."""

from contextlib import contextmanager
from unittest import mock

from rnnc._backends import RowTimes
from rnnc._runtime import gains


def always_batching():
    """The models of the tests are too small to gain from a batch."""
    times = staticmethod(lambda *_: RowTimes(1e9, 0, 1))
    return mock.patch.multiple(gains.Estimate, at=times, at_best=times)


@contextmanager
def calls_of(engine):
    """A list that gains the shapes of the inputs at each native call, none of which is then direct."""
    executable, calls = engine._executable, []
    run = executable.run
    executable.run = lambda inputs: calls.append([x.shape for x in inputs]) or run(inputs)
    executable.launch = lambda *_, **__: None
    try:
        with mock.patch.object(engine, "_batchers", {}):
            yield calls
    finally:
        del executable.run, executable.launch


def grouping(calls, lengths):
    """For sequences whose lengths repeat, and are close enough to share one batch."""
    return {1: "padded", len(set(lengths)): "equal", len(lengths): "alone"}[len(calls)]
