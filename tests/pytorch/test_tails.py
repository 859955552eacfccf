"""Composed functions, where a careless formula goes wrong."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_exactness import FLOATS, assert_exact, assert_model, assert_same, edges
from torch_helpers import Model, imported, stateless

import rnnc
import rnnc.nn
from rnnc._reference import interpret

UNARY = """sign signbit exp2 log2 log10 tan asin acos sinh cosh asinh acosh atanh erfc frac logit
nan_to_num"""
ACTIVATIONS = "elu selu celu silu mish softshrink softsign logsigmoid softplus"
BINARY = "pow atan2 hypot logaddexp xlogy copysign floor_divide"


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_one_number(dtype):
    def forward(x):
        return [
            *(getattr(torch, name)(x) for name in UNARY.split()),
            *(getattr(F, name)(x) for name in ACTIVATIONS.split()),
            *(x**power for power in (1.5, -2, 0.3, 7)),
            *(x.round(decimals=digits) for digits in (2, -2)),
            F.softplus(x, 2.0),
            x.logit(1e-6),
            x % 7.0,
        ]

    assert_exact(forward, [(edges(dtype),)])


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_two_numbers(dtype):
    def forward(x, y):
        pair = torch.stack([x, y])
        return [
            *(getattr(torch, name)(x, y) for name in BINARY.split()),
            torch.lerp(x, y, (x > y).to(x.dtype)),
            torch.complex(x, y).abs(),
            pair.logsumexp(0),
            pair.logcumsumexp(0),
        ]

    assert_exact(forward, [tuple(x.flatten() for x in torch.meshgrid(*[edges(dtype)] * 2, indexing="ij"))])


@pytest.mark.parametrize("dtype", FLOATS)
def test_logarithms_are_whole_at_powers(dtype):
    twos = torch.tensor([2.0**k for k in range(-100, 100)], dtype=dtype)
    tens = torch.tensor([float(f"1e{k}") for k in range(-30, 30)], dtype=dtype)
    assert_exact(lambda a, b: (a.log2(), b.log10(), a.log2().exp2()), [(twos, tens)], rtol=0)
    assert_exact(lambda n: n.log2().ceil(), [(torch.arange(1, 70_000).to(dtype),)], rtol=0)


def test_hyperbolic_functions_overflow_no_earlier_than_their_values():
    x = torch.tensor([89.0, -89.0])
    sinh, cosh = rnnc.compile(stateless(lambda x: (x.sinh(), x.cosh())), (x,))(x)
    assert_same(sinh, x.double().sinh().float())
    assert_same(cosh, x.double().cosh().float())


def test_spreads_at_any_scale_and_offset():
    noise = torch.randn(2, 300, 3)
    runs = [(noise,), (noise * 1e-22,), (noise * 1e22,), (torch.full((1, 7, 3), 0.1),), (noise[:, :1],)]
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert_exact(lambda x: x.std(1), runs)
    assert_exact(lambda x: x.var(1), [(noise,), (1e6 + 0.1 * noise,), (torch.full((1, 7, 3), 0.1),)])


def test_long_logcumsumexp():
    x = torch.randn(1_000_000)
    assert_same(rnnc.compile(stateless(lambda x: x.logcumsumexp(0)), (x[:5],))(x)[9:], x.logcumsumexp(0)[9:])


def test_composed_functions_of_packed_rows():
    def forward(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        rows = packed.data.abs().log10() / packed.data.std(-1, keepdim=True)
        return nn.utils.rnn.pad_packed_sequence(packed._replace(data=rows))[0]

    runs = [(torch.randn(5, 2, 3), torch.tensor([2, 5])), (torch.randn(9, 3, 3), torch.tensor([4, 1, 7]))]
    assert_exact(forward, runs)


def test_an_integer_divided_by_zero_fails():
    engine = assert_exact(lambda a, b: (a // b, a % b), [(torch.tensor([7, -7]), torch.tensor([-2, 3]))])
    with pytest.raises(rnnc.InputError, match="divided by zero"):
        engine(torch.tensor([7, 1]), torch.tensor([2, 0]))


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), [(3, 2, 1), (5, 3, 1), (2, 4, 1), (3, 2, 2), (4, 3, 2), (3, 1, 2)]
)
def test_a_nan_in_a_transposed_convolution_reaches_only_its_taps(kernel, stride, dilation):
    layer = nn.ConvTranspose2d(2, 4, (kernel, 3), (stride, 2), 1, (stride - 1, 0), 2, dilation=(dilation, 1))
    x = torch.randn(1, 2, 7, 6)
    x[0, 0, 3, 2], x[0, 1, 5, 4] = math.nan, math.inf
    assert_model(layer, [(torch.randn(2, 2, 4, 5),), (x,)], atol=1e-6)


def test_a_nan_in_an_interpolation_reaches_what_it_does_in_pytorch():
    def forward(x):
        return [
            F.interpolate(x, size, mode="linear", align_corners=a) for size in (9, 17) for a in (True, False)
        ]

    x = torch.rand(1, 2, 9)
    x[0, 0, 1], x[0, 1, 4] = math.nan, math.inf
    assert_exact(forward, [(torch.rand(1, 2, 5),), (x,)])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_keeps_a_nan_within_its_filter(mode):
    def forward(x):
        return F.interpolate(x, scale_factor=(0.6, 1.01), mode=mode, antialias=True)

    x = torch.rand(1, 1, 20, 13) + 1
    x[0, 0, 8, 5] = math.nan
    got = rnnc.compile(stateless(forward), (x,), shapes={"x_0": x.shape})(x)
    finite = forward(x).isfinite()
    assert_same(np.asarray(got)[finite], forward(x)[finite])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("rank", [1, 2])
def test_nearest_indices(rank, mode, dtype):
    def forward(x):
        ones = [1] * (rank - 1)
        sized = [F.interpolate(x, [*ones, size], mode=mode) for size in (41, 50, 82, 100, 141, 194)]
        return sized + [F.interpolate(x, None, [*ones, scale], mode=mode) for scale in (1.5, 3.0, 41.0)]

    runs = [(torch.arange(n, dtype=dtype).view(1, *[1] * rank, n),) for n in (6, *range(1, 130))]
    assert_exact(forward, runs, rtol=0)
    program = imported(stateless(forward), runs[0])
    for (x,) in runs[::7]:
        for got, expected in zip(interpret(program, x.numpy()), forward(x), strict=True):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("aligned", [False, True])
def test_long_linear_interpolation(aligned):
    runs = [(torch.rand(1, 1, n) + 1,) for n in (6, 77_777)]
    assert_exact(lambda x: F.interpolate(x, 100_001, mode="linear", align_corners=aligned), runs)


def test_lengths_and_values_of_ranges():
    def forward(x):
        n = x.size(0)
        return [
            *(torch.arange(0, n, step) for step in (0.1, 0.25, 0.3, 0.7)),
            torch.arange(0.5, n),
            torch.arange(n / 2),
            torch.arange(0, n * 0.01, 0.01),
            torch.arange(0, n / 16000, 1 / 16000),
            torch.arange(0, 1, 1 / n),
            torch.arange(n, 0, -math.pi / 10, dtype=torch.float64).float(),
            torch.arange(x.sigmoid().max() * 1.5),
        ]

    assert_exact(forward, [(torch.randn(n),) for n in (6, *range(1, 120), 4097)], rtol=3e-7)


def test_linspace_picks_pytorchs_frames():
    def forward(x):
        n = x.size(0)
        return torch.linspace(0, n - 1, 16).long(), torch.linspace(0, 100, n, dtype=torch.long)

    runs = [(torch.randn(n),) for n in (6, *range(1, 200))]
    assert_exact(forward, runs)
    assert_exact(lambda x: torch.linspace(-0.3, 77.7, x.size(0))[[0, -1]], runs, rtol=0)


def test_slopes_where_formulas_switch():
    def forward(m, x):
        a, b = x * m.a, x * m.b
        return torch.asinh(a - a.detach()) + torch.atan2(a, b) + torch.logaddexp(a, b) + torch.hypot(a, b + 1)

    a, b = (nn.Parameter(torch.tensor(values)) for values in ([0.0, 1, 2, -1], [1.0, 1, 0, 1]))
    model, x, target = Model(forward, a=a, b=b).eval(), torch.ones(2, 4), torch.zeros(2, 4)
    tuned = rnnc.nn.Imported(model, (x,))
    tuned.compile([x.numpy()], loss=rnnc.nn.mean_squared_error, optimizer=rnnc.nn.SGD(1.0), threads=1)
    tuned.train_one_batch(x.numpy(), target.numpy())
    F.mse_loss(model(x), target).backward()
    for ours, theirs in zip(tuned.parameters().values(), model.parameters(), strict=True):
        assert_same(ours.numpy(), (theirs - theirs.grad).detach())
