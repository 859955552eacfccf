"""Turning a whole-sequence program into one that takes a chunk and its state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rnnc import _trace as t
from rnnc._analysis.axes import AxisChoice, Batch, find_batch, time_candidates
from rnnc._analysis.independence import Track, follow_rows, mentions, track_by_shape
from rnnc._errors import InputError, UnsupportedError
from rnnc._ir import dims
from rnnc._ir.binding import substituted
from rnnc._ir.dims import Expr
from rnnc._ir.facts import Facts
from rnnc._ir.graph import Graph, Guard, Value
from rnnc._ir.program import Branch, Port, Program, changes_an_object, padded_ports, returned_part
from rnnc._ir.types import TensorType
from rnnc._ops import Measure, Seed
from rnnc._streaming import along_time, counts
from rnnc._streaming.counts import ELAPSED
from rnnc._streaming.sides import Side, check_length, sides
from rnnc._streaming.step import Flow, Item, Pattern, SoFar, Step, refusal
from rnnc._streaming.streamed import Join, Streamed
from rnnc._streaming.walk import walk
from rnnc._trace import Tensor
from rnnc._trace.builder import Builder
from rnnc._trace.sizes import Sizes
from rnnc._trace.tensor import emit_all


def carried(program: Program, time_axis: AxisChoice, batch_axis: AxisChoice, rows: int | None) -> Streamed:
    """The results of the chunks, joined along time, are those of `program` on the joined chunks."""
    if changes_an_object(program.arguments, program.results):
        raise UnsupportedError(
            "the model changes an object among its arguments, and so keeps its state there; name that "
            "argument in state=, or call the engine itself on each chunk"
        )
    if padded := padded_ports(program.results):
        raise UnsupportedError(
            f"output {program.outputs[min(padded)].name!r} is part of a list whose length varies, which a "
            "stream cannot give a chunk at a time; return a tensor, or compile one step with state="
        )
    candidates, backward = time_candidates(program, time_axis)
    if len(candidates) == 1 and not backward:
        return _along(program, candidates[0], batch_axis, rows)
    found: list[Streamed] = []
    refusals: list[UnsupportedError] = []
    for time in candidates:
        try:
            found.append(_along(program, time, batch_axis, rows))
        except UnsupportedError as error:
            refusals.append(error)
    if len(found) > 1:
        raise InputError(
            f"the model can stream along each of {[x.time for x in found]}; choose with time_axis="
        )
    if found:
        return found[0]
    if backward and (not candidates or not _has_recurrence_along(program, candidates[0])):
        return _along(program, backward[0], batch_axis, rows)  # refuses, and names the layer
    raise refusals[0]


def _has_recurrence_along(program: Program, time: Expr) -> bool:
    lengths = [getattr(node.op, "length", 0) for node in program.graph.walk()]
    return time.symbols <= dims.symbols(*lengths)


def _along(program: Program, time: Expr, batch_axis: AxisChoice, rows: int | None) -> Streamed:
    """The program as it stands if that streams, and otherwise the first of its sides that does."""
    program = _with_one_time(program, time)
    try:
        return _stepped(Side(program), time, batch_axis)
    except UnsupportedError as error:
        failure = error
    batch = find_batch(program, batch_axis, range(len(program.inputs)), time).size
    for side in sides(program, time, batch, rows):
        try:
            return _stepped(side, time, batch_axis)
        except UnsupportedError as error:
            failure = error if side.is_usual else failure
    raise failure


def _stepped(side: Side, time: Expr, batch_axis: AxisChoice) -> Streamed:
    program, old = side.program, side.program.graph
    batch = find_batch(program, batch_axis, range(len(old.inputs)), time)
    needs = _untied(side, time)
    timed = [guard for guard in needs if time.symbols <= dims.symbols(guard.left - guard.right)]
    sizes = Sizes(trusting=True)
    sizes.reserve(*(node.op.size for node in old.nodes if isinstance(node.op, Measure)))
    with Builder(sizes).active() as builder:
        inputs = [builder.input(type) for type in old.input_types]
        phase = sizes.fresh("phase", 1)
        step = Step(time, batch.size, timed, phase)
        _check_guards(step)
        check_length(step, side.guards)
        arguments = [_argument(step, port, Tensor(value)) for port, value in zip(program.inputs, inputs)]
        items = walk(step, old, arguments, batch.inputs)
        found = follow_rows(old, batch.inputs, batch.size)
        tracks = [found.get(y) or track_by_shape(y.type.shape, batch.size) for y in old.outputs]
        results = [_result(step, *each) for each in zip(program.outputs, items, tracks)]
        outputs = [builder.adopt(y.value) for y in (*results, *(state.following for state in step.states))]
        graph = builder.finish([*inputs, *(state.stored.value for state in step.states)], outputs)
        rows = tuple(state.rows for state in step.states)
        if (
            None in rows
            and isinstance(batch.size, Expr)
            and (apart := _row_by_row(graph, old, batch, rows, found))
        ):
            graph, rows = apart, tuple(track or Track(0) for track in rows)
        clock = None
        if any(mentions(node.op, phase) for node in graph.nodes):
            clock = counts.clock_of(step.unsteady, next(iter(step.unsteady.values())))
            graph = replace(graph, inputs=(*graph.inputs, builder.input(TensorType(t.BOOL, (phase,)))))
    guards = tuple(guard for guard in needs if guard not in timed) + _bounds(graph, phase)
    names = [state.name for state in step.states]
    joins, stepped = tuple(map(_join, items, old.output_types)), _with_ports(program, graph, guards, names)
    return Streamed(stepped, batch.size, rows, time, clock, side.guards, joins)


def _untied(side: Side, time: Expr) -> list[Guard]:
    """The program's guards. One that ties the length to another size may do so only on another side."""
    facts, guards = Facts({}), []
    for guard in side.guards:
        facts = facts.assuming(*guard.key)
    for guard in side.program.guards:
        if side.guards and time.symbols < dims.symbols(guard.left - guard.right):
            guard = replace(guard, left=facts.simplified(guard.left), right=facts.simplified(guard.right))
            if guard.verdict:
                continue
        guards.append(guard)
    return guards


