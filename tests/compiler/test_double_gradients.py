"""Gradients through float64, casts, powers and remainders, against PyTorch's."""

import numpy as np
import pytest
import torch
from helpers import assert_close, executable_of, program_of, tensor_type
from nn.support import gradients

from rnnc import _trace as t
from rnnc._ir.types import DType
from rnnc._library import indexing


def recurrence(x, w):
    def step(state, items):
        h = t.tanh(items[0] + state[0] @ w * 0.1)
        return [h], [h]

    (last,), (steps,) = t.scan(step, [t.zeros(x.shape[1:], x.dtype)], [x])
    chosen = t.cond(
        t.sum(x) > -100, lambda: [t.take(steps, [1, 1, 0])], lambda: [steps[:1] * np.ones((3, 1))]
    )
    return t.max(chosen[0], 0)[1:] / 3 + last[:-1]


def torch_recurrence(x, w):
    steps = [torch.zeros_like(x[0])]
    for item in x:
        steps.append(torch.tanh(item + steps[-1] @ w * 0.1))
    return torch.stack(steps[1:])[[1, 1, 0]].amax(0)[1:] / 3 + steps[-1][:-1]


CASES = {
    "recurrence": (recurrence, torch_recurrence),
    "running sum": (lambda x, w: indexing.cumsum(x @ w, 0), lambda x, w: (x @ w).cumsum(0)),
    "running product": (
        lambda x, w: indexing.cumsum(x, 0, function="mul") * w[0],
        lambda x, w: x.cumprod(0) * w[0],
    ),
    "power": (lambda x, w: t.power(t.relu(x), w[0] * w[0] + 1), lambda x, w: x.relu() ** (w[0] * w[0] + 1)),
    "remainder": (lambda x, w: (x * 9) % w[0] + t.erfc(x), lambda x, w: (x * 9) % w[0] + x.erfc()),
    "phase": (
        lambda x, w: t.cast(t.sin(t.cast(x, t.DOUBLE) * 1e6), x.dtype) * w[1],
        lambda x, w: (x.double() * 1e6).sin().to(x.dtype) * w[1],
    ),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("name", CASES)
def test_gradients_are_pytorchs(name, dtype, tolerance):
    ours, theirs = CASES[name]
    arrays = [np.random.default_rng(0).normal(size=shape).astype(dtype) for shape in ((6, 4), (4, 4))]
    types = tensor_type("time", 4, dtype=DType.of(dtype)), tensor_type(4, 4, dtype=DType.of(dtype))
    program = program_of(lambda *inputs: gradients(t.sum(t.sin(ours(*inputs))), inputs), *types)
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    with torch.enable_grad():
        expected = torch.autograd.grad(theirs(*tensors).sin().sum(), tensors)
    for got, wanted in zip(executable_of(program, 1).run(arrays), expected, strict=True):
        assert got.dtype == dtype
        assert_close(got, wanted, tolerance)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_cast_to_a_half_float_passes_the_gradient_on(name):
    program = program_of(lambda x: gradients(t.sum(t.rounded_to(x, name) * 3), [x]), tensor_type(2))
    assert executable_of(program, 1).run([np.float32([0.1, -7])])[0].tolist() == [3, 3]
