"""`tensor.scan(until=)` against plain loops: in calls, gradients, streams, batches, files and exports."""

import numpy as np
import pytest
import torch
from export.support import TARGETS, runner
from helpers import assert_close
from nn.support import Function, assert_all_close, normal
from training.test_gradients import assert_same_gradients

import rnnc
from rnnc import nn, tensor
from rnnc._api import import_program

W, BIAS = normal(4, 4) * 0.6, normal(4) * 0.3
BUDGET = 1.5


def cell(m, x, state, w=W, bias=BIAS):
    """`m` is NumPy, PyTorch or rnnc.tensor. Each step spends some of a budget."""
    h = m.tanh(x + state[0] @ w + bias)
    return h * 2, (h, state[1] + abs(h).mean(-1))


def each_row(x, lengths=None, reverse=False, w=W, bias=BIAS):
    first = tensor.full((x.shape[0], 4), 0.25), tensor.zeros(x.shape[0])
    return tensor.scan(
        lambda frame, state: cell(tensor, frame, state, w, bias),
        x,
        first,
        axis=1,
        lengths=lengths,
        reverse=reverse,
        until=lambda y, state: state[1] > BUDGET,
    )


def all_rows(x, reverse=False, w=W, bias=BIAS):
    first = tensor.full((x.shape[0], 4), 0.25), tensor.zeros(x.shape[0])
    return tensor.scan(
        lambda frame, state: cell(tensor, frame, state, w, bias),
        x,
        first,
        axis=1,
        reverse=reverse,
        until=lambda y, state: tensor.all(state[1] > BUDGET),
    )


def plain_all_rows(x, reverse=False, w=W, bias=BIAS, length=None):
    x, w, bias = (torch.as_tensor(array).double() for array in (x, w, bias))
    state = torch.full((len(x), 4), 0.25).double(), torch.zeros(len(x)).double()
    y, count = torch.zeros(x.shape).double(), 0
    for time in range(x.shape[1] if length is None else length)[:: -1 if reverse else 1]:
        y[:, time], state = cell(torch, x[:, time], state, w, bias)
        count += 1
        if (state[1] > BUDGET).all():
            break
    return y, state, torch.tensor(count)


def plain_each_row(x, lengths=None, reverse=False, w=W, bias=BIAS):
    lengths = [None] * len(x) if lengths is None else lengths
    ys, states, counts = zip(*(plain_all_rows(row[None], reverse, w, bias, n) for row, n in zip(x, lengths)))
    return torch.cat(ys), tuple(map(torch.cat, zip(*states))), torch.stack(counts)


def arrays(results):
    return tuple(map(arrays, results)) if isinstance(results, tuple) else results.numpy()


def frames(batch, time):
    """Rows of different strength stop at different steps."""
    return normal(batch, time, 4) * np.array([3, 0.1, 1, 0.4, 2], "f")[:batch, None, None]


FORMS = pytest.mark.parametrize(
    ("function", "plain"),
    [(each_row, plain_each_row), (all_rows, plain_all_rows)],
    ids=["each row", "all rows"],
)


@FORMS
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_stops_where_a_plain_loop_breaks(function, plain, reverse):
    model = Function(lambda x: function(x, reverse=reverse))
    for batch, time in [(5, 12), (1, 9), (3, 2), (2, 1)]:
        x = frames(batch, time)
        assert_all_close(model(x), arrays(plain(x, reverse=reverse)))
    assert 2 < model(frames(5, 12))[2].max() < 12


@pytest.mark.parametrize("reverse", [False, True])
def test_a_row_ends_at_its_length_or_at_its_condition(reverse):
    x, lengths = frames(5, 12), np.array([12, 2, 0, 11, 1])
    x[np.arange(12) >= lengths[:, None]] = np.nan
    got = Function(lambda x, lengths: each_row(x, lengths, reverse))(x, lengths)
    assert_all_close(got, arrays(plain_each_row(x, lengths, reverse)))
    assert got[2][0] < 12


def test_steps_after_the_exit_do_not_run():
    def step(position, total):
        return None, total + tensor.take(np.arange(3.0), position, 0)

    model = Function(lambda ids: tensor.scan(step, ids, 0.0, until=lambda _, total: total >= 3)[1:])
    assert [x.item() for x in model(np.array([1, 2, 99]))] == [3, 2]
    with pytest.raises(rnnc.InputError, match="99 is out of range"):
        model(np.array([1, 1, 99]))


