"""Holding graphs to the limits."""

from collections.abc import Sequence

from rnnc._ir import dims, limits
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Graph, IllTypedError, Node, Op, expressions
from rnnc._ir.program import Program
from rnnc._ir.types import TensorType


def check_limits(program: Program) -> None:
    """Raises `LimitError` for a program that is past a limit at every size of its inputs."""
    for type in program.graph.input_types:
        check_type(type)
    for port, type in zip(program.outputs, program.graph.output_types):
        if dims.ROOM.symbols <= dims.symbols(*type.shape):
            raise IllTypedError(
                f"the size of {port.name!r} is the engine's own choice; cut it to a measured one"
            )
    _check_graph(program.graph, 0, limits.NODES)
    if (what := program.extents.overflow({})) is not None:
        raise limits.too_large(what)


def check_node(node: Node) -> None:
    check_results(node.op, [value.type for value in node.outputs])


def check_results(op: Op, types: Sequence[TensorType]) -> None:
    for type in types:
        check_type(type)
    for body in op.graphs:
        for y in body.output_types if body.measured else ():
            if not body.measured.isdisjoint(dims.symbols(*y.shape)):
                raise IllTypedError(
                    f"a loop or a branch gives {y}, whose size depends on data inside it; pad it to a limit"
                )


def check_type(type: TensorType) -> None:
    if len(type.shape) > limits.AXES:
        raise limits.too_many_axes(type.rank)
    for size in type.shape:
        check_size(size)


def check_size(size: Dim) -> None:
    if isinstance(size, Expr) and (size.parts > limits.SIZE_PARTS or size.depth > limits.SIZE_NESTING):
        raise limits.too_complex()


def _check_graph(graph: Graph, depth: int, room: int) -> int:
    """Gives the room for nodes that is left."""
    if depth > limits.NESTING:
        raise limits.too_deep()
    room -= len(graph.nodes)
    if room < 0:
        raise limits.too_many_nodes()
    for node in graph.nodes:
        check_node(node)
        for size in expressions(vars(node.op).values()):
            check_size(size)
        for body in node.op.graphs:
            room = _check_graph(body, depth + 1, room)
    return room
