"""Races rnnc against PyTorch, ONNX Runtime and OpenVINO: float32, called from Python, on equal threads."""

import statistics
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from tables import duration, ratio, table
from workloads import WORKLOADS, export

import rnnc
from rnnc._cli.peers import PEERS
from rnnc._cli.timing import TOLERANCE, difference, race

RUNTIMES = ["rnnc", "PyTorch", *PEERS]
HEADLINES = ["custom-cell", "audio-effect", "keyword", "bilstm-single", "bilstm-batch"]
SECONDS = 0.5  # for each runtime and workload


def flattened(result) -> list[np.ndarray]:
    if isinstance(result, tuple | list):
        return [array for part in result for array in flattened(part)]
    return [np.asarray(result)]


def checked(call, expected: list[np.ndarray]):
    if (error := difference(flattened(call()), expected)) > TOLERANCE:
        raise ValueError(f"its answer is off by {error:.1e}")
    return call


@cache
def times_of(name: str, threads: int, scale: float) -> dict[str, float]:
    """The time of each runtime that gives PyTorch's answer. It is an error if rnnc does not."""
    torch.set_num_threads(threads)
    model, inputs = WORKLOADS[name].build()
    arrays, expected = [tensor.numpy() for tensor in inputs], flattened(model(*inputs))
    engine = rnnc.compile(model, inputs, threads=threads)
    calls = {"rnnc": checked(partial(engine, *arrays), expected), "PyTorch": partial(model, *inputs)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        feeds = dict(zip(export(model, inputs, path), arrays))
        for peer, prepare in PEERS.items():
            try:
                calls[peer] = checked(prepare(path, feeds, None, threads), expected)
            except Exception as error:
                print(f"{peer} is left out of {name}: {error}", file=sys.stderr)
        with torch.inference_mode():
            return race(calls, SECONDS * scale)


def speed_up(name: str, threads: int, scale: float, runtime: str = "rnnc") -> float:
    """A runtime's speed over that of the fastest runtime other than rnnc."""
    times = times_of(name, threads, scale)
    return min(taken for peer, taken in times.items() if peer != "rnnc") / times[runtime]


def mean_speed_up(threads: int, scale: float) -> float:
    return statistics.geometric_mean(speed_up(name, threads, scale) for name in WORKLOADS)


def models(scale: float) -> str:
    return table(["Workload", "Model and input"], [(f"`{n}`", x.description) for n, x in WORKLOADS.items()])


def on_threads(threads: int, scale: float) -> str:
    rows = []
    for name in WORKLOADS:
        times = times_of(name, threads, scale)
        cells = [duration(times[runtime]) if runtime in times else "left out" for runtime in RUNTIMES]
        rows.append([f"`{name}`", *cells, ratio(speed_up(name, threads, scale))])
    rows.append(["Geometric mean", *[""] * len(RUNTIMES), ratio(mean_speed_up(threads, scale))])
    return table(["Workload", *RUNTIMES, "Speed-up"], rows)


def headline(scale: float) -> str:
    rows = [
        [f"`{name}`", WORKLOADS[name].description, *(ratio(speed_up(name, n, scale)) for n in (1, 2))]
        for name in HEADLINES
    ]
    rows.append(
        [f"All {len(WORKLOADS)}", "Geometric mean", *(ratio(mean_speed_up(n, scale)) for n in (1, 2))]
    )
    return table(["Workload", "Model and input", "One thread", "Two threads"], rows)


def chart(scale: float) -> str:
    figure = Figure(figsize=(8, 1.4 + 0.6 * len(WORKLOADS)), layout="constrained")
    axes = figure.subplots()
    for place, (runtime, colour) in enumerate(zip(RUNTIMES, ["#d55e00", "#0072b2", "#56b4e9", "#999999"])):
        speeds = {
            row + 0.21 * (place - 1.5): speed_up(name, 1, scale, runtime)
            for row, name in enumerate(WORKLOADS)
            if runtime in times_of(name, 1, scale)
        }
        bars = axes.barh(list(speeds), list(speeds.values()), 0.2, color=colour, label=runtime)
        if runtime == "rnnc":
            axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_yticks(range(len(WORKLOADS)), list(WORKLOADS))
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed over the fastest of rnnc's rivals, on one thread (longer is faster)")
    figure.legend(loc="outside lower center", ncols=len(RUNTIMES), frameon=False)
    figure.savefig("docs/performance.png", dpi=130)
    return "![Each runtime's speed on one thread](performance.png)"


TABLES = {
    "models": models,
    "one-thread": partial(on_threads, 1),
    "two-threads": partial(on_threads, 2),
    "headline": headline,
    "chart": chart,
}
