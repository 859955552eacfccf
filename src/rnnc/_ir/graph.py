"""Immutable dataflow graphs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, Protocol, Self, TypeAlias

from rnnc._errors import UnsupportedError
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr, Shape, Symbol
from rnnc._ir.types import Array, TensorType
from rnnc._ir.wording import condition

# For each axis of the result, the axis of each operand that it runs along element by element (None where
# that operand is the same all along it). The whole entry is None where the op mixes or moves positions.
AxisMap: TypeAlias = tuple[tuple[int | None, ...] | None, ...]


class IllTypedError(UnsupportedError):
    """Operands do not fit an op."""


@dataclass(frozen=True, slots=True)
class Guard:
    """A fact about sizes that the graph relies on: `left == right`, or `left >= right`."""

    left: Dim
    right: Dim
    exact: bool
    reason: str  # "layer: cause; advice", of which only the cause is always there

    @property
    def key(self) -> tuple[Dim, bool]:
        """Guards with the same key say the same."""
        return self.left - self.right, self.exact

    @property
    def verdict(self) -> bool | None:
        """Whether it holds at every size or at none. None where that depends on the sizes."""
        return (dims.equal if self.exact else dims.at_least)(self.left, self.right)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        left, right = dims.evaluate(self.left, sizes), dims.evaluate(self.right, sizes)
        return left == right if self.exact else left >= right

    def __str__(self) -> str:
        """The words that follow "needs", as in "time to be at least 3"."""
        return condition(self.left, self.right, self.exact)


class Evaluator(Protocol):
    """What an op's NumPy reference may ask of whoever runs it."""

    sizes: dict[str, int]

    def shape(self, shape: Shape) -> tuple[int, ...]: ...

    def run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]: ...


@dataclass(frozen=True)
class Op:
    """A primitive with its attributes. Subclasses are frozen dataclasses, so equal ops compare equal."""

    @property
    def has_effect(self) -> bool:
        """Whether it must run even if nothing uses what it gives."""
        return False

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        """The types of the results. Raises `IllTypedError`."""
        raise NotImplementedError

    def guards(self, *operands: TensorType) -> Iterable[Guard]:
        """What the sizes must satisfy for every access to be in bounds."""
        return ()

    def spans(self, *operands: TensorType) -> Iterable[Shape]:
        """Shapes, other than the results', that hold every offset which the op works out."""
        return ()

    @property
    def measures(self) -> tuple[tuple[Expr, Dim], ...]:
        """The symbols that the op defines, each with its limit."""
        return ()

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> Sequence[Array]:
        """The NumPy reference. It keeps the float width of its operands."""
        raise NotImplementedError

    def axis_map(self, *operands: TensorType) -> AxisMap:
        """For ops with one result; those with a body are followed through the body."""
        raise NotImplementedError

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """Those among its fields."""
        return ()

    def conditions(self, *operands: Value) -> tuple[Dim, ...]:
        """For each of its graphs, a size: 0 where the sizes alone show that it does not run, else 1."""
        return (1,) * len(self.graphs)

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols that must have values before it runs."""
        own = dims.symbols(*expressions(vars(self).values())).union(*(graph.symbols for graph in self.graphs))
        return own - dims.symbols(*(size for size, _ in self.measures))

    def substitute(self, values: Mapping[str, Dim]) -> Self:
        return self.map_sizes(
            lambda size: dims.substitute(size, values), lambda body: body.substitute(values)
        )

    def renamed(self, change: Callable[[Dim], Dim]) -> Self:
        return self.map_sizes(change, lambda body: body.renamed(change))

    def map_sizes(self, change: Callable[[Dim], Dim], change_body: Callable[[Graph], Graph]) -> Self:
        def visit(item: Any) -> Any:
            if isinstance(item, Expr):
                return change(item)
            if isinstance(item, Graph):
                return change_body(item)
            return tuple(map(visit, item)) if isinstance(item, tuple) else item

        old = {name: getattr(self, name) for name in self.__dataclass_fields__}
        new = {name: visit(item) for name, item in old.items()}
        return self if new == old else replace(self, **new)


def expressions(items: Iterable[object]) -> Iterator[Expr]:
    """The symbolic sizes among an op's fields."""
    for item in items:
        if isinstance(item, Expr):
            yield item
        elif isinstance(item, tuple):
            yield from expressions(item)


class Value:
    """The result of a node, or an input of a graph. Compared by identity."""

    __slots__ = ("node", "type")

    def __init__(self, type: TensorType, node: Node | None = None) -> None:
        self.type = type
        self.node = node


