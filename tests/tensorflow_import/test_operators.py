"""Each operator against TensorFlow, and the registry against TensorFlow's definitions."""

import inspect

import numpy as np
import pytest
from tensorflow_import.graphs import Graph, floats, ints, tf, tf1

import rnnc
from rnnc._importers.tensorflow.decoding import Library
from rnnc._importers.tensorflow.operators import elementwise
from rnnc._importers.tensorflow.registry import CONVERTERS
from rnnc._reference import interpret

raw = tf.raw_ops
OF_BOOLEANS = {"LogicalAnd", "LogicalOr", "LogicalNot"}
OF_BITS = {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "Invert"}


@pytest.mark.parametrize("name", sorted(set(CONVERTERS) - {"LoopSwitch"}))
def test_a_converter_has_the_results_attributes_and_defaults_of_its_operator(name):
    from tensorflow.python.framework import op_def_registry

    converter, definition = CONVERTERS[name], op_def_registry.get(name)
    results = [item.name for item in definition.output_arg]
    assert converter.results.split()[: len(results)] == (results if len(results) > 1 else [])
    for attribute in definition.attr:
        if converter.ignores(attribute.name):
            continue
        default = converter.signature.parameters[attribute.name].default
        if attribute.HasField("default_value"):
            node = tf1.NodeDef(name="node", attr={"value": attribute.default_value})
            wanted = Library(tf1.GraphDef()).nodes([node])["node"].attributes["value"]
            assert default is not inspect.Parameter.empty
            assert (list(default) if isinstance(default, tuple) else default) == pytest.approx(wanted)


def apply_raw(name, *operands):
    function = getattr(raw, name)
    return function(**dict(zip(inspect.signature(function).parameters, operands)))


def test_elementwise_functions():
    def build(x, y, a, b):
        results = []
        binary = [*elementwise._BINARY, "AddV2", "Sub", "Mul", "Less", "LessEqual", "Greater", "GreaterEqual"]
        for name in [*elementwise._UNARY, "Floor", *binary, "Equal", "NotEqual"]:
            operands = (x > 0, y > 0) if name in OF_BOOLEANS else (a, b) if name in OF_BITS else (x, y)
            results.append(apply_raw(name, *operands[: 1 + (name in binary or "Equal" in name)]))
        for name in ("Div", "FloorDiv", "FloorMod", "Mod", "Mul", "AddV2", "Sub", "Maximum", "TruncateDiv"):
            results.append(apply_raw(name, a, b))
        return [*results, tf.cast(a, tf.uint8), tf.cast(x * 50, tf.int32), tf.cast(x, tf.bool)]

    x, y = floats(3, 5), floats(5)
    x[0, :2], y[0] = 0, 0
    a, b = ints([7, -7, 2**31 - 1, 0], [300, -300, 5, -(2**31) + 9]), ints(2, 3, 11, -4)
    graph = Graph(build, x=[None, 5], y=[5], a=(tf.int32, [None, 4]), b=(tf.int32, [4]))
    graph.check({"x": x, "y": y, "a": a, "b": b})


