"""Scans whose state is a matrix or an image: tiles, layouts, and the work that stays in the step."""

import numpy as np
import pytest
from compiler.native import check, weights
from helpers import program_of, tensor_type

from rnnc import _trace as t
from rnnc._backends.cpu.backend import backend_named
from rnnc._backends.cpu.loops.printing import loop_lines
from rnnc._backends.cpu.passes.pipeline import optimise
from rnnc._ir import dims
from rnnc._library.convolution import conv
from rnnc._ops import Scan

SIZES = [{"T": 1, "B": 1}, {"T": 70, "B": 2}, {"T": 6, "B": 3}]


def is_tiled(executable):
    module = backend_named().lowered(executable.program, 1)
    return any("for $tile" in line for line in loop_lines(module.entry))


def selective_scan(channels, states, reverse):
    def model(x, h):
        dt, b, c = t.sigmoid(x[..., :channels]), x[..., -2 * states : -states], x[..., -states:]
        decays = t.exp(t.expand_dims(dt, -1) * -np.abs(weights(channels, states) * 9))
        drives = t.expand_dims(dt * x[..., :channels], -1) * t.expand_dims(b, 2)

        def step(state, items):
            h = items[0] * state[0] + items[1]
            return [h], [t.sum(h * t.expand_dims(items[2], 1), -1)]

        finals, stacks = t.scan(step, [h], [decays, drives, c], reverse=reverse)
        return *finals, *stacks

    return model, tensor_type("T", "B", channels + 2 * states), tensor_type("B", channels, states)


@pytest.mark.parametrize(
    ("channels", "states", "reverse", "threads"),
    [(512, 16, False, 1), (1024, 3, True, 3), (211, 20, False, 2)],
)
def test_a_selective_scan(channels, states, reverse, threads):
    assert is_tiled(check(*selective_scan(channels, states, reverse), sizes=SIZES, threads=threads))


@pytest.mark.parametrize("shape", [(512, 16), (512, 1), ("B", 512, 16)])
def test_a_tile_copies_its_part_of_an_input_that_lies_across_its_vectors(shape):
    def model(x, h, rates):
        def step(state, items):
            h = state[0] * t.sigmoid(rates * items[0]) + items[0]
            return [h], [t.sum(h, -1)]

        finals, stacks = t.scan(step, [h], [t.expand_dims(x, -1)])
        return t.transpose(finals[0], [2, 0, 1]), *finals, *stacks

    types = tensor_type("T", "B", 512), tensor_type("B", 512, 16), tensor_type(*shape)
    assert is_tiled(check(model, *types, sizes=SIZES[::2], threads=2))


def test_a_selective_scan_never_stores_its_expanded_inputs():
    workspace = backend_named().lowered(program_of(*selective_scan(512, 16, False)), 1).workspace
    assert dims.evaluate(workspace, {"T": 1000, "B": 1}) < 4 * 1000 * 512 * 4


@pytest.mark.parametrize(
    ("heads", "size", "reverse", "threads"), [(3, 64, False, 1), (1, 128, True, 3), (5, 23, True, 2)]
)
def test_a_matrix_state_whose_step_projects_its_input(heads, size, reverse, threads):
    def model(x, matrix, total):
        def step(state, items):
            parts = t.split(items[0] @ weights(7, 3 * heads * size), [heads * size] * 3)
            q, k, v = (t.reshape(part, [-1, heads, 1, size]) / np.sqrt(size) for part in parts)
            keep = t.reshape(t.sigmoid(items[0] @ weights(7, heads)), [-1, heads, 1, 1])
            matrix = state[0] * keep
            matrix = matrix + t.moveaxis(k, -1, -2) * (v - k @ matrix)
            return [matrix, state[1] * keep + v], [t.reshape(q @ matrix, [-1, heads * size])]

        finals, stacks = t.scan(step, [matrix, total], [x], reverse=reverse)
        return *finals, *stacks

    types = tensor_type("T", "B", 7), tensor_type("B", heads, size, size), tensor_type("B", heads, 1, size)
    assert is_tiled(check(model, *types, sizes=SIZES, threads=threads))


