"""Compiles one LSTM's weights from each framework that is installed, and races the engines.

Where a model came from should not matter. Every answer is checked against PyTorch's before it is timed.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tables import duration, table
from turns import take_turns

import rnnc
from rnnc._cli.timing import TOLERANCE, difference

SHAPES = [(1, 100, 40, 64), (16, 60, 256, 256)]  # batch, steps, features, units
MXNET_PYTHON = Path(os.environ.get("RNNC_MXNET_PYTHON", Path(__file__).parents[1] / ".venv-mxnet/bin/python"))
MXNET_SCRIPT = """
import sys, mxnet as mx, numpy as np
weights = np.load(sys.argv[1] + ".npz")
units, features = weights["h2h_weight"].shape[1], weights["i2h_weight"].shape[1]
model = mx.gluon.nn.HybridSequential()
model.add(mx.gluon.rnn.LSTM(units, layout="NTC", input_size=features))
model.initialize()
for name in weights:
    getattr(model[0], "l0_" + name).set_data(weights[name])
model.hybridize()
model(mx.nd.zeros((1, 1, features)))
model.export(sys.argv[1])
"""


class Sequence(torch.nn.Module):
    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        self.lstm = torch.nn.LSTM(features, units, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]

    def arrays(self) -> list[np.ndarray]:
        """The input and recurrent matrices, and their biases, with the gates ordered i f g o."""
        return [weight.detach().numpy() for weight in self.parameters()]


def from_pytorch(model: Sequence, x: np.ndarray, folder: Path):
    return model


def from_onnx(model: Sequence, x: np.ndarray, folder: Path):
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "time"}}}
    torch.onnx.export(model, (torch.from_numpy(x),), folder / "model.onnx", dynamo=False, **axes)
    return folder / "model.onnx"


def from_keras(model: Sequence, x: np.ndarray, folder: Path):
    import keras

    weight, recurrent, bias, recurrent_bias = model.arrays()
    layer = keras.layers.LSTM(recurrent.shape[1], return_sequences=True)
    result = keras.Sequential([keras.Input((None, x.shape[2])), layer])
    layer.set_weights([weight.T, recurrent.T, bias + recurrent_bias])
    return result


def from_tensorflow(model: Sequence, x: np.ndarray, folder: Path):
    """`dynamic_rnn` over a cell of plain operators, which is a While loop in the graph."""
    import tensorflow.compat.v1 as tf
    from tf_keras.src.layers.rnn.legacy_cells import BasicLSTMCell

    weight, recurrent, bias, recurrent_bias = model.arrays()
    units = recurrent.shape[1]
    order = np.arange(4 * units).reshape(4, units)[[0, 2, 1, 3]].ravel()  # i g f o
    values = [np.concatenate([weight, recurrent], 1)[order].T, (bias + recurrent_bias)[order]]
    with tf.Graph().as_default() as graph, tf.Session() as session:
        inputs = tf.placeholder(tf.float32, (None, None, x.shape[2]), "x")
        cell = BasicLSTMCell(units, forget_bias=0.0)
        tf.identity(tf.nn.dynamic_rnn(cell, inputs, dtype=tf.float32)[0], "y")
        for variable, value in zip(cell.variables, values, strict=True):
            session.run(variable.initializer, {variable.initializer.inputs[1]: value})
        return tf.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])


def from_mxnet(model: Sequence, x: np.ndarray, folder: Path):
    if not MXNET_PYTHON.exists():
        raise ModuleNotFoundError("RNNC_MXNET_PYTHON names no Python")
    names = ["i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias"]
    np.savez(folder / "model.npz", **dict(zip(names, model.arrays())))
    subprocess.run([MXNET_PYTHON, "-c", MXNET_SCRIPT, folder / "model"], check=True)
    return folder / "model-symbol.json"


SOURCES = {
    "PyTorch": from_pytorch,
    "ONNX": from_onnx,
    "Keras": from_keras,
    "TensorFlow": from_tensorflow,
    "MXNet": from_mxnet,
}


def engines_for(batch: int, steps: int, features: int, units: int) -> dict:
    """A call of each installed framework's engine."""
    torch.manual_seed(0)
    model, x = Sequence(features, units).eval(), torch.randn(batch, steps, features)
    expected, x = model(x).detach().numpy(), x.numpy()
    calls = {}
    for name, build in SOURCES.items():
        with tempfile.TemporaryDirectory() as folder:
            try:
                source = build(model, x, Path(folder))
            except ModuleNotFoundError as error:
                print(f"{name} is left out: {error}", file=sys.stderr)
                continue
            calls[name] = partial(rnnc.compile(source, (x,), threads=1), x)
        if (error := difference([calls[name]()], [expected])) > TOLERANCE:
            raise ValueError(f"the engine from {name} is off by {error:.1e}")
    return calls


def engines(scale: float) -> str:
    rows = []
    for batch, steps, features, units in SHAPES:
        times = take_turns(engines_for(batch, steps, features, units), 0.5 * scale)
        cells = [duration(times[name]) if name in times else "not installed" for name in SOURCES]
        rows.append([f"{features}-{units}", batch, steps, *cells])
    return table(["LSTM", "Rows", "Steps", *SOURCES], rows)


TABLES = {"engines": engines}
