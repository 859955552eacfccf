"""TF1's recurrent functions and the fused operators, against TensorFlow."""

import numpy as np
import pytest
from helpers import assert_close
from tensorflow_import.graphs import Graph, cells, floats, ints, scans, tf, tf1

import rnnc
from rnnc import _ops as ops
from rnnc._backends.cpu.passes.pipeline import optimise
from rnnc._reference import interpret

SEQUENCES = {"x": [None, None, 4], "lengths": (tf.int32, [None])}
# The padding holds junk. One row is empty, and in the second run no row reaches the end.
RAGGED = [
    {"x": floats(5, 7, 4), "lengths": ints(3, 7, 0, 1, 6)},
    {"x": floats(3, 9, 4), "lengths": ints(2, 5, 4)},
    {"x": floats(1, 1, 4), "lengths": ints(1)},
]
both_versions = pytest.mark.parametrize("version", [1, 2])


@both_versions
def test_lengths_apply_to_dynamic_rnn_with_every_option_of_its_cell(version):
    def build(x, lengths):
        options = {"cell_clip": 0.7, "num_proj": 3, "proj_clip": 0.4, "forget_bias": 0.5}
        cell = cells().LSTMCell(6, use_peepholes=True, **options)
        return tf1.nn.dynamic_rnn(cell, x, lengths, dtype=tf.float32)

    graph = Graph(build, version, **SEQUENCES)
    assert ("Enter" in graph.operators) == (version == 1)
    graph.check(*RAGGED, native=version == 1)


@both_versions
def test_bidirectional_stacks_start_from_the_end_of_each_row(version):
    def build(x, lengths):
        forward = cells().MultiRNNCell([cells().GRUCell(5), cells().BasicLSTMCell(3)])
        return tf1.nn.bidirectional_dynamic_rnn(
            forward, cells().BasicRNNCell(6), x, lengths, dtype=tf.float32
        )

    Graph(build, version, **SEQUENCES).check(*RAGGED, native=version == 2)


@both_versions
@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_loop_leaves_only_the_recurrence_in_its_body(version, is_ragged):
    def build(x, lengths):
        return tf1.nn.dynamic_rnn(cells().LSTMCell(32), x, lengths if is_ragged else None, dtype=tf.float32)

    program = Graph(build, version, **SEQUENCES).program()
    (scan,) = [op for op in scans(optimise(program)) if op.prologue is not None]
    assert (str(scan.length), scan.carries, scan.running is not None) == ("x_1", 2, is_ragged)
    steps = [node.op for node in scan.body.nodes]
    assert [sum(isinstance(node.op, ops.Contract) for node in x.nodes) for x in scan.graphs] == [1, 1]
    assert steps.count(ops.Elementwise("select")) == 3 * is_ragged
    assert not any(isinstance(op, ops.Take) for op in steps)


def test_a_loop_streams():
    graph = Graph(
        lambda x: tf1.nn.dynamic_rnn(cells().GRUCell(5), x, dtype=tf.float32)[0], 1, x=[None, None, 4]
    )
    x, stream = floats(3, 9, 4), graph.engine().stream(batch=3)
    assert_close(np.concatenate([stream(x[:, :2]), stream(x[:, 2:])], 1), graph.expected({"x": x})[0])


@pytest.mark.parametrize(("version", "is_ragged"), [(2, False), (1, True), (2, True)])
def test_static_rnn_becomes_a_scan(version, is_ragged):
    def build(x, lengths):
        steps, given = tf.unstack(x, axis=1), lengths if is_ragged else None
        outputs, state = tf1.nn.static_rnn(
            cells().LSTMCell(3), steps, dtype=tf.float32, sequence_length=given
        )
        return tf.stack(outputs, 1), state

    graph = Graph(build, version, x=[None, 9, 4], lengths=(tf.int32, [None]))
    program = graph.check(RAGGED[1], {"x": floats(2, 9, 4), "lengths": ints(9, 8)})
    assert [op.length >= 7 for op in scans(program.graph)] == [True]


@both_versions
def test_dropout_is_refused_until_a_pin_turns_it_off(version):
    def build(x, keep):
        old_style = x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))
        cell = cells().GRUCell(5)
        return tf1.nn.dropout(tf1.nn.dynamic_rnn(cell, old_style, dtype=tf.float32)[0], keep_prob=keep)

    graph = Graph(build, version, x=[None, None, 4], keep=[])
    graph.check({"x": floats(3, 6, 4)}, pin={"keep": 1.0})
    for pin in ({}, {"keep": 0.9}):
        with pytest.raises(rnnc.UnsupportedError, match=r"random.*pin="):
            graph.program(pin=pin)


