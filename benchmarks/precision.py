"""rnnc in float32, float16 and int8, beside ONNX Runtime in float32 and in dynamic int8."""

import logging
import tempfile
from functools import partial
from pathlib import Path

from onnxruntime.quantization import quantize_dynamic
from tables import duration, megabytes, table
from torch import nn
from workloads import Framewise, Workload, export, noise

import rnnc
from rnnc._cli.peers import onnxruntime
from rnnc._cli.timing import difference, race

SPEAKER = Workload(
    "3-layer LSTM 40-256, 1 row of 160 steps", lambda: Framewise(nn.LSTM(40, 256, 3), 256), noise(160, 1, 40)
)
WIDE = Workload("LSTM 1024-1024, 4 rows of 25 steps", partial(nn.LSTM, 1024, 1024), noise(25, 4, 1024))


def first(outputs):
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


def compare(workload: Workload, scale: float) -> str:
    logging.disable(logging.WARNING)  # ONNX Runtime's quantiser gives advice on every model.
    model, inputs = workload.build()
    x, expected = inputs[0].numpy(), first(model(*inputs)).numpy()
    calls, sizes = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for precision in ("float32", "float16", "int8"):
            engine = rnnc.compile(model, inputs, precision=precision, threads=1)
            engine.save(path := Path(folder, precision))
            calls[f"rnnc {precision}"], sizes[f"rnnc {precision}"] = partial(engine, x), path.stat().st_size
        wide, narrow = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        (port,) = export(model, inputs, wide)
        quantize_dynamic(wide, narrow, per_channel=True)
        for name, path in (("ONNX Runtime float32", wide), ("ONNX Runtime dynamic int8", narrow)):
            calls[name], sizes[name] = onnxruntime(path, {port: x}, None, 1), path.stat().st_size
    rows = [
        [
            name,
            duration(taken),
            f"{difference([first(calls[name]())], [expected]):.0e}",
            megabytes(sizes[name]),
        ]
        for name, taken in race(calls, scale).items()
    ]
    return table([workload.description, "Time", "Error", "File"], rows)


TABLES = {"speaker": partial(compare, SPEAKER), "wide": partial(compare, WIDE)}
