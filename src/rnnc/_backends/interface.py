"""What a back end provides. docs/development.md says how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rnnc._host.arrays import ArrayKind, DeviceArray
from rnnc._ir.graph import Graph
from rnnc._ir.program import Program
from rnnc._ir.types import Array


@dataclass(frozen=True)
class Settings:
    threads: int | None = None  # the most that a call may use; None leaves it to the back end
    # For some outputs, the input that a call overwrites and returns as that output.
    in_place: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Image:
    """A compiled program as plain data, which the disk cache can hold."""

    code: bytes
    weights: Array  # bytes, laid out as the code reads them
    manifest: tuple[Any, ...]  # what loading must know: numbers, text, sizes, ops and tuples of them


class Executable(ABC):
    """A loaded program. It keeps no state between calls, and may be called from many threads."""

    def __init__(self, backend: "Backend", program: Program, settings: Settings) -> None:
        self.backend, self.program, self.settings = backend, program, settings

    @abstractmethod
    def run(
        self, inputs: Sequence[DeviceArray], into: Sequence[DeviceArray | None] | None = None
    ) -> list[DeviceArray]:
        """Raises `InputError` for shapes, ids or lengths that do not fit.

        `inputs` are dense, and of the graph's element types. Each result is a new array, unless `into`
        gives one of its exact shape that overlaps no input.
        """


class Backend(ABC):
    device: str  # its name in the table of devices
    arrays: ArrayKind

    @abstractmethod
    def optimise(self, program: Program) -> Graph:
        """The program's graph, after the passes that pay on this device."""

    @abstractmethod
    def compile(self, program: Program, graph: Graph, settings: Settings) -> Image:
        """`graph` is what `optimise` gave."""

    @abstractmethod
    def cache_key(self, settings: Settings) -> object:
        """All that an image depends on, besides the program and rnnc's source. Its `repr` is used."""

    @abstractmethod
    def load(self, program: Program, image: Image, settings: Settings) -> Executable: ...
