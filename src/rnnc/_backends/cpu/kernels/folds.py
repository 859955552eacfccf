"""Folding a formula over the depth of a reduction, for one vector of its results."""

from collections.abc import Iterator
from functools import reduce

from rnnc._backends.cpu.kernels.elements import Elements, KernelCode, at_index
from rnnc._backends.cpu.kernels.runs import end_pieces, vector_runs
from rnnc._backends.cpu.kernels.shuffles import lane_sums, registers_of, resized
from rnnc._backends.cpu.loops import ir
from rnnc._backends.cpu.loops.ir import Vector
from rnnc._backends.cpu.machine import Machine
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.types import DOUBLE, FLOAT
from rnnc._schedule.formulas import Read, Storing, views_of
from rnnc._schedule.sizes import nominal
from rnnc._schedule.steps import Reduction

UNROLLED_DEPTH = 9  # a fold this short is written out
_MOST_FLOAT_TERMS = 512  # in one lane of a sum; with more, its rounding would build up to 1e-5
_FLOAT_RUN = 32  # terms of a longer sum that are added up as floats, since widening each takes thrice as long


def needs_doubles(total: Reduction, lanes: int) -> bool:
    """Whether it is a sum of floats that may be long, even when shared among `lanes`."""
    is_short = dims.at_least(_MOST_FLOAT_TERMS * lanes, dims.product(total.depth))
    return total.function == "add" and total.formula.dtype == FLOAT and not is_short


def folded_in(function: str, register: ir.Register, value: Vector) -> ir.Set:
    dtype, lanes = register.dtype, register.lanes
    if value.dtype != dtype:
        value = ir.Compute("to_double", (value,), dtype, lanes)
    if function == "add" and dtype == FLOAT and isinstance(value, ir.Compute) and value.function == "mul":
        return ir.Set(register, ir.Compute("fma", (*value.operands, register), dtype, lanes))
    return ir.Set(register, ir.Compute(function, (register, value), dtype, lanes))


def generate_fold(
    code: KernelCode,
    total: Reduction,
    index: list[Dim],
    axis: int,
    lanes: int,
    width: int,
    together: bool,
    machine: Machine,
) -> Vector:
    rank = len(index)
    is_widened = needs_doubles(total, 1 if axis < rank else min(width, nominal(total.depth[axis - rank])))
    dtype = DOUBLE if is_widened else total.formula.dtype
    invariant: dict[ir.Load, Vector] = {}

    def fold_in(register: ir.Register, place: list[Dim]) -> None:
        elements = Elements(code, at_index(place, axis), register.lanes, loads=dict(invariant))
        code.add(folded_in(total.function, register, elements.value(total.formula)))

    def finished(result: Vector) -> Vector:
        return code.register(ir.Compute("to_float", (result,), FLOAT, result.lanes) if is_widened else result)

    def start(lanes: int) -> ir.Register:
        return code.register(ir.Number(total.neutral, dtype, lanes))

    if axis < rank:
        register = start(lanes)
        for view in views_of(total.formula) if isinstance(total.formula, Storing) else ():
            if all(stride == 0 for stride in view.strides[rank:]):  # LLVM moves no load past a store
                Elements(code, at_index(index, axis), lanes, loads=invariant).value(Read(view))
        *outer_sizes, size = total.depth
        if not is_widened or dims.at_least(UNROLLED_DEPTH, size):
            for inner in _unrolled_nest(code, list(total.depth)):
                fold_in(register, index + inner)
            return finished(register)
        for outer in code.nest([(0, count) for count in outer_sizes]):
            for first in code.loop(0, size, _FLOAT_RUN):
                part = code.register(ir.Number(total.neutral, FLOAT, lanes))
                for position in code.loop(first, code.let("stop", dims.minimum(first + _FLOAT_RUN, size))):
                    fold_in(part, [*index, *outer, position])
                code.add(folded_in(total.function, register, part))
        return finished(register)

    along = axis - rank
    size = total.depth[along]

    def partial_sums(place: list[Dim]) -> list[ir.Register]:
        """A register for each width of vector that the axis is taken in."""
        is_fixed = isinstance(size, int)
        rest = end_pieces(nominal(size) % width, machine) if is_fixed else [machine.lanes, 1]
        registers = {n: start(n) for n in [width] * (not is_fixed or nominal(size) >= width) + rest}
        for outer in code.nest([(0, count) for a, count in enumerate(total.depth) if a != along]):
            for position, run in vector_runs(code, (0, size // width), size, width, machine):
                fold_in(registers[run], [*place, *outer[:along], position, *outer[along:]])
        return list(registers.values())

    def combined(a: Vector, b: Vector) -> Vector:
        return ir.Compute(total.function, (a, b), dtype, a.lanes)

    def in_one_register(place: list[Dim]) -> Vector:
        return reduce(
            combined, (part for x in partial_sums(place) for part in registers_of(x, machine.lanes))
        )

    if not together:
        folded: list[Vector] = [ir.Fold(total.function, x) for x in partial_sums(index)]
        return finished(reduce(combined, folded))
    if lanes == 1:
        sums = [code.register(in_one_register(index))]
    else:  # neighbouring sums wait on the stack
        waiting = ir.Address(code.name("sums"), 0, dtype)
        code.add(ir.Point(waiting.pointer, lanes * machine.lanes))
        for lane in code.loop(0, lanes):
            code.add(
                ir.Store(waiting + lane * machine.lanes, in_one_register([*index[:-1], index[-1] + lane]))
            )
        sums = [
            code.register(ir.Load(waiting + lane * machine.lanes, machine.lanes)) for lane in range(lanes)
        ]
    # With a full set, a row's lanes are added in the same order wherever it lies among the others.
    return resized(lane_sums(code, sums + sums[-1:] * (machine.lanes - lanes)), lanes)


def _unrolled_nest(code: KernelCode, sizes: list[Dim]) -> Iterator[list[Dim]]:
    if not sizes:
        yield []
        return
    count = dims.product(sizes)
    short = isinstance(count, int) and count <= UNROLLED_DEPTH
    for outer in range(nominal(sizes[0])) if short else code.loop(0, sizes[0]):
        for inner in _unrolled_nest(code, sizes[1:]):
            yield [outer, *inner]
