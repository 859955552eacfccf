"""Dtype policies, casts and narrow integers, against Keras."""

import numpy as np
import pytest
from edge_values import differences, edges
from keras_import.support import answers, imported, saved

import rnnc
from rnnc._api import import_program
from rnnc._ir.types import DOUBLE
from rnnc._reference import interpret

WIDE = {"dtype": "float64"}


def doubles(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def with_random_weights(model):
    for seed, weight in enumerate(model.weights):
        values = 0.5 * doubles(*weight.shape, seed=seed)
        weight.assign((abs(values) if "variance" in weight.name else values).astype(np.asarray(weight).dtype))
    return model


def operations(keras):
    return keras.ops if hasattr(keras, "ops") else pytest.importorskip("tensorflow")


def assert_each_agrees(model, x, source=None, floor=1e-13):
    """Integers leave an engine as int64."""
    program = import_program(source or model)
    results = zip(program.outputs, interpret(program, x), answers(model, x), strict=True)
    wrong = {
        port.name: differences(
            y.astype(port.dtype), z.astype("i8") if z.dtype.kind in "iu" else z, floor=floor
        )
        for port, y, z in results
    }
    assert not any(wrong.values()), {name: lines for name, lines in wrong.items() if lines}


def every_kind(keras, x, **policy):
    layers = keras.layers
    masked = layers.Masking(**policy)(x)
    grid = layers.Reshape((6, 2, 2), **policy)(x)
    return [
        layers.Dense(3, "selu", **policy)(x),
        layers.LSTM(3, return_sequences=True, **policy)(masked),
        layers.Bidirectional(layers.GRU(3, **policy), **policy)(masked),
        layers.RNN(layers.SimpleRNNCell(3, "mish", **policy), **policy)(x),
        layers.ConvLSTM1D(2, 2, **policy)(grid),
        layers.TimeDistributed(layers.Dense(2, **policy), **policy)(x),
        layers.Conv1D(2, 3, **policy)(x),
        layers.GlobalAveragePooling1D(**policy)(masked),
        layers.BatchNormalization(**policy)(x),
        layers.LayerNormalization(**policy)(x),
        layers.Normalization(mean=0.1, variance=0.3, axis=None, **policy)(x),
        layers.Rescaling(0.1, 0.3, **policy)(x),
        layers.Attention(**policy)([masked, masked], use_causal_mask=True),
        keras.Sequential([layers.Dense(2, **policy)])(x),
        (x - 0.1) * np.array([0.1, 0.2, 0.3, 0.7]) / 3,
    ]


def padded():
    x = doubles(3, 6, 4)
    x[0, 4:], x[1, :2] = 0, 0
    return x


def test_a_float64_policy(keras, tmp_path):
    x = keras.Input((6, 4), **WIDE)
    model = with_random_weights(keras.Model(x, every_kind(keras, x, **WIDE)))
    for source in (model, saved(model, tmp_path, "keras"), saved(model, tmp_path, "h5")):
        assert_each_agrees(model, padded(), source)


def test_a_float32_layer_casts_what_it_is_given(keras, tmp_path):
    x = keras.Input((6, 4), **WIDE)
    model = with_random_weights(keras.Model(x, every_kind(keras, x)))
    for source in (model, saved(model, tmp_path, "keras")):
        assert_each_agrees(model, padded(), source, floor=1e-6)


def test_timestamps_are_subtracted_before_a_layer_rounds_them(keras, tmp_path):
    x = keras.Input((None, 1), dtype="int64")
    seconds = operations(keras).cast(x, "float64")
    outputs = [keras.layers.GRU(3)(seconds - 1_700_000_000.5), x / 86_400]
    model = with_random_weights(keras.Model(x, outputs))
    for source in (model, saved(model, tmp_path, "keras")):
        assert_each_agrees(model, 1_700_000_000 + np.arange(10).reshape(2, 5, 1), source, floor=1e-6)


def test_fully_masked_attention_in_keras_2(keras2):
    for policy, scale in ((WIDE, 1), ({}, 30)):
        x = keras2.Input((6, 4), **policy)
        masked = keras2.layers.Masking(**policy)(x)
        y = keras2.layers.MultiHeadAttention(2, 3, **policy)(
            masked, masked, attention_mask=np.eye(6, k=1)[None] > 0
        )
        model = with_random_weights(keras2.Model(x, y))
        assert_each_agrees(model, scale * padded(), floor=1e-6 * scale**2)


def test_a_stateful_model_streams_in_float64(keras):
    layers = [keras.layers.Conv1D(2, 2, **WIDE), keras.layers.LSTM(3, stateful=True, **WIDE)]
    model = with_random_weights(keras.Sequential([keras.Input((4, 2), batch_size=1, **WIDE), *layers]))
    stream = rnnc.compile(model).stream(batch=1)
    for chunk in doubles(3, 1, 4, 2):
        assert not differences(stream(chunk), model(chunk), floor=1e-13)


@pytest.mark.parametrize("settings", [WIDE, {"autocast": False}, {}], ids=str)
def test_a_subclass_takes_the_floats_that_it_computes_in(keras, settings):
    class Age(keras.Model):
        def call(self, x):
            return x - 1_700_000_000.0

    model, x = Age(**settings), 1.7e9 + 1000 * doubles(2, 3)
    assert not differences(rnnc.compile(model, (x,))(x), model(x))


def test_a_float32_model_holds_no_doubles(keras):
    x = keras.Input((6, 4))
    program = import_program(keras.Model(x, every_kind(keras, x)), (padded(),))
    assert all(y.type.dtype != DOUBLE for node in program.graph.walk() for y in node.outputs)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_integers_wrap_round(keras, dtype, tmp_path):
    ops, x = operations(keras), keras.Input((5,), dtype=dtype)
    total, mean = (ops.sum, ops.mean) if hasattr(keras, "ops") else (ops.reduce_sum, ops.reduce_mean)
    outputs = [x + x + x, x * 3, x / 7, total(x, 1), mean(x, 1), ops.cumsum(x, 1), ops.cast(x, "uint8") + 100]
    model = keras.Model(x, [*outputs, keras.layers.Add()([x, x, x]), keras.layers.Concatenate()([x, x]) * 3])
    values = np.random.default_rng(0).integers(1, np.iinfo(dtype).max // 2, (3, 5), dtype)
    for source in (model, saved(model, tmp_path, "keras")):
        assert_each_agrees(model, values, source)


def test_casts_divisions_and_tails(keras):
    ops, values = operations(keras), edges("float32")[None]
    x = keras.Input((values.size,))
    outputs = [ops.cast(ops.cast(x, name), "float32") for name in ("float16", "bfloat16", "int32")]
    model = keras.Model(x, [*outputs, x // 0.1, keras.layers.Activation("gelu")(x)])
    for got, expected in zip(rnnc.compile(model)(values), answers(model, values), strict=True):
        assert not differences(got, expected, values)


def test_a_half_precision_policy_computes_in_float32(keras):
    x, values = keras.Input((4,)), doubles(3, 4).astype("float32")
    layer = keras.layers.Dense(2, dtype="mixed_float16")
    model = with_random_weights(keras.Model(x, layer(x)))
    kernel, bias = layer.get_weights()
    assert not differences(imported(model, values)[0].astype("float32"), values @ kernel + bias)
