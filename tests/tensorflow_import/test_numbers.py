"""float64, casts, extreme values, ranges and resizing, against TensorFlow."""

import numpy as np
import pytest
from edge_values import differences, edge_pairs
from tensorflow_import.graphs import Graph, floats, tf, tf1
from tensorflow_import.test_operators import OF_BITS, OF_BOOLEANS, apply_raw

import rnnc
from rnnc._importers.tensorflow.operators import elementwise

FLOATS = ["float32", "float64"]


def doubles(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def assert_each_agrees(graph, *runs, **limits):
    engine = graph.engine(threads=1)
    for feeds in runs:
        pairs = zip(graph.results, engine.run(feeds).values(), graph.expected(feeds), strict=True)
        wrong = {y.op.inputs[0].name: differences(got, wanted, **limits) for y, got, wanted in pairs}
        assert not any(wrong.values()), {name: lines for name, lines in wrong.items() if lines}


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_at_extreme_values(dtype):
    """TensorFlow's own Elu and Selu lose their digits near 0, and its float64 Erf is NaN at infinity."""

    def build(x, y):
        others = {*OF_BITS, *OF_BOOLEANS, "Elu", "Selu", "Erf"}
        results = [apply_raw(name, x) for name in elementwise._UNARY if name not in others]
        results += [apply_raw(name, x, y) for name in elementwise._BINARY if name not in others]
        results += [tf.cast(tf.cast(x, name), dtype) for name in ("float16", "bfloat16", "int32", "int64")]
        results += [tf.abs(tf.complex(x, y)), tf.nn.gelu(x), tf.nn.leaky_relu(x)]
        return [*results, tf.reduce_logsumexp([x, y], 0), tf.argmax([x, y, tf.ones_like(x)], 0)]

    x, y = edge_pairs(dtype)
    with np.errstate(all="ignore"):
        is_kept = ~((x / y != 0) & (abs(x / y) < np.finfo(dtype).tiny))  # TensorFlow flushes denormals
    assert_each_agrees(Graph(build, x=(dtype, [None]), y=(dtype, [None])), {"x": x[is_kept], "y": y[is_kept]})


def test_integers_wrap_round_and_keep_their_digits_in_float64():
    def build(n):
        narrow = [tf.cast(n, name) for name in ("int8", "uint8", "int16", "int32")]
        return [*narrow, *(x * x + x for x in narrow), tf.cast(n, "float64") - 0.1, n / 86400]

    assert_each_agrees(
        Graph(build, n=(tf.int64, [None])), {"n": np.array([-1, 300, 1_700_000_001, 2**40 + 9])}
    )


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_in_float64(version):
    def build(x):
        held = tf1.get_variable("held", [4, 4], tf.float64)
        states = tf.scan(lambda h, step: tf.tanh(step + h @ held) * 0.9, x, tf.zeros_like(x[0]) + 0.1)
        rows = tf.transpose(states, [1, 0, 2])
        spectrum = tf.signal.rfft(rows) * (0.1 + 0.3j)
        return [
            *(
                states,
                tf.nn.softmax(rows),
                tf.cumsum(rows, 1),
                tf.nn.conv1d(rows, doubles(2, 4, 3), 1, "SAME"),
            ),
            *(
                tf.abs(spectrum),
                tf.signal.irfft(spectrum),
                *tf.nn.moments(rows, [1]),
                tf.nn.dropout(rows, 0.0),
            ),
            tf.pad(rows, [[0, 0], [1, 1], [0, 0]], constant_values=0.1),
            tf.cond(rows[0, 0, 0] > 0, lambda: rows * 0.1, lambda: rows + 0.1),
        ]

    graph = Graph(build, version, x=(tf.float64, [None, None, 4]))
    assert_each_agrees(graph, {"x": doubles(7, 3, 4)}, {"x": -doubles(2, 1, 4)}, floor=1e-13)


def test_a_saved_model_keeps_its_float64_variables(tmp_path):
    module = tf.Module()
    module.origin = tf.Variable(1_700_000_000.25, dtype=tf.float64)
    age = tf.function(lambda x: x - module.origin, input_signature=[tf.TensorSpec([None], tf.float64)])
    tf.saved_model.save(module, tmp_path, signatures=age)
    x = 1.7e9 + doubles(5)
    assert not differences(rnnc.compile(tmp_path)(x), age(x))


@pytest.mark.parametrize("dtype", FLOATS)
def test_ranges_with_fractional_steps(dtype):
    def build(x):
        count = tf.size(x)
        n, zero, step = tf.cast(count, dtype), tf.zeros((), dtype), tf.constant(0.1, dtype)
        return [
            *(tf.range(zero, n, 7 * step), tf.range(zero, n * step, step), tf.range(n, step, -3 * step)),
            *(tf.range(*(tf.constant(x, dtype) for x in (1, end, 0.1))) * n for end in (1.3, 1.6, 300)),
            *(tf.linspace(step, n, count), tf.raw_ops.LinSpace(start=step, stop=n, num=count)),
            x[: tf.cast(n * (7 * step), tf.int32)],
        ]

    assert_each_agrees(Graph(build, x=[None]), *({"x": floats(size)} for size in range(1, 200)))


def test_a_rounded_size_must_fit_what_it_meets():
    """TensorFlow fails too where the range comes out one longer than the input."""
    graph = Graph(lambda x: x + tf.range(0.0, tf.cast(tf.size(x), "float32") * 0.1, 0.1), x=[None])
    engine, refused = graph.engine(), 0
    for size in range(2, 60):
        try:
            (expected,) = graph.expected({"x": floats(size)})
        except tf.errors.InvalidArgumentError:
            refused += 1
            with pytest.raises(rnnc.InputError):
                engine(floats(size))
        else:
            assert not differences(engine(floats(size)), expected, floor=1e-6)
    assert 0 < refused < 30


def test_resizing_picks_tensorflows_indices():
    def build(x, like):
        size = [1, tf.size(like)]
        settings = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
        resizes = (tf1.image.resize_nearest_neighbor, tf1.image.resize_bilinear)
        return [resize(x[None, None, :, None], size, **setting) for resize in resizes for setting in settings]

    pairs = [(a, b) for a in (*range(1, 15), 26, 50, 90) for b in (*range(1, 24), 41, 44, 82, 94)]
    runs = ({"x": np.arange(a, dtype="f4"), "like": floats(b)} for a, b in pairs)
    assert_each_agrees(Graph(build, x=[None], like=[None]), *runs, floor=1e-5)


def test_check_numerics_fails_the_call():
    engine = Graph(lambda x: tf.debugging.check_numerics(1 / x, "the inverse"), x=[None]).engine()
    assert engine([2.0]) == 0.5
    with pytest.raises(rnnc.InputError, match="the inverse"):
        engine([2.0, 0.0])
