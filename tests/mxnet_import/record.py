"""Saves the tests' models, and MXNet's answers, in the folder given. It runs under MXNet's own Python.

Each model gets NAME/model-symbol.json, its .params, and a run<i>.npz of "in:NAME" and "out:INDEX" arrays.
"""

import runpy
import sys
from functools import partial
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn, rnn
from operator_cases import AT_EDGES, CASES, IN_FLOAT64, OF_INTEGERS

edge_pairs = runpy.run_path(str(Path(__file__).parents[1] / "edge_values.py"))["edge_pairs"]
F = mx.sym
ROOT = Path(sys.argv[1])
random = np.random.RandomState(0)


def normal(*shape):
    return random.standard_normal(shape).astype("f4")


def weight(name, shape, dtype="f4"):
    values = random.uniform(0.5, 1.5, shape) if name.endswith("var") else random.standard_normal(shape) * 0.4
    return mx.nd.array(values, dtype=dtype)


def prefix(name):
    (ROOT / name).mkdir(parents=True, exist_ok=True)
    return str(ROOT / name / "model")


def save_run(name, index, inputs, outputs):
    (ROOT / name).mkdir(parents=True, exist_ok=True)
    arrays = {f"in:{key}": x for key, x in inputs.items()} | {f"out:{i}": y for i, y in enumerate(outputs)}
    np.savez(ROOT / name / f"run{index}.npz", **arrays)


def bound(symbol, inputs):
    read = {key: x for key, x in inputs.items() if key in symbol.list_arguments()}
    types = {key: x.dtype for key, x in read.items()}
    return symbol.simple_bind(mx.cpu(), "null", types, **{key: x.shape for key, x in read.items()})


def record_symbol(name, symbol, runs, save=mx.model.save_checkpoint):
    weights = {}
    for index, inputs in enumerate(runs):
        inputs = {key: x for key, x in inputs.items() if key in symbol.list_arguments()}
        executor = bound(symbol, inputs)
        for key, slot in {**executor.arg_dict, **executor.aux_dict}.items():
            if key in inputs or key.endswith("label"):
                slot[:] = inputs.get(key, 0)
            else:
                slot[:] = weights.setdefault(key, weight(key, slot.shape, slot.dtype))
        save_run(name, index, inputs, [y.asnumpy() for y in executor.forward()])
    auxiliary = {key: weights.pop(key) for key in symbol.list_auxiliary_states()}
    save(prefix(name), 7, symbol, weights, auxiliary)


def flat(value):
    return [y for x in value for y in flat(x)] if isinstance(value, list | tuple) else [value.asnumpy()]


class Block(gluon.HybridBlock):
    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        for layer in layers:
            self.register_child(layer)

    def hybrid_forward(self, F, *inputs):
        return self.function(F, *self._children.values(), *inputs)


def record_block(name, block, runs, answer=None):
    """`answer` stands in where MXNet's CPU kernels cannot run the model."""
    block.initialize()
    block.hybridize()
    (answer or block)(*map(mx.nd.array, runs[0]))
    for key, parameter in block.collect_params().items():
        parameter.set_data(weight(key, parameter.shape))
    names = ["data"] if len(runs[0]) == 1 else [f"data{index}" for index in range(len(runs[0]))]
    if answer:
        block._build_cache(*map(mx.nd.array, runs[0]))
    block.export(prefix(name))
    for index, inputs in enumerate(runs):
        save_run(name, index, dict(zip(names, inputs)), flat((answer or block)(*map(mx.nd.array, inputs))))


def lengths_for(batch, steps):
    return np.array([steps, 1, *random.randint(1, steps, batch)][:batch], "f4")[::-1].copy()


