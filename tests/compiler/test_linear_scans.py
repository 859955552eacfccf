"""Linear recurrences, run on many blocks of time at once."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from compiler.native import assert_matches, inputs_for
from helpers import assert_close, executable_of, program_of, tensor_type

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._backends.cpu import lowering, targets
from rnnc._backends.cpu.passes import linear_scans
from rnnc._backends.cpu.passes.pipeline import optimise
from rnnc._library.indexing import cumsum
from rnnc._schedule import steps

STEPS = 2048 + 1024 + 77


def gated(a, b, h, reverse=False):
    (last,), (states,) = t.scan(lambda h, x: ([y := x[0] * h[0] + x[1]], [y]), [h], [a, b], reverse=reverse)
    return states, last


def returns(rewards, ends):
    def step(state, items):
        total = items[0] + t.where(items[1], 0.0, state[0]) / 1.01
        return [total], [t.tanh(total), state[0]]

    return t.scan(step, [t.full(rewards.shape[1:], 3.0)], [rewards, ends], reverse=True)[1]


def biquad(x):
    def step(state, items):
        y = 0.02 * items[0] + state[0]
        return [0.04 * items[0] + 1.56 * y + state[1], 0.02 * items[0] - 0.64 * y], [y]

    finals, stacks = t.scan(step, [t.full(x.shape[1:], start) for start in (0.3, -0.2)], [x])
    return *finals, *stacks


def is_split(function, *types, threads=1):
    graph = optimise(program_of(function, *types))
    split = linear_scans.split_linear_scans(graph, targets.named("avx2").machine, threads)
    return any(isinstance(node.op, ops.Cond) for node in split.nodes)


def without_the_plain_loop(monkeypatch):
    """It gives NaNs, so a result shows whether the blocks were accepted."""
    emit_all = linear_scans.emit_all

    def spoiled(op, *operands):
        is_tail = "//" in str(op.length)
        return [y if is_tail else t.full(y.shape, np.nan, y.dtype) for y in emit_all(op, *operands)]

    monkeypatch.setattr(linear_scans, "emit_all", spoiled)


@pytest.mark.parametrize(
    ("function", "types", "threads"),
    [
        (returns, [tensor_type("T", "B"), tensor_type("T", "B", dtype=t.BOOL)], 3),
        (biquad, [tensor_type("T", "B", 1)], 4),
        (lambda x: cumsum(x, 1), [tensor_type("B", "T")], 16),
    ],
)
def test_ordinary_inputs_need_no_plain_loop(monkeypatch, function, types, threads):
    without_the_plain_loop(monkeypatch)
    executable = executable_of(program_of(function, *types), threads)
    for sizes in ({"T": 2048, "B": 1}, {"T": STEPS, "B": 2}):
        assert_matches(executable, inputs_for(executable.program, sizes))


def in_float32(step, start, x):
    """As a framework's loop gives it."""
    state, firsts = [np.float32(value) for value in start], []
    for item in x:
        firsts.append((state := step(state, item))[0])
    return np.array(firsts, "f4")


def engine_of(step, start):
    def model(x):
        return t.scan(lambda h, x: (y := step(h, x[0]), y[:1]), [*map(t.as_tensor, start)], [x])[1]

    return executable_of(program_of(model, tensor_type("T")), 2)


LONG_MEMORIES = {
    "phase": (lambda h, x: [h[0] + x], [0.5]),
    "slow average": (lambda h, x: [h[0] + np.float32(1e-4) * (x - h[0])], [0.03]),
    "oscillator": (lambda h, x: [np.float32(1.97) * h[0] - h[1] + x, h[0]], [1.0, 0.0]),
}


@pytest.mark.parametrize("name", LONG_MEMORIES)
def test_a_state_that_remembers_its_rounding_rounds_as_in_the_framework(name):
    x = np.full(30_000, 440 / 16_000, "f4")
    (got,) = engine_of(*LONG_MEMORIES[name]).run([x])
    np.testing.assert_array_equal(got, in_float32(*LONG_MEMORIES[name], x))


def test_the_slowest_average_in_blocks_stays_near_the_plain_loop(monkeypatch):
    without_the_plain_loop(monkeypatch)
    average = lambda h, x: [h[0] + np.float32(0.0013) * (x - h[0])], [0.5]
    x = np.repeat(np.array([1.01, 0.3, 2.02], "f4"), 10_000)
    np.testing.assert_allclose(engine_of(*average).run([x])[0], in_float32(*average, x), rtol=1e-4)