def test_a_scan_that_stops_may_stand_in_another():
    def halvings(x, total):
        _, last, count = tensor.scan(lambda _, y: (None, y / 2), None, x, steps=50, until=lambda _, y: y < 1)
        return count, total + last

    counts, total = Function(lambda x: tensor.scan(halvings, x, 0.0))(np.array([9, 0.5, 40], "f"))
    assert (counts.tolist(), total) == ([4, 1, 6], 9 / 16 + 0.25 + 40 / 64)


@FORMS
def test_gradients_reach_only_the_steps_that_ran(function, plain):
    class Model(nn.Model):
        def __init__(self):
            super().__init__()
            self.w, self.bias = nn.Parameter((4, 4)), nn.Parameter((4,))

        def forward(self, x):
            y, (h, spent), _ = function(x, w=self.w, bias=self.bias)
            return y + h[:, None] * spent[:, None, None]

    def reference(weights, x):
        y, (h, spent), counts = plain(x, **weights)
        assert counts.max() < 13
        return y + h[:, None] * spent[:, None, None]

    batches = [[frames(5, 14)], [frames(2, 15)], [frames(3, 2)]]
    for (x,) in batches:
        x[:, 13:] = np.nan
    batches[0][0][0, 6:] = np.inf if function is each_row else 1
    assert_same_gradients(Model(), reference, batches)


@FORMS
def test_an_engine_file_keeps_the_exit(function, plain, tmp_path):
    rnnc.compile(Function(function), (frames(2, 5),)).save(tmp_path / "model.rnnc")
    assert_all_close(rnnc.load(tmp_path / "model.rnnc")(frames(4, 11)), arrays(plain(frames(4, 11))))


@FORMS
@pytest.mark.parametrize("target", TARGETS)
def test_an_export_keeps_the_exit(function, plain, target, tmp_path):
    run = runner(target, import_program(Function(function), (frames(2, 5),)), tmp_path)
    for x in (frames(4, 11), frames(1, 2)):
        y, state, count = arrays(plain(x))
        for got, expected in zip(run(x), [y, *state, count], strict=True):
            assert_close(got, expected)


@FORMS
def test_a_stream_stays_stopped(function, plain):
    x = frames(4, 13)
    stream = rnnc.compile(Function(function), (frames(2, 5),)).stream(batch=4)
    chunks = [stream(x[:, start:end]) for start, end in [(0, 2), (2, 3), (3, 11), (11, 13)]]
    got = np.concatenate([chunk[0] for chunk in chunks], 1), *chunks[-1][1:]
    assert_all_close(got, arrays(plain(x)))


def test_the_rows_of_a_stream_share_the_exit_so_they_start_again_together():
    x = frames(3, 13)
    stream = rnnc.compile(Function(each_row), (frames(2, 5),)).stream(batch=3)
    assert stream(x)[2].max() < 13
    with pytest.raises(rnnc.UnsupportedError, match="a stream for each caller"):
        stream.reset(rows=[1])
    assert not stream(x)[0].any()
    stream.reset()
    assert_all_close(stream(x), arrays(plain_each_row(x)))


@FORMS
def test_sequences_that_are_mapped_together_stop_on_their_own(function, plain):
    engine = rnnc.compile(Function(lambda x: function(x)[0]), (frames(2, 5),))
    rows = [row[:length] for row, length in zip(frames(5, 12), [12, 9, 2, 12, 7])]
    for got, row in zip(engine.map(rows), rows, strict=True):
        assert_close(got, plain(row[None])[0][0])


@pytest.mark.parametrize(
    ("until", "lengths", "words"),
    [
        (lambda y, state: y.sum(), None, r"one boolean, or one for each row, not float32\[\]"),
        (lambda y, state: y > 0, None, "use `any` or `all`"),
        (lambda y, state: tensor.any(y > 0), [2, 1], "one boolean for each row"),
    ],
)
def test_a_condition_of_another_form_is_refused(until, lengths, words):
    model = Function(
        lambda x: tensor.scan(lambda x, s: (x, s), x, None, axis=1, lengths=lengths, until=until)
    )
    with pytest.raises(rnnc.InputError, match=words):
        model(frames(2, 3))
