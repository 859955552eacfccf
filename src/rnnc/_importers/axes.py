"""Holding an imported program to what `shapes=` asked of its axes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rnnc._errors import UnsupportedError
from rnnc._importers.signature import Axis
from rnnc._ir import dims
from rnnc._ir.binding import broken_guard, nearest_sizes, substituted
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Guard
from rnnc._ir.program import Program
from rnnc._trace.tracing import FixedAxes


def with_axes_settled(program: Program, shapes: Mapping[str, Sequence[Axis]], fixed: FixedAxes) -> Program:
    """Gives each port the reasons for its fixed axes, and refuses a named axis that has only one size."""
    reasons = [fixed.reasons(value) for value in program.graph.inputs]
    examples = [fixed.example_shape(value) for value in program.graph.inputs]
    program = _with_sizes_given(program, shapes)
    ports = []
    for port, type, why, example in zip(program.inputs, program.graph.input_types, reasons, examples):
        for axis, (label, dim) in enumerate(zip(shapes.get(port.name, ()), type.shape)):
            if isinstance(label, str) and (only := _only_size(dim, example[axis], program.guards)):
                size, cause = only
                raise UnsupportedError(
                    f"axis {axis} of input {port.name!r} is named {label!r}, but the model works only where "
                    f"it is {size} ({cause or why[axis] or 'an axis of a given size must match it'}); "
                    f"give {size} for it in shapes=, or change the model there"
                )
        notes = tuple(text for text, dim in zip(why, type.shape) if isinstance(dim, int))
        ports.append(replace(port, fixed_by=notes) if any(notes) else port)
    axes = (pair for x, example in zip(program.graph.input_types, examples) for pair in zip(x.shape, example))
    sizes = {str(dim): size for dim, size in axes if size and dims.as_symbol(dim)}
    return replace(program, inputs=tuple(ports), example_sizes=tuple(sizes.items()))


def _with_sizes_given(program: Program, shapes: Mapping[str, Sequence[Axis]]) -> Program:
    """A size that overrules the file's was traced as a symbol, to let the old one show in the graph."""
    given = [
        Guard(dim, size, True, f"shapes= gives this size to an axis of {port.name!r}")
        for port, type in zip(program.inputs, program.graph.input_types)
        for size, dim in zip(shapes.get(port.name, ()), type.shape)
        if isinstance(size, int) and not isinstance(dim, int)
    ]
    if not given:
        return program
    values = {str(guard.left): guard.right for guard in given if dims.as_symbol(guard.left)}
    program = substituted(replace(program, guards=(*program.guards, *given)), values)
    open_guards = (x for x in program.guards if dims.symbols(x.left, x.right) or not x.holds({}))
    return replace(program, guards=tuple(open_guards))


def _only_size(dim: Dim, example: int | None, guards: Sequence[Guard]) -> tuple[int, str] | None:
    """The axis's size if it can have no other, with the reasons of the guards that see to that."""
    if isinstance(dim, int):
        return dim, ""
    if (symbol := dims.as_symbol(dim)) is None:  # a formula of other axes
        parts = {x.name: _only_size(dims.from_atom(x), None, guards) for x in dims.symbols(dim)}
        sizes = {name: part[0] for name, part in parts.items() if part}
        causes = "; ".join(sorted(part[1] for part in parts.values() if part))
        return (dims.evaluate(dim, sizes), causes) if len(sizes) == len(parts) else None
    name = symbol.name
    own = [guard for guard in guards if dims.symbols(guard.left, guard.right) == {symbol}]
    size = example or next(iter(nearest_sizes(own, {name: 0}, symbol)), None)
    if size is None or nearest_sizes(own, {name: size}, symbol):
        return None
    if not all(broken_guard(own, {name: far}) for far in (2 * size, 1 << 30)):
        return None
    bounds = (broken_guard(own, {name: other}) for other in (size - 1, size + 1) if other > 0)
    return size, "; ".join(dict.fromkeys(guard.reason for guard in bounds if guard))
