"""From a function's bytecode to a graph of the interpreter's instructions.

CPython's releases lay out the same source in different ways. The graph is tidied, so that what follows
finds the same branches and loops on all of them.
"""

from __future__ import annotations

import dis
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from rnnc._importers.pytorch.python import opcodes


class Handler(NamedTuple):
    """Where an exception goes, how much of the stack it keeps, and whether a position is pushed first."""

    start: Instruction
    depth: int
    pushes_position: bool


@dataclass(eq=False)
class Instruction:
    op: str
    argument: Any = None
    position: dis.Positions | None = None  # in the source
    next: Any = None  # an Instruction; None if it never goes on
    jump: Any = None  # where a "branch" goes if its test holds, and where a generator goes to wait
    handler: Handler | None = None
    # These are set by `flow.py`.
    order: int = 0  # later for what runs later; the instructions of a loop are together
    live: frozenset[str] = frozenset()  # the variables that may yet be read
    loop: Any = None  # the loop that it begins
    is_doomed: bool = False  # it leads to nothing but a `raise` that leaves the function
    loops: list[Any] = field(default_factory=list)  # the loops that hold it, innermost first

    def __repr__(self) -> str:
        return f"{self.op} {self.argument!r}"


def successors(instruction: Instruction, handlers: bool = True) -> list[Instruction]:
    found = [] if instruction.next is None else [instruction.next]
    if instruction.jump is not None:
        found.append(instruction.jump)
    if handlers and instruction.handler is not None:
        found.append(instruction.handler.start)
    return found


def reachable(first: Instruction) -> list[Instruction]:
    found, pending = {first: None}, [first]
    while pending:
        for following in successors(pending.pop()):
            if following not in found:
                found[following] = None
                pending.append(following)
    return list(found)


def redirect(instruction: Instruction, change: Callable[[Instruction], Instruction]) -> None:
    instruction.next = instruction.next and change(instruction.next)
    instruction.jump = instruction.jump and change(instruction.jump)
    if instruction.handler is not None:
        instruction.handler = instruction.handler._replace(start=change(instruction.handler.start))


def decode(code: CodeType) -> tuple[Instruction, Instruction]:
    """The first instruction, and the one to which every `return` and `yield` goes."""
    listing = dis.Bytecode(code)
    items, end = list(listing), Instruction("end")
    starts = {item.offset: Instruction("nothing") for item in items}
    handlers = _handlers(items, vars(listing)["exception_entries"], starts)
    followers = [*starts.values(), end][1:]
    for item, meaning, following in zip(items, opcodes.meanings(code, items), followers):
        like = Instruction("nothing", position=item.positions, handler=handlers.get(item.offset))
        last = following if meaning.target is None else starts[meaning.target]
        if (branch := meaning.branch) is not None:
            jumping = _chain(branch.jumping, last, like, end)
            staying = _chain(branch.staying, following, like, end)
            otherwise, then = (staying, jumping) if branch.jumps_on else (jumping, staying)
            last = Instruction("branch", branch.test, like.position, otherwise, then, like.handler)
        starts[item.offset].next = _chain(meaning.steps, last, like, end)
    first = _without(_is_jump, starts[items[0].offset])
    return _merged(_without(_is_needless_bool, first)), end


def _handlers(
    items: list[dis.Instruction], entries: list[Any], starts: dict[int, Instruction]
) -> dict[int, Handler]:
    """By the offset of each instruction that has one."""
    covering = {offset: entry for entry in entries for offset in range(entry.start, entry.end)}
    implicit = {item.offset for item in items if opcodes.name_of(item) in opcodes.IMPLICIT_HANDLERS}
    handlers = {}
    for offset in starts:
        entry = covering.get(offset)
        while entry is not None and entry.target in implicit:
            entry = covering.get(entry.target)
        if entry is not None:
            handlers[offset] = Handler(starts[entry.target], entry.depth, entry.lasti)
    return handlers


def _chain(
    steps: Sequence[opcodes.Step], last: Instruction, like: Instruction, end: Instruction
) -> Instruction:
    """The steps, linked in front of `last`. They have the position and the handler of `like`."""
    for op, argument in reversed(steps):
        following = {"return": end, "raise": None, "reraise": None, "refuse": None}.get(op, last)
        jump = end if op in ("start", "yield") else None
        last = Instruction(op, argument, like.position, following, jump, like.handler)
    return last


def _is_jump(instruction: Instruction) -> bool:
    return instruction.op == "nothing"


def _is_needless_bool(instruction: Instruction) -> bool:
    """From 3.13 a value becomes a bool before it is tested. Testing the value makes a simpler graph."""
    if (instruction.op, instruction.argument) != ("apply", (bool, 1)):
        return False
    user = instruction.next
    return (user.op, user.argument) in (("branch", "true"), ("apply", (operator.not_, 1)))


def _without(is_needless: Callable[[Instruction], bool], first: Instruction) -> Instruction:
    def skip(instruction: Instruction) -> Instruction:
        if not is_needless(instruction):
            return instruction
        seen = set()
        while is_needless(instruction) and instruction not in seen:  # `while True: pass` must stay a loop
            seen.add(instruction)
            instruction = instruction.next
        return instruction

    for instruction in reachable(first):
        redirect(instruction, skip)
    return skip(first)


def _merged(first: Instruction) -> Instruction:
    """Keeps one copy of what CPython writes twice, such as the test at the head and foot of a `while`.

    Instructions that look alike are taken for copies, until they prove to lead to some that are not.
    """
    instructions = reachable(first)
    depths = _cleanup_depths(instructions)
    groups = _grouped(instructions, lambda x: (_appearance(x), depths.get(x)))
    while True:
        kept = {x: group[0] for group in groups for x in group}

        def original(x: Instruction, kept: dict[Instruction, Instruction] = kept) -> Instruction:
            return kept.get(x, x)

        finer = [y for x in groups for y in _grouped(x, lambda z: tuple(map(original, successors(z))))]
        if finer == groups:
            break
        groups = finer
    for instruction in instructions:
        redirect(instruction, original)
    return original(first)


def _cleanup_depths(instructions: list[Instruction]) -> dict[Instruction, int]:
    """CPython's own handlers have no place in the source. Only the depth of the stack tells them apart."""
    depths = {}
    for handler in {x.handler for x in instructions if x.handler is not None}:
        at = handler.start
        while at is not None and at not in depths and not (at.position and at.position.lineno):
            depths[at], at = handler.depth, at.next
    return depths


def _appearance(x: Instruction) -> Hashable:
    argument = id(x.argument) if x.op == "constant" else x.argument  # 1 equals 1.0, and 0.0 equals -0.0
    return x.op, argument, x.position, x.handler and x.handler[1:]


def _grouped(
    instructions: list[Instruction], key: Callable[[Instruction], Hashable]
) -> list[list[Instruction]]:
    """The groups of two or more that have the same key."""
    groups = defaultdict(list)
    for instruction in instructions:
        groups[key(instruction)].append(instruction)
    return [group for group in groups.values() if len(group) > 1]
