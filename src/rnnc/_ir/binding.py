"""Giving symbols their values from the shapes of a call's inputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rnnc._errors import InputError
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Shape
from rnnc._ir.graph import Guard
from rnnc._ir.program import Port, Program


def bind_sizes(
    program: Program, shapes: Sequence[tuple[int, ...]], may_be_empty: bool = False
) -> dict[str, int]:
    """The value of every input symbol. Raises `InputError` for a rank or size that does not fit."""
    sizes: dict[str, int] = {}
    origins: dict[str, str] = {}
    inputs = list(zip(program.inputs, program.graph.input_types, shapes))
    for port, type, shape in inputs:
        if len(shape) != type.rank:
            raise InputError(
                f"input {port.name!r} has {len(shape)} axes, shape {list(shape)}; "
                f"the model takes {type.rank}, shape {list(type.shape)}"
            )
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
                why = "".join(
                    f", {s.name} is {sizes[s.name]} by {origins[s.name]}" for s in dims.symbols(dim)
                )
                if reason := _fixed_by(port, type.shape, axis):
                    why = f"; {reason}"
                raise InputError(
                    f"input {port.name!r} has shape {list(shape)}, but axis {axis} must have size {wanted} "
                    f"(the model takes {list(type.shape)}{why})"
                )
    if (what := program.extents.overflow(sizes)) is not None:
        given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        raise InputError(
            f"with {given}, {what} is too large for any memory; pass fewer rows or steps at once"
        )
    return sizes


def _fixed_by(port: Port, shape: Shape, axis: int) -> str | None:
    """The port's reasons go by the axes that are numbers, so they still fit once a batch axis is dropped."""
    numbered, reasons = [place for place, size in enumerate(shape) if isinstance(size, int)], port.fixed_by
    return dict(zip(numbered, reasons)).get(axis) if reasons and len(reasons) == len(numbered) else None


def evaluated(shape: Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(dims.evaluate(size, sizes) for size in shape)


def substituted(program: Program, values: Mapping[str, Dim]) -> Program:
    """The program with other sizes in place of some symbols."""
    guards = (
        replace(guard, left=dims.substitute(guard.left, values), right=dims.substitute(guard.right, values))
        for guard in program.guards
    )
    return replace(program, graph=program.graph.substitute(values), guards=tuple(guards))


def check_guards(guards: Iterable[Guard], sizes: Mapping[str, int]) -> None:
    """Raises `InputError` for the first guard that fails, of those whose symbols all have values."""
    for guard in guards:
        names = sorted(item.name for item in dims.symbols(guard.left, guard.right))
        if all(name in sizes for name in names) and not guard.holds(sizes):
            given = ", ".join(f"{name} = {sizes[name]}" for name in names)
            raise InputError(f"the model cannot run with {given}: it needs {guard} ({guard.reason})")
