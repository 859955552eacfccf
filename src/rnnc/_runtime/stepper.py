"""What all streams of one engine share: the code of a step, its interface, and spare state buffers."""

import math
from collections.abc import Mapping, Sequence
from threading import Lock
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from rnnc import _archive
from rnnc._backends import Executable, Settings, backend_for
from rnnc._errors import InputError, UnsupportedError
from rnnc._host import cache, fork_safety, memory
from rnnc._host.arrays import ArrayKind, DeviceArray
from rnnc._host.garbage import collected_rarely
from rnnc._ir import dims
from rnnc._ir.binding import bind_sizes, broken_guard, check_rank, evaluated, substituted
from rnnc._ir.program import Program, returned_part
from rnnc._ir.state import open_sizes
from rnnc._ir.stores import restored_briefly
from rnnc._ir.types import TensorType
from rnnc._ops.sources import release_weights, stores_of
from rnnc._runtime.arrays import Converter
from rnnc._runtime.chunks import chunk_interface
from rnnc._runtime.direct import Direct
from rnnc._runtime.nesting import Signature, namer, nester
from rnnc._runtime.seeds import Seeds, build_seeded
from rnnc._runtime.updates import updater_for
from rnnc._streaming import AxisChoice, Streamed, streamed

Choices: TypeAlias = tuple[AxisChoice, AxisChoice, int | None]  # the time axis, the batch axis and the rows

_building = Lock()  # lest every thread that opens an engine's first stream compile the step


class Buffers:
    """Sets of state arrays of given shapes. A step writes into a spare set and leaves the old one here."""

    __slots__ = ("__weakref__", "direct", "kind", "layout", "sizes", "spare")

    def __init__(
        self, types: Sequence[TensorType], sizes: Mapping[str, int], kind: ArrayKind, direct: Direct | None
    ) -> None:
        self.sizes, self.kind, self.direct = sizes, kind, direct
        self.layout = [(evaluated(x.shape, sizes), x.dtype.numpy) for x in types]
        self.spare: list[list[DeviceArray]] = []
        with memory.reserved(2 * self._bytes(), self._described()):  # a step reads one set and writes another
            pass

    def zeros(self) -> list[DeviceArray]:
        try:
            return [self.kind.zeros(shape, dtype) for shape, dtype in self.layout]
        except MemoryError:
            raise memory.refusal(self._described(), self._bytes()) from None

    def _bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.layout)

    def _described(self) -> str:
        return f"the state of this batch, of shapes {[list(shape) for shape, _ in self.layout]}"


