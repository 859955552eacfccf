"""Loops, branches and assertions, in the forms of both TF1 and TF2."""

import numpy as np
import pytest
from tensorflow_import.graphs import Graph, floats, ints, scans, tf, tf1

import rnnc
from rnnc._reference import interpret

pytestmark = pytest.mark.parametrize("version", [1, 2])

W = floats(4, 4) / 2
RUNS = [{"x": floats(5, 3, 4), "n": 3}, {"x": floats(2, 6, 4), "n": 1}, {"x": floats(1, 1, 4), "n": 0}]
INPUTS = {"x": [None, None, 4], "n": (tf.int32, [])}


def mix(h, x):
    return tf.tanh(h @ W + x)


def array(size, **options):
    return tf.TensorArray(tf.float32, size, **options)


def indexed(x, n):
    def body(i, h):
        return i + 1, mix(h, x[:, i] + tf.gather(x, i, axis=1) * tf.cast(i, tf.float32))

    return tf.while_loop(lambda i, h: i < tf.shape(x)[1], body, [0, x[:, 0]])


def by_twos_from_the_end(x, n):
    return tf.while_loop(lambda i, h: i >= 0, lambda i, h: (i - 2, mix(h, x[i])), [tf.shape(x)[0] - 1, x[0]])


def counted_by_an_input(x, n):
    def body(i, h, items):
        h = mix(h, x[i])
        return i + 1, h, items.write(i, h)

    blank = array(tf.shape(x)[0] + 1, element_shape=[None, 4]).write(tf.shape(x)[0], -x[0])
    i, h, items = tf.while_loop(lambda i, *_: i < n, body, [0, x[0], blank])
    return i, h, items.stack()


def nested(x, n):
    def row(y):
        return tf.while_loop(lambda i, z: i <= n, lambda i, z: (i + 1, mix(z, y)), [0, y])[1]

    return tf.map_fn(row, x), tf.map_fn(lambda y: tf.scan(lambda a, b: a * 0.5 + b, y), x)


def reads_what_it_wrote(x, n):
    def body(i, items):
        return i + 1, items.write(i, mix(items.read(i // 2), x[i]))

    first = array(tf.shape(x)[0], clear_after_read=False).write(0, x[0])
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], body, [1, first])[1].stack()


def decoder(x, n):
    def body(i, h, total, items):
        h = mix(h, x[0])
        return i + 1, h, total + tf.reduce_mean(tf.abs(h)), items.write(i, h)

    states = (0, x[-1], 0.0, array(0, dynamic_size=True))
    i, h, _, items = tf.while_loop(lambda i, h, total, _: total < 2, body, states, maximum_iterations=20)
    return i, h, items.stack()


def appends_to_a_tensor(x, n):
    def body(i, h, y):
        h = mix(h, x[i])
        return i + 1, h, tf.concat([y, tf.stack([h, -h], 1)], 1)

    shapes = (tf.TensorShape([]), tf.TensorShape([None, 4]), tf.TensorShape([None, None, 4]))
    start = (0, x[0], x[0][:, None])
    return [tf.while_loop(lambda i, *_, end=end: i < end, body, start, shapes) for end in (n, tf.shape(x)[0])]


def with_a_state_that_wraps(x, n):
    def body(i, small):
        return i + 1, small + tf.constant(100, tf.int8)

    return tf.cast(tf.while_loop(lambda i, _: i < tf.shape(x)[0], body, [0, np.int8(0)])[1], tf.float32) + x


def until_it_settles(x, n):
    return tf.while_loop(lambda h: tf.reduce_max(tf.abs(h)) > 0.1, lambda h: [h * 0.7], [x])


def branch_in_a_loop(x, n):
    def step(h, y):
        return tf.cond(tf.reduce_sum(y) > 0, lambda: mix(h, y), lambda: mix(y, h) + 1)

    return tf.scan(step, x, tf.zeros_like(x[0]))


def loop_in_a_branch(x, n):
    def inner():
        return tf.cond(n > 2, lambda: (tf.scan(mix, x), n), lambda: (x * 2, tf.constant(7)))

    return tf.cond(n > 0, inner, lambda: (-x, n + 1))


def branch_that_would_fail(x, n):
    return tf.cond(n < 2, lambda: tf.gather(x, n), lambda: x[0] * 2), tf.cond(n < 2, lambda: x, lambda: -x)


def case(x, n):
    return tf.switch_case(
        n, [lambda: x + 1, lambda: x @ W, lambda: tf.tanh(x @ W), lambda: -x, lambda: x * x]
    )


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda x, n: tf.map_fn(lambda y: y @ W, x), id="map_fn"),
        pytest.param(lambda x, n: tf.scan(mix, x, reverse=True), id="reverse_scan"),
        pytest.param(lambda x, n: [tf.foldl(mix, x), tf.foldr(mix, x)], id="folds"),
        indexed,
        by_twos_from_the_end,
        counted_by_an_input,
        nested,
        reads_what_it_wrote,
        decoder,
        appends_to_a_tensor,
        with_a_state_that_wraps,
        until_it_settles,
        branch_in_a_loop,
        loop_in_a_branch,
    ],
)
def test_loops_become_scans_of_any_length(version, build):
    native = version == 2 and build in (decoder, counted_by_an_input, branch_in_a_loop)
    assert scans(Graph(build, version, **INPUTS).check(*RUNS, native=native).graph)


@pytest.mark.parametrize("build", [branch_that_would_fail, case])
def test_only_the_chosen_branch_runs(version, build):
    Graph(build, version, **INPUTS).check(*RUNS, *({"x": floats(2, 3, 4), "n": n} for n in (9, 4, 3, 1)))


def test_an_index_below_the_cases_takes_the_last(version):
    Graph(case, version, **INPUTS).check({"x": floats(2, 3, 4), "n": -1})


def test_a_count_beyond_the_sequence_fails_the_call(version):
    program = Graph(counted_by_an_input, version, **INPUTS).program()
    with pytest.raises(rnnc.InputError, match="4 is out of range"):
        interpret(program, floats(3, 2, 4), 4)


def test_a_state_that_grows_and_is_read_is_refused(version):
    def build(x):
        shapes = [tf.TensorShape([]), tf.TensorShape([None, 4])]
        return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.concat([y, -y], 0)), [0, x], shapes)

    with pytest.raises(rnnc.UnsupportedError, match="must keep one shape"):
        Graph(build, version, x=[None, 4]).program()


def test_a_training_branch_needs_no_converter_while_it_is_off(version):
    def build(x):
        training = tf1.placeholder_with_default(False, [], name="training")
        return tf.cond(training, lambda: x + tf.random.normal(tf.shape(x)), lambda: x * 2)

    graph = Graph(build, version, x=[None, 4])
    graph.check({"x": floats(3, 4)})
    with pytest.raises(rnnc.UnsupportedError, match="RandomStandardNormal"):
        graph.program(pin={"training": True})


def test_assertions_still_hold(version):
    def build(x, ids):
        rows = tf1.assert_equal(tf.shape(x)[0], tf.shape(ids)[0])
        with tf.control_dependencies([rows, tf1.assert_non_negative(ids), tf.print(x)]):
            return x * 2

    program = Graph(build, version, x=[None, 4], ids=(tf.int32, [None])).program()
    np.testing.assert_array_equal(interpret(program, floats(2, 4), ints(0, 5))[0], 2 * floats(2, 4))
    assert len({type.shape[0] for type in program.graph.input_types}) == 1
    with pytest.raises(rnnc.InputError, match="asserts"):
        interpret(program, floats(2, 4), ints(0, -5))
