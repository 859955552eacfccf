"""What a back end provides. docs/development.md says how to write one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rnnc._host.arrays import ArrayKind, DeviceArray
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Graph
from rnnc._ir.program import Program
from rnnc._ir.room import OutOfRoomError

_SECOND = 1_000_000  # microseconds


@dataclass(frozen=True)
class Settings:
    threads: int | None = None  # the most that a call may use; None leaves it to the back end
    # For some outputs, the input that a call overwrites and returns as that output.
    in_place: Mapping[int, int] = field(default_factory=dict)
    # The path of a loaded library that runs between the calls. If it uses OpenMP, they use its threads.
    framework: str | None = None


class RowTimes(NamedTuple):
    """Rough microseconds, for one row of a batch."""

    alone: float  # in a call of its own
    each: float  # in a call with others, for each such row
    once: float  # in that call, however many rows it has
    most_rows: float = math.inf  # past which a batch only outgrows the caches


class Launch(ABC):
    """An executable at given shapes, for a caller that owns the memory of the inputs and the outputs."""

    outputs: Sequence[tuple[int, ...]]  # the largest shape of each, whatever is measured
    bytes: int  # of the outputs and of its own memory
    # It takes the address of each dense input and output, and gives the outputs' shapes if any may be less.
    # A smaller output lies densely at the start of its memory. It raises `InputError` or `OutOfRoomError`.
    run: Callable[..., Sequence[tuple[int, ...]] | None]

    @abstractmethod
    def grown(self, shortage: OutOfRoomError) -> "Launch":
        """The launch to start again with. Raises `InputError` if there is no memory for it."""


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
        gives one of its exact shape that overlaps no input. It is not given if the arrays are queued.
        """

    def launch(
        self,
        shapes: tuple[tuple[int, ...], ...],
        takes_arrays: bool = False,
        sizes: dict[str, int] | None = None,
    ) -> Launch | None:
        """None if only `run` takes these shapes. Raises `InputError` if they do not fit.

        With `takes_arrays`, NumPy arrays stand for the addresses, which are slow to get from Python. A caller
        that made the shapes from `sizes`, and has checked the guards, may pass those to save time.
        """
        return None


class Backend(ABC):
    device: str  # as `backend_for` takes it
    arrays: ArrayKind
    has_cheap_loops = True  # whether a loop around a scan costs little, so that gradients may go in chunks

    def row_times(
        self, graph: Graph, batch: Expr | None, settings: Settings
    ) -> Callable[[Mapping[str, int]], RowTimes]:
        """A function of the sizes in a call of one row. By default, further rows cost next to nothing."""
        return lambda sizes: RowTimes(_SECOND, 0, _SECOND)

    def most_gain(self, graph: Graph, settings: Settings) -> Dim:
        """The nanoseconds that a row could at best save in a batch. It is far quicker than `row_times`."""
        return 1000 * _SECOND

    @abstractmethod
    def optimise(self, program: Program) -> Graph:
        """The program's graph, after the passes that pay on this device."""

    @abstractmethod
    def build(self, program: Program, settings: Settings, checksum: str | None) -> Executable:
        """A `checksum` stands for the whole program, so that the work may be cached."""
