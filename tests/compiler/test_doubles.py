"""float64 in native code, and the functions of two floats that must be exact."""

import mpmath
import numpy as np
import pytest
import torch
from compiler.native import check
from helpers import executable_of, program_of, tensor_type

from rnnc import _trace as t
from rnnc._backends.cpu import targets
from rnnc._library import activations, convolution, indexing, recurrent
from rnnc._trace.tensor import apply

TARGETS = list(dict.fromkeys([targets.runnable_names()[0], targets.runnable_names()[-1]]))
SPECIAL = [0, 1, 0.5, 2, 3, np.inf, np.nan]

# Each function in many digits, and the units in the last place that docs/native.md promises.
REFERENCES = {
    "atan": (mpmath.atan, 2),
    "cos": (mpmath.cos, 3),
    "erf": (mpmath.erf, 3),
    "erfc": (lambda x: mpmath.erfc(max(min(x, 30), -30)), 5),
    "exp": (lambda x: mpmath.exp(max(min(x, 800), -800)), 2),
    "expm1": (lambda x: mpmath.expm1(max(min(x, 800), -800)), 2),
    "log": (lambda x: mpmath.log(x) if x > 0 else mpmath.nan, 1),
    "log1p": (lambda x: mpmath.log1p(x) if x > -1 else mpmath.nan, 1),
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-max(min(x, 800), -800))), 3),
    "sin": (mpmath.sin, 3),
    "tanh": (mpmath.tanh, 3),
}


def native(function, *arrays, target=None):
    types = [tensor_type("n", dtype=t.DOUBLE if x.dtype == np.float64 else t.FLOAT) for x in arrays]
    executable = executable_of(program_of(function, *types), 1, target and targets.named(target))
    return executable.run(list(arrays))[0]


def both_signs(*parts):
    x = np.concatenate(parts)
    return np.concatenate([x, -x])


def units_off(got, exact):
    with np.errstate(all="ignore"):
        return np.abs(got - exact) / np.spacing(np.abs(exact).astype(got.dtype))


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == got]), np.signbit(expected[got == got]))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", REFERENCES)
def test_functions_of_doubles_are_right_to_their_last_places(function, target):
    generator = np.random.default_rng(0)
    ranges = [generator.uniform(0, end, 150) for end in (1, 3, 30, 750, 2e10)]
    x = both_signs(*ranges, 10 ** generator.uniform(-300, 308, 300), np.arange(1, 50) * np.pi / 2)
    reference, most = REFERENCES[function]
    with mpmath.workprec(120):
        exact = np.array([float(reference(mpmath.mpf(value))) for value in x])
    got = native(lambda x: apply(function, x), x, target=target)
    is_normal = np.isfinite(exact) & (np.abs(exact) >= np.finfo(float).tiny)
    assert units_off(got, exact)[is_normal].max() <= most
    np.testing.assert_allclose(got[~is_normal], exact[~is_normal], rtol=0, atol=np.finfo(float).tiny)

    ends = both_signs([0, np.inf, np.nan])
    assert_same(
        native(lambda x: apply(function, x), ends, target=target),
        getattr(torch, function)(torch.tensor(ends)).numpy(),
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_are_exact(dtype, target):
    generator, decades = np.random.default_rng(1), np.log10(np.finfo(dtype).max) - 9
    sizes = both_signs(SPECIAL, 10 ** generator.uniform(-decades, decades, 40), generator.uniform(0, 1e9, 20))
    a, b = (x.ravel().astype(dtype) for x in np.meshgrid(sizes, sizes))
    with np.errstate(all="ignore"):
        assert_same(native(t.fmod, a, b, target=target), np.fmod(a, b))
        np.testing.assert_array_equal(native(t.remainder, a, b, target=target), np.remainder(a, b))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "most"), [(np.float32, 1), (np.float64, 16)])
def test_powers_are_exact_where_they_can_be(dtype, most, target):
    generator = np.random.default_rng(2)
    bases = both_signs(SPECIAL, [10, 10000, 1.0001], 10 ** generator.uniform(-8, 8, 30))
    exponents = both_signs(SPECIAL, np.arange(4, 24), generator.uniform(0, 30, 30))
    a, b = (x.ravel().astype(dtype) for x in np.meshgrid(bases, exponents))
    got = native(t.power, a, b, target=target)
    with np.errstate(all="ignore"):
        exact = np.power(a.astype(np.longdouble), b).astype(dtype)
    is_normal = np.isfinite(exact) & (np.abs(exact) >= np.finfo(dtype).tiny)
    assert units_off(got, exact)[is_normal].max() <= most
    np.testing.assert_allclose(got[~is_normal], exact[~is_normal], rtol=0, atol=np.finfo(dtype).tiny)
    is_whole = (a == np.rint(a)) & (b == np.rint(b)) & (b >= 0) & (np.abs(exact) < 2**53)
    assert_same(got[is_whole], exact[is_whole])


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_casts_to_half_floats_round_as_pytorch_does(name):
    every = np.arange(0, 0x7F800000, 0x1000, dtype=np.int32)  # with each tie, of either type
    x = both_signs(*((every + step).view(np.float32) for step in (0, 1, 0xFFF)), np.float32(SPECIAL))
    x = x[~((np.abs(x) < np.finfo(np.float32).tiny) & (x != 0))]
    expected = torch.tensor(x).to(getattr(torch, name)).float().numpy()
    assert_same(native(lambda x: t.rounded_to(x, name), x), expected)
    (folded,) = program_of(lambda: t.rounded_to(t.as_tensor(x), name)).graph.nodes
    assert_same(folded.op.array, expected)


def doubles(*shape, seed=0):
    return t.typed_constant(np.random.default_rng([seed, *shape]).normal(size=shape) / np.sqrt(shape[0]))


def double_type(*shape):
    return tensor_type(*shape, dtype=t.DOUBLE)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("target", TARGETS)
def test_a_recurrent_model_runs_in_double(target, threads):
    def model(x, h):
        y, *_ = recurrent.gru(
            x,
            h,
            doubles(21, 3 * 70),
            doubles(70, 3 * 70),
            doubles(3 * 70),
            doubles(3 * 70, seed=1),
            reset_after=True,
        )
        scores = activations.softmax(t.transpose(y, [1, 0, 2]) @ t.transpose(y, [1, 2, 0]) * 0.1)
        return y, indexing.cumsum(scores, 1), t.mean(y @ doubles(70, 9), 0)

    sizes = [{"time": 1, "batch": 1}, {"time": 7, "batch": 3}, {"time": 30, "batch": 11}]
    types = double_type("time", "batch", 21), double_type("batch", 70)
    check(model, *types, sizes=sizes, threads=threads, target=targets.named(target), tolerance=1e-13)


def test_a_wide_convolution_runs_in_double():
    def model(x):
        geometry = {"strides": [1, 1], "padding": [(1, 1)] * 2, "dilations": [1, 1], "groups": 1}
        return convolution.conv(x, doubles(33, 32, 3, 3), doubles(33), **geometry) * 0.1 + 0.3

    check(model, double_type("batch", 32, 5, 6), sizes=[{"batch": 2}], tolerance=1e-13)


def test_numbers_keep_their_digits_beside_a_double_and_make_none_themselves():
    x = np.array([1.0, 3.0])
    assert_same(native(lambda x: 0.1 / x + np.array(0.3) % x, x), 0.1 / x + 0.3 % x)
    assert native(lambda x: x * np.array(0.1), x.astype("f4")).dtype == np.float32
