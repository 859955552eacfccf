"""`Engine.map` against a loop that calls the engine on one sequence at a time."""

from functools import partial

import numpy as np
from onnx_lstm import lstm
from tables import duration, ratio, table
from turns import take_turns

import rnnc


def one_by_one(engine: rnnc.Engine, calls: list[tuple]) -> list:
    return [engine(*arguments) for arguments in calls]


def batching(scale: float) -> str:
    rows, random = [], np.random.default_rng(0)
    for inputs, hidden in [(16, 32), (128, 256)]:
        engine = rnnc.compile(lstm(inputs, hidden, direction="bidirectional"), threads=1)
        lengths = random.integers(5, 101, max(int(1000 * scale), 2))
        items = [random.standard_normal((length, inputs), np.float32) for length in lengths]
        calls = {
            "loop": partial(one_by_one, engine, [(x[:, None], np.array([len(x)])) for x in items]),
            "map": partial(engine.map, items, lengths="lengths"),
        }
        loop, mapped = take_turns(calls, scale * hidden / 32).values()  # A few turns each, at either size.
        rows.append(
            [f"{inputs}-{hidden}", len(items), duration(loop), duration(mapped), ratio(loop / mapped)]
        )
    return table(["BiLSTM", "Sequences", "A loop over `engine(...)`", "`engine.map`", "Speed-up"], rows)


TABLES = {"map": batching}
