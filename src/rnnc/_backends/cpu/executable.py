"""A program as loaded native code."""

import math
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from rnnc._backends.building import Image
from rnnc._backends.cpu import bridge, interrupts, pool
from rnnc._backends.cpu.codegen.loader import Library
from rnnc._backends.cpu.loops.report import HEADER_WORDS, reported_sizes
from rnnc._backends.empty import is_empty, run_empty
from rnnc._backends.interface import Backend, Executable, Launch, Settings
from rnnc._errors import InputError
from rnnc._host import memory
from rnnc._host.allocation import LargeWorkspaces, aligned_bytes, partly_used_array
from rnnc._ir import dims, room
from rnnc._ir.binding import bind_sizes, check_guards, evaluated
from rnnc._ir.dims import Dim, Shape
from rnnc._ir.graph import Op
from rnnc._ir.program import Program
from rnnc._ir.types import Array
from rnnc._ops import Check, Measure, Require

_REMEMBERED_SHAPES = 1024
_LARGEST_KEPT = 1 << 16  # bytes, of the workspace of a launch

_Shapes: TypeAlias = tuple[tuple[int, ...], ...]
_Workspace: TypeAlias = tuple[Array, bytes]  # with its address
_NO_WORKSPACE: _Workspace = np.empty(0, np.uint8), b""


class Manifest(NamedTuple):
    """What a caller must know of the code."""

    symbols: tuple[str, ...]  # the sizes that it is passed
    workspace: Dim  # bytes
    largest: tuple[Shape, ...]  # of each output, whatever is measured
    checks: tuple[tuple[Op, str], ...]  # what can fail, each with its layer
    measured: tuple[str, ...]
    timed: int  # how many steps count their clock ticks
    takes_signals: bool


@dataclass(frozen=True, slots=True)
class _Call:
    """What follows from the shapes of the inputs."""

    outputs: list[tuple[tuple[int, ...], np.dtype[Any]]]
    workspace: int
    bytes: int  # of the outputs and the workspace
    is_large: bool
    frame: Array
    sizes: dict[str, int]


