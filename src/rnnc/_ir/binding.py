"""Giving symbols their values from the shapes of a call's inputs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from rnnc._errors import InputError
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Shape, Symbol
from rnnc._ir.graph import Guard
from rnnc._ir.program import Port, Program
from rnnc._ir.wording import filled_in, or_swap, with_other_rank

_NEAR = 4096  # how far from a refused size one that fits is sought


class BoundSizes(dict[str, int]):
    """The value of each symbol, and for refusals the axis that gave it."""

    origins: dict[str, str]


def bind_sizes(
    program: Program, shapes: Sequence[tuple[int, ...]], may_be_empty: bool = False
) -> dict[str, int]:
    """The value of every input symbol. Raises `InputError` for a rank or size that does not fit."""
    sizes = BoundSizes()
    origins = sizes.origins = {}
    inputs = list(zip(program.inputs, program.graph.input_types, shapes))
    for port, type, shape in inputs:
        check_rank(_described(port), shape, type.shape)
        for axis, (dim, size) in enumerate(zip(type.shape, shape)):
            if (found := dims.as_symbol(dim)) and found.name not in sizes:
                if size < found.low and not (may_be_empty and size == 0):
                    raise InputError(
                        f"input {port.name!r} has shape {list(shape)}, "
                        f"but axis {axis} ({found.name}) must have size {found.low} or more"
                    )
                sizes[found.name], origins[found.name] = size, f"axis {axis} of {port.name!r}"
    for port, type, shape in inputs:
        for axis, (dim, size) in enumerate(zip(type.shape, shape)):
            if (wanted := dims.evaluate(dim, sizes)) != size:
                why, advice = "", ""
                if symbols := dims.symbols(dim):
                    why, advice = f", with {_given(symbols, sizes)}", "make the two agree"
                elif reason := _fixed_by(port, type.shape, axis):
                    cause, _, advice = reason.partition("; ")
                    why = f"; {cause}"
                remedy = or_swap(advice, shape, type.shape) or f"pass shape {[*evaluated(type.shape, sizes)]}"
                raise InputError(
                    f"{_described(port)} has shape {list(shape)}, but axis {axis} must have size {wanted} "
                    f"(the model takes {list(type.shape)}{why}); {remedy}"
                )
    if (what := program.extents.overflow(sizes)) is not None:
        given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        raise InputError(
            f"with {given}, {what} is too large for any memory; pass fewer rows or steps at once"
        )
    return sizes


def _described(port: Port) -> str:
    return f"input {port.name!r}" + (", with an axis added for its two parts," if port.is_complex else "")


def check_rank(what: str, shape: Sequence[int], wanted: Sequence[object], taker: str = "the model") -> None:
    if len(shape) != len(wanted):
        axes = "axis" if len(shape) == 1 else "axes"
        sizes = ", ".join("?" if size is None else str(size) for size in wanted)
        raise InputError(
            f"{what} has {len(shape)} {axes}, shape {list(shape)}, but {taker} takes {len(wanted)}, "
            f"shape [{sizes}]; {with_other_rank(shape, wanted)}"
        )


def _fixed_by(port: Port, shape: Shape, axis: int) -> str | None:
    """The port's reasons go by the axes that are numbers, so they still fit once a batch axis is dropped."""
    numbered, reasons = [place for place, size in enumerate(shape) if isinstance(size, int)], port.fixed_by
    return dict(zip(numbered, reasons)).get(axis) if reasons and len(reasons) == len(numbered) else None


def evaluated(shape: Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([size if type(size) is int else dims.evaluate(size, sizes) for size in shape])


def substituted(program: Program, values: Mapping[str, Dim]) -> Program:
    """The program with other sizes in place of some symbols."""
    guards = tuple(_substituted(guard, values) for guard in program.guards)
    return replace(program, graph=program.graph.substitute(values), guards=guards)


def _substituted(guard: Guard, values: Mapping[str, Dim]) -> Guard:
    return replace(
        guard, left=dims.substitute(guard.left, values), right=dims.substitute(guard.right, values)
    )


def broken_guard(guards: Iterable[Guard], sizes: Mapping[str, int]) -> Guard | None:
    """The first guard that fails, of those whose symbols all have values."""
    for guard in guards:
        if all(item.name in sizes for item in dims.symbols(guard.left, guard.right)) and not guard.holds(
            sizes
        ):
            return guard
    return None


def nearest_sizes(guards: Iterable[Guard], sizes: Mapping[str, int], symbol: Symbol) -> list[int]:
    """The next size below and the next above that the guards allow a symbol, while the others keep theirs."""
    own = [guard for guard in guards if symbol in dims.symbols(guard.left, guard.right)]
    size = sizes[symbol.name]
    sides = range(size - 1, max(size - _NEAR, 0), -1), range(size + 1, size + _NEAR)
    fitting = ((n for n in side if not broken_guard(own, {**sizes, symbol.name: n})) for side in sides)
    return [n for side in fitting for n in islice(side, 1)]


def check_guards(guards: Sequence[Guard], sizes: Mapping[str, int]) -> None:
    """Raises `InputError` for `broken_guard`, with the layer and the cause, and sizes that would do."""
    if (guard := broken_guard(guards, sizes)) is None:
        return
    symbols = sorted(dims.symbols(guard.left, guard.right), key=str)
    layer, cause, advice = re.findall(r"(?s)(?:([^`]*?): )?(.*?)(; .*)?$", guard.reason)[0]
    need = str(guard)
    for symbol in symbols:  # speak of one size that can mend it, with the others as they were given
        if near := " or ".join(map(str, nearest_sizes(guards, sizes, symbol))):
            others = {name: size for name, size in sizes.items() if name != symbol.name}
            need = str(_substituted(guard, others))
            need += "" if need.endswith(f" {near}") else f", such as {near}"
            break
    raise InputError(
        f"this engine cannot take {_given(symbols, sizes) or 'any input'}, because "
        f"{layer and f'in {layer}, '}{filled_in(cause, sizes)}. It needs {need}{advice}"
    )


def _given(symbols: Iterable[Symbol], sizes: Mapping[str, int]) -> str:
    origins = sizes.origins if isinstance(sizes, BoundSizes) else {}
    names = sorted(item.name for item in symbols)
    return ", ".join(f"{x} = {sizes[x]}" + (f" ({origins[x]})" if x in origins else "") for x in names)
