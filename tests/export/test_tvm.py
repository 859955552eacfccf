"""Relax modules, in TVM's virtual machine."""

import json
import subprocess
import sys

import frameworks
import numpy as np
import pytest
import torch
from export import programs
from export.models import Reader
from export.support import assert_agrees, tvm_runner
from helpers import assert_close, program_of

import rnnc
from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._api import import_program
from rnnc._export import export_program
from rnnc._reference import interpret

tvm = frameworks.require("tvm")


def test_every_primitive_and_function_has_a_rule():
    from rnnc._exporters.tvm import elementwise, kernel, module  # noqa: F401

    # Composites are inlined, and a measure is written in Relax.
    assert set(kernel.RULES) == set(ops.PRIMITIVES) - {ops.Composite, ops.Measure}
    for name, function in ops.FUNCTIONS.items():
        assert all(callable(elementwise.function(name, dtype)) for dtype in function.accepts)


@pytest.mark.parametrize("function", programs.FUNCTIONS)
def test_programs_agree_with_the_interpreter(function, tmp_path):
    program = programs.program(function)
    assert_agrees(tvm_runner(program, tmp_path)[0], program)


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_agree_with_the_interpreter(seed, tmp_path):
    program, sizes = programs.random_program(seed)
    assert_agrees(tvm_runner(program, tmp_path)[0], program, sizes, tolerance=1e-4)


def test_a_library_runs_without_rnnc_and_agrees_with_pytorch(tmp_path):
    model = Reader().eval()
    export_program(import_program(model, (torch.randn(2, 1, 8, 20),)), tmp_path / "reader.so", "tvm", {})
    images = [torch.randn(1, 1, 8, 9), torch.randn(3, 1, 8, 41)]
    np.savez(tmp_path / "images.npz", *(image.numpy() for image in images))
    script = """if True:
        import sys, numpy, tvm
        sys.modules["rnnc"] = None
        main = tvm.relax.VirtualMachine(tvm.runtime.load_module("./reader.so"), tvm.cpu())["main"]
        images = numpy.load("images.npz").values()
        numpy.savez("scores.npz", *(main(tvm.runtime.tensor(x)).numpy() for x in images))
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with np.load(tmp_path / "scores.npz") as scores:
        for got, image in zip(scores.values(), images, strict=True):
            assert_close(got, model(image).detach())


def test_a_fused_product_makes_no_variance_negative(tmp_path):
    program = program_of(lambda x: t.mean(x * x, 0) - t.mean(x, 0) * t.mean(x, 0), programs.X)
    export_program(
        program,
        tmp_path / "x.so",
        "tvm",
        {"target": {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}},
    )
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "x.so")), tvm.cpu())["main"]
    x = np.random.default_rng(0).normal(size=(1, 50, 4)).astype("f4")
    assert not main(tvm.runtime.tensor(x)).numpy().any()


def test_bad_sizes_and_ids_are_refused(tmp_path):
    def function(x, n):
        t.check_range(n, 0, x.shape[0], "length")
        return t.scan(lambda state, items: ([state[0] + items[0]], []), [x[2]], [x])[0]

    run, _ = tvm_runner(programs.program(function), tmp_path)
    x = np.ones((3, 1, 4), "f4")
    assert_close(run(x, np.array([3]))[0], np.full((1, 4), 4.0))
    with pytest.raises(ValueError, match="length out of range"):
        run(x, np.array([4]))
    with pytest.raises(ValueError, match="the model needs"):
        run(x[:2], np.array([1]))
    with pytest.raises((ValueError, RuntimeError), match=r"shape\[0\]"):
        run(x, np.array([1, 1]))


def test_a_stream_feeds_all_its_state_back(tmp_path):
    program = program_of(programs.strided_stream, programs.X)
    run, module = tvm_runner(program, tmp_path, stream=True)
    inputs = {
        x.name: (x.ty.dtype.dtype, [getattr(n, "name", None) or int(n) for n in x.ty.shape.values])
        for x in module["main"].params
    }
    inputs = {name: (str(dtype), shape) for name, (dtype, shape) in inputs.items()}
    x = np.random.default_rng(0).normal(size=(20, 3, 4)).astype("f4")
    outputs, pairs = (json.loads(module.attrs[key]) for key in ("rnnc.outputs", "rnnc.state"))
    assert_close(programs.run_in_chunks(run, inputs, outputs, pairs, x), interpret(program, x)[0])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.py", {}, "must end in .so"),
        ("model.json", {"target": "llvm"}, "not compiled"),
        ("model.so", {"target": "abacus"}, "is no TVM target"),
        ("model.so", {"target": '{"kind": "cuda", "arch": "sm_80"}'}, "no GPU threads"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(name, options, message, tmp_path):
    with pytest.raises(rnnc.RnncError, match=message):
        export_program(program_of(t.tanh, programs.X), tmp_path / name, "tvm", options)
    assert not list(tmp_path.iterdir())