class Stepper:
    """`source` is the engine's own program, whose interface callers see without its state."""

    def __init__(
        self,
        source: Program,
        streamed: Streamed,
        executable: Executable,
        choices: Choices = (None, None, None),
    ) -> None:
        program = streamed.program
        if program.example_sizes:
            program = substituted(program, dict(open_sizes(program)))
        self._source, self._choices = source, choices
        self.streamed, self.executable, self.clock = streamed, executable, streamed.clock
        self.kind = executable.backend.arrays
        input_names, output_names = (
            [port.name for port in side] for side in (program.inputs, program.outputs)
        )
        self.names = [taker for taker, _ in program.state]
        self.takers = [input_names.index(taker) for taker, _ in program.state]
        self.givers = [output_names.index(giver) for _, giver in program.state]
        self.taken = [index for index in range(len(source.inputs)) if index not in self.takers]
        self.given = [index for index in range(len(source.outputs)) if index not in self.givers]
        self.inputs = [program.inputs[index] for index in self.taken]
        self.outputs = [program.outputs[index] for index in self.given]
        self.name = namer([port.name for port in self.outputs])
        self.blank: list[DeviceArray | None] = [None] * len(program.outputs)
        # Where each input of the step is among the chunk's arrays, then the state's, then the phase.
        places = [*self.taken, *self.takers, len(program.inputs) - 1]
        order = [places.index(index) for index in range(len(program.inputs))]
        self.order = None if order == sorted(order) else order
        # An output that feeds several inputs is written to the last of them.
        writers = {giver: index for index, giver in enumerate(self.givers)}
        self.writes = list(writers.items())
        self.copies = [
            (index, writers[giver]) for index, giver in enumerate(self.givers) if writers[giver] != index
        ]

        arguments, results = chunk_interface(source, self.taken, self.given)
        note = f"; a stream feeds {self.names} itself, so leave that out, or assign stream.state"
        self.signature = Signature(arguments, self.inputs, note=note if source.state else "")
        self.converter = Converter(self.inputs, self.outputs, self.kind)
        self.nest = nester(returned_part(results))
        self.updater = updater_for(self.signature, arguments, self.inputs, results)

        types = program.graph.input_types
        self.input_types = [types[index] for index in self.taken]
        self.output_types = [program.graph.output_types[index] for index in self.given]
        self._axes: dict[str, tuple[int, int]] = {}  # a visible input and an axis, for each symbol
        for index, type in enumerate(self.input_types):
            for axis, size in enumerate(type.shape):
                if item := dims.as_symbol(size):
                    self._axes.setdefault(item.name, (index, axis))
        self._next_types = [program.graph.output_types[giver] for giver in self.givers]
        self.types = [
            self._state_type(*x) for x in zip(self.names, (types[i] for i in self.takers), self._next_types)
        ]
        self.symbols = sorted({item.name for x in self.types for item in dims.symbols(*x.shape)})
        self.may_change_shape = self.types != self._next_types
        self.batch_place = self._axes.get(str(streamed.batch))
        self.time_place = self._axes.get(str(streamed.time))  # None for wired state
        if self.clock is not None:
            self.phases = np.zeros(self.clock.warm_up + self.clock.period, bool)
        self._buffers: WeakValueDictionary[tuple[int, ...], Buffers] = WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        code = self.executable
        return _unpickle, (_archive.to_bytes(self._source), code.backend.device, code.settings, self._choices)

    def buffers(self, sizes: Mapping[str, int]) -> Buffers:
        key = tuple(sizes.get(name, 0) for name in (str(self.streamed.batch), *self.symbols))
        return self._buffers.get(key) or self._buffers.setdefault(
            key, Buffers(self.types, sizes, self.kind, self._direct())
        )

    def sizes_of(self, arrays: Sequence[DeviceArray]) -> dict[str, int]:
        """The sizes that a chunk's arrays give."""
        for port, type, array in zip(self.inputs, self.input_types, arrays):
            check_rank(f"input {port.name!r}", array.shape, type.shape, "a stream")
        return {name: arrays[index].shape[axis] for name, (index, axis) in self._axes.items()}

    def check_next_shapes(self, arrays: Sequence[DeviceArray], state: Sequence[DeviceArray]) -> None:
        sizes = self.sizes_of(arrays)
        for name, type, array in zip(self.names, self._next_types, state):
            if (shape := evaluated(type.shape, sizes)) != array.shape:
                raise InputError(
                    f"state {name!r} has shape {list(array.shape)}, but this chunk would give it "
                    f"{list(shape)}; a stream's state keeps one shape, so give a chunk of another size"
                )

    def results_of_no_frames(self, inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        """For carried state, which such a chunk leaves alone. The step's counts of frames need one frame."""
        program, time = self.streamed.program, self.streamed.time
        sizes = bind_sizes(program, [x.shape for x in inputs], may_be_empty=True)
        assert time is not None
        shapes = [
            [0 if time.symbols <= dims.symbols(size) else size for size in y.shape] for y in self.output_types
        ]
        if all(0 in shape and {item.name for item in dims.symbols(*shape)} <= set(sizes) for shape in shapes):
            return [
                self.kind.zeros(evaluated(tuple(x), sizes), y.dtype.numpy)
                for x, y in zip(shapes, self.output_types)
            ]
        if self.clock is not None:
            raise InputError(
                f"the chunk has no frames, and with the unpadded or strided layer {self.clock.source!r} "
                "a value so far cannot be given for that; leave such chunks out"
            )
        results = self.executable.run(inputs)
        return [results[index] for index in self.given]

    def _direct(self) -> Direct | None:
        """For steps that only hand their state on. Each `Buffers` has its own, for its own sizes."""
        if self.clock is not None or self.may_change_shape or self.copies or self.kind.is_queued:
            return None
        return Direct(self.executable, self.converter.direct_types, state=[*zip(self.takers, self.givers)])

    def _state_type(self, name: str, taken: TensorType, given: TensorType) -> TensorType:
        def is_known(size: dims.Dim) -> bool:
            return all(item.name in self._axes for item in dims.symbols(size))

        if not all(map(is_known, given.shape)):
            raise UnsupportedError(
                f"state {name!r} goes in as {taken} and comes out as {given}, and the other inputs do not "
                "settle those sizes; fix them with shapes="
            )
        return taken.with_shape(tuple(a if is_known(a) else b for a, b in zip(taken.shape, given.shape)))


class Steppers:
    """An engine's steppers, each built on first use. With `is_cached`, their code goes in the disk cache."""

    def __init__(self, source: Program, whole: Executable, seeds: Seeds, is_cached: bool) -> None:
        self._source, self._whole, self._seeds, self._is_cached = source, whole, seeds, is_cached
        # By the choice of axes. A model that tests its batch size has a stepper for each side of that test.
        self._built: dict[str, list[Stepper]] = {}

    def get(self, time_axis: AxisChoice, batch_axis: AxisChoice, rows: int | None = None) -> Stepper:
        built = self._built.setdefault(repr((time_axis, batch_axis)), [])
        if (stepper := _suited(built, rows)) is None:
            with fork_safety.delayed(), collected_rarely(), restored_briefly(), _building:
                if (stepper := _suited(built, rows)) is None:
                    built.append(stepper := self._build((time_axis, batch_axis, rows)))
        return stepper

    def _build(self, choices: Choices) -> Stepper:
        code, source = self._whole, self._source
        step = streamed(source, *choices)
        if not source.state or source.starts_afresh:
            # Hashing reads all the weights, which is no use if they could never fit the cache.
            is_small = sum(store.bytes for store in stores_of(source.graph)) <= cache.MAX_BYTES
            checksum = _archive.checksum(step.program) if self._is_cached and is_small else None
            code = build_seeded(code.backend, step.program, code.settings, self._seeds, checksum)
        release_weights(source.graph)
        return Stepper(source, step, code, choices)


def _suited(steppers: Sequence[Stepper], rows: int | None) -> Stepper | None:
    for stepper in steppers:
        step = stepper.streamed
        if rows is None or not step.side or not broken_guard(step.side, {str(step.batch): rows}):
            return stepper
    return None


@fork_safety.delayed()
def _unpickle(data: bytes, device: str, settings: Settings, choices: Choices) -> Stepper:
    source = _archive.from_bytes(data, "the pickled stream")
    step = streamed(source, *choices)
    return Stepper(source, step, build_seeded(backend_for(device), step.program, settings, Seeds()), choices)
