"""A program as launches on a device."""

from collections.abc import Sequence
from copy import copy

import torch

from rnnc._backends.empty import is_empty, run_empty
from rnnc._backends.gpu.actions import Translator
from rnnc._backends.gpu.devices import Device
from rnnc._backends.gpu.frames import TIMED_OUT_MESSAGE, Frame
from rnnc._backends.gpu.kernels.source import REPORT
from rnnc._backends.gpu.scheduling import schedule
from rnnc._backends.interface import Backend, Executable, Settings
from rnnc._errors import InputError
from rnnc._ir import dims, room
from rnnc._ir.binding import bind_sizes, check_guards
from rnnc._ir.bounds import longest
from rnnc._ir.program import Program
from rnnc._schedule import steps
from rnnc._schedule.formulas import views_of
from rnnc._schedule.views import Buffer

_REMEMBERED_SHAPES = 1024

_Shapes = tuple[tuple[int, ...], ...]


class GpuExecutable(Executable):
    def __init__(self, backend: Backend, program: Program, settings: Settings, device: Device) -> None:
        super().__init__(backend, program, settings)
        assert not settings.in_place
        self._device, self._schedule = device, schedule(graph := backend.optimise(program))
        self._has_room = dims.ROOM.symbols <= graph.symbols
        self._translator = Translator(device, self._schedule, program.guards)
        self._run = self._translator.block(
            self._schedule.block, {*self._schedule.inputs, *self._schedule.outputs}
        )
        self._checks, self.scanners = [*self._translator.checks], self._translator.scanners
        self._sizes: dict[_Shapes, dict[str, int]] = {}
        self._rooms = room.Rooms[dict[str, int]]()
        used = set[Buffer]().union(*map(steps.reads, self._schedule.block))
        for formula in (x for scanner in self.scanners for x in scanner.scan.constants.values()):
            used |= steps.buffers(views_of(formula))
        constants = {x: x.contents for x in used if x.contents is not None}
        try:
            self._constants = dict(
                zip(constants, backend.arrays.from_host([x() for x in constants.values()]))
            )
        except torch.OutOfMemoryError:
            raise MemoryError from None

    def run(
        self, inputs: Sequence[torch.Tensor], into: Sequence[torch.Tensor | None] | None = None
    ) -> list[torch.Tensor]:
        """A float32 input may be of half precision."""
        assert into is None
        shapes = tuple([tuple(x.shape) for x in inputs])
        if (sizes := self._sizes.get(shapes)) is None and is_empty(self.program, shapes):
            return self._run_empty(inputs)
        with self._device.running(), torch._C._DisableAutocast(), torch.no_grad():
            return self._run_with_room(inputs, shapes, self._bind(shapes) if sizes is None else sizes)

    def _bind(self, shapes: _Shapes) -> dict[str, int]:
        sizes = bind_sizes(self.program, shapes)
        check_guards(self.program.guards, sizes)
        if self._has_room:
            sizes[room.NAME] = room.first_room(sizes)
        if len(self._sizes) >= _REMEMBERED_SHAPES:
            self._sizes.clear()
        self._sizes[shapes] = sizes
        return sizes

    def _run_with_room(
        self, inputs: Sequence[torch.Tensor], shapes: _Shapes, sizes: dict[str, int]
    ) -> list[torch.Tensor]:
        refusal = None

        def attempt(sizes: dict[str, int]) -> list[torch.Tensor]:
            try:
                return self._attempt(inputs, sizes)
            except torch.OutOfMemoryError:
                raise refusal or InputError(
                    f"inputs of shape {', '.join(str([*x]) for x in shapes)} need more memory than "
                    f"{self.backend.device} has free; pass fewer rows or steps at once, or stream them"
                ) from None

        def grown(sizes: dict[str, int], shortage: room.OutOfRoomError) -> dict[str, int]:
            nonlocal refusal
            sizes, refusal = room.among(sizes, shortage.room), shortage.refusal()
            if shortage.room > room.MOST or self.program.extents.overflow(sizes) is not None:
                raise refusal from None
            return sizes

        return self._rooms.run(shapes, sizes, attempt, grown, lambda _, size: size > room.MOST_KEPT)

    def _attempt(self, inputs: Sequence[torch.Tensor], sizes: dict[str, int]) -> list[torch.Tensor]:
        given = self._constants | dict(zip(self._schedule.inputs, inputs))
        frame = Frame(self._device, copy(sizes), given, self._schedule.homes, self._checks)
        try:
            try:
                self._run(frame)
            except (InputError, room.OutOfRoomError):
                frame.raise_if_failed()  # an earlier bad id would be the real cause
                raise
            self._finish(frame)
            return [frame.tensor(y) for y in self._schedule.outputs]
        finally:
            frame.tensors.clear()  # an error's traceback would keep them
            frame.rounded.clear()

    def _finish(self, frame: Frame) -> None:
        """The host waits only if the caller's data may be at fault. Otherwise the device itself asserts."""
        if REPORT not in frame.tensors:
            return
        if not frame.device.is_capturing() and (self._checks or frame.device.place.type == "cpu"):
            frame.raise_if_failed()
            return
        message = (
            f"an id or a length is out of range, or {TIMED_OUT_MESSAGE}"
            if self._checks
            else TIMED_OUT_MESSAGE
        )
        torch._assert_async(frame.tensors[REPORT][0] == 0, message)

    def _run_empty(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        graph, arrays = self.program.graph, self.backend.arrays
        limits = {str(size): limit for node in graph.nodes for size, limit in node.op.measures}
        largest = [tuple(longest(size, limits) for size in y.shape) for y in graph.output_types]
        typed = [x.to(getattr(torch, type.dtype.value)) for x, type in zip(inputs, graph.input_types)]
        return arrays.from_host(run_empty(self.program, arrays.to_host(typed), largest))
