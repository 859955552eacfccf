"""`Engine.map`: many sequences, each with the result that it would get alone, and sooner than by a loop."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from rnnc._analysis.axes import padded_axes
from rnnc._backends import Executable
from rnnc._errors import InputError, UnsupportedError
from rnnc._host import fork_safety
from rnnc._ir import dims
from rnnc._ir.binding import bind_sizes, broken_guard, check_guards, check_rank, evaluated
from rnnc._ir.dims import Shape
from rnnc._ir.graph import Graph, Value
from rnnc._ir.program import Branch, Port, Program, changes_an_object, padded_ports, returned_part
from rnnc._ir.types import BOOL, Array
from rnnc._runtime import gains
from rnnc._runtime.arrays import Converter
from rnnc._runtime.batches import UNKNOWN_TIMES, Batches, Form, Item, axes_of, refusal_at
from rnnc._runtime.direct import REMEMBERED_SHAPES, Direct, Key
from rnnc._runtime.nesting import Signature, namer, nester, required_values
from rnnc._streaming import AxisChoice

_LARGEST_KEPT_MASK = 4096  # elements
_LOOK_AHEAD = 128  # sequences

_log = logging.getLogger("rnnc")


class Batcher:
    """An engine with one choice of `Engine.map`'s options, and what it has worked out for each shape."""

    def __init__(
        self,
        program: Program,
        executable: Executable,
        lengths: Any,
        mask: Any,
        time_axis: AxisChoice,
        batch_axis: AxisChoice,
    ) -> None:
        if required := required_values(program.arguments):
            raise InputError(
                f"sequences hold only tensors, and the model has no default of {required}; "
                f"compile it with pin={required}"
            )
        if changes_an_object(program.arguments, program.results):
            raise UnsupportedError(
                "the model changes an object among its arguments, which map cannot do for each sequence; "
                "call the engine itself"
            )
        if padded := padded_ports(program.results):
            raise UnsupportedError(
                f"output {program.outputs[min(padded)].name!r} is part of a list whose length varies, which "
                "map cannot share out among sequences; call the engine on each batch, or return a tensor"
            )
        self._program, self._executable = program, executable
        self._nest = nester(returned_part(program.results))
        self._name = namer([port.name for port in program.outputs])
        self._lengths, self._mask = self._input_named("lengths", lengths), self._input_named("mask", mask)
        program, self._batch, self._times = padded_axes(program, time_axis, batch_axis, self._lengths)
        self._batch_name, self._time_name = str(self._batch), str(next(iter(self._times), None))
        self._program, self._types = program, program.graph.input_types
        self._given = [index for index in range(len(self._types)) if index not in (self._lengths, self._mask)]
        ports = self._ports = [program.inputs[index] for index in self._given]
        self.names = [port.name for port in ports]
        self._shapes = [self._without_batch(self._types[index].shape) for index in self._given]
        self._places = {  # an axis that shows each symbol, as its input and its position
            item.name: (place, axis, item.low)
            for place, shape in enumerate(self._shapes)
            for axis, size in enumerate(shape)
            if (item := dims.as_symbol(size))
        }
        self._check_filled_inputs()
        self._signature: Signature | None = None
        self._dropped = [axes_of(self._batch, y.shape) for y in program.graph.output_types]
        self._converter = Converter(ports, [*map(_without_axes, program.outputs, self._dropped)])
        filled = [index for index in range(len(self._types)) if index not in self._given]
        self._direct = Direct(executable, self._converter.direct_types, filled)
        self._is_single = len(ports) == 1
        # The proof that allows a batch takes every size to have a limit.
        self._may_batch = self._is_unexplained = (
            self._batch is not None and not executable.program.extents.has_room
        )
        self._estimate = gains.Estimate(executable, program.graph, self._batch)
        self._batches: Batches | None = None
        self._forms: dict[Key, Form] = {}

    def run(self, items: Iterable[Any], batch_size: int) -> list[Any]:
        """A sequence runs at once, unless a batch of such sequences would be faster."""
        listed = items if type(items) is list else list(items)
        rows, direct = len(listed) if batch_size > 1 else 1, self._direct
        results: list[Any] = []
        waiting: list[Item] = []
        prepared = 0
        try:
            for given in listed:
                values: Sequence[Any]
                if self._is_single and type(given) in direct:
                    values, is_named = (given,), False
                else:
                    values, is_named = self._values(given)
                outputs: Any = direct[type(values[0])](values, rows) if values else None
                if type(outputs) is not list:
                    known = len(self._forms)
                    item = self._item(len(results), values, outputs, is_named, items)
                    if item.position >= prepared and len(self._forms) != known:
                        prepared = item.position + _LOOK_AHEAD
                        self._prepare(listed[item.position + 1 : prepared], rows)
                    if self._is_worth_waiting(item.form, rows):
                        waiting.append(item)
                        results.append(None)
                        continue
                    outputs = self._alone(item)
                results.append(self._name(outputs) if is_named else self._nest(outputs))
        except InputError as error:
            raise refusal_at(len(results), error) from None
        if self._is_unexplained and rows > 1 and _log.isEnabledFor(logging.INFO):
            self._explain(listed[:batch_size])
        for item, arrays in self._planner().run(waiting, batch_size) if waiting else ():
            try:
                outputs = self._alone(item) if arrays is None else self._converted(item, arrays)
            except InputError as error:
                raise refusal_at(item.position, error) from None
            results[item.position] = self._name(outputs) if item.is_named else self._nest(outputs)
        return results

    def _prepare(self, listed: list[Any], rows: int) -> None:
        """Plans for new shapes together. Between calls, this code is out of cache and twice as slow."""
        with suppress(InputError):  # the sequence is refused in its turn
            for given in listed:
                values = (
                    (given,) if self._is_single and type(given) in self._direct else self._values(given)[0]
                )
                key: Any = self._direct[type(values[0])](values, math.inf) if values else None
                if key is None and all(type(x) is np.ndarray for x in values):
                    key = (False, *[x.shape for x in values])
                if key is None:
                    return
                if key not in self._forms and not self._is_worth_waiting(form := self._form(key, None), rows):
                    self._plan(form)

    def _plan(self, form: Form) -> None:
        is_kept = self._mask is None or math.prod(form.shapes[self._mask]) <= _LARGEST_KEPT_MASK
        if is_kept and self._direct.lacks(form.key):
            # If two of the program's symbols were united here, its code needs them both.
            sizes = form.sizes if self._program.graph is self._executable.program.graph else None
            self._direct.plan(
                form.key, form.shapes, self._filled(form), self._dropped, form.fewest_rows, sizes
            )

    def _is_worth_waiting(self, form: Form, rows: int) -> bool:
        """Each estimate is made only once a cheaper one has shown that so many rows might gain."""
        estimate = self._estimate
        if rows < form.fewest_rows or form.times is not UNKNOWN_TIMES:
            return rows >= form.fewest_rows
        fewest = estimate.fewest_rows(estimate.at_best(form.sizes))
        if rows < fewest:
            form.fewest_rows = fewest
        else:
            times = estimate.at(form.sizes, form.key[0])
            form.fewest_rows, form.times = max(fewest, estimate.fewest_rows(times)), times
        self._direct.forget(form.key)  # its plan holds the old number
        return rows >= form.fewest_rows

    def _planner(self) -> Batches:
        if self._batches is None:
            axes = self._batch, self._times, self._lengths, self._mask
            self._batches = Batches(self._program, self._executable, *axes, self._estimate)
        return self._batches

    def _explain(self, listed: list[Any]) -> None:
        self._is_unexplained = False
        with suppress(InputError):  # the call itself names such a sequence
            self._planner().explain([self._item(0, self._values(x)[0], None, False, listed) for x in listed])

    def _input_named(self, option: str, name: Any) -> int | None:
        names = [port.name for port in self._program.inputs]
        if name is not None and not (isinstance(name, str) and name in names):
            raise InputError(f"{option}= takes the name of one of the inputs {names}, not {name!r:.80}")
        return None if name is None else names.index(name)

    def _check_filled_inputs(self) -> None:
        shown = dims.symbols(*chain(*self._shapes))
        for option, index in (("lengths", self._lengths), ("mask", self._mask)):
            if index is None:
                continue
            type = self._types[index]
            own = self._without_batch(type.shape)
            if option == "lengths":
                fits = type.dtype != BOOL and dims.product(own) == 1 and index != self._mask
            else:
                fits = bool(dims.symbols(*own)) and dims.symbols(*own) <= shown
            if not fits:
                wanted = "one number" if option == "lengths" else "the time axis of another input"
                raise InputError(
                    f"{option}={self._program.inputs[index].name!r} names an input of type {type}, but must "
                    f"have {wanted} for each sequence; name another, or give it with every sequence"
                )
        if self._lengths is not None and (len(self._times) != 1 or not self._times[0].symbols <= shown):
            raise InputError(
                f"lengths= needs one time axis, and the inputs have {self._times or 'none that may vary'}; "
                "name it with time_axis="
            )

    def _without_batch(self, shape: Shape) -> Shape:
        return tuple([dims.substitute(size, {self._batch_name: 1}) for size in shape if size != self._batch])

    def _values(self, given: Any) -> tuple[Sequence[Any], bool]:
        """One for each input, and whether they were given by name."""
        if not isinstance(given, tuple) and isinstance(given, dict | Mapping):
            if self._signature is None:
                arguments = Branch("dict", tuple(range(len(self.names))), tuple(self.names))
                self._signature = Signature(arguments, self._ports, self._program.pins or ())
            return self._signature.from_names(given), True
        values = _flattened(given, [])
        if len(values) != len(self.names):
            raise InputError(
                f"it has {len(values)} of the inputs {self.names}; give a tuple or a dict of them all, or "
                "name an input to fill in with lengths= or mask="
            )
        return values, False

    def _item(
        self, position: int, values: Sequence[Any], key: Key | None, is_named: bool, items: Any
    ) -> Item:
        if key is not None and not key[0]:
            return Item(position, self._forms.get(key) or self._form(key, items), values, values, is_named)
        arrays, as_torch = self._converter.arrays(values)
        ready = None if key is None else values
        key = key or (False, *[x.shape for x in arrays])
        kind = self._executable.backend.arrays
        held = [x.device for x in values if hasattr(x, "is_cuda") and kind.holds(x)] if kind.is_queued else []
        form = self._forms.get(key) or self._form(key, items)
        return Item(position, form, arrays, ready, is_named, as_torch, held[0] if held else None)

    def _form(self, key: Key, items: Any) -> Form:
        given = [tuple(map(int, shape)) for shape in key[1:]]
        if (sizes := self._sizes_that_fit(given)) is None:
            sizes = self._bound(given, items)
        form = Form(key, sizes, [evaluated(type.shape, sizes) for type in self._types])
        if self._may_batch and 0 not in sizes.values():  # the proof takes no axis to be empty
            form.fewest_rows = 2
        if len(self._forms) >= REMEMBERED_SHAPES:
            self._forms.clear()
        self._forms[key] = form
        return form

    def _sizes_that_fit(self, given: list[tuple[int, ...]]) -> dict[str, int] | None:
        """A quick `_bound`, for shapes that need no refusal."""
        sizes = {self._batch_name: 1}
        for name, (place, axis, low) in self._places.items():
            if axis >= len(given[place]) or given[place][axis] < low:
                return None
            sizes[name] = given[place][axis]
        fits = [evaluated(shape, sizes) for shape in self._shapes] == given
        return sizes if fits and not broken_guard(self._program.guards, sizes) else None

    @fork_safety.delayed()
    def _bound(self, given: list[tuple[int, ...]], items: Any) -> dict[str, int]:
        if len(getattr(items, "shape", ())) == len(self._shapes[0]) == len(given[0]) + 1:
            raise InputError("the array is one sequence; map takes a list of them, as in map([x])")
        for name, shape, wanted in zip(self.names, given, self._shapes):
            check_rank(f"input {name!r}", shape, wanted, "map, which adds the batch axis,")
        values = (Value(self._types[i].with_shape(shape)) for i, shape in zip(self._given, self._shapes))
        outline = replace(self._program, inputs=tuple(self._ports), graph=Graph(tuple(values), (), ()))
        sizes = bind_sizes(outline, given, may_be_empty=True)
        sizes[self._batch_name] = 1
        check_guards(self._program.guards, sizes)
        return sizes

    def _filled(self, form: Form) -> dict[int, Array]:
        """The lengths and the mask, for a run of one sequence."""
        if self._lengths is self._mask is None:
            return {}
        length = form.sizes[self._time_name] if self._lengths is not None else 0
        fills = ((self._lengths, length), (self._mask, 1))
        return {i: np.full(form.shapes[i], x, self._types[i].dtype.numpy) for i, x in fills if i is not None}

    def _alone(self, item: Item) -> list[Any]:
        form, values = item.form, item.arrays if item.ready is None else item.ready
        self._plan(form)
        if type(found := self._direct[type(values[0])](values, 0)) is list:
            return self._converted(item, found) if item.ready is None else found
        inputs = [x.reshape(form.shapes[index]) for index, x in zip(self._given, item.arrays)]
        if len(inputs) < len(form.shapes):
            for index, x in sorted(self._filled(form).items()):
                inputs.insert(index, x)
        kind = self._executable.backend.arrays
        outputs = kind.to_host(self._executable.run(kind.from_host(inputs)))
        return self._converted(item, [*map(np.ndarray.squeeze, outputs, self._dropped)])

    def _converted(self, item: Item, arrays: list[Array]) -> list[Any]:
        values = self._converter.results(arrays, item.as_torch)
        return values if item.device is None else [y.to(item.device) for y in values]


def _without_axes(port: Port, dropped: tuple[int, ...]) -> Port:
    if not port.squeezed:
        return port
    kept = (axis for axis in port.squeezed if axis not in dropped)
    return replace(port, squeezed=tuple(axis - sum(x < axis for x in dropped) for axis in kept) or None)


def _flattened(given: Any, values: list[Any]) -> list[Any]:
    for part in given if isinstance(given, tuple) else (given,):
        if isinstance(part, tuple):
            _flattened(part, values)
        else:
            values.append(part)
    return values
