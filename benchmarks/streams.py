"""What a stream costs: the time of a chunk against that of a plain call, and the memory of one stream."""

import tracemalloc
from functools import partial

import numpy as np
from tables import duration, table
from workloads import WORKLOADS

import rnnc
from rnnc._cli.timing import race

STREAMS = 1000


def bytes_of_a_stream(engine: rnnc.Engine, frame: np.ndarray) -> int:
    tracemalloc.start()
    streams = [engine.stream() for _ in range(STREAMS)]
    for stream in 3 * streams:
        stream(frame)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held // STREAMS


def costs(scale: float) -> str:
    rows = []
    for name in ("audio-effect", "keyword"):
        model, inputs = WORKLOADS[name].build()
        engine, frame = rnnc.compile(model, inputs, threads=1), inputs[0][:1].numpy()
        stream = engine.stream()
        times = race({"stream": partial(stream, frame), "engine": partial(engine, frame)}, scale / 2)
        sizes = bytes_of_a_stream(engine, frame), sum(array.nbytes for array in stream.state.values())
        rows.append([f"`{name}`", *map(duration, times.values()), *(f"{size:,} bytes" for size in sizes)])
    return table(
        ["Model", "`stream(frame)`", "`engine(frame)`", "Memory of a stream", "Of which state"], rows
    )


TABLES = {"costs": costs}
