"""float64, type promotion, and casts to the types that a graph lacks."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_exactness import FLOATS, assert_exact, assert_model, assert_same, edges
from torch_helpers import Model, imported, randomised, stateless

import rnnc
from rnnc._ir.types import DOUBLE

TENTH = torch.tensor(0.1, dtype=torch.float64)
RAMP = np.linspace(0.1, 1, 4)
TIMES = 1_700_000_000 + torch.tensor([[0, 10.25, 25, 60]], dtype=torch.float64)


def frames(dtype, width=4):
    return [(torch.randn(*size, width, dtype=dtype),) for size in ((2, 6), (1, 1), (3, 17))]


def has_doubles(nodes):
    return any(value.type.dtype == DOUBLE for node in nodes for value in node.outputs)


def with_python_floats(x):
    n = x.size(1)
    return [
        x / math.sqrt(n),
        x * n**-0.5 * (n * 0.123456789) * (n % 2.5),
        x * max(n / 7, 0.9) * np.sqrt(n),
        x * (x.max().item() / 3) * math.exp(x.min().item()),
        x + int(x.max().item() * 1e9),
        x.masked_fill(x > 0, n / 7),
        torch.full((2,), n / 7),
        torch.tensor([n / 7, x.max().item()]),
        torch.tensor([x[0, 0, :1], x[0, 0, 1:2]]),
        F.leaky_relu(x, 1 / n),
        torch.stack([frame * 0.9**t for t, frame in enumerate(x.unbind(1))]),
    ]


def promotions(x):
    return [
        *(y * TENTH for y in (x, x[0, 0, 0], x.long(), x > 0)),
        *(y * 0.1 for y in (x, x.long(), x > 0)),
        x.long() / 3,
        torch.where(x > 0, x, TENTH),
        torch.where(x > 0, 0.1, 0.3),
        torch.max(x, TENTH),
        x.clone().add_(x.double() / 3),
        *(x * y for y in (torch.from_numpy(RAMP), torch.tensor(RAMP), torch.tensor(list(RAMP)), RAMP[1])),
        x * torch.tensor(RAMP.tolist()),
        x * x.new_tensor(RAMP.tolist()),
        torch.full_like(x, 0.1) + torch.finfo(x.dtype).eps,
        torch.cat([x, x.type_as(TENTH) / 3]),
        *(f(x.abs(), 1, dtype=torch.float64) for f in (torch.sum, torch.mean, torch.cumsum, torch.softmax)),
        torch.special.i0(x.new_full([4], 0.1)) * x,
        torch.arange(x.size(1)).sqrt(),
    ]


@pytest.mark.parametrize("function", [with_python_floats, promotions])
@pytest.mark.parametrize("dtype", FLOATS)
def test_results_have_pytorchs_types_and_digits(function, dtype):
    assert_exact(function, frames(dtype))


def test_the_default_type_may_be_double():
    torch.set_default_dtype(torch.float64)
    try:
        assert_exact(
            lambda x: [promotions(x), with_python_floats(x), torch.ones(2) / 3], frames(torch.float64)
        )
    finally:
        torch.set_default_dtype(torch.float32)


def test_pythons_floats_leave_a_float32_model_in_float32():
    example = frames(torch.float32)[0]
    assert not has_doubles(imported(stateless(with_python_floats), example).graph.nodes)
    plain = stateless(lambda x: x / math.sqrt(x.size(1)) * (1 / x.size(0)) * x.max().item() * 0.1)
    assert not has_doubles(imported(plain, example).graph.walk())


def test_a_float_that_a_loop_carries_is_a_double():
    def forward(x):
        clock, total, steps = 1e9, 0.0, []
        for frame in x.unbind(1):
            clock += 0.1
            total = total + frame.sum()
            steps.append(frame * (clock - 1e9))
        return torch.stack(steps), total * x[0, 0]

    for dtype in FLOATS:
        assert_exact(forward, [(x.abs(),) for (x,) in frames(dtype)])


def test_a_number_that_becomes_a_double_tensor_widens_what_it_meets():
    def forward(x):
        total = 0.0
        for frame in x.unbind(1):
            total = total + frame.double().abs().sum()
        return total * x.max()

    assert_exact(forward, frames(torch.float32))


def everything(m, x):
    y = m.norm(m.conv(x.mT)).mT
    y = m.up(m.pool(F.gelu(y).mT)).mT
    y = m.encoder(m.gru(m.lstm(y)[0])[0])
    h, steps = y.new_zeros(y.size(0), 8), []
    for frame in y.unbind(1):
        h = m.cell(frame, h) * 0.9
        steps.append(h)
    y = m.rms(torch.stack(steps, 1))
    signal = y.flatten(1).repeat(1, 2)
    window = torch.hann_window(8, dtype=x.dtype)
    spectrum = torch.stft(signal, 8, 3, window=window, return_complex=True)
    return [
        F.scaled_dot_product_attention(y.mT, y.mT, y.mT),
        torch.fft.irfft(torch.fft.rfft(y)),
        torch.istft(spectrum * spectrum.abs(), 8, 3, window=window),
        F.cross_entropy(y[:, 0], y[:, -1].argmax(1)),
        F.interpolate(y.mT, 11, mode="linear"),
        F.fold(F.unfold(y[:, None], 1), y.shape[1:], 1),
    ]


def test_a_whole_double_model():
    model = Model(
        everything,
        conv=nn.Conv1d(4, 6, 3, padding=1),
        norm=nn.BatchNorm1d(6),
        pool=nn.AvgPool1d(3, 1, 1, count_include_pad=False),
        up=nn.ConvTranspose1d(6, 6, 3, 2),
        lstm=nn.LSTM(6, 5, batch_first=True, bidirectional=True),
        gru=nn.GRU(10, 8, batch_first=True),
        encoder=nn.TransformerEncoderLayer(8, 2, 12, batch_first=True),
        cell=nn.RNNCell(8, 8),
        rms=nn.RMSNorm(8),
    )
    assert_model(randomised(model).double(), frames(torch.float64), atol=1e-12)


def test_a_double_model_streams():
    model = Model(
        lambda m, x: m.lstm(m.conv(F.pad(x.mT, (2, 0))).mT)[0].cumsum(1),
        conv=nn.Conv1d(4, 6, 3),
        lstm=nn.LSTM(6, 5, batch_first=True),
    ).double()
    x = torch.randn(1, 12, 4, dtype=torch.float64)
    stream = rnnc.compile(model, (x,)).stream()
    got = np.concatenate([stream(chunk) for chunk in x.split(5, 1)], 1)
    assert_same(got, model(x).detach(), atol=1e-12)


def test_doubles_in_and_out():
    assert_exact(lambda t: ((t - t[:, :1]).float(), t + 0.001), [(TIMES,)], rtol=0)
    model = stateless(lambda t, start: t - start)
    for start in (TIMES[0, 1].item(), TIMES[0, 1].numpy()):
        engine = rnnc.compile(model, (TIMES, TIMES[0, 0]), pin={"x_1": start})
        assert_same(engine(TIMES), TIMES - TIMES[0, 1], rtol=0)


def test_the_model_decides_what_a_numpy_example_is():
    def forward(m, x, mask, times):
        return m.lstm(x)[0] * mask[..., None] + (times - times[:, :1]).float()[..., None]

    model = Model(forward, lstm=nn.LSTM(3, 5, batch_first=True))
    example = np.random.default_rng(0).normal(size=(1, 4, 3)), np.ones((1, 4)), TIMES.numpy()
    state = torch.get_rng_state()
    engine = rnnc.compile(model, example)
    assert torch.equal(state, torch.get_rng_state())
    assert [str(port.dtype) for port in engine.inputs] == ["float32", "float32", "float64"]
    x, mask = (torch.from_numpy(x).float() for x in example[:2])
    assert_same(engine(*example), model(x, mask, TIMES).detach(), atol=1e-6)


@pytest.mark.parametrize(("weights", "example"), [FLOATS, FLOATS[::-1]])
def test_an_example_that_pytorch_refuses_takes_the_type_of_the_weights(weights, example):
    model, x = nn.GRU(3, 4).to(weights), torch.randn(5, 2, 3).to(example)
    engine = rnnc.compile(model, (x,))
    assert_same(engine(x)[0], model(x.to(weights))[0].detach(), atol=8 * torch.finfo(weights).eps)
    assert rnnc.verify(model, engine).ok


@pytest.mark.parametrize("dtype", FLOATS)
def test_casts_round_and_wrap(dtype):
    def forward(x):
        whole = x.clamp(-1e9, 1e9).nan_to_num()
        stored = torch.zeros_like(x, dtype=torch.float16)
        stored[:] = x
        return [
            x.half().float(),
            x.to(torch.bfloat16),
            x.half() == 0.1,
            x.half().nan_to_num(),
            stored,
            *(whole.to(kind) for kind in (torch.int8, torch.int16, torch.int32)),
            whole.abs().byte(),
            torch.arange(x.size(0) * 10, dtype=torch.bfloat16)[250:260],
        ]

    assert_exact(forward, [(torch.cat([edges(dtype), torch.randn(50, dtype=dtype) * 1e4]),)], rtol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers_wrap_round(dtype):
    def forward(x, y):
        order = x.argsort(stable=True)
        kept = [
            x.gather(0, order),
            torch.where(x > y, x, y),
            torch.stack([a * 3 for a in x]),
            x.max(0).values,
        ]
        return [
            *(x * y, x + 300, x // (y | 1), x / (y | 1), x << (y & 7), x >> (y & 7), x ** (y & 127)),
            *(x < 256, x == -1, x + torch.tensor(300), x + y.char(), x @ y, x.diff(), x.sum()),
            x.clone().add_(y.long() * 1000),
            x.scatter_add(0, order // 2, y).long(),
            x | torch.iinfo(x.dtype).max,
            *(z * 3 for z in kept),
        ]

    limits = torch.iinfo(dtype)
    draw = lambda n: torch.randint(limits.min, limits.max, (n,), dtype=dtype)  # noqa: E731
    assert_exact(forward, [(draw(n), draw(n)) for n in (8, 40)])


def test_types_that_only_store_values():
    counts = torch.tensor([3, 40_000], dtype=torch.uint16)
    weight = torch.tensor([0.3, -7]).to(torch.float8_e4m3fn)
    assert_exact(lambda n: (n.short(), n.int() * 2, n.float() * weight.float()), [(counts,)])
    with pytest.raises(rnnc.UnsupportedError, match=r"a cast to torch\.float8_e4m3fn"):
        rnnc.compile(stateless(lambda n: n.to(weight.dtype).float()), (counts,))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_model_computes_in_float32_and_knows_its_type(dtype):
    def forward(m, x):
        y = m.linear(m.lstm(x)[0])
        steps = torch.stack([frame * 2 for frame in y.unbind(1)], 1)
        return y.to(x.dtype), *(torch.full_like(z, torch.finfo(z.dtype).min) for z in (x, y.sum(1), steps))

    model = Model(forward, lstm=nn.LSTM(4, 5, batch_first=True), linear=nn.Linear(5, 3)).to(dtype)
    x = torch.randn(2, 6, 4).to(dtype)
    y, *least = rnnc.compile(model, (x,))(x)
    assert all((np.asarray(z) == torch.finfo(dtype).min).all() for z in least)
    assert_same(y, model.float()(x.float())[0].detach(), atol=1e-6)


class Stamped(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(1, 4, batch_first=True).double()

    def forward(self, times):
        gaps = (times - times[:, :1]) / 60
        return (
            self.gru(gaps[..., None])[0] / math.sqrt(3),
            gaps.half().double() + torch.finfo(times.dtype).eps,
            (gaps * 1000).to(torch.int8),
            F.interpolate(gaps[:, None], 50, mode="nearest-exact"),
        )


def test_an_archive_keeps_its_doubles_and_its_casts(tmp_path):
    model, times = Stamped().eval(), TIMES.repeat(2, 1)
    torch.export.save(torch.export.export(model, (times,)), tmp_path / "model.pt2")
    engine = rnnc.compile(tmp_path / "model.pt2")
    for got, expected in zip(engine(times), model(times), strict=True):
        assert_same(got, expected.detach(), atol=1e-14)
