"""NaN, infinities, tails, long sums and float64, in every target."""

import math

import numpy as np
import pytest
import torch
from compiler.native import inputs_for
from export import programs
from export.programs import cell, weight
from export.support import TARGETS, WIDE_TARGETS, assert_agrees, kinds, onnx_runner, runner
from helpers import assert_close, program_of, tensor_type
from torch.utils._pytree import tree_leaves

import rnnc
from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._api import import_program
from rnnc._exporters.onnx import Dialect, to_model
from rnnc._library import convolution, indexing, pooling, special
from rnnc._reference import interpret
from rnnc._trace.tensor import apply

every_target = pytest.mark.parametrize("target", TARGETS)
wide_targets = pytest.mark.parametrize("target", WIDE_TARGETS)
HARD, RELU, TANH = ("hard_sigmoid", 0.3, 0.4), ("relu",), ("tanh",)


def edges(dtype):
    """Every decade of the type with both signs, a fine grid near 0, and the special values."""
    top = math.log10(np.finfo(dtype).max) - 2
    decades = 10 ** np.linspace(-top, top, 400)
    special = [0, 0.5, 1, -1, 2.5, 65519.9, 65520, 2.0**63, -(2.0**63), np.inf, -np.inf, np.nan]
    return np.concatenate([decades, -decades, np.linspace(-30, 30, 1201) + 1e-3, special]).astype(dtype)


def assert_functions_agree(target, dtype, tolerance, folder):
    names = [name for name, function in ops.FUNCTIONS.items() if dtype in function.accepts]
    names = [name for name in names if name not in ("select", "to_double")]
    type = tensor_type("N", dtype=dtype)
    program = program_of(lambda *xs: [apply(n, *xs[: ops.FUNCTIONS[n].arity]) for n in names], type, type)
    a, run = edges(dtype.numpy), runner(target, program, folder)
    for b in (np.random.default_rng(0).permutation(a), np.full_like(a, 2 * np.pi), np.full_like(a, np.nan)):
        for name, got in zip(names, run(a, b), strict=True):
            function = ops.FUNCTIONS[name]
            with np.errstate(all="ignore"):
                wanted = function.reference(*(x.astype("f8") for x in (a, b)[: function.arity]))
                wanted = wanted.astype(got.dtype)
            if got.dtype.kind != "f" or name.startswith("round") or name == "fmod":
                np.testing.assert_array_equal(got, wanted, name)
            else:  # next to a root, a sine is only as exact as its largest value
                floor = np.where(abs(a) > 1, tolerance, 0) * (name in ("sin", "cos")) + np.finfo(a.dtype).tiny
                close = np.isclose(got, wanted, tolerance, floor, equal_nan=True)
                assert close.all(), (name, a[~close], b[~close], got[~close], wanted[~close])


@every_target
def test_each_function_is_right_over_the_whole_of_float32(target, tmp_path):
    assert_functions_agree(target, t.FLOAT, 2e-6, tmp_path)


@wide_targets
def test_each_function_is_right_over_the_whole_of_float64(target, tmp_path):
    assert_functions_agree(target, t.DOUBLE, 1e-14, tmp_path)


def extremes(x, n):
    image, plain = t.transpose(x, [1, 2, 0]), {"strides": [2], "padding": [(1, 1)], "dilations": [1]}
    features = convolution.conv(image, weight(16, 4, 1), weight(16), **plain)
    return [
        *(t.reduce(name, x, axes) for name in ("max", "min") for axes in ([0], [2], [0, 1, 2])),
        *(t.scatter(t.flip(x, 0), n, x[: n.shape[0]], name) for name in ("max", "min")),
        *(pooling.pool("max", y, [3], **plain) for y in (image, t.relu(image), t.relu(features))),
        pooling.pool("max", image, [3], ceil_mode=True, **plain),
        t.relu(x @ weight(4, 3) + weight(3)),
        t.clip(x, -0.5, 0.5),
        t.sign(x),
        indexing.argmax(x, 0),
        indexing.cumsum(x, 0),
    ]


