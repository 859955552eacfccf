"""Models that take and return their own state."""

from rnnc._analysis.axes import AxisChoice, find_batch
from rnnc._analysis.independence import follow_rows, track_by_shape
from rnnc._ir.program import Program
from rnnc._streaming.streamed import Streamed


def wired(program: Program, batch_axis: AxisChoice) -> Streamed:
    """Finds the batch axis of each state that `program.state` names."""
    graph, fed = program.graph, dict(program.state)
    visible = [index for index, port in enumerate(program.inputs) if port.name not in fed]
    batch = find_batch(program, batch_axis, visible, None)
    if batch.size == 1:
        return Streamed(program, 1, (None,) * len(fed))
    found = follow_rows(graph, batch.inputs, batch.size)
    inputs = {port.name: value for port, value in zip(program.inputs, graph.inputs)}
    outputs = {port.name: value for port, value in zip(program.outputs, graph.outputs)}
    rows = (
        found.get(outputs[giver]) or track_by_shape(inputs[taker].type.shape, batch.size)
        for taker, giver in program.state
    )
    return Streamed(program, batch.size, tuple(rows))
