"""Each pass keeps the interpreter's answers, and does what it is there for."""

import numpy as np
import pytest
from compiler.graphs import random_function
from compiler.native import assert_matches, inputs_for, weights
from helpers import assert_close, executable_of, program_of, tensor_type

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._backends.cpu import lowering, targets
from rnnc._backends.cpu.loops import ir
from rnnc._backends.cpu.lowering import lower
from rnnc._backends.cpu.passes.pipeline import optimise
from rnnc._ir import dims
from rnnc._ir.program import Program
from rnnc._library import convolution, norms, recurrent
from rnnc._passes.precision import round_weights
from rnnc._reference import interpret
from rnnc._schedule.steps import Define, Kernel, Product, Repeat, walk

SIZES = {"T": 9, "B": 3, "H": 7, "W": 10}
SEQUENCE = tensor_type("T", "B", 20)


def optimised(function, *types, inputs=None):
    program = program_of(function, *types)
    graph = optimise(program)
    arrays = inputs or inputs_for(program, SIZES)
    rewritten = Program(**{**vars(program), "graph": graph})
    for got, expected in zip(interpret(rewritten, *arrays), interpret(program, *arrays), strict=True):
        assert_close(got, expected, 2e-6)
    return graph


def all_of(graph, kind):
    return [node for node in graph.walk() if isinstance(node.op, kind)]


def functions(graph):
    return sorted(node.op.function for node in all_of(graph, ops.Elementwise))


def lstm(x, hidden=32, seed=0, **options):
    shapes = (x.shape[2], 4 * hidden), (hidden, 4 * hidden), (4 * hidden,)
    state = t.zeros([x.shape[1], hidden])
    return recurrent.lstm(x, state, state, *(t.as_tensor(weights(*s, seed=seed)) for s in shapes), **options)


