"""What `Engine.map` takes, gives and refuses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from batching.support import calls_of
from helpers import assert_close, program_of, tensor_type

import rnnc
from rnnc import _trace as t
from rnnc._host import memory
from rnnc._ir.program import Port
from rnnc._library.recurrent import length_mask, rnn
from rnnc._reference import interpret

RANDOM = np.random.default_rng(0)
TABLE, WEIGHT, RECURRENT = (RANDOM.standard_normal(shape, "f4") for shape in [(7, 3), (3, 4), (4, 4)])


def named(program, *names):
    ports = tuple(Port(name, port.dtype) for name, port in zip(names, program.inputs, strict=True))
    return rnnc.Engine(replace(program, inputs=ports, arguments=replace(program.arguments, keys=names)), 1)


def backwards(ids, mask):
    x = t.take(t.as_tensor(TABLE), t.transpose(ids), wrap=False, what="id")
    h = t.full([x.shape[1], 4], 0.3)
    return rnn(x, h, t.as_tensor(WEIGHT), t.as_tensor(RECURRENT), mask=mask, reverse=True)


IDS, COUNTS = tensor_type("batch", "time", dtype=t.INT), tensor_type("batch", dtype=t.INT)


@pytest.fixture(scope="module")
def engine():
    program = program_of(lambda ids, n: backwards(ids, length_mask(n, ids.shape[1])), IDS, COUNTS)
    return named(program, "ids", "n")


def texts(*lengths):
    return [RANDOM.integers(7, size=length) for length in lengths]


def assert_as_alone(engine, results, sequences, second=lambda ids: [len(ids)]):
    for (y, h), ids in zip(results, sequences, strict=True):
        expected = interpret(engine._program, ids[None], second(ids))
        assert_close(y, expected[0][:, 0])
        assert_close(h, expected[1][0])


def test_batches_are_sorted_bounded_and_at_most_half_padding(engine):
    sequences = texts(3, 40, 9, 21, 10, 30, 19, 9, 8, 1)
    with calls_of(engine) as calls:
        results = engine.map(iter(sequences), lengths="n", batch_size=3)
    assert [shapes[0] for shapes in calls] == [(3, 40), (2, 19), (3, 9), (1, 3), (1, 1)]
    assert_as_alone(engine, results, sequences)
    assert all(y.base is None or y.base.size == y.size for result in results for y in result)


def test_a_batch_that_is_too_large_for_memory_is_halved(engine, monkeypatch):
    monkeypatch.setattr(memory, "LARGE_BYTES", 1)
    monkeypatch.setattr(memory, "available_bytes", lambda: 12_000)
    sequences = texts(*range(80, 96))
    with calls_of(engine) as calls:
        results = engine.map(sequences, lengths="n")
    assert calls[0][0][0] == 8
    assert_as_alone(engine, results, sequences)


def test_no_sequences_and_sequences_of_no_steps(engine):
    assert engine.map([], lengths="n") == []
    first, *empty = engine.map([[1], [], []], lengths="n")
    assert_as_alone(engine, [first], [np.array([1])])
    for y, h in empty:
        assert y.shape == (0, 4)
        assert_close(h, np.full(4, 0.3))


def test_each_result_follows_the_form_of_its_sequence(engine):
    a, b, c = texts(4, 5, 6)
    first, second, third = engine.map([(a,), {"ids": b}, torch.tensor(c)], lengths="n")
    assert (type(first), list(second), type(third[0])) == (tuple, ["y0", "y1"], torch.Tensor)
    assert_as_alone(engine, [first, second.values(), third], [a, b, c])


@pytest.mark.parametrize(("spare", "count"), [(0, 1), (2, 2)])
def test_lengths_that_the_caller_gives(engine, spare, count):
    sequences = texts(5, 7, 5)
    with calls_of(engine) as calls:
        results = engine.map([(ids, len(ids) - spare) for ids in sequences])
    assert len(calls) == count
    assert_as_alone(engine, results, sequences, lambda ids: [len(ids) - spare])


def test_masks_of_either_sense():
    mask, sequences = tensor_type("batch", "time", dtype=t.BOOL), texts(5, 7, 6)
    keeps = named(program_of(lambda ids, m: backwards(ids, t.transpose(m)), IDS, mask), "ids", "m")
    skips = named(program_of(lambda ids, m: backwards(ids, ~t.transpose(m)), IDS, mask), "ids", "m")
    with calls_of(keeps) as calls, calls_of(skips) as more:
        assert_as_alone(keeps, keeps.map(sequences, mask="m"), sequences, lambda ids: [ids >= 0])
        assert_as_alone(skips, skips.map([(x, x == 2) for x in sequences]), sequences, lambda ids: [ids == 2])
    assert len(calls) == len(more) == 1


def test_rows_share_a_batch_only_if_all_else_is_equal():
    types = tensor_type("batch", "time", "width"), tensor_type()
    engine = rnnc.Engine(program_of(lambda x, gain: t.sum(x * gain, 2), *types), 1)
    items = [(RANDOM.normal(size=(n, width)), gain) for n in (4, 5, 6) for width in (2, 3) for gain in (1, 2)]
    with calls_of(engine) as calls:
        results = engine.map(items)
    assert len(calls) == 4
    for y, (x, gain) in zip(results, items, strict=True):
        assert_close(y, x.sum(1) * gain)


def test_one_length_for_all_rows_allows_no_padding():
    types = tensor_type("batch", "time"), tensor_type(dtype=t.INT)
    engine = rnnc.Engine(program_of(lambda x, n: x * t.cast(n, t.FLOAT), *types), 1)
    sequences = [RANDOM.normal(size=length) for length in (3, 4, 3)]
    for y, x in zip(engine.map(sequences, lengths="x1"), sequences, strict=True):
        assert_close(y, x * len(x))


def test_a_model_with_a_fixed_batch_takes_whole_calls():
    engine = rnnc.Engine(
        program_of(
            lambda x: t.scan(lambda s, i: ([s[0] + i[0]], []), [x[0] * 0], [x])[0], tensor_type("time", 1, 2)
        )
    )
    sequences = [RANDOM.normal(size=(length, 1, 2)) for length in (3, 3, 4)]
    for y, x in zip(engine.map(sequences), sequences, strict=True):
        assert_close(y, x.sum(0))


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        ([[1, 2], [3, 4], [5, 7], [6]], {}, "sequence 2: .*id 7 is out of range"),
        ([[1], [[1, 2]]], {}, "sequence 1: input 'ids' has 2 axes"),
        ([[1], [0.5]], {}, "sequence 1: input 'ids' holds 0.5"),
        ([{"ids": [1], "n": 1}], {}, "sequence 0: there is no input 'n'"),
        ([[1]], {"lengths": None}, r"sequence 0: it has 1 of the inputs \['ids', 'n'\].*lengths="),
        ([[1]], {"lengths": [1]}, "lengths= takes the name"),
        ([[1]], {"lengths": "ids"}, "one number for each sequence"),
        ([[1]], {"lengths": None, "mask": "n"}, "the time axis of another input"),
        ([[1]], {"batch_size": 0}, "batch_size= takes a whole number"),
        ([[1]], {"time_axis": 0}, "is the batch axis"),
        ([[1]], {"batch_axis": "rows"}, "names no axis"),
        ({"ids": [[1]]}, {}, "map takes a list"),
        (5, {}, "map takes a list"),
    ],
)
def test_refusals(engine, sequences, options, message):
    with pytest.raises(rnnc.InputError, match=message):
        engine.map(sequences, **{"lengths": "n", **options})
