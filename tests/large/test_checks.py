"""The self-check of a large model copies no weight and stays cheap, and it still finds faults."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from verify.planted import Opaque

import rnnc
from rnnc._backends.cpu import backend
from rnnc._importers.pytorch import sharing
from rnnc._verify import selfcheck


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr("rnnc._importers.custom.registered", {})
    monkeypatch.setattr(sharing, "_LEAST_MODEL_BYTES", 0)
    monkeypatch.setattr(selfcheck, "_MOST_INTERPRETED", 0)


def wide(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 9000), Opaque(function))


def changed(where, change):
    def function(x):
        x[where] = change(x[where])
        return x

    return function


FAULTS = {
    "all a little": lambda x: x * 1.005,
    "one channel": changed((..., 4321), lambda x: x + 0.1),
    "one element": changed((-1, -1, -1), lambda x: x + 0.1),
    "one NaN": changed((0, 0, 17), lambda x: x * torch.nan),
    "the last step a little": changed((slice(None), -1), lambda x: x * 1.005),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_refused(name):
    with pytest.raises(rnnc.UnsupportedError, match="differs from PyTorch"):
        rnnc.compile(wide(FAULTS[name]), torch.randn(2, 6, 8))


def test_the_model_runs_while_the_code_is_compiled(monkeypatch):
    def drawing(x):
        random.random()
        return x

    monkeypatch.setattr(backend, "_LEAST_BYTES_FOR_A_THREAD", 0)
    monkeypatch.setattr(backend.SYSTEM, "processors", lambda: 2)
    monkeypatch.delattr(selfcheck, "_example")  # which only a later run needs
    before, x = random.getstate(), torch.randn(2, 6, 8)
    rnnc.compile(wide(drawing), x, threads=1)
    assert random.getstate() == before
    with pytest.raises(rnnc.UnsupportedError, match=r"differs from PyTorch.*input\[1, 64, 8\]"):
        rnnc.compile(wide(lambda x: x + (x.size(1) > 6)), x, threads=1)
    with pytest.warns(UserWarning, match="not checked"):
        rnnc.compile(wide(lambda x: 1 / 0), x, threads=1)


def test_a_few_near_misses_cost_no_run_in_float64(monkeypatch):
    monkeypatch.delattr(selfcheck, "_settle")
    rnnc.compile(wide(changed((..., slice(None, None, 50)), lambda x: x + 3e-3)), torch.randn(2, 6, 8))


WRITES = {
    "in place": lambda w: w.add_(1),
    "through data": lambda w: w.data.add_(1),
    "through an older view": lambda w: (row := w[1], w.add_(1), row.mul_(1)),
    "out": lambda w: torch.add(w, 1, out=w),
    "in a list": lambda w: torch._foreach_add_([w], 1),
    "through NumPy": lambda w: w.detach().numpy().__iadd__(1),
    "through an array": lambda w: np.asarray(w.data).__iadd__(1),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_copy_shares_a_weight_until_it_writes_to_it(name):
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(300, 300).T)

        def forward(self, writes):
            view = self.weight[1]
            if writes:
                WRITES[name](self.weight)
            return view.sum().item(), self.weight.sum().item(), self.weight.data_ptr()

    model = Writer()
    copy = sharing.Copy(model)
    with torch.no_grad():
        assert copy(False) == (0, 0, model.weight.data_ptr())
        assert copy(True)[:2] == (300, 90_000)
        assert copy(True)[:2] == (600, 180_000)
    assert not model.weight.any()


def test_the_check_leaves_a_model_that_writes_to_its_weights_as_it_was():
    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(300, 300))

        def forward(self, x):
            self.weight.data.mul_(0.5)
            return x.tanh()

    rnnc.converter(Decaying)(lambda module, x: rnnc.tensor.tanh(x))
    before = (model := Decaying()).weight.clone()
    rnnc.compile(model, torch.randn(2, 6, 8))
    assert torch.equal(model.weight, before)