class CpuExecutable(Executable):
    """A call is one native call."""

    def __init__(self, backend: Backend, program: Program, settings: Settings, image: Image) -> None:
        super().__init__(backend, program, settings)
        self._in_place = settings.in_place
        manifest = Manifest(*image.manifest)  # the cache gives a plain tuple
        watch = interrupts.watch_address() if manifest.takes_signals else None
        self._team = pool.team(pool.usable_threads(settings.threads), watch, settings.framework)
        self._library = Library(image.code)
        self._native = bridge.PROTOTYPE(self._library.address(bridge.NAME))
        self._weights, self._borrowed = image.weights, image.borrowed  # the code reads both by address
        self._frame_start = image.weights.ctypes.data, self._team
        self._symbols, self._workspace_bytes = manifest.symbols, manifest.workspace
        self._largest, self._checks = manifest.largest, manifest.checks
        self._measured, self._timed = manifest.measured, manifest.timed
        self._calls: dict[_Shapes, _Call] = {}
        self._spare_workspaces: deque[_Workspace] = deque()
        self._large_workspaces = LargeWorkspaces()

    def run(
        self, inputs: Sequence[Array], into: Sequence[Array | None] | None = None, call: _Call | None = None
    ) -> list[Array]:
        shapes = tuple([x.shape for x in inputs])
        call = call or self._calls.get(shapes)
        if call is None:
            if self._is_empty(shapes):
                return self._run_empty(inputs, into)
            call = self._prepare(shapes)
        if self._in_place:
            given = into or [None] * len(call.outputs)
            into = [inputs[self._in_place[i]] if i in self._in_place else y for i, y in enumerate(given)]
        if call.is_large:
            return self._run_large(call, inputs, into)
        if self._large_workspaces.peak:
            self._large_workspaces.note(0)
        try:
            if into is None:
                outputs = [np.empty(shape, dtype) for shape, dtype in call.outputs]
            else:
                outputs = _outputs(call, into)
        except MemoryError:
            raise memory.refusal(_described(shapes), call.bytes) from None
        try:
            spare = self._spare_workspaces.pop()
        except IndexError:
            spare = _NO_WORKSPACE
        if len(spare[0]) < call.workspace:
            del spare
            spare = _workspace(call.workspace, shapes)
        try:
            if self._native((*inputs, *outputs, spare[0], call.frame)) or self._measured:
                return self._read_report(spare[0], call, outputs)
            return outputs
        finally:
            self._spare_workspaces.append(spare)

    def launch(
        self, shapes: _Shapes, takes_arrays: bool = False, sizes: dict[str, int] | None = None
    ) -> Launch | None:
        if self._is_empty(shapes):
            return None
        if sizes is None or self.program.extents.overflow(sizes) is not None:
            return _CpuLaunch(self, shapes, self._calls.get(shapes) or self._prepare(shapes), takes_arrays)
        return _CpuLaunch(self, shapes, self._plan(shapes, sizes), takes_arrays)

    def ticks(self) -> list[int]:
        """The clock ticks that each timed step took in the last call."""
        start = HEADER_WORDS + len(self._measured)
        end = start + self._timed
        return self._spare_workspaces[-1][0][8 * start : 8 * end].view(np.int64).tolist()

    def _run_large(
        self, call: _Call, inputs: Sequence[Array], into: Sequence[Array | None] | None
    ) -> list[Array]:
        """As `run`, but the memory is asked for first, and is not kept without reason."""
        into = into or [None] * len(call.outputs)
        workspace = self._large_workspaces.take(call.workspace)
        held = sum(y.nbytes for y in into if y is not None) + (0 if workspace is None else call.workspace)
        with memory.reserved(call.bytes - held, _described(tuple(x.shape for x in inputs))):
            outputs = _outputs(call, into, partly_used_array if self._measured else np.empty)
            workspace = aligned_bytes(call.workspace) if workspace is None else workspace
            try:
                self._native((*inputs, *outputs, workspace, call.frame))
                return self._read_report(workspace, call, outputs)
            finally:
                if self._large_workspaces.note(call.workspace):
                    self._large_workspaces.keep(workspace)

    def _is_empty(self, shapes: _Shapes) -> bool:
        """A step that updates its inputs takes no such call."""
        return not self._in_place and is_empty(self.program, shapes)

    def _run_empty(self, inputs: Sequence[Array], into: Sequence[Array | None] | None) -> list[Array]:
        outputs = run_empty(self.program, inputs, self._largest)
        for index, place in enumerate(into or ()):
            if place is not None and place.shape == outputs[index].shape:
                place[...] = outputs[index]
                outputs[index] = place
        return outputs

    def _prepare(self, shapes: _Shapes) -> _Call:
        sizes = bind_sizes(self.program, shapes)
        check_guards(self.program.guards, sizes)
        if len(self._calls) >= _REMEMBERED_SHAPES:
            self._calls.clear()
        call = self._calls[shapes] = self._plan(shapes, sizes)
        return call

    def _plan(self, shapes: _Shapes, sizes: dict[str, int]) -> _Call:
        outputs = [  # a size is negative only if a `Require` is going to fail
            (tuple([max(size, 0) for size in evaluated(shape, sizes)]), type.dtype.numpy)
            for shape, type in zip(self._largest, self.program.graph.output_types)
        ]
        workspace = dims.evaluate(self._workspace_bytes, sizes)
        total = workspace + sum(math.prod(shape) * dtype.itemsize for shape, dtype in outputs)
        if total > memory.MOST_BYTES:
            raise memory.refusal(_described(shapes), total)
        is_large = total >= memory.LARGE_BYTES and not self._timed  # `ticks` needs the workspace kept
        frame = np.array([*self._frame_start, *[sizes[name] for name in self._symbols]], np.uint64)
        return _Call(outputs, workspace, total, is_large, frame, sizes)

    def _read_report(self, workspace: Array, call: _Call, outputs: list[Array]) -> list[Array]:
        return [
            y if y.shape == shape else y.reshape(-1)[: math.prod(shape)].reshape(shape)
            for y, shape in zip(outputs, self._reported_shapes(workspace, call))
        ]

    def _reported_shapes(self, workspace: Array, call: _Call) -> list[tuple[int, ...]]:
        failed, found, *measured = (
            workspace[: 8 * (HEADER_WORDS + len(self._measured))].view(np.int64).tolist()
        )
        if failed == interrupts.INTERRUPTED:
            interrupts.raise_kept()
        sizes = copy(call.sizes)
        if failed:
            op, source = self._checks[failed - 1]
            names, start = reported_sizes(op), HEADER_WORDS + len(self._measured) + self._timed
            values = workspace[8 * start : 8 * (start + len(names))].view(np.int64).tolist()
            sizes.update(zip(map(str, names), values))
            _raise_failure(op, source, found, sizes)
        for name, value in zip(self._measured, measured):
            sizes[name] = value
            check_guards(self.program.guards, sizes)  # the call measures nothing after a broken guard
        return [evaluated(y.shape, sizes) for y in self.program.graph.output_types]