class Node:
    __slots__ = ("inputs", "is_plain", "op", "outputs", "source")

    def __init__(
        self, op: Op, inputs: Sequence[Value], source: str, types: Sequence[TensorType] | None = None
    ) -> None:
        """`types`, of the results, are inferred unless given."""
        self.op = op
        self.inputs = tuple(inputs)
        self.source = source  # the layer of the user's model that this came from
        self.is_plain = False  # whether tracing it again, on such operands, is known to change nothing
        types = op.infer(*self.input_types) if types is None else types
        self.outputs = tuple([Value(type, self) for type in types])

    @property
    def input_types(self) -> tuple[TensorType, ...]:
        return tuple([value.type for value in self.inputs])

    @property
    def has_effect(self) -> bool:
        op = self.op
        return op.has_effect or (bool(op.graphs) and any(graph.has_effect for graph in op.graphs))

    def assumptions(self) -> Iterator[Guard]:
        """The guards of its op and its bodies that some sizes break. They may hold only where it stands."""
        for node in (self, *(inner for graph in self.op.graphs for inner in graph.walk())):
            yield from (guard for guard in node.op.guards(*node.input_types) if not guard.verdict)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order that they run. A graph is closed: it sees its inputs and the symbols, no more."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def input_types(self) -> tuple[TensorType, ...]:
        return tuple(value.type for value in self.inputs)

    @cached_property
    def output_types(self) -> tuple[TensorType, ...]:
        return tuple(value.type for value in self.outputs)

    @cached_property
    def has_effect(self) -> bool:
        return any(node.has_effect for node in self.nodes)

    @cached_property
    def measured(self) -> frozenset[Symbol]:
        """The symbols that its own nodes define. Each lasts from its node to the end of the graph."""
        return dims.symbols(*(size for node in self.nodes for size, _ in node.op.measures))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols that it takes from outside."""
        given = dims.symbols(*(size for x in self.input_types for size in x.shape))
        return given.union(*(node.op.symbols for node in self.nodes)) - self.measured

    @cached_property
    def users(self) -> Mapping[Value, Sequence[Node]]:
        """The nodes that read each value, each node once."""
        users: dict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                users[value].append(node)
        return users

    def use_count(self, value: Value) -> int:
        return self.use_counts.get(value, 0)

    @cached_property
    def use_counts(self) -> Mapping[Value, int]:
        """Each node that reads a value counts once, and so does each place among the outputs."""
        return Counter([*self.outputs, *chain.from_iterable([{*node.inputs} for node in self.nodes])])

    def walk(self) -> Iterator[Node]:
        """Every node, those in bodies too."""
        for node in self.nodes:
            yield node
            for graph in node.op.graphs:
                yield from graph.walk()

    def pruned(self) -> Graph:
        """Without the nodes that neither an output nor an effect needs."""
        live, kept = set(self.outputs), []
        used: set[Symbol] = set()
        for node in reversed(self.nodes):
            is_used = bool(used) and any(size.symbols <= used for size, _ in node.op.measures)
            if is_used or not live.isdisjoint(node.outputs) or node.has_effect:
                live.update(node.inputs)
                used.update(node.op.symbols if self.measured else ())
                kept.append(node)
        return Graph(self.inputs, tuple(reversed(kept)), self.outputs)

    def map_ops(
        self,
        change: Callable[[Op], Op],
        input_types: Sequence[TensorType] | None = None,
        retype: Callable[[TensorType], TensorType] | None = None,
    ) -> Graph:
        """A copy with the same wiring and other ops. Types are inferred, unless `retype` gives them."""
        new = {old: Value(type) for old, type in zip(self.inputs, input_types or self.input_types)}
        nodes = []
        for node in self.nodes:
            types = [retype(value.type) for value in node.outputs] if retype else None
            nodes.append(Node(change(node.op), [new[value] for value in node.inputs], node.source, types))
            new.update(zip(node.outputs, nodes[-1].outputs))
        return Graph(tuple(new[v] for v in self.inputs), tuple(nodes), tuple(new[v] for v in self.outputs))

    def substitute(self, values: Mapping[str, Dim]) -> Graph:
        types = [t.with_shape(tuple(dims.substitute(d, values) for d in t.shape)) for t in self.input_types]
        return self.map_ops(lambda op: op.substitute(values), types)

    def renamed(self, change: Callable[[Dim], Dim]) -> Graph:
        """With each size spelled another way. Types are not inferred again, since that would respell them.

        Measures and ops with an effect stay as they are: the caller reads their sizes too.
        """

        @cache
        def renamed_type(type: TensorType) -> TensorType:
            return type.with_shape(tuple(map(change, type.shape)))

        types = [*map(renamed_type, self.input_types)]
        return self.map_ops(
            lambda op: op if op.has_effect or op.measures else op.renamed(change), types, renamed_type
        )
