"""Holds native code to PyTorch element by element, types included."""

import math

import numpy as np
import torch
from torch_helpers import stateless

import rnnc
from rnnc._importers.pytorch.trees import leaves

FLOATS = [torch.float32, torch.float64]
_TOLERANCES = {np.dtype("float32"): 1e-5, np.dtype("float64"): 1e-12}


def assert_same(got, expected, *, rtol=None, atol=0.0, name=""):
    expected = expected.float() if expected.dtype in (torch.float16, torch.bfloat16) else expected
    got, expected = np.asarray(got), expected.numpy()
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected, name)
        return
    least = 100 * float(np.finfo(expected.dtype).tiny)  # native code flushes denormals
    rtol = _TOLERANCES[expected.dtype] if rtol is None else rtol
    np.testing.assert_allclose(got, expected, rtol, max(atol, least), err_msg=name)


def assert_model(model, runs, *, options=None, **tolerances):
    """Compiles on the first run's arguments, and checks every run. Gives the engine."""
    engine = rnnc.compile(model.eval(), runs[0], threads=1, **(options or {}))
    for arguments in runs:
        with torch.no_grad():
            expected = leaves(model(*arguments))
        for index, (a, b) in enumerate(zip(leaves(engine(*arguments)), expected, strict=True)):
            assert_same(a, b, name=f"result {index} on {[list(x.shape) for x in arguments]}", **tolerances)
    return engine


def assert_exact(function, runs, **settings):
    return assert_model(stateless(function), runs, **settings)


def edges(dtype):
    """Zeros, neighbours of 1, tails, huge and tiny values, infinities and NaN."""
    eps = torch.finfo(dtype).eps
    sizes = [0, 1e-30, 1e-20, 1e-7, 1e-4, 0.1, 0.5, 1 - eps, 1, 1 + eps, 1.0001, 2.5, 3, 6, 9, 20.5, 80, 1e3]
    sizes = [float(size) for size in (*sizes, 1e7, 1e20, 1e30, math.inf)]
    return torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=dtype)
