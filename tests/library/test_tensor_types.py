"""The public tensor functions on float64, and casts to NumPy's narrow types."""

import numpy as np
import pytest
import torch
from helpers import program_of, tensor_type
from torch.nn import functional as F

from rnnc import tensor
from rnnc._reference import interpret

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(2, 4, 6)), RANDOM.uniform(0.5, 1, size=(6, 4, 2))
ROW, CHANNELS = W[:, 0, 0], W[0, :, 0]


def run(function):
    return interpret(program_of(function, tensor_type("batch", 4, 6, dtype=tensor.float64)), X)[0]


CASES = {
    "conv": (tensor.conv, F.conv1d, [W, ROW]),
    "layer_norm": (tensor.layer_norm, lambda x, *p: F.layer_norm(x, [6], *p), [ROW, ROW]),
    "group_norm": (lambda x, w: tensor.group_norm(x, 2, w), lambda x, w: F.group_norm(x, 2, w), [CHANNELS]),
    "batch_norm": (tensor.batch_norm, F.batch_norm, [CHANNELS] * 4),
    "einsum": (lambda *x: tensor.einsum("bct,t", *x), lambda *x: torch.einsum("bct,t", *x), [ROW]),
    "stack": (lambda x, w: tensor.stack([x[0, 0], w]), lambda x, w: torch.stack([x[0, 0], w]), [ROW]),
}


@pytest.mark.parametrize(("ours", "theirs", "arrays"), CASES.values(), ids=CASES)
def test_arrays_keep_their_digits_beside_doubles(ours, theirs, arrays):
    expected = theirs(*map(torch.from_numpy, [X, *arrays]))
    np.testing.assert_allclose(run(lambda x: ours(x, *arrays)), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.int16])
def test_a_cast_to_a_narrow_type_rounds_or_wraps(dtype):
    for cast in (tensor.asarray, tensor.Tensor.astype):
        got = run(lambda x, cast=cast: cast(x * 20_000, dtype))
        np.testing.assert_array_equal(got, (X * 20_000).astype(dtype))
