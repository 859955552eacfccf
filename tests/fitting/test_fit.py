"""`fit` and `evaluate`."""

import io
import sys
from functools import partial

import numpy as np
import pytest
import torch
from fitting.models import Classifier, compiled, examples, state_of
from torch.utils.data import DataLoader, TensorDataset

from rnnc import FormatError, InputError, nn, tensor
from rnnc.nn._metrics import accuracy

IDS, LABELS = DATA = examples()
BATCHES = [(IDS[start : start + 16], LABELS[start : start + 16]) for start in range(0, 50, 16)]


@pytest.fixture(scope="module")
def model():
    return compiled()


def test_it_learns_and_keeps_a_history(capsys):
    model = compiled()
    history = model.fit(DATA, epochs=12, batch_size=16, validation=examples(70), metrics=["accuracy"])
    assert list(history) == ["loss", "accuracy", "validation_loss", "validation_accuracy"]
    assert {len(values) for values in history.values()} == {12}
    assert history["loss"][-1] < history["loss"][0] / 3
    ids, labels = examples(70)
    assert history["validation_accuracy"][-1] == (model(ids).argmax(-1) == labels).mean() > 0.9
    assert capsys.readouterr().err.splitlines()[-1].startswith("epoch 12/12: loss ")


def test_arrays_lists_generators_and_loaders_take_the_same_steps():
    alone = compiled()
    losses = [alone.train_one_batch(*batch) for batch in BATCHES]
    loader = DataLoader(TensorDataset(*map(torch.from_numpy, DATA)), 16)
    arrays = {"batch_size": 16, "shuffle": False}
    for data, options in [((IDS.tolist(), LABELS), arrays), (iter(BATCHES), {}), (loader, {})]:
        model = compiled()
        history = model.fit(data, progress=False, **options)
        assert history == {"loss": [pytest.approx(np.average(losses, weights=[16, 16, 16, 2]))]}
        assert state_of(model) == state_of(alone)


def test_each_epoch_has_every_row_once_in_an_order_that_the_seed_decides():
    def orders(seed, *epochs):
        model, seen, ids = compiled(seed), [], np.arange(9)[:, None]
        metrics = {"seen": lambda outputs, labels, rows: seen.extend(rows) or 0.0}
        model.loss = lambda outputs, labels, rows: nn.softmax_cross_entropy(outputs, labels)
        for count in epochs:
            model.fit((ids, ids[:, 0] % 3, ids[:, 0]), epochs=count, batch_size=4, metrics=metrics)
        return seen[:9], seen[9:]

    first, second = orders(1, 2)
    assert sorted(first) == sorted(second) == list(range(9))
    assert first != second
    assert orders(1, 1, 1) == (first, second) != orders(2, 2)


def test_evaluation_weighs_batches_by_size_and_changes_nothing(model):
    before, logits = state_of(model), torch.from_numpy(model(IDS))
    wanted = torch.nn.functional.cross_entropy(logits, torch.from_numpy(LABELS)).item()
    metrics = {"right": "accuracy", "label": lambda outputs, labels: labels.mean()}
    found = model.evaluate(DATA, batch_size=16, metrics=metrics)
    right = (logits.numpy().argmax(-1) == LABELS).mean()
    assert found == pytest.approx({"loss": wanted, "right": right, "label": LABELS.mean()}, rel=1e-5)
    assert state_of(model) == before


def test_a_callback_ends_the_run(model):
    seen = []
    history = model.fit(BATCHES, epochs=9, on_epoch=lambda *given: seen.append(given) or len(seen) == 2)
    assert seen == [(1, {"loss": history["loss"][0]}), (2, {"loss": history["loss"][1]})]


def test_an_own_step_names_its_losses():
    class Own(Classifier):
        def train_step(self, ids, labels):
            loss = nn.softmax_cross_entropy(self(ids), labels)
            self.optimizer.minimize(loss)
            return {"once": loss, "twice": 2 * loss}

    model = Own()
    model.compile([IDS], optimizer=nn.SGD(0.1))
    history = model.fit(DATA, validation=BATCHES, progress=False)
    assert list(history) == ["once", "twice", "validation_once", "validation_twice"]
    assert history["twice"] == [pytest.approx(2 * history["once"][0])]


