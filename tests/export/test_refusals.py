"""A call that the engine refuses fails in an export, or gives nothing that could be taken for a result."""

from dataclasses import replace

import frameworks
import numpy as np
import onnx
import pytest
from export import programs
from export.programs import cell, weight
from export.support import TARGETS, declared, onnx_runner, runner
from helpers import assert_close, program_of, tensor_type
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import rnnc
from rnnc import _trace as t
from rnnc._export import export_program
from rnnc._exporters.onnx import Dialect, to_model
from rnnc._exporters.preparation import interface
from rnnc._ir.program import Port
from rnnc._reference import interpret

every_target = pytest.mark.parametrize("target", TARGETS)
X = np.random.default_rng(0).normal(size=(5, 2, 4)).astype("f4")


def lookup(n):
    return t.take(weight(6, 4), n, wrap=False, what="id")


def in_a_loop(x, n):
    def step(state, items):
        return [state[0] + lookup(n * t.cast(items[0] == 3, t.INT))], []

    return t.scan(step, [x[0]], [t.arange(x.shape[0])])[0]


def in_a_branch_of_a_loop(x, n):
    def step(state, items):
        return t.cond(items[0] == 1, lambda: [state[0] + lookup(n)], lambda: state), []

    return t.scan(step, [x[0]], [t.arange(x.shape[0])])[0]


def unused(x, n):
    t.check_range(n, 0, x.shape[0], "length")
    return x


CHECKED = {
    "lookup": lambda x, n: lookup(n),
    "scatter": lambda x, n: t.scatter(x, n * 2 - 6, x[0, 0], "add"),
    "lstm": lambda x, n: cell("lstm", x, n),
    "scanned cell": lambda x, n: cell("lstm", x, n, projection=True),
    "loop": in_a_loop,
    "branch": lambda x, n: t.cond(x[0, 0, 0] < 9, lambda: [lookup(n)], lambda: [x[0]]),
    "branch of a loop": in_a_branch_of_a_loop,
    "composite": lambda x, n: t.composite("table", lambda n: [lookup(n)], {"n": n}),
    "unused": unused,
    "integers": lambda x, n: t.sum(lookup(n) > 0, 1),
    "booleans": lambda x, n: lookup(n) < 9,
}


def assert_refuses(target, run, *arrays):
    if target != "tensorrt":
        with pytest.raises((Fail, InvalidArgument, ValueError, RuntimeError)):
            run(*arrays)
        return
    for y in run(*arrays):
        assert_close(y, np.full_like(y, {"f": np.nan, "i": -(2**63), "b": False}[y.dtype.kind]))


def assert_accepts(run, program, *arrays):
    for got, wanted in zip(run(*arrays), interpret(program, *arrays), strict=True):
        assert_close(got, wanted)


@every_target
@pytest.mark.parametrize("name", CHECKED)
def test_a_value_out_of_range_is_refused(name, target, tmp_path):
    program = programs.program(CHECKED[name])
    run = runner(target, program, tmp_path)
    for bad in (-1, 6, 2**32 + 1):
        with pytest.raises(rnnc.InputError):
            interpret(program, X, [2, bad])
        assert_refuses(target, run, X, np.array([2, bad]))
    assert_accepts(run, program, X, np.array([5, 1]))


@every_target
def test_a_check_that_does_not_run_refuses_nothing(target, tmp_path):
    def function(x, n):
        def step(state, items):
            return [state[1] < 1, state[1] + 1, state[2] + lookup(state[1] * 5)], []

        stopped = t.scan(step, [True, 0, x[0, 0]], length=9, early_exit=True)[0]
        idle = t.scan(lambda state, _: ([state[0] + lookup(n)], []), [x[0]], [x[5:]])[0]
        return [*stopped, *idle, *t.cond(x[0, 0, 0] > 9, lambda: [lookup(n)], lambda: [x[0]])]

    program = programs.program(function)
    assert_accepts(runner(target, program, tmp_path), program, X, np.array([-9, 40]))


@every_target
def test_a_forbidden_size_is_refused(target, tmp_path):
    def function(x, n):
        t.require_at_least(4, x.shape[0], "the table of positions has 4 rows")
        longest = t.measure(t.max(n), 9, "longest")
        t.require_at_least(longest, 2, "the filter is 2 wide")
        return x * longest

    program = programs.program(function)
    run = runner(target, program, tmp_path)
    assert_accepts(run, program, X[:4], np.array([1, 2]))
    assert_refuses(target, run, X, np.array([1, 2]))
    assert_refuses(target, run, X[:4], np.array([1, 1]))


