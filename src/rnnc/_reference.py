"""The float64 interpreter: the oracle for passes and kernels. Engines use it for empty inputs alone."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rnnc._host import memory
from rnnc._ir import dims, room
from rnnc._ir.binding import bind_sizes, check_guards, evaluated
from rnnc._ir.dims import Shape
from rnnc._ir.extents import Extents
from rnnc._ir.graph import Graph, Guard, Node
from rnnc._ir.program import Program
from rnnc._ir.types import Array
from rnnc._ops import Check, Measure

T = TypeVar("T")


class Interpreter:
    def __init__(self, sizes: dict[str, int], guards: Sequence[Guard] = ()) -> None:
        self.sizes = sizes
        self.guards = guards

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return evaluated(shape, self.sizes)

    def run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        arrays = dict(zip(graph.inputs, map(_widened, arguments)))
        for node in graph.nodes:
            operands = [arrays[value] for value in node.inputs]
            if isinstance(node.op, Check):
                for found in node.op.offenders(self, operands[0]):
                    raise node.op.error(int(found), self.sizes, node.source)
            arrays.update(zip(node.outputs, map(_widened, self.evaluate(node, operands))))
            if isinstance(node.op, Measure):
                check_guards(self.guards, self.sizes)
        return [arrays[value] for value in graph.outputs]

    def evaluate(self, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        return node.op.evaluate(self, *operands)


def interpret(program: Program, *inputs: ArrayLike) -> list[Array]:
    """The outputs for one array per input port. Floats come back as float64, integers as int64."""
    arrays = [
        np.asarray(x, type.dtype.numpy) for x, type in zip(inputs, program.graph.input_types, strict=True)
    ]
    sizes = bind_sizes(program, [array.shape for array in arrays])
    check_guards(program.guards, sizes)
    return with_room(
        program.graph, sizes, lambda given: Interpreter(given, program.guards).run(program.graph, arrays)
    )


def with_room(graph: Graph, sizes: dict[str, int], run: Callable[[dict[str, int]], T]) -> T:
    """`run` on a copy of the inputs' sizes, with a value for `dims.ROOM` that is enough for the graph."""
    if not dims.ROOM.symbols <= graph.symbols:
        return run(copy(sizes))

    def grown(_: int, shortage: room.OutOfRoomError) -> int:
        # A reference works in float64, and may copy.
        needed = 16 * Extents(graph, ()).elements(room.among(sizes, shortage.room))
        if shortage.room > room.MOST or needed > room.SHARE * memory.available_bytes():
            raise shortage.refusal() from None
        return shortage.room

    return room.retried(room.first_room(sizes), lambda size: run(room.among(sizes, size)), grown)[0]


def _widened(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype == np.float32 else array