def operators():
    def inputs(batch, steps):
        return {
            "x": normal(batch, steps, 6),
            "y": normal(batch, steps, 6),
            "positive": random.uniform(0.1, 0.9, (batch, steps, 6)).astype("f4"),
            "image": normal(batch, 4, 9, steps),
            "ids": random.randint(0, 6, (batch, steps)).astype("f4"),
            "lengths": lengths_for(batch, steps),
        }

    def w(*shape, dtype="float32"):
        return F.var(f"w{random.randint(1 << 30)}_weight", shape=shape, dtype=dtype)

    for case in CASES:
        runs = [inputs(3, 7), inputs(5, 8)]
        names = {
            "F": F,
            "w": w,
            "wide": lambda x: F.cast(x, "float64"),
            **{name: F.var(name) for name in runs[0]},
        }
        record_symbol(case, F.Group([eval(text, names) for text in CASES[case]]), runs)

        doubles = {name: x * np.where(x % 1, 1 + 1e-9, 1) for name, x in runs[0].items()}
        names |= {name: F.var(name, dtype="float64") for name in doubles}
        names["w"] = partial(w, dtype="float64")
        record_expressions(f"{case} in float64", IN_FLOAT64[case], names, doubles)


def record_expressions(name, texts, names, inputs):
    record_symbol(name, F.Group([eval(text, names) for text in texts]), [inputs])


def extremes():
    for dtype in ("float32", "float64"):
        inputs = dict(zip("xy", edge_pairs(dtype)))
        names = {"F": F, **{name: F.var(name, dtype=dtype) for name in inputs}}
        record_expressions(f"edges in {dtype}", AT_EDGES, names, inputs)
    for dtype in ("uint8", "int8", "int32", "int64"):
        inputs = {name: random.randint(1, np.iinfo(dtype).max, (3, 5), dtype) for name in "xy"}
        names = {"F": F, **{name: F.var(name, dtype=dtype) for name in inputs}}
        record_expressions(dtype, OF_INTEGERS, names, inputs)


def cells():
    stack = rnn.HybridSequentialRNNCell()
    for cell in (
        rnn.LSTMCell(5, activation="softsign"),
        rnn.ResidualCell(rnn.GRUCell(5)),
        rnn.DropoutCell(0.5),
        rnn.ZoneoutCell(rnn.RNNCell(6), 0.3, 0.2),
        gluon.contrib.rnn.LSTMPCell(7, 3),
    ):
        stack.add(cell)
    unrolled = Block(lambda F, cell, x: cell.unroll(6, x, merge_outputs=True), stack)
    record_block("cell stack", unrolled, [(normal(batch, 6, 4),) for batch in (1, 3)])

    both = rnn.BidirectionalCell(rnn.LSTMCell(5), rnn.GRUCell(3))
    ragged = Block(lambda F, cell, x, n: cell.unroll(6, x, merge_outputs=True, valid_length=n), both)
    record_block("valid length", ragged, [(normal(batch, 6, 4), lengths_for(batch, 6)) for batch in (3, 5)])


