"""Custom operators, from the decorator to the saved engine."""

import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from nn.support import assert_all_close, normal, randomised

import rnnc
from rnnc import nn, tensor
from rnnc._importers import custom


@pytest.fixture(autouse=True)
def own_converters():
    before = dict(custom.registered)
    yield
    custom.registered.clear()
    custom.registered.update(before)


class Opaque(torch.nn.Module):
    """rnnc cannot follow it, since it leaves PyTorch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(20, 20))

    def forward(self, x, scale=1.0):
        y = np.cumsum(x.numpy() @ self.weight.numpy().T, 1) * scale
        return torch.from_numpy(y), {"last": torch.from_numpy(y[:, -1])}


class Outer(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        y, rest = self.inner(x.tanh(), scale=0.5)
        return y + rest["last"][:, None]


def convert_opaque(module, x, scale=1.0):
    def step(frame, total):
        total = total + frame @ module.weight.T * scale
        return total, total

    y, last = tensor.scan(step, x, tensor.zeros_like(x[:, 0]), axis=1)
    return y, {"last": last}


def compiled(model, *shape, check=True):
    return rnnc.compile(model, (torch.from_numpy(normal(*shape)),), check=check)


def test_a_module_class():
    model = randomised(Outer(Opaque()))
    with pytest.raises(rnnc.UnsupportedError, match=r"(?s)inner.*rnnc\.converter"):
        compiled(model, 1, 3, 20)
    rnnc.converter(Opaque)(convert_opaque)
    engine, x = compiled(model, 1, 3, 20), normal(4, 9, 20)
    expected = model(torch.from_numpy(x))
    assert rnnc.verify(model, engine).ok
    model.inner.weight.zero_()
    assert_all_close(engine(x), expected)


def test_verify_finds_a_wrong_converter():
    model = randomised(Outer(Opaque()))
    rnnc.converter(Opaque)(lambda module, x, scale: convert_opaque(module, x))
    report = rnnc.verify(model, compiled(model, 1, 3, 20, check=False))
    assert not report.ok
    assert "inner" in str(report)


def test_a_converter_may_use_the_cell_library():
    class Wrapped(torch.nn.GRU):
        pass

    @rnnc.converter(Wrapped)
    def convert(module, x):
        layer = nn.GRU(module.hidden_size, layout="TNC")
        layer.set_parameters(module.state_dict())
        return layer(x)

    model, x = randomised(Wrapped(5, 6)), normal(7, 3, 5)
    assert_all_close(compiled(model, 2, 1, 5)(x), model(torch.from_numpy(x)))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x) + 1


@torch.library.custom_op("nn_tests::cube", mutates_args=())
def cube(x: torch.Tensor, scale: float) -> torch.Tensor:
    return x**3 * scale


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        return torch.from_numpy(x.numpy() ** 3 * scale)


def numpy_cube(x, scale):
    return torch.from_numpy(x.numpy() ** 3 * scale)


@pytest.mark.parametrize(
    ("target", "call"),
    [
        (cube, lambda x: cube(x, 0.5)),
        (cube, lambda x: torch.ops.nn_tests.cube(x, 0.5)),
        (torch.ops.nn_tests.cube, lambda x: cube(x, scale=0.5)),
        (Cube, lambda x: Cube.apply(x, 0.5)),
        (numpy_cube, lambda x: numpy_cube(x, 0.5)),
    ],
    ids=["definition", "by torch.ops", "packet", "autograd", "plain function"],
)
def test_a_function(target, call):
    with pytest.raises(rnnc.UnsupportedError, match=r"rnnc\.converter"):
        compiled(Calling(call), 2, 3)
    rnnc.converter(target)(lambda x, scale: x**3 * scale)
    assert_all_close(compiled(Calling(call), 2, 3)(normal(5, 4)), normal(5, 4) ** 3 * 0.5 + 1)


def test_a_converter_overrules_rnncs_own():
    rnnc.converter(torch.tanh)(lambda x: tensor.clip(x, -1, 1))
    assert_all_close(
        compiled(Calling(torch.tanh), 2, 3, check=False)(normal(5, 4)), normal(5, 4).clip(-1, 1) + 1
    )


SMOOTH = """
<ir_version: 10, opset_import: ["": 20, "com.example": 1]>
smooth (float[time, 2] x) => (float[time, 2] y, float[2] last) <float[2] first = {1.0, -2.0}> {
    [filter] y, last = com.example.Smooth<decay = 0.75, mode = "causal", gain = float[2] {2, 3}>
        (x, "", first)
}
"""

PLUGIN = """
import rnnc
from rnnc import tensor

