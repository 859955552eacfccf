"""A NaN stays in its row, and the caller's floating-point settings are neither used nor changed."""

import ctypes
import ctypes.util
import platform

import numpy as np
import pytest
import torch
from helpers import program_of, tensor_type
from load.support import frames, recurrent_program
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnc
from rnnc import _trace as t
from rnnc._backends.cpu.passes.pipeline import optimise
from rnnc._ops import Contract


class Reader(nn.Module):
    """Its second convolution is wide enough for Winograd, and its GRU for int8 and for sorting the rows."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)
        self.gru, self.out = nn.GRU(128, 64, batch_first=True), nn.Linear(64, 5)

    def forward(self, image, lengths):
        maps = nn.functional.max_pool2d(self.second(self.first(image).relu()).relu().clamp(max=6), 2)
        steps = maps.flatten(1, 2).transpose(1, 2)
        y, h = self.gru(pack_padded_sequence(steps, lengths, batch_first=True, enforce_sorted=False))
        return maps, self.out(pad_packed_sequence(y, batch_first=True)[0]).softmax(-1), h[0]


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_nan_in_gives_nan_out_in_that_row_only(precision):
    torch.manual_seed(0)
    model, image, lengths = Reader().eval(), torch.randn(7, 1, 8, 22), torch.tensor([4, 11, 7, 3, 9, 11, 5])
    engine = rnnc.compile(model, (image, lengths), precision=precision, threads=2)
    products = [node.op for node in optimise(engine._program).walk() if isinstance(node.op, Contract)]
    assert any(op.precision == "int8" if precision == "int8" else op.batch for op in products)
    clean = engine(image, lengths)
    for row, poison in [(0, torch.nan), (2, -torch.nan), (6, torch.nan), (4, torch.inf)]:
        spoiled, others = image.clone(), torch.arange(7) != row
        spoiled[row, 0, 3, 2] = poison
        for got, expected, before in zip(
            engine(spoiled, lengths), model(spoiled, lengths), clean, strict=True
        ):
            assert torch.equal(got[others], before[others])
            if poison != torch.inf:
                assert expected.isnan().any()
                assert got[expected.isnan()].isnan().all()


def test_the_callers_settings_are_not_used_and_come_back():
    upwards = {"x86_64": 0x800, "aarch64": 0x400000, "arm64": 0x400000}[platform.machine()]
    maths = ctypes.CDLL(ctypes.util.find_library("m"))
    tiny = np.float32([1e-30])
    recurrent, x = rnnc.Engine(recurrent_program(96), 2), frames(50, 16)

    def lookup(ids, x):
        longest = t.measure(t.max(ids), x.shape[0], "longest")
        return t.take(x * 1e-10, ids, wrap=False), t.narrow(x, 0, 0, longest)[2]

    checked = rnnc.Engine(program_of(lookup, tensor_type("n", dtype=t.INT), tensor_type("m")), 2)
    expected, values = recurrent(x), np.repeat(tiny, 5)

    def settings():
        return (tiny * np.float32(1e-10) > 0).item(), (np.float32([1]) + tiny > 1).item()

    assert maths.fesetround(upwards) == 0
    try:
        np.testing.assert_array_equal(recurrent(x), expected)
        assert settings() == (True, True)
        assert checked([4], values)[0] == 0  # flushed
        for ids in ([9], [1]):  # a bad position, and a measured size that breaks a guard
            with pytest.raises(rnnc.InputError):
                checked(ids, values)
            assert settings() == (True, True)
    finally:
        maths.fesetround(0)
    assert settings() == (True, False)
