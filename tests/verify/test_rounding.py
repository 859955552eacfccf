"""What rounding alone explains is no fault, and hides none."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from verify.planted import Model, frames

import rnnc
from rnnc._backends.cpu.executable import CpuExecutable


def casting(m, x):
    h = torch.zeros(1, x.size(0), 6, dtype=m.head.weight.dtype)
    return m.head(m.gru(x.to(h.dtype), h)[0]).log_softmax(-1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("function", [Model.scores, casting])
def test_a_half_precision_model(dtype, function):
    model, faulty = Model(function).to(dtype), Model(function).to(dtype)
    engine = rnnc.compile(model, (frames().to(dtype),))
    report = rnnc.verify(model, engine)
    assert report.ok, report
    assert any(row.settled for row in report.rows)
    faulty.gru.weight_ih_l0.data *= 1.1
    assert not rnnc.verify(faulty, engine).ok


def test_a_half_precision_file():
    def build(gain):
        model = onnx.parser.parse_model("""
            <ir_version: 8, opset_import: ["": 14]>
            model (float16[time, batch, 3] x) => (float16[time, 1, batch, 8] y)
            { y = GRU<hidden_size = 8>(x, w, r, b) }""")
        random = np.random.default_rng(0)
        for name, shape in {"w": (1, 24, 3), "r": (1, 24, 8), "b": (1, 48)}.items():
            array = random.normal(0, 0.3 * gain, shape).astype(np.float16)
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    engine = rnnc.compile(build(1))
    assert rnnc.verify(build(1), engine).ok
    assert not rnnc.verify(build(1.05), engine).ok


def chaotic(function=Model.scores):
    model = Model(function, width=48)
    model.gru = nn.RNN(4, 48, batch_first=True)
    model.gru.weight_hh_l0.data *= 7
    return model


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("function", [Model.scores, lambda m, x: m.scores(x)[:, -1]])
def test_a_chaotic_model(precision, function):
    model, faulty = chaotic(function), chaotic(function)
    engine = rnnc.compile(model, (frames(2, 200),), precision=precision)
    faulty.gru.bias_hh_l0.data += 0.1 if precision else 0.002
    for inputs in (None, (frames(2, 200),)):
        report = rnnc.verify(model, engine, inputs)
        assert report.ok, report
        assert max(row.error for row in report.rows) > 0.5
        assert not rnnc.verify(faulty, engine, inputs).ok


@pytest.mark.parametrize("end", [lambda y: y, lambda y: y[..., :3].argmax(-1)])
def test_a_chaotic_model_whose_units_saturate(end):
    model, x = chaotic(lambda m, x: end(m.gru(x)[0])), frames(3, 200)
    model.gru.bias_hh_l0.data *= 10
    report = rnnc.verify(model, rnnc.compile(model, (x,)), (x,))
    assert report.ok, report
    assert any(row.settled for row in report.rows)


def test_a_chaotic_model_in_float64():
    model, x = chaotic().double(), frames(2, 300).double()
    report = rnnc.verify(model, rnnc.compile(model, (x,)), (x,))
    assert report.ok, report
    assert any(row.settled for row in report.rows)


def test_runs_that_rounding_decides_prove_nothing():
    model, x = chaotic(lambda m, x: m.scores(x)[:, -1]), frames(1, 400)
    report = rnnc.verify(model, rnnc.compile(model, (x,), shapes={"x": (1, 400, 4)}), (x,))
    assert not report.ok
    assert "rounding alone decides" in str(report)


@pytest.mark.parametrize(
    "end",
    [
        lambda y: y.argmax(-1),
        lambda y: y[..., 0] > y[..., 1],
        lambda y: torch.arange(5.0)[y.argmax(-1)].cumsum(1),
    ],
)
def test_near_ties(end):
    def build(lead):
        model = Model(lambda m, x: end(m.scores(x)))
        model.head.weight.data[1] = model.head.weight.data[0] * (1 + 1e-7 * torch.randn(6))
        model.head.bias.data[:2] = torch.tensor([0.5 + lead, 0.5])
        return model

    engine = rnnc.compile(build(0), (frames(),))
    report = rnnc.verify(build(0), engine, (frames(3, 40),))
    assert report.ok, report
    assert any(row.settled for row in report.rows)
    assert not rnnc.verify(build(1e-2), rnnc.compile(build(-1e-2), (frames(),)), (frames(3, 40),)).ok


def test_the_sign_of_a_sum_that_cancels():
    def function(m, x):
        return (
            torch.cat([x, x.flip(-1)], -1)
            @ torch.cat([m.head.weight[:, :4], -m.head.weight[:, :4].flip(-1)], 1).T
        ) >= 0

    model = Model(function)
    report = rnnc.verify(model, rnnc.compile(model, (frames(),)), (frames(3, 9),))
    assert report.ok, report


def test_an_engine_may_not_lose_digits_that_the_source_keeps(monkeypatch):
    """Float32 could be this far out, but PyTorch sums in double."""

    class Phase(nn.Module):
        def forward(self, x):
            return x.cumsum(0)[-1:] - 1000.0 * x.size(0)

    x = 1000 + torch.rand(300, 8, generator=torch.Generator().manual_seed(0)).round()
    engine = rnnc.compile(Phase(), (x,))
    assert rnnc.verify(Phase(), engine, (x,)).ok
    run = CpuExecutable.run
    monkeypatch.setattr(CpuExecutable, "run", lambda *arguments: [y + 0.125 for y in run(*arguments)])
    assert not rnnc.verify(Phase(), engine, (x,)).ok