@rnnc.converter("onnx:com.example.Smooth")
def convert(x, unused, first, decay, mode, gain):
    assert unused is None and mode == "causal"
    return tensor.scan(lambda frame, mean: (gain * mean, decay * mean + frame), x, first)
"""


def command(folder, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "rnnc", *arguments], cwd=folder, capture_output=True, text=True
    )


def test_a_plugin_is_needed_only_to_compile(tmp_path):
    onnx.save(onnx.parser.parse_model(SMOOTH), tmp_path / "smooth.onnx")
    (tmp_path / "plugin.py").write_text(PLUGIN)
    np.save(tmp_path / "x.npy", x := normal(2, 2))
    refused = command(tmp_path, "compile", "smooth.onnx")
    assert refused.returncode
    assert '@rnnc.converter("onnx:com.example.Smooth")' in refused.stderr
    assert command(tmp_path, "compile", "smooth.onnx", "--plugin", "plugin.py").returncode == 0
    (tmp_path / "plugin.py").unlink()
    assert command(tmp_path, "run", "smooth.rnnc", "x.npy", "-o", "y.npz").returncode == 0
    means = [np.array([1.0, -2.0])]
    for frame in x:
        means.append(0.75 * means[-1] + frame)
    assert_all_close(dict(np.load(tmp_path / "y.npz")), {"y": np.array(means[:2]) * [2, 3], "last": means[2]})


WRONG = {
    "nothing": lambda x: None,
    "text": lambda x: "x",
    "an object": lambda x: object(),
    "a function": lambda x: (tensor.tanh, x),
    "an exception": lambda x: x.missing,
    "a key": lambda x: {}["missing"],
    "a torch function": lambda x: torch.tanh(x),
    "a NumPy function": lambda x: np.tanh(x),
    "a Python loop": lambda x: [x[i] for i in range(x.shape[0])],
}


@pytest.mark.parametrize("case", [*WRONG, "too few"])
def test_a_wrong_onnx_converter_is_named(case):
    wrong = {**WRONG, "too few": lambda x: x}[case]
    rnnc.converter("onnx:com.example.Smooth")(lambda x, *rest, **attributes: wrong(x))
    with pytest.raises(rnnc.UnsupportedError, match=r"filter.*converter"):
        rnnc.compile(onnx.parser.parse_model(SMOOTH))


def test_a_node_may_leave_out_optional_outputs():
    rnnc.converter("onnx:com.example.Smooth")(lambda x, unused, first, **attributes: (-x, np.ones(2), x))
    assert_all_close(rnnc.compile(onnx.parser.parse_model(SMOOTH))(normal(3, 2)), (-normal(3, 2), np.ones(2)))


def test_an_attribute_is_never_dropped():
    rnnc.converter("onnx:com.example.Smooth")(lambda x, unused, first, decay, mode: (x, first))
    with pytest.raises(rnnc.UnsupportedError, match=r"filter.*gain"):
        rnnc.compile(onnx.parser.parse_model(SMOOTH))


@pytest.mark.parametrize("case", WRONG)
@pytest.mark.parametrize("is_module", [False, True])
def test_a_wrong_pytorch_converter_is_named(case, is_module):
    if is_module:
        rnnc.converter(torch.nn.Tanh)(lambda module, x: WRONG[case](x))
    else:
        rnnc.converter(torch.tanh)(WRONG[case])
    with pytest.raises(rnnc.UnsupportedError, match=r"(?s)^0\b.*converter"):
        compiled(torch.nn.Sequential(Calling(torch.nn.Tanh() if is_module else torch.tanh)), 2, 3)


@pytest.mark.parametrize("target", ["Smooth", "onnx:", 3, torch.nn.Tanh()], ids=str)
def test_a_target_that_could_never_match_is_refused(target):
    with pytest.raises(rnnc.InputError, match="a converter is for"):
        rnnc.converter(target)
