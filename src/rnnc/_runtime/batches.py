"""The batches of `Engine.map`: which sequences share a call, and their way into and out of it."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from rnnc._backends import Executable, RowTimes
from rnnc._batching import Proof, may_pad, prove
from rnnc._errors import InputError
from rnnc._host import fork_safety, memory
from rnnc._ir import dims
from rnnc._ir.binding import broken_guard, check_guards, evaluated
from rnnc._ir.dims import Dim, Expr, Shape
from rnnc._ir.program import Program
from rnnc._ir.types import INT, Array
from rnnc._ops.sources import release_weights
from rnnc._passes.sides import one_side
from rnnc._runtime import gains
from rnnc._runtime.arrays import AsTorch
from rnnc._runtime.direct import Key, without_axes

# Where a sequence's result lies in its row of an output, and its shape if that is not the slice's own.
_Head: TypeAlias = tuple[tuple[Any, ...], tuple[int, ...] | None]
UNKNOWN_TIMES = RowTimes(0, 0, 0)


@dataclass(slots=True, eq=False)
class Form:
    """What follows from the shapes of a sequence."""

    key: Key
    sizes: dict[str, int]  # in a run of its own
    shapes: list[tuple[int, ...]]  # of the graph's inputs, in that run
    # The number of such sequences from which batches are faster. Until there are `times`, it may be too low.
    fewest_rows: float = math.inf
    times: RowTimes = UNKNOWN_TIMES
    heads: dict[int, list[_Head]] = field(default_factory=dict)  # by the id of a proof


@dataclass(slots=True)
class Item:
    position: int
    form: Form
    arrays: Sequence[Array]  # the inputs that the caller gave, without their batch axis
    ready: Sequence[Any] | None  # the caller's own values, if a direct call takes them
    is_named: bool
    as_torch: AsTorch = False
    device: Any = None  # the GPU that it was given on, if any


# A sequence with its outputs, which have no batch axis. It has none if it must still run by itself.
_Outcome: TypeAlias = tuple[Item, list[Array] | None]


class Batches:
    """It keeps the proofs that it has sought. `lengths` and `mask` are the inputs to fill in."""

    def __init__(
        self,
        program: Program,
        executable: Executable,
        batch: Expr | None,
        times: Sequence[Expr],
        lengths: int | None,
        mask: int | None,
        estimate: gains.Estimate,
    ) -> None:
        self._estimate = estimate
        self._program, self._executable, self._batch, self._times = program, executable, batch, times
        self._types, self._lengths, self._mask = program.graph.input_types, lengths, mask
        self._given = [index for index in range(len(self._types)) if index not in (lengths, mask)]
        self._axes = [axes_of(batch, x.shape) for x in self._types]
        self._dropped = [axes_of(batch, y.shape) for y in program.graph.output_types]
        self._counts = [  # the places among the given inputs of those that hold one integer for each row
            place
            for place, type in enumerate(self._types[index] for index in self._given)
            if type.dtype == INT and dims.substitute(type.size, {str(batch): 1}) == 1
        ]
        self._proofs: dict[Hashable, Proof | None] = {}
        self._guesses: dict[Hashable, bool] = {}
        self._sides: list[Program] = []

    def run(self, items: list[Item], size: int, program: Program | None = None) -> Iterator[_Outcome]:
        """If a test of sizes forbids padding, the sequences on each side of it are planned by themselves.

        `program` is then that side's.
        """
        known, is_refuted = self._known_inputs(items), False
        for time in (*self._uneven(items), None):
            if time is None and is_refuted and program is None and (sides := self._by_side(items)):
                for side, group in sides:
                    yield from self.run(group, size, side)
                return
            batches, others, gain = self._batches(items, time, size)
            if not batches:
                continue
            is_likely = time is None or self._may_pad(time, known)
            if not self._estimate.repays(gain, sum([x.form.times.alone for x in items]), is_likely):
                continue
            if (proof := self._proof(program or self._program, time, known)) is not None:
                for batch in batches:
                    yield from self._run(batch, proof)
                items = others
                break
            is_refuted = True
        yield from zip(items, repeat(None))

    def explain(self, items: list[Item]) -> None:
        """Seeks the proofs, whatever they would gain, so that those that fail log their cause."""
        known = self._known_inputs(items)
        for time in (*self._uneven(items), None):
            if self._proof(self._program, time, known) is not None:
                return

    def _by_side(self, items: list[Item]) -> list[tuple[Program, list[Item]]]:
        """Empty if the model tests no size."""
        side_of = {form: self._side(form.sizes) for form in {x.form: None for x in items}}
        sides: dict[int, tuple[Program, list[Item]]] = {}
        for x in items:
            sides.setdefault(id(side := side_of[x.form]), (side, []))[1].append(x)
        return [] if sides.keys() == {id(self._program)} else [*sides.values()]

    def _side(self, sizes: Mapping[str, int]) -> Program:
        """The program with its tests settled as for this sequence. Tests of the batch size stay."""
        own = {name: size for name, size in sizes.items() if name != str(self._batch)}
        if 0 in own.values():
            return self._program
        for side in self._sides:
            if not broken_guard(side.guards, own):
                return side
        with fork_safety.delayed():
            side = one_side(self._program, own, "call the engine itself")
            release_weights(self._program.graph)
        if broken_guard(side.guards, own):  # the model refuses this sequence, which must not be hidden
            return self._program
        self._sides.append(side)
        return side

    def _uneven(self, items: list[Item]) -> list[Expr]:
        """The sizes that might be padded, from the one that varies most."""
        forms = {x.form for x in items}
        spreads = {
            time: len({form.sizes[name] for form in forms})
            for time, name in zip(self._times, map(str, self._times))
        }
        return sorted((time for time in spreads if spreads[time] > 1), key=lambda time: -spreads[time])

    def _may_pad(self, time: Expr, known: dict[int, Dim]) -> bool:
        if (key := (time, bool(known))) not in self._guesses:
            self._guesses[key] = may_pad(self._program.graph, time, known)
        return self._guesses[key]

    def _proof(self, program: Program, time: Expr | None, known: dict[int, Dim]) -> Proof | None:
        assert self._batch is not None
        if (key := (id(program), time, *known.items())) not in self._proofs:
            with fork_safety.delayed():
                self._proofs[key] = prove(program, self._batch, time, known)
                release_weights(program.graph)
        return self._proofs[key]

    def _known_inputs(self, items: list[Item]) -> dict[int, Dim]:
        """Those that are filled in, and those in which the caller gave every sequence its own length."""
        known: dict[int, Dim] = {}
        for place in self._counts:
            for time, name in zip(self._times, map(str, self._times)):
                if all(x.arrays[place].item() == x.form.sizes[name] for x in items):
                    known[self._given[place]] = time
        if self._lengths is not None:
            known[self._lengths] = self._times[0]
        return known if self._mask is None else known | {self._mask: 1}

    def _batches(
        self, items: list[Item], time: Expr | None, size: int
    ) -> tuple[list[list[Item]], list[Item], float]:
        """Longest first, and no row more than half padding. Then those that join none, and the time saved."""
        padded, batches, others, total = str(time), list[list[Item]](), list[Item](), 0.0
        for group in self._groups(items, padded):
            group.sort(key=lambda x: -x.form.sizes.get(padded, 0))
            lengths, times = [-x.form.sizes.get(padded, 0) for x in group], [x.form.times for x in group]
            start = 0
            while start < len(group):
                end = bisect_right(lengths, lengths[start] / 2, start, min(start + size, len(group)))
                count, gain = gains.rows_that_gain(times, start, end)
                if count > 1:
                    batches.append(group[start : start + count])
                else:
                    others.append(group[start])
                start, total = start + count, total + gain
        return batches, others, total

    def _groups(self, items: list[Item], padded: str) -> Iterable[list[Item]]:
        """In each, what rows must share is equal: their other sizes, and the inputs with no batch axis."""
        shared = [place for place, index in enumerate(self._given) if not self._axes[index]]
        if not shared and items[0].form.sizes.keys() == {padded, str(self._batch)}:
            return [items.copy()]
        groups: dict[Hashable, list[Item]] = defaultdict(list)
        for x in items:
            others = [size for name, size in x.form.sizes.items() if name != padded]
            groups[(*others, *[x.arrays[place].tobytes() for place in shared])].append(x)
        return groups.values()

    def _run(self, batch: list[Item], proof: Proof) -> Iterable[_Outcome]:
        """A batch that is refused runs in halves."""
        if len(batch) == 1:
            return [(batch[0], None)]
        sizes = batch[0].form.sizes | {str(self._batch): len(batch)}
        try:
            kind = self._executable.backend.arrays
            outputs = kind.to_host(self._executable.run(kind.from_host(self._stacked(batch, sizes, proof))))
            rows = self._rows(outputs, batch, sizes, proof)
        except InputError:
            middle = len(batch) // 2
            return [*self._run(batch[:middle], proof), *self._run(batch[middle:], proof)]
        longest = batch[0].form.sizes
        if batch[-1].form.sizes == longest or not _has_nan(outputs):
            return zip(batch, rows)
        # Perhaps the NaN came from the padding.
        return [(x, None if x.form.sizes != longest and _has_nan(ys) else ys) for x, ys in zip(batch, rows)]

    def _stacked(self, batch: list[Item], sizes: dict[str, int], proof: Proof) -> list[Array]:
        inputs = []
        for index, (type, axes) in enumerate(zip(self._types, self._axes)):
            shape, dtype = evaluated(type.shape, sizes), type.dtype.numpy
            if index == self._lengths:
                time = str(self._times[0])
                counts = [x.form.sizes[time] for x in batch]
                inputs.append(np.array(counts if axes else counts[0], dtype).reshape(shape))
                continue
            place = None if index == self._mask else self._given.index(index)
            if not axes:
                inputs.append(
                    np.ones(shape, dtype) if place is None else batch[0].arrays[place].reshape(shape)
                )
                continue
            with memory.reserved(math.prod(shape) * dtype.itemsize, "a padded batch"):
                is_padded = batch[0].form.shapes[index] != batch[-1].form.shapes[index]
                inputs.append(
                    np.full(shape, proof.fills[index], dtype) if is_padded else np.empty(shape, dtype)
                )
            by_row, form, cut = _rows_first(inputs[-1], axes[0]), None, tuple[Any, ...]()
            for row, x in enumerate(batch):
                if is_padded and x.form is not form:
                    form, cut = x.form, tuple(map(slice, without_axes(x.form.shapes[index], axes)))
                by_row[(row, *cut)] = 1 if place is None else x.arrays[place]
        return inputs

    def _rows(
        self, outputs: list[Array], batch: list[Item], sizes: dict[str, int], proof: Proof
    ) -> list[list[Array]]:
        """Each row's head of each output, as a copy, so that one result does not keep a whole batch alive."""
        heads = [x.form.heads.get(id(proof)) or self._heads(x.form, proof) for x in batch]
        rows: list[list[Array]] = [[] for _ in batch]
        for y, layout, places in zip(outputs, proof.layouts, zip(*heads)):
            parts = tuple(size for axis in layout for size in axis)
            opened = y.reshape(evaluated(parts, sizes))
            if self._batch in parts:
                opened = _rows_first(opened, parts.index(self._batch))
            else:
                opened = np.broadcast_to(opened, (len(batch), *opened.shape))
            for row, (cut, shape) in enumerate(places):
                head = opened[(row, *cut)].copy()
                rows[row].append(head if shape is None else head.reshape(shape))
        return rows

    def _heads(self, form: Form, proof: Proof) -> list[_Head]:
        """Raises `InputError` if the sequence's own run would measure a size that it refuses."""
        measured = {name: dims.evaluate(size, form.sizes) for name, size in proof.measured.items()}
        check_guards(self._program.guards, form.sizes | measured)
        heads: list[_Head] = []
        for layout, dropped in zip(proof.layouts, self._dropped):
            parts = [size for axis in layout for size in axis]
            if self._batch in parts:
                parts.remove(self._batch)
            ends = evaluated(tuple(parts), form.sizes)
            shape = without_axes(evaluated(tuple(map(dims.product, layout)), form.sizes), dropped)
            # With the ellipsis, NumPy gives an array with no axes too.
            heads.append(((*map(slice, ends), ...), None if shape == ends else shape))
        return form.heads.setdefault(id(proof), heads)


def axes_of(size: Expr | None, shape: Shape) -> tuple[int, ...]:
    return tuple([axis for axis, own in enumerate(shape) if own == size])


def refusal_at(position: int, error: InputError) -> InputError:
    return InputError(f"sequence {position}: {error}")


def _rows_first(array: Array, axis: int) -> Array:
    """As `np.moveaxis`, which takes microseconds."""
    return array.transpose(axis, *range(axis), *range(axis + 1, array.ndim))


def _has_nan(arrays: Iterable[Array]) -> bool:
    return any(x.dtype.kind == "f" and x.size and np.isnan(x.max()) for x in arrays)
