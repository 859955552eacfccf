"""Streams as callers use them: wired state, rows, saving, failures, memory and threads."""

import copy
import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_close, program_of, tensor_type

import rnnc
from rnnc import _trace as t
from rnnc._library.recurrent import gru, lstm
from rnnc._reference import interpret

IDS, HIDDEN = 11, 128
RANDOM = np.random.default_rng(0)
TABLE, WEIGHT, RECURRENT, BIAS = (
    RANDOM.normal(0, 0.2, shape).astype(np.float32)
    for shape in [(IDS, 6), (6, 4 * HIDDEN), (HIDDEN, 4 * HIDDEN), (4 * HIDDEN,)]
)


def layer(ids, h, c):
    """`ids` is [batch, time]."""
    x = t.take(t.as_tensor(TABLE), t.transpose(ids), wrap=False, what="id")
    return lstm(x, h, c, *map(t.as_tensor, (WEIGHT, RECURRENT, BIAS)))


def wired_engine(batch):
    def model(state, ids):
        y, h, c = layer(ids, state[0], state[1])
        return t.stack([h, c]), t.transpose(y, [1, 0, 2])

    program = program_of(model, tensor_type(2, batch, HIDDEN), tensor_type(batch, "time", dtype=t.INT))
    return rnnc.Engine(replace(program, state=(("x0", "y0"),)))


@pytest.fixture(scope="module")
def wired():
    return wired_engine("rows")


@pytest.fixture(scope="module")
def given():
    """It takes its initial state, but nothing is wired."""
    state = tensor_type("rows", HIDDEN)
    return rnnc.Engine(program_of(layer, tensor_type("rows", "time", dtype=t.INT), state, state))


def ids(batch=3, time=12, seed=1):
    return np.random.default_rng(seed).integers(IDS, size=(batch, time))


def whole(engine, x):
    return interpret(engine._program, np.zeros((2, len(x), HIDDEN)), x)[1]


def test_wired_state_is_hidden_and_starts_at_zero(wired, tmp_path):
    wired.save(tmp_path / "a.rnnc")
    stream, x = rnnc.load(tmp_path / "a.rnnc").stream(3), ids()
    assert [spec.name for spec in (*stream.inputs, *stream.outputs)] == ["x1", "y1"]
    first, second = stream(x[:, :5]), stream.run({"x1": x[:, 5:]})
    assert list(second) == ["y1"]
    assert_close(np.concatenate([first, second["y1"]], 1), whole(wired, x))
    assert_close(stream.state["x0"][0], whole(wired, x)[:, -1])
    with pytest.raises(rnnc.InputError, match="no input 'x0'"):
        stream.run({"x0": stream.state["x0"], "x1": x})


@pytest.mark.parametrize("rows", [[1], 1, -2, {1}, np.array([False, True, False])])
def test_rows_reset_alone(wired, rows):
    stream, x = wired.stream(3), ids()
    stream(x[:, :5])
    stream.reset(rows)
    stream.reset([])
    y = stream(x[:, 5:])
    assert_close(y[1], whole(wired, x[:, 5:])[1])
    assert_close(y[::2], whole(wired, x)[::2, 5:])


def test_a_fixed_batch_is_followed_into_the_state():
    engine, x = wired_engine(2), ids(2)  # as long as the axis that stacks h and c
    stream = engine.stream(2)
    stream(x[:, :5])
    stream.reset([0])
    y = stream(x[:, 5:])
    assert_close(y[0], whole(engine, x[:, 5:])[0])
    assert_close(y[1], whole(engine, x)[1, 5:])
    with pytest.raises(rnnc.InputError, match="fixed batch of 2"):
        engine.stream()


def test_state_is_a_copy_that_can_be_restored_anywhere(wired):
    stream, x = wired.stream(3), ids()
    first = stream(x[:, :5])
    saved, row, twin = pickle.loads(pickle.dumps(stream.state)), stream.get_state(2), copy.deepcopy(stream)
    expected = stream(x[:, 5:])
    stream.state["x0"][...] = 7
    stream.state = saved
    saved["x0"][...] = 7
    np.testing.assert_array_equal(stream(x[:, 5:]), expected)
    np.testing.assert_array_equal(twin(x[:, 5:]), expected)
    single = wired.stream()
    single.state = row
    assert_close(single(x[2:, 5:]), expected[2:])
    assert_close(first, whole(wired, x[:, :5]))  # later chunks leave earlier results alone


def test_a_refusal_leaves_the_state_as_it_was(wired):
    stream, x = wired.stream(3), ids()
    stream(x[:, :5])
    bad = x.copy()
    bad[2, -1] = IDS
    for action, message in [
        (lambda: stream(bad), "id 11 is out of range"),
        (lambda: stream(x[:2]), "batch=3"),
        (lambda: stream(x[0]), "add the missing axis"),
        (lambda: stream.reset([0, 3]), "does not fit a batch of 3"),
        (lambda: stream.reset([0.5]), "does not fit a batch of 3"),
        (lambda: stream.set_state({"h": 0}), "dict of"),
        (lambda: stream.set_state(stream.state, [0]), "has shape"),
    ]:
        with pytest.raises(rnnc.InputError, match=message):
            action()
    assert_close(stream(x[:, 5:]), whole(wired, x)[:, 5:])


