"""A running function, and the places that it may have got to."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from rnnc._importers.pytorch.conditions import Condition, Either, settled
from rnnc._importers.pytorch.heap import Heap
from rnnc._importers.pytorch.python.bytecode import Instruction
from rnnc._importers.pytorch.python.exceptions import Raised
from rnnc._importers.pytorch.python.flow import flow_of
from rnnc._importers.pytorch.session import session
from rnnc._trace.sizes import LIBRARIES


class Marker:
    """A value of the interpreter's own."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


NULL = Marker("NULL")  # what CPython keeps beside a callable
UNBOUND = Marker("UNBOUND")
EXHAUSTED = Marker("EXHAUSTED")  # what an iterator gives after its last item


def bound_value(value: Any, error: type[Exception], name: str) -> Any:
    """The value of a variable, which one side of a branch may have left without one."""
    if _may_be_unbound(value) and (value := settled(value)) is UNBOUND:
        raise Raised(error(f"{name!r} has no value here"))
    return value


def _may_be_unbound(x: Any) -> bool:
    return x is UNBOUND or (type(x) is Either and (_may_be_unbound(x.then) or _may_be_unbound(x.otherwise)))


class Frame:
    """One call of a function. `at`, `variables` and `stack` change as it runs, and a `Path` holds them."""

    def __init__(self, function: FunctionType, variables: dict[str, Any]) -> None:
        self.function, self.code = function, function.__code__
        flow = flow_of(self.code)
        self.at, self.end = flow.first, flow.end
        self.variables, self.stack = variables, list[Any]()
        self.first_argument = variables[self.code.co_varnames[0]] if self.code.co_argcount else None
        self.module = str(function.__globals__.get("__name__"))
        self.is_users = self.module.partition(".")[0] not in LIBRARIES
        self.call: tuple[Any, Any] | None = None  # its arguments, unless PyTorch's dispatch has seen them
        self.asked: tuple[Condition, bool] | None = None  # what its branch asks, and the answer that jumps
        self.generator: Any = None  # the generator whose body it is
        self.namespace: Any = None  # the members so far of the class whose body it is
        self.ends_by_raising = False  # it is a `__next__`, whose StopIteration becomes a return of EXHAUSTED

    @property
    def place(self) -> tuple[str, int]:
        return self.code.co_filename, getattr(self.at.position, "lineno", None) or self.code.co_firstlineno

    @property
    def may_catch(self) -> bool:
        """Whether it could go on after an exception here."""
        return self.at.handler is not None and not self.at.handler.start.is_doomed

    def catch(self, error: BaseException) -> bool:
        """Goes to the handler of an exception, if there is one."""
        if (handler := self.at.handler) is not None:
            self.stack[handler.depth :] = [*[None] * handler.pushes_position, error]
            self.at = handler.start
        elif self.ends_by_raising and isinstance(error, StopIteration):
            self.at, self.stack = self.end, [EXHAUSTED]
        else:
            return False
        return True

    def pop(self, count: int) -> list[Any]:
        """The top `count` values, deepest first."""
        start = len(self.stack) - count
        items, self.stack[start:] = self.stack[start:], []
        return items


@dataclass(eq=False)
class Path:
    """The state of a frame in the calls for which `condition` holds, or in all calls if that is None."""

    at: Instruction
    variables: dict[str, Any]
    stack: list[Any]
    heap: Heap
    condition: Condition | None = None
    implies: tuple[Condition, ...] = ()

    @staticmethod
    def of(frame: Frame) -> Path:
        return Path(frame.at, dict(frame.variables), list(frame.stack), session().heap.fork())

    def install(self, frame: Frame) -> None:
        frame.at, frame.variables, frame.stack = self.at, dict(self.variables), list(self.stack)
        session().heap = self.heap.fork()
        for condition in self.implies:
            condition.assume(True)


def bind(function: FunctionType, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The variables that a call begins with."""
    code, label = function.__code__, f"{function.__qualname__}()"
    count, names = code.co_argcount, code.co_varnames
    end = count + code.co_kwonlyargcount
    variables, rest, others = dict(zip(names[:count], args)), iter(names[end:]), None
    if code.co_flags & inspect.CO_VARARGS:
        variables[next(rest)] = tuple(args[count:])
    elif len(args) > count:
        raise Raised(TypeError(f"{label} takes {count} positional arguments but {len(args)} were given"))
    if code.co_flags & inspect.CO_VARKEYWORDS:
        variables[next(rest)] = others = session().made({})
    for name, value in kwargs.items():
        if name in names[code.co_posonlyargcount : end]:
            if name in variables:
                raise Raised(TypeError(f"{label} got multiple values for argument {name!r}"))
            variables[name] = value
        elif others is None:
            raise Raised(TypeError(f"{label} got an unexpected keyword argument {name!r}"))
        else:
            others[name] = value
    defaults = dict(zip(reversed(names[:count]), reversed(function.__defaults__ or ())))
    defaults |= function.__kwdefaults__ or {}
    for name in (name for name in names[:end] if name not in variables):
        if name not in defaults:
            raise Raised(TypeError(f"{label} missing a required argument: {name!r}"))
        variables[name] = defaults[name]
    return variables | dict(zip(code.co_freevars, function.__closure__ or ()))
