"""Telling whether a compiled model is out of date, because something that its code read has changed."""

import operator
import re
import sys
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from itertools import chain
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from rnnc._importers.signature import as_array
from rnnc._trace import Tensor
from rnnc.nn._names import is_built_in, is_installed, is_standard, names_in, package_of
from rnnc.nn._parameter import Parameter
from rnnc.nn._scope import Layer, members

# The attributes that rnnc itself keeps on a model. Changing one does not make an engine out of date.
ENGINES = "_rnnc_engines"
STEPS = "_rnnc_steps"  # like engines, but with the weights as inputs
SETUP = "_rnnc_setup"
MODE = "_rnnc_mode"
_OURS = frozenset({ENGINES, STEPS, SETUP, MODE})
_PICKLES = "__slotnames__"  # `copy` and `pickle` add this to a class, which is no change to the model

# Values of MODE. `eval` sets the second on the layer that it is called on; it lasts while a parent trains.
TRAIN, KEPT_IN_EVAL = "train", "resting"

_PLAIN = {bool, int, float, str, type(None)}
# What rnnc or Python itself calls, though the user's code does not name it.
_ENTRIES = frozenset(
    """forward train_step loss initial_state begin_state state_shapes unroll __call__ __getattr__ __getitem__
    __getattribute__ __get__ __iter__ __len__ __bool__ __float__ __index__ __array__""".split()  # noqa: SIM905
)
_VARYING = re.compile(
    r".*rand.*|.*normal|uniform|integers|choices?|permutation|shuffle|time|now|perf_counter"
)
_READ_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "attrgetter"})
_WRAPPED = {
    partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Snapshot:
    """The places that a trace of a model may read, with what they hold now.

    They are all the attributes of its layers, and whatever the user's code can reach by the names in it:
    attributes of other objects, classes and modules, globals and closures. They are found once, so that each
    call only has to compare flat lists.
    """

    def __init__(self, model: Layer, with_weights: bool = True) -> None:
        names = _ENTRIES
        while (places := _Places(model, with_weights, names)).names != names:  # more names reach more code
            names = frozenset(places.names)
        self._places = places
        self._objects, self._contents = places.objects(), places.contents()

    def is_current(self) -> bool:
        try:
            objects, contents = self._places.objects(), self._places.contents()
        except (LookupError, AttributeError, ValueError):  # something was deleted
            return False
        return contents == self._contents and (
            all(map(operator.is_, objects, self._objects)) or all(map(_is_same, objects, self._objects))
        )

    def may_vary(self) -> bool:
        """Whether the code names something that may be a random generator or a clock."""
        return any(_VARYING.fullmatch(name) for name in self._places.names)

    def holds_tensors(self) -> bool:
        return any(type(item) is Tensor for item in self._objects)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _PLAIN and repr(a) == repr(b))


