"""A step of a deep model with a cache is captured in few runs, and keeps simple sizes."""

from dataclasses import dataclass

import torch
from helpers import assert_close
from torch import nn

import rnnc
from rnnc._importers.pytorch import importer


@dataclass
class Window:
    frames: torch.Tensor
    width: int


class Layer(nn.Conv1d):
    """As in Transformers, a single step takes a path of its own, which does not read the width."""

    def forward(self, x, window):
        steps, joined = x.shape[-1], torch.cat([window.frames, x], -1)
        if steps == 1:
            window.frames.copy_(joined[..., 1:])
            return super().forward(joined)[..., -steps:]
        window.frames.copy_(joined[..., -window.width :])
        return super().forward(nn.functional.pad(joined, (2, 0)))[..., -steps:]


class Stack(nn.ModuleList):
    def forward(self, x, windows):
        for layer, window in zip(self, windows):
            x = x + layer(x, window).tanh()
        return x


def arguments(rows, steps):
    torch.manual_seed(steps)
    return torch.randn(rows, 4, steps), [Window(torch.randn(rows, 4, 3), 3) for _ in range(3)]


def test_a_field_that_only_the_other_path_reads_costs_no_whole_capture(monkeypatch):
    finished, trace = [], importer._Importer.trace
    monkeypatch.setattr(importer._Importer, "trace", lambda self: finished.append(x := trace(self)) or x)
    model = Stack(Layer(4, 4, 3) for _ in range(3)).requires_grad_(False)
    engine = rnnc.compile(model, arguments(2, 1), check=False)
    assert len(finished) == 1
    assert not any("width" in x.name for x in engine.inputs)
    graph = engine._program.graph
    assert graph.output_types[0] == graph.input_types[0]
    assert not engine._program.guards
    for shape in [(1, 1), (3, 5)]:
        ours, theirs = arguments(*shape), arguments(*shape)
        assert_close(engine(*ours), model(*theirs))
        assert_close(ours[1][2].frames, theirs[1][2].frames)
