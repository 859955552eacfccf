"""Looking at the Python frame that called us: where it is, what it is doing, and its variables."""

import ctypes
import dis
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from inspect import CO_GENERATOR
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

# Bytecode changes with each release, and misreading it could lose a loop's state.
IS_KNOWN_PYTHON = sys.implementation.name == "cpython" and sys.version_info < (3, 16)

_SLOTS_PER_LOOP = 2 if sys.version_info >= (3, 15) else 1  # on the stack: the iterator, and later an index

_ADDS_TO_COMPREHENSION = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_RUN_AT_ONCE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_PADDING = ("CALL", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "TO_BOOL")
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NO_FALL_THROUGH = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


def caller() -> FrameType:
    """The nearest frame that is not rnnc's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("rnnc."):
        frame = frame.f_back
    return frame


def site_of(frame: FrameType) -> str:
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("numpy."):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def assign(frame: FrameType, values: Mapping[str, Any]) -> None:
    """Sets local variables, as a debugger does."""
    frame.f_locals.update(values)
    if sys.version_info < (3, 13):  # until then, f_locals was a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def operation(frame: FrameType) -> dis.Instruction:
    """The instruction that the frame is running."""
    return [item for item in _instructions(frame.f_code) if item.offset <= frame.f_lasti][-1]


def feeds_loop(frame: FrameType) -> bool:
    """Whether the model is about to iterate over what is being computed."""
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(("rnnc.", "torch.")):
        frame = frame.f_back
    return any(
        item.opname == "GET_ITER" and _line_of(item) == frame.f_lineno for item in _upcoming(frame)[:1]
    )


def repeats_loop(frame: FrameType) -> bool:
    """Whether what is being computed decides whether a while loop goes round again."""
    instructions, upcoming = _instructions(frame.f_code), _upcoming(frame)
    if not upcoming or not upcoming[0].opname.startswith("POP_JUMP"):
        return False
    for jump in instructions:
        if jump.opcode not in _JUMPS or not jump.argval <= frame.f_lasti < jump.offset:
            continue
        head = next(x for x in instructions if x.offset >= jump.argval and x.opname not in _PADDING)
        at_foot = jump in upcoming[:2] and _line_of(jump) == frame.f_lineno
        at_head = _line_of(head) == frame.f_lineno and upcoming[0].argval > jump.offset  # from 3.14
        if head.opname != "FOR_ITER" and "NO_INTERRUPT" not in jump.opname and (at_foot or at_head):
            return True
    return False


def demanded_answer(frame: FrameType) -> bool | None:
    """If one outcome of the running test goes straight to a `raise`, as in an assert, the other one."""
    instructions, upcoming = _instructions(frame.f_code), _upcoming(frame)
    running = operation(frame)
    jump = upcoming[0] if running.opname == "TO_BOOL" else running
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("_TRUE", "_FALSE")):
        return None
    jumps_if = jump.opname.endswith("_TRUE")
    for start, answer in ((jump.offset + 1, jumps_if), (jump.argval, not jumps_if)):
        ends = (x for x in instructions if x.opcode in _JUMPS or x.opname.startswith(_NO_FALL_THROUGH))
        if next(x.opname for x in ends if x.offset >= start) == "RAISE_VARARGS":
            return answer
    return None


def _upcoming(frame: FrameType) -> list[dis.Instruction]:
    return [x for x in _instructions(frame.f_code) if x.offset > frame.f_lasti and x.opname not in _PADDING]


def _line_of(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None


def at_next_line(frame: FrameType, action: Callable[[FrameType], None]) -> Callable[[], None]:
    """Runs `action` when the code that waits on `frame` reaches its next line. Gives a way to cancel that."""
    previous, watched = sys.gettrace(), list[tuple[FrameType, Any]]()

    def cancel() -> None:
        if watched:
            owner, tracer = watched.pop()
            owner.f_trace = tracer
            sys.settrace(previous)

    def watch(owner: FrameType | None) -> None:
        while owner is not None and _only_passes_on(owner):
            owner = owner.f_back
        if owner is not None:
            watched.append((owner, owner.f_trace))
            owner.f_trace = notice
            sys.settrace(lambda *event: None)  # frames report only while some tracer is set

    def notice(owner: FrameType, event: str, argument: Any) -> None:
        if event == "exception" or (event == "line" and _is_storing(owner)):
            return  # from 3.12 the end of an iterator counts as an exception
        cancel()
        if event == "line":
            action(owner)
        elif event == "return":
            watch(owner.f_back)

    watch(frame)
    return cancel


def _is_storing(frame: FrameType) -> bool:
    """A statement of several lines goes back to its first in order to store its result."""
    return operation(frame).opname.startswith(("END_FOR", "POP_ITER", "SWAP", "STORE_"))


def _only_passes_on(frame: FrameType) -> bool:
    is_library = frame.f_globals.get("__name__", "").startswith(("rnnc.", "torch."))
    return is_library or frame.f_code.co_name == "<listcomp>" or bool(frame.f_code.co_flags & CO_GENERATOR)


@dataclass(frozen=True)
class ForStatement:
    read_inside: frozenset[str]  # variables whose value at the start of a step may be read by that step
    read_after: frozenset[str]
    targets: frozenset[str]  # of this loop and those inside it
    ignores_targets: bool
    sets_globals: bool
    is_comprehension: bool  # it builds a list, or yields


@lru_cache(maxsize=256)
def for_statement(code: CodeType, offset: int) -> ForStatement:
    """Describes the loop whose FOR_ITER instruction is at `offset`."""
    instructions = _instructions(code)
    head = next(index for index, item in enumerate(instructions) if item.offset == offset)
    end = instructions[head].argval
    functions = (x for x in code.co_consts if isinstance(x, CodeType) and x.co_name not in _RUN_AT_ONCE)
    shared = set(code.co_freevars).union(*(x.co_freevars for x in functions))  # may be read at any time
    if {"locals", "eval", "exec"} & set(code.co_names):
        shared.update(code.co_varnames)
    body = [item for item in instructions[head:] if item.offset < end]
    builds = any(item.opname == "YIELD_VALUE" or _adds_outside(item, body) for item in body)
    sets_globals = any(item.opname == "STORE_GLOBAL" and offset < item.offset < end for item in instructions)
    inside, after = _live(instructions, instructions[head + 1].offset, offset), _live(instructions, end, None)
    targets = frozenset(_targets(body))
    ignores = not any(verb == "LOAD" and name in targets for item in body for verb, name in _accesses(item))
    return ForStatement(
        frozenset(inside | shared), frozenset(after | shared), targets, ignores, sets_globals, builds
    )


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _adds_outside(item: dis.Instruction, body: list[dis.Instruction]) -> bool:
    """Whether `item` adds to a container that lies on the stack below the iterators of all of `body`'s loops.

    From 3.12 comprehensions are inlined, so a loop may hold one without being one.
    """
    if item.opname not in _ADDS_TO_COMPREHENSION:
        return False
    depth = sum(head.opname == "FOR_ITER" and head.offset <= item.offset < head.argval for head in body)
    return (item.arg or 0) > depth * _SLOTS_PER_LOOP


def _targets(body: list[dis.Instruction]) -> Iterator[str]:
    for index, head in enumerate(body):
        if head.opname == "FOR_ITER":
            for item in takewhile(lambda x: x.opname.startswith(("STORE_", "UNPACK_")), body[index + 1 :]):
                yield from (name for verb, name in _accesses(item) if verb == "STORE")
                if "LOAD" in item.opname:
                    break


def _accesses(item: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Each verb with its variable. Newer Pythons fuse two, as in STORE_FAST_LOAD_FAST."""
    if any(word in item.opname for word in ("FAST", "DEREF", "CLOSURE")):
        verbs = [word for word in item.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
        yield from zip(verbs, item.argval if isinstance(item.argval, tuple) else [item.argval], strict=True)


def _live(instructions: list[dis.Instruction], start: int, stop: int | None) -> set[str]:
    """The variables that some path from `start`, not passing `stop`, reads before it sets them."""
    index_of = {item.offset: index for index, item in enumerate(instructions)}
    written: dict[int, frozenset[str]] = {}  # on every path found so far to each instruction
    live: set[str] = set()
    pending = [(index_of[start], frozenset[str]())]
    while pending:
        index, known = pending.pop()
        if index == len(instructions) or instructions[index].offset == stop:
            continue
        if index in written and written[index] <= known:
            continue
        known = written[index] = known & written.get(index, known)
        item = instructions[index]
        for verb, name in _accesses(item):
            if verb != "LOAD":
                known |= {name}
            elif name not in known:
                live.add(name)
        if item.opcode in _JUMPS:
            pending.append((index_of[item.argval], known))
        if not item.opname.startswith(_NO_FALL_THROUGH):
            pending.append((index + 1, known))
    return live