STEPS = {
    "the old state is read out": lambda a, b, x: ([a * 0.5 + x, b], [t.sum(a * b, -2)]),
    "states swap": lambda a, b, x: ([b, a * x], [t.max(a * x, -2)]),
    "states turn": lambda a, b, x: (
        [a * 0.6 - b * 0.8, a * 0.8 + b * 0.6 + x],
        [t.sum(a * 0.6 - b * 0.8, -2)],
    ),
    "the state is stacked": lambda a, b, x: ([a * 0.5 + x, b], [a * 0.5 + x, t.sum(a * 0.5 + x, -1)]),
    "a sum is the next state": lambda a, b, x: (
        [a * 0.5 + x, b * 0 + t.mean(a * 0.5 + x, -2, keepdims=True)],
        [],
    ),
    "the matrix is transposed": lambda a, b, x: ([t.moveaxis(a, -1, -2) * 0.5 + x, b], [t.sum(a, -1)]),
    "the decayed state is looked up": lambda a, b, x: (
        [a * t.tanh(x) + t.mean(a * t.tanh(x) * b, -2, keepdims=True), b],
        [t.sum(a * t.tanh(x), -2)],
    ),
    "the old state outlives its decay": lambda a, b, x: (
        [a * t.tanh(x) + t.mean(a * t.tanh(x), -2, keepdims=True) * a / 9, b],
        [],
    ),
    "a bonus is read out with the old state": lambda a, b, x: (
        [a * 0.5 + x * t.moveaxis(x, -1, -2), b * x],
        [t.sum(a + 2 * (x * t.moveaxis(x, -1, -2)), -2)],
    ),
    "rows of the state are looked up": lambda a, b, x: (
        [a - t.mean(a * x, -1, keepdims=True) @ x, b],
        [(a - t.mean(a * x, -1, keepdims=True) @ x) @ t.moveaxis(x, -1, -2)],
    ),
    "heads meet": lambda a, b, x: ([a * 0.5 + t.mean(b * x, 1, keepdims=True), a], [t.sum(a, (1, 2))]),
    "rows meet": lambda a, b, x: ([a * 0.5 + t.mean(b * x, 0, keepdims=True), a], [t.sum(a, 2)]),
}


@pytest.mark.parametrize("name", STEPS)
def test_only_what_never_meets_is_cut(name):
    def model(x, a, b):
        finals, stacks = t.scan(lambda state, items: STEPS[name](*state, *items), [a, b], [x])
        return *finals, *stacks

    state = tensor_type("B", 2, 64, 64)
    check(model, tensor_type("T", "B", 2, 1, 64), state, state, sizes=SIZES[::2], threads=2)


def test_a_stack_that_is_stored_by_the_first_of_two_maps_in_a_sum_is_waited_for():
    def model(k, v, a, b):
        def step(state, items):
            half = state[0] * 0.5 + items[0] * items[1]
            a, b = half * 0.7 + items[1] * items[1], state[1] * 0.6 + items[0] * items[0]
            return [a, b], [t.sum(a * b, -2), half]

        finals, (sums, halves) = t.scan(step, [a, b], [k, v])
        return *finals, sums, halves * 2

    items, state = (tensor_type("T", "B", 64, 1), tensor_type("T", "B", 1, 64)), tensor_type("B", 64, 64)
    assert is_tiled(check(model, *items, state, state, sizes=SIZES[2:], threads=2))


def test_the_state_of_a_convolutional_cell_keeps_its_channels_last():
    def model(x, h):
        def step(state, items):
            kernel, bias = t.as_tensor(weights(18, 11, 3, 3) / 3), t.as_tensor(weights(18))
            geometry = {"strides": [1, 1], "padding": [(1, 1)] * 2, "dilations": [1, 1]}
            gates = conv(t.concatenate([items[0], state[0]], 1), kernel, bias, **geometry)
            groups = t.reshape(gates, [-1, 3, 6, *gates.shape[2:]])
            gates = t.reshape(groups - t.mean(groups, (2, 3, 4), keepdims=True), gates.shape)
            gate, new = t.split(gates, [9, 9], 1)
            h = t.sigmoid(gate) * state[0] + t.tanh(new)
            return [h], [h]

        finals, stacks = t.scan(step, [h], [x], reverse=True)
        return *finals, *stacks

    sizes = [{"T": 3, "B": 2, "H": 5, "W": 7}, {"T": 1, "B": 1, "H": 1, "W": 12}]
    executable = check(model, tensor_type("T", "B", 2, "H", "W"), tensor_type("B", 9, "H", "W"), sizes=sizes)
    (scan,) = (node for node in optimise(executable.program).nodes if isinstance(node.op, Scan))
    assert scan.outputs[0].type.shape[-1] == 9
