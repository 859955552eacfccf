"""`Engine.map` makes a batch only where it should be faster, and is otherwise a loop of direct calls."""

from unittest import mock

import numpy as np
import pytest
import torch
from batching.support import calls_of
from batching.test_map import COUNTS, IDS, assert_as_alone, backwards, named, texts
from helpers import assert_close, program_of, tensor_type

import rnnc
from rnnc import _trace as t
from rnnc._backends import Settings, backend_for
from rnnc._batching import prove
from rnnc._ir import dims
from rnnc._library.recurrent import length_mask, rnn
from rnnc._runtime import gains

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def batches():
    """Here the estimates decide."""


def recurrent(hidden):
    weights = [t.as_tensor(RANDOM.standard_normal((rows, hidden), "f4") / rows) for rows in (3, hidden)]
    return lambda x: rnn(x, t.full([x.shape[1], hidden], 0.1), *weights)[0]


def fewest_rows(model, threads=1):
    graph = program_of(model, tensor_type("time", "batch", 3)).graph
    executable = mock.Mock(backend=backend_for(), settings=Settings(threads))
    estimate = gains.Estimate(executable, graph, dims.symbol("batch"))
    sizes = {"time": 100, "batch": 1}
    fewest = estimate.fewest_rows(estimate.at(sizes, is_torch=False))
    assert estimate.fewest_rows(estimate.at_best(sizes)) <= fewest
    return fewest


def test_only_weights_that_one_row_waits_for_are_worth_a_batch():
    def hoisted(x):
        weight = t.as_tensor(np.ones((1024, 1024), "f4"))
        return t.scan(lambda h, y: ([h[0] + y[0] @ weight], []), [wide(x)[0]], [wide(x)])[0]

    def wide(x):
        return x @ t.as_tensor(np.ones((3, 1024), "f4"))

    def by_row(x):
        def step(_, rows):
            return [], [recurrent(1024)(t.expand_dims(rows[0], 1))]

        return t.scan(step, [], [t.moveaxis(x, 1, 0)])[1]

    assert fewest_rows(lambda x: recurrent(1024)(x)) <= 4
    assert [*map(fewest_rows, (lambda x: recurrent(8)(x), hoisted, by_row))] == [np.inf] * 3


def test_a_large_model_batches_the_sequences_of_about_one_length():
    engine = rnnc.Engine(program_of(lambda x: recurrent(1024)(x), tensor_type("time", "batch", 3)), 1)
    sequences = [RANDOM.standard_normal((length, 3), "f4") for length in (80, 200, 79, 80, 1, 80, 78)]
    with calls_of(engine) as calls:
        results = engine.map(sequences)
    assert sorted(shapes[0][:2] for shapes in calls) == [(1, 1), (80, 5), (200, 1)]
    for y, x in zip(results, sequences, strict=True):
        assert_close(y, engine(x[:, None])[:, 0])


@pytest.fixture
def proofs():
    with mock.patch("rnnc._runtime.batches.prove", wraps=prove) as wrapped:
        yield wrapped


def test_nothing_is_estimated_or_proved_unless_that_could_pay(proofs):
    engine = rnnc.Engine(program_of(lambda x: recurrent(512)(x), tensor_type("time", "batch", 3)), 1)
    few, many = ([RANDOM.standard_normal((40, 3), "f4") for _ in range(count)] for count in (3, 100))
    with mock.patch.object(gains.Estimate, "at", side_effect=AssertionError):
        first = engine.map(few)
    assert not proofs.called
    for y, x in zip(engine.map(many), many, strict=True):
        assert_close(y, engine(x[:, None])[:, 0])
    assert proofs.call_count == 1
    # The proof is now at hand, but a call's batches, and so its bits, do not depend on the calls before it.
    with mock.patch.object(engine._executable, "run", side_effect=AssertionError):
        np.testing.assert_array_equal(engine.map(few), first)


def test_a_doubtful_proof_of_padding_is_not_sought(proofs):
    engine = rnnc.Engine(program_of(lambda x: recurrent(1024)(x)[-1], tensor_type("time", "batch", 3)), 1)
    sequences = [RANDOM.standard_normal((length, 3), "f4") for length in [20] * 6 + [19] * 6]
    with calls_of(engine) as calls:
        engine.map(sequences)
    assert [call.args[2] for call in proofs.call_args_list] == [None]
    assert [shapes[0][:2] for shapes in calls] == [(20, 6), (19, 6)]


def test_the_log_names_the_layer_that_forbids_padding_even_if_no_batch_would_pay(caplog):
    def model(x):
        with t.layer("pool"):
            return t.mean(x, 1)

    engine = rnnc.Engine(program_of(model, tensor_type("batch", "time", 3)), 1)
    with caplog.at_level("INFO", "rnnc"), calls_of(engine) as calls:
        engine.map([np.ones((length, 3)) for length in (4, 5, 5)])
    assert "layer 'pool' may see the padding" in caplog.text
    assert len(calls) == 3


def test_a_bad_sequence_is_named_though_later_shapes_are_planned_early():
    engine = rnnc.Engine(program_of(lambda x: 2 * x, tensor_type("batch", "time", 3)), 1)
    sequences = [np.ones((length, 3), "f4") for length in range(1, 300)]
    assert [y.sum() for y in engine.map(sequences)] == [2 * x.sum() for x in sequences]
    with pytest.raises(rnnc.InputError, match=r"sequence 2: .*\[7, 4\], but axis 1 must have size 3"):
        engine.map([np.ones(shape, "f4") for shape in [(400, 3), (401, 3), (7, 4), (7,)]])


@pytest.mark.parametrize("option", ["lengths", "mask"])
def test_a_small_model_runs_each_sequence_as_it_lies(option):
    def by_lengths(ids, n):
        y, h = backwards(ids, length_mask(n, ids.shape[1]))
        return t.narrow(y, 0, 0, t.measure(t.max(n), ids.shape[1], "longest", 1)), h

    if option == "lengths":
        program, second = program_of(by_lengths, IDS, COUNTS), lambda ids: [len(ids)]
    else:
        mask = tensor_type("batch", "time", dtype=t.BOOL)
        program, second = program_of(lambda x, m: backwards(x, t.transpose(m)), IDS, mask), lambda x: [x >= 0]
    engine, sequences = named(program, "ids", "n"), texts(3, 9, 3, 1, 9, 9, 3)
    items = [*sequences[:2], {"ids": sequences[2]}, [*sequences[3]], *map(torch.tensor, sequences[4:])]
    with mock.patch.object(engine._executable, "run", side_effect=AssertionError):
        results = engine.map(items, **{option: "n"})
        with pytest.raises(rnnc.InputError, match=r"sequence 1: .*id 9 is out of range"):
            engine.map([sequences[0], np.array([1, 9, 1])], **{option: "n"})
    results[2] = results[2].values()
    assert [type(y) for y, _ in results] == [np.ndarray] * 4 + [torch.Tensor] * 3
    assert_as_alone(engine, results, sequences, second)