@cache
def both_ways():
    program = program_of(gated, tensor_type("T", "B"), tensor_type("T", "B"), tensor_type("B"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lowering, "split_linear_scans", lambda graph, *_: graph)
        plain = executable_of(program, 1)
    with pytest.MonkeyPatch.context() as patch:  # The hard inputs' long memories must not be what saves them.
        patch.setattr(linear_scans, "_MOST_ERROR", 1e3)
        return executable_of(program, 2), plain


# From some step on: the factors, and the terms that are added. The state is 1 before them.
HARD = {
    "nan": ([0.5, np.nan, 0], [0, 0, 1]),
    "infinite term": ([1, 1, 0.5], [np.inf, 0, 0]),
    "infinite factor": ([np.inf, -1, 1], [0, 0, 0]),
    "zero times infinity": ([0, np.inf, 1], [0, 0, 0]),
    "state overflows and would come back": ([1e30, 1e30, 1e-30, 1e-30], [0] * 4),
    "state underflows and would come back": ([1e-30, 1e-30, 1e30, 1e30], [0] * 4),
    "state underflows and would come back late": ([1e-30, 1e-30, 1e25, *[1] * 40, 1e35], [0] * 44),
    "factors overflow on a state of zero": ([0, *[1e30] * 70, 1], [0] * 71 + [1]),
    "factors underflow": ([1e30, *[1] * 40, 1e-30, 1e-30, 1e30], [0] * 44),
    "unstable fixed point": ([2] * 90, [-1] * 90),
    "slightly unstable fixed point": ([1 + 2**-7] * 2000, [-(2**-7)] * 2000),
    "exact zeros": ([0] * 70, [0] * 70),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_inputs_give_what_the_plain_loop_gives(name):
    for first in (0, 31, 1000, 1024, 3070):
        a, b = np.ones((STEPS + 40, 1), "f4"), np.zeros((STEPS + 40, 1), "f4")
        for sequence, values in zip((a, b), HARD[name]):
            sequence[first : first + len(values), 0] = values[: len(sequence) - first]
        got, expected = (executable.run([a, b, np.ones(1, "f4")]) for executable in both_ways())
        for ours, theirs in zip(got, expected):
            np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("length", "rows"), [(1, 1), (2047, 1), (STEPS, 1), (STEPS, 3), (STEPS, 200)])
def test_each_side_of_the_choice(length, rows):
    generator = np.random.default_rng(0)
    a, b = generator.uniform(-1.1, 1.1, (2, length, rows)).astype("f4")
    for got, expected in zip(*(executable.run([a, b, b[0]]) for executable in both_ways())):
        assert_close(got, expected, 2e-6)


def test_the_tiles_of_time_share_no_fork_with_a_small_scan():
    program = program_of(biquad, tensor_type("T", "B", 1))
    module = lowering.lower(optimise(program), program.guards, targets.named("avx2").machine, 2)
    forks = [step for step in steps.walk(module.schedule) if isinstance(step, steps.Fork)]
    tiled = [fork for fork in forks if any(scan.rows and scan.rows.least == 1 for scan in fork.scans)]
    assert [len(fork.scans) for fork in tiled] == [1, 1]


def test_only_narrow_linear_recurrences_are_split():
    def scan(step):
        return lambda x: t.scan(lambda h, x: ([y := step(h[0], x[0])], [y]), [t.zeros(x.shape[1:])], [x])[1]

    narrow, wide = tensor_type("T", 2), tensor_type("T", 24)
    assert is_split(scan(lambda h, x: h * t.sigmoid(x) - x), narrow)
    assert not is_split(scan(lambda h, x: h / 2 + x), replace(narrow, shape=(2000, 2)))
    assert [is_split(scan(lambda h, x: h * 0.9 + x), wide, threads=n) for n in (1, 16)] == [False, True]
    for step in (
        lambda h, x: t.where(x > 0, h + x, 0.0),
        lambda h, x: t.tanh(h) + x,
        lambda h, x: h * h + x,
        lambda h, x: x / (h + 2),
        lambda h, x: t.where(h > x, h, x),
        lambda h, x: t.flip(h, 0) + x,
    ):
        assert not is_split(scan(step), narrow)
