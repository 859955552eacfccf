"""`a.b`: reading, setting and deleting attributes, by Python's rules and through the heap."""

from __future__ import annotations

import functools
import threading
import weakref
from types import (
    ClassMethodDescriptorType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch

from rnnc._importers.pytorch import objects
from rnnc._importers.pytorch.conditions import Inert, known, settled
from rnnc._importers.pytorch.objects import attribute_dict, contents, fields
from rnnc._importers.pytorch.proxy import Proxy
from rnnc._importers.pytorch.python import natives, tensors
from rnnc._importers.pytorch.python.exceptions import Raised, natively
from rnnc._importers.pytorch.python.kinds import is_traced_number, type_of
from rnnc._importers.pytorch.python.known_calls import call, knows
from rnnc._importers.pytorch.python.opcodes import LAZY_IMPORT
from rnnc._importers.pytorch.scopes import scope
from rnnc._importers.pytorch.sequences import Steps
from rnnc._importers.pytorch.session import refusal, session
from rnnc._importers.pytorch.unreadable import Unreadable

MISSING: Any = object()
_IMMUTABLE = 1 << 8  # the flag of a class whose members cannot be set
_METHODS = (FunctionType, MethodDescriptorType, WrapperDescriptorType, type(functools.cache(len)))
_LAZY = (ModuleType, torch._ops.OpOverloadPacket, torch._ops.OpOverload)  # they make their members on demand


def lookup(kind: type, name: str, after: type | None = None) -> Any:
    """A member of a class or of its bases, or of those that follow `after`."""
    current = session()
    changed, bases, is_live = current.fields, kind.__mro__, current.live is not None
    for base in bases if after is None else bases[bases.index(after) + 1 :]:
        is_plain = id(base) not in changed and not (is_live and not base.__flags__ & _IMMUTABLE)
        found = base.__dict__.get(name, MISSING) if is_plain else objects.member(fields(base), name, MISSING)
        if found is not MISSING:
            return found
    return MISSING


def referent(value: Any) -> Any:
    """`known`, and for a `weakref.proxy` the object that it stands for."""
    if type(value := known(value)) in weakref.ProxyTypes:
        return natively(getattr, value, "__getattribute__").__self__
    return value


def special(owner: Any, name: str, required: bool = False) -> Any:
    """A method that Python looks for on the class alone. None if there is none."""
    owner = referent(owner)
    member = lookup(kind := type_of(owner), name)
    if member is MISSING or member is None:
        if required:
            raise Raised(TypeError(f"{kind.__name__!r} object has no {name}"))
        return None
    return _bound(member, owner, kind)


def _no_attribute(owner: Any, name: str) -> Raised:
    return Raised(AttributeError(f"{type_of(owner).__name__!r} object has no attribute {name!r}"))


def get(owner: Any, name: str) -> Any:
    if isinstance(owner := settled(owner), Inert):
        return owner
    kind = type_of(owner := referent(owner))
    if issubclass(kind, Unreadable):
        return owner.seen_class() if name == "__class__" else owner.refuse()
    if issubclass(kind, _LAZY):
        found = objects.member(vars(owner), name, MISSING)
        if found is MISSING and name in vars(owner) and id(vars(owner)) in session().heap.entries:
            raise _no_attribute(owner, name)  # the model has deleted it
        if found is not MISSING and type(found) is not LAZY_IMPORT:
            return found
        natives.note_question(getattr, owner, name)
        return natively(getattr, owner, name)
    if kind is not type(owner) and (found := _of_stand_in(owner, kind, name)) is not MISSING:
        return found
    if kind is super:
        member = lookup(owner.__self_class__, name, owner.__thisclass__)
        if member is MISSING:
            raise _no_attribute(owner, name)
        instance = MISSING if owner.__self__ is owner.__self_class__ else owner.__self__
        return _bound(member, instance, owner.__self_class__)
    try:
        custom = lookup(kind, "__getattribute__")
        is_custom = _is_custom(custom, "__getattribute__")
        found = call(custom, owner, name) if is_custom else _found(owner, kind, name)
        if found is not MISSING:
            return found
        failure = None
    except Raised as raised:
        if not raised.is_a(AttributeError):
            raise
        failure = raised
    if (fallback := lookup(kind, "__getattr__")) is not MISSING:
        return call(fallback, owner, name)
    raise failure or _no_attribute(owner, name)


def _is_custom(method: Any, name: str) -> bool:
    """It need not be written in Python: a class may say `__setattr__ = dict.__setitem__`."""
    return type(method) is not WrapperDescriptorType or method.__name__ != name


def _of_stand_in(owner: Any, kind: type, name: str) -> Any:
    if name == "__class__":
        return kind
    if is_traced_number(owner) or kind is np.ndarray:
        return tensors.attribute_of_numbers(owner, kind, name)
    if type(owner) is Steps and kind is range and name in ("start", "stop", "step"):
        raise refusal(f"the {name} of a range over a size is read; keep that number instead")
    return MISSING


def _own(owner: Any) -> dict[str, Any] | None:
    """The container of an object's own attributes."""
    if issubclass(type(owner), (Proxy, type)):
        return fields(owner)
    if type_of(owner) is not type(owner):
        return None
    return vars(owner) if issubclass(type(owner), threading.local) else attribute_dict(owner)


def _found(owner: Any, kind: type, name: str) -> Any:
    member = lookup(kind, name)
    if member is not MISSING and (hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")):
        return _bound(member, owner, kind)
    if issubclass(kind, type):
        if (own := lookup(owner, name)) is not MISSING:
            return _bound(own, MISSING, owner)
    elif (held := _own(owner)) is not None and (own := objects.member(held, name, MISSING)) is not MISSING:
        return own
    if member is MISSING and kind is MethodType:
        return get(owner.__func__, name)
    return MISSING if member is MISSING else _bound(member, owner, kind)


def _bound(member: Any, instance: Any, kind: type) -> Any:
    """What a member of a class gives when it is read from `instance`. MISSING stands for the class."""
    sort = type(member := settled(member))
    is_on_class = instance is MISSING
    if sort in _METHODS:
        if is_on_class:
            return member
        return functools.partial(member, None) if instance is None else MethodType(member, instance)
    if sort is classmethod:
        return MethodType(member.__func__, kind)
    if sort is staticmethod:
        return member.__func__
    if not hasattr(sort, "__get__"):
        return member
    if type(getter := lookup(sort, "__get__")) is FunctionType:
        return call(getter, member, None if is_on_class else instance, kind)
    if is_on_class or sort is ClassMethodDescriptorType:
        return natively(member.__get__, None, kind)
    if isinstance(member, property):
        return call(member.fget, instance)
    if sort is MemberDescriptorType and "__slots__" in vars(member.__objclass__):
        if (value := objects.member(fields(instance), member.__name__, MISSING)) is MISSING:
            raise _no_attribute(instance, member.__name__)
        return value
    is_built_in = sort is GetSetDescriptorType and not isinstance(instance, type)
    if is_built_in and member.__name__ in ("__dict__", "__class__"):
        return kind if member.__name__ == "__class__" else _own(instance)
    if issubclass(kind, torch.Tensor):
        return tensors.get_attribute(member, instance)
    if kind is np.ndarray:
        return natives.run_pure(getattr, (instance, member.__name__), {})
    return natively(member.__get__, instance, kind)


@knows(object.__getattribute__, type.__getattribute__, dict.__getattribute__)
def _plain_get(owner: Any, name: str) -> Any:
    owner, name = known(owner), known(name)
    if (found := _found(owner, type_of(owner), name)) is MISSING:
        raise _no_attribute(owner, name)
    return found


@knows(getattr)
def _get_or(owner: Any, name: str, *default: Any) -> Any:
    try:
        return get(owner, known(name))
    except Raised as raised:
        if default and raised.is_a(AttributeError):
            return default[0]
        raise


@knows(hasattr)
def has(owner: Any, name: str) -> bool:
    return _get_or(known(owner), name, MISSING) is not MISSING


@knows(setattr)
def put(owner: Any, name: str, value: Any) -> None:
    owner, name = referent(owner), known(name)
    custom = lookup(type_of(owner), "__setattr__")
    if _is_custom(custom, "__setattr__"):
        call(custom, owner, name, value)
    else:
        _plain_put(owner, name, value)


def _plain_methods(name: str) -> list[Any]:
    kinds = (object, type, SimpleNamespace, BaseException, ModuleType, threading.local)
    return [vars(kind)[name] for kind in kinds if name in vars(kind)]


@knows(*_plain_methods("__setattr__"))
def _plain_put(owner: Any, name: str, value: Any) -> None:
    owner, name = known(owner), known(name)
    member = lookup(kind := type_of(owner), name)
    setter = lookup(type(member), "__set__")
    if isinstance(member, property) and member.fset is not None:
        call(member.fset, owner, value)
    elif type(setter) is FunctionType:
        call(setter, member, owner, value)
    elif type(member) is MemberDescriptorType and "__slots__" in vars(member.__objclass__):
        objects.set_member(fields(owner), name, value)
    elif setter is not MISSING and issubclass(kind, torch.Tensor):
        tensors.set_attribute(member, owner, value)
    elif name == "__dict__" and _can_swap_attributes(owner, value := known(value)):
        natively(object.__setattr__, owner, name, value)
    elif setter is not MISSING and issubclass(kind, FunctionType | BaseException) and session().born(owner):
        natively(setattr, owner, name, value)  # a name or a text, of an object that nothing else holds
    elif setter is not MISSING and not isinstance(member, property):
        raise refusal(f"{name} of a {kind.__name__} is set, which rnnc cannot undo; set it in __init__")
    elif setter is MISSING and (held := _own(owner)) is not None:
        objects.set_member(held, name, value)
    else:
        raise _no_attribute(owner, name)


def _can_swap_attributes(owner: Any, attributes: Any) -> bool:
    """As in `self.__dict__ = self`. It is done for real, so no branch or loop may have seen the object."""
    return isinstance(attributes, dict) and session().born(owner) > scope().born


@knows(delattr)
def _delete(owner: Any, name: str) -> None:
    owner = known(owner)
    call(lookup(type_of(owner), "__delattr__"), owner, name)


@knows(*_plain_methods("__delattr__"))
def _plain_delete(owner: Any, name: str) -> None:
    owner, name = known(owner), known(name)
    member = lookup(type_of(owner), name)
    if isinstance(member, property) and member.fdel is not None:
        call(member.fdel, owner)
        return
    if type(deleter := lookup(type(member), "__delete__")) is FunctionType:
        call(deleter, member, owner)
        return
    for held in (_own(owner), fields(owner)):
        if held is not None and objects.member(held, name, MISSING) is not MISSING:
            objects.delete_member(held, name)
            return
    raise _no_attribute(owner, name)


@knows(vars)
def _variables(*owner: Any) -> Any:
    return get(owner[0], "__dict__") if owner else call(locals)


@knows(super)
def _super(*given: Any) -> Any:
    if not given:
        frame = session().frames[-1]
        cell = frame.function.__closure__[frame.code.co_freevars.index("__class__")]
        given = contents(fields(cell))["value"], frame.first_argument
    return natively(super, *map(known, given))


@knows(functools.cached_property.__get__)
def _cached(member: Any, instance: Any, kind: Any = None) -> Any:
    if instance is None:
        return member
    value = call(member.func, instance)
    _plain_put(instance, member.attrname, value)
    return value
