"""Exponentials of what cannot be positive take a shorter way, and no others do."""

import numpy as np
import pytest
from compiler.native import weights
from helpers import executable_of, program_of, tensor_type

from rnnc import _trace as t
from rnnc._backends.cpu.backend import backend_named
from rnnc._backends.cpu.loops.printing import loop_lines
from rnnc._library.activations import softplus
from rnnc._reference import interpret


def joined(x):
    return t.concatenate([-abs(x[:, :3]), x[:, 3:]], 1)


def carried(x):
    return t.scan(lambda state, items: ([items[0] - state[0] * 0], [t.exp(state[0])]), [-abs(x[0])], [x])[1][
        0
    ]


def scattered(x):
    return t.scatter(-abs(x), t.as_tensor(np.array([1])), x[:1])


def after_a_branch(x, order):
    sides = [
        lambda: [t.max(x, 1, keepdims=True)],
        lambda: [t.min(t.tanh(x) @ weights(8, 8) - 200, 1, keepdims=True)],
    ]
    return t.exp(x - t.cond(t.sum(x) > 1, *sides[::order])[0])


NEGATIVE = {
    "a softplus": softplus,
    "a decay": lambda x: t.exp(t.expand_dims(softplus(x), -1) * -np.abs(weights(8, 3))),
    "a double exponential": lambda x: t.exp(-t.exp(x)),
    "a Gaussian": lambda x: t.exp(x * x * -0.5),
    "a softmax": lambda x: t.exp(x - t.max(x, 1, keepdims=True)),
    "a softmax down the rows": lambda x: t.exp(x - t.max(x, 0, keepdims=True)),
    "a clip": lambda x: t.exp(t.minimum(x, -t.sigmoid(x)) - abs(x)),
}
ANY_SIGN = {
    "a factor of either sign": lambda x: t.exp(abs(x) * np.float32([-1, 1] * 4)),
    "a sum": lambda x: t.exp(abs(x) - abs(t.flip(x, 1)) * 1e-9),
    "a lower bound": lambda x: t.exp(t.maximum(x, -abs(x))),
    "a quotient": lambda x: t.exp(-7744 / t.maximum(x, -1e4)),
    "a choice": lambda x: t.exp(t.where(x > 0, x, -x)),
    "a choice by another value": lambda x: t.exp(t.where(t.flip(x, 1) > 0, -x, x)),
    "a part": lambda x: t.exp(joined(x)),
    "a pad": lambda x: t.exp(t.pad(-abs(x), [(0, 0), (1, 1)], 88.6)),
    "a scatter": lambda x: t.exp(scattered(x)),
    "a carry": carried,
    "a minimum": lambda x: t.exp(x - t.min(x, 1, keepdims=True)),
    "the maximum of another row": lambda x: t.exp(x - t.max(x, 1)),
    "the maximum of a part": lambda x: t.exp(x - t.max(x[:, :2], 1, keepdims=True)),
    "a maximum on the first side of a branch": lambda x: after_a_branch(x, 1),
    "a maximum on the second side of a branch": lambda x: after_a_branch(x, -1),
}


def is_shortened(program):
    return any("exp_of_negative" in line for line in loop_lines(backend_named().lowered(program, 1).entry))


@pytest.mark.parametrize("name", NEGATIVE | ANY_SIGN)
def test_only_an_operand_that_is_never_positive_takes_the_shorter_way(name):
    program = program_of((NEGATIVE | ANY_SIGN)[name], tensor_type(8, 8))
    assert is_shortened(program) == (name in NEGATIVE)
    values = np.float32([88.5, -88.5, 200, -200, 0, 3.5, -0.25, -20, np.inf, -np.inf, np.nan])
    executable, generator = executable_of(program), np.random.default_rng(0)
    for kinds in (8, len(values)):
        x = generator.choice(values[:kinds], (8, 8))
        with np.errstate(all="ignore"):
            expected = interpret(program, x)[0].astype("f4")
        np.testing.assert_allclose(executable.run([x])[0], expected, 2e-5, 1.2e-38)


def test_the_shorter_way_is_as_accurate():
    program = program_of(lambda x: (y := t.exp(-abs(x)), t.log1p(y)), tensor_type("N"))
    assert is_shortened(program)
    x = np.concatenate([np.linspace(0, end, 100_000, dtype="f4") for end in (1e-3, 2, 87.3)])
    decayed, logarithm = executable_of(program).run([x])
    for y, exact in ((decayed, np.exp(-x.astype("f8"))), (logarithm, np.log1p(decayed.astype("f8")))):
        assert (np.abs(y - exact) / np.spacing(exact.astype("f4"))).max() <= 1.5


def test_a_denormal_that_would_show_is_kept():
    program = program_of(lambda x: t.log(t.exp(-abs(x))), tensor_type(2))
    np.testing.assert_allclose(executable_of(program).run([np.float32([90, 95])])[0], [-90, -95], 1e-5)
