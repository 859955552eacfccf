"""Between nested arguments and results, and the flat lists of ports."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from rnnc._errors import InputError
from rnnc._host import memory
from rnnc._host.objects import Record
from rnnc._ir.program import (
    Alias,
    Branch,
    Changed,
    Cut,
    Fixed,
    Listed,
    Number,
    Port,
    Tree,
    identities,
    leaves,
    subtrees,
)
from rnnc._ir.types import DOUBLE, FLOAT, DType
from rnnc._runtime.arrays import convert
from rnnc._runtime.records import Fields, named_tuple
from rnnc._runtime.unpacking import described, unpacker

# Builds a value from a list that has the value of each port at its position. The object of identity `i` is at
# `~i`, so counted from the end.
Nester: TypeAlias = Callable[[Any], Any]
# Roughly what one item of a list takes. A list whose length comes from data can dwarf the array that held it.
_NUMBER_BYTES, _ARRAY_BYTES, _TENSOR_BYTES = 64, 160, 700


class Signature:
    """Finds each input port's value in a call. A default that was compiled in may be left out."""

    def __init__(
        self, arguments: Branch, ports: Sequence[Port], pins: Iterable[tuple[str, Any]] = (), note: str = ""
    ) -> None:
        """`note` ends the refusal of an argument too many."""
        self._pins = dict(pins)
        self._note = note or (f"; leave out the pinned {list(self._pins)}" if self._pins else "")
        self._port_names = [port.name for port in ports]
        self._pick = _picker(self._port_names)
        self._memory = [port.name for port in ports if port.is_memory]
        self._parameters = dict(zip(map(str, arguments.keys), arguments.children))
        self._unpackers = {name: unpacker(tree, name) for name, tree in self._parameters.items()}
        self._in_order = list(self._unpackers.values())
        self._required = [name for name, tree in self._parameters.items() if _has_inputs(tree)]
        self._blank: list[Any] = [None] * (len(ports) + room_for(arguments))
        self._spelled_out = required_values(arguments)
        is_flat = arguments.children[: len(ports)] == tuple(range(len(ports))) and not self._spelled_out
        self.flat_count = len(ports) if is_flat else -1  # of the arguments of a call that needs no unpacking

    def from_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if len(args) == self.flat_count and not kwargs:
            return args
        if len(args) == 1 < len(self._required) == len(self._in_order) and not kwargs:
            # A Keras model takes all its inputs as one list or dict.
            if type(args[0]) is list and len(args[0]) == len(self._in_order):
                return self.from_call(args[0], kwargs)
            if type(args[0]) is dict:
                return self.from_names(args[0])
        values = self.with_objects(args, kwargs)
        del values[len(self._port_names) :]
        return values

    def with_objects(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The value of each port, and then the caller's object of each identity, as a `Nester` takes them."""
        values = self._blank.copy()
        if kwargs or len(args) != len(self._in_order):
            for name, value in self._bound(args, kwargs).items():
                self._unpackers[name](value, values)
        else:
            for unpack, value in zip(self._in_order, args):
                unpack(value, values)
        return values

    def from_names(self, inputs: Mapping[str, Any]) -> Sequence[Any]:
        if type(inputs) is not dict or len(inputs) != len(self._port_names) or self._spelled_out:
            self._check_names(inputs)
        try:
            return self._pick(inputs)
        except KeyError:
            self._check_names(inputs)
            raise

    def _check_names(self, inputs: Mapping[str, Any]) -> None:
        if not isinstance(inputs, Mapping):
            raise InputError(f"run takes a dict of the inputs {self._port_names}, not {described(inputs)}")
        for name in inputs:
            if name in self._port_names:
                continue
            if name in self._pins:
                _check_pinned(inputs[name], self._pins[name], name)
            elif name in self._parameters and name not in self._required:
                self._unpackers[name](inputs[name], self._blank.copy())
            else:
                raise InputError(f"there is no input {name!r}; the inputs are {self._port_names}{self._note}")
        for name in self._port_names:
            if name not in inputs:
                raise self._missing("input", name, f"the inputs are {self._port_names}")
        self._check_spelled_out(inputs)

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = list(self._parameters)
        if len(args) > len(names):
            raise InputError(f"{len(args)} arguments were given, but the engine takes {names}{self._note}")
        bound = dict(zip(names, args))
        for name, value in kwargs.items():
            if name in bound:
                raise InputError(f"argument {name!r} is given both by position and by name")
            if name in self._parameters:
                bound[name] = value
            elif name in self._pins:
                _check_pinned(value, self._pins[name], name)
            else:
                raise InputError(f"there is no argument {name!r}; the engine takes {names}{self._note}")
        for name in self._required:
            if name not in bound:
                raise self._missing("argument", name, f"the engine takes {names}")
        self._check_spelled_out(bound)
        return bound

    def _missing(self, kind: str, name: str, remedy: str) -> InputError:
        if name in self._memory:
            return InputError(
                f"the model keeps state between calls, and an engine keeps none; call engine.stream() and "
                f"run that, or pass {self._memory} yourself, as zeros at first and then as they came out"
            )
        return InputError(f"{kind} {name!r} is missing; {remedy}")

    def _check_spelled_out(self, given: Mapping[str, Any]) -> None:
        for name, value in self._spelled_out.items():
            if name not in given:
                raise InputError(
                    f"argument {name!r} is left out, but the engine was compiled for {value!r}, and the "
                    f"model has no such default; pass that value, or compile with pin={{{name!r}: {value!r}}}"
                )


def _picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """As `itemgetter`, but it gives a tuple for any number of keys."""
    if len(keys) == 1:
        (key,) = keys
        return lambda items: (items[key],)
    return itemgetter(*keys) if keys else lambda items: ()


def namer(names: Sequence[str]) -> Callable[[Sequence[Any]], dict[str, Any]]:
    """It makes a dict of as many values. A few are written out, in a third of the time of `dict(zip())`."""
    match names:
        case [a]:
            return lambda values: {a: values[0]}
        case [a, b]:
            return lambda values: {a: values[0], b: values[1]}
        case [a, b, c]:
            return lambda values: {a: values[0], b: values[1], c: values[2]}
    return lambda values: dict(zip(names, values))


def required_values(arguments: Branch) -> dict[str, Any]:
    """The arguments without tensors that every call must give, each with the one value that it may have."""
    return {
        name: nester(tree)(())
        for name, tree in zip(map(str, arguments.keys), arguments.children)
        if name in (arguments.required or ()) and not _has_inputs(tree)
    }


_named = named_tuple  # the name in pickles that the first release wrote


def _has_inputs(tree: Tree) -> bool:
    """Whether an argument has a port, or holds part of another argument."""
    own = identities(tree)
    return any(isinstance(x, int) or (isinstance(x, Alias) and x.identity not in own) for x in subtrees(tree))


def room_for(tree: Tree) -> int:
    """How many places the objects of a tree need, after those of the ports."""
    aliases = [part.identity for part in subtrees(tree) if isinstance(part, Alias)]
    return max([*identities(tree), *aliases], default=-1) + 1


def nester(tree: Tree) -> Nester:
    """A function that nests one value per port as `tree` says."""
    nest, room = nester_with_objects(tree), [None] * room_for(tree)
    return (lambda values: nest([*values, *room])) if room else nest


def nester_with_objects(tree: Tree) -> Nester:
    """Like `nester`, but its values end in places for the objects."""
    assert not isinstance(tree, Changed)
    match tree:
        case int():
            return itemgetter(tree)
        case Alias():
            return itemgetter(~tree.identity)
        case Number():
            return lambda values: _numbers(values[tree.port])
        case Cut():
            return _cutter(tree)
        case Listed():
            return _lister(tree)
        case Branch():
            is_plain = tree.kind not in ("object", "deque") and tree.identity is None and not tree.attributes
            return _plain_nester(tree) if is_plain else _builder(tree)
    constant = tree.value if isinstance(tree, Fixed) else tree  # a description stands for its value
    return lambda values: constant


def _plain_nester(tree: Branch) -> Nester:
    parts = [nester_with_objects(child) for child in tree.children]
    if tree.kind == "dict":
        return lambda values: {key: part(values) for key, part in zip(tree.keys, parts)}
    if tree.kind == "list":
        return lambda values: [part(values) for part in parts]
    if tree.kind == "namedtuple":
        return lambda values: named_tuple(tree.keys, [part(values) for part in parts])
    # Recurrent layers return (y, h) and (y, (h, c)), so those forms skip the loop.
    if len(parts) > 1 and all(isinstance(child, int) for child in tree.children):
        return itemgetter(*leaves(tree))
    match tree.children:
        case (int(y), Branch("tuple", (int(h), int(c)), identity=None)):
            return lambda values: (values[y], (values[h], values[c]))
    if len(parts) == 2:
        first, second = parts
        return lambda values: (first(values), second(values))
    return lambda values: tuple([part(values) for part in parts])


def _builder(tree: Branch) -> Nester:
    """Makes a container before its items where it can, since they may refer back to it."""
    parts = [nester_with_objects(child) for child in tree.children]
    extras = tree.attributes or Branch("object", ())
    attributes = list(zip(extras.keys, map(nester_with_objects, extras.children)))

    def build(values: Any) -> Any:
        made: Any
        items = (part(values) for part in parts)
        match tree.kind:
            case "object":
                made = Record(tree.label or "")
            case "dict":
                made = {} if tree.attributes is None else Fields()
            case "list" | "deque":
                made = [] if tree.kind == "list" else deque(maxlen=tree.maxlen)
            case _:
                made = tuple(items) if tree.kind == "tuple" else named_tuple(tree.keys, list(items))
        if tree.identity is not None:
            values[~tree.identity] = made
        if tree.kind in ("object", "dict"):
            (made if tree.kind == "dict" else vars(made)).update(zip(tree.keys, items))
        elif tree.kind in ("list", "deque"):
            made.extend(items)
        for key, part in attributes:
            vars(made)[key] = part(values)
        return made

    return build


def _cutter(tree: Cut) -> Nester:
    def cut(values: Any) -> Any:
        ends = [None if size is None else int(values[size]) for size in tree.sizes]
        return values[tree.port][(*map(slice, ends), ...)]

    return cut


def _lister(tree: Listed) -> Nester:
    item, count = tree.item, tree.count
    if isinstance(item, Number):
        return lambda values: _numbers(values[item.port][: int(values[count])])
    nest, ports = nester_with_objects(item), set(leaves(item))

    def listed(values: Any) -> list[Any]:
        items, own, rows = [], list(values), int(values[count])
        each = sum(_ARRAY_BYTES if type(values[port]) is np.ndarray else _TENSOR_BYTES for port in ports)
        with memory.reserved(rows * each, f"a list of {rows:,} results"):
            for row in range(rows):
                for port in ports:  # With the ellipsis, NumPy gives an array with no axes too.
                    own[port] = values[port][row, ...]
                items.append(nest(own))
        return items

    return listed


def _numbers(values: Any) -> Any:
    if (count := math.prod(values.shape)) * _NUMBER_BYTES < memory.LARGE_BYTES:
        return values.tolist()
    with memory.reserved(count * _NUMBER_BYTES, f"a list of {count:,} results"):
        return values.tolist()


def _check_pinned(value: Any, pinned: Any, name: str) -> None:
    """Callers may go on passing a pinned input, as they did to the source model."""
    if not isinstance(pinned, str | None):
        dtype = DType.of(np.asarray(pinned).dtype)
        is_single = dtype == DOUBLE and str(getattr(value, "dtype", "")).endswith("float32")
        port = Port(name, (FLOAT if is_single else dtype).value)  # 0.1 is the same in either width
        with contextlib.suppress(InputError):
            if np.array_equal(convert(value, port), convert(pinned, port), equal_nan=True):
                return
    elif isinstance(value, str | None) and value == pinned:
        return
    raise InputError(f"input {name!r} was pinned to another value; leave it out, or compile again")
