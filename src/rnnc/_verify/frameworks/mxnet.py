"""MXNet checkpoints, run by MXNet in another process, since it cannot share rnnc's version of NumPy."""

import json
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rnnc._errors import UnsupportedError
from rnnc._importers.mxnet.checkpoint import read_checkpoint
from rnnc._importers.mxnet.interface import chosen_outputs, dtype_of
from rnnc._importers.mxnet.symbol import Entry, with_bodies
from rnnc._importers.mxnet.walker import reads
from rnnc._ir.program import Program
from rnnc._ir.types import Array
from rnnc._verify.frameworks.base import Framework, Observation, SourceError, wrong_model

_WORKER = Path(__file__).with_name("mxnet_worker.py")


class Adapter(Framework):
    name = "MXNet"

    def __init__(self, model: Path, program: Program) -> None:
        checkpoint = read_checkpoint(model)
        self._graph, self._weights = checkpoint.graph, list(checkpoint.weights)
        self._entries = list(chosen_outputs(self._graph, program.chosen).values())
        self._program = program
        variables = self._types = {node.name: dtype_of(node) for node in self._graph.variables}
        if len(self._entries) != len(program.outputs) or any(x.name not in variables for x in program.inputs):
            raise wrong_model("the symbol's inputs and outputs are not the engine's")
        self._folder = tempfile.TemporaryDirectory()
        self._save("weights", checkpoint.weights)
        python = os.environ.get("RNNC_MXNET_PYTHON", sys.executable)
        try:
            # -I keeps this folder, and so this module, from hiding the real mxnet.
            command = [python, "-I", str(_WORKER), str(checkpoint.symbol_path), self._folder.name]
            self._worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
            )
            weakref.finalize(self, _stop, self._worker, self._folder)
            self._ask(None)
        except (OSError, SourceError) as error:
            raise UnsupportedError(
                f"verifying an MXNet model needs MXNet, which {python} cannot run ({error}); install "
                "mxnet==1.9.1 and numpy==1.23.5 elsewhere, and set RNNC_MXNET_PYTHON to its python"
            ) from None

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        return self._evaluate(self._entries, feeds)

    def observe(self, feeds: Mapping[str, Array]) -> Iterable[Observation]:
        nodes = [node for node in self._graph.needed_for(self._entries, reads) if not node.is_variable]
        outputs = self._evaluate([(node, 0) for node in nodes], feeds)
        for node, y in zip(nodes, outputs):
            yield Observation(node.name, [y], inner={x.name for x in with_bodies([node])})

    def _evaluate(self, entries: Sequence[Entry], feeds: Mapping[str, Array]) -> list[Array]:
        places = {node: index for index, node in enumerate(self._graph.nodes)}
        read = set(self._graph.needed_for(entries, lambda node: node.inputs))
        given = {name: self._array_for(name, [1], feeds) for name in (*self._pins, *feeds)}
        inputs = {name: x.astype(self._types[name]) for name, x in given.items()}
        self._save("inputs", inputs)
        self._ask(
            {
                "entries": [(places[node], output) for node, output in entries],
                "unread": [index for node, index in places.items() if node not in read],
                "weights": self._weights,
                "inputs": list(inputs),
            }
        )
        with np.load(Path(self._folder.name, "outputs.npz")) as outputs:
            return [outputs[f"arr_{index}"] for index in range(len(entries))]

    def _save(self, name: str, arrays: Mapping[str, Array]) -> None:
        """Half floats go as float32, which is how the engine computes them."""
        values = (x.astype(np.float32) if x.dtype == np.float16 else x for x in arrays.values())
        np.savez(Path(self._folder.name, f"{name}.npz"), *values)

    def _ask(self, request: Any) -> None:
        assert self._worker.stdin is not None and self._worker.stdout is not None
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._worker.stdin, flush=True)
        error = json.loads(self._worker.stdout.readline() or '"its process has ended"')
        if error is not None:
            raise SourceError(" ".join(error.split())[-300:])


def _stop(worker: "subprocess.Popen[str]", folder: "tempfile.TemporaryDirectory[str]") -> None:
    worker.kill()
    worker.communicate()
    folder.cleanup()
