"""Compiled code among PyTorch's layers never cuts a gradient silently."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from helpers import assert_close

import rnnc
from rnnc import UnsupportedError, nn


@pytest.fixture(scope="module")
def source():
    torch.manual_seed(0)
    return torch.nn.GRU(3, 4, batch_first=True)


@pytest.fixture(scope="module")
def engine(source):
    return rnnc.compile(source, torch.zeros(2, 5, 3))


def later_chunk(engine, x):
    stream = engine.stream(len(x))
    stream(x[:, :2])
    return stream(x[:, 2:].detach())[0]


def step_of_a_model(engine, x):
    model = nn.Imported(engine)
    model.compile([x], loss=lambda outputs: outputs[0].sum())
    return model.test_one_batch(x, outputs=True)[1][0]


WAYS = {
    "call": lambda engine, x: engine(x)[0],
    "half": lambda engine, x: engine(x.bfloat16())[0],
    "run": lambda engine, x: next(iter(engine.run({engine.inputs[0].name: x}).values())),
    "map": lambda engine, x: engine.map([x[0].detach(), x[1, :3]])[1][0],
    "stream": lambda engine, x: engine.stream(len(x))(x)[0],
    "stream by name": lambda engine, x: [*engine.stream(len(x)).run({engine.inputs[0].name: x}).values()][1],
    "later chunk": later_chunk,
    "model": lambda engine, x: nn.Linear(4)(x),
    "step": step_of_a_model,
}


@pytest.mark.parametrize("way", WAYS)
def test_backward_raises_and_the_remedies_work(engine, way):
    before, head, x = torch.nn.Linear(3, 3), torch.nn.Linear(4, 1), torch.randn(3, 6, 3)
    with pytest.raises(UnsupportedError, match=r"rnnc\.nn\.Imported.*detach"):
        head(WAYS[way](engine, before(x))).sum().backward()
    head.zero_grad()
    with torch.no_grad():
        frozen = WAYS[way](engine, before(x))
    for features in (frozen, WAYS[way](engine, before(x).detach())):
        assert type(features) is torch.Tensor
        head(features).sum().backward()
    assert head.weight.grad.any()
    assert before.weight.grad is None


def test_inference_needs_no_detach(source, engine):
    x = torch.randn(3, 6, 3, requires_grad=True)
    y, wanted = engine(x)[0], source(x)[0].detach()
    file = io.BytesIO()
    torch.save(y, file)
    file.seek(0)
    copies = [y.numpy(), np.asarray(y), y.cpu().numpy(), y.tolist(), np.from_dlpack(y), y.data]
    copies += [copy.deepcopy(y), pickle.loads(pickle.dumps(y)), torch.load(file), torch.cat([y]).numpy()]
    for found in copies:
        assert_close(np.asarray(found, np.float32), wanted.numpy(), 1e-5)
    assert_close(y.mul_(2).softmax(-1).numpy(), (wanted * 2).softmax(-1).numpy(), 1e-5)
    assert type(y.detach()) is torch.Tensor


def test_a_stream_forgets_the_gradient_with_its_state(engine):
    stream, x = engine.stream(), torch.randn(1, 2, 3)
    stream(x.clone().requires_grad_())
    assert stream(x)[0].requires_grad
    stream.reset()
    assert not stream(x)[0].requires_grad
