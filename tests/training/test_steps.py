"""Optimizers against PyTorch's, a model's own step, and what stops a step."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import assert_close
from nn.support import normal

import rnnc
from rnnc import nn, tensor
from rnnc.nn import _steps
from rnnc.nn._state import training_state


class Classifier(nn.Model):
    def __init__(self):
        self.embed, self.lstm, self.out = nn.Embedding(40, 6), nn.LSTM(8), nn.Linear(3)

    def forward(self, ids):
        return self.out(self.lstm(self.embed(ids))[0][:, -1])


class Bag(nn.Model):
    def __init__(self):
        self.embed, self.out = nn.Embedding(40, 6), nn.Linear(3)

    def forward(self, ids):
        return self.out(self.embed(ids).mean(1))


class Twin(torch.nn.Module):
    """Of either model."""

    def __init__(self, model):
        super().__init__()
        self.embed = torch.nn.Embedding(40, 6)
        self.lstm = torch.nn.LSTM(6, 8, batch_first=True) if isinstance(model, Classifier) else None
        self.out = torch.nn.Linear(8 if self.lstm else 6, 3)
        self.load_state_dict({name: torch.tensor(x.numpy()) for name, x in model.parameters().items()})

    def forward(self, ids):
        x = self.embed(ids)
        return self.out(self.lstm(x)[0][:, -1] if self.lstm else x.mean(1))


def batch(seed):
    random = np.random.default_rng(seed)
    ids = np.minimum(random.geometric(0.15, random.integers(1, 9, 2) + (seed == 0)), 39)
    return ids, ids[:, -1] % 3


def weights(model):
    return {name: item.numpy() for name, item in model.parameters().items()}


def assert_same(got, expected):
    assert list(got) == list(expected)
    for name in got:
        np.testing.assert_array_equal(got[name], expected[name])


def compiled(model, optimizer):
    model.compile([np.zeros((1, 1), int)], nn.softmax_cross_entropy, optimizer, threads=1)
    return model


@pytest.fixture
def compilations(monkeypatch):
    made, build = [], _steps.build
    monkeypatch.setattr(_steps, "build", lambda *a, **k: made.append(None) or build(*a, **k))
    return made


@pytest.mark.parametrize(
    ("kind", "name", "rate", "options", "clip"),
    [
        (Classifier, "SGD", 0.3, {}, None),
        (Classifier, "Adam", 0.01, {}, None),
        (Bag, "SGD", 0.3, {}, 0.5),
        (Bag, "SGD", 0.1, {"momentum": 0.9, "weight_decay": 0.01}, 0.5),
        (Bag, "SGD", 0.1, {"momentum": 0.5, "nesterov": True}, None),
        (Bag, "Adam", 0.02, {"betas": (0.0, 0.9), "eps": 1e-4, "weight_decay": 0.1}, None),
        (Bag, "AdamW", 0.02, {"weight_decay": 0.2}, 0.3),
    ],
)
def test_a_hundred_steps_follow_pytorch(kind, name, rate, options, clip, compilations):
    nn.seed(1)
    model = compiled(kind(), getattr(nn, name)(rate, **options, clip_norm=clip))
    twin = Twin(model)
    optimizer = getattr(torch.optim, name)(twin.parameters(), rate, **options)
    for step in range(100):
        ids, labels = batch(step)
        model.optimizer.learning_rate = optimizer.param_groups[0]["lr"] = rate * 0.99**step
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(twin(torch.tensor(ids)), torch.tensor(labels))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), clip or np.inf)
        optimizer.step()
        assert model.train_one_batch(ids, labels) == pytest.approx(loss.item(), abs=1e-4)
    for key, expected in twin.state_dict().items():
        assert_close(weights(model)[key], expected.numpy(), 1e-4)
    assert len(compilations) == 1


def test_engines_and_arrays_keep_the_weights_that_they_were_given(compilations):
    model, (ids, labels) = compiled(Bag(), nn.SGD(0.5)), batch(0)
    for _ in range(3):
        engine, held, copied = rnnc.compile(model, (ids,)), weights(model), copy.deepcopy(weights(model))
        logits, expected = engine(ids), model.test_one_batch(ids, labels)
        assert_close(model(ids), logits)
        loss, outputs = model.train_one_batch(ids, labels, outputs=True)
        assert loss == pytest.approx(expected)
        assert_close(outputs, logits)
        assert model.test_one_batch(ids, labels) < loss
        assert_same(held, copied)
        np.testing.assert_array_equal(engine(ids), logits)
    assert len(compilations) == 3  # training, testing and calling


def test_frozen_parameters_stay():
    model = compiled(Bag(), nn.AdamW(0.1))
    model.embed.freeze()
    model.out.bias.trainable = False
    for expected in (["out.weight"], ["embed.weight", "out.weight", "out.bias"]):
        before = weights(model)
        model.train_one_batch(*batch(0))
        assert [name for name, x in weights(model).items() if (x != before[name]).any()] == expected
        model.unfreeze()
    with pytest.raises(rnnc.InputError, match="unfreeze"):
        model.freeze().train_one_batch(*batch(0))


@pytest.mark.parametrize("make", [lambda: nn.SGD(0.1), nn.Adam], ids=["sparse", "dense"])
def test_a_bad_batch_changes_nothing(make):
    def loss(logits, labels, scale):
        return nn.softmax_cross_entropy(logits, labels) * tensor.sqrt(scale * (logits * logits).sum())

    model, (ids, labels), one = Bag(), batch(0), np.float32(1)
    model.compile([ids], loss, make())
    model.train_one_batch(ids, labels, one)
    before = weights(model) | training_state(model)
    for bad, message in [
        ((ids, labels + 3, one), "label"),
        ((ids + 39, labels, one), "embed: id"),
        ((ids, labels, -one), "the loss is nan"),
        ((ids, labels, 0 * one), "gradient is not finite"),
        ((ids, labels[1:], one), "one label"),
        ((ids, labels), "1 targets"),
    ]:
        with pytest.raises(rnnc.InputError, match=message):
            model.train_one_batch(*bad)
        assert_same(weights(model) | training_state(model), before)


def test_a_bad_id_inside_a_loop_changes_nothing():
    class Looping(Bag):
        def forward(self, ids):
            first = tensor.zeros((ids.shape[0], 6))
            return self.out(tensor.scan(lambda x, h: (h, h / 2 + self.embed(x)), ids, first, axis=1)[1])

    model, (ids, labels) = compiled(Looping(), nn.SGD(0.1)), batch(0)
    assert model.train_one_batch(ids, labels) > model.train_one_batch(ids, labels)
    before, ids[0, 0] = weights(model), 40
    with pytest.raises(rnnc.InputError, match="id 40"):
        model.train_one_batch(ids, labels)
    assert_same(weights(model), before)


def test_a_step_of_its_own_with_two_optimizers():
    class Pair(nn.Model):
        def __init__(self):
            self.maker, self.judge = nn.Linear(2), nn.Linear(1)
            self.optimizers = {"maker": nn.Adam(0.05), "judge": nn.SGD(0.1, momentum=0.5)}

        def train_step(self, noise, real):
            fake = self.maker(noise)
            judged = (tensor.softplus(self.judge(fake)) + tensor.softplus(-self.judge(real))).mean()
            self.optimizers["judge"].minimize(judged, self.judge)
            made = tensor.softplus(-self.judge(fake)).mean()
            self.optimizers["maker"].minimize(made, [self.maker.weight, self.maker.bias])
            return {"judged": judged, "made": made}

    model, maker, judge = Pair(), torch.nn.Linear(3, 2), torch.nn.Linear(2, 1)
    model.maker.set_parameters(maker.state_dict())
    model.judge.set_parameters(judge.state_dict())
    first, second = (
        torch.optim.SGD(judge.parameters(), 0.1, momentum=0.5),
        torch.optim.Adam(maker.parameters(), 0.05),
    )
    softplus = torch.nn.functional.softplus
    for step in range(10):
        noise, real = torch.tensor(normal(5, 3, seed=step)), torch.tensor(normal(5, 2, seed=step)) + 1
        judged = (softplus(judge(maker(noise))) + softplus(-judge(real))).mean()
        first.zero_grad(), judged.backward(), first.step()
        made = softplus(-judge(maker(noise))).mean()
        second.zero_grad(), made.backward(), second.step()
        assert model.train_one_batch(noise, real) == pytest.approx(
            {"judged": judged.item(), "made": made.item()}, 1e-4
        )


def test_truncated_backpropagation():
    class Forecaster(nn.Model):
        def __init__(self):
            self.gru, self.optimizer = nn.GRU(2), nn.SGD(0.2)

        def train_step(self, x, h):
            y, h = self.gru(x[:, :-1], h)
            loss = ((y - x[:, 1:]) ** 2).mean()
            self.optimizer.minimize(loss)
            return loss, h

    model, gru = Forecaster(), torch.nn.GRU(2, 2, batch_first=True)
    model.gru.set_parameters(gru.state_dict())
    optimizer, ours, theirs = (
        torch.optim.SGD(gru.parameters(), 0.2),
        normal(1, 3, 2),
        torch.tensor(normal(1, 3, 2)),
    )
    for steps in (5, 2, 9):
        x = torch.tensor(normal(3, steps, 2))
        y, theirs = gru(x[:, :-1], theirs.detach())
        expected = ((y - x[:, 1:]) ** 2).mean()
        optimizer.zero_grad(), expected.backward(), optimizer.step()
        loss, ours = model.train_one_batch(x.numpy(), ours)
        assert loss == pytest.approx(expected.item(), 1e-5)
        assert_close(ours, theirs.detach().numpy())


def test_a_copy_trains_on_alike_and_alone():
    model = compiled(Bag(), nn.Adam(0.1))
    model.train_one_batch(*batch(0))
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    losses = [[each.train_one_batch(*batch(seed)) for seed in range(3)] for each in (model, *copies)]
    assert losses[0] == losses[1] == losses[2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Bag().train_one_batch(*batch(0)), "call model.compile"),
        (lambda: compiled(Bag(), nn.Adam), "such as nn.Adam"),
        (lambda: Bag().compile([batch(0)[0]], "cross_entropy"), "loss= takes a function"),
        (lambda: Bag().compile([batch(0)[0]], torch.nn.CrossEntropyLoss()), "in rnnc.tensor"),
        (lambda: compiled(Bag(), nn.Adam()).train_one_batch(), "inputs and then"),
        (lambda: compiled(Bag(), nn.Adam()).train_one_batch(batch(0)[0], labels=[1]), "names 'labels'"),
        (lambda: nn.SGD(-1), "learning_rate"),
        (lambda: nn.SGD(float("nan")), "learning_rate"),
        (lambda: nn.SGD(1, nesterov=True), "momentum"),
        (lambda: nn.Adam(betas=(0.9, 1)), "betas"),
        (lambda: nn.Adam(clip_norm=0), "clip_norm"),
        (lambda: nn.Adam().minimize(1.0), "train_step"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(rnnc.RnncError, match=message):
        mistake()


def test_a_step_cannot_set_the_learning_rate():
    class Scheduled(Bag):
        def train_step(self, ids):
            self.optimizer.learning_rate = 0.1

    with pytest.raises(rnnc.UnsupportedError, match="between batches"):
        compiled(Scheduled(), nn.SGD(0.2)).train_one_batch(batch(0)[0])


@pytest.mark.parametrize(
    ("loss", "message"), [(lambda y: y * y, "one float"), (lambda y: float(y.sum()), "holds no data")]
)
def test_a_loss_must_be_one_number_in_the_tensor_api(loss, message):
    model = Bag()
    model.compile([batch(0)[0]], loss, nn.SGD(0.1))
    with pytest.raises(rnnc.RnncError, match=message):
        model.train_one_batch(batch(0)[0])


def test_further_arguments_of_forward_go_by_name():
    class Scaled(Bag):
        def forward(self, ids, shift=0, *, target=1):
            return super().forward(ids + shift) * target

    model, (ids, labels) = compiled(Scaled(), nn.SGD(0.1)), batch(0)
    assert model.test_one_batch(ids, labels, target=np.float32(0)) == pytest.approx(np.log(3))
