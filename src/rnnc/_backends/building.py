"""From a program to an executable, on any back end, by way of the disk cache."""

import hashlib
import json
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rnnc import _archive
from rnnc._backends.interface import Backend, Executable, Settings
from rnnc._host import cache as disk
from rnnc._host import fork_safety
from rnnc._host.allocation import weight_bytes
from rnnc._host.garbage import collected_rarely
from rnnc._ir.graph import Graph
from rnnc._ir.program import Program
from rnnc._ir.stores import restored_briefly
from rnnc._ir.types import Array

MOST_CACHED_WEIGHTS = disk.MAX_BYTES // 4  # one model must not drive all others out
_IMPORTED = time.time()
# These work before a program exists, or after its image does. A folder that is not listed is fingerprinted.
_NO_PART_OF_COMPILING = {"_cli", "_clib", "_exporters", "_importers", "_verify", "nn", "tensor"}


@dataclass(frozen=True)
class Image:
    """A compiled program as plain data, which the disk cache can hold."""

    code: bytes
    weights: Array  # bytes, laid out as the code reads them
    manifest: tuple[Any, ...]  # what loading must know: numbers, text, sizes, ops and tuples of them
    borrowed: tuple[Array, ...] = ()  # other images' weights that it reads, which ties it to this process


# What the caller will do after the build. A back end may do it sooner, while it waits for other threads.
_spare_work: ContextVar[Callable[[], None] | None] = ContextVar("spare_work", default=None)


@contextmanager
def offering(work: Callable[[], None] | None) -> Iterator[None]:
    token = _spare_work.set(work)
    try:
        yield
    finally:
        _spare_work.reset(token)


def do_spare_work() -> None:
    if (work := _spare_work.get()) is not None:
        _spare_work.set(None)
        work()


@fork_safety.delayed()
@collected_rarely()
@restored_briefly()
def build(backend: Backend, program: Program, settings: Settings, checksum: str | None = None) -> Executable:
    return backend.build(program, settings, checksum)


class ImageBackend(Backend):
    """One that compiles to plain data. With a checksum, all of its work is cached on disk."""

    @abstractmethod
    def compile(self, program: Program, graph: Graph, settings: Settings) -> Image:
        """`graph` is what `optimise` gave."""

    @abstractmethod
    def cache_key(self, settings: Settings) -> object:
        """All that an image depends on, besides the program and rnnc's source. Its `repr` is used."""

    @abstractmethod
    def load(self, program: Program, image: Image, settings: Settings) -> Executable: ...

    def build(self, program: Program, settings: Settings, checksum: str | None) -> Executable:
        compiler = None if checksum is None else _compiler_fingerprint()
        if compiler is None:
            return self.load(program, self.compile(program, self.optimise(program), settings), settings)
        key = repr(("image", checksum, compiler, np.__version__, self.device, self.cache_key(settings)))
        if (entry := disk.read(key)) is not None:
            return self.load(program, _unpacked(entry), settings)
        image = self.compile(program, self.optimise(program), settings)
        if len(image.weights) <= MOST_CACHED_WEIGHTS and not image.borrowed:
            disk.write(key, _packed(image))
        return self.load(program, image, settings)


def _packed(image: Image) -> bytes:
    """A line of JSON, the code, and the weights."""
    header = json.dumps([len(image.code), _archive.encode_value(image.manifest)])
    return b"".join([header.encode(), b"\n", image.code, image.weights.data])


def _unpacked(entry: bytes) -> Image:
    start = entry.index(b"\n") + 1
    code_bytes, manifest = json.loads(entry[:start])
    end = start + code_bytes
    weights = weight_bytes(len(entry) - end)
    weights[:] = np.frombuffer(entry, np.uint8)[end:]
    return Image(entry[start:end], weights, _archive.decode_value(manifest))


@cache
def _compiler_fingerprint() -> str | None:
    """A hash of the source between a program and its image. None if that is not the code that is running."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    if not (root / "_backends" / "building.py").is_file():
        return None
    try:
        paths = (x for x in root.rglob("*.py") if x.relative_to(root).parts[0] not in _NO_PART_OF_COMPILING)
        for name in sorted(map(str, paths)):
            with open(name, "rb") as file:
                digest.update(file.read())
                status = os.fstat(file.fileno())  # on Windows, st_ctime is the time of creation
                if max(status.st_ctime, status.st_mtime) > _IMPORTED:  # rnnc was upgraded under this process
                    return None
    except OSError:
        return None
    return digest.hexdigest()
