"""Making small ONNX models, and comparing engines with ONNX Runtime."""

import io
import os
import warnings

import numpy as np
import onnx
import onnxruntime
from helpers import assert_close
from onnx import numpy_helper, parser

import rnnc
from rnnc._api import import_program
from rnnc._reference import interpret

ALL_NATIVE = os.environ.get("RNNC_ALL_NATIVE") == "1"  # compile even what is usually interpreted

_RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (scale * _RANDOM.normal(size=shape)).astype(np.float32)


def model_of(text, opset=17, **weights):
    """A graph, and any functions after it, in ONNX's text format."""
    opsets = f'["" : {opset}, "com.microsoft" : 1, "local" : 1]'
    model = parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> main {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()
    )
    return model


def runtime_results(model, inputs, optimise=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, inputs)


def assert_agrees(model, *runs, tolerance=2e-5, **options):
    """Compiles once, and compares each run, a dict of inputs, with ONNX Runtime. Gives the engine."""
    engine = rnnc.compile(model, threads=1, **options)
    for inputs in runs:
        expected = runtime_results(model, {**inputs, **options.get("pin", {})})
        _compare(engine.run(inputs).values(), expected, tolerance)
    return engine


def interpreted(program, inputs):
    """What the engine's `run` would give, from the interpreter."""
    results = interpret(program, *(inputs[port.name] for port in program.inputs))
    with np.errstate(over="ignore"):
        return [y.astype(port.dtype) for port, y in zip(program.outputs, results)]


def assert_imports(model, *runs, **options):
    """As `assert_agrees`, for graphs whose kernels other tests compile: it saves generating code."""
    if ALL_NATIVE:
        return assert_agrees(model, *runs, **options)._program
    program = import_program(model, **options)
    for inputs in runs:
        _compare(interpreted(program, inputs), runtime_results(model, {**inputs, **options.get("pin", {})}))
    return program


def _compare(results, expected, tolerance=2e-5):
    for got, wanted in zip(results, expected, strict=True):
        assert got.dtype == (np.float32 if wanted.dtype == np.float16 else wanted.dtype)
        assert_close(got, wanted, tolerance)


def exported(module, arguments, axes=None, dynamo=False, opset=None):
    """A PyTorch module as ONNX, with inputs x0, x1, ... `axes` gives {position: name} for each argument."""
    import torch

    names = [f"x{index}" for index in range(len(arguments))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            # A dispatch that an earlier export cached makes the next one freeze the length, or fail.
            for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
                op._dispatch_cache.clear()
            shapes = axes and [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes]
            return torch.onnx.export(
                module, arguments, input_names=names, dynamic_shapes=shapes, verbose=False
            ).model_proto
        file = io.BytesIO()
        dynamic = dict(zip(names, axes or ()))
        torch.onnx.export(
            module,
            arguments,
            file,
            input_names=names,
            dynamic_axes=dynamic,
            opset_version=opset,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())
