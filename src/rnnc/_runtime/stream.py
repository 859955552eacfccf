"""One caller's state, or one for each row of a batch."""

import math
from collections.abc import Mapping, Sequence
from threading import Lock
from typing import Any

import numpy as np
from numpy import ndarray

from rnnc._errors import InputError, UnsupportedError
from rnnc._host import fork_safety
from rnnc._host.arrays import DeviceArray
from rnnc._ir import dims
from rnnc._ir.binding import check_rank
from rnnc._ir.program import Port
from rnnc._ir.types import Array
from rnnc._ir.wording import or_swap
from rnnc._runtime.arrays import convert, count_of, noted
from rnnc._runtime.specs import TensorSpec, specs, summary
from rnnc._runtime.stepper import Buffers, Stepper


class Stream:
    """Runs a model a chunk at a time, and keeps its state between chunks. Get one from `Engine.stream`.

    Streams of one engine may run in different threads. Calls on one stream take turns.
    """

    __module__ = "rnnc"
    __slots__ = ("__weakref__", "_batch", "_buffers", "_locks", "_phase", "_state", "_stepper", "_tracked")

    def __init__(self, stepper: Stepper, batch: int) -> None:
        if not isinstance(stepper, Stepper):
            raise InputError("a Stream is not made directly; use engine.stream()")
        self._stepper, self._batch = stepper, _checked_batch(batch, stepper.streamed.batch)
        self._locks = [Lock()]
        self._buffers: Buffers | None
        self._state: list[DeviceArray] = []
        self._tracked: tuple[Any, ...]
        self._start()

    @property
    def batch(self) -> int:
        """The number of rows."""
        return self._batch

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, type and shape of each input that a chunk has."""
        return specs(self._stepper.inputs, self._stepper.input_types)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, type and shape of each output that a chunk gives."""
        return specs(self._stepper.outputs, self._stepper.output_types)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the next chunk. Arguments and results nest as the engine's do, without the state."""
        stepper = self._stepper
        if stepper.updater is not None:
            return stepper.updater.call(self._results, args, kwargs)
        return stepper.nest(self._results(stepper.signature.from_call(args, kwargs)))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Runs the next chunk, with inputs and outputs by name."""
        stepper = self._stepper
        return stepper.name(self._results(stepper.signature.from_names(inputs)))

    def reset(self, rows: Any = None) -> None:
        """Starts rows again: all of them, or one, a list of them, or those where a boolean array is true."""
        self.set_state({}, rows)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the state, by name. Assigning one restores it."""
        return self.get_state()

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        self.set_state(state)

    def get_state(self, rows: Any = None) -> dict[str, Array]:
        """A copy of the state of some rows, as a stream of just those rows would have it."""
        chosen = self._chosen(rows)
        with self._lock():
            if self._buffers is None:
                return {}
            state = {}
            arrays = self._stepper.kind.to_host(self._state)
            for index, (name, array) in enumerate(zip(self._stepper.names, arrays)):
                if chosen is None or (view := self._by_row(index, array)) is None:
                    state[name] = array.copy()
                else:
                    state[name] = view[:, chosen].reshape(self._shape_for(index, array, len(chosen)))
            if self._stepper.clock is not None:
                state[self._stepper.streamed.program.inputs[-1].name] = np.array(self._phase)
            return state

    def set_state(self, state: Mapping[str, Any], rows: Any = None) -> None:
        """Gives rows the state that `get_state` took from as many rows, of any stream of the same model."""
        chosen = self._chosen(rows)
        arrays, phase = self._read(state)
        with self._lock():
            if chosen is None and not state:
                self._start()
                return
            if (chosen is not None and not len(chosen)) or (self._buffers is None and not state):
                return
            buffers, old = self._buffers, self._state
            if buffers is None:
                count = self._batch if chosen is None else len(chosen)
                self._buffers = self._stepper.buffers(self._sizes_from(arrays or [], count))
                self._state = self._buffers.zeros()
            try:
                self._store(arrays, phase, chosen)
            except (InputError, UnsupportedError):
                self._buffers, self._state = buffers, old
                raise
            if chosen is None:
                self._tracked = ()

    def __copy__(self) -> "Stream":
        twin = Stream(self._stepper, self._batch)
        twin.state = self.state
        return twin

    def __deepcopy__(self, memo: Any) -> "Stream":
        return self.__copy__()

    def __reduce__(self) -> Any:
        return Stream, (self._stepper, self._batch), self.state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.set_state(state)

    def __repr__(self) -> str:
        return f"<rnnc.Stream batch={self._batch} {summary(self.inputs, self.outputs)}>"

    def _lock(self) -> Lock:
        """A forked child takes a new lock, since its parent's may be held by a thread that it lacks."""
        while len(self._locks) <= fork_safety.generation:
            self._locks.append(Lock())
        return self._locks[fork_safety.generation]

    def _start(self) -> None:
        """State whose shape follows other axes than the batch is made when the first chunk shows them."""
        stepper, sizes = self._stepper, {str(self._stepper.streamed.batch): self._batch}
        self._buffers = stepper.buffers(sizes) if set(stepper.symbols) <= set(sizes) else None
        zeros = [] if self._buffers is None else self._buffers.zeros()
        if stepper.kind.is_queued and zeros and self._state:
            stepper.kind.assign(self._state, zeros)
        else:
            self._state = zeros
        self._phase = 0
        self._tracked = ()

    def _results(self, values: Sequence[Any]) -> list[Any]:
        if values and type(values[0]) is ndarray and (results := self._direct_step(values)) is not None:
            return results
        converter = self._stepper.converter
        arrays, as_torch = converter.arrays(values)
        results = self._direct_step(arrays)
        results = self._step(arrays) if results is None else results
        if as_torch and (as_torch is not True or self._tracked):
            # Through the state, later results depend on the last chunk that needed a gradient.
            self._tracked = tuple(x for x in noted(as_torch) if x.requires_grad) or self._tracked
            as_torch = (*noted(as_torch), *self._tracked)
        return converter.results(results, as_torch)

    def _direct_step(self, values: Sequence[Any]) -> list[Any] | None:
        """None unless the values need no converting, and `_step` has taken their shapes before."""
        with self._lock():
            if (buffers := self._buffers) is None or buffers.direct is None:
                return None
            try:
                spent = following = buffers.spare.pop()
            except IndexError:
                return None
            try:
                results = buffers.direct[ndarray]([*values, *self._state, *following], 0)
                if type(results) is not list:
                    return None
                spent, self._state = self._state, following
                return results
            finally:
                if spent is not self._state:  # which it is if Ctrl-C came in the middle of that swap
                    buffers.spare.append(spent)

    def _step(self, arrays: list[DeviceArray]) -> list[DeviceArray]:
        stepper = self._stepper
        if stepper.batch_place is not None:
            index, axis = stepper.batch_place
            shape = arrays[index].shape
            if len(shape) != stepper.input_types[index].rank or shape[axis] != self._batch:
                raise self._wrong_shape(shape, index, axis)
        with self._lock():
            buffers, state, clock = self._buffers, self._state, stepper.clock
            if buffers is None:
                buffers = stepper.buffers(stepper.sizes_of(arrays))
                state = buffers.zeros()
            if stepper.may_change_shape:
                stepper.check_next_shapes(arrays, state)
            inputs = arrays + state
            if clock is not None:
                inputs += stepper.kind.from_host([stepper.phases[: self._phase + 1]])
            if stepper.order is not None:
                inputs = [inputs[index] for index in stepper.order]
            frames = 1
            if stepper.time_place is not None:
                index, axis = stepper.time_place
                if not (frames := arrays[index].shape[axis] if arrays[index].ndim > axis else 0):
                    return stepper.results_of_no_frames(inputs)
            phase = self._phase if clock is None else clock.advance(self._phase, frames)
            if stepper.kind.is_queued:  # the state stays where it is, since a CUDA graph may hold its address
                results = stepper.executable.run(inputs)
                stepper.kind.assign(state, [results[giver] for giver in stepper.givers])
                self._buffers, self._state, self._phase = buffers, state, phase
                return [results[index] for index in stepper.given]
            try:
                following = buffers.spare.pop()
            except IndexError:
                following = buffers.zeros()
            into = stepper.blank.copy()
            for giver, index in stepper.writes:
                into[giver] = following[index]
            try:
                results = stepper.executable.run(inputs, into)
            except BaseException:
                buffers.spare.append(following)
                raise
            for index, written in stepper.copies:
                stepper.kind.assign([following[index]], [following[written]])
            self._buffers, self._state, self._phase = buffers, following, phase  # at once, in case of Ctrl-C
            buffers.spare.append(state)
            if buffers.direct is not None and buffers.direct.lacks(
                key := (False, *[x.shape for x in arrays])
            ):
                buffers.direct.plan(key, [x.shape for x in inputs], {})
        return [results[index] for index in stepper.given]

    def _wrong_shape(self, shape: tuple[int, ...], index: int, axis: int) -> InputError:
        """Remedies keep this stream's rows, lest callers be taken for steps or lose their state."""
        stepper, name = self._stepper, f"input {self._stepper.inputs[index].name!r}"
        sizes = {str(stepper.streamed.batch): self._batch}
        wanted = [dims.substitute(x, sizes) for x in stepper.input_types[index].shape]
        check_rank(name, shape, wanted, f"this stream of batch={self._batch}")
        remedy = "feed zeros to idle rows, or open a stream with that batch="
        return InputError(
            f"{name} has {shape[axis]} rows on axis {axis}, but this stream has batch={self._batch}; "
            f"{or_swap(remedy, shape, wanted)}"
        )

    def _chosen(self, rows: Any) -> Array | None:
        """Positions of rows; None for all in their order."""
        if rows is None:
            return None
        everything = np.arange(self._batch)
        try:
            given = np.asarray(sorted(rows) if isinstance(rows, set | frozenset) else rows)
            if given.ndim > 1 or (given.dtype == bool and not given.ndim):
                raise IndexError
            chosen = everything[given.reshape(-1)] if given.size else everything[:0]
        except (IndexError, TypeError, ValueError):
            raise InputError(
                f"rows={rows!r} does not fit a batch of {self._batch}; give positions from 0 to "
                f"{self._batch - 1}, or one boolean for each row"
            ) from None
        if len(set(chosen.tolist())) < len(chosen) == self._batch and set(given.flat) <= {0, 1}:
            raise InputError(
                f"rows={rows!r} may be a mask or positions; give booleans, or each position once"
            )
        return None if np.array_equal(chosen, everything) else chosen

    def _by_row(self, index: int, array: Array) -> Array | None:
        """A view of a state array as [anything, rows, anything]; None if the rows share it."""
        track = self._stepper.streamed.rows[index]
        if track is None:
            return array.reshape(1, 1, -1) if self._batch == 1 else None
        assert self._buffers is not None
        inner = (1 if track.inner is None else dims.evaluate(track.inner, self._buffers.sizes)) * math.prod(
            array.shape[track.axis + 1 :]
        )
        rows = array.shape[track.axis] * self._batch // self._state[index].shape[track.axis]
        return array.reshape(array.size // max(rows * inner, 1), rows, inner)

    def _shape_for(self, index: int, array: Array, rows: int) -> tuple[int, ...]:
        track = self._stepper.streamed.rows[index]
        axis = None if track is None else track.axis
        return tuple(size * rows // self._batch if a == axis else size for a, size in enumerate(array.shape))

    def _read(self, state: Mapping[str, Any]) -> tuple[list[Array] | None, int]:
        """The arrays and the phase of a saved state. The empty one is that of a fresh stream."""
        stepper = self._stepper
        if isinstance(state, Mapping) and not state:
            return None, 0
        clocked = [] if stepper.clock is None else [stepper.streamed.program.inputs[-1].name]
        if not isinstance(state, Mapping) or set(state) != {*stepper.names, *clocked}:
            found = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise InputError(f"this stream's state is a dict of {stepper.names + clocked}, not {found}")
        arrays = [
            convert(state[name], Port(name, x.dtype.value)) for name, x in zip(stepper.names, stepper.types)
        ]
        for name in clocked:
            phase = convert(state[name], Port(name, "int64"))
            if phase.shape or not 0 <= phase < len(stepper.phases):
                raise InputError(f"state {name!r} must be one number from 0 to {len(stepper.phases) - 1}")
            return arrays, int(phase)
        return arrays, 0

    def _sizes_from(self, arrays: list[Array], rows: int) -> dict[str, int]:
        """For a stream that has had no chunk: the sizes that a saved state of so many rows implies."""
        stepper, batch = self._stepper, str(self._stepper.streamed.batch)
        sizes = {batch: rows}
        pairs = [pair for type, x in zip(stepper.types, arrays) for pair in zip(type.shape, x.shape)]
        for dim, size in sorted(pairs, key=lambda pair: dims.as_symbol(pair[0]) is None):
            if len(unknown := dims.symbols(rest := dims.substitute(dim, sizes))) == 1:
                (item,) = unknown
                if isinstance(factor := dims.exact_quotient(rest, dims.from_atom(item)), int):
                    sizes[item.name] = size // factor
        if missing := [name for name in stepper.symbols if name not in sizes]:
            raise InputError(
                f"the state's shape depends on the size {missing[0]}, which this stream has not seen; "
                "run one chunk before restoring, or fix that size with shapes="
            )
        return sizes | {batch: self._batch}

    def _store(self, arrays: list[Array] | None, phase: int, chosen: Array | None) -> None:
        """Checks everything first, so that a refusal changes nothing."""
        stepper, count = self._stepper, self._batch if chosen is None else len(chosen)
        is_partial = chosen is not None and len(set(chosen.tolist())) < self._batch
        state = stepper.kind.to_host(self._state)
        shapes = [self._shape_for(index, array, count) for index, array in enumerate(state)]
        arrays = arrays or [np.zeros(shape, array.dtype) for shape, array in zip(shapes, state)]
        if is_partial and stepper.clock is not None and phase != self._phase:
            raise UnsupportedError(
                f"layer {stepper.clock.source!r} is unpadded or strided, so how many frames a chunk gives "
                f"depends on those before it. These rows would be at phase {phase} and the rest at "
                f"{self._phase}, but a batch has one length; use a stream for each caller"
            )
        for index, (name, new, old) in enumerate(zip(stepper.names, arrays, state)):
            if new.shape != shapes[index]:
                raise InputError(
                    f"state {name!r} has shape {list(new.shape)}, but {count} rows of this stream have "
                    f"{list(shapes[index])}"
                )
            if is_partial and self._by_row(index, old) is None and not np.array_equal(new, old):
                is_found = any(track is not None for track in stepper.streamed.rows)
                raise UnsupportedError(
                    f"state {name!r} has no batch axis, so it cannot change for some rows alone; use a "
                    f"stream for each caller{'' if is_found else ', or name the axis with batch_axis='}"
                )
        for index, (new, old) in enumerate(zip(arrays, state)):
            if chosen is None or (view := self._by_row(index, old)) is None:
                old[...] = new
            else:
                view[:, chosen] = self._by_row(index, new)
        stepper.kind.assign(self._state, stepper.kind.from_host(state))
        self._phase = phase


def _checked_batch(batch: Any, size: dims.Dim) -> int:
    count = count_of("batch", batch)
    if isinstance(size, int) and count != size:
        raise InputError(
            f"the model has a fixed batch of {size}, so it cannot stream with batch={count}; use "
            f"batch={size} and further streams for further callers, or name another batch_axis="
        )
    return count