@both_versions
def test_a_crf_decoder_takes_its_own_branch_for_one_step(version):
    """As tf.contrib.crf.crf_decode does. That branch squeezes the time axis, so it fits no other length."""

    class Viterbi(cells().RNNCell):
        state_size = output_size = 4

        def __call__(self, x, scores, scope=None):
            paths = scores[:, :, None] + floats(4, 4)
            return tf.argmax(paths, 1, tf.int32), x + tf.reduce_max(paths, 1)

    def build(x, lengths):
        def one():
            return tf.argmax(tf.squeeze(x, [1]), 1, tf.int32)[:, None], tf.reduce_max(tf.squeeze(x, [1]), 1)

        def several():
            rest = tf.maximum(lengths - 1, 0)
            pointers, scores = tf1.nn.dynamic_rnn(Viterbi(), x[:, 1:], rest, x[:, 0], tf.int32)
            tags = [tf.argmax(scores, 1, tf.int32)[:, None], tf.reverse_sequence(pointers, rest, 1)[:, :, 2]]
            return tf.concat(tags, 1), tf.reduce_max(scores, 1)

        return tf.cond(tf.equal(tf.shape(x)[1], 1), one, several)

    Graph(build, version, **SEQUENCES).check(*RAGGED, native=version == 1)


def block_parameters():
    return {
        "w": floats(4 + 5, 20),
        "b": floats(20),
        **{name: floats(5, seed=seed) for seed, name in enumerate(("wci", "wcf", "wco"))},
    }


STATES = {"c": [None, 5], "h": [None, 5]}


def states(batch):
    return {"c": 3 * floats(batch, 5), "h": floats(batch, 5, seed=1)}


def test_a_forget_bias_of_one_half_goes_inside_the_sigmoid():
    def build(x, c, h):
        for step in tf.unstack(x):
            _, c, _, _, _, _, h = tf.raw_ops.LSTMBlockCell(
                x=step, cs_prev=c, h_prev=h, forget_bias=0.5, cell_clip=-1, **block_parameters()
            )
        return c, h

    def by_hand(forget_gate):
        c, h = feeds["c"], feeds["h"]
        for step in feeds["x"]:
            i, g, f, o = np.split(
                np.hstack([step, h]) @ block_parameters()["w"] + block_parameters()["b"], 4, 1
            )
            c = forget_gate(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        return c

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    feeds = {"x": floats(4, 3, 4), **states(3)}
    graph = Graph(build, x=[4, None, 4], **STATES)
    c, _ = graph.engine()(**feeds)
    assert_close(c, graph.expected(feeds)[0])
    assert_close(c, by_hand(lambda f: sigmoid(f + 0.5)))
    assert np.abs(c - by_hand(lambda f: sigmoid(f) + 0.5)).max() > 0.5
    assert np.abs(c - by_hand(sigmoid)).max() > 0.05


@pytest.mark.parametrize(
    ("name", "attributes", "chosen"),
    [
        ("BlockLSTM", {}, [6]),
        ("BlockLSTM", {"forget_bias": 0.5, "cell_clip": 0.8, "use_peephole": True}, [6]),
        ("BlockLSTM", {"forget_bias": 0.5, "cell_clip": 0.8, "use_peephole": True}, range(7)),
        ("BlockLSTMV2", {}, [1, 6]),
        ("BlockLSTMV2", {"cell_clip": 0.8, "use_peephole": True}, [6]),
    ],
)
def test_block_lstm_holds_over_33_steps(name, attributes, chosen):
    def build(x, c, h):
        steps = tf.cast(tf.shape(x)[0], tf.int64)
        operator = getattr(tf.raw_ops, name)
        results = operator(seq_len_max=steps, x=x, cs_prev=c, h_prev=h, **block_parameters(), **attributes)
        return [results[index] for index in chosen]

    runs = [{"x": floats(33, 3, 4), **states(3)}, {"x": floats(2, 6, 4), **states(6)}]
    program = Graph(build, x=[None, None, 4], **STATES).check(*runs, native=not attributes)
    assert (ops.Composite in {type(node.op) for node in program.graph.nodes}) == (chosen == [6])


def test_block_lstm_gives_zeros_from_its_last_step_on():
    def build(x, c, h, steps):
        results = tf.raw_ops.BlockLSTM(seq_len_max=steps, x=x, cs_prev=c, h_prev=h, **block_parameters())
        return results.cs, results.h

    feeds = {"x": floats(6, 3, 4), **states(3)}
    program = Graph(build, x=[None, None, 4], **STATES, steps=(tf.int64, [])).check({**feeds, "steps": 4})
    with pytest.raises(rnnc.InputError, match="length 7"):
        interpret(program, *feeds.values(), 7)


def test_block_cells_in_a_loop_give_every_result():
    def step(earlier, x):
        lstm = tf.raw_ops.LSTMBlockCell(
            x=x, cs_prev=earlier[1], h_prev=earlier[6], use_peephole=True, **block_parameters()
        )
        weights = {"w_ru": floats(10, 10), "w_c": floats(10, 5), "b_ru": floats(10), "b_c": floats(5)}
        return [*lstm, *tf.raw_ops.GRUBlockCell(x=lstm.h, h_prev=earlier[10], **weights)]

    graph = Graph(lambda x, c, h: tf.scan(step, x, [h, c, *[h] * 9]), x=[None, None, 4], **STATES)
    graph.check({"x": floats(6, 3, 4), **states(3)})
