"""What most tests share."""

import numpy as np

from rnnc import _trace as t
from rnnc._backends import Settings, build
from rnnc._backends.cpu import targets
from rnnc._backends.cpu.backend import Cpu
from rnnc._ir.dims import symbol
from rnnc._ir.program import Branch, Port, Program
from rnnc._ir.types import FLOAT, TensorType


def tensor_type(*shape, dtype=FLOAT):
    """Text stands for a symbolic size."""
    return TensorType(dtype, tuple(symbol(size) if isinstance(size, str) else size for size in shape))


def program_of(function, *types, hints=None):
    """Traces a function that gives a tensor or a sequence of them. Ports are x0, x1, ... and y0, y1, ..."""

    def listed(*inputs):
        result = function(*inputs)
        return [result] if isinstance(result, t.Tensor) else list(result)

    graph, guards = t.trace(listed, types, hints)
    inputs = tuple(Port(f"x{i}", x.dtype.value) for i, x in enumerate(graph.input_types))
    outputs = tuple(Port(f"y{i}", y.dtype.value) for i, y in enumerate(graph.output_types))
    arguments = Branch("dict", tuple(range(len(inputs))), tuple(port.name for port in inputs))
    results = 0 if len(outputs) == 1 else Branch("tuple", tuple(range(len(outputs))))
    return Program(graph, guards, inputs, outputs, arguments, results)


def executable_of(program, threads=None, target=None, checksum=None, in_place=None):
    return build(Cpu(target or targets.host()), program, Settings(threads, in_place or {}), checksum)


def assert_close(got, expected, tolerance=2e-5):
    """Floats agree to `tolerance` of the largest finite magnitude; all else agrees exactly."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)
