"""Operators whose sizes are symbolic, and older forms of operators, against ONNX Runtime.

The backend suite covers only fixed shapes and the newest opset of each operator.
"""

import itertools

import numpy as np
import pytest
from helpers import assert_close
from onnx_models import assert_agrees, assert_imports, model_of, normal, runtime_results

import rnnc
from rnnc._importers.onnx import import_model
from rnnc._importers.options import Options
from rnnc._reference import interpret

LENGTH = "shape = Shape(x)  n = Slice(shape, two, three)"
CONSTANTS = {
    "one": [1], "two": [2], "three": [3], "back": [-1], "unit": 1, "nought": 0, "far": [2**63 - 1],
    "k": normal(4, 2, 3), "kt": normal(4, 3, 3), "pads": [0, 0, 2, 0, -1, 3], "grow": np.float32([1, 1, 2.5]),
    "twice": np.float32([1, 1, 2]), "shrink": np.float32([1, 1, 0.7]), "share": np.float32(0.7),
    "gain": normal(4), "window": normal(4), "repeats": [2, 1, 3],
}  # fmt: skip


def operator_model(nodes, opset):
    used = {
        name: x
        for name, x in CONSTANTS.items()
        if name in nodes.replace(",", " ").replace("(", " ").replace(")", " ").split()
    }
    return model_of(f"(float[N, 4, T] x) => (y) {{ {nodes} }}", opset, **used)


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        ('y = Conv<auto_pad = "SAME_UPPER", strides = [2], group = 2>(x, k)', 17),
        ('y = Conv<auto_pad = "SAME_LOWER", strides = [3], group = 2>(x, k)', 17),
        ('y = ConvTranspose<auto_pad = "SAME_LOWER", strides = [2]>(x, kt)', 17),
        ("y = ConvTranspose<strides = [3], dilations = [2], group = 2, "
         "pads = [1, 2], output_padding = [2]>(x, kt)", 17),
        ("y = AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1], "
         "ceil_mode = 1, count_include_pad = 1>(x)", 19),
        ("y = AveragePool<kernel_shape = [3], strides = [3], dilations = [2], "
         "ceil_mode = 1, count_include_pad = 1>(x)", 19),
        ('y = AveragePool<kernel_shape = [4], strides = [2], auto_pad = "SAME_UPPER">(x)', 11),
        ("top, y = MaxPool<kernel_shape = [3], strides = [2], pads = [1, 0], ceil_mode = 1>(x)", 12),
        ("y = GlobalLpPool<p = 3>(x)", 17),
        *((f'y = Pad<mode = "{mode}">(x, pads)', 19) for mode in ("reflect", "edge", "wrap")),
        ("y = Pad<pads = [0, 1, 2, 0, 0, 1], value = 1.5>(x)", 9),
        ('y = Resize(x, "", twice)', 17),
        ('y = Resize(x, "", shrink)', 17),
        ('y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, "", grow)', 17),
        ("y = Resize(x, shrink)", 10),
        ('y = Upsample<mode = "nearest">(x, grow)', 9),
        ("y = Softmax(x)", 11),
        ("y = Hardmax<axis = 1>(x)", 11),
        ("y = Clip<min = -0.5>(x)", 9),
        ("y = Slice<starts = [1, -3], ends = [3, 1000], axes = [1, 2]>(x)", 9),
        ("best, y = TopK<k = 3>(x)", 9),
        (f"{LENGTH}  half = Div(n, two)  y, places = TopK<largest = 0>(x, half)", 17),
        ("a, y = Split<axis = 2, num_outputs = 2>(x)", 18),
        ("y = Tile(x, repeats)", 17),
        ("y = Trilu(x, unit)", 17),
        ('y = Einsum<equation = "nct,ncs->nts">(x, x)', 17),
        ("y = InstanceNormalization(x, gain, gain)", 17),
        ("y = com.microsoft.BiasGelu(t, gain)  t = Transpose<perm = [0, 2, 1]>(x)", 17),
        ("a = com.microsoft.QuickGelu(x)  y = com.microsoft.Gelu(a)", 17),
        ("y = com.microsoft.FastGelu(x)", 17),
        ('y = com.microsoft.FusedConv<group = 2, activation = "Clip", '
         "activation_params = [-0.5, 2.0]>(x, k)", 17),
        ('a = Flatten(x)  y = com.microsoft.FusedGemm<transB = 1, activation = "LeakyRelu", '
         "activation_alpha = 0.3>(a, a)", 17),
        ("y = com.microsoft.FusedMatMul<alpha = 0.5, transA = 1, "
         "transBatchA = 1, transBatchB = 1>(x, x)", 17),
        ("t = Transpose<perm = [0, 2, 1]>(x)  a = Tanh(t) "
         "y = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(t, a, gain, window, gain)", 17),
        ("a = ReduceSum(x, one)  b = Transpose<perm = [0, 2, 1]>(a)  y = STFT(b, unit, window)", 17),
        (f"{LENGTH}  f = Cast<to = 1>(n)  g = Mul(f, share)  c = Ceil(g) "
         "e = Cast<to = 7>(c)  y = Slice(x, one, e, two)", 17),
        (f"{LENGTH}  odd = Mod(n, two)  e = Sub(n, odd)  y = Slice(x, odd, e, two)", 17),
        (f"{LENGTH}  big = Greater(n, three)  s = Cast<to = 6>(n)  w = Cast<to = 7>(s) "
         "e = Where(big, w, two)  y = Expand(unit, e)", 17),
        (f"{LENGTH}  s = Squeeze(n)  d = Neg(unit)  y = Range(s, nought, d)", 17),
    ],
)  # fmt: skip
def test_operator_at_several_sizes(nodes, opset):
    assert_agrees(
        operator_model(nodes, opset), *({"x": normal(n, 4, t)} for n, t in [(1, 5), (3, 10), (2, 12)])
    )


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_clamp_as_the_runtime_does(step):
    ends = [-(2**63) + 1, -9, -2, -1, 0, 2, 9]
    pairs = list(itertools.product([*ends, 2**63 - 1], ends))
    nodes = " ".join(f"y{i} = Slice(x, s{i}, e{i}, axis, step)" for i in range(len(pairs)))
    bounds = {f"{side}{i}": [end] for i, pair in enumerate(pairs) for side, end in zip("se", pair)}
    outputs = ", ".join(f"y{i}" for i in range(len(pairs)))
    model = model_of(f"(float[T] x) => ({outputs}) {{ {nodes} }}", axis=[0], step=[step], **bounds)
    program = import_model(model, Options())
    for x in (normal(1), normal(5), normal(12)):
        for got, wanted in zip(interpret(program, x), runtime_results(model, {"x": x}), strict=True):
            assert_close(got, wanted)


