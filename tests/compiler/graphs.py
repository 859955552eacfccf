"""Random graphs over [time, batch, width] tensors, in any order of axes."""

import random

from compiler.native import weights

from rnnc import _trace as t
from rnnc._ir import dims

FUNCTIONS = [t.tanh, t.sigmoid, t.relu, abs, lambda x: x * 0.5 + 0.25, lambda x: t.where(x > 100, -x, x)]


def random_function(seed):
    def function(*inputs):
        generator = random.Random(seed)
        pool = grow(generator, list(inputs), generator.randint(3, 14), depth=0)
        return [pool[-1], *generator.sample(pool, 2)]

    return function


def grow(generator, pool, count, depth):
    for _ in range(count):
        x = generator.choice(pool[-3:] if generator.random() < 0.7 else pool)
        change = generator.choice(CHANGES + [recurrence] * (2 - depth))
        result = change(generator, x, pool, depth)
        small = dims.evaluate(result.type.size, {"T": 10, "B": 10}) < 100_000
        if 1 <= result.ndim <= 4 and small and all(dims.at_least(size, 1) for size in result.shape):
            pool.append(result)
    return pool


def unary(generator, x, pool, depth):
    return generator.choice(FUNCTIONS)(x)


def binary(generator, x, pool, depth):
    other = generator.choice([y for y in pool if y.shape == x.shape[x.ndim - y.ndim :]])
    return generator.choice([x + other, x * t.tanh(other), t.maximum(x, other), x - t.sigmoid(other)])


def with_weights(generator, x, pool, depth):
    shape = [size if isinstance(size, int) and generator.random() < 0.6 else 1 for size in x.shape]
    return x * (1 + 0.3 * weights(*shape)) if generator.random() < 0.5 else x + weights(*shape)


def transposed(generator, x, pool, depth):
    return t.transpose(x, generator.sample(range(x.ndim), x.ndim))


def reshaped(generator, x, pool, depth):
    axis = generator.randrange(x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if isinstance(size, int) and size % 2 == 0:
        return t.reshape(x, [*before, *generator.sample([2, size // 2], 2), *after])
    return t.reshape(x, [*before, size * after[0], *after[1:]]) if after else t.expand_dims(x, 0)


def sliced(generator, x, pool, depth):
    keys = [slice(None, None, -1), slice(None, None, 2), slice(1, None), slice(None, 3), 0, -1]
    return x[(slice(None),) * generator.randrange(x.ndim) + (generator.choice(keys),)]


def joined(generator, x, pool, depth):
    parts = [x, *generator.choices([y for y in pool if y.shape == x.shape], k=generator.randint(1, 2))]
    return generator.choice([t.concatenate, t.stack])(parts, generator.randrange(x.ndim))


def padded(generator, x, pool, depth):
    return t.pad(x, [(generator.randint(0, 2), generator.randint(0, 1)) for _ in x.shape], 0.5)


def windowed(generator, x, pool, depth):
    axis = generator.randrange(x.ndim)
    wide = t.pad(x, [(2, 0)] + [(0, 0)] * (x.ndim - 1 - axis))
    return t.windows(wide, axis, 2, generator.randint(1, 2), generator.randint(1, 2))


def reduced(generator, x, pool, depth):
    axes = generator.sample(range(x.ndim), generator.randint(1, x.ndim))
    fold = generator.choice([t.mean, t.max])
    return x - 0.5 * fold(x, axes, keepdims=True) if generator.random() < 0.5 else fold(x, axes)


def gathered(generator, x, pool, depth):
    axis = generator.randrange(x.ndim)
    return t.take(x, t.remainder(t.as_tensor([5, 2, 2, 7]), x.shape[axis]), axis)


def multiplied(generator, x, pool, depth):
    if isinstance(x.shape[-1], int) and x.shape[-1] < 500:
        return x @ weights(x.shape[-1], generator.choice([1, 3, 8, 20, 35]), seed=generator.randrange(9))
    return t.tanh(x) @ t.moveaxis(x, -1, -2) / x.shape[-1] if x.ndim > 1 else x


def recurrence(generator, x, pool, depth):
    if x.ndim < 2:
        return x

    def step(state, items):
        inner = grow(generator, [*pool[:1], *state, *items], generator.randint(1, 5), depth + 1)
        alike = [y for y in inner if y.shape == state[0].shape]
        return [t.tanh(0.3 * alike[-1] + items[0]), generator.choice(alike) * 0.5], [inner[-1]]

    finals, stacks = t.scan(
        step, [x[0], t.zeros(x.shape[1:], x.dtype)], [x], reverse=generator.random() < 0.5
    )
    pool.extend(finals)
    return stacks[0]


CHANGES = [
    unary, binary, binary, with_weights, transposed, reshaped, sliced, joined, padded, windowed, reduced,
    gathered, multiplied, multiplied,
]  # fmt: skip