def _join(item: Item, type: TensorType) -> Join | None:
    if not isinstance(item, Flow | Pattern):
        return None
    size, inner = type.shape[item.track.axis], item.track.inner
    outer = (
        1 if inner is None or size == item.length * inner else dims.exact_quotient(size, item.length * inner)
    )
    return Join(item.track.axis, size if outer is None else outer)


def _with_one_time(program: Program, time: Expr) -> Program:
    """A loop that reads `other[t]` only needs `other` to be long enough. A stream cuts it like the rest."""
    longer = [dims.as_symbol(guard.left - guard.right + time) for guard in program.guards if not guard.exact]
    whole_axes = {dims.as_symbol(size) for x in program.graph.input_types for size in x.shape}
    values = {item.name: time for item in longer if item is not None and item in whole_axes}
    return substituted(program, values) if values else program


def _check_guards(step: Step) -> None:
    """A stream waits for the lengths that the model needs. A limit on the length holds for the stream too."""
    elapsed = step.horizon()
    allowed = step.allowed(elapsed)
    for guard in step.guards:
        others = (1, 2, 3, 1 << 10) if dims.symbols(guard.left - guard.right) != step.time.symbols else ()
        if len({step.satisfying(guard, elapsed, size).tobytes() for size in others}) > 1:
            raise refusal(f"it needs {guard} ({guard.reason}), which ties the total length to another size")
    if not allowed.any():
        raise refusal(f"no length fits, since it needs {', and '.join(map(str, step.guards))}")
    if not allowed[len(allowed) // 2 :].any():
        longest = int(elapsed[allowed].max())
        t.check_range(step.position(ELAPSED, after=True), 0, longest, "the stream's length")


def _bounds(graph: Graph, phase: Expr) -> tuple[Guard, ...]:
    """The guards on the clock's phase. They always hold, but are checked since native code relies on them."""
    outer = (graph.symbols | graph.measured) - dims.ROOM.symbols
    guards = (guard for node in graph.walk() for guard in node.op.guards(*node.input_types))
    guards = (guard for guard in guards if dims.symbols(guard.left, guard.right) <= outer)
    return tuple(
        {
            (x.left - x.right, x.exact): x for x in guards if phase.symbols <= dims.symbols(x.left - x.right)
        }.values()
    )


def _argument(step: Step, port: Port, x: Tensor) -> Item:
    axes = [axis for axis, size in enumerate(x.shape) if step.time.symbols <= dims.symbols(size)]
    if not axes:
        return x
    length = x.shape[axes[0]]
    if len(axes) > 1 or not isinstance(dims.exact_quotient(length, step.time), int):
        raise refusal(f"input {port.name!r} has shape {list(x.shape)}, which cannot be cut along {step.time}")
    return Flow(Track(axes[0]), length, step.count(length), None, None, x)


def _result(step: Step, port: Port, item: Item, rows: Track | None) -> Tensor:
    if isinstance(item, SoFar):
        if item.tensor.dtype != t.INT or item.needs == 1:
            return item.tensor
        # An integer has no NaN to show that a step is missing, and an argmax of NaNs gives 0.
        no_answer = int(np.iinfo(port.dtype).min) or -1  # -1 wraps to the largest unsigned number
        return step.if_long_enough(item, no_answer, rows)
    if not isinstance(item, Flow | Pattern):
        return item
    flow = along_time.as_flow(step, item)
    if flow.lookahead is not None:
        raise along_time.needs_future(flow.lookahead)
    ready = counts.least(flow.ready, step.frames_in(flow.length))
    if counts.at(ready, 0) != 0:  # the head leaves with the first chunk
        elapsed = counts.horizon(ready)[1:]
        ready = dims.minimum(ready, ELAPSED * int(np.ceil(counts.table(ready, elapsed) / elapsed).max()))
    return step.frames(flow, ready).chunk


def _row_by_row(
    graph: Graph, old: Graph, batch: Batch, rows: Sequence[Track | None], found: Mapping[Value, Track | None]
) -> Graph | None:
    """A loop over the rows, so that each has its own copy of state with no batch axis, such as a position."""
    taken = [*batch.inputs, *rows]
    given = [*(found.get(y) for y in old.outputs), *rows]
    placed = zip([*taken, *given], [*graph.input_types, *graph.output_types])
    if None in given[: len(old.outputs)] or any(x and y.shape[x.axis] != batch.size for x, y in placed):
        return None
    if any(isinstance(node.op, Measure | Seed) for node in graph.nodes):
        return None
    body = graph.substitute({str(batch.size): 1})
    with Builder(Sizes(trusting=True)).active() as builder:
        inputs, looped = [], {}
        for index, (type, track) in enumerate(zip(graph.input_types, taken)):
            gains_rows = track is None and index >= len(old.inputs)
            inputs.append(Tensor(builder.input(type.with_shape((batch.size,) * gains_rows + type.shape))))
            if track or gains_rows:
                looped[index] = t.moveaxis(inputs[-1], track.axis if track else 0, 0)

        def one_row(_: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            arguments = dict(enumerate(inputs)) | dict(zip(looped, items))
            values = {x: t.reshape(arguments[i], x.type.shape) for i, x in enumerate(body.inputs)}
            for node in body.nodes:
                with t.layer(node.source):
                    values.update(zip(node.outputs, emit_all(node.op, *(values[x] for x in node.inputs))))
            return [], [t.squeeze(values[y], x.axis) if x else values[y] for y, x in zip(body.outputs, given)]

        _, stacks = t.scan(one_row, [], list(looped.values()))
        outputs = [t.moveaxis(y, 0, track.axis if track else 0) for y, track in zip(stacks, given)]
        return builder.finish([x.value for x in inputs], [builder.adopt(y.value) for y in outputs])


def _with_ports(program: Program, graph: Graph, guards: tuple[Guard, ...], names: Sequence[str]) -> Program:
    """State is taken after the model's own inputs, and given after its outputs."""
    used = {port.name for port in (*program.inputs, *program.outputs)} | set(map(str, program.arguments.keys))

    def port(stem: str, type: TensorType) -> Port:
        name = next(x for n in range(len(used) + 1) if (x := f"{stem}_{n + 1}" if n else stem) not in used)
        used.add(name)
        return Port(name, type.dtype.value)

    first_input, first_output = len(program.inputs), len(program.outputs)
    inputs = [port(*pair) for pair in zip([*names, "phase"], graph.input_types[first_input:])]
    outputs = [port(f"{x.name}.next", type) for x, type in zip(inputs, graph.output_types[first_output:])]
    arguments = Branch(
        "dict",
        (*program.arguments.children, *range(first_input, len(graph.inputs))),
        (*program.arguments.keys, *(x.name for x in inputs)),
        program.arguments.required,
    )
    return replace(
        program,
        graph=graph,
        guards=guards,
        inputs=(*program.inputs, *inputs),
        outputs=(*program.outputs, *outputs),
        arguments=arguments,
        results=Branch("tuple", (returned_part(program.results), *range(first_output, len(graph.outputs)))),
        state=tuple((x.name, y.name) for x, y in zip(inputs, outputs)),
    )