def test_narrow_integers_wrap_round():
    model = model_of("""(int32[N] x) => (square, byte, small, mean) {
        square = Mul(x, x)  byte = Cast<to = 2>(x)  small = Cast<to = 3>(x)  mean = ReduceMean(x)
    }""")
    assert_agrees(model, {"x": np.array([-70001, -129, -1, 200, 300, 65536], np.int32)})


@pytest.mark.parametrize(
    "node", ["Gather<axis = 1>(x, i)", "GatherElements<axis = 1>(x, i)", "GatherND(x, i)"]
)
def test_an_index_out_of_range_names_its_node(node):
    engine = rnnc.compile(model_of(f"(float[N, 3] x, int64[N, 2] i) => (y) {{ y = {node} }}"))
    with pytest.raises(rnnc.InputError, match="y: index 3 is out of range"):
        engine(normal(2, 3), np.array([[0, 3], [0, 0]]))


def test_an_expand_that_kept_the_examples_length():
    model = model_of("(float[1, T, 3] x) => (y) { y = Expand(x, shape) }", shape=[2, 7, 3])
    engine, x = rnnc.compile(model), normal(1, 9, 3)
    assert_close(engine(x), x.repeat(2, 0))
    with pytest.raises(rnnc.InputError, match="stretched to 7"):
        engine(x[:, :1])
    assert_agrees(model, {"x": x[:, :1]}, example=(x[:, :1],))


def test_a_reshape_fixes_a_dynamic_axis_unless_the_user_names_it():
    model = model_of(
        "(float[5, N, 3] x) => (y) { rows = Reshape(x, flat)  m = MatMul(rows, w)  y = Reshape(m, back) }",
        flat=[5, 3], back=[5, 1, 4], w=(w := normal(3, 4)),
    )  # fmt: skip
    x = normal(5, 2, 3)
    with pytest.raises(rnnc.InputError, match="must have size 1"):
        rnnc.compile(model)(x)
    assert_close(rnnc.compile(model, shapes={"x": (5, "batch", 3)})(x), x @ w)


def test_opening_the_batch_leaves_a_column_a_column():
    model = model_of("(float[5, 1] x) => (y) { y = Reshape(x, column) }", column=[-1, 1])
    x = normal(5, 3)
    assert_close(rnnc.compile(model, shapes={"x": (5, "batch")})(x), x.reshape(-1, 1))


@pytest.mark.parametrize("least", [1, 6], ids=["known", "by size"])
@pytest.mark.parametrize("element", [1, 7, 9], ids=["float", "int64", "bool"])
def test_a_test_of_a_size_stays_boolean(least, element):
    """Python's True is an int too. Taken for one, its negation would be the bitwise -2."""
    model = model_of(f"""(float[N, 3] x) => (enough, y) {{
        size = Size(x)  enough = LessOrEqual(least, size)  few = Not(enough)  y = Cast<to = {element}>(few)
    }}""", least=least)  # fmt: skip
    assert_imports(model, {"x": normal(1, 3)}, {"x": normal(4, 3)})