def test_a_terminal_gets_a_bar(model, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    model.fit(BATCHES, progress=False)
    assert not terminal.getvalue()
    model.fit(BATCHES)
    assert "4/4" in terminal.getvalue()


def test_accuracy_skips_padding_and_takes_single_scores():
    scores, labels = np.eye(3)[[[0, 1, 2], [2, 2, 0]]], np.array([[0, 2, -100], [2, 1, 0]])
    assert accuracy(scores, labels).tolist() == [True, False, True, False, True]
    assert accuracy(scores, labels, np.array([3, 1])).tolist() == [True, False, True]
    assert accuracy(np.array([[2.0], [-1], [3]]), np.array([1, 0, 0])).tolist() == [True, True, False]
    with pytest.raises(InputError, match="write a metric"):
        accuracy(scores, scores)


@pytest.mark.parametrize("wrap", [lambda loss: loss, lambda loss: lambda y, labels: 2 * loss(y, labels)])
def test_accuracy_leaves_out_what_the_loss_ignores(wrap):
    model = compiled()
    model.loss = wrap(partial(nn.softmax_cross_entropy, ignore_index=0))
    right = model(IDS).argmax(-1) == LABELS
    assert right[LABELS != 0].mean() != right.mean()
    assert model.evaluate(DATA, metrics=["accuracy"])["accuracy"] == right[LABELS != 0].mean()


def own_loss(y, labels):
    return ((y[:, 0] - labels) ** 2).mean()


@pytest.mark.parametrize(
    ("last", "loss", "threshold"),
    [
        (tensor.sigmoid, own_loss, 0.5),
        (lambda y: (tensor.tanh(y) + 1) / 2, own_loss, 0.5),
        (lambda y: tensor.softmax(tensor.concatenate([y, -y], -1))[:, :1], own_loss, 0.5),
        (lambda y: y, nn.mean_squared_error, 0.5),
        (lambda y: y, nn.binary_cross_entropy, 0),
        (lambda y: y, own_loss, 0),
    ],
)
def test_accuracy_cuts_probabilities_at_a_half_and_logits_at_zero(last, loss, threshold):
    class Scorer(nn.Model):
        def forward(self, x):
            return last(x[:, 1:])

    model, x = Scorer(), np.random.default_rng(0).normal(size=(40, 2))
    labels = (model(x)[:, 0] > threshold).astype(np.float32)
    model.compile([x], loss=loss)
    assert model.evaluate((x, labels), metrics=["accuracy"])["accuracy"] == 1


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (IDS, {}, "is a ndarray; pass a tuple of arrays"),
        ([IDS, LABELS], {}, "gives a ndarray as a batch"),
        ((IDS, LABELS[1:]), {}, r"arrays of \[50, 49\] rows"),
        ((IDS[:0], LABELS[:0]), {}, "one or more"),
        (([[1, 2], [3]], [0, 1]), {}, "pad sequences"),
        ([], {}, "gives no batch"),
        (iter(BATCHES), {"epochs": 2}, "can be read once"),
        (BATCHES, {"batch_size": 4}, "batched already"),
        (DATA, {"epochs": 0}, "epochs must be"),
        (DATA, {"metrics": ["f1"]}, "must be one of"),
        (DATA, {"resume": True}, "need checkpoint="),
        ([(IDS, LABELS + 1)], {}, "epoch 1, batch 1: .*label 3 is out of range"),
    ],
)
def test_bad_data_is_refused_before_any_change(model, data, options, message):
    model.train_one_batch(*BATCHES[0])  # the optimizer has no state before its first step
    before = state_of(model)
    with pytest.raises(InputError, match=message):
        model.fit(data, **options)
    assert state_of(model) == before


def test_a_checkpoint_that_cannot_be_written_is_found_at_once(model, tmp_path):
    before = state_of(model)
    with pytest.raises(FormatError, match="cannot write"):
        model.fit(DATA, checkpoint=tmp_path / "absent" / "run")
    assert state_of(model) == before


def test_a_model_must_be_compiled_first():
    with pytest.raises(InputError, match="compile"):
        Classifier().fit(DATA)
