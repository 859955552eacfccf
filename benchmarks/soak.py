"""Memory over many calls and engines, and the cost of idling and of denormal numbers. Linux only."""

import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from onnx_lstm import lstm
from tables import duration, megabytes, table
from turns import take_turns

import rnnc


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def watch(what: str, count: float, work: Callable[[int], object]) -> list:
    """Does `count` items of work in ten parts, and gives a row that says what the process held meanwhile."""
    tenth, sizes = max(int(count / 10), 1), []
    for _ in range(10):
        work(tenth)
        sizes.append(resident())
    held = map(megabytes, (sizes[0], sizes[4], sizes[9]))
    return [f"{10 * tenth:,} {what}", *held, len(os.listdir("/proc/self/task"))]


def many_calls(count: float) -> list:
    """There are 1,600 shapes, which is more than an engine remembers."""
    engine = rnnc.compile(lstm(1, 1), threads=2)
    x, lengths = np.ones(1600, np.float32), np.ones(8, np.int64)

    def call(shapes: np.ndarray) -> None:
        for steps, rows in shapes.tolist():
            engine(x[: steps * rows].reshape(steps, rows, 1), lengths[:rows])

    def work(calls: int) -> None:
        list(pool.map(call, np.array_split(random.integers(1, [201, 9], (calls, 2)), 4)))

    random = np.random.default_rng(0)
    with ThreadPoolExecutor(4) as pool:
        return watch("calls from four threads, in 1,600 shapes", count, work)


def make_and_drop(engines: int) -> None:
    """Each engine has other weights, as when a service reloads its model."""
    for index in range(engines):
        rnnc.compile(lstm(1, 1 + index % 2), threads=1)(np.ones((3, 1, 1), np.float32), [3])


def memory(scale: float) -> str:
    rows = [many_calls(500_000 * scale)]
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, RNNC_CACHE=folder):
        rows.append(watch("engines compiled, called and dropped", 400 * scale, make_and_drop))
    rows.append(watch("such engines, with the code cache off", 50 * scale, make_and_drop))
    return table(["What runs", "After a tenth", "After half", "At the end", "Threads at the end"], rows)


def idle(scale: float) -> str:
    engine = rnnc.compile(lstm(64, 128), threads=2)
    engine(np.ones((100, 32, 64), np.float32), np.full(32, 100))
    start = time.process_time()
    time.sleep(5 * scale)
    return table(["Time idle", "CPU time used"], [map(duration, (5 * scale, time.process_time() - start))])


def denormals(scale: float) -> str:
    engine = rnnc.compile(lstm(256, 128, weight=-0.1), threads=1)
    cases = {"Ordinary": -0.1, "Such that the state decays to zero": 0.1, "Denormal": 1e-40}
    calls = {
        name: partial(engine, np.full((100, 16, 256), value, np.float32), np.full(16, 100))
        for name, value in cases.items()
    }
    return table(
        ["Inputs", "Time"], [(name, duration(x)) for name, x in take_turns(calls, scale / 2).items()]
    )


TABLES = {"memory": memory, "idle": idle, "denormals": denormals}
