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


def assert_close(got, expected, tolerance=2e-5, terms=None):
    """Each float agrees to `tolerance` of its own magnitude, or of the usual one if that is larger.

    All else agrees exactly. A sum that cancels keeps the rounding error of its terms, so an element's own
    magnitude is not enough. Give the size of those `terms` where most elements are such sums.
    """
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
        return
    magnitudes = np.abs(np.where(np.isfinite(expected), expected, 0), dtype="f8")
    scale = np.maximum(magnitudes, terms or usual_magnitude(magnitudes))
    np.testing.assert_allclose(got / scale, expected / scale, rtol=0, atol=tolerance)


def usual_magnitude(magnitudes):
    """For normal noise, about the largest. Outliers cannot raise it unless three in four are such."""
    present = magnitudes[magnitudes > 0]
    return min(present.max(), 16 * np.quantile(present, 0.25, method="lower")) if present.size else 1.0
