"""Python's built-ins, for symbolic sizes and sequences."""

import math
from collections.abc import Callable, Sized
from functools import reduce
from types import GeneratorType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from rnnc import _trace as t
from rnnc._importers.pytorch.frames import caller, site_of
from rnnc._importers.pytorch.numbers import Ratio, Size, dim_of, is_symbolic, number
from rnnc._importers.pytorch.proxy import Proxy, tensor_of
from rnnc._importers.pytorch.sequences import Range, Steps, as_steps, integer, rows_of
from rnnc._importers.pytorch.session import is_tracing
from rnnc._importers.pytorch.steps import Extent, irregular, steady
from rnnc._ir import dims

BUILTINS: dict[str, Any] = {}


class StandInType(type):
    """A class that is called as the stand-in, and is otherwise the built-in type."""

    real: Any
    call: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return (cls.call if "call" in vars(cls) else super().__call__)(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.real)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.real)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)


def _stands_for(real: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The decorated function gives NotImplemented for arguments that the built-in can have."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not args or not is_tracing():
                return real(*args, **kwargs)
            if real in (list, tuple, sum) and isinstance(args[0], GeneratorType):
                args = (list(args[0]), *args[1:])
            result = function(*args, **kwargs)
            return real(*args, **kwargs) if result is NotImplemented else result

        members = {"real": real, "call": staticmethod(call)}
        members |= {"dtype": np.dtype(real)} if real in (int, float) else {}
        bases = () if real is range else (real,)
        BUILTINS[real.__name__] = StandInType(real.__name__, bases, members) if type(real) is type else call
        return function

    return register


def _symbolic(value: Any) -> Steps | None:
    return as_steps(rows_of(value, 0) if isinstance(value, Proxy) and value.ndim else value)


@_stands_for(len)
def _len(value: Any) -> Any:
    if isinstance(value, Proxy):
        return value.size(0)
    steps = as_steps(value)
    return NotImplemented if steps is None else number(steps.length)


@_stands_for(range)
def _range(*args: Any) -> Any:
    if not any(type(x) is Size or isinstance(x, Proxy) for x in args):
        return NotImplemented
    start, stop = (0, integer(args[0])) if len(args) == 1 else map(integer, args[:2])
    stride = t.fix(steady(integer(args[2])), "a range steps by a size") if len(args) == 3 else 1
    span = dims.ceildiv((stop - start) * (1 if stride > 0 else -1), abs(stride))
    count = dims.maximum(steady(span, "the length of an inner loop"), 0)
    if isinstance(count, int):
        return [number(start + index * stride) for index in range(count)]
    return Range(start, count, stride)


@_stands_for(reversed)
def _reversed(value: Any) -> Any:
    steps = None if isinstance(value, Proxy) else as_steps(value)
    return NotImplemented if steps is None else steps[::-1]


@_stands_for(enumerate)
def _enumerate(value: Any, start: Any = 0) -> Any:
    steps = _symbolic(value)
    if steps is None:
        return NotImplemented
    return Steps(steps.length, lambda position: (number(position + integer(start)), steps.at(position)))


@_stands_for(zip)
def _zip(*values: Any, strict: bool = False) -> Any:
    found = [_symbolic(value) for value in values]
    columns = [steps for steps in found if steps is not None]
    if not columns:
        return NotImplemented
    if len(columns) < len(found):  # one layer or weight for each row, which fixes their number
        real = (value for value, steps in zip(values, found) if steps is None)
        if not all(isinstance(value, Sized) and len(value) == t.hint(columns[0].length) for value in real):
            extent = Extent(columns[0].length, site_of(caller()))
            raise irregular("it zips the steps with a Python sequence or iterator", extent)
        fixed = [value if steps is None else steps.unrolled() for value, steps in zip(values, found)]
        return zip(*fixed, strict=strict)
    for steps in columns:
        if strict or t.hint(steps.length) == t.hint(columns[0].length):
            t.require_equal(steps.length, columns[0].length, "sequences are zipped")
    length = reduce(dims.minimum, [steps.length for steps in columns])
    return Steps(length, lambda position: tuple(steps.at(position) for steps in columns))


@_stands_for(list)
@_stands_for(tuple)
def _list(value: Any) -> Any:
    steps = _symbolic(value)
    return NotImplemented if steps is None else steps.copy()


@_stands_for(sum)
def _sum(value: Any, start: Any = 0) -> Any:
    steps = _symbolic(value)
    if steps is None:
        return NotImplemented
    column = steps.column()
    return Proxy.like(t.sum(column.read(), 0), column) + start


def _as_proxy(value: Any) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else Proxy.of_numbers(tensor_of(value))


def _extreme(name: str) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return NotImplemented
        if len(args) == 1 and (steps := _symbolic(args[0])) is not None:
            column = steps.column()
            return Proxy.like(t.reduce(name, column.read(), 0), column)
        values = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
        if len(values) > 1 and any(is_symbolic(x) or isinstance(x, Proxy) for x in values):
            sizes = [size for x in values if (size := dim_of(x)) is not None]
            if len(sizes) == len(values):
                return number(reduce(getattr(dims, f"{name}imum"), sizes))
            return reduce(getattr(torch, f"{name}imum"), map(_as_proxy, values))
        return NotImplemented

    return extreme


_stands_for(min)(_extreme("min"))
_stands_for(max)(_extreme("max"))


@_stands_for(int)
def _int(value: Any, *rest: Any, **kwargs: Any) -> Any:
    if is_symbolic(value):
        return value.__trunc__()
    return value.long().item() if isinstance(value, Proxy) else NotImplemented


@_stands_for(float)
def _float(value: Any) -> Any:
    if is_symbolic(value):
        return Ratio(value.dim, value.divisor, value.formula, value.roundings)
    if not isinstance(value, Proxy):
        return NotImplemented
    return value.item() if value.form.dtype.is_float else value.item() * 1.0


def _type(*args: Any, **kwargs: Any) -> Any:
    """Keeps `type(x) is tuple` true, in every thread, in a module where `tuple` is a stand-in."""
    if len(args) != 1:
        return type(*args, **kwargs)
    real = args[0].__class__ if is_symbolic(args[0]) else type(args[0])
    real = torch.Tensor if issubclass(real, Proxy) else real
    names = caller().f_globals
    seen = names.get(real.__name__) or (real is torch.Tensor and getattr(names.get("torch"), "Tensor", None))
    return seen if isinstance(seen, StandInType) and seen.real is real else real


BUILTINS["type"] = StandInType("type", (), {"real": type, "call": staticmethod(_type)})


def _mathematical(name: str) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if len(args) == 1 + (name == "pow") and any(is_symbolic(x) or isinstance(x, Proxy) for x in args):
            doubles = (Proxy.of_numbers(t.cast(t.reshape(tensor_of(x), ()), t.DOUBLE)) for x in args)
            return getattr(torch, name)(*doubles).item()
        return getattr(math, name)(*args)

    return call


_FUNCTIONS = {name: _mathematical(name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh", "pow")}
GLOBALS: dict[Any, Any] = {getattr(math, name): function for name, function in _FUNCTIONS.items()}
GLOBALS[math] = SimpleNamespace(**(vars(math) | _FUNCTIONS))
