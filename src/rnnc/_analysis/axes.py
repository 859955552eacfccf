"""Finding the time axis and the batch axis of a program."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeAlias

from rnnc._analysis.independence import Track, follow_rows, track_by_shape
from rnnc._errors import InputError, UnsupportedError
from rnnc._ir import dims
from rnnc._ir.binding import substituted
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Graph, Node, Op
from rnnc._ir.program import Program
from rnnc._ops import Composite, Cond, Iota, Scan, Window

# A position among the first input's axes, the name of a size in `engine.inputs`, or {input: position}.
AxisChoice: TypeAlias = int | str | Mapping[str, int] | None

_FIXED = (
    'Compile the model with a dynamic time axis, as in shapes={"x": ("batch", "time", 40)}, '
    "or wire its state with state="
)


@dataclass(frozen=True)
class Batch:
    size: Dim
    inputs: tuple[Track | None, ...]  # where it lies in each input


def varying_sizes(graph: Graph) -> list[Expr]:
    """The symbols that are whole axes of the inputs, in order."""
    every = (size for type in graph.input_types for size in type.shape)
    return list(dict.fromkeys(size for size in every if isinstance(size, Expr) and dims.as_symbol(size)))


def walked_sizes(graph: Graph, *kinds: type[Op], nodes: Iterable[Node] | None = None) -> list[Expr]:
    """The varying sizes that recurrences (`Scan`), windows (`Window`) or counters (`Iota`) run along."""
    lengths = []
    for node in graph.walk() if nodes is None else nodes:
        match node.op if isinstance(node.op, kinds) else None:
            case Iota(count=length):
                lengths.append(length)
            case Scan(length=length, carries=carries) if carries:
                lengths.append(length)
            case Window(axis=axis):
                lengths.append(node.input_types[0].shape[axis])
    return [size for size in varying_sizes(graph) if size.symbols <= dims.symbols(*lengths)]


def time_candidates(program: Program, choice: AxisChoice) -> tuple[list[Expr], list[Expr]]:
    """The sizes that a stream may run along, and those that recurrences run backwards along."""
    graph = program.graph
    if choice is not None:
        sizes = _chosen_sizes(program, choice, "time_axis")
        if any(isinstance(size, int) for size in sizes):
            raise UnsupportedError(
                f"time_axis={choice!r} has a fixed size, so it cannot be streamed. {_FIXED}"
            )
        if len(found := dims.symbols(*sizes)) > 1:
            raise InputError(
                f"time_axis={choice!r} names the different sizes {sizes}; unite them with shapes="
            )
        return [dims.from_atom(item) for item in found], []
    nodes = list(_outside_loops(graph))
    scans = [node for node in nodes if isinstance(node.op, Scan)]
    backward = walked_sizes(graph, Scan, nodes=(x for x in scans if isinstance(x.op, Scan) and x.op.reverse))
    forward = [size for size in walked_sizes(graph, Scan, nodes=scans) if size not in backward]
    if len(forward) > 1:
        raise InputError(f"recurrences run along each of {forward}; say which is time with time_axis=")
    named = [size for size in varying_sizes(graph) if str(size) == "time"]
    others = [size for size in walked_sizes(graph, Window, nodes=nodes) or named if size not in backward]
    if forward or others or backward:
        return forward or others, backward
    if scans:
        lengths = {node.op.length for node in scans if isinstance(node.op, Scan)}
        causes = (
            cause
            for port, type in zip(program.inputs, graph.input_types)
            for cause, size in zip(port.fixed_by or (), (n for n in type.shape if isinstance(n, int)))
            if cause and size in lengths
        )
        remedy = next((f"The size is fixed by {cause}; change the model there" for cause in causes), _FIXED)
        raise UnsupportedError(
            f"layer {scans[0].source!r} runs along an axis of fixed size, so there is no time axis. {remedy}"
        )
    raise InputError(
        "no recurrence or convolution runs along an axis of the inputs. Name the time axis with time_axis=; "
        "or, if the model takes and returns its state, compile it with state="
    )


def find_batch(program: Program, choice: AxisChoice, visible: Sequence[int], time: Expr | None) -> Batch:
    """For a stream, the likeliest axis along which nothing mixes. A model with none has a batch of 1.

    The inputs that are not `visible` hold the stream's state. With no `time`, a call takes one step.
    """
    types = program.graph.input_types
    timed = frozenset() if time is None else time.symbols
    if choice is not None:
        chosen = _chosen_axes(program, choice, "batch_axis", visible)
        sizes = {types[index].shape[axis] for index, axis in chosen.items()}
        if len(sizes) > 1 or timed & dims.symbols(*sizes) or not all(map(_is_plain, sizes)):
            found = ", ".join(sorted(map(str, sizes)))
            raise InputError(f"batch_axis={choice!r} has size {found}; it must be one size, and not time")
        return _batch(program, sizes.pop(), chosen)
    leads = [index for index in visible if timed <= dims.symbols(*types[index].shape)]
    state = [size for index, x in enumerate(types) if index not in visible for size in x.shape]
    shared = [size for size in state if isinstance(size, Expr)] if time is None else []
    options = [x for x in _batch_candidates(program, leads[:1]) if not timed & dims.symbols(x.size)]
    if time is None:  # a step's frame axis is often 1 too, so an axis that the state shares comes first
        options.sort(key=lambda x: (not _is_named_batch(x.size), x.size not in shared, x.size == 1))
    for option in options:
        is_certain = option.size == 1 or _is_named_batch(option.size) or option.size in shared
        if is_certain or _keeps_rows_apart(program, option):
            return option
    return next((x for x in options if isinstance(x.size, Expr)), Batch(1, (None,) * len(types)))


def padded_axes(
    program: Program, time_axis: AxisChoice, batch_axis: AxisChoice, lengths: int | None
) -> tuple[Program, Expr | None, list[Expr]]:
    """For joining sequences into batches: the size that counts them, if it varies, and those of their steps.

    `lengths` is the position of that input. In the program that is returned, it has one entry for each row.
    """
    graph = program.graph
    others = [index for index in range(len(graph.inputs)) if index != lengths]
    own = () if lengths is None else graph.input_types[lengths].shape
    if batch_axis is not None:
        batch: Expr | None = _chosen_symbol(program, batch_axis, "batch_axis")
    else:
        axes = (size for index in others for size in graph.inputs[index].type.shape if isinstance(size, Expr))
        sizes = sorted(filter(_is_plain, axes), key=lambda size: not _is_named_batch(size))
        likely = (x for x in sizes if _is_named_batch(x) or x not in walked_sizes(graph, Scan, Window))
        batch = next(chain((size for size in sizes if size in own), likely), None)
    # A model that never sets its lengths against its rows has another size for them.
    counts, elsewhere = (
        dims.symbols(*own),
        dims.symbols(*chain(*(graph.inputs[i].type.shape for i in others))),
    )
    if batch is not None and len(counts) == 1 and not counts <= elsewhere:
        program = substituted(program, {item.name: batch for item in counts})
    if time_axis is not None:
        if (time := _chosen_symbol(program, time_axis, "time_axis")) == batch:
            raise InputError(f"time_axis={time_axis!r} is the batch axis; name another, or give batch_axis=")
        return program, batch, [time]
    times = [size for size in varying_sizes(program.graph) if size != batch]
    for kind in (Scan, Iota) if len(times) > 1 else ():
        if walked := [size for size in walked_sizes(program.graph, kind) if size != batch]:
            return program, batch, walked
    return program, batch, times


def _batch_candidates(program: Program, inputs: Sequence[int]) -> list[Batch]:
    """The axes of these inputs that could count rows: one named "batch", and then the rest in order."""
    options = [
        _batch(program, size, {index: axis})
        for index in inputs
        for axis, size in enumerate(program.graph.input_types[index].shape)
        if _is_plain(size)
    ]
    return sorted(options, key=lambda option: not _is_named_batch(option.size))


def _chosen_axes(program: Program, choice: AxisChoice, option: str, visible: Sequence[int]) -> dict[int, int]:
    """For each input that `choice` names, the position of the axis."""
    shapes = {index: program.graph.input_types[index].shape for index in visible}
    names = {program.inputs[index].name: index for index in visible}
    found: dict[int, int] = {}
    try:
        if isinstance(choice, str):
            texts = {index: list(map(str, shape)) for index, shape in shapes.items()}
            found = {index: text.index(choice) for index, text in texts.items() if choice in text}
        elif isinstance(choice, Mapping):
            found = {names[key]: range(len(shapes[names[key]]))[axis] for key, axis in choice.items()}
        elif choice is not None and not isinstance(choice, bool):
            found = {visible[0]: range(len(shapes[visible[0]]))[operator.index(choice)]}
    except (KeyError, IndexError, TypeError):
        pass
    if not found:
        listed = ", ".join(f"{name}{list(shapes[index])}" for name, index in names.items())
        raise InputError(
            f"{option}={choice!r} names no axis of {listed or 'any input'}; give a position in the first "
            "input, the name of a size, or {input: position}"
        )
    return found


def _chosen_sizes(program: Program, choice: AxisChoice, option: str) -> list[Dim]:
    types = program.graph.input_types
    chosen = _chosen_axes(program, choice, option, range(len(types)))
    return list(dict.fromkeys(types[index].shape[axis] for index, axis in chosen.items()))


def _chosen_symbol(program: Program, choice: AxisChoice, option: str) -> Expr:
    size, *others = sizes = _chosen_sizes(program, choice, option)
    if others or not isinstance(size, Expr) or not _is_plain(size):
        raise InputError(
            f"{option}={choice!r} has size {', '.join(map(str, sizes))}, but must be one size that may vary; "
            "name another axis, or compile the model with shapes="
        )
    return size


def _is_named_batch(size: Dim) -> bool:
    return str(size) == "batch"


def _is_plain(size: Dim) -> bool:
    return isinstance(size, int) or dims.as_symbol(size) is not None


def _batch(program: Program, size: Dim, axes: Mapping[int, int]) -> Batch:
    tracks = (
        Track(axes[index]) if index in axes and size != 1 else track_by_shape(x.shape, size)
        for index, x in enumerate(program.graph.input_types)
    )
    return Batch(size, tuple(tracks))


def _keeps_rows_apart(program: Program, batch: Batch) -> bool:
    found = follow_rows(program.graph, batch.inputs, batch.size)
    return all(y in found for y in program.graph.outputs)


def _outside_loops(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.op.graphs if isinstance(node.op, Composite | Cond) else ():
            yield from _outside_loops(body)
