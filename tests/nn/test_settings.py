"""A model never runs code that was traced before one of its settings changed."""

import argparse
import collections
import copy
import functools
import logging
import pickle
import sys
import time
import types
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import assert_close
from nn.support import normal

from rnnc import InputError, UnsupportedError, nn
from rnnc.nn import _engines

X = normal(2, 3)
SCALE, STEP = 2.0, 0
CONFIG = types.ModuleType("config")


class Plain:
    scale = 2.0

    @property
    def doubled(self):
        return 2 * self.inner.scale


@dataclass(slots=True)
class Slotted:
    scale: float = 2.0


def through_a_helper():
    return SCALE


class Scaled(nn.Model):
    factor = 2.0

    def __init__(self, read, held=None):
        self.read, self.held = read, held

    def forward(self, x):
        return x * self.read(self)


def closure():
    scale = 2.0

    def change(model):
        nonlocal scale
        scale = 5.0

    return (lambda self: scale), None, change


def nested():
    (outer := Plain()).inner = Plain()
    return (
        (lambda self: self.held[0]["a"].doubled),
        [{"a": outer}],
        lambda _: setattr(outer.inner, "scale", 5),
    )


def keyword():
    read = functools.partial(lambda self, scale: scale, scale=2.0)
    return read, None, lambda _: read.keywords.update(scale=5.0)


def set_scale(model):
    model.held.scale = 5.0


def own_scale(self):
    return self.held.scale


# Each gives what `forward` reads, what the model holds, and the change.
CASES = {
    "object": lambda: (own_scale, Plain(), set_scale),
    "slots": lambda: (own_scale, Slotted(), set_scale),
    "arguments": lambda: (own_scale, argparse.Namespace(scale=2.0), set_scale),
    "computed name": lambda: (lambda self: getattr(self.held, "SCALE".lower()), Plain(), set_scale),
    "nested": nested,
    "closure": closure,
    "partial": keyword,
    "deque": lambda: (lambda self: self.held[0], collections.deque([2.0]), lambda m: m.held.appendleft(5.0)),
    "mapping": lambda: (lambda self: self.held["a"], collections.UserDict(a=2), lambda m: m.held.update(a=5)),
    "array": lambda: (own_scale, Slotted(np.ones(3)), lambda m: m.held.scale.put(1, 5)),
    "tensor": lambda: (own_scale, Slotted(torch.ones(3)), lambda m: m.held.scale.mul_(5)),
}


def assert_follows(model, change):
    before = model(X)
    change(model)
    assert not np.allclose(model(X), before)
    assert_close(model(X), X * np.asarray(model.read(model), np.float32), 1e-6)


@pytest.mark.parametrize("case", CASES)
def test_a_change_inside_what_the_model_holds_shows(case):
    read, held, change = CASES[case]()
    assert_follows(Scaled(read, held), change)


def test_a_change_to_a_global_a_class_or_a_module_shows(monkeypatch):
    def imports(self):
        import settings_of_a_test

        return settings_of_a_test.offset

    CONFIG.scale = CONFIG.offset = 2.0
    monkeypatch.setitem(sys.modules, "settings_of_a_test", CONFIG)
    for read, change in [
        (lambda self: through_a_helper(), lambda _: monkeypatch.setitem(globals(), "SCALE", 5.0)),
        (lambda self: self.factor, lambda _: monkeypatch.setattr(Scaled, "factor", 5.0)),
        (lambda self: self.factor, lambda model: setattr(model, "factor", 7.0)),
        (lambda self: Plain.scale, lambda _: monkeypatch.setattr(Plain, "scale", 5.0)),
        (lambda self: CONFIG.scale, lambda _: setattr(CONFIG, "scale", 5.0)),
        (imports, lambda _: setattr(CONFIG, "offset", 5.0)),
    ]:
        assert_follows(Scaled(read), change)


