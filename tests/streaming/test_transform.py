"""Chunked equals whole, for graphs written with the tensor API."""

import numpy as np
import pytest
from helpers import assert_close, executable_of, program_of, tensor_type

import rnnc
from rnnc import _trace as t
from rnnc._library import activations, indexing, norms
from rnnc._library.convolution import conv, conv_transpose
from rnnc._library.pooling import pool
from rnnc._library.recurrent import gru, length_mask, lstm
from rnnc._library.resize import resize
from rnnc._reference import interpret
from rnnc._runtime.stepper import Stepper
from rnnc._streaming import streamed

C, H = 4, 5


def weights(*shape, seed=0):
    return t.as_tensor(np.random.default_rng([seed, *shape]).normal(0, 0.5, shape).astype(np.float32))


def conv1(x, kernel, padding=(0, 0), stride=1, dilation=1, groups=1, layer=conv):
    """Like all layers here, on [batch, channels, time]."""
    w = weights(C, C // groups, kernel)
    return layer(x, w, weights(C), strides=[stride], padding=[padding], dilations=[dilation], groups=groups)


def pool1(kind, x, kernel, padding=(0, 0), stride=1, **options):
    return pool(kind, x, [kernel], strides=[stride], padding=[padding], dilations=[1], **options)


def cell(steps, learned=False, **options):
    """An LSTM on [time, rows, channels]."""
    h, c = (t.broadcast_to(weights(C, seed=s) if learned else 0.0, [steps.shape[1], C]) for s in (1, 2))
    return lstm(steps, h, c, weights(C, 4 * C), weights(C, 4 * C, seed=1), weights(4 * C), **options)


def recurrent(x, **options):
    return t.transpose(cell(t.transpose(x, [2, 0, 1]), **options)[0], [1, 2, 0])


def final_state(x):
    return cell(t.transpose(x, [2, 0, 1]), learned=True)[2]


def tcn(x):
    for dilation in (1, 2, 4):
        width = 2 * dilation
        x = x + t.tanh(conv1(x, 3, (width, width), dilation=dilation)[:, :, :-width])
    return x


def unpadded_residual(x):
    for dilation in (1, 2, 3):
        y = t.tanh(conv1(x, 2, dilation=dilation))
        x = y + x[:, :, -y.shape[2] :]
    return x


def merged(x, order):
    y = t.transpose(recurrent(x), order)
    flat = activations.softmax(t.reshape(y, [-1, C]) @ weights(C, C) + weights(C))
    return recurrent(t.transpose(t.reshape(flat, y.shape), np.argsort(order)))


def over_channels(x):
    """Both directions over the channels, with batch and time as the rows."""
    batch, _, time = x.shape
    steps = t.reshape(t.transpose(x, [1, 0, 2]), [C, batch * time, 1])
    h = t.zeros([batch * time, H])
    both = [
        gru(steps, h, weights(1, 3 * H), weights(H, 3 * H), reset_after=True, reverse=r)[0] for r in (0, 1)
    ]
    y = t.reshape(t.sum(t.concatenate(both, 2), 2), [C, batch, time])
    return recurrent(t.transpose(y, [1, 0, 2]))


def per_channel_cells(x, order):
    """A recurrence whose rows are batch and channels, merged in either order."""
    y = t.transpose(x, order)
    steps = t.reshape(y, [y.shape[0], -1, 1]) * weights(C)
    return t.transpose(t.reshape(t.sum(cell(steps, learned=True)[0], 2), y.shape), np.argsort(order))


def own_cell(x):
    def step(state, items):
        h = t.tanh(norms.layer_norm(state[0] @ weights(C, C) + items[0], [1], None, None, 1e-2))
        return [h, state[1] * 0.5], [h + state[1]]

    _, (y,) = t.scan(step, [t.full([x.shape[0], C], 0.3), 2.0], [t.transpose(x, [2, 0, 1])])
    return t.transpose(y, [1, 2, 0])


def down_and_up(x):
    low = recurrent(conv1(x, 3, (2, 0), stride=2))
    return x + conv1(low, 4, stride=2, layer=conv_transpose)[:, :, : x.shape[2]]


def framed(x):
    return recurrent(t.sum(t.reshape(x, [x.shape[0], C, x.shape[2] // 3, 3]) * weights(3), 3))


def places(x):
    return t.cast(t.arange(x.shape[2]), t.FLOAT)


# Each chunk gives as many frames wherever it falls, so rows can start at any time.
STEADY = {
    "lstm": recurrent,
    "learned state": lambda x: recurrent(x, learned=True),
    "own cell": own_cell,
    "masked": lambda x: recurrent(x, mask=t.transpose(x[:, 0] > -0.5)),
    "cumsum": lambda x: indexing.cumsum(x, 2),
    "running mean": lambda x: indexing.cumsum(x, 2) / (places(x) + 1),
    "pad then conv": lambda x: recurrent(conv1(t.pad(x, [(4, 0)], 0.7), 3, dilation=2)),
    "padded conv": lambda x: conv1(conv1(x, 3, (2, 0), groups=C), 2, (1, 0), groups=2),
    "layers on padding": lambda x: conv1(recurrent(conv1(t.tanh(t.pad(x, [(3, 0)]) + 1), 2)), 3),
    "edge padding": lambda x: conv1(indexing.pad(x, [(2, 0)], "edge"), 3),
    "learned padding": lambda x: conv1(
        t.concatenate([t.broadcast_to(weights(C, 2), [x.shape[0], C, 2]), x], 2), 3
    ),
    "tcn": tcn,
    "max pool": lambda x: pool1("max", x, 3, (2, 0)),
    "average pool": lambda x: pool1("average", x, 3, (2, 0), count_padding=True),
    "average of frames only": lambda x: pool1("average", x, 3, (2, 0)),
    "shift by padding": lambda x: x - t.pad(x, [(2, -2)]),
    "shift by joining": lambda x: x * t.concatenate([t.full([x.shape[0], C, 1], 0.5), x[:, :, :-1]], 2),
    "transposed": lambda x: recurrent(conv1(x, 5, stride=2, layer=conv_transpose)[:, :, :-3]),
    "transposed, exact": lambda x: conv1(x, 3, stride=3, layer=conv_transpose),
    "repeated": lambda x: recurrent(resize(x, 2, 2 * x.shape[2], mode="nearest", coordinates="asymmetric")),
    "merged, time first": lambda x: merged(x, [2, 0, 1]),
    "merged, batch first": lambda x: merged(x, [0, 2, 1]),
    "both ways over channels": over_channels,
    "rows of batch, channel": lambda x: per_channel_cells(x, [2, 0, 1]),
    "rows of channel, batch": lambda x: per_channel_cells(x, [2, 1, 0]),
    "relative to the first": lambda x: recurrent(x - x[:, :, :1]),
    "sinusoid": lambda x: recurrent(x + t.sin(places(x) * weights(C, 1))),
    "table of positions": lambda x: recurrent(x + weights(C, 64)[:, : x.shape[2]]),
    "embedded positions": lambda x: recurrent(x + t.take(weights(C, 64), t.arange(x.shape[2]), 1)),
}

UNSTEADY = {
    "unpadded": lambda x: recurrent(conv1(x, 3, dilation=2), learned=True),
    "unpadded residual": unpadded_residual,
    "strided": lambda x: recurrent(conv1(conv1(x, 3, (2, 0), stride=2), 4, stride=3)),
    "stride beyond the kernel": lambda x: recurrent(conv1(x, 2, stride=5)),
    "pool of pairs": lambda x: recurrent(pool1("max", x, 2, stride=2)),
    "every third": lambda x: recurrent(x[:, :, 1::3]),
    "difference": lambda x: recurrent(x[:, :, 1:] - x[:, :, :-1]),
    "down and up": down_and_up,
    "framed": framed,
    "longer than the input": lambda x: recurrent(t.pad(x, [(3, 0)], 1)),
    "shorter than the input": lambda x: recurrent(x)[:, :, :-2],
    "strided positions": lambda x: (y := conv1(x, 3, stride=2)) + places(y),
}

SO_FAR = {
    "last step": lambda x: recurrent(x)[:, :, -1] @ weights(C, 2),
    "final state": final_state,
    "final state after a stride": lambda x: final_state(conv1(x, 3, (2, 0), stride=2)),
    "last step, unpadded": lambda x: recurrent(conv1(x, 4, stride=2))[:, :, -1],
    "final state of all but the last": lambda x: final_state(x[:, :, :-1]),
    "last step of a tcn": lambda x: tcn(x)[:, :, -1],
    "step before the last": lambda x: recurrent(x)[:, :, -3],
    "mean": lambda x: t.mean(recurrent(x), 2),
    "maximum": lambda x: t.max(recurrent(x) - 5, 2),
    "weighted sum": lambda x: recurrent(x) @ t.transpose(t.exp(x), [0, 2, 1]),
}


class StreamsOf:
    """An engine's streams, without the time that it takes to compile the whole-sequence model too."""

    def __init__(self, function, batch="batch"):
        self.program = program_of(function, tensor_type(batch, C, "time"))
        step = streamed(self.program)
        self._stepper = Stepper(self.program, step, executable_of(step.program, 1))

    def stream(self, batch):
        return rnnc.Stream(self._stepper, batch)


def whole(engine, x):
    """None at lengths that the model does not take."""
    try:
        return interpret(engine.program, x)[0]
    except rnnc.InputError:
        return None


def chunks(x, sizes):
    return np.split(x, np.cumsum(sizes)[:-1], axis=2)


def signal(batch=3, time=30):
    return np.random.default_rng(1).normal(size=(batch, C, time)).astype(np.float32)


CUTS = [[1] * 30, [30], [2, 1, 7, 3, 1, 1, 11, 4], [5, 25]]


@pytest.mark.parametrize("name", [*STEADY, *UNSTEADY, *SO_FAR])
def test_chunked_equals_whole(name):
    engine, x = StreamsOf({**STEADY, **UNSTEADY, **SO_FAR}[name]), signal()
    stream = engine.stream(3)
    for sizes in CUTS:
        stream.reset()
        results = [stream(chunk) for chunk in chunks(x, sizes)]
        for count, end in enumerate(np.cumsum(sizes), start=1):
            expected = whole(engine, x[:, :, :end])
            if expected is not None:
                assert_close(
                    results[count - 1] if name in SO_FAR else np.concatenate(results[:count], 2), expected
                )
        assert expected is not None
    if name in STEADY:
        check_rows_are_independent(engine, x)


def check_rows_are_independent(engine, x):
    stream = engine.stream(3)
    before = stream(x[:, :, :7])
    saved = stream.get_state([2])
    stream.reset([1])
    after = stream(x[:, :, 7:])
    assert_close(after[1:2], whole(engine, x[1:2, :, 7:]))
    assert_close(np.concatenate([before, after], 2)[::2], whole(engine, x[::2]))
    stream.set_state(saved, rows=0)
    assert_close(stream(x[::-1, :, 7:])[0], after[2])


@pytest.mark.parametrize("name", ["learned state", "tcn", "merged, time first", "rows of channel, batch"])
def test_rows_of_a_fixed_batch_are_independent(name):
    engine, x = StreamsOf(STEADY[name], batch=3), signal()
    stream = engine.stream(3)
    before = stream(x[:, :, :7])
    stream.reset([1])
    after = stream(x[:, :, 7:])
    assert_close(after[1], whole(engine, x[:, :, 7:])[1])
    assert_close(np.concatenate([before, after], 2)[::2], whole(engine, x)[::2])
    with pytest.raises(rnnc.InputError, match="fixed batch of 3"):
        engine.stream(2)


def test_rows_of_a_mean_count_their_own_frames():
    engine, x = StreamsOf(SO_FAR["mean"]), signal()
    stream = engine.stream(3)
    stream(x[:, :, :7])
    stream.reset(1)
    y = stream(x[:, :, 7:])
    assert_close(y[1], whole(engine, x[:, :, 7:])[1])
    assert_close(y[0], whole(engine, x)[0])


def test_a_strided_model_resets_rows_only_in_phase():
    engine, x = StreamsOf(UNSTEADY["pool of pairs"]), signal()
    stream = engine.stream(3)
    stream(x[:, :, :3])
    with pytest.raises(rnnc.UnsupportedError, match="unpadded or strided"):
        stream.reset([0])
    stream(x[:, :, 3:4])
    stream.reset([0])
    y = stream(x[:, :, 4:])
    assert_close(y[0], whole(engine, x[:, :, 4:])[0])
    assert_close(y[1], whole(engine, x)[1, :, 2:])


def test_a_last_step_that_does_not_exist_yet_is_nan():
    stream = StreamsOf(SO_FAR["last step, unpadded"]).stream(3)
    assert np.isnan(stream(signal(time=3))).all()
    assert np.isfinite(stream(signal(time=1))).all()


def test_an_integer_from_a_step_that_does_not_exist_yet_is_the_least_one():
    engine, x = StreamsOf(lambda x: indexing.argmax(conv1(x, 4)[:, :, -1], 1)), signal(time=9)
    stream, least = engine.stream(3), np.iinfo(np.int64).min
    assert (stream(x[:, :, :3]) == least).all()
    assert_close(stream(x[:, :, 3:4]), whole(engine, x[:, :, :4]))
    assert_close(stream(x[:, :, 4:]), whole(engine, x))


def test_only_the_rows_and_results_that_lack_a_step_are_marked():
    def model(x):
        return indexing.argmax(x[:, :, -1] - x[:, :, -2], 1), indexing.argmax(x[:, :, -1], 1)

    engine, x = StreamsOf(model), signal(time=3)
    stream = engine.stream(3)
    stream(x[:, :, :2])
    stream.reset([1])
    change, last = stream(x[:, :, 2:])
    expected = (x[:, :, 2] - x[:, :, 1]).argmax(1)
    assert_close(change, [expected[0], np.iinfo(np.int64).min, expected[2]])
    assert_close(last, x[:, :, 2].argmax(1))


@pytest.mark.parametrize("name", ["table of positions", "embedded positions"])
def test_a_stream_ends_with_its_table_of_positions(name):
    stream = StreamsOf(STEADY[name]).stream(3)
    stream(signal(time=64))
    with pytest.raises(rnnc.InputError, match="out of range"):
        stream(signal(time=1))


def test_cells_convolutions_and_pools_stay_whole():
    program = program_of(
        lambda x: recurrent(pool1("max", tcn(x), 2, (1, 0))), tensor_type("batch", C, "time")
    )
    names = [getattr(node.op, "name", "") for node in streamed(program).program.graph.nodes]
    assert [name for name in names if name] == ["conv", "conv", "conv", "pool", "lstm"]


NEED_THE_FUTURE = {
    "backwards": lambda x: recurrent(x, reverse=True),
    "reverse cumsum": lambda x: indexing.cumsum(x, 2, reverse=True),
    "centred": lambda x: conv1(x, 3, (1, 1)),
    "chomped too little": lambda x: conv1(x, 3, (2, 2))[:, :, :-1],
    "centred, last step": lambda x: conv1(x, 3, (1, 1))[:, :, -1:] + 0,
    "transposed, untrimmed": lambda x: conv1(x, 4, stride=2, layer=conv_transpose),
    "partial window": lambda x: pool1("max", x, 2, stride=2, ceil_mode=True),
    "flipped": lambda x: t.flip(x, 2),
    "rolled": lambda x: t.concatenate([x[:, :, -1:], x[:, :, :-1]], 2),
    "twice": lambda x: t.concatenate([x, x], 2),
    "reflected": lambda x: indexing.pad(x, [(2, 0)], "reflect"),
    "softmax": lambda x: activations.softmax(x, 2),
    "instance norm": lambda x: norms.group_norm(x, C, None, None, 1e-5),
    "attention": lambda x: x @ (t.transpose(x, [0, 2, 1]) @ x),
    "scaled by length": lambda x: x / x.shape[2],
    "second half": lambda x: x[:, :, x.shape[2] // 2 :],
    "interpolated": lambda x: resize(x, 2, 2 * x.shape[2], mode="linear"),
    "time as channels": lambda x: t.reshape(x, [x.shape[0], x.shape[2], C]) @ weights(C, C),
    "lengths": lambda x: recurrent(x, mask=length_mask(t.cast(x[:, 0, 0], t.INT), x.shape[2])),
    "decoder": lambda x: recurrent(x + t.expand_dims(final_state(x), 2)),
}


@pytest.mark.parametrize("name", NEED_THE_FUTURE)
def test_a_layer_that_needs_the_future_is_named(name):
    def model(x):
        with t.layer("before"):
            x = conv1(x, 2, (1, 0))
        with t.layer("culprit"):
            x = NEED_THE_FUTURE[name](x)
        with t.layer("after"):
            return t.tanh(x)

    with pytest.raises(rnnc.UnsupportedError, match="layer 'culprit' cannot be streamed"):
        streamed(program_of(model, tensor_type("batch", C, "time")))


def random_layer(random):
    a, b, kernel, stride, dilation = map(int, random.integers([0, 0, 1, 1, 1], [4, 3, 5, 4, 3]))
    layers = [
        lambda x: conv1(x, kernel, (a, 0), stride, dilation),
        lambda x: conv1(x, kernel, (a, b), stride)[:, :, : -b or None],
        lambda x: conv1(x, kernel, (a, b + kernel - 1), stride, layer=conv_transpose),
        lambda x: pool1("average", x, kernel, (min(a, kernel - 1), 0), stride),
        lambda x: t.pad(t.tanh(x), [(a, -b)], 0.5),
        lambda x: x[:, :, a : -b or None : stride],
        lambda x: x + t.pad(x, [(a, 0)])[:, :, : x.shape[2]],
        lambda x: x[:, :, a:] * x[:, :, : -a or None],
        lambda x: indexing.cumsum(x, 2) / (places(x) + 1),
        lambda x: indexing.pad(x, [(a, 0)], "edge"),
        lambda x: merged(x, [0, 2, 1]),
        own_cell,
    ]
    return layers[random.integers(len(layers))]


def run_in_interpreter(step, x, sizes):
    """Drives the transformed program as an exporter's caller would."""
    types = step.program.graph.input_types[1 : 1 + len(step.program.state)]
    state = [np.zeros([len(x) if size == step.batch else size for size in y.shape]) for y in types]
    phase = 0
    for chunk in chunks(x, sizes):
        y, *state = interpret(step.program, chunk, *state, *([np.zeros(phase + 1)] if step.clock else []))
        phase = step.clock.advance(phase, chunk.shape[2]) if step.clock else 0
        yield y


def check_random_stack(seed):
    """Whether the stack streams. If it does, it equals the whole after every chunk."""
    random = np.random.default_rng(seed)
    layers = [random_layer(random) for _ in range(random.integers(1, 5))]
    end = [None, None, lambda y: y[:, :, -1], lambda y: t.sum(y, 2), final_state][random.integers(5)]

    def model(x):
        for layer in layers:
            x = layer(x)
        return end(x) if end else x

    program = program_of(model, tensor_type("batch", C, "time"))
    try:
        step = streamed(program, time_axis=2)
    except rnnc.UnsupportedError:
        return False
    sizes = random.choice([1, 1, 2, 3, 9], 14)
    x = signal(2, sizes.sum())
    results = list(run_in_interpreter(step, x, sizes))
    for count, length in enumerate(np.cumsum(sizes), start=1):
        if all(guard.holds({"batch": 2, "time": int(length)}) for guard in program.guards):
            got = results[count - 1] if end else np.concatenate(results[:count], 2)
            assert_close(got, interpret(program, x[:, :, :length])[0])
    return True


def test_random_stacks_stream_exactly_or_are_refused():
    assert sum(map(check_random_stack, range(40))) >= 30
