"""A TIR function under construction: its buffers, loops and sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import tvm
from tvm import tirx

from rnnc._ir import dims
from rnnc._ir.dims import Atom, Dim, Shape, Symbol
from rnnc._ir.graph import Graph, Node, Op
from rnnc._ir.types import TensorType
from rnnc._ops import Constant, Elementwise

Expr: TypeAlias = Any  # TVM has no type annotations
Index: TypeAlias = Sequence[Expr]
Formula: TypeAlias = Callable[[Index], Expr]

_DEEPEST_FORMULA = 4  # ops; TVM's passes treat a formula as a tree, and some ops repeat an operand


@dataclass(frozen=True)
class Item:
    """A tensor as a formula for the element at an index. It has a `buffer` if it is just that memory."""

    type: TensorType
    at: Formula
    buffer: Any = None


# A rule gives a formula for its one result, or else the results that it has stored.
Rule: TypeAlias = Callable[["Kernel", Node, Any, Sequence[Item]], Formula | Sequence[Item]]
RULES: dict[type[Op], Rule] = {}


def rule(kind: type[Op]) -> Callable[[Rule], Rule]:
    return lambda function: RULES.setdefault(kind, function)


def integer(value: int) -> Expr:
    return tirx.IntImm("int64", value)


def literal(value: Any, dtype: str) -> Expr:
    return tirx.const({"bool": bool, "float32": float, "float64": float}.get(dtype, int)(value), dtype)


def size_of(size: Dim, symbols: Mapping[str, Expr]) -> Expr:
    def of_atom(atom: Atom) -> Expr:
        if isinstance(atom, Symbol):
            return symbols[atom.name]
        left, right = size_of(atom.left, symbols), size_of(atom.right, symbols)
        if atom.function != "floordiv":
            return (tirx.Min if atom.function == "min" else tirx.Max)(left, right)
        if dims.at_least(atom.right, 1):
            return tirx.floordiv(left, right)
        is_used = tirx.min(right * right, integer(1))  # a division by zero gives zero
        return tirx.floordiv(left, right + 1 - is_used) * is_used

    terms = (math.prod(map(of_atom, atoms), start=integer(factor)) for atoms, factor in dims.terms(size))
    return sum(terms, integer(0))


class Kernel:
    """Its parameters are the sizes, the tensors that it reads, its constants, then its results."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols = {name: tirx.Var(f"n{index}", "int64") for index, name in enumerate(symbols)}
        self.aliases: dict[str, Dim] = {}
        self.constants: dict[Constant, Item] = {}
        self._allocations: list[Any] = []
        self._blocks: list[list[Any]] = [[]]

    def size(self, size: Dim) -> Expr:
        return size_of(dims.substitute(size, self.aliases), self.symbols)

    def parameter(self, type: TensorType, dtype: str | None = None) -> Item:
        """`dtype` is how the caller stores the elements, if not as the graph does."""
        buffer = tirx.decl_buffer([*map(self.size, type.shape)], dtype or type.dtype.value, layout=None)
        return Item(type, lambda at: converted(tirx.BufferLoad(buffer, list(at)), type.dtype.value), buffer)

    def allocate(self, type: TensorType) -> Item:
        """Memory is reserved once, outside every loop. TVM wants at least one element along each axis."""
        shape = [tirx.max(self.size(size), integer(1)) for size in type.shape] or [integer(1)]
        buffer = tirx.decl_buffer(shape, type.dtype.value, "temporary", layout=None)
        self._allocations.append(tirx.AllocBuffer(buffer))
        return Item(type, lambda index: tirx.BufferLoad(buffer, list(index) or [integer(0)]), buffer)

    def store(self, target: Item, index: Index, value: Expr) -> None:
        place = list(index) or [integer(0)] * len(target.buffer.shape)
        value = converted(value, str(target.buffer.dtype))
        self._blocks[-1].append(tirx.BufferStore(target.buffer, value, place))

    def copy(self, target: Item, source: Item, leading: Index = ()) -> Item:
        with self.loops(source.type.shape) as index:
            self.store(target, [*leading, *index], source.at(index))
        return target

    def stored(self, x: Item) -> Item:
        return x if x.buffer is not None else self.copy(self.allocate(x.type), x)

    def require(self, condition: Expr, message: str) -> None:
        printable = message.encode("unicode_escape").decode()
        kind, parts = tvm.ir.StringImm("ValueError"), [tvm.ir.StringImm(printable)]
        # The Python class passes its arguments on in the wrong order.
        self._blocks[-1].append(tvm.get_global_func("tirx.AssertStmt")(condition, kind, parts, None))

    @contextmanager
    def block(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """The statements written inside become one, which `wrap` turns into the statement to keep."""
        self._blocks.append([])
        yield
        body = _sequence(self._blocks.pop())
        self._blocks[-1].append(wrap(body))

    @contextmanager
    def loops(self, shape: Shape) -> Iterator[list[Expr]]:
        counters = {axis: tirx.Var(f"i{axis}", "int64") for axis, size in enumerate(shape) if size != 1}

        def around(body: Any, axis: int) -> Any:
            return tirx.For(counters[axis], integer(0), self.size(shape[axis]), tirx.ForKind.SERIAL, body)

        with self.block(lambda body: reduce(around, reversed(counters), body)):
            yield [counters.get(axis, integer(0)) for axis in range(len(shape))]

    def write(self, graph: Graph, arguments: Sequence[Item]) -> list[Item]:
        items = dict(zip(graph.inputs, arguments, strict=True))
        depths: dict[Node, int] = {}
        for node in graph.nodes:
            results = RULES[type(node.op)](self, node, node.op, [items[value] for value in node.inputs])
            if callable(results):
                y = Item(node.outputs[0].type, results)
                depths[node] = 1 + max((depths.get(x.node, 0) for x in node.inputs if x.node), default=0)
                if depths[node] > _DEEPEST_FORMULA or _would_repeat(graph, node):
                    y, depths[node] = self.stored(y), 0
                results = [y]
            items.update(zip(node.outputs, results, strict=True))
        return [items[value] for value in graph.outputs]

    def finish(self, inputs: Sequence[Item], outputs: Sequence[Item]) -> Any:
        buffers = (x.buffer for x in (*inputs, *self.constants.values(), *outputs))
        parameters = [*self.symbols.values(), *buffers]
        function = tirx.PrimFunc(parameters, _sequence(self._allocations + self._blocks[0]))
        return function.with_attr({"s_tir": True, "tirx.noalias": True})


def _would_repeat(graph: Graph, node: Node) -> bool:
    """Whether arithmetic, left as a formula, might be done more than once for an element."""
    (value,) = node.outputs
    if not isinstance(node.op, Elementwise):
        return False
    is_fused = all(isinstance(x.op, Elementwise) and x.inputs.count(value) == 1 for x in graph.users[value])
    return graph.use_count(value) > 1 or not is_fused


def converted(value: Expr, dtype: str) -> Expr:
    return value if str(value.ty.dtype) == dtype else tirx.Cast(dtype, value)


def _sequence(statements: Sequence[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(list(statements))
    return statements[0] if statements else tirx.Evaluate(0)
