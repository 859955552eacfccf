"""Files from the first release still give their answers. If one fails, fix the reader, not the file."""

import dataclasses

import numpy as np
import onnxruntime
import pytest
import safetensors
from archive import kept
from helpers import assert_close

import rnnc
from rnnc import _archive
from rnnc._archive.schema import RECORDS
from rnnc._ops import PRIMITIVES, Composite, Elementwise, Reduce, Scan, Scatter
from rnnc._reference import interpret

FIELDS = {
    "Broadcast": "shape",
    "Check": "low high what",
    "Composite": "name operands attributes body",
    "Concat": "axis",
    "Cond": "then otherwise",
    "Constant": "array",
    "Contract": "batch depth",
    "Elementwise": "function",
    "Iota": "count",
    "Measure": "size limit",
    "Pad": "before after value",
    "Reduce": "function axes",
    "Reshape": "shape",
    "Scan": "body length constants carries reverse early_exit",
    "Scatter": "combine",
    "Size": "size",
    "Slice": "axis start count step",
    "Take": "axis",
    "Transpose": "order",
    "Window": "axis size stride dilation",
    "Branch": "kind children keys",
    "Fixed": "value",
    "Guard": "left right exact reason",
    "Port": "name dtype squeezed",
    "Program": "graph guards inputs outputs arguments results state pins chosen precision",
}
FUNCTIONS = """add sub mul div max min neg abs sqrt floor ceil round exp expm1 log log1p tanh
    sigmoid erf sin cos atan eq ne lt le and or xor not select to_float to_int"""
COMPOSITES = """conv conv_transpose gru layer_norm log_softmax lstm pool rnn softmax
    padded_lookup stop_gradient with_gradient"""


@pytest.mark.parametrize("name", kept.FILES)
def test_a_file_gives_its_answers(name):
    engine = rnnc.load(kept.FILES[name])
    assert engine.precision == (name if name in ("float16", "int8") else "float32")
    for inputs, expected in kept.runs(name):
        got, exact = engine.run(inputs), interpret(engine._program, *inputs.values())
        assert list(got) == list(expected)
        for y, reference, wanted in zip(got.values(), exact, expected.values()):
            assert_close(reference.reshape(wanted.shape), wanted, 5e-6)
            assert_close(y, wanted, 0.02 if name == "int8" else 2e-5)  # int8 rounds the inputs too


def test_the_files_hold_all_that_the_first_version_has():
    """A composite that the library no longer builds the same way is read under another name."""
    ops = [node.op for path in kept.FILES.values() for node in _archive.read(path).graph.walk()]

    def used(kind, field):
        return {getattr(op, field) for op in ops if isinstance(op, kind)}

    assert {type(op).__name__ for op in ops} == FIELDS.keys() & {kind.__name__ for kind in PRIMITIVES}
    assert used(Elementwise, "function") == set(FUNCTIONS.split())
    assert used(Composite, "name") == {*COMPOSITES.split(), "cell"}
    assert (
        used(Scatter, "combine") == {"set", *used(Reduce, "function")} == {"set", "add", "mul", "max", "min"}
    )
    assert used(Scan, "reverse") == used(Scan, "early_exit") == {False, True}


@pytest.mark.parametrize("name", FIELDS)
def test_fields_keep_their_names_and_new_ones_are_left_out_by_default(name):
    fields = {field.name: field for field in dataclasses.fields(RECORDS[name])}
    old = set(FIELDS[name].split())
    assert old <= set(fields)
    assert all(fields[new].default is None for new in set(fields) - old)


def test_arguments_and_results_nest_as_they_did():
    engine, (inputs, expected) = rnnc.load(kept.FILES["sizes"]), kept.runs("sizes")[1]
    results = engine(inputs["x"], crop=1)
    wide, squeezed = expected.values()
    assert_close(results["wide"], wide)
    assert_close(results["more"][0], squeezed)
    assert (squeezed.ndim, results["more"][1]) == (1, None)
    with pytest.raises(rnnc.InputError, match="compiled in as 1"):
        engine(inputs["x"], crop=2)


def test_a_state_is_fed_back_and_a_pin_is_kept():
    engine, (inputs, expected) = rnnc.load(kept.FILES["state"]), kept.runs("state")[0]
    stream = engine.stream(batch=2)
    stream.state = {"h": inputs["h"]}
    chunks = [stream.run({"x": chunk})["y"] for chunk in np.split(inputs["x"], [1, 4])]
    assert_close(np.concatenate(chunks), expected["y"])
    assert_close(stream.state["h"], expected["h_out"])
    assert_close(engine.run({**inputs, "gain": 1.5})["y"], expected["y"])


def test_causal_layers_stream():
    inputs, expected = kept.runs("causal")[0]
    stream = rnnc.load(kept.FILES["causal"]).stream(batch=2)
    chunks = [stream(chunk) for chunk in np.split(inputs["x"], [3, 4, 9], 1)]
    assert_close(np.concatenate(chunks, 1), *expected.values())


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("causal", {"Conv", "AveragePool", "RNN", "LogSoftmax"}),
        ("peepholes", {"LSTM"}),
        ("state", {"GRU"}),
    ],
)
def test_layers_are_exported_as_layers(name, nodes, tmp_path):
    model = rnnc.export(rnnc.load(kept.FILES[name]), tmp_path / "model.onnx")
    assert [node for node in nodes if f'op_type: "{node}"' not in str(model)] == []
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for inputs, expected in kept.runs(name):
        for got, wanted in zip(session.run(None, inputs), expected.values(), strict=True):
            assert_close(got, wanted)


def test_safetensors_opens_the_file():
    with safetensors.safe_open(kept.FILES["lstm"], "numpy") as file:
        assert list(file.metadata()) == ["rnnc"]
        assert file.keys()
