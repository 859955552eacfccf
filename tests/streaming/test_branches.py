"""Streams of models with branches on sizes or on data, against PyTorch on the steps so far."""

import pickle

import numpy as np
import pytest
import size_branches as models
import torch
from helpers import assert_close
from size_branches import model_of, stepped
from torch_helpers import imported

import rnnc
from rnnc._ir.binding import evaluated
from rnnc._reference import interpret
from rnnc._streaming import streamed

X = torch.randn(2, 24, 3, generator=torch.Generator().manual_seed(1))


def stream_of(function, rows=2):
    """A stream that runs in the interpreter."""
    step = streamed(imported(model_of(function), (X[:, :8],)), rows=rows)
    types = step.program.graph.input_types[1:][: len(step.program.state)]
    state = [np.zeros(evaluated(x.shape, {str(step.batch): rows}), x.dtype.numpy) for x in types]
    phase = 0

    def run(chunk):
        nonlocal state, phase
        clock = [np.zeros(phase + 1, bool)] if step.clock else []
        y, *state = interpret(step.program, chunk.numpy(), *state, *clock)
        phase = step.clock.advance(phase, chunk.size(1)) if step.clock else 0
        return y

    return run


def assert_streams(function, sizes, stream=None, rows=2):
    stream, results, end = stream or stream_of(function, rows), [], 0
    for size in sizes:
        results.append(stream(X[:rows, end : end + size]))
        end += size
        with torch.no_grad():
            assert_close(np.concatenate(results, 1), model_of(function)(X[:rows, :end]).numpy(), 2e-5)


@pytest.mark.parametrize("function", [models.same_layer_for_one_step, models.fast_path_for_one_step])
def test_sides_that_agree_stream_from_the_first_step(function):
    assert_streams(function, [1, 1, 3, 1])


@pytest.mark.parametrize(
    ("function", "least"),
    [
        (models.other_layer_for_one_step, 2),
        (models.clamp_for_one_step, 2),
        (models.factor_by_length, 4),
        (models.start_by_length, 4),
        (models.padded_if_short, 3),
        (models.length_in_each_step, 3),
    ],
)
def test_a_first_chunk_that_takes_another_side_is_refused(function, least):
    stream = stream_of(function)
    with pytest.raises(
        rnnc.InputError, match=f"to be at least {least} in all; join this chunk with the next"
    ):
        stream(X[:, : least - 1])
    assert_streams(function, [least, 1, 3, 1], stream)


def test_what_only_a_single_step_needs_of_the_batch_does_not_hold_a_stream_up():
    def shifted(m, x):
        """As in Transformers' RWKV, one step broadcasts its state wrongly unless there is one row."""
        before = x.new_ones(len(x), 3) if x.size(1) == 1 else torch.nn.functional.pad(x, (0, 0, 1, -1))
        return m.gru(x + (x + before).tanh())[0]

    stream = stream_of(shifted)
    with pytest.raises(rnnc.InputError, match="to be at least 2 in all"):
        stream(X[:, :1])
    assert_streams(shifted, [2, 1, 3], stream)


def test_a_stream_keeps_the_short_side_if_only_that_streams():
    stream = stream_of(models.last_twenty)
    assert_streams(models.last_twenty, [1, 18, 1], stream)
    with pytest.raises(rnnc.InputError, match="length 21 is out of range"):
        stream(X[:, 20:21])


def test_a_peeled_first_step_rejoins_its_loop():
    assert_streams(models.differences, [2, 1, 4])
    assert stream_of(models.differences)(X[:, :1]).shape == (2, 0, 5)


@pytest.mark.parametrize("function", [models.chunks_of_four, models.means_of_four])
def test_a_loop_over_chunks_streams_in_whole_chunks(function):
    stream = stream_of(function)
    with pytest.raises(rnnc.InputError, match="to be a multiple of 4 in all"):
        stream(X[:, :6])
    assert_streams(function, [4, 8, 4], stream)


def test_a_model_that_asserts_whole_chunks_streams_in_any():
    def asserting(m, x):
        assert x.size(1) % 4 == 0
        return models.chunks_of_four(m, x)

    stream = stream_of(asserting)
    results = [stream(chunk) for chunk in X[:, :12].split([3, 6, 3], 1)]
    assert [y.shape[1] for y in results] == [0, 8, 4]
    assert_close(np.concatenate(results, 1), model_of(asserting)(X[:, :12]).detach(), 2e-5)


def backwards_if_long(m, x):
    return m.gru(x.flip(1) if x.size(1) > 2 else x)[0]


def by_the_sum(m, x):
    return m.gru(x)[0] if x.sum() > 0 else m.gru(-x)[0]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (backwards_if_long, "reverses the time axis"),
        (by_the_sum, "combines all frames"),
        (models.other_first_difference, "reads frame 1 by its position"),
        (models.other_last_chunk, "last results change when more frames come"),
    ],
)
def test_refusals_name_what_no_side_can_stream(function, cause):
    with pytest.raises(rnnc.UnsupportedError, match=cause):
        stream_of(function)


def by_the_step(m, x):
    return stepped(m, x, lambda h, t: m.out(h) if t % 3 == 0 else h)


def by_the_frame(m, x):
    return stepped(m, x, lambda h, t: m.out(h) if (x[:, t] > 1).any() else h)


def by_the_batch(m, x):
    return stepped(m, x, lambda h, t: m.out(h) if x.size(0) > 1 else h)


def transducer(m, x):
    def emit(h, t):
        for _ in range(3):
            if h.sum() > 0.1:
                break
            h = m.out(h)
        while h.abs().max() > 0.4:
            h = 0.7 * h
        return h

    return stepped(m, x, emit)


@pytest.mark.parametrize("function", [by_the_step, by_the_frame, by_the_batch, transducer])
def test_branches_and_exits_inside_a_step(function):
    assert_streams(function, [1, 4, 2, 9])


def test_a_loop_along_time_stays_stopped():
    def until_large(m, x):
        h = x.new_zeros(x.size(0), 5)
        for t in range(x.size(1)):
            h = m.cell(x[:, t], h)
            if x[:, t].max() > 1.5:
                break
        return h

    stream, stop = stream_of(until_large), int((X.amax((0, 2)) > 1.5).nonzero()[0])
    assert stop < 20
    for end in range(1, 25):
        with torch.no_grad():
            assert_close(stream(X[:, end - 1 : end]), model_of(until_large)(X[:, :end]).numpy(), 2e-5)


def test_each_stream_takes_the_side_of_its_batch():
    engine = rnnc.compile(model_of(models.one_row_apart), (X[:, :8],))
    for rows in (1, 2, 1):
        stream = pickle.loads(pickle.dumps(engine.stream(rows))) if rows == 1 else engine.stream(rows)
        assert_streams(models.one_row_apart, [1, 3], stream, rows)


def test_a_row_that_starts_again_needs_a_long_chunk_again():
    model = model_of(models.factor_by_length)
    engine = rnnc.compile(model, (X[:, :8],))
    stream = engine.stream(2)
    stream(X[:, :5])
    stream.reset(rows=[1])
    with pytest.raises(rnnc.InputError, match="at least 4"):
        stream(X[:, 5:7])
    y = stream(X[:, 5:9])
    assert_close(y[0], engine(X[:1, :9])[0, 5:], 2e-5)
    assert_close(y[1], engine(X[1:, 5:9])[0], 2e-5)
    report = rnnc.verify(model, engine, (X[:, :8],))
    assert report.ok and "chunks" in str(report)