class _Places:
    """One walk from a model, which follows the attributes in `names` and adds those that its code names."""

    def __init__(self, model: Layer, with_weights: bool, names: Collection[str]) -> None:
        self.names = set(names)
        self._with_weights = with_weights
        kinds = [kind for _, item in members(model) for kind in type(item).__mro__]
        loss = getattr(model, "loss", None)
        own = [*kinds, getattr(loss, "func", loss)]
        self._own_packages = {package_of(getattr(x, "__module__", None)) for x in own}
        self._mappings: list[Mapping[str, Any]] = []  # each with one of `_keys`
        self._keys: list[str] = []
        self._owners: list[Any] = []  # each with one of `_attributes`
        self._attributes: list[str] = []
        self._containers: list[Collection[Any]] = []  # live, so that they show their changes
        self._sized: list[Collection[Any]] = []
        self._namespaces: list[Mapping[str, Any]] = []
        self._layers: list[dict[str, Any]] = []
        self._arrays: list[Any] = []
        self._pending: deque[tuple[Any, bool]] = deque([(model, True)])  # and whether code reads each
        seen: dict[tuple[int, bool], Any] = {}
        while self._pending:
            item, is_read = self._pending.popleft()
            key = id(item), is_read or isinstance(item, Layer | Parameter)
            if type(item) not in _PLAIN and key not in seen:
                seen[key] = item
                self._visit(item, is_read)

    def objects(self) -> list[Any]:
        """What is compared by identity."""
        return [
            *map(operator.getitem, self._mappings, self._keys),
            *map(getattr, self._owners, self._attributes),
            *chain.from_iterable(self._containers),
        ]

    def contents(self) -> list[Any]:
        """What is compared by value. The sizes also keep the lists of `objects` aligned."""
        arrays = [x if isinstance(x, np.ndarray) else as_array(x, "a setting") for x in self._arrays]
        return [
            [*map(len, self._sized)],
            [len(held) - (_PICKLES in held) for held in self._namespaces],
            [len(held.keys() - _OURS) for held in self._layers],
            self._with_weights or [held.get(MODE) == KEPT_IN_EVAL for held in self._layers[1:]],
            [(x.shape, x.dtype, x.tobytes()) for x in arrays],
        ]

    def _visit(self, item: Any, is_read: bool) -> None:
        if isinstance(item, Parameter):
            self._owners.append(item)
            self._attributes.append("_array" if self._with_weights else "trainable")
        elif isinstance(item, Layer):
            self._layers.append(held := vars(item))
            reads_all = is_built_in(item) or self._reads_any()
            for name in held.keys() - _OURS:
                self._add_entries(held, [name], reads_all or name in self.names)
            self._add_attributes(item, ["__class__"])
        elif isinstance(item, np.ndarray) or hasattr(type(item), "untyped_storage"):
            self._arrays.append(item)
        elif isinstance(item, FunctionType):
            if is_read:
                self._visit_function(item)
        elif wrapped := _WRAPPED.get(type(item)):
            self._pending += [(getattr(item, name), is_read) for name in wrapped]
        else:
            if isinstance(item, dict | list | tuple | set | frozenset | deque | bytearray):
                self._visit_container(item, is_read)
            if is_read and type(item) not in (dict, list, tuple, set):
                self._visit_object(item)

    def _visit_container(self, item: Any, is_read: bool) -> None:
        views: list[Any] = [item.keys(), dict.values(item)] if isinstance(item, dict) else [item]
        self._containers += views
        self._sized.append(item)
        self._pending += [(x, is_read) for x in views[-1] if type(x) not in _PLAIN]

    def _visit_function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                self._add_attributes(cell, ["cell_contents"])
        if self._is_users(function.__globals__.get("__name__")):
            used = names_in(function.__code__)
            self.names |= used.attributes
            self._pending += [(sys.modules.get(name), True) for name in used.modules]
            self._add_entries(function.__globals__, used.globals & function.__globals__.keys())
            self._add_attributes(function, ["__code__", "__defaults__", "__kwdefaults__"])
            self._add_entries(vars(function), self.names & vars(function).keys())

    def _visit_object(self, item: Any) -> None:
        if isinstance(item, ModuleType):
            if package_of(item.__name__) not in ("rnnc", "numpy", "torch", "sys"):
                self._add_entries(vars(item), self.names & vars(item).keys())
        elif isinstance(item, type):
            for kind in item.__mro__:
                if self._is_users(kind.__module__):
                    self._add_members(vars(kind), takes_all=False)
                    if self._reads_any():
                        self._add_entries(vars(kind), [x for x in vars(kind) if not _is_code(vars(kind)[x])])
                elif issubclass(kind, Layer):
                    self._add_entries(vars(kind), vars(kind).keys() & {"forward"}, is_read=False)
        elif not is_built_in(item):
            # A library's code is not followed, and may read anything for the model, as asdict does.
            module = type(item).__module__
            is_record = is_dataclass(item) or isinstance(item, SimpleNamespace | Mapping)
            takes_all = is_record or self._reads_any() or not (is_standard(module) or self._is_users(module))
            if type(item).__dictoffset__:
                self._add_members(vars(item), takes_all)
            for kind in type(item).__mro__:
                slots = [x for x, y in vars(kind).items() if isinstance(y, MemberDescriptorType)]
                if "__slots__" in vars(kind):
                    chosen = [x for x in slots if (takes_all or x in self.names) and hasattr(item, x)]
                    self._add_attributes(item, chosen)
            self._pending.append((type(item), True))

    def _is_users(self, module: Any) -> bool:
        """Whether a module is the user's code. An installed one is, if the model or its loss is from it."""
        is_own = package_of(module) in self._own_packages
        return not is_standard(module) and (is_own or not is_installed(module))

    def _reads_any(self) -> bool:
        """Whether the code may read attributes that it does not name, as through `getattr`."""
        return not self.names.isdisjoint(_READ_ANY_ATTRIBUTE)

    def _add_members(self, held: Mapping[str, Any], takes_all: bool) -> None:
        self._namespaces.append(held)  # a new attribute may hide one of the class
        self._add_entries(held, [name for name in held if takes_all or name in self.names])

    def _add_entries(self, mapping: Mapping[str, Any], keys: Iterable[str], is_read: bool = True) -> None:
        for key in keys:
            self._mappings.append(mapping)
            self._keys.append(key)
            self._pending.append((mapping[key], is_read))

    def _add_attributes(self, owner: Any, names: Iterable[str]) -> None:
        for name in names:
            self._pending.append((getattr(owner, name), True))
            self._owners.append(owner)
            self._attributes.append(name)


def _is_code(member: Any) -> bool:
    return isinstance(member, FunctionType) or type(member) in _WRAPPED
