"""float64 in model files and on the command line."""

import numpy as np
import onnx
import pytest
from frameworks import require
from onnx_models import model_of
from product.commands import command

import rnnc

START = 1.7e9 + 0.125
TIMES = START + np.array([[0.001, 0.5, 3.25]])


def test_the_command_line_keeps_every_digit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = "(double[N, 3] x, double gap) => (elapsed, later) { elapsed = Sub(x, start)  later = Add(x, gap) }"
    model = model_of(text, start=np.full(3, START))
    onnx.save(model, "clock.onnx", save_as_external_data=True, size_threshold=0)
    np.save("x.npy", TIMES)
    pin = ["--pin", "gap=1000000000.25"]
    command(capsys, ["run", "clock.onnx", "x.npy", *pin, "-o", "y.npz"])
    with np.load("y.npz") as results:
        np.testing.assert_array_equal(results["elapsed"], TIMES - START, strict=True)
        np.testing.assert_array_equal(results["later"], TIMES + 1000000000.25, strict=True)
    assert "2.700000000376e+09" in command(capsys, ["run", "clock.onnx", "x.npy", *pin])
    assert "x: float64[1, 3], random" in command(capsys, ["bench", "clock.onnx", "--seconds", "0.01"])


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_the_weights_of_a_keras_file(tmp_path, name):
    keras = require("keras")
    x, dense = keras.Input((3,), dtype="float64"), keras.layers.Dense(3, dtype="float64")
    model = keras.Model(x, dense(x))
    dense.set_weights([np.eye(3), np.full(3, -START)])
    model.save(tmp_path / name)
    np.testing.assert_array_equal(rnnc.compile(tmp_path / name)(TIMES), TIMES - START, strict=True)
