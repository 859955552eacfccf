"""What the instructions do. Those on variables, patterns and generators are in the files of those names."""

from __future__ import annotations

import operator
import sys
from types import CellType, FunctionType
from typing import Any

from rnnc._errors import RnncError
from rnnc._importers.pytorch import lists
from rnnc._importers.pytorch.conditions import Condition, Undecided, Unknown, decide, goes_on, known, settled
from rnnc._importers.pytorch.describing import parts_of
from rnnc._importers.pytorch.objects import contents, new, writable
from rnnc._importers.pytorch.python import (  # noqa: F401 (some only fill the tables)
    attributes,
    classes,
    dicts,
    iteration,
    operators,
    patterns,
    variables,
)
from rnnc._importers.pytorch.python.bytecode import Instruction
from rnnc._importers.pytorch.python.exceptions import Raised, being_handled
from rnnc._importers.pytorch.python.flow import HANDLED
from rnnc._importers.pytorch.python.frames import EXHAUSTED, NULL, Frame
from rnnc._importers.pytorch.python.generators import finish
from rnnc._importers.pytorch.python.known_calls import call, knows
from rnnc._importers.pytorch.python.known_instructions import instruction, pushes
from rnnc._importers.pytorch.sequences import Steps, length_of, window
from rnnc._importers.pytorch.session import refusal, session


@instruction
def _nothing(frame: Frame, _: None) -> None:
    pass


@instruction
def _refuse(frame: Frame, why: str) -> None:
    raise refusal(why)


# The stack


@pushes
def _constant(frame: Frame, value: Any) -> Any:
    return value


@pushes
def _null(frame: Frame, _: None) -> Any:
    return NULL


@pushes
def _copy(frame: Frame, depth: int) -> Any:
    return frame.stack[-depth]


@instruction
def _pop(frame: Frame, _: None) -> None:
    frame.stack.pop()


@instruction
def _swap(frame: Frame, depth: int) -> None:
    frame.stack[-1], frame.stack[-depth] = frame.stack[-depth], frame.stack[-1]


# Objects


@pushes
def _attribute(frame: Frame, name: str) -> Any:
    return attributes.get(frame.stack.pop(), name)


@pushes
def _special(frame: Frame, name: str) -> Any:
    return attributes.special(frame.stack.pop(), name, required=True)


@instruction
def _set_attribute(frame: Frame, name: str) -> None:
    value, owner = frame.pop(2)
    attributes.put(owner, name, value)


@instruction
def _set_item(frame: Frame, _: None) -> None:
    value, owner, key = frame.pop(3)
    call(operator.setitem, owner, key, value)


@pushes
def _tuple(frame: Frame, count: int) -> Any:
    return tuple(frame.pop(count))


@pushes
def _list(frame: Frame, count: int) -> Any:
    return session().made(frame.pop(count))


@pushes
def _dict(frame: Frame, count: int) -> Any:
    items = frame.pop(2 * count)
    return dicts.built(zip(items[::2], items[1::2]))


@pushes
def _dict_of_keys(frame: Frame, count: int) -> Any:
    *values, keys = frame.pop(count + 1)
    return session().made(dict(zip(keys, values)))


@pushes
def _string(frame: Frame, count: int) -> Any:
    parts = [*map(settled, frame.pop(count))]
    return next((part for part in parts if isinstance(part, Unknown)), None) or "".join(parts)


@instruction
def _unpack(frame: Frame, counts: tuple[int, int | None]) -> None:
    """It has so many targets before the starred one, and so many after it, or None if none is starred."""
    value, (before, after) = known(frame.stack.pop()), counts
    parts = parts_of(value) if type(value) is Steps else [*tuple.__iter__(value)]
    length = length_of(parts)
    fits = Condition(length - before, exact=True) if after is None else Condition(length - before - after)
    if fits.answer() is False:
        raise Raised(ValueError(f"{length} values cannot be unpacked into {before + (after or 0)}"))
    if fits.answer() is None:
        fits.require("a sequence is unpacked")
    last = [lists.item(parts, length - back) for back in range(after or 0, 0, -1)]
    middle = [] if after is None else [session().made(window(parts, before, length - after))]
    frame.stack += reversed([*(lists.item(parts, index) for index in range(before)), *middle, *last])


# Calls


@pushes
def _apply(frame: Frame, what: tuple[Any, int]) -> Any:
    return session().call(what[0], frame.pop(what[1]), {})


@pushes
def _call(frame: Frame, what: tuple[int, tuple[str, ...] | None]) -> Any:
    """It has so many arguments, and the last ones have these names. None means names on the stack."""
    names = frame.stack.pop() if what[1] is None else what[1]
    function, *args = [x for x in frame.pop(what[0] + 2) if x is not NULL]
    count = len(args) - len(names)
    return session().call(function, args[:count], dict(zip(names, args[count:])))