def test_a_loss_follows_its_closure():
    model, weight = nn.Linear(2), 1.0
    model.compile([X], loss=lambda y: weight * (y * y).sum())
    first = model.test_one_batch(X)
    weight = 3.0
    assert model.test_one_batch(X) == pytest.approx(3 * first)


def test_what_the_code_does_not_read_compiles_nothing(monkeypatch):
    def read(self):
        logging.getLogger("test").debug("tracing")
        return self.held.scale * SCALE

    model = Scaled(read, Plain())
    model.held.scale, model.held.losses, model.trainer = 2.0, [], Plain()
    before = model(X)
    monkeypatch.setattr(_engines, "Engine", None)
    monkeypatch.setitem(globals(), "STEP", 1)
    model.held.losses.append(1.0)
    model.held.scale, model.trainer.scale = float("2"), 9.0
    copy.deepcopy(model)
    np.testing.assert_array_equal(model(X), before)


def trained(optimizer):
    nn.seed(0)
    model = nn.Linear(2)
    model.compile([X], loss=lambda y: (y * y).sum(), optimizer=optimizer, threads=1)
    model.train_one_batch(X)
    return model


def test_pytorchs_names_work():
    model = trained(nn.SGD(0.1))
    weight, bias = model.weight.numpy(), model.bias.numpy()
    model.weight.requires_grad = False
    model.train_one_batch(X)
    assert not model.weight.trainable
    np.testing.assert_array_equal(model.weight.numpy(), weight)
    assert (model.bias.numpy() != bias).all()
    bias, model.optimizer.lr = model.bias.numpy(), 0
    model.train_one_batch(X)
    np.testing.assert_array_equal(model.bias.numpy(), bias)
    assert pickle.loads(pickle.dumps(model.optimizer)).lr == 0


def test_an_optimizers_setting_takes_effect_at_the_next_step():
    ours = trained(nn.SGD(0.1))
    theirs = torch.nn.Linear(3, 2)
    theirs.load_state_dict({name: torch.tensor(x.numpy()) for name, x in ours.parameters().items()})
    ours.optimizer.momentum, ours.optimizer.weight_decay = 0.9, 0.5
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1, momentum=0.9, weight_decay=0.5)
    for _ in range(2):
        ours.train_one_batch(X)
        optimizer.zero_grad()
        theirs(torch.from_numpy(X)).square().sum().backward()
        optimizer.step()
    assert_close(ours.weight.numpy(), theirs.weight.detach().numpy(), 1e-5)


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (nn.SGD(0.1), "learningrate", 0, "no setting 'learningrate'; it has.*learning_rate"),
        (nn.Adam(), "momentum", 0.9, "Adam has no setting"),
        (nn.Adam(), "betas", 0.9, "two numbers"),
        (nn.AdamW(), "weight_decay", -1, "must be a number"),
        (nn.Parameter((2,)), "data", np.ones(2), "assign"),
        (nn.Parameter((2,)), "trainable", "no", "True or False"),
        (nn.Linear(2), "trainable", False, "freeze"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(owner, name, value, message):
    with pytest.raises(InputError, match=message):
        setattr(owner, name, value)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x + np.random.rand(),
        lambda self, x: x + np.random.default_rng().normal(size=3),
        lambda self, x: x + time.perf_counter() % 1,
    ],
)
def test_a_random_number_or_the_time_is_never_frozen(forward):
    model = type("Noisy", (nn.Model,), {"forward": forward})()
    with pytest.raises(UnsupportedError, match="pass them as an argument"):
        model(np.zeros((1, 3)))


def test_a_seeded_table_and_a_timer_are_no_hindrance():
    class Timed(nn.Model):
        def forward(self, x):
            logging.debug("traced at %s", time.time())
            return x + np.random.default_rng(3).normal(size=3)

    assert_close(Timed()(np.zeros((1, 3)))[0], np.random.default_rng(3).normal(size=3))
