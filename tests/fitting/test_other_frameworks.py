"""Models from Keras, TensorFlow and MXNet keep their rules for training, or training is refused."""

import json
import shutil
from pathlib import Path

import frameworks
import numpy as np
import pytest
from helpers import assert_close
from nn.support import normal

from rnnc import UnsupportedError, nn

X, TARGET = normal(5, 7, 3), normal(5, 7, 2, seed=1)


def step(model, x=X, *targets):
    loss = nn.mean_squared_error if targets else lambda y: (y * y).mean()
    model.compile([x], loss=loss, optimizer=nn.SGD(1.0), threads=1)
    return model.train_one_batch(x, *targets)


def test_keras_stops_gradients_and_freezes_parts_and_single_weights():
    keras = frameworks.require("keras")
    keras.utils.set_random_seed(0)
    x, first, last = keras.Input((None, 3)), keras.layers.Dense(4, name="a"), keras.layers.Dense(2, name="c")
    h = first(x)
    h = keras.layers.TimeDistributed(keras.layers.Dense(4, name="b"), trainable=False)(h)
    h = keras.layers.BatchNormalization(name="norm", trainable=False)(h)
    theirs = keras.Model(x, last(keras.ops.stop_gradient(h) * h))
    first.kernel.trainable = False
    ours = nn.Imported(theirs)
    assert [name for name, x in ours.parameters().items() if x.trainable] == ["a/bias", "c/kernel", "c/bias"]
    theirs.compile(keras.optimizers.SGD(1.0), "mse", run_eagerly=True)
    theirs.train_on_batch(X, TARGET)
    step(ours, X, TARGET)
    assert_close(ours.parameters()["a/bias"].numpy(), first.bias.numpy(), 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda layers: layers.Dropout(0.3), "dropout"),
        (lambda layers: layers.Bidirectional(layers.GRU(2, recurrent_dropout=0.3)), "dropout"),
        (lambda layers: layers.BatchNormalization(), "batch statistics"),
        (lambda layers: layers.Dense(2, kernel_regularizer="l2"), "kernel_regularizer"),
    ],
)
def test_what_keras_does_only_in_training_is_refused(make, message, tmp_path):
    keras = frameworks.require("keras")
    theirs = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(4), make(keras.layers)])
    theirs.save(tmp_path / "model.keras")
    for source in (theirs, tmp_path / "model.keras"):
        with pytest.raises(UnsupportedError, match=f"{message}.*always_eval"):
            step(nn.Imported(source))
    assert step(nn.Imported(theirs, always_eval=True)) == pytest.approx(np.mean(theirs(X) ** 2), rel=1e-4)


def test_tensorflow_stops_gradients_and_refuses_its_own():
    tf = frameworks.require("tensorflow")
    weight = normal(3, 2)

    def imported(middle):
        with tf.Graph().as_default() as graph:
            h = tf.compat.v1.placeholder(tf.float32, (None, 3), "x") @ tf.constant(weight)
            tf.multiply(middle(h), h, "y")
        return nn.Imported(graph.as_graph_def(), outputs=["y"])

    variable, x = tf.Variable(weight), X[0]
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.stop_gradient(x @ variable) * (x @ variable)) ** 2)
    step(ours := imported(tf.stop_gradient), x)
    (trained,) = ours.parameters().values()
    assert_close(trained.numpy(), weight - tape.gradient(loss, variable).numpy(), 1e-4)
    with pytest.raises(UnsupportedError, match="custom_gradient"):
        step(imported(tf.custom_gradient(lambda h: (h * 2, lambda gradient: -gradient))), x)


def test_mxnet_stops_gradients_and_has_dropout(tmp_path):
    """The sample's weights, under a symbol that MXNet need not be there to write."""
    samples = Path(__file__).parents[1] / "mxnet_import" / "samples"
    shutil.copy(samples / "loops-0000.params", tmp_path)
    stored = nn.Imported(
        samples / "loops-symbol.json", shapes={"data": ("batch", "time", 2)}, always_eval=True
    )
    name, weight = next((name, x.numpy()) for name, x in stored.parameters().items() if x.ndim == 2)

    def imported(operator, notes=None, **options):
        nodes = [
            {"op": "null", "name": "data", "inputs": []},
            {"op": "null", "name": name, "inputs": [], "attrs": notes or {}},
            {"op": "broadcast_mul", "name": "h", "inputs": [[0, 0, 0], [1, 0, 0]]},
            {"op": operator, "name": "middle", "inputs": [[2, 0, 0]]},
            {"op": "elemwise_add", "name": "y", "inputs": [[3, 0, 0], [2, 0, 0]]},
        ]
        symbol = {"nodes": nodes, "arg_nodes": [0, 1], "heads": [[4, 0, 0]]}
        (tmp_path / "loops-symbol.json").write_text(json.dumps(symbol))
        return nn.Imported(tmp_path / "loops-symbol.json", (x,), **options)

    x = normal(*weight.shape)
    step(ours := imported("BlockGrad"), x)
    assert_close(ours.parameters()[name].numpy(), weight - 4 * x * x * weight / x.size, 1e-5)
    assert not imported("BlockGrad", {"__lr_mult__": "0.0"}).parameters()[name].trainable
    with pytest.raises(UnsupportedError, match="middle: it has dropout"):
        step(imported("Dropout"), x)
    assert step(imported("Dropout", always_eval=True), x) == pytest.approx(
        np.mean((2 * x * weight) ** 2), 1e-4
    )