@every_target
@pytest.mark.parametrize("function", [extremes, programs.layers, programs.structure, programs.control])
def test_nan_and_infinity_go_where_they_go_in_the_engine(function, target, tmp_path):
    program = programs.program(function)
    run = runner(target, program, tmp_path)
    for place, value in [
        ((0, 0, 0), np.nan),
        ((2, 1, 3), np.nan),
        ((-1, -1, -1), np.nan),
        ((..., 1), -np.inf),
    ]:
        x, n = inputs_for(program, {"T": 11, "B": 3})[0], np.array([1, 4, 1])
        x[place] = value
        for got, wanted in zip(run(x, n), interpret(program, x, n), strict=True):
            assert_close(got, wanted)


@every_target
@pytest.mark.parametrize("reverse", [False, True])
def test_cells_keep_nan_in_its_row_and_ignore_the_padding(reverse, target, tmp_path):
    def function(x, n):
        return [
            *cell("lstm", x, n, reverse=reverse),
            *cell("lstm", x, n, reverse=reverse, activations=[HARD, HARD, RELU]),
            *cell("gru", x, n, reverse=reverse, reset_after=True, clip=0.7),
            *cell("gru", x, reverse=reverse, reset_after=False, activations=[HARD, RELU]),
            *cell("rnn", x, n, reverse=reverse, activation=RELU),
            *cell("rnn", x, reverse=reverse, activation=("thresholded_relu", 0.1)),
        ]

    program = programs.program(function)
    x, n = inputs_for(program, {"T": 7, "B": 5})[0], np.array([7, 5, 3, 0, 6])
    x[3, 1, 2] = x[4:, 2] = x[1:, 3] = x[0, 4, 0] = np.nan
    for got, wanted in zip(runner(target, program, tmp_path)(x, n), interpret(program, x, n), strict=True):
        assert_close(got, wanted)
    counts = kinds(to_model(program, Dialect()).graph)
    assert [counts[name] for name in ("LSTM", "GRU", "RNN", "Scan")] == [2, 2, 2, 0]


@every_target
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_cells_treat_infinities_and_bad_states_as_pytorch_does(kind, target, tmp_path):
    torch.manual_seed(0)
    model = getattr(torch.nn, kind)(24, 5, num_layers=2).eval().requires_grad_(False)
    x, h = torch.randn(6, 4, 24), torch.randn(2, 4, 5)
    state = (h, torch.randn_like(h)) if kind == "LSTM" else h
    run = runner(target, import_program(model, (x, state)), tmp_path)
    x[2, 0], x[3, 1, 7], h[1, 2, 0] = -np.inf, np.inf, np.nan  # the logarithm of silence, and one overflow
    inputs, wanted = tree_leaves((x, state)), tree_leaves(model(x, state))
    for got, y in zip(run(*(each.numpy() for each in inputs)), wanted, strict=True):
        assert_close(got, y)


def test_a_recurrent_export_that_is_compiled_again_still_streams():
    torch.manual_seed(0)
    model, x = torch.nn.LSTM(4, 5).eval().requires_grad_(False), torch.randn(9, 2, 4)
    stream = rnnc.compile(to_model(import_program(model, (x,)), Dialect())).stream(batch=2)
    assert_close(torch.cat([stream(chunk)[0] for chunk in x.split(4)]), model(x)[0])


@every_target
def test_a_sigmoid_in_a_loop_has_its_tail_unless_it_is_a_gate(target, tmp_path):
    def step(state, items):
        total = state[0] * t.sigmoid(state[0]) + t.log(t.sigmoid(items[0] * 10 - 40))
        return [total], [total]

    program = program_of(lambda x, n: t.scan(step, [x[0]], [x])[1], programs.X, programs.COUNTS)
    assert_agrees(runner(target, program, tmp_path), program)
    assert kinds(to_model(program, Dialect()).graph)["Sigmoid"] == 1


@every_target
def test_a_denormal_reaches_its_logarithm(target, tmp_path):
    program = program_of(lambda x: t.log(x + 1e-45), tensor_type("N"))
    x = np.array([0, 1, 0, 1], "f4")
    assert_close(runner(target, program, tmp_path)(x)[0], (torch.tensor(x) + 1e-45).log())