def shapes(x, ids):
    batch, steps = tf.shape(x)[0], tf.shape(x)[1]
    return [
        tf.reshape(tf.reshape(x, [-1, 6]), [batch, steps, 2, 3]),
        tf.squeeze(x[:, :1], 1),
        tf.transpose(x, [2, 0, 1]),
        tf.tile(x, [2, batch, 1]),
        tf.broadcast_to(x[:, :1], [2, batch, steps, 6]),
        tf.concat([x, tf.fill([batch, steps // 2 + steps % 3, 6], 2.0)], 1),
        tf.stack(tf.unstack(x, axis=2)[::2], -1),
        *tf.split(x, [1, -1, 2], -1),
        *(tf.pad(x, [[0, 0], [1, 2], [2, 0]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")),
        tf.pad(ids, [[1, 0], [0, 2]], constant_values=7),
        tf.reverse(x, [0, -1]),
        tf.reverse_sequence(tf.transpose(x), ids[:, 0], seq_axis=1, batch_axis=2),
        *(tf.linalg.band_part(x, 1, 2), tf.eye(steps), tf.roll(x, [2, -ids[0, 0]], [1, 2])),
        *raw.ListDiff(x=[4, 1, 3, 0], y=[3]),
        tf.range(2, steps * 2, 3),
        tf.range(0.0, tf.cast(steps, tf.float32), 0.5),
        tf.one_hot(ids - 1, 3, 2.0, -1.0, axis=1),
        tf.sequence_mask(ids[:, 0], steps),
        *(tf.size(x), tf.shape(x, tf.int64), raw.Rank(input=x), tf.ones_like(ids), tf.zeros_like(x)),
        tf.math.invert_permutation(tf.argsort(x[0, 0])),
    ]


def slices(x, ids):
    at = ids[0, 0]
    return [
        *(x[:, -1], x[::-1, 1:, ::-2], x[..., None, 2], x[None, :, None, -3:-1], x[0, ..., 1:], x[:, 99:]),
        *(x[:, at], x[:, -at - 1, 2], x[..., at : at + 2], x[:, : tf.shape(x)[1] - 1]),
        tf.slice(x, [0, 1, at], [-1, 2, 2]),
        tf.gather(floats(4, 3), ids),
        tf.gather(x, ids, axis=-1),
        tf.gather(x, ids, batch_dims=1),
        tf.gather(x, ids, axis=2, batch_dims=1),
        tf.gather_nd(x, tf.stack([tf.range(tf.shape(x)[0]), ids[:, 0]], 1)),
        tf.scatter_nd(ids[:, :1], x, [4, tf.shape(x)[1], 6]),
        tf.tensor_scatter_nd_update(x, [[0, 1]], x[:1, 0]),
        *(
            getattr(tf, f"tensor_scatter_nd_{how}")(x[0], ids[:, :1], x[:, 0])
            for how in ("add", "sub", "max")
        ),
    ]


def reductions(x, ids):
    folds = (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod)
    return [
        *(
            fold(y, axis, keepdims=axis == 1)
            for fold in folds
            for y, axis in ((x, 1), (x, [0, -1]), (ids, 1))
        ),
        *(tf.reduce_any(x > 1, 1), tf.reduce_all(x > -2), tf.reduce_logsumexp(x, 1), tf.norm(x, axis=-1)),
        *(tf.argmax(x, 1), tf.argmin(ids, 1, tf.int32), *tf.math.top_k(x, 2)),
        *(tf.cumsum(x, 1, exclusive=True, reverse=True), tf.math.cumprod(x, -1)),
        tf.matmul(x[0], x[0], transpose_a=True),
        tf.matmul(x, x, transpose_b=True),
        *(tf.nn.l2_loss(x), tf.math.unsorted_segment_sum(x, ids[:, 0] - 1, 4)),
        tf.einsum("btc,cd->bdt", x, floats(6, 2)),
        tf.tensordot(x, floats(6, 2), 1),
        *(tf.nn.softmax(x, 1), tf.nn.log_softmax(x), tf.nn.leaky_relu(x, 0.3), tf.nn.gelu(x), tf.nn.silu(x)),
        tf.nn.sparse_softmax_cross_entropy_with_logits(ids[:, 0], x[:, 0]),
        tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(x[:, 1]), x[:, 0]),
        *(raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.2), tf.add_n([x, x, -x])),
        *(tf1.where(ids[:, 0] > 1, x, -x), tf.where(~(x > 0), 1.0, x)),
    ]


def layers(x, ids):
    image = tf.reshape(tf.tile(x, [1, 1, 5]), [tf.shape(x)[0], -1, 5, 6]) * floats(5, 1)
    kernel, scale = floats(3, 2, 6, 4), floats(6)
    moments = {"mean": floats(6, seed=1), "variance": floats(6) ** 2, "is_training": False}
    wider = [tf.shape(x)[0], tf.shape(x)[1] * 2, 10, 4]
    return [
        tf.nn.bias_add(tf.nn.conv2d(image, kernel, [2, 1], "SAME"), floats(4)),
        tf.nn.conv2d(image, kernel, 1, [[0, 0], [2, 1], [0, 1], [0, 0]], dilations=[1, 2]),
        tf.nn.conv1d(x, kernel[:, 0], 2, "VALID"),
        tf.nn.convolution(x, kernel[:, 0], padding="SAME", dilations=3),
        tf.nn.conv3d(image[:, None], kernel[None], [1, 1, 1, 2, 1], "SAME"),
        tf.nn.depthwise_conv2d(image, kernel, [1, 2, 2, 1], "SAME"),
        tf.nn.conv2d_transpose(image, floats(3, 4, 4, 6), wider, 2),
        *(
            pool(image, [3, 2], 2, mode)
            for pool in (tf.nn.max_pool, tf.nn.avg_pool)
            for mode in ("SAME", "VALID")
        ),
        tf.nn.max_pool1d(x, 2, 2, "SAME"),
        tf.nn.lrn(image, 2, 0.5, 0.3, 0.75),
        tf.nn.avg_pool3d(image[:, None], 2, 1, "SAME"),
        tf1.nn.fused_batch_norm(image, scale, -scale, epsilon=0.01, **moments)[0],
        *tf1.nn.fused_batch_norm(image, scale, -scale),
        tf.nn.bias_add(tf.transpose(image, [0, 3, 1, 2]), scale, "NCHW"),
        *(tf.image.resize(image, [7, 8], method) for method in ("nearest", "bilinear")),
        *(tf1.image.resize_bilinear(image, [7, 8], align_corners=align) for align in (False, True)),
    ]


def spectra(x, ids):
    spectrum = tf.signal.stft(tf.reshape(x, [tf.shape(x)[0], -1]), 12, 4, 16)
    parts = [tf.abs(spectrum), tf.math.real(spectrum), tf.math.imag(spectrum), tf.signal.irfft(spectrum)]
    return [*parts, tf.signal.mfccs_from_log_mel_spectrograms(x), tf.abs(spectrum[:, None, 1:] * (1 + 2j))]


@pytest.mark.parametrize("build", [shapes, slices, reductions, layers, spectra])
def test_operators_at_two_sizes(build):
    Graph(build, x=[None, None, 6], ids=(tf.int32, [None, 2])).check(
        {"x": floats(3, 7, 6), "ids": ints([2, 0], [3, 1], [0, 0])},
        {"x": floats(2, 4, 6), "ids": ints([1, 3], [1, 2])},
    )


def test_quantised_weights():
    def build(x):
        stored = [
            tf.constant(np.array([-128, 3, 127, -9]).astype(q.as_numpy_dtype), q)
            for q in (tf.quint8, tf.qint8)
        ]
        modes = ("MIN_COMBINED", "MIN_FIRST", "SCALED")
        return [x * tf.quantization.dequantize(w, -0.73, 1.1, mode) for w in stored for mode in modes]

    Graph(build, x=[None, 4]).check({"x": floats(3, 4)})


def test_constants_of_every_width():
    types = (tf.float16, tf.bfloat16, tf.float64, tf.int8, tf.uint16, tf.int64, tf.uint32, tf.bool)
    values = (np.float32(3), np.full((2, 3), 5.0), np.arange(6.0))

    def build(x):
        constants = [tf.constant(value.astype(type.as_numpy_dtype)) for type in types for value in values]
        return [x + tf.cast(y, tf.float32) for y in [*constants, tf.constant([1.5, 2.5], shape=[2])]]

    Graph(build, x=[]).check({"x": 1.0})


@pytest.mark.parametrize("bad", [-1, 4])
def test_an_id_out_of_range_fails_the_call(bad):
    for read in (tf.gather, lambda table, ids: tf.gather_nd(table, ids[:, None])):
        program = Graph(lambda ids, read=read: read(floats(4, 3), ids), ids=(tf.int32, [None])).program()
        with pytest.raises(rnnc.InputError, match=f"{bad} is out of range"):
            interpret(program, ints(0, bad))
