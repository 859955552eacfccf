"""Winograd's method for long 1-D convolutions, against PyTorch in float64."""

import pytest
import torch
from compiler.native import assert_matches
from torch import nn
from torch.nn import functional as F

import rnnc
from rnnc import _ops as ops
from rnnc._backends.cpu.passes.pipeline import optimise

# channels, outputs, taps, stride and padding
FILTERS = [(1, 40, 251, 10, 0), (49, 33, 5, 1, 4), (1, 32, 201, 1, 200), (13, 35, 14, 2, 3)]


@pytest.mark.parametrize("geometry", FILTERS, ids=str)
def test_a_sample_reaches_only_the_outputs_whose_windows_hold_it(geometry):
    torch.manual_seed(0)
    channels, _, taps, stride, padding = geometry
    model = nn.Conv1d(*geometry).requires_grad_(False)
    engine = rnnc.compile(model, torch.randn(2, channels, 300), threads=2)
    products = [node for node in optimise(engine._program).walk() if isinstance(node.op, ops.Contract)]
    assert any(node.inputs[1].type.shape[0] in (7, 8) for node in products)
    model.double()
    for rows, outputs in [(1, 1), (3, 191), (2, 192), (1, 289), (2, 613)]:
        x = torch.randn(rows, channels, max(outputs * stride + taps - 1 - 2 * padding, 1))
        torch.testing.assert_close(engine(x).double(), model(x.double()), rtol=0, atol=1e-5)
    assert_matches(engine._executable, [x.numpy()])
    for junk in (-1e9, 3e3, 3e38, torch.inf, torch.nan):
        y = x.clone()
        y[0, :, -37:] = y[1, 0, 2] = y[1, -1, y.size(2) // 2] = junk
        is_junk = ~(y.abs() < 100).all(1, keepdim=True)
        is_clean = F.conv1d(is_junk.float(), torch.ones(1, 1, taps), None, stride, padding) == 0
        got, expected = engine(y).double(), model(y.double())
        torch.testing.assert_close(got.where(is_clean, 0), expected.where(is_clean, 0), rtol=0, atol=1e-5)
        assert junk == 3e38 or torch.equal(got.isnan(), expected.isnan())
    x[..., x.size(2) // 3 :] = 0
    is_silent = F.conv1d(x.abs().sum(1, keepdim=True), torch.ones(1, 1, taps), None, stride, padding) == 0
    assert not (engine(x) - model.bias.float()[:, None]).where(is_silent, 0).any()


@pytest.mark.parametrize(("taps", "sizes", "unit"), [((8, 31), (400,), 1), ((32, 3, 3), (9, 11), 1 / 64)])
def test_sums_of_whole_numbers_stay_exact(taps, sizes, unit):
    torch.manual_seed(0)
    model = (nn.Conv1d, nn.Conv2d)[len(sizes) - 1](taps[0], 32, taps[1:], bias=False).requires_grad_(False)
    model.weight.random_(-99, 100).mul_(unit)
    x = torch.randn(1, taps[0], *sizes).sign()
    assert torch.equal(rnnc.compile(model, x, check=False)(x), model(x))


@pytest.mark.parametrize(("channels", "taps", "sizes"), [(9, 17, (300,)), (32, 3, (9, 11))])
def test_the_ends_of_the_range_of_floats(channels, taps, sizes):
    torch.manual_seed(0)
    model = (nn.Conv1d, nn.Conv2d)[len(sizes) - 1](channels, 32, taps, bias=False).requires_grad_(False)
    x = torch.randn(1, channels, *sizes)
    model.weight[:, 4] = 0
    engine = rnnc.compile(model, x, check=False)
    for scale in (1e-27, 1e-33, 1e-34):  # Below these, a direct convolution loses products too.
        torch.testing.assert_close(engine(x * scale) / scale, model(x), rtol=0, atol=5e-38 / scale + 1e-5)
    x[:, 4] = x[:, 4].sign() * torch.finfo().max  # It has no weights.
    torch.testing.assert_close(engine(x), model(x), rtol=0, atol=1e-5)
