"""Which numbers in the fields of objects are inputs.

A cache holds numbers that shape the model, such as the size of a kernel, and numbers that differ from call to
call, such as a count of tokens. The first kind must be compiled in. A run of the real model tells them apart.
A wrong guess gives a refusal and never a wrong answer, since a call is checked against what was compiled in.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch

from rnnc._host.objects import label_of
from rnnc._importers.pytorch.calls import Call
from rnnc._importers.pytorch.containers import has_plain_keys, items_of, kind_of
from rnnc._importers.pytorch.templates import Container, Input, Setting, Splitter
from rnnc._importers.pytorch.trees import map_leaves
from rnnc._ir.types import Array

# Runs a copy of the model on these arrays, with other values for the named settings. Gives None if it fails.
Trial: TypeAlias = Callable[[Sequence[Array], Mapping[str, Any]], tuple[Any, Call] | None]
Place: TypeAlias = tuple[Any, ...]  # the class of the nearest object round a value, and the keys from there

_DEEPEST = 8  # a list may hold itself
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# What takes a number as data, and so takes a tensor in its place.
_TAKE_DATA = {*_ARITHMETIC, *_COMPARISONS}
_TAKE_DATA |= {"div", "rsub", "remainder", "clamp", "where", "tensor", "as_tensor"}


@dataclass
class Varying:
    """The names of the settings that should be inputs, by the reason."""

    counters: set[str] = field(default_factory=set)  # the model gives them new values
    data: set[str] = field(default_factory=set)  # the model only computes tensors with them
    unread: set[str] = field(default_factory=set)  # the example's run had no use for them
    sizes: dict[str, tuple[str, int]] = field(default_factory=dict)  # each equals this axis of this input

    @property
    def names(self) -> set[str]:
        return {*self.counters, *self.data, *self.unread, *self.sizes}


def varying_numbers(example: Splitter, run: Trial) -> Varying:
    if (outcome := run(example.arrays, {})) is None:
        return Varying()
    result, call = outcome
    objects = [x for x in call.made if x.kind == "object"]
    before = [pair for x in objects for pair in _places((label_of(x.like),), x)]
    after = list(_values_in([result, call.named]))
    # A counter comes out with a value that it did not go in with, in the same object or in a new one.
    settings = [(place, x) for place, x in before if isinstance(x, Setting)]
    olds = {(place, x.value) for place, x in settings}
    moved = {place for place, x in after if type(x) in (bool, int, float) and (place, x) not in olds}
    counters = {x.name for place, x in settings if place in moved}
    # An engine that fills an empty cache only ever gets an empty one, so its counters are known.
    filled = {place for place, x in after if isinstance(x, torch.Tensor)}
    is_filling = any(x is None and place in filled for place, x in before) or any(
        change.container.is_held and not change.has_same_keys for change in call.changes()
    )
    # Whole numbers beside tensors may describe them. An object with no tensor is a configuration.
    holders = {label_of(x.like) for x in objects if _holds_input(x, set())}
    rest = [x for place, x in settings if place[0] in holders and type(x.value) is int and place not in moved]
    uses, names = _Uses(), {x.name for x in rest}
    if rest and run(example.arrays, {x.name: _Watched(x.value, {x.name}, uses) for x in rest}) is None:
        uses.shaping = names
    return Varying(
        set() if is_filling else counters,
        uses.data - uses.shaping,
        names - uses.data - uses.shaping,
        _batch_sizes([x for x in rest if x.name in uses.shaping], example, run),
    )


def field_of(name: str) -> str:
    """What the names of one field in several layers have in common."""
    return "".join(c for c in name if not c.isdigit())


def _batch_sizes(settings: Sequence[Setting], example: Splitter, run: Trial) -> dict[str, tuple[str, int]]:
    """Those with which the model works only if they grow together with the first or second axis."""
    groups: dict[tuple[str, int], list[str]] = defaultdict(list)
    for x in settings:
        groups[field_of(x.name), int(x.value)].append(x.name)
    sizes: dict[str, tuple[str, int]] = {}
    for (_, size), names in groups.items():
        axes = [next((i for i, n in enumerate(x.shape[:2]) if n == size), None) for x in example.arrays]
        places = [(name, axis) for name, axis in zip(example.names, axes) if axis is not None]
        grown = [
            x if axis is None else x.take(np.arange(size + 1), axis, mode="wrap")
            for x, axis in zip(example.arrays, axes if size else ())
        ]
        more = dict.fromkeys(names, size + 1)
        if size and places and run(grown, more) and not (run(example.arrays, more) and run(grown, {})):
            sizes |= dict.fromkeys(names, places[0])
    return sizes


def _places(place: Place, container: Container) -> Iterator[tuple[Place, Any]]:
    """The templates in a container, short of those in further objects."""
    for key, item in container.items.items():
        yield (*place, key), item
        if isinstance(item, Container) and item.kind != "object" and len(place) < _DEEPEST:
            yield from _places((*place, key), item)


def _holds_input(container: Container, seen: set[Container]) -> bool:
    seen.add(container)
    return any(
        isinstance(x, Input) or (isinstance(x, Container) and x not in seen and _holds_input(x, seen))
        for x in container.items.values()
    )


def _values_in(roots: Sequence[Any]) -> Iterator[tuple[Place, Any]]:
    """What the objects among real values hold."""
    pending: list[tuple[Place, Any]] = [((), root) for root in roots]
    seen: dict[int, Any] = {}
    while pending:
        place, value = pending.pop()
        if place:
            yield place, value
        kind = kind_of(value)
        if kind is None or id(value) in seen or (kind == "dict" and not has_plain_keys(value)):
            continue
        seen[id(value)], start = value, (label_of(value),) if kind == "object" else place
        pending += [((*start, key) if start else (), item) for key, item in items_of(value, kind).items()]


@dataclass
class _Uses:
    data: set[str] = field(default_factory=set)
    shaping: set[str] = field(default_factory=set)  # as a size, a count, a condition or in any other way


class _Watched:
    """Acts as a number that was worked out from the named settings, and notes how it is used."""

    def __init__(self, value: Any, names: set[str], uses: _Uses) -> None:
        self._value, self._names, self._uses = value, names, uses

    def _shapes(self) -> Any:
        self._uses.shaping |= self._names
        return self._value

    def _data(self) -> Any:
        self._uses.data |= self._names
        return self._value

    def _combined(self, name: str, other: Any, is_reflected: bool) -> Any:
        def apply(ours: Any, theirs: Any) -> Any:
            return getattr(operator, name)(*((theirs, ours) if is_reflected else (ours, theirs)))

        if isinstance(other, torch.Tensor):
            return apply(self._data(), other)
        if name not in _ARITHMETIC or not isinstance(other, int | float):
            return apply(self._shapes(), other)
        names = self._names | getattr(other, "_names", set())
        return _Watched(apply(self._value, getattr(other, "_value", other)), names, self._uses)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        is_data = name in _TAKE_DATA or name[1:] in _ARITHMETIC or name in ("getitem", "setitem")

        def plain(x: Any) -> Any:
            return x if type(x) is not _Watched else x._data() if is_data else x._shapes()

        return func(*map_leaves(plain, args), **map_leaves(plain, kwargs or {}))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value if name.startswith("__") else self._shapes(), name)

    def __format__(self, specification: str) -> str:
        return format(self._value, specification)


def _add_methods() -> None:
    def binary(name: str, is_reflected: bool) -> Callable[..., Any]:
        return lambda self, other: self._combined(name, other, is_reflected)

    def unary(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self: function(self._shapes())

    for name in (*_ARITHMETIC, *_COMPARISONS):
        setattr(_Watched, f"__{name}__", binary(name, False))
    for name in _ARITHMETIC:
        setattr(_Watched, f"__r{name}__", binary(name, True))
    for function in (operator.index, operator.neg, int, float, bool, hash, abs):
        setattr(_Watched, f"__{function.__name__}__", unary(function))


_add_methods()
