"""What a faster form would get wrong with no error: long sums, fused products, denormals, tiles."""

import numpy as np
import pytest
import torch
from compiler.native import check, weights
from helpers import program_of, tensor_type
from torch import nn
from torch.nn import functional as F

import rnnc
from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._backends.cpu.denormals import needs_denormals
from rnnc._backends.cpu.passes.pipeline import optimise
from rnnc._library import activations, norms, recurrent


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


LONG_SUMS = {
    "mean": lambda x: x.mean(1),
    "mean of all": lambda x: x.mean(),
    "mean along memory": lambda x: x.mT.contiguous().mean(2),
    "deviation": lambda x: x.std(1),
    "norm": lambda x: x.norm(dim=1),
    "pool": lambda x: F.adaptive_avg_pool1d(x.mT, 1),
    "running sum": lambda x: x.cumsum(1),
    "attention": lambda x: (x[:, None, :, 0] - 36).softmax(-1) @ x,
    "covariance": lambda x: x.mT @ x,
    "product over two axes": lambda x: torch.einsum("btc,btd->cd", x[:, 1:], x[:, :-1]),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_sums_are_accurate_over_a_million_steps(name):
    function = LONG_SUMS[name]
    engine = rnnc.compile(Model(function), noise(2, 6, 5), threads=2)
    for x in (36.6 + 0.1 * noise(1, 1_000_003, 5), 36.6 + noise(3, 2049, 5)):
        np.testing.assert_allclose(engine(x), function(x.double()), rtol=1e-5)


@pytest.mark.parametrize("depth", [(20_001,), (3, 9_002), (3_001, 3)])
def test_products_in_blocks_take_each_term_once(depth):
    def model(x):
        return t.contract(x[..., 1:], t.as_tensor(weights(*depth, 7)), depth=len(depth))

    check(model, tensor_type("rows", *depth[:-1], depth[-1] + 1), sizes=[{"rows": 1}, {"rows": 8}])


def test_a_stream_keeps_its_running_mean_accurate():
    stream, chunk = (
        rnnc.compile(Model(lambda x: x.mean(1)), noise(2, 6, 3)).stream(time_axis=1, batch_axis=0),
        np.full((1, 1, 3), 36.6, "f4"),
    )
    for _ in range(20_000):
        mean = stream(chunk)
    np.testing.assert_allclose(mean, chunk[0], rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * x).mean(1) - x.mean(1) * x.mean(1),
        lambda x: -(x.mean(1) * x.mean(1)) + x.square().mean(1),
        lambda x: x * 0.3 - (x * 0.3).amax(1, keepdim=True),
        lambda x: (x.round() * 0.1 + 0.5).floor(),
    ],
)
def test_products_are_rounded_before_they_are_added(function):
    x = 100 * noise(500, 1, 4)
    assert torch.equal(rnnc.compile(Model(function), noise(2, 6, 4))(x), function(x))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + ((x > 0).float() + 1e-45).log()).log_softmax(-1),
        lambda x: (x.relu() + 1e-40).log(),
        lambda x: (x.clamp(-1, 1) - 91).exp().log(),
        lambda x: (lambda p: p / p.sum(-1, keepdim=True))((x.clamp(-1, 1) - 89).exp()),
        lambda x: (x * 1e-20 * 1e-20 > 0).float(),
        lambda x: x.clamp(1, 2) * 1e-20 * 1e-19 * 1e38,
    ],
)
def test_denormals_are_kept_where_they_show(function, threads):
    x = noise(40, 3000, 4)
    engine = rnnc.compile(Model(function), noise(2, 6, 4), threads=threads)
    np.testing.assert_allclose(engine(x), function(x), rtol=1e-4, atol=1e-5)


def test_denormals_are_flushed_in_a_usual_model():
    def model(x, h):
        y = recurrent.gru(x, h, *map(t.as_tensor, (weights(4, 24), weights(8, 24))), reset_after=True)[0]
        y = activations.leaky_relu(norms.layer_norm(y, [2], None, None, 1e-12), 0.1)
        return activations.softmax(y), activations.log_softmax(t.mean(y, 0)), activations.softsign(y)

    assert not needs_denormals(optimise(program_of(model, tensor_type("T", "B", 4), tensor_type("B", 8))))


@pytest.mark.parametrize("junk", [-1e9, 3e3, 3e38, torch.inf, torch.nan])
@pytest.mark.parametrize(
    ("taps", "padding", "shape"),
    [(3, 1, (3, 32, 9, 14)), (3, 0, (2, 32, 7, 11)), (3, 4, (1, 32, 5, 6)), (5, 2, (2, 32, 9, 13))],
)
def test_a_pixel_reaches_only_the_outputs_whose_windows_hold_it(taps, padding, shape, junk):
    torch.manual_seed(0)
    model = nn.Conv2d(32, 40, taps, padding=padding).requires_grad_(False)
    engine = rnnc.compile(model, noise(2, 32, 8, 16))
    assert any(
        isinstance(node.op, ops.Contract) and node.op.batch == 2 for node in optimise(engine._program).walk()
    )
    x = noise(*shape)
    x[0, :, :, -2:] = x[-1, 5, 2, 1] = junk
    is_junk = ~(x.abs() < 100).all(1, keepdim=True)
    is_reached = (F.conv2d(is_junk.float(), torch.ones(1, 1, taps, taps), padding=padding) > 0).expand(
        -1, 40, -1, -1
    )
    got, expected = engine(x), model.double()(x.double())
    np.testing.assert_allclose(got[~is_reached], expected[~is_reached], atol=2e-5)
    assert torch.equal(got.isnan(), expected.isnan()) or junk == 3e38


def test_an_empty_region_of_an_image_gives_exact_zeros():
    torch.manual_seed(0)
    model, x = nn.Conv2d(32, 32, 3, padding=1, bias=False), F.pad(noise(2, 32, 8, 6), (0, 7))
    with torch.no_grad():
        assert not rnnc.compile(model, x)(x)[..., 7:].any()
