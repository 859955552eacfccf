"""A deep model is captured in few runs, keeps simple sizes, and does not hold LLVM up."""

import pickle
from dataclasses import dataclass

import torch
from helpers import assert_close
from torch import nn
from torch_helpers import imported, stateless

import rnnc
from rnnc._backends.cpu import targets
from rnnc._backends.cpu.backend import Cpu
from rnnc._backends.cpu.codegen import llvm
from rnnc._importers.pytorch import importer
from rnnc._reference import interpret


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


class Cells(nn.ModuleList):
    def forward(self, x, states, history):
        for cell, state in zip(self, states):
            x = cell(x, state)
            x = x + state
        return x + history.sum(0)


def test_a_deep_model_settles_the_axes_of_all_its_states_in_one_run(monkeypatch):
    runs, call = [], importer._Importer._called
    monkeypatch.setattr(importer._Importer, "_called", lambda *args: runs.append(1) or call(*args))
    model = Cells(nn.GRUCell(4, 4) for _ in range(6)).requires_grad_(False)
    example = torch.randn(2, 4), [torch.randn(2, 4) for _ in model], torch.randn(2, 4)
    usual, count = imported(model, example), len(runs)
    monkeypatch.setattr("rnnc._importers.pytorch.restarts._MOST_WASTED", 0)
    program = imported(model, example)
    assert len(runs) - count <= 4 < count
    assert program.graph.input_types == usual.graph.input_types
    x, states, history = torch.randn(3, 4), [torch.randn(3, 4) for _ in model], torch.randn(5, 4)
    (y,) = interpret(program, *(z.numpy() for z in (x, *states, history)))
    assert_close(y, model(x, states, history))


def test_a_function_with_many_loops_hides_their_counters(monkeypatch):
    monkeypatch.setattr("rnnc._backends.cpu.codegen.emit._MOST_REDUCED_LOOPS", 1)
    model, x = nn.RNN(3, 5, 2, bidirectional=True).requires_grad_(False), torch.randn(7, 2, 3)
    program = imported(model, (x,))
    assert_close(rnnc.Engine(program, 1)(x)[0], model(x)[0])
    other = Cpu(targets.named("neon"))
    text = other.llvm_text(program, other.lowered(program, 1))
    assert 'asm ""' in text
    assert llvm.compile_object(text, other.target)


def test_a_stream_gives_its_state_the_sizes_of_the_example():
    def delayed(x, line):
        joined = torch.cat([line, x], 1)
        return x + line.sum(1, keepdim=True), joined[:, x.size(1) :]

    x = torch.randn(3, 9)
    engine = rnnc.compile(stateless(delayed), (x[:2], torch.randn(2, 4)), state={"x_1": "output_1"})
    stream, line = pickle.loads(pickle.dumps(engine)).stream(3), torch.zeros(3, 4)
    for chunk in x.split([2, 1, 5, 1], 1):
        expected, line = delayed(chunk, line)
        assert_close(stream(chunk), expected)
    assert_close(engine(x, x[:, :7])[1], delayed(x, x[:, :7])[1])  # a call may still have any size
    assert rnnc.verify(stateless(delayed), engine).ok