@every_target
def test_integers_keep_all_their_digits(target, tmp_path):
    def function(a, b):
        folds = [t.reduce(name, a, axis) for name in ("add", "mul", "max", "min") for axis in (0, None)]
        scattered = [t.scatter(a, [1, 1, 0], b, name) for name in ("add", "max")]
        return [*folds, *scattered, indexing.cumsum(a, 0), t.trunc_divide(a, b), t.remainder(a, b), a // b]

    type = tensor_type(3, "N", dtype=t.INT)
    program = program_of(function, type, type)
    a = np.array([[2**60 + 1, -(2**63), 7], [3, 2**53 + 1, -7], [-(2**31) - 5, 2**32 + 1, 5]])
    b = np.array([[3, -1, -2], [0, 2**24 + 1, 2], [-(2**40), -1, 0]])
    for got, wanted in zip(runner(target, program, tmp_path)(a, b), interpret(program, a, b), strict=True):
        assert_close(got, wanted)


@wide_targets
def test_sums_of_a_million_steps_are_as_accurate_as_pytorch(target, tmp_path):
    class Sums(torch.nn.Module):
        def forward(self, x):
            pooled = torch.nn.functional.avg_pool1d(x.T, 100_000)
            return x.sum(0), x.T.mean(1), x.var(0), x.cumsum(0), pooled

    x = torch.rand(10**6, 3, generator=torch.Generator().manual_seed(0)) * 0.01 + 0.1
    run = runner(target, import_program(Sums().eval(), (x[:200_001],)), tmp_path)
    for got, wanted in zip(run(x.numpy()), Sums()(x.double()), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=5e-7)


@pytest.mark.parametrize("options", [{}, {"exclusive": True, "reverse": True}])
def test_a_running_sum_in_tensorrt_is_compensated(options, tmp_path):
    program = program_of(lambda x: indexing.cumsum(x, 0, **options), tensor_type("T", 2))
    x = np.full((600, 2), 0.1, "f4")
    np.testing.assert_allclose(
        runner("tensorrt", program, tmp_path)(x)[0], interpret(program, x)[0], rtol=1.2e-7
    )


@every_target
def test_what_rnnc_works_out_in_float64_is_rounded_once(target, tmp_path):
    def function(x, powers):
        steps = t.in_double(lambda x: (x * 0.1 + 7.3) / 0.7 - x / 7, x)
        return [steps, special.log2(powers[0]), special.log10(powers[1])]

    program = program_of(function, tensor_type("N"), tensor_type(2, "M"))
    x, exponents = np.arange(-2000, 2000, dtype="f4"), np.arange(-30.0, 30)
    powers = np.append([2**exponents, 10**exponents], [[0, -1, np.inf]] * 2, 1).astype("f4")
    steps, *logarithms = runner(target, program, tmp_path)(x, powers)
    np.testing.assert_array_equal(steps, np.full_like(x, 73 / 7))
    np.testing.assert_array_equal(logarithms, [[*exponents, -np.inf, np.nan, np.inf]] * 2)


@wide_targets
@pytest.mark.parametrize("function", [f for f in programs.FUNCTIONS if f is not programs.functions])
def test_programs_keep_the_digits_of_float64(function, target, tmp_path):
    program = program_of(function, tensor_type("T", "B", 4, dtype=t.DOUBLE), programs.COUNTS)
    assert_agrees(runner(target, program, tmp_path), program, tolerance=1e-13)


@wide_targets
def test_no_runtime_rounds_a_float64_constant(target, tmp_path):
    def function(x):
        product = x @ t.cast(weight(4, 4), t.DOUBLE)
        return [
            t.tanh(x * (1 + 1e-10)),
            t.tanh(x / (1 + 1e-10)),
            t.log(x * 0 + 1e-60),
            t.tanh(product * 0.1),
            (x / 0.3) @ t.transpose(x),
            t.tanh(t.cast(t.cast(x, t.FLOAT), t.DOUBLE)) - t.tanh(x),
            t.pad(x, [(1, 0), (0, 0)], 0.1),
            t.tanh(x[0, 0] * (1 + 1e-10)),
            t.log(x[0, 0] * 0 + 1e-60),
        ]

    program = program_of(function, tensor_type("T", 4, dtype=t.DOUBLE))
    (x,) = inputs_for(program, {"T": 5})
    for got, wanted in zip(runner(target, program, tmp_path)(x), interpret(program, x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-13, atol=1e-15)


def test_threads_lose_no_update_of_a_scatter():
    program = program_of(lambda n: t.scatter(t.zeros([2, 8]), n, 1.0, "add"), programs.COUNTS)
    run = onnx_runner(to_model(program, Dialect()), threads=4)
    assert all((run(np.zeros(200_000, np.int64))[0][0] == 200_000).all() for _ in range(5))
