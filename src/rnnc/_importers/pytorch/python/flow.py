"""The shape of a function: its loops, the order of its instructions, and which variables are still needed."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import CodeType

from rnnc._importers.pytorch.python.bytecode import Instruction, decode, reachable, redirect, successors

_READS = ("load", "make_cell", "load_cell", "load_name_or_cell", "store_cell", "delete_cell")
HANDLED = "$handled"  # the variable that holds the exception which is being handled


@dataclass(eq=False)
class Loop:
    header: Instruction
    latch: Instruction  # every step that goes on ends here
    members: set[Instruction] = field(default_factory=set)

    @cached_property
    def yields(self) -> bool:
        return any(instruction.op == "yield" for instruction in self.members)


@dataclass(frozen=True)
class Flow:
    first: Instruction
    end: Instruction


def flow_of(code: CodeType) -> Flow:
    return _flow(code, code.co_filename, code.co_linetable)  # equal code may stand on other lines


@lru_cache(maxsize=4096)
def _flow(code: CodeType, filename: str, lines: bytes) -> Flow:
    first, end = decode(code)
    instructions = _ordered(first, _loops(first))
    for order, instruction in enumerate([*(x for x in instructions if x is not end), end]):
        instruction.order = order
    for instruction in reversed(instructions):
        is_doomed = all(x.is_doomed for x in successors(instruction))
        instruction.is_doomed = is_doomed and instruction.op not in ("end", "refuse")
    reads_all = not {"locals", "vars", "eval"}.isdisjoint(code.co_names)
    always = (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if reads_all else ()
    _find_live(instructions, frozenset([HANDLED, *always]))
    return Flow(first, end)


def _back_edges(first: Instruction) -> dict[Instruction, list[Instruction]]:
    """For the header of each loop, the instructions that jump back to it."""
    sources: dict[Instruction, list[Instruction]] = {}
    path, done = {first: iter(successors(first))}, set()
    while path:
        instruction, following = next(reversed(path.items()))
        if (target := next(following, None)) is None:
            done.add(path.popitem()[0])
        elif target in path:
            sources.setdefault(target, []).append(instruction)
        elif target not in done:
            path[target] = iter(successors(target))
    return sources


def _loop(header: Instruction, sources: list[Instruction]) -> Loop:
    """Makes every jump back to the header pass through one new instruction, the latch."""
    latch = Instruction("nothing", position=header.position, next=header)
    for source in sources:
        redirect(source, lambda x: latch if x is header else x)
    header.loop = loop = Loop(header, latch)
    return loop


def _loops(first: Instruction) -> list[Loop]:
    loops = [_loop(header, sources) for header, sources in _back_edges(first).items()]
    before = _predecessors(reachable(first))
    for loop in loops:
        loop.members, pending = {loop.header, loop.latch}, [loop.latch]
        while pending:
            new = set(before[pending.pop()]) - loop.members
            loop.members |= new
            pending += new
    for loop in sorted(loops, key=lambda loop: len(loop.members)):
        for member in loop.members:
            member.loops.append(loop)
    return loops


def _predecessors(instructions: list[Instruction]) -> dict[Instruction, list[Instruction]]:
    before: dict[Instruction, list[Instruction]] = {x: [] for x in instructions}
    for instruction in instructions:
        for following in successors(instruction):
            before[following].append(instruction)
    return before


def _ordered(first: Instruction, loops: list[Loop]) -> list[Instruction]:
    """Each comes after all that lead to it, latches aside. A loop that is begun is finished first."""
    latches = {loop.latch for loop in loops}
    waiting = {
        x: sum(y not in latches for y in before) for x, before in _predecessors(reachable(first)).items()
    }
    ready, ordered, begun = [first], [], list[Loop]()
    while ready:
        inside = (x for x in reversed(ready) if not begun or x in begun[-1].members)
        ready.remove(instruction := next(inside, ready[-1]))
        ordered.append(instruction)
        if instruction.loop is not None:
            begun.append(instruction.loop)
        if instruction in latches:
            begun.pop()
            continue
        for following in reversed(successors(instruction)):
            waiting[following] -= 1
            if not waiting[following]:
                ready.append(following)
    return ordered


def _find_live(instructions: list[Instruction], always: frozenset[str]) -> None:
    is_changing = True
    while is_changing:
        is_changing = False
        for x in reversed(instructions):
            live = always.union(*(y.live for y in successors(x, handlers=False)))
            if x.op in ("store", "delete", "take") and x.argument not in always:
                live -= {x.argument}
            if _reads(x):
                live |= {x.argument}
            if x.handler is not None:
                live |= x.handler.start.live
            is_changing |= live != x.live
            x.live = live


def _reads(instruction: Instruction) -> bool:
    if instruction.op == "delete":  # it fails if there is no value, which only a handler could make use of
        return instruction.handler is not None and not instruction.handler.start.is_doomed
    if instruction.op == "take":
        restore = _restoring(instruction)
        return restore is None or instruction.argument in restore.next.live
    return instruction.op in _READS


def _restoring(take: Instruction) -> Instruction | None:
    """From 3.12 a comprehension puts aside the variables that it hides. This finds where one is put back."""
    at, has_looped = take.next, False
    while at is not None and not (has_looped and at.op == "store" and at.argument == take.argument):
        if at.order < take.order or (at.op == "branch" and (has_looped or at.argument != "exhausted")):
            return None
        if has_looped and at.loop is not None:
            return None
        has_looped |= at.op == "branch"
        at = at.jump if at.op == "branch" else at.next
    return at


@lru_cache(maxsize=4096)
def meeting_order(branch: Instruction) -> int:
    """The order of the first instruction that both sides of a branch reach, within one step of a loop."""
    if branch.op != "branch":
        return int(branch.next.order) if branch.next else branch.order + 1
    sides: dict[Instruction, set[bool]] = {branch.next: {False}, branch.jump: {True}}  # that reach each one
    while len(sides) > 1:
        first = min(sides, key=lambda x: x.order)
        if len(reached := sides.pop(first)) == 2:
            return first.order
        for following in (x for x in successors(first, handlers=False) if x.order > first.order):
            sides.setdefault(following, set()).update(reached)
    return max((x.order for x in sides), default=branch.order + 1)