def conv(x, outputs, groups=1, taps=3):
    weight = t.as_tensor(weights(outputs, x.shape[1] // groups, taps, taps))
    layout = {"strides": [1, 1], "padding": [(taps // 2, taps // 2), (taps - 2, 0)], "dilations": [1, 1]}
    return convolution.conv(x, weight, t.as_tensor(weights(outputs)), groups=groups, **layout)


def module_of(graph):
    return lower(graph, (), targets.named("avx2").machine, 1)


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_random_graphs_keep_their_answers(seed):
    optimised(random_function(seed), tensor_type("T", "B", 6), tensor_type("B", 6))


@pytest.mark.parametrize(("shape", "additions"), [((5,), 1), ((), 2), ((1,), 2), ((5, 1), 2)])
def test_merged_products_add_their_biases_at_once(shape, additions):
    def model(x):
        return t.tanh(x @ weights(20, 7) + weights(7)), t.tanh(weights(*shape) + x @ weights(20, 5))

    assert functions(optimised(model, tensor_type("B", 5, 20))).count("add") == additions


def test_a_cell_of_one_product_per_gate_becomes_two_products():
    def model(x):
        def step(state, items):
            r, z, n = (items[0] @ weights(20, 8, seed=g) + state[0] @ weights(8, 8, seed=g) for g in range(3))
            return [t.sigmoid(r) * t.tanh(n) + t.sigmoid(z)], []

        return t.scan(step, [t.zeros([x.shape[1], 8])], [x])[0]

    (scan,) = all_of(optimised(model, SEQUENCE), ops.Scan)
    assert [node.inputs[1].type.shape for node in all_of(scan.op.prologue, ops.Contract)] == [(20, 24)]
    assert [node.inputs[1].type.shape for node in all_of(scan.op.body, ops.Contract)] == [(8, 24)]


@pytest.mark.parametrize(("features", "products"), [(1, 1), (2, 1), (3, 2)])
def test_a_product_of_a_feature_or_two_becomes_elementwise(features, products):
    def model(x):
        def step(state, items):
            return [t.tanh(items[0] @ weights(features, 8) + state[0] @ weights(8, 8))], []

        return t.scan(step, [t.zeros([x.shape[1], 8])], [x])[0]

    assert len(all_of(optimised(model, tensor_type("T", "B", features)), ops.Contract)) == products


def test_the_input_half_of_a_joined_product_is_hoisted():
    def model(x):
        def step(state, items):
            return [t.tanh(t.concatenate([items[0], state[0]], 1) @ weights(28, 8))], []

        return t.scan(step, [t.zeros([x.shape[1], 8])], [x])[0]

    (scan,) = all_of(optimised(model, SEQUENCE), ops.Scan)
    assert [node.inputs[1].type.shape for node in all_of(scan.op.body, ops.Contract)] == [(8, 8)]


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_wide_projection_is_computed_once(is_shared):
    def model(x):
        q, k = t.split(x @ weights(20, 128), [64, 64])
        k = k / t.sum(k * k, -1, keepdims=True) if is_shared else k
        return t.scan(
            lambda state, items: ([state[0] * items[0] + items[1]], []), [t.zeros(q.shape[1:]) + 1], [q, k]
        )[0]

    graph = optimised(model, SEQUENCE)
    (product,) = all_of(graph, ops.Contract)
    assert (product in graph.nodes) == is_shared


def test_work_on_constants_leaves_the_loop():
    def model(x):
        return t.scan(lambda s, items: ([s[0] * t.tanh(x[0] @ weights(20, 20)) + items[0]], []), [x[1]], [x])[
            0
        ]

    (scan,) = all_of(optimised(model, SEQUENCE), ops.Scan)
    assert functions(scan.op.body) == ["add", "mul"]


@pytest.mark.parametrize("groups", [1, 6])
def test_a_batch_norm_disappears_into_the_convolution(groups):
    def model(x):
        statistics = [t.as_tensor(abs(weights(6, seed=seed)) + 0.5) for seed in range(4)]
        return norms.batch_norm(conv(x, 6, groups), *statistics, 1e-5)

    graph = optimised(model, tensor_type("B", 6, "H", "W"))
    assert functions(graph) == (["add"] if groups == 1 else ["add", "mul"])


def test_a_factor_is_not_folded_into_a_product_that_is_used_elsewhere():
    def model(x):
        y = x @ weights(20, 5)
        return y * weights(5), y

    assert len(all_of(optimised(model, SEQUENCE), ops.Contract)) == 1


def test_only_the_step_that_is_kept_goes_through_the_head():
    (product,) = all_of(optimised(lambda x: t.tanh(x @ weights(20, 5) + 1)[-1], SEQUENCE), ops.Contract)
    assert product.outputs[0].type.shape[0] == 1


def test_a_scan_drops_what_nothing_reads():
    def model(x):
        finals, _ = t.scan(lambda s, i: ([s[0] + i[0], t.exp(s[1])], [t.sin(s[0])]), [x[0], x[0]], [x])
        return finals[0]

    assert functions(optimised(model, SEQUENCE)) == ["add"]


def test_an_embedding_replaces_the_input_projection():
    def model(ids):
        return lstm(t.transpose(t.take(t.as_tensor(weights(50, 20)), ids), [1, 0, 2]))

    ids = np.random.default_rng(0).integers(-50, 50, (3, 9))
    graph = optimised(model, tensor_type("B", "T", dtype=t.INT), inputs=[ids])
    assert [node.inputs[1].type.shape for node in all_of(graph, ops.Contract)] == [(32, 128)]


@pytest.mark.parametrize(("columns", "products"), [(80, 0), (81, 1)])
def test_a_large_embedding_grows_at_most_fourfold(columns, products):
    def model(ids):
        return t.take(t.as_tensor(weights(14_000, 20)), ids) @ weights(20, columns)

    graph = optimised(model, tensor_type("T", dtype=t.INT), inputs=[np.array([3, 13_999])])
    assert len(all_of(graph, ops.Contract)) == products


def test_a_masked_scan_skips_finished_rows():
    graph = optimised(lambda x, mask: lstm(x, mask=mask), SEQUENCE, tensor_type("T", "B", dtype=t.BOOL))
    assert sum(node.op.running is not None for node in all_of(graph, ops.Scan)) == 1


def test_each_step_counts_the_rows_that_it_multiplies(monkeypatch):
    schedule = []
    monkeypatch.setattr(lowering, "drop_unread_stores", lambda block, _: schedule.extend(block))
    module_of(optimised(lambda x, mask: lstm(x, mask=mask), SEQUENCE, tensor_type("T", "B", dtype=t.BOOL)))
    *_, step = (loop.body for loop in walk(schedule) if isinstance(loop, Repeat))
    (product,) = (part for part in step if isinstance(part, Kernel) and isinstance(part.total, Product))
    assert product.shape[0] in [part.symbol for part in step if isinstance(part, Define)]


@pytest.mark.parametrize(("between", "sortings"), [(lambda y: y, 1), (lambda y: y[:, ::-1], 2)])
def test_rows_stay_sorted_from_layer_to_layer(between, sortings):
    def model(x, mask):
        both = [lstm(x, seed=seed, mask=mask, reverse=bool(seed))[0] for seed in range(2)]
        return lstm(between(t.concatenate(both, 2)), seed=2, mask=mask)

    mask = np.arange(9)[:, None] < [4, 9, 6]
    graph = optimised(model, SEQUENCE, tensor_type("T", "B", dtype=t.BOOL), inputs=[weights(9, 3, 20), mask])
    widths = [node.outputs[0].type.shape[2:] for node in all_of(graph, ops.Take)]
    assert widths.count((20,)) + widths.count((64,)) == sortings


@pytest.mark.parametrize("threads", [1, 4])
def test_ragged_rows_in_any_order(threads):
    def model(x, lengths):
        mask = recurrent.length_mask(lengths, x.shape[0])
        return *lstm(x, mask=mask), *lstm(x, seed=1, mask=mask, reverse=True)

    executable = executable_of(program_of(model, SEQUENCE, tensor_type("B", dtype=t.INT)), threads)
    generator = np.random.default_rng(0)
    for steps, rows in [(1, 1), (30, 2), (50, 9), (12, 40)]:
        assert_matches(executable, [weights(steps, rows, 20), generator.integers(0, steps + 1, rows)])


@pytest.mark.parametrize("taps", [3, 5])
def test_winograd_keeps_float32_accuracy_at_every_remainder(taps):
    program = program_of(lambda x: conv(x, 48, taps=taps), tensor_type("B", 64, "H", "W"))
    assert all_of(optimise(program), ops.Contract)[-1].inputs[1].type.shape == (6, 6, 64, 48)
    executable = executable_of(program, 1)
    for shape in [(1, 64, 1, 2), (2, 64, 4, 5), (1, 64, 6, 8), (3, 64, 11, 18)]:
        assert_matches(executable, [abs(weights(*shape))], 5e-6)


@pytest.mark.parametrize(("channels", "taps"), [(24, 3), (64, 5)])
def test_int8_keeps_the_convolutions_on_which_winograd_gains_less(channels, taps):
    program = program_of(lambda x: conv(t.tanh(x), 48, taps=taps), tensor_type("B", channels, "H", "W"))
    assert len(all_of(optimise(program), ops.Contract)) == 2
    (product,) = all_of(optimise(round_weights(program, "int8")), ops.Contract)
    assert product.op.precision == "int8"


def test_a_step_of_an_lstm_is_one_product_and_one_map():
    def innermost(body):
        loops = [statement for statement in body if isinstance(statement, ir.For)]
        return innermost(loops[0].body) if loops else body

    body = innermost(module_of(optimise(program_of(lstm, SEQUENCE))).entry.body)
    assert [statement.function.kind for statement in body if isinstance(statement, ir.Call)] == [
        "product",
        "map",
    ]


def test_a_deep_stack_holds_two_layers_of_activations_at_most():
    def model(x):
        for layer in range(5):
            x = t.concatenate([lstm(x, seed=layer, reverse=reverse)[0] for reverse in (False, True)], 2)
        return x

    workspace = module_of(optimise(program_of(model, SEQUENCE))).workspace
    layer_bytes = 1000 * 30 * 64 * 4
    assert dims.evaluate(workspace, {"T": 1000, "B": 30}) < 2.02 * layer_bytes
