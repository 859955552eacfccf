"""`compile` compares a live Keras model with its graph."""

import frameworks
import numpy as np
import pytest
from keras_import.support import floats, randomised

import rnnc


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request, monkeypatch):
    monkeypatch.setattr("rnnc._importers.custom.registered", {})
    frameworks.require("tensorflow")
    return frameworks.require(request.param)


def test_a_difference_names_the_layer(keras):
    layers = [
        keras.layers.GRU(4, return_sequences=True),
        keras.layers.Lambda(lambda x: x[:, -1], name="last"),
        keras.layers.Dense(2),
    ]
    model = randomised(keras.Sequential([keras.Input((None, 3)), *layers]))
    rnnc.converter("keras:last")(lambda layer, x: x[:, 0])
    with pytest.raises(rnnc.UnsupportedError, match=r"differs from Keras .* in layer 'last'"):
        rnnc.compile(model)
    rnnc.converter("keras:last")(lambda layer, x: x[:, -1])
    assert rnnc.compile(model)(floats(2, 5, 3)).shape == (2, 2)


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_a_stateful_layer_keeps_its_state(keras, dtype):
    layer = keras.layers.LSTM(4, stateful=True)
    dense = keras.layers.Dense(5, dtype=dtype)
    model = randomised(keras.Sequential([keras.Input((None, 3), batch_size=2), layer, dense]))
    model(floats(2, 3, 3))
    before = [x.numpy() for x in layer.states]
    rnnc.compile(model, floats(2, 4, 3))
    assert before[0].any()
    np.testing.assert_equal([x.numpy() for x in layer.states], before)
