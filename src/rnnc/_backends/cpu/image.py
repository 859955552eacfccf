"""Building a program's native code and packed weights, or finding them in the disk cache."""

import hashlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rnnc import _archive
from rnnc._backends.cpu import bridge
from rnnc._backends.cpu.codegen import llvm
from rnnc._backends.cpu.codegen.emit import emit_module
from rnnc._backends.cpu.lowering import Module, lower
from rnnc._backends.cpu.passes.pipeline import optimise
from rnnc._backends.cpu.targets import Target
from rnnc._host import cache as disk
from rnnc._host.allocation import weight_bytes
from rnnc._ir.dims import Dim, Shape
from rnnc._ir.program import Program
from rnnc._ir.types import Array
from rnnc._ops import Check
from rnnc._schedule.steps import Step

_MOST_CACHED_WEIGHTS = disk.MAX_BYTES // 4  # one model must not drive all others out
_IMPORTED = time.time()


class Interface(NamedTuple):
    """What a caller must know of the code."""

    symbols: tuple[str, ...]  # the sizes that it is passed
    workspace: Dim  # bytes
    largest: tuple[Shape, ...]  # of each output, whatever is measured
    checks: tuple[tuple[Check, str], ...]  # each with its layer
    measured: tuple[str, ...]


@dataclass(frozen=True)
class Image:
    code: bytes  # an object file that defines `bridge.NAME`
    weights: Array
    interface: Interface
    timed_steps: Sequence[Step] = ()


def lowered(
    program: Program,
    threads: int,
    target: Target,
    timed_depth: int = 0,
    in_place: Mapping[int, int] | None = None,
) -> Module:
    return lower(optimise(program), program.guards, target.machine, threads, timed_depth, in_place)


def llvm_text(program: Program, module: Module, target: Target) -> str:
    tensors = len(program.inputs) + len(program.graph.outputs)
    return emit_module(module.entry, target) + bridge.definition(tensors, len(module.entry.sizes), target)


def build_image(
    program: Program,
    threads: int,
    target: Target,
    timed_depth: int = 0,
    in_place: Mapping[int, int] | None = None,
) -> Image:
    module = lowered(program, threads, target, timed_depth, in_place)
    code = disk.cached_object(llvm_text(program, module, target), target)
    weights, report = weight_bytes(module.weights.bytes), module.report
    module.weights.fill(weights)
    interface = Interface(
        tuple(map(str, module.entry.sizes)),
        module.workspace,
        tuple(tuple(map(report.largest, y.shape)) for y in program.graph.output_types),
        tuple(report.checks),
        tuple(str(measure.size) for measure in report.measures),
    )
    return Image(code, weights, interface, report.timed)


def cached_image(program: Program, checksum: str, threads: int, target: Target) -> Image:
    """`checksum` stands for the whole program. An entry is a line of JSON, the code, and the weights."""
    compiler = _compiler_fingerprint()
    if compiler is None:
        return build_image(program, threads, target)
    key = repr(("image", checksum, threads, target, compiler, llvm.VERSION, np.__version__, bridge.layout()))
    if (entry := disk.read(key)) is not None:
        return _unpacked(entry)
    image = build_image(program, threads, target)
    if len(image.weights) <= _MOST_CACHED_WEIGHTS:
        header = json.dumps([len(image.code), _archive.encode_value(image.interface)])
        disk.write(key, b"".join([header.encode(), b"\n", image.code, image.weights.data]))
    return image


def _unpacked(entry: bytes) -> Image:
    start = entry.index(b"\n") + 1
    code_bytes, interface = json.loads(entry[:start])
    end = start + code_bytes
    weights = weight_bytes(len(entry) - end)
    weights[:] = np.frombuffer(entry, np.uint8)[end:]
    return Image(entry[start:end], weights, Interface(*_archive.decode_value(interface)))


@cache
def _compiler_fingerprint() -> str | None:
    """A hash of the source between a program and its image. None if that is not the code that is running."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    if not (root / "_runtime" / "image.py").is_file():
        return None
    folders = ("_archive", "_backends", "_ir", "_library", "_loops", "_ops", "_passes", "_runtime", "_trace")
    try:
        for name in sorted(str(path) for folder in folders for path in (root / folder).rglob("*.py")):
            with open(name, "rb") as file:
                digest.update(file.read())
                if os.fstat(file.fileno()).st_ctime > _IMPORTED:  # rnnc was upgraded under this process
                    return None
    except OSError:
        return None
    return digest.hexdigest()