@pytest.mark.parametrize("target", ["onnx", "onnx unoptimised", "tvm"])  # TensorRT compares named axes itself
def test_united_axes_must_be_equal_even_where_they_would_broadcast(target, tmp_path):
    program = program_of(lambda a, b: a + b, *[tensor_type("T", "B", 4)] * 2)
    run = runner(target, program, tmp_path)
    assert_accepts(run, program, X, X)
    for a, b in ((X, X[:1]), (X[:, :1].copy(), X)):
        assert_refuses(target, run, a, b)


@pytest.mark.parametrize("target", ["onnx", "tvm"])
def test_the_maximum_of_no_steps_is_refused(target, tmp_path):
    assert_refuses(
        target, runner(target, program_of(lambda x: t.tanh(t.max(x, 0)), programs.X), tmp_path), X[:0]
    )


def test_the_error_of_onnx_runtime_states_the_rule():
    def function(x, n):
        with t.layer("embed"):
            return lookup(n)

    with pytest.raises(InvalidArgument, match="embed: each id must be from 0 to 5"):
        onnx_runner(to_model(programs.program(function), Dialect()))(X, np.array([1, -1]))


def test_a_runtime_that_clamps_positions_gives_nan():
    program = programs.program(lambda x, n: [lookup(n), n, n])
    program = replace(program, outputs=(Port("y", "float32"), Port("a", "int32"), Port("b", "uint8")))
    model = to_model(program, Dialect())
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "clamped"))
    for node in (node for node in model.graph.node if "must be" in node.name):
        node.input[1] = "clamped"
    y, a, b = onnx_runner(model)(X, np.array([1, -1]))
    assert np.isnan(y).all()
    assert (a.tolist(), b.tolist()) == ([-(2**31)] * 2, [255] * 2)


@every_target
def test_a_stream_refuses_a_bad_id(target, tmp_path):
    def function(ids):
        x = lookup(ids)
        return programs.recurrent.rnn(x, t.zeros([ids.shape[1], 3]), weight(4, 3), weight(3, 3))[0]

    program = interface(program_of(function, tensor_type("T", "B", dtype=t.INT)), True)
    run, state = runner(target, program, tmp_path), X[0, :, :3].copy()
    assert_accepts(run, program, np.array([[1, 5]]), state)
    assert_refuses(target, run, np.array([[1, -1]]), state)


def test_an_export_that_is_compiled_again_refuses_the_same():
    program = programs.program(
        lambda x, n: cell("gru", x[2] + t.max(x, 1, True) + lookup(n), n, reset_after=True)
    )
    engine = rnnc.compile(to_model(program, Dialect()), (X, np.array([1, 1])))
    assert_accepts(engine, program, X, np.array([5, 1]))
    for arrays in ((X, np.array([1, -1])), (X[:2], np.array([1, 1]))):
        with pytest.raises(rnnc.InputError):
            engine(*arrays)


def test_tensorrt_builds_every_kind_of_refusal(tmp_path):
    frameworks.require("tensorrt_rtx")

    def function(x, n):
        results = [CHECKED[name](x, n) for name in CHECKED]
        return [y for each in results for y in ([each] if isinstance(each, t.Tensor) else each)]

    for batch in (1, 4):
        options = {"package": "tensorrt_rtx", "shapes": {"B": (1, 1, batch)}}
        export_program(programs.program(function), tmp_path / "x", "tensorrt", options)
        assert (tmp_path / "x").read_bytes()[1:4] == b"trt"


def test_tensorrt_says_whether_it_accepts_where_an_output_is_boolean(tmp_path):
    from export.network import Network

    options = {"onnx": tmp_path / "model.onnx", "package": "tensorrt_rtx"}
    export_program(programs.program(lambda x, n: in_a_loop(x, n)[0] > 0), tmp_path / "x", "tensorrt", options)
    model = onnx.load(tmp_path / "model.onnx")
    assert list(declared(model.graph.output)) == ["y0", "accepted"]
    assert [Network(model)(X, np.array([1, n]))[1] for n in (5, 6)] == [True, False]
