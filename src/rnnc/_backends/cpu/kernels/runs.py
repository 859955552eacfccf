"""Cutting the axes of a nest into the shares of threads, and into vectors."""

from collections.abc import Iterator

from rnnc._backends.cpu.kernels.elements import KernelCode
from rnnc._backends.cpu.loops import ir
from rnnc._backends.cpu.loops.ir import PART, PARTS
from rnnc._backends.cpu.machine import Machine
from rnnc._ir import dims
from rnnc._ir.dims import Dim


def shared_ranges(code: KernelCode, counts: list[Dim], shares: bool) -> tuple[list[tuple[Dim, Dim]], Dim]:
    """This part's range on each axis, and whether the odd end of the last axis falls to it.

    The first axis that splits fairly evenly is split, or else the last. Products split their rows alike,
    so a thread tends to read what it wrote itself.
    """
    if not shares:
        return [(0, count) for count in counts], 1
    ranges = []
    open_: Dim = 1
    chosen: Dim = 0
    for index, count in enumerate(counts):
        even = ir.is_equal(count % PARTS, 0)
        long_enough = 1 if index == len(counts) - 1 else dims.minimum(count // (4 * PARTS) + even, 1)
        chosen = code.let("split", open_ * long_enough)
        open_ = code.let("open", open_ - chosen)
        ranges.append(code.share(count, code.let("ways", 1 + chosen * (PARTS - 1), 1), chosen * PART))
    return ranges, 1 - chosen * PART


def vector_runs(
    code: KernelCode, whole: tuple[Dim, Dim], size: Dim, width: int, machine: Machine, ends_here: Dim = 1
) -> Iterator[tuple[Dim, int]]:
    """(position, lanes) for the vectors `whole` of an axis, and then for its odd end."""
    for count in code.loop(*whole):
        yield count * width, width
    done = size // width * width
    if size - done == 0:
        return
    for _ in code.when(ends_here):
        if isinstance(size, int) and isinstance(done, int):
            for piece in end_pieces(size - done, machine):
                yield done, piece
                done += piece
            continue
        if width > machine.lanes and size % machine.lanes != size - done:
            start, done = code.let("end", done), size // machine.lanes * machine.lanes
            for position in code.loop(start, code.let("end", done), machine.lanes):
                yield position, machine.lanes
        for position in code.loop(done, size):
            yield position, 1


def end_pieces(size: int, machine: Machine) -> list[int]:
    """LLVM takes a vector round a loop one lane at a time, unless it fits a register or is a power of two."""
    powers = [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]
    return [*(n for n in powers if n >= machine.lanes), *filter(None, [size % machine.lanes])]
