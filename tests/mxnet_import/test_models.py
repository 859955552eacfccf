"""Whole models against MXNet."""

import json

import numpy as np
import pytest
from mxnet_runs import assert_same, imported, interpreted, runs

import rnnc
from rnnc._api import import_program
from rnnc._importers import custom
from rnnc._ops import Scan


def compiled(folder):
    return rnnc.compile(folder / "model-symbol.json", runs(folder)[0][0])


@pytest.mark.parametrize("name", ["cell stack", "valid length", "crnn", "foreach", "while and cond"])
def test_in_native_code(recorded, name):
    engine = compiled(recorded / name)
    for inputs, expected in runs(recorded / name):
        assert_same(engine.run(inputs).values(), expected)


@pytest.mark.parametrize("name", ["fused", "clipped", "clipped unevenly", "module", "language"])
def test_in_the_interpreter(recorded, name):
    program = imported(recorded / name)
    for inputs, expected in runs(recorded / name):
        assert_same(interpreted(program, inputs), expected)


def test_the_reverse_pass_starts_at_each_rows_last_real_step(recorded):
    """MXNet's CPU kernel cannot take lengths, so its answers are for each row alone."""
    engine = compiled(recorded / "fused lengths")
    for inputs, expected in runs(recorded / "fused lengths"):
        x, h, c, lengths = inputs.values()
        x[np.arange(len(x))[:, None] >= lengths] = np.nan
        assert_same(engine(x, h, c, lengths), expected)
    for bad in (-1, len(x) + 1, np.nan, np.inf):
        with pytest.raises(rnnc.InputError, match="length"):
            engine(x, h, c, np.full_like(lengths, bad))


def test_loops_become_scans(recorded):
    for name in ("foreach", "cell stack"):
        assert any(isinstance(node.op, Scan) for node in imported(recorded / name).graph.nodes)


def test_every_step_of_each_unrolled_direction_is_in_a_scan(recorded):
    program = imported(recorded / "two bilstms")
    assert [node.op.length for node in program.graph.nodes if isinstance(node.op, Scan)] == [8] * 4
    inputs, expected = runs(recorded / "two bilstms")[0]
    assert_same(interpreted(program, inputs), expected)


def test_an_unrolled_length_is_fixed_and_an_empty_row_has_no_last_step(recorded):
    program = imported(recorded / "valid length")
    assert program.graph.input_types[0].shape[1:] == (6, 4)
    inputs, _ = runs(recorded / "valid length")[0]
    with pytest.raises(rnnc.InputError, match="length"):
        interpreted(program, inputs | {"data1": np.array([0, 2, 3])})


def test_ids_streams_and_verify(recorded, mxnet_python, monkeypatch):
    path = recorded / "language/model-symbol.json"
    engine = rnnc.compile(path, shapes={"data": ("batch", "time")})
    inputs, expected = runs(path.parent)[1]
    ids = inputs["data"]
    assert_same([engine(ids + 0.5)], expected)
    integers = import_program(path, ids.astype(np.int32))
    assert integers.inputs[0].dtype == "int32"
    assert_same(interpreted(integers, inputs), expected)
    for bad in (-1, 9, np.nan, 1e30):
        with pytest.raises(rnnc.InputError, match="id"):
            engine(np.full((1, 2), bad, "f4"))
    stream = engine.stream(batch=2)
    assert_same([np.concatenate([stream(ids[:, :5]), stream(ids[:, 5:])], 1)], expected)

    monkeypatch.delenv("RNNC_MXNET_PYTHON", raising=False)
    with pytest.raises(rnnc.UnsupportedError, match="RNNC_MXNET_PYTHON"):
        rnnc.verify(path, engine)
    monkeypatch.setenv("RNNC_MXNET_PYTHON", str(mxnet_python))
    report = rnnc.verify(path, engine)
    assert report.ok, report


def test_verify_names_the_node_that_differs(recorded, mxnet_python, monkeypatch):
    monkeypatch.setenv("RNNC_MXNET_PYTHON", str(mxnet_python))
    monkeypatch.setitem(custom.registered, "mxnet:LogisticRegressionOutput", lambda x, label: -x)
    path, (inputs, _) = recorded / "loss heads/model-symbol.json", runs(recorded / "loss heads")[0]
    pin = {"logisticregressionoutput0_label": np.zeros((3, 7, 6))}
    engine = rnnc.compile(path, inputs, pin=pin, outputs=["logisticregressionoutput0", "softmaxoutput0"])
    report = rnnc.verify(path, engine, {"x": inputs["x"]})
    assert not report.ok
    assert report.divergence.layer == "logisticregressionoutput0"


def test_states_take_their_shapes_from_their_use(recorded):
    path = recorded / "given states/model-0007.params"
    program = import_program(path, shapes={"data": ("batch", None, None)})
    assert [str(size) for x in program.graph.input_types for size in x.shape[1:]] == ["4", "3", "5", "5"]
    inputs, expected = runs(path.parent)[1]
    assert_same(interpreted(program, inputs), expected)
    pinned = import_program(path, (inputs["data"],), pin={key: inputs[key] for key in ("init_h", "init_c")})
    assert_same(interpreted(pinned, inputs), expected)
    with pytest.raises(rnnc.InputError, match="example or shapes="):
        import_program(path)


def test_a_file_from_0_11_with_a_warpctc_head(recorded, tmp_path):
    folder = recorded / "module"
    graph = json.loads((folder / "model-symbol.json").read_text())
    graph["nodes"][-1].update(op="WarpCTC", attrs={"input_length": "6L", "label_length": "2"})
    for node in graph["nodes"]:
        node["op"] = {"elemwise_mul": "_mul", "elemwise_sub": "_sub"}.get(node["op"], node["op"])
        node["attr"] = {key: text.replace("True", "true") for key, text in node.pop("attrs", {}).items()}
    (tmp_path / "old-symbol.json").write_text(json.dumps(graph))
    (tmp_path / "old-0100.params").write_bytes((folder / "model-0007.params").read_bytes())
    inputs, expected = runs(folder)[0]
    example = inputs | {"softmax_label": np.zeros((3, 2))}
    program = import_program(tmp_path / "old-symbol.json", example)
    assert [port.name for port in program.inputs] == ["data"]
    assert_same(interpreted(program, inputs), expected)
    cut = import_program(tmp_path / "old-symbol.json", example, outputs=["logits", "logits_output"])
    powers = [np.exp(y) for y in interpreted(cut, inputs)]
    assert_same([y / y.sum(1, keepdims=True) for y in powers], expected * 2)