@instruction
def _merge_keywords(frame: Frame, depth: int) -> None:
    """One `**` of a call."""
    more = contents(known(call(dict, frame.stack.pop())))
    keywords = known(frame.stack[-depth])
    for name in more.keys() & contents(keywords).keys():
        raise Raised(TypeError(f"got multiple values for keyword argument {name!r}"))
    writable(keywords).update(more)


@pushes
def _call_spread(frame: Frame, _: None) -> Any:
    *head, args, keywords = frame.pop(4)
    function, *first = (x for x in head if x is not NULL)
    args = known(args if type(args) is tuple else call(tuple, args))
    kwargs = {} if keywords is NULL else dict(contents(known(keywords)))
    if type(args) is Steps:
        if function is zip and not kwargs:
            return iteration.transposed(args.parts)
        args = lists.concrete(args.parts, "a call")
    return session().call(function, [*first, *args], kwargs)


@pushes
def _function(frame: Frame, _: None) -> Any:
    code = frame.stack.pop()
    closure = (CellType(),) * len(code.co_freevars)
    return new(FunctionType(code, frame.function.__globals__, closure=closure))


@pushes
def _function_part(frame: Frame, name: str) -> Any:
    value, function = frame.pop(2)
    if name == "__closure__":  # it cannot be set, but it comes before the other parts
        return new(FunctionType(function.__code__, function.__globals__, closure=tuple(map(known, value))))
    if name == "__annotations__":
        value = dict(zip(value[::2], value[1::2]))
    elif name == "__kwdefaults__":
        value = dict(contents(value))
    setattr(function, name, value)
    return function


@instruction
def _return(frame: Frame, _: None) -> None:
    result = frame.stack[-1]
    frame.stack = [result if frame.generator is None else finish(frame.generator, result)]


# Loops and branches


@pushes
def _advance(frame: Frame, _: None) -> Any:
    return iteration.advance(frame.stack.pop())


def staying_answer(branch: Instruction) -> bool | None:
    """The answer on which a branch stays in its loop, if the other leaves it."""
    if branch.op != "branch" or not branch.loops:
        return None
    inside = [way in branch.loops[0].members for way in (branch.jump, branch.next)]
    return inside[0] if inside[0] != inside[1] else None


@instruction
def _branch(frame: Frame, test: str) -> Any:
    branch, frame.asked = frame.at, None
    if test == "exhausted":  # the item stays on the stack
        frame.stack[-1] = settled(frame.stack[-1])
        return branch.jump if frame.stack[-1] is EXHAUSTED else branch.next
    value = frame.stack.pop()
    answer = known(value) is None if test == "none" else operators.truth(value)
    if isinstance(answer, Condition):
        answer = _answer(frame, answer)
    return branch.jump if answer else branch.next


def _answer(frame: Frame, condition: Condition) -> bool:
    """At the exit of a loop, the question is put so that it asks whether the loop goes on."""
    loops, branch = session().loops, frame.at
    staying = staying_answer(branch)
    is_check = branch.jump.is_doomed or branch.next.is_doomed
    is_exit = staying is not None and not is_check and bool(loops) and loops[-1].loop is branch.loops[0]
    is_inverted = is_exit and not staying
    asked = ~condition if is_inverted else condition
    try:
        if is_exit and loops[-1].scanner is not None:
            return goes_on(asked) != is_inverted
        if is_check and asked.answer() is None:
            raise Undecided(asked)
        return decide(asked) != is_inverted
    except Undecided:
        frame.asked = asked, not is_inverted
        raise


# Exceptions


def _exception(value: Any) -> Any:
    """`raise` takes a class in place of an instance."""
    return call(value) if isinstance(value := known(value), type) else value


@instruction
def _raise(frame: Frame, count: int) -> None:
    if not count:
        handled = known(being_handled())
        raise Raised(RuntimeError("No active exception to reraise") if handled is None else handled, True)
    error, *causes = map(_exception, frame.pop(count))
    if isinstance(error, RnncError):  # from Python that rnnc has written for the model
        raise refusal(str(error))
    if not isinstance(error, BaseException):
        raise Raised(TypeError("exceptions must derive from BaseException"))
    for cause in causes:
        error.__cause__ = cause
    raise Raised(error)


@instruction
def _reraise(frame: Frame, _: None) -> None:
    raise Raised(known(frame.stack.pop()), is_reraised=True)


@instruction
def _enter_handler(frame: Frame, _: None) -> None:
    frame.stack.insert(-1, frame.variables.get(HANDLED))
    frame.variables[HANDLED] = frame.stack[-1]


@instruction
def _leave_handler(frame: Frame, _: None) -> None:
    frame.variables[HANDLED] = frame.stack.pop()
    if frame.variables[HANDLED] is None:
        del frame.variables[HANDLED]


@pushes
def _exit_with_error(frame: Frame, depth: int) -> Any:
    error = known(frame.stack[-1])
    return call(frame.stack[-depth], type(error), error, None)


@knows(sys.exc_info)
def _exc_info() -> tuple[Any, Any, None]:
    error = known(being_handled())
    return None if error is None else type(error), error, None


knows(sys.exception)(being_handled)
