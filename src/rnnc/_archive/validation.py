"""Checks on a file for what code generation assumes beyond the type rules. Importers ensure it themselves."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rnnc._analysis.draws import samples
from rnnc._archive.guarding import with_every_guard
from rnnc._archive.schema import require
from rnnc._archive.trees import check_trees
from rnnc._ir import dims, room
from rnnc._ir.checking import check_limits
from rnnc._ir.graph import Graph, expressions
from rnnc._ir.program import Port, Program
from rnnc._ir.state import check_state
from rnnc._ir.types import BOOL, DType, TensorType
from rnnc._ops import Measure, Pad

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_PORT_TYPES = {"bool", "float32", "float64", *_INTEGERS}


def validated(program: Program) -> Program:
    """The program with every guard that its ops need, whether or not the file lists it."""
    graph = program.graph
    _check_ports(program.inputs, graph.input_types)
    _check_ports(program.outputs, graph.output_types)
    check_trees(program)
    check_state(program)
    require(len(dict(program.state)) == len(program.state), "an input is fed back twice")
    require(all(0 < size < 1 << 31 for _, size in program.example_sizes or ()), "an example's size is absurd")
    whole_axes = (dims.as_symbol(size) for x in graph.input_types for size in x.shape)
    bound = {item.name for item in whole_axes if item is not None}
    require(room.NAME not in bound, "an input has the size that the engine chooses")
    _check_graph(graph, bound | {room.NAME})
    bound |= {item.name for item in graph.measured}
    _check_bound([(guard.left, guard.right) for guard in program.guards], bound)
    program = with_every_guard(program)
    check_limits(program)
    return program


def _check_ports(ports: Sequence[Port], types: Sequence[TensorType]) -> None:
    require(len({port.name for port in ports}) == len(ports) == len(types), "each port needs its own name")
    for port, type in zip(ports, types):
        fits = port.dtype in _PORT_TYPES and DType.of(port.dtype) == type.dtype
        require(fits, f"{port.name!r} is declared {port.dtype!r} but is {type}")
        has_pairs = type.dtype.is_float and type.shape[-1:] == (2,)
        require(has_pairs or not port.is_complex, f"{port.name!r} is declared complex but is {type}")
        axes, rank = port.squeezed or (), type.rank - bool(port.is_complex)
        require(len(set(axes) & set(range(rank))) == len(axes), f"{port.name!r} lacks an axis of {axes}")


def _check_graph(graph: Graph, bound: set[str]) -> None:
    bound = set(bound)  # what a graph measures is lost at its end
    _check_bound([x.shape for x in graph.input_types], bound)
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Measure):
            require(str(op.size) not in bound, f"the size {op.size} is defined twice")
            _check_bound([op.limit], bound)
            bound.add(str(op.size))
        if isinstance(op, Pad):
            _check_fill(op.value, node.outputs[0].type.dtype)
        _check_bound(vars(op).values(), bound)
        for body in op.graphs:
            require(not samples(body), "a Seed stands inside a loop, branch or layer")
            _check_graph(body, bound)


def _check_bound(items: Iterable[Any], bound: set[str]) -> None:
    for symbol in dims.symbols(*expressions(items)):
        require(symbol.name in bound, f"the size {symbol.name} is used before anything defines it")


def _check_fill(value: float | int, dtype: DType) -> None:
    if dtype.is_float:
        fits = not float(np.finfo(dtype.numpy).max) < abs(value) < math.inf
    else:
        low, high = (0, 1) if dtype == BOOL else (-(2**63), 2**63 - 1)
        fits = low <= value <= high and value == int(value)
    require(fits, f"{dtype.value} cannot be padded with {value}")
