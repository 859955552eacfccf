"""An argument that a call leaves out takes the default of `forward`, or is refused."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import assert_close

import rnnc
from rnnc._runtime.engine import Engine

X = torch.linspace(-1, 2, 24).reshape(2, 3, 4)


def forward(self, x, gain=1.0, span=(0, 2), mode="plain", **extra):
    return x[..., span[0] : span[1]] * gain + (mode is None) + extra.get("offset", 0)


Scaled = type("Scaled", (torch.nn.Module,), {"forward": forward})
Own = type("Own", (rnnc.nn.Model,), {"forward": forward})


@pytest.mark.parametrize("kind", [Scaled, Own])
@pytest.mark.parametrize("given", [{"gain": 2.5}, {"span": (1, 4)}, {"mode": None}, {"offset": 3}], ids=str)
def test_the_examples_value_is_no_default(kind, given, tmp_path):
    (name,), expected = given, forward(None, X, **given)
    rnnc.compile(kind(), {"x": X, **given}, outputs=["output"]).save(tmp_path / "model.rnnc")
    engine = rnnc.load(tmp_path / "model.rnnc")
    with pytest.raises(rnnc.InputError, match=f"'{name}' is left out.*pin="):
        engine(X)
    assert_close(engine(X, **given), expected)
    assert_close(rnnc.compile(kind(), {"x": X, **given}, pin=given)(X), expected)


@pytest.mark.parametrize("kind", [Scaled, Own])
def test_a_default_may_be_left_out(kind):
    engine = rnnc.compile(kind(), (X, 1.0, (0, 2), "plain"))
    assert_close(engine(X), X[..., :2])
    assert_close(engine(X, 1.0, mode="plain"), X[..., :2])


def test_every_way_to_call_needs_the_argument():
    class Flagged(torch.nn.GRU):
        def forward(self, x, probabilities=False):
            y = super().forward(x)[0]
            return y.softmax(-1) if probabilities else y

    model, flag = Flagged(4, 5, batch_first=True), {"probabilities": True}
    engine, expected = rnnc.compile(model, (X, True)), model(X, True).detach()
    for runner in (lambda: engine, lambda: engine.stream(2)):
        for call in (lambda x: x(X), lambda x: x.run({"x": X})):
            with pytest.raises(rnnc.InputError, match="'probabilities' is left out"):
                call(runner())
        assert_close(runner()(X, True), expected)
        assert_close(runner().run({"x": X} | flag)["output"], expected)
    assert rnnc.verify(model, engine).ok
    with pytest.raises(rnnc.InputError, match=r"pin=\{'probabilities': True\}"):
        engine.map(list(X))
    assert_close(rnnc.compile(model, X, pin=flag).map(list(X))[1], expected[1])


def test_an_argument_with_no_default():
    class Top(torch.nn.Module):
        def forward(self, x, count, pair):
            return x[:count] + pair[0] * pair[1]

    engine = rnnc.compile(Top(), (X, 1, (X[0], 2)), pin={"pair_0": X[0], "pair_1": 3})
    assert_close(engine(X, 1), X[:1] + 3 * X[0])
    with pytest.raises(rnnc.InputError, match="'count' is left out"):
        engine(X)


def test_an_archive_does_not_know_the_defaults():
    engine = rnnc.compile(torch.export.export(Scaled(), (X, 2.5)))
    assert_close(engine(X, 2.5), X[..., :2] * 2.5)
    with pytest.raises(rnnc.InputError, match="'gain' is left out"):
        engine(X)


def test_a_file_that_records_no_defaults_runs_as_it_was_saved():
    program = rnnc.compile(Scaled(), (X, 2.5))._program
    engine = Engine(replace(program, arguments=replace(program.arguments, required=None)), 1)
    assert_close(engine(X), X[..., :2] * 2.5)


def test_a_pinned_number_may_be_passed_in_either_width():
    engine = rnnc.compile(Scaled(), X, pin={"gain": 0.1})
    for gain in (0.1, np.float32(0.1), torch.tensor(0.1)):
        assert_close(engine(X, gain=gain), X[..., :2] * 0.1)
    with pytest.raises(rnnc.InputError, match="pinned to another value"):
        engine(X, gain=0.1 + 1e-12)