def fused():
    def every_mode(F, gru, relu, tanh, projected, x, h):
        y, states = gru(x, [h])
        return projected(tanh(relu(y))), states

    layers = [
        rnn.GRU(5, 2, bidirectional=True, input_size=4, dropout=0.5),
        rnn.RNN(6),
        rnn.RNN(3, activation="tanh"),
    ]
    block = Block(every_mode, *layers, rnn.LSTM(7, 2, bidirectional=True, projection_size=2, input_size=3))
    record_block("fused", block, [(normal(t, n, 4), normal(4, n, 5)) for t, n in [(7, 3), (1, 1), (11, 2)]])

    crnn = nn.HybridSequential()
    crnn.add(
        nn.Conv2D(6, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"), nn.MaxPool2D(2, ceil_mode=True)
    )
    crnn.add(nn.HybridLambda(lambda F, x: x.transpose((0, 3, 1, 2)).reshape((0, 0, -3))))
    crnn.add(rnn.LSTM(5, layout="NTC", bidirectional=True, input_size=24), nn.Dense(7, flatten=False))
    record_block("crnn", crnn, [(normal(n, 1, 8, width),) for n, width in [(1, 20), (3, 13)]])

    language = nn.HybridSequential()
    language.add(nn.Embedding(9, 4), rnn.LSTM(5, 2, layout="NTC", input_size=4), nn.Dense(9, flatten=False))
    record_block(
        "language", language, [(random.randint(0, 9, shape).astype("f4"),) for shape in [(3, 7), (2, 12)]]
    )


def in_float64():
    """Gluon does not record the type of the input, nor that of weights which it has already traced."""

    def forward(F, dense, layer, seconds, h):
        return layer(dense(F.broadcast_sub(seconds, F.min(seconds)) * 0.1), [h])

    block = Block(forward, nn.Dense(4, flatten=False, in_units=2), rnn.GRU(5, input_size=4))
    block.initialize()
    block.hybridize()
    block(mx.nd.ones((1, 1, 2)), mx.nd.ones((1, 1, 5)))
    block.cast("float64")
    for key, parameter in block.collect_params().items():
        parameter.set_data(weight(key, parameter.shape, "f8"))
    inputs = {"data0": 1.7e9 + random.uniform(0, 9, (7, 3, 2)), "data1": random.standard_normal((1, 3, 5))}
    save_run("float64", 0, inputs, flat(block(*(mx.nd.array(x, dtype="f8") for x in inputs.values()))))
    block.export(prefix("float64"))


def only_under_cudnn():
    ragged = rnn.LSTM(5, 2, bidirectional=True, input_size=4, use_sequence_length=True, prefix="lstm_")
    plain = rnn.LSTM(5, 2, bidirectional=True, input_size=4, params=ragged.params, prefix="lstm_")

    def each_row_alone(x, h, c, lengths):
        y, h, c = mx.nd.zeros((*x.shape[:2], 10)), h.copy(), c.copy()
        for row, length in enumerate(lengths.asnumpy().astype(int).tolist()):
            one = slice(row, row + 1)
            y[:length, one], (h[:, one], c[:, one]) = plain(x[:length, one], [h[:, one], c[:, one]])
        return y, h, c

    runs = [
        (normal(t, n, 4), normal(4, n, 5), normal(4, n, 5), lengths_for(n, t)) for t, n in [(7, 3), (9, 6)]
    ]
    block = Block(lambda F, layer, x, h, c, n: layer(x, [h, c], sequence_length=n), ragged)
    record_block("fused lengths", block, runs, each_row_alone)

    for name, low, high in [("clipped", -0.3, 0.3), ("clipped unevenly", -0.1, 0.4)]:
        layer = rnn.LSTM(5, input_size=4, state_clip_min=low, state_clip_max=high)

        def step_by_step(x, layer=layer, low=low, high=high):
            h = c = mx.nd.zeros((x.shape[1], 5))
            outputs = []
            for row in x:
                given = mx.nd.FullyConnected(row, layer.l0_i2h_weight.data(), layer.l0_i2h_bias.data(), 20)
                held = mx.nd.FullyConnected(h, layer.l0_h2h_weight.data(), layer.l0_h2h_bias.data(), 20)
                i, f, g, o = (given + held).split(4)
                c = (f.sigmoid() * c + i.sigmoid() * g.tanh()).clip(low, high)
                h = o.sigmoid() * c.tanh()
                outputs.append(h)
            return mx.nd.stack(*outputs)

        record_block(name, Block(lambda F, layer, x: layer(x), layer), [(normal(7, 3, 4),)], step_by_step)


def control_flow():
    x, y, h = F.var("x"), F.var("y"), F.var("h")

    def step(items, states):
        new = F.tanh(F.FullyConnected(F.concat(*items, states[0]), num_hidden=4, name="cell"))
        _, (inner,) = F.contrib.foreach(
            lambda column, s: ([], [s[0] * 0.5 + column]), F.transpose(new), [F.sum(new, 1)]
        )
        return [new, inner], [new, states[1] + items[1]]

    outputs, states = F.contrib.foreach(step, [x, y], [h, F.zeros_like(F.SequenceLast(y))])
    runs = [
        {"x": normal(t, n, 3), "y": normal(t, n, 2), "h": normal(n, 4)} for t, n in [(7, 5), (1, 1), (12, 2)]
    ]
    record_symbol("foreach", F.Group([*outputs, *states]), runs)

    def counted(F, h, limit):
        def advance(count, state):
            return [state], [count + 1, F.tanh(state + h)]

        (steps,), final = F.contrib.while_loop(lambda count, _: count < limit, advance, [limit * 0, h * 2], 6)
        return (
            F.slice_axis(steps, 0, 0, 2),
            final,
            F.contrib.cond(limit > 3, lambda: h * 2, lambda: F.relu(h)),
        )

    runs = [(normal(batch, 4), np.array([limit], "f4")) for batch, limit in [(3, 2), (2, 5), (1, 9)]]
    record_block("while and cond", Block(counted), runs)


def module_api():
    """The cells of mx.rnn, whose checkpoints hold each gate's weights apart."""
    stack = mx.rnn.SequentialRNNCell()
    stack.add(mx.rnn.FusedRNNCell(5, 2, "lstm", bidirectional=True, prefix="fused_"))
    stack.add(mx.rnn.LSTMCell(6, prefix="lstm_"))
    stack.add(mx.rnn.GRUCell(3, prefix="gru_"))
    with mx.AttrScope(ctx_group="first"):
        embedded = F.Embedding(F.var("data"), input_dim=9, output_dim=4, name="embed")
    outputs, _ = stack.unroll(6, embedded, merge_outputs=True)
    logits = F.FullyConnected(F.reshape(outputs, (-1, 3)), num_hidden=9, name="logits")
    head = F.SoftmaxOutput(logits, F.reshape(F.var("softmax_label", shape=(3, 6)), -1), name="softmax")
    runs = [{"data": random.randint(0, 9, (3, 6)).astype("f4")}]
    record_symbol("module", head, runs, lambda *saved: mx.rnn.save_rnn_checkpoint(stack, *saved))

    cell = mx.rnn.LSTMCell(5, prefix="l0_")
    outputs, _ = cell.unroll(4, F.var("data"), [F.var("init_h"), F.var("init_c")], merge_outputs=True)
    runs = [{"data": normal(n, 4, 3), "init_h": normal(n, 5), "init_c": normal(n, 5)} for n in (2, 3)]
    record_symbol("given states", outputs, runs)

    pairs = [[mx.rnn.LSTMCell(5, prefix=f"{side}{layer}_") for side in "lr"] for layer in range(2)]
    outputs = F.tanh(F.var("data"))
    for layer, pair in enumerate(pairs):
        states = [F.var(f"state{layer}{index}") for index in range(4)]
        outputs, _ = mx.rnn.BidirectionalCell(*pair).unroll(8, outputs, states, merge_outputs=layer == 1)
    states = {f"state{layer}{index}": normal(2, 5) for layer in range(2) for index in range(4)}
    record_symbol("two bilstms", outputs, [{"data": normal(2, 8, 3), **states}])


def storage():
    dense = np.arange(20).reshape(5, 4) * (np.arange(5) % 2)[:, None] * (np.arange(4) != 2)
    types = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64"]
    arrays = {name: mx.nd.array(dense, dtype=name) for name in types}
    arrays |= {kind: mx.nd.array(dense).tostype(kind) for kind in ("row_sparse", "csr")}
    arrays |= {f"empty_{kind}": mx.nd.sparse.zeros(kind, (5, 4)) for kind in ("row_sparse", "csr")}
    mx.nd.waitall()  # or a sparse array's shape may be written before it is computed
    mx.nd.save(str(ROOT / "storage.params"), arrays)
    np.save(ROOT / "storage.npy", dense)
    with mx.np_shape():
        mx.nd.save(str(ROOT / "scalar.params"), {"scalar": mx.nd.full((), 2.5)})


for part in (
    operators,
    extremes,
    cells,
    fused,
    in_float64,
    only_under_cudnn,
    control_flow,
    module_api,
    storage,
):
    part()
(ROOT / "done").touch()
