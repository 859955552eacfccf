"""Recurrent layers and masks, against both generations of Keras."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close
from keras_import.support import IDS, answers, assert_same, check, floats, imported, randomised, saved

import rnnc
from rnnc._importers.keras.model import flatten


def embedded(keras, width=4):
    ids = keras.Input((None,), dtype="int32", name="ids")
    return ids, keras.layers.Embedding(7, width, mask_zero=True)(ids)


def test_cells_directions_and_states(keras, tmp_path):
    layers = keras.layers
    x, h, c = keras.Input((None, 3)), keras.Input((5,)), keras.Input((5,))
    both = {"return_sequences": True, "return_state": True}
    outputs = [
        layers.LSTM(5, **both)(x, initial_state=[h, c]),
        layers.LSTM(2, go_backwards=True, recurrent_activation="hard_sigmoid", use_bias=False, **both)(x),
        layers.LSTM(2, activation="selu")(x),
        layers.GRU(5, reset_after=False, go_backwards=True)(x, initial_state=h),
        layers.GRU(4, activation="softsign", **both)(x),
        layers.GRU(2, activation="swish")(x),
        layers.GRU(2, activation="gelu", reset_after=False)(x),
        layers.SimpleRNN(4, activation="relu", return_sequences=True)(x),
        layers.SimpleRNN(4, activation="softmax")(x),
        layers.RNN([layers.LSTMCell(4), layers.GRUCell(2), layers.SimpleRNNCell(3)], **both)(x),
        layers.RNN(layers.GRUCell(5))(x, initial_state=[c]),
        layers.Bidirectional(layers.GRU(5, return_state=True))(x, initial_state=[h, c]),
        layers.Bidirectional(layers.LSTM(2), backward_layer=layers.GRU(3, go_backwards=True))(x),
    ]
    inputs = floats(2, 4, 3), floats(2, 5), floats(2, 5, seed=1)
    check(keras.Model([x, h, c], flatten(outputs)), tmp_path, *inputs)


def test_masked_recurrent_layers(keras, tmp_path):
    layers, (ids, x) = keras.layers, embedded(keras)
    sequences = {"return_sequences": True}
    y, h, c = layers.LSTM(3, return_state=True, **sequences)(x)
    outputs = [
        y, h, c,
        layers.GRU(2)(y),
        layers.LSTM(3, **sequences)(x, initial_state=[h, c]),
        layers.GRU(3, return_sequences=True)(x, mask=ids > 2),
        layers.GRU(2, go_backwards=True, **sequences)(x),
        layers.SimpleRNN(2, zero_output_for_mask=True)(x),
        layers.RNN([layers.GRUCell(2), layers.LSTMCell(3)], **sequences)(x),
        layers.Bidirectional(layers.SimpleRNN(2))(x),
        layers.SimpleRNN(2)(layers.Bidirectional(layers.SimpleRNN(2, **sequences))(x)),
    ]  # fmt: skip
    for mode in ("sum", "mul", "ave", None):
        outputs.append(layers.Bidirectional(layers.SimpleRNN(2, **sequences), mode)(x))
    if keras.__name__ == "keras":
        outputs.append(layers.GRU(3)(x, initial_state=h, mask=ids > 2))
    check(keras.Model(ids, flatten(outputs)), tmp_path, IDS)


def test_masks_pass_through_each_layer_as_in_keras(keras, tmp_path):
    layers, (ids, x) = keras.layers, embedded(keras)
    other = keras.Input((None, 4))
    masked, plain = layers.Masking(2.0)(other), layers.Conv1D(4, 1)(other)
    inner = keras.Sequential([keras.Input((None, 4)), layers.Dense(4), layers.Dropout(0.5)])
    single = [
        layers.Dense(4), layers.Activation("tanh"), layers.Dropout(0.1), layers.SpatialDropout1D(0.1),
        layers.BatchNormalization(), layers.LayerNormalization(), layers.LeakyReLU(), layers.ReLU(),
        layers.Conv1D(4, 3, padding="same"), layers.MaxPooling1D(1), layers.Reshape((-1, 4)),
        layers.Permute((1, 2)), layers.Identity(), layers.Rescaling(2.0), layers.UnitNormalization(),
        layers.Normalization(mean=1.0, variance=2.0), layers.TimeDistributed(layers.Dense(4)), inner,
        layers.EinsumDense("abc,cd->abd", (None, 4)), layers.ZeroPadding1D(0), layers.Masking(),
    ]  # fmt: skip
    merges = [layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Minimum]
    probed = [layer(x) for layer in single] + [x * 2, layers.Concatenate(1)([x, masked])]
    for merge in (*merges, layers.Concatenate, layers.Attention):
        probed += [merge()([x, masked]), merge()([x, plain]), merge()([plain, masked])]
    # The mean skips masked steps, so it shows the mask.
    means = [layers.GlobalAveragePooling1D()(y) for y in probed]
    values = floats(4, 6, 4)
    values[:, 1:3], values[0, 4, :2] = 2, 2
    check(keras.Model([ids, other], means + probed), tmp_path, IDS[[0, 1, 2, 4]], values)


def test_masked_attention(keras, tmp_path):
    layers, (ids, x) = keras.layers, embedded(keras)
    other = keras.Input((None,), dtype="int32")
    memory = layers.Embedding(7, 4, mask_zero=True)(other)

    def fresh(y):
        return layers.Dense(4)(y)

    query = fresh(x)
    residual = layers.Add()([query, layers.MultiHeadAttention(2, 3)(query, query)])
    outputs = [
        layers.Attention(use_scale=True)([x, memory], use_causal_mask=True, return_attention_scores=True),
        layers.Attention(use_scale=True, score_mode="concat")(
            [x, memory, fresh(memory)], use_causal_mask=True
        ),
        layers.AdditiveAttention()([x, x], use_causal_mask=True),
        layers.MultiHeadAttention(2, 3, 5, dropout=0.1)(fresh(x), fresh(memory), use_causal_mask=True),
        layers.MultiHeadAttention(3, 2, use_bias=False, output_shape=(2, 3))(
            fresh(x), fresh(memory), fresh(memory), return_attention_scores=True
        ),
        layers.SimpleRNN(2)(residual),
    ]
    check(keras.Model([ids, other], flatten(outputs)), tmp_path, IDS, IDS[::-1, :4].copy())


def test_convolutional_lstm(keras, tmp_path):
    layers, x = keras.layers, keras.Input((None, 5, 6, 2))
    line = layers.Reshape((-1, 30, 2))(x)
    outputs = [
        layers.ConvLSTM2D(3, (3, 2), strides=(2, 1), return_sequences=True, return_state=True)(x),
        layers.Bidirectional(layers.ConvLSTM1D(2, 2, padding="same", return_sequences=True))(line),
        layers.ConvLSTM1D(3, 2, activation="softmax", return_state=True)(line),  # over the channels
    ]
    check(keras.Model(x, flatten(outputs)), tmp_path, floats(2, 3, 5, 6, 2))


def test_what_only_keras_2_has(keras2, tmp_path):
    layers, x = keras2.layers, keras2.Input((None, 3))
    masked = layers.Masking()(x)
    outputs = [
        layers.LSTM(4, time_major=True, return_sequences=True, return_state=True)(masked),
        layers.Bidirectional(layers.GRU(2, time_major=True, return_sequences=True))(masked),
        layers.Bidirectional(layers.SimpleRNN(2, go_backwards=True, return_sequences=True))(masked),
        layers.ThresholdedReLU(0.3)(x),
    ]
    values = floats(4, 5, 3)
    values[1:3, 2:] = 0
    check(keras2.Model(x, flatten(outputs)), tmp_path, values)


def test_a_masked_lstm_in_native_code(keras):
    """Zero ids are skipped wherever they are, padded steps repeat the output, and an empty row gives zero."""
    ids, x = embedded(keras)
    model = randomised(keras.Model(ids, keras.layers.LSTM(5, return_sequences=True)(x)))
    engine = rnnc.compile(model)
    y = engine(IDS)
    assert_close(y, answers(model, IDS)[0])
    assert_close(y[0, 3], engine([[3, 4]])[0, 1])
    assert_close(y[1, 3], engine([[3, 4]])[0, 1])
    assert (y[2, 3:] == y[2, 2]).all() and y[2, 2].any()
    assert not y[3].any()
    with pytest.raises(rnnc.InputError, match="id"):
        engine([[7]])


def test_a_bidirectional_lstm_step_by_step_in_native_code(keras3):
    x, states = keras3.Input((None, 3)), [keras3.Input((4,)) for _ in range(4)]
    layer = keras3.layers.Bidirectional(keras3.layers.LSTM(4, return_state=True))
    model = randomised(keras3.Model([x, *states], layer(x, initial_state=states)))
    engine, state = rnnc.compile(model), [np.zeros((2, 4), "float32")] * 4
    for step in range(3):
        frame = floats(2, 1, 3, seed=step)
        results = engine(frame, *state)
        assert_same(results, answers(model, frame, *state))
        assert all((a == b).all() for a, b in zip(results, engine([frame, *state])))  # it keeps no state
        state = results[1:]
        assert all(part.all() for part in state)


def test_a_stateful_model_is_a_stream(keras, tmp_path):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((4, 3), batch_size=2),
            layers.LSTM(5, stateful=True, return_sequences=True),
            layers.GRU(4, stateful=True, return_sequences=True),
            layers.Dense(2),
        ]
    )
    x = floats(2, 12, 3)
    engine = rnnc.compile(saved(randomised(model), tmp_path, "keras"))
    expected = np.concatenate([answers(model, chunk)[0] for chunk in np.split(x, 3, 1)], 1)
    stream = engine.stream(batch=2)
    assert_close(np.concatenate([stream(chunk) for chunk in np.split(x, [1, 7], 1)], 1), expected)
    assert_close(engine(x), expected)


def test_layers_that_are_not_stateful_start_afresh_in_each_chunk(keras):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((4, 3), batch_size=2),
            layers.Conv1D(3, 2, padding="causal"),
            layers.Bidirectional(layers.GRU(2, stateful=True, return_sequences=True)),
            layers.SimpleRNN(3),
        ]
    )
    engine = rnnc.compile(randomised(model))
    stream = engine.stream(batch=2)
    for seed in range(3):
        chunk = floats(2, 4, 3, seed=seed)
        assert_close(stream(chunk), answers(model, chunk)[0])


def test_hard_sigmoid_keeps_the_slope_of_its_version(keras, tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Activation("hard_sigmoid")])
    (y,) = imported(saved(model, tmp_path, "h5"), np.ones((1, 1)))
    assert y.item() == pytest.approx(2 / 3 if keras.__name__ == "keras" else 0.7)


def test_keras_3_on_the_torch_backend(keras3):
    code = """
import keras, numpy as np, rnnc
from keras import layers
assert keras.backend.backend() == "torch"
ids = keras.Input((None,), dtype="int32")
x = layers.Embedding(9, 4, mask_zero=True)(ids)
model = keras.Model(ids, layers.Dense(2)(2 * layers.Bidirectional(layers.GRU(3))(x)))
report = rnnc.verify(model, rnnc.compile(model), (np.array([[0, 3, 0, 4], [5, 6, 1, 0]], "int32"),))
assert report.ok, report
"""
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "KERAS_BACKEND": "torch"}, check=True)
