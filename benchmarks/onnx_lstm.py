"""An LSTM that takes lengths, built without PyTorch so that rnnc is nearly all that a process holds."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

RANDOM = np.random.default_rng(0)


def lstm(inputs: int, hidden: int, weight: float | None = None, **attributes: str) -> ModelProto:
    """Takes x [time, batch, inputs] and lengths. Its weights are random, or all equal to `weight`."""
    directions = 2 if attributes else 1
    shapes = {"W": (directions, 4 * hidden, inputs), "R": (directions, 4 * hidden, hidden)}
    arrays = {
        name: RANDOM.normal(0, 0.1, x) if weight is None else np.full(x, weight) for name, x in shapes.items()
    }
    graph = helper.make_graph(
        [helper.make_node("LSTM", ["x", "W", "R", "", "lengths"], ["y"], hidden_size=hidden, **attributes)],
        "model",
        [
            helper.make_tensor_value_info("x", TensorProto.FLOAT, ["time", "batch", inputs]),
            helper.make_tensor_value_info("lengths", TensorProto.INT64, ["batch"]),
        ],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
