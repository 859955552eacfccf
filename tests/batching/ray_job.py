"""Run by test_ray.py, in a process of its own: starts a local Ray, and writes down what happens on it."""

import json
import os
import pickle
import runpy
import signal
import sys
from pathlib import Path

import pandas
import ray
from ray._private.node import Node

import rnnc
import rnnc.ray
from rnnc._backends.cpu.backend import Cpu

FOLDER, EXAMPLE = map(Path, sys.argv[1:])


class Watched(rnnc.ray._Stage):
    """Notes each compilation. The first worker to finish a second batch is killed before it delivers."""

    def __init__(self, *arguments):
        build, self.batches = Cpu.compile, 0

        def noted(backend, program, graph, settings):
            with open(FOLDER / "compilations", "a") as file:
                print(json.dumps([os.getpid(), settings.threads]), file=file)
            return build(backend, program, graph, settings)

        Cpu.compile = noted
        super().__init__(*arguments)

    def __call__(self, batch):
        result = super().__call__(batch)
        self.batches += 1
        if self.batches == 2 and not (FOLDER / "killed").exists():
            (FOLDER / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return result


def start_ray():
    # With usage statistics and the dashboard off, this server would still ask for cloud metadata.
    Node.start_api_server = lambda *_, **__: None
    ray.init(
        address="local",
        num_cpus=3,
        num_gpus=0,
        resources={"TPU": 0},  # or Ray may ask the metadata server for their type
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=os.environ["RAY_TMPDIR"],
    )
    ray.data.DataContext.get_current().enable_progress_bars = False


def through_tables(engine, rows):
    def scored(dataset):
        one = ray.data.ActorPoolStrategy(size=1)
        return rnnc.ray.map_batches(dataset, engine, lengths="lengths", batch_size=8, compute=one)

    ray.data.DataContext.get_current().execution_options.preserve_order = True
    table = pickle.loads((FOLDER / "table").read_bytes())
    result = scored(ray.data.from_arrow([table[:16], table[16:37], table[37:]])).materialize()
    batches = [*result.iter_batches(batch_size=None, batch_format="pyarrow")]
    (FOLDER / "batches").write_bytes(pickle.dumps(batches))
    result.write_parquet(str(FOLDER / "parquet"))
    (FOLDER / "stored").write_bytes(pickle.dumps(ray.data.read_parquet(str(FOLDER / "parquet")).take_all()))
    frame = pandas.DataFrame([{"id": row["id"], "x": row["frames"], "any": {1, "a"}} for row in rows])
    (FOLDER / "from_pandas").write_bytes(pickle.dumps(scored(ray.data.from_pandas(frame)).take_all()))


def main():
    engine, rows = rnnc.load(FOLDER / "model.rnnc"), pickle.loads((FOLDER / "rows").read_bytes())
    runpy.run_path(str(EXAMPLE))["main"](150)
    through_tables(engine, rows)
    rnnc.ray._Stage = Watched
    scored = rnnc.ray.map_batches(
        ray.data.from_items(rows, override_num_blocks=6),
        engine,
        columns={"x": "frames", "output_0": "y"},
        lengths="lengths",
        batch_size=8,
        num_cpus=2,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    (FOLDER / "results").write_bytes(pickle.dumps(scored.take_all()))


start_ray()
try:
    main()
finally:
    ray.shutdown()
