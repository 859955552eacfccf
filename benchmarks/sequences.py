"""`Engine.map` against a loop that calls the engine on one sequence at a time."""

import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from onnx_lstm import lstm
from tables import duration, ratio, table
from turns import take_turns

import rnnc


def one_by_one(engine: rnnc.Engine, calls: list[tuple]) -> list:
    return [engine(*arguments) for arguments in calls]


def rivals(looped: rnnc.Engine, mapped: rnnc.Engine, items: list[np.ndarray]) -> dict[str, Callable]:
    """The loop's arguments are made beforehand, and its results keep their batch axis."""
    return {
        "loop": partial(one_by_one, looped, [(x[:, None], np.array([len(x)])) for x in items]),
        "map": partial(mapped.map, items, lengths="lengths"),
    }


def speed_ups(load: Callable[[], rnnc.Engine], items: list[np.ndarray], seconds: float) -> list[str]:
    """First on engines that have never been called, and then on the same ones."""
    firsts, end = [], time.perf_counter() + 2 * seconds
    while not firsts or time.perf_counter() < end:
        calls = rivals(load(), load(), items)
        order = sorted(calls, reverse=len(firsts) % 2 == 1)
        times = {name: timeit.timeit(calls[name], number=1) for name in order}
        firsts.append(times["loop"] / times["map"])
    loop, mapped = take_turns(calls, seconds).values()
    return [duration(loop), ratio(loop / mapped), ratio(statistics.median(firsts))]


def batching(scale: float) -> str:
    rows, random = [], np.random.default_rng(0)
    for inputs, hidden, many in [(16, 32, 1000), (128, 256, 200)]:
        many = max(int(many * scale), 2)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.rnnc")
            rnnc.compile(lstm(inputs, hidden, direction="bidirectional"), threads=1).save(path)
            for count, shortest, longest in [(1, 50, 50), (4, 5, 100), (many, 5, 100), (many, 50, 50)]:
                lengths = random.integers(shortest, longest + 1, count)
                items = [random.standard_normal((length, inputs), np.float32) for length in lengths]
                seconds = scale * (2 if hidden * count > 50_000 else 0.4)  # A few turns each, at any size.
                figures = [speed_ups(partial(rnnc.load, path, threads), items, seconds) for threads in (1, 2)]
                steps = f"{shortest} to {longest}" if shortest < longest else longest
                rows.append([f"{inputs}-{hidden}", count, steps, *figures[0], *figures[1]])
    gains = ["`map`'s speed-up", "In a first call"]
    return table(
        ["BiLSTM", "Sequences", "Steps", "A loop, on one thread", *gains, "A loop, on two", *gains], rows
    )


TABLES = {"map": batching}