def test_streams_are_pickled_with_their_state(wired, given):
    x, state = ids(), np.ones((2, 3, HIDDEN), np.float32)
    for engine, rest, axes in [(wired, (), {}), (given, state, {"time_axis": 1})]:
        used, fresh = engine.stream(3, **axes), engine.stream(3, **axes)
        used(x[:, :5], *rest)
        twins = pickle.loads(pickle.dumps([used, fresh]))
        assert twins[0]._stepper is twins[1]._stepper
        for twin, stream in zip(twins, (used, fresh)):
            np.testing.assert_equal(twin(x[:, 5:], *rest), stream(x[:, 5:], *rest))


@pytest.mark.parametrize("batch", [0, -1, 1.5, True, "2", 1 << 60])
def test_a_bad_batch_is_refused(wired, batch):
    with pytest.raises(rnnc.InputError, match="batch"):
        wired.stream(batch)


def test_initial_states_given_as_inputs_start_fresh_rows_only(given):
    x, (h, c) = ids(), RANDOM.normal(size=(2, 3, HIDDEN)).astype(np.float32)
    stream = given.stream(3)
    first = stream(x[:, :5], h, c)
    stream.reset([2])
    y, *finals = stream(x[:, 5:], c, h)
    expected, again = interpret(given._program, x, h, c), interpret(given._program, x[:, 5:], c, h)
    assert_close(np.concatenate([first[0], y])[:, :2], expected[0][:, :2])
    assert_close(y[:, 2], again[0][:, 2])
    assert_close(finals[1], np.concatenate([expected[2][:2], again[2][2:]]))


def test_an_engine_keeps_no_state_while_its_streams_do(given):
    arguments = ids(), *np.ones((2, 3, HIDDEN), np.float32)
    first = given(*arguments)[0]
    stream = given.stream(3)
    assert not np.allclose(stream(*arguments)[0], stream(*arguments)[0])
    np.testing.assert_array_equal(given(*arguments)[0], first)
    assert_close(given.stream(3)(*arguments)[0], first)


def over(x, axis, reverse=False):
    steps = t.moveaxis(x, axis, 0)
    rows = t.reshape(steps, [steps.shape[0], -1, 1])
    w, r = t.as_tensor(WEIGHT[:1, :6] * 5), t.as_tensor(RECURRENT[:2, :6] * 5)
    y, _ = gru(rows, t.full([rows.shape[1], 2], 0.4), w, r, reset_after=True, reverse=reverse)
    return t.moveaxis(t.reshape(y[:, :, 0], steps.shape), 0, axis)


def test_a_recurrence_over_frequency_starts_again_at_each_frame():
    engine = rnnc.Engine(program_of(lambda x: over(x, 2), tensor_type("rows", "frames", 7)))
    stream, frame = engine.stream(2, time_axis=1), RANDOM.normal(size=(2, 1, 7))
    for _ in range(4):
        assert_close(stream(frame), engine(frame))


def test_two_dynamic_axes():
    shape, x = tensor_type("rows", "bands", "frames"), RANDOM.normal(size=(2, 3, 9))
    engine = rnnc.Engine(program_of(lambda x: over(over(x, 1, reverse=True), 2), shape))
    stream = engine.stream(2)
    assert stream.state == {}  # its shape waits for the number of bands
    first = stream(x[..., :4])
    single = engine.stream()
    single.state = stream.get_state(1)
    stream.reset(0)
    second = stream(x[..., 4:])
    assert_close(np.concatenate([first, second], 2)[1], engine(x)[1])
    assert_close(second[0], engine(x[..., 4:])[0])
    assert_close(single(x[1:, :, 4:]), second[1:])
    with pytest.raises(rnnc.InputError, match="bands"):
        stream(x[:, :2])


def test_a_doubt_about_time_is_the_callers_to_settle():
    program = program_of(lambda x: over(over(x, 1), 2), tensor_type("rows", "bands", "frames"))
    engine, x = rnnc.Engine(program), RANDOM.normal(size=(1, 5, 4))
    with pytest.raises(rnnc.InputError, match="time_axis="):
        engine.stream()
    for choice in (3, "time", {"x": 1}, 1.5):
        with pytest.raises(rnnc.InputError, match="names no axis"):
            engine.stream(time_axis=choice)
    stream = engine.stream(time_axis={"x0": -2}, batch_axis="rows")
    assert_close(np.concatenate([stream(x[:, :2]), stream(x[:, 2:])], 1), engine(x))


def test_state_that_grows_is_refused():
    program = program_of(lambda x, past: [x + 1, t.concatenate([past, x])], tensor_type("n"), tensor_type(4))
    with pytest.raises(rnnc.RnncError, match="x1"):
        rnnc.Engine(replace(program, state=(("x1", "y1"),))).stream(2)(np.ones(2))


def test_a_thousand_streams_cost_little_more_than_their_state(wired):
    x = ids(1, 4)
    wired.stream()(x)
    gc.collect()
    tracemalloc.start()
    try:
        streams = [wired.stream() for _ in range(1000)]
        for stream in streams:
            stream(x)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        for stream in streams:
            result = stream(x).nbytes
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    state = 2 * HIDDEN * 4
    assert held < 1000 * (state + 600)  # a second copy of the state would not fit
    assert peak - held < result + state


def test_streams_of_one_engine_run_in_threads(wired):
    def run(seed):
        stream = wired.stream(2)
        return np.concatenate([stream(chunk) for chunk in np.split(ids(2, 60, seed), 60, axis=1)], 1)

    with ThreadPoolExecutor(4) as pool:
        for seed, y in enumerate(pool.map(run, range(8))):
            assert_close(y, whole(wired, ids(2, 60, seed)))
