"""rnnc alone: compile time, start-up, the cost of a call from Python, and how time and memory grow."""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loops import LOOPS, frames
from tables import duration, megabytes, ratio, table
from torch import nn
from turns import take_turns
from workloads import WORKLOADS, HandWrittenLSTM

import rnnc
from rnnc._backends.cpu import targets
from rnnc._backends.cpu.profiling import peak_rate
from rnnc._cli.timing import race

BATCH, STEPS, WIDTH, UNITS = 30, 61, 256, 128  # of `bilstm-batch`
SECONDS = 0.5  # for each call that is timed

torch.set_num_threads(1)


@cache
def bilstm() -> rnnc.Engine:
    return rnnc.compile(*WORKLOADS["bilstm-batch"].build(), threads=1)


def bilstm_input(batch: int, steps: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((batch, steps, WIDTH), np.float32)


def time_bilstm(sizes: list[tuple[int, int]], scale: float) -> dict[tuple[int, int], float]:
    return take_turns({size: partial(bilstm(), bilstm_input(*size)) for size in sizes}, SECONDS * scale)


def first_call(what: str, folder: str, engine: rnnc.Engine, x: np.ndarray) -> float:
    """Runs first_call.py, with `folder` as the code cache."""
    engine.save(path := Path(folder, "model.rnnc"))
    np.save(inputs := Path(folder, "x.npy"), x)
    command = [sys.executable, Path(__file__).with_name("first_call.py"), what, path, inputs]
    return float(subprocess.check_output(command, env={**os.environ, "RNNC_CACHE": folder}))


def compile_time(scale: float) -> str:
    rnnc.compile(nn.GRU(3, 4).eval(), (torch.zeros(5, 2, 3),))  # The first compilation also imports modules.
    cases = [("bilstm-batch", steps, (BATCH, steps, WIDTH)) for steps in (6, 61, 610)]
    cases += [("custom-cell", steps, (steps, 4, 32)) for steps in (10, 100, 1000)]
    rows = []
    for name, steps, shape in cases:
        compiling = partial(rnnc.compile, WORKLOADS[name].build()[0], (torch.randn(shape),), threads=1)
        times = [timeit.timeit(partial(compiling, check=check), number=1) for check in (True, False)]
        rows.append([f"`{name}`", f"{steps:,}", *map(duration, times)])
    return table(["Model", "Steps in the example", "Time to compile", "With `check=False`"], rows)


def start_up(scale: float) -> str:
    with tempfile.TemporaryDirectory() as folder:
        cold, *warm = (first_call("time", folder, bilstm(), bilstm_input(BATCH, STEPS)) for _ in range(4))
    rows = [("Empty", duration(cold)), ("Holds the engine's code", duration(statistics.median(warm)))]
    return table(["Code cache", "Time to the first answer"], rows)


def overhead(scale: float) -> str:
    tensor, model = torch.zeros(1, 1, 2), nn.LSTM(2, 4).eval()
    array, state = tensor.numpy(), (np.zeros((1, 1, 4), np.float32),) * 2
    engine, stateful = (rnnc.compile(model, example, threads=1) for example in [(array,), (array, state)])
    calls = {
        "`engine(array)`": partial(engine, array),
        "`engine(array, (h, c))`": partial(stateful, array, state),
        "`engine(torch_tensor)`": partial(engine, tensor),
        "`engine.run({name: array})`": partial(engine.run, {engine.inputs[0].name: array}),
    }
    return table(["Call", "Time"], [(call, duration(x)) for call, x in race(calls, SECONDS * scale).items()])


def run_repeatedly(engine: rnnc.Engine, x: np.ndarray, count: int) -> None:
    for _ in range(count):
        engine(x)


def growth_of(
    engine: rnnc.Engine, draw: Callable[[int, int], Any], size: tuple[int, int], scale: float
) -> list:
    batch, steps = size
    inputs = [np.asarray(draw(*each)) for each in (size, (batch, 10 * steps), (10 * batch, steps))]
    for x in inputs:
        engine(x)  # A loop with no limit learns how much room it needs.
    # The small input is run ten times, so that all three last as long, and meet as many slow spells.
    calls = [partial(run_repeatedly, engine, x, count) for x, count in zip(inputs, (10, 1, 1))]
    times = [*take_turns(dict(enumerate(calls)), 10 * timeit.timeit(calls[0], number=1) * scale).values()]
    times[0] /= 10
    with tempfile.TemporaryDirectory() as folder:
        added = [first_call("memory", folder, engine, x) for x in inputs]
    ratios = [ratio(figures[index] / figures[0]) for index in (1, 2) for figures in (times, added)]
    return [f"{batch} x {steps}", duration(times[0]), megabytes(added[0]), *ratios]


def growth(scale: float) -> str:
    rows = [["`bilstm-batch`", *growth_of(bilstm(), bilstm_input, (BATCH, STEPS), scale)]]
    for name, model in LOOPS.items():
        torch.manual_seed(0)
        engine = rnnc.compile(model().eval(), (frames(2, 5),), threads=1)
        rows.append([name, *growth_of(engine, frames, (24, 200), scale)])
    larger = [f"{what}, 10x the {axis}" for axis in ("steps", "rows") for what in ("Time", "Memory")]
    return table(["Model", "Rows x steps", "Time", "Memory added", *larger], rows)


def batches(scale: float) -> str:
    counts = [1, 2, 3, 4, 5, 6, 7, 8, 13]
    times = time_bilstm([(count, STEPS) for count in counts], scale)
    return table(["Rows", *counts], [["Time for each", *(duration(times[n, STEPS] / n) for n in counts)]])


def peak(scale: float) -> str:
    recurrences, gates = 4, 4
    operations = 2 * BATCH * STEPS * recurrences * gates * UNITS * (WIDTH + UNITS)
    rate, most = operations / time_bilstm([(BATCH, STEPS)], scale)[BATCH, STEPS], peak_rate(targets.host())
    row = [f"{most / 1e9:.0f} GFLOP/s", f"{rate / 1e9:.0f} GFLOP/s", f"{rate / most:.0%}"]
    return table(["One core's peak", "rnnc on `bilstm-batch`", "Share of the peak"], [row])


def own_cell(scale: float) -> str:
    rows = []
    for batch in (1, BATCH):
        x = torch.randn(STEPS, batch, WIDTH).numpy()
        models = [nn.LSTM(WIDTH, UNITS), HandWrittenLSTM(WIDTH, UNITS)]
        calls = {model: partial(rnnc.compile(model.eval(), (x,), threads=1), x) for model in models}
        built_in, own = take_turns(calls, SECONDS * scale).values()
        rows.append([batch, duration(built_in), duration(own)])
    return table(["Rows", "From `nn.LSTM`", "From a Python loop"], rows)


TABLES = {
    "compile-time": compile_time,
    "start-up": start_up,
    "overhead": overhead,
    "growth": growth,
    "batches": batches,
    "peak": peak,
    "own-cell": own_cell,
}
