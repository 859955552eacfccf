"""`verify` and `rnnc verify` against ONNX Runtime."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import rnnc
from rnnc._backends.cpu.executable import CpuExecutable
from rnnc._cli import main

TEXT = """
<ir_version: 8, opset_import: ["": 14]>
model (int64[time, batch] ids, int32[batch] lengths, float[1, batch, 4] h, float gain)
    => (float[time, 1, batch, 4] y, float[1, batch, 4] hn)
{
    x = Gather(table, ids)
    steps, hn = GRU<hidden_size = 4, direction = "DIRECTION">(x, w, r, b, LENGTHS, h)
    y = Mul(steps, gain)
}
"""


def build(direction="forward", lengths="lengths", swapped=False):
    model = onnx.parser.parse_model(TEXT.replace("DIRECTION", direction).replace("LENGTHS", lengths or '""'))
    random = np.random.default_rng(0)
    for name, shape in {"table": (9, 3), "w": (1, 12, 3), "r": (1, 12, 4), "b": (1, 24)}.items():
        array = random.normal(0, 0.5, shape).astype(np.float32)
        array = array[:, np.r_[4:8, 0:4, 8:12]] if swapped and name == "r" else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    for node, name in zip(model.graph.node, ["embed", "gru", "scale"]):
        node.name = name
    return model


def test_ids_lengths_and_pins_are_valid_after_loading(tmp_path):
    rnnc.compile(build(), pin={"gain": 3}).save(tmp_path / "a.rnnc")
    report = rnnc.verify(build(), rnnc.load(tmp_path / "a.rnnc"))
    assert report.ok
    assert {row.output for row in report.rows} == {"y", "hn"}
    assert len({row.shape for row in report.rows if row.output == "y"}) >= 7
    assert not any("refused" in note for note in report.notes)


def test_chosen_outputs_are_compared():
    report = rnnc.verify(build(), rnnc.compile(build(), outputs=["embed"]))
    assert report.ok
    assert {row.output for row in report.rows} == {"embed"}


def test_wired_state_is_streamed_for_long():
    options = {"state": {"h": "hn"}, "pin": {"gain": 2}}
    engine = rnnc.compile(build(), **options)
    report = rnnc.verify(build(), engine)
    assert report.ok
    assert report.rows[-1].shape == (300, 1, 3, 4)
    assert rnnc.verify(build(), engine, {"ids": [[1], [2]], "lengths": [2]}).ok


def test_swapped_gates():
    divergence = rnnc.verify(build(), rnnc.compile(build(swapped=True))).divergence
    assert (divergence.layer, divergence.step) == ("gru", 0)


def test_a_reverse_pass_that_reads_padding():
    report = rnnc.verify(build("reverse"), rnnc.compile(build("reverse", lengths=None)))
    assert not report.ok
    assert report.divergence.layer == "gru"


def test_a_fault_in_native_code_is_told_from_one_in_the_graph(monkeypatch):
    run = CpuExecutable.run

    def faulty(self, inputs, into=None):
        results = run(self, inputs, into)
        for y in (y for y in results if y.ndim == 4):
            y[2:] += 0.01
        return results

    monkeypatch.setattr(CpuExecutable, "run", faulty)
    divergence = rnnc.verify(build(), rnnc.compile(build())).divergence
    assert (divergence.layer, divergence.step) == ("gru", 2)
    assert "native code" in divergence.detail


def test_a_stream_that_loses_its_state_fails(monkeypatch):
    run = rnnc.Stream.run
    monkeypatch.setattr(rnnc.Stream, "run", lambda self, inputs: self.reset() or run(self, inputs))
    divergence = rnnc.verify(build(), rnnc.compile(build(), state={"h": "hn"})).divergence
    assert (divergence.run, divergence.step) == ("stream of 300 chunks", 1)


def test_another_model_or_no_runtime_is_refused(monkeypatch):
    engine, other = rnnc.compile(build()), build()
    other.graph.output.pop()
    with pytest.raises(rnnc.InputError, match="compiled from"):
        rnnc.verify(other, engine)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(rnnc.UnsupportedError, match="pip install onnxruntime"):
        rnnc.verify(build(), engine)


def command(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(["verify", *map(str, arguments)])
    return exit.value.code


def test_the_command(tmp_path, capsys):
    model, engine, inputs = tmp_path / "a.onnx", tmp_path / "a.rnnc", tmp_path / "a.npz"
    onnx.save(build(), model)
    np.savez(inputs, ids=[[1, 2], [3, 4], [5, 6]], lengths=[3, 2], h=np.ones((1, 2, 4)))
    assert command(model, "--pin", "gain=2", "--inputs", inputs) == 0
    assert "OK: " in capsys.readouterr().out
    rnnc.compile(build(swapped=True)).save(engine)
    assert command(model, engine, "--json") == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["divergence"]["layer"]) == (False, "gru")
    assert command(engine) == 1
    assert "source model first" in capsys.readouterr().err


def test_a_faulty_plugin_is_caught(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("rnnc._importers.custom.registered", {})
    onnx.save(build(), tmp_path / "a.onnx")
    (tmp_path / "plugin.py").write_text("import rnnc\nrnnc.converter('onnx:Mul')(lambda a, b: a + b)")
    assert command(tmp_path / "a.onnx", "--plugin", tmp_path / "plugin.py") == 1
    assert "layer 'scale'" in capsys.readouterr().out