class GrowingExecutable(CpuExecutable):
    """For a graph with `dims.ROOM`. A call that runs out of room starts again with more."""

    def __init__(self, backend: Backend, program: Program, settings: Settings, image: Image) -> None:
        super().__init__(backend, program, settings, image)
        self._rooms = room.Rooms[_Call | None]()

    def run(
        self, inputs: Sequence[Array], into: Sequence[Array | None] | None = None, call: _Call | None = None
    ) -> list[Array]:
        shapes = tuple([x.shape for x in inputs])
        return self._rooms.run(
            shapes,
            call,
            partial(super().run, inputs, into),
            lambda _, shortage: self._grow(shapes, shortage),
            lambda call, _: call is not None and call.is_large,
        )

    def _plan(self, shapes: _Shapes, sizes: dict[str, int]) -> _Call:
        sizes.setdefault(room.NAME, room.first_room(sizes))
        if self.program.extents.overflow(sizes) is not None:
            raise memory.refusal(_described(shapes), memory.MOST_BYTES)
        return super()._plan(shapes, sizes)

    def _grow(self, shapes: _Shapes, shortage: room.OutOfRoomError) -> _Call:
        sizes = bind_sizes(self.program, shapes)
        sizes[room.NAME] = shortage.room
        with suppress(InputError):
            if shortage.room <= room.MOST:
                call = self._plan(shapes, sizes)
                if not call.is_large or call.bytes <= room.SHARE * memory.available_bytes():
                    return call
        raise shortage.refusal() from None


class _CpuLaunch(Launch):
    def __init__(self, code: CpuExecutable, shapes: _Shapes, call: _Call, takes_arrays: bool) -> None:
        self._code, self._shapes, self._takes_arrays = code, shapes, takes_arrays
        self.outputs, self.bytes = [shape for shape, _ in call.outputs], call.bytes
        self.run = _runner(code, shapes, call, takes_arrays)

    def grown(self, shortage: room.OutOfRoomError) -> Launch:
        assert isinstance(self._code, GrowingExecutable)
        call = self._code._grow(self._shapes, shortage)
        return _CpuLaunch(self._code, self._shapes, call, self._takes_arrays)


def _runner(code: CpuExecutable, shapes: _Shapes, call: _Call, takes_arrays: bool) -> Callable[..., Any]:
    """A closure reads its variables faster than a method does, which shows in the smallest calls."""
    native = code._native if takes_arrays else bridge.LAUNCH_PROTOTYPE(code._library.address(bridge.LAUNCH))
    pack = struct.Struct(f"{len(shapes) + len(call.outputs)}P").pack
    frame: Any = call.frame if takes_arrays else _word(call.frame)
    large, measures = code._large_workspaces, bool(code._measured)
    spares, size = code._spare_workspaces, call.workspace
    if code.settings.framework is not None:  # A model in training has many executables, so they keep little.
        spares, size = (
            (_small_workspaces, _LARGEST_KEPT) if size <= _LARGEST_KEPT else (deque(maxlen=0), size)
        )

    def run(*addresses: Any) -> Sequence[tuple[int, ...]] | None:
        if large.peak:
            large.note(0)
        try:
            spare = spares.pop()
        except IndexError:
            spare = _NO_WORKSPACE
        if len(spare[0]) < size:
            del spare
            spare = _workspace(size, shapes)
        try:
            if takes_arrays:
                failed = native(addresses + (spare[0], frame))  # noqa: RUF005  (unpacking is slower)
            else:
                failed = native(pack(*addresses) + spare[1] + frame)
            return code._reported_shapes(spare[0], call) if failed or measures else None
        finally:
            spares.append(spare)

    return run


_small_workspaces: deque[_Workspace] = deque()


def _workspace(size: int, shapes: _Shapes) -> _Workspace:
    try:
        return (array := aligned_bytes(size)), _word(array)
    except MemoryError:
        raise memory.refusal(_described(shapes), size) from None


def _word(array: Array) -> bytes:
    """Its address, as native code reads one."""
    return struct.pack("P", array.ctypes.data)


def _raise_failure(op: Op, source: str, found: int, sizes: dict[str, int]) -> NoReturn:
    match op:
        case Check():
            raise op.error(found, sizes, source)
        case Measure():
            raise room.OutOfRoomError(op.limit - found, sizes, source)
        case Require():
            op.enforce(sizes)
    raise AssertionError(f"{op} failed, though it holds at {sizes}")


def _outputs(
    call: _Call, into: Sequence[Array | None], empty: Callable[..., Array] = np.empty
) -> list[Array]:
    return [
        y if y is not None and y.shape == shape else empty(shape, dtype)
        for y, (shape, dtype) in zip(into, call.outputs)
    ]


def _described(shapes: _Shapes) -> str:
    return "inputs of shape " + ", ".join(str(list(shape)) for shape in shapes)
