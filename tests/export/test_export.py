"""`rnnc.export` and `rnnc export`."""

import sys

import numpy as np
import onnx
import pytest
import torch
from export.models import Tagger, tagger_inputs
from export.support import declared, kinds, onnx_runner
from helpers import assert_close
from product.models import gru_inputs, gru_model, gru_outputs

import rnnc
from rnnc._api import import_program
from rnnc._cli import main
from rnnc._export import export_program
from rnnc._exporters.tensorrt import library
from rnnc._reference import interpret


@pytest.fixture(scope="module")
def engine():
    return rnnc.compile(gru_model())


def exit_code(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def test_a_packed_pytorch_model_leaves_as_one_lstm(tmp_path):
    source = Tagger().eval()
    model = export_program(import_program(source, tagger_inputs(3, 5)), tmp_path / "model.onnx", "onnx", {})
    assert model == onnx.load(tmp_path / "model.onnx")
    assert (kinds(model.graph)["LSTM"], kinds(model.graph)["Scan"]) == (1, 0)
    ids, lengths, state = tagger_inputs(2, 9, 4)
    with torch.no_grad():
        wanted = source(ids, lengths, state)
    results = onnx_runner(model)(*(x.numpy() for x in (ids, lengths, *state)))
    for got, y in zip(results, [wanted["y"], *wanted["state"]], strict=True):
        assert_close(got, y)


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_an_engine_of_lower_precision_leaves_with_its_rounded_weights(precision, tmp_path):
    torch.manual_seed(0)
    x = torch.randn(5, 2, 96)
    source = torch.nn.GRU(96, 96).eval()
    program = import_program(source, (x,), precision=precision)
    y = onnx_runner(export_program(program, tmp_path / "model.onnx", "onnx", {}))(x.numpy())[0]
    assert_close(y, interpret(program, x)[0])
    assert 5e-5 < abs(y - source(x)[0].detach().numpy()).max() < 0.05


def test_cells_from_nn_leave_with_a_mask_that_has_holes(tmp_path):
    class Masked(rnnc.nn.Model):
        def __init__(self):
            super().__init__()
            odd = rnnc.nn.LSTMCell(6, peepholes=True, projection=3, cell_clip=0.3, gate_clip=0.6)
            self.cell = rnnc.nn.BidirectionalCell(odd, rnnc.nn.LayerNormLSTMCell(5))

        def forward(self, x, mask):
            return self.cell.unroll(x, mask=mask, layout="TNC")

    generator = np.random.default_rng(0)
    example, other = ((generator.random((*n, 4), "f4"), generator.random(n) < 0.6) for n in [(5, 2), (9, 3)])
    program = import_program(Masked(), example)
    model = export_program(program, tmp_path / "model.onnx", "onnx", {})
    assert kinds(model.graph)["Scan"] == 2
    for got, wanted in zip(onnx_runner(model)(*other), interpret(program, *other), strict=True):
        assert_close(got, wanted)


def test_the_command_exports_an_engine_file_and_the_export_compiles_again(engine, tmp_path, capsys):
    engine.save(tmp_path / "gru.rnnc")
    assert exit_code("export", tmp_path / "gru.rnnc", "-o", tmp_path / "whole.onnx") == 0
    assert "whole.onnx" in capsys.readouterr().out
    results = rnnc.compile(tmp_path / "whole.onnx").run(gru_inputs())
    for got, wanted in zip(results.values(), gru_outputs(gru_inputs()).values(), strict=True):
        assert_close(got, wanted)

    assert exit_code("export", tmp_path / "gru.rnnc", "-o", tmp_path / "step.onnx", "--stream") == 0
    assert len(declared(onnx.load(tmp_path / "step.onnx").graph.input)) > len(engine.inputs)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--to", "coreml"], "is no target"),
        (["--workspace", "9"], "no option --workspace"),
        (["--time-axis", "0"], "add --stream"),
        (["--to", "tensorrt", "--size", "time=a"], "--size gives"),
        (["--to", "tensorrt", "--size", "depth=1,2,3"], "names 'depth'"),
    ],
)
def test_the_command_explains_mistakes(flags, message, tmp_path, capsys):
    onnx.save(gru_model(), tmp_path / "gru.onnx")
    assert exit_code("export", tmp_path / "gru.onnx", "-o", tmp_path / "out", *flags) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_command_never_replaces_its_model(tmp_path, capsys):
    onnx.save(gru_model(), tmp_path / "gru.onnx")
    assert exit_code("export", tmp_path / "gru.onnx", "-o", tmp_path / "gru.onnx") == 1
    assert onnx.load(tmp_path / "gru.onnx") == gru_model()


def test_bad_arguments_are_refused(engine, tmp_path):
    with pytest.raises(rnnc.InputError, match=r"call rnnc\.compile first"):
        rnnc.export(gru_model(), tmp_path / "model.onnx")
    with pytest.raises(rnnc.InputError, match="no option opset=; its options are stream=,"):
        rnnc.export(engine, tmp_path / "model.onnx", opset=11)
    with pytest.raises(rnnc.InputError, match="True or False"):
        rnnc.export(engine, tmp_path / "model.onnx", stream="no")
    with pytest.raises(rnnc.FormatError, match="cannot write"):
        rnnc.export(engine, tmp_path / "missing" / "model.onnx")


@pytest.mark.parametrize("target", ["tensorrt", "tvm"])
def test_a_missing_package_names_its_extra_and_the_old_file_stays(target, engine, tmp_path, monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx", "tvm"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(library, "_opened", library.Library)
    path = tmp_path / ("model.so" if target == "tvm" else "model.plan")
    path.write_text("old")
    with pytest.raises(rnnc.UnsupportedError, match=rf"rnnc\[{target}\]"):
        rnnc.export(engine, path, to=target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
