"""ONNX files, in ONNX Runtime."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from export import programs
from export.programs import X, cell, weight
from export.support import assert_agrees, assert_streams, declared, kinds, metadata, onnx_runner
from helpers import program_of, tensor_type

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._export import export_program
from rnnc._exporters.onnx import Dialect, elementwise, to_model, writer
from rnnc._exporters.preparation import interface
from rnnc._ir.program import Port
from rnnc._library.activations import _BY_NAME

SIGMOID, TANH = ("sigmoid",), ("tanh",)
PARAMETERS = {
    "affine": (0.4, 0.1), "leaky_relu": (0.3,), "thresholded_relu": (0.2,), "scaled_tanh": (0.8, 1.3),
    "hard_sigmoid": (0.3, 0.4), "elu": (0.7,),
}  # fmt: skip


def checked(program, **options):
    model = to_model(program, Dialect())
    assert_agrees(onnx_runner(model), program, **options)
    return kinds(model.graph)


def test_every_primitive_and_function_has_a_rule():
    assert set(writer.RULES) == set(ops.PRIMITIVES)
    assert set(elementwise.FUNCTIONS) == set(ops.FUNCTIONS)


def test_the_shared_programs_use_every_primitive():
    used = {
        type(node.op) for function in programs.FUNCTIONS for node in programs.program(function).graph.walk()
    }
    assert used == set(ops.PRIMITIVES)


@pytest.mark.parametrize("function", programs.FUNCTIONS)
def test_programs_agree_with_the_interpreter(function):
    checked(programs.program(function))


@pytest.mark.parametrize("seed", range(120))
def test_random_graphs_agree_with_the_interpreter(seed):
    program, sizes = programs.random_program(seed)
    checked(program, sizes=sizes, tolerance=1e-4)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "node"),
    [
        ("lstm", {}, "LSTM"),
        ("lstm", {"peepholes": True, "coupled": True}, "LSTM"),
        ("lstm", {"coupled": True, "activations": [("hard_sigmoid", 0.2, 0.4), TANH, TANH]}, "Scan"),
        ("lstm", {"clip": 0.4}, "Scan"),
        ("lstm", {"cell_clip": 0.3}, "Scan"),
        ("lstm", {"projection": True}, "Scan"),
        ("gru", {"reset_after": True}, "GRU"),
        ("gru", {"reset_after": False}, "GRU"),
        ("gru", {"reset_after": True, "clip": 0.4}, "GRU"),
        ("gru", {"reset_after": False, "clip": 0.4}, "GRU"),
        ("rnn", {"activation": ("relu",), "clip": 0.8}, "RNN"),
    ],
)
def test_a_cell_is_a_node_where_that_means_the_same(kind, options, node, has_lengths, reverse):
    program = programs.program(
        lambda x, n: cell(kind, x, n if has_lengths else None, reverse=reverse, **options)
    )
    counts = checked(program)
    assert {name: counts[name] for name in ("LSTM", "GRU", "RNN", "Scan", "Loop") if counts[name]} == {
        node: 1
    }


@pytest.mark.parametrize("name", _BY_NAME)
def test_activations_keep_their_parameters_in_every_place(name):
    chosen, other = (name, *PARAMETERS.get(name, ())), ("hard_sigmoid", 0.15, 0.45)

    def function(x, n):
        lstms = ([chosen, other, TANH], [SIGMOID, chosen, other], [other, TANH, chosen])
        grus = ([chosen, other], [other, chosen])
        return [
            *(cell("lstm", x * 0.2, activations=each)[0] for each in lstms),
            *(cell("gru", x * 0.2, reset_after=True, activations=each)[0] for each in grus),
            cell("rnn", x * 0.2, activation=chosen)[0],
        ]

    assert not checked(programs.program(function), sizes=[{"T": 3, "B": 2}])["Scan"]


@pytest.mark.parametrize(
    ("mask", "node"),
    [
        (lambda steps, n: t.transpose(t.arange(steps) < t.expand_dims(n * 2 - 1, 1)), "GRU"),
        (lambda steps, n: t.expand_dims(t.arange(steps), 1) <= n, "GRU"),
        (lambda steps, n: t.expand_dims(t.arange(steps), 1) >= n, "Scan"),
        (lambda steps, n: t.expand_dims(t.remainder(t.arange(steps), 3), 1) < n, "Scan"),
        (lambda steps, n: t.arange(n.shape[0]) < t.expand_dims(t.arange(steps), 1), "Scan"),
    ],
)
@pytest.mark.parametrize("steps", ["T", 7])
def test_only_a_mask_of_first_steps_becomes_lengths(mask, node, steps):
    def function(x, n):
        return cell("gru", x, reset_after=True, reverse=True, mask=mask(x.shape[0], n))

    program = program_of(function, tensor_type(steps, "B", 4), programs.COUNTS)
    assert checked(program, sizes=[{"T": 7, "B": 5}])[node] == 1


def test_layers_leave_as_their_own_nodes():
    counts = kinds(to_model(programs.program(programs.layers), Dialect()).graph)
    # Beside each MaxPool, an AveragePool finds the windows that hold a NaN.
    wanted = {"Conv": 2, "ConvTranspose": 2, "MaxPool": 2, "AveragePool": 4, "LayerNormalization": 2}
    assert {name: counts[name] for name in wanted} == wanted
    assert counts["Softmax"] == counts["LogSoftmax"] == 1


def test_ports_keep_their_types_and_declare_their_shapes(tmp_path):
    program = program_of(lambda x, n: [x[1:] @ weight(4, 2), n + 1, n], X, programs.COUNTS)
    program = replace(
        program,
        inputs=(Port("constant_2", "float32"), Port("n", "uint8")),
        outputs=(Port("y", "float32"), Port("next", "int32"), Port("n", "uint8")),
    )
    export_program(program, tmp_path / "model.onnx", "onnx", {})
    model = onnx.load(tmp_path / "model.onnx")
    assert [port.name for port in model.graph.output] == ["y", "next", "n_out"]
    assert declared(model.graph.input) == {"constant_2": ("f4", ["T", "B", 4]), "n": ("u1", ["B"])}
    assert declared(model.graph.output)["y"] == ("f4", ["T - 1", "B", 2])
    _, following, same = onnx_runner(model)(np.ones((3, 1, 4), "f4"), np.array([255], "u1"))
    assert (following.dtype, following.tolist(), same.dtype) == ("i4", [256], "u1")


@pytest.mark.parametrize("function", [programs.strided_stream, programs.pooled_stream])
def test_a_stream_feeds_all_its_state_back(function):
    program = program_of(function, X)
    model = to_model(interface(program, True), Dialect())
    assert_streams(onnx_runner(model), model, program)


def test_guards_are_recorded():
    model = to_model(program_of(programs.strided_stream, X), Dialect())
    assert "T >= 3" in metadata(model, "rnnc.requires")
    assert not kinds(model.graph)["If"]  # the guard shows that the LSTM has a step to run
