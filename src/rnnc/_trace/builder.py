"""The graph under construction. It folds constants and shares equal nodes as they are added."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, replace
from functools import cache
from typing import TypeAlias

import numpy as np

from rnnc._errors import UnsupportedError
from rnnc._ir import dims
from rnnc._ir.checking import check_results
from rnnc._ir.dims import Dim, Expr, Shape, Symbol
from rnnc._ir.graph import Graph, Guard, Node, Op, Value
from rnnc._ir.types import Array, TensorType, stored_elements
from rnnc._ops import Broadcast, Check, Constant, Measure, Require, Seed
from rnnc._trace.budget import Budget
from rnnc._trace.sizes import Sizes

_FOLD_GROWTH = 1 << 16  # elements; folding may not make a constant larger than this from smaller ones
_FOLD_READS = 1 << 24  # nor stretch its operands beyond this

_Typed: TypeAlias = tuple[tuple[TensorType, ...], tuple[Guard, ...]]

_current: ContextVar[Builder | None] = ContextVar("builder", default=None)
_source: ContextVar[str] = ContextVar("source", default="")


def current() -> Builder:
    builder = _current.get()
    if builder is None:
        raise UnsupportedError(
            "tensors exist only while a model is being compiled; use them in `forward` or in a converter, "
            "and read a parameter with .numpy()"
        )
    return builder


def is_tracing() -> bool:
    return _current.get() is not None


def current_source() -> str:
    return _source.get()


class layer:
    """Marks the nodes made inside as coming from the user's layer `name`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._token = _source.set(self._name)

    def __exit__(self, *error: object) -> None:
        _source.reset(self._token)


def is_known(value: Value) -> bool:
    """Whether it has a `known_array`. That may be costly to get, if its memory has been given up."""
    node = value.node
    if node is not None and isinstance(node.op, Broadcast):
        return is_known(node.inputs[0]) and value.type.is_static
    return node is not None and isinstance(node.op, Constant) and not node.op.is_opaque


def known_array(value: Value) -> Array | None:
    """The contents of a constant, or of a constant stretched to a known shape."""
    node = value.node
    if node is not None and isinstance(node.op, Constant):
        return None if node.op.is_opaque else node.op.array
    if node is not None and isinstance(node.op, Broadcast) and value.type.is_static:
        array = known_array(node.inputs[0])
        return None if array is None else np.broadcast_to(array, _NO_SIZES.shape(value.type.shape))
    return None


class Builder:
    """Builds one graph. A body's builder has a parent, whose values it captures as further inputs."""

    def __init__(self, sizes: Sizes, parent: Builder | None = None) -> None:
        self.sizes = sizes
        self.parent = parent
        self.captures: dict[Value, Value] = {}  # the parent's value: ours
        self._nodes: dict[tuple[Op, tuple[Value, ...]], Node] = {}
        self._folds: dict[tuple[Op, tuple[Value, ...]], tuple[Value, ...]] = {}
        self._own: set[Value] = set()
        self._required: set[tuple[Dim, bool]] = set()
        self._unguarded: set[Node] = set()  # left by work that was thrown away, with its guards
        self._has_forgotten = False
        self._emitted: list[Node] = []  # in the order that their guards were required
        self._claimed: set[Symbol] = set()  # the symbols that this graph measures, or is about to
        outer = parent or _current.get()
        outer = outer if outer is not None and outer.sizes is sizes else None
        self._scopes: list[Builder] = [self] if outer is None else [self, *outer._scopes]
        self._depth: int = 0 if outer is None else outer._depth + 1
        self._budget: Budget = Budget(held=not sizes.trusting) if outer is None else outer._budget
        # The layers of a model repeat the same few ops.
        self._typed_once: Callable[..., _Typed] = cache(_typed) if outer is None else outer._typed_once
        self._budget.enter(self._depth)

    @contextmanager
    def active(self) -> Iterator[Builder]:
        token = _current.set(self)
        before, self.sizes.scope = self.sizes.scope, self
        try:
            yield self
        finally:
            self.sizes.scope = before
            _current.reset(token)

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """Forgets the nodes and guards that are added inside."""
        before = dict(self._nodes), dict(self._folds), set(self._own), dict(self.sizes.guards)
        required, count, unguarded = set(self._required), len(self._emitted), set(self._unguarded)
        try:
            yield
        finally:
            self._nodes, self._folds, self._own, self.sizes.guards = before
            self._required, self._unguarded = required, unguarded
            del self._emitted[count:]

    def mark(self) -> tuple[int, frozenset[tuple[Dim, bool]]]:
        return len(self._emitted), frozenset(self._required)

    def forget_effects(self, mark: tuple[int, frozenset[tuple[Dim, bool]]], lost: set[Symbol]) -> None:
        """Drops the nodes with an effect since `mark`, and those that need them or a `lost` symbol.

        It adds to `lost`. The other nodes may serve again, once their guards have been required anew.
        """
        dropped: set[Value] = set()
        self._has_forgotten = True
        self._unguarded.update(self._emitted[mark[0] :])
        for node in [node for node in self._nodes.values() if node in self._unguarded]:
            if node.has_effect or not dropped.isdisjoint(node.inputs) or (lost and lost & node.op.symbols):
                del self._nodes[node.op, node.inputs]
                self._unguarded.remove(node)
                dropped.update(node.outputs)
                lost |= dims.symbols(*(size for size, _ in node.op.measures))
        del self._emitted[mark[0] :]
        self._required = set(mark[1])

    def find(self, op: Op, operands: Sequence[Value]) -> tuple[Value, ...] | None:
        """The results of an equal node that this graph, or one round it, has already."""
        key = op, tuple(map(self._seen_as, operands))
        if key in self._folds:
            return self._folds[key]
        if key in self._nodes and self._nodes[key] not in self._unguarded:
            return self._nodes[key].outputs
        return self.parent.find(op, operands) if self.parent else None

    def _seen_as(self, value: Value) -> Value:
        if value in self._own:
            return value
        if value.node is not None and isinstance(value.node.op, Constant | Broadcast):
            copy = self._nodes.get((value.node.op, tuple(map(self._seen_as, value.node.inputs))))
            if copy is not None:
                return copy.outputs[0]
        return self.captures.get(self.parent._seen_as(value), value) if self.parent else value

    @property
    def is_body(self) -> bool:
        return self._depth > 0

    @property
    def is_rewriting(self) -> bool:
        """Whether it serves a pass, and not an importer, which may trust some code of its own."""
        return not self._budget.is_held

    def add_requirement(self, guard: Guard) -> None:
        self.emit(Require(guard.left, guard.right, guard.exact, guard.reason))

    def has_required(self, guard: Guard) -> bool:
        """Whether the guard has been checked by the time that the next node runs."""
        return guard.key in self.sizes.guards or any(guard.key in scope._required for scope in self._scopes)

    def claim(self, graph: Graph) -> Graph:
        """A graph that is about to be copied in, with new names for any sizes that are already measured."""
        if not graph.measured:
            return graph
        self.sizes.reserve(*(size for node in graph.walk() for size, _ in node.op.measures))
        shown = dims.symbols(*(size for y in graph.output_types for size in y.shape))
        graph = self._apart(graph, graph.measured - shown)
        self._claimed |= graph.measured
        return graph

    def _apart(self, graph: Graph, own: frozenset[Symbol]) -> Graph:
        taken = [item for item in own if any(item in scope._claimed for scope in self._scopes)]
        if not taken:
            return graph
        return graph.substitute({x.name: self.sizes.fresh(x.name, x.low) for x in sorted(taken, key=str)})

    def _unshadowed(self, body: Graph) -> Graph:
        own = [size for node in body.walk() for size, _ in node.op.measures]
        self.sizes.reserve(*own)
        return self._apart(body, dims.symbols(*own))

    def input(self, type: TensorType) -> Value:
        value = Value(type)
        self._own.add(value)
        self.sizes.reserve(*type.shape)
        return value

    def owns(self, value: Value) -> bool:
        return value in self._own

    def adopt(self, value: Value) -> Value:
        """The value as this graph sees it. Constants are copied in; anything else is captured."""
        if value in self._own:
            return value
        if value.node is not None and _is_uniform_or_constant(value.node):
            return self.emit(value.node.op, *value.node.inputs)[0]
        if self.parent is None:
            raise UnsupportedError("a tensor is used outside the loop, branch or model that made it")
        outer = self.parent.adopt(value)
        if outer not in self.captures:
            self.captures[outer] = self.input(value.type)
        return self.captures[outer]

    def emit(self, op: Op, *operands: Value) -> tuple[Value, ...]:
        if isinstance(op, Require):
            if op.guard.verdict:
                return ()
            self._required.add(op.guard.key)
        if op.graphs and any(scope._claimed for scope in self._scopes):
            op = op.map_sizes(lambda size: size, self._unshadowed)
        inputs = tuple([value if value in self._own else self.adopt(value) for value in operands])
        typed = _typed if isinstance(op, Constant) or op.graphs else self._typed_once
        types, guards = typed(op, *[value.type for value in inputs])
        node, key = Node(op, inputs, _source.get(), types), (op, inputs)
        for guard in guards:
            self.sizes.require(guard, node.source, self)
        for size, limit in op.measures:
            self._claimed |= size.symbols
            self.sizes.reserve(size)
            self.sizes.limits[str(size)] = limit
            self.sizes.inner.update([str(size)] if self.is_body else [])
        if not isinstance(op, Constant | Broadcast | Require | Seed) and all(map(is_known, inputs)):
            if key in self._folds:  # one array, however often a weight is transposed
                return self._folds[key]
            if (arrays := _folded(node, self._budget)) is not None:
                self._folds[key] = tuple(self.emit(Constant(array))[0] for array in arrays)
                return self._folds[key]
        kept = self._nodes.setdefault(key, node)
        if kept is node:
            self._budget.add_node()
            if isinstance(op, Constant):
                self._budget.add_constant(op)
        if kept is node or kept in self._unguarded:
            self._emitted.append(kept)
        self._own.update(kept.outputs)
        self._unguarded.discard(kept)
        return kept.outputs

    def repeat(self, node: Node, operands: Sequence[Value]) -> tuple[Value, ...]:
        """`emit` for a plain node of a trusted graph, which needs neither checking nor folding."""
        inputs = [value if value in self._own else self.adopt(value) for value in operands]
        copy = Node(node.op, inputs, node.source, [value.type for value in node.outputs])
        if (kept := self._nodes.setdefault((copy.op, copy.inputs), copy)) is copy:
            kept.is_plain = True
            if isinstance(copy.op, Constant):
                self._budget.add_constant(copy.op)
            self._emitted.append(kept)
            self._own.update(kept.outputs)
        return kept.outputs

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """`outputs` must be adopted already, since adopting may add captures."""
        graph = Graph(tuple(inputs), tuple(self._in_order()), tuple(outputs))
        return with_guarded_measures(graph, guarded_symbols(self.sizes.guards.values())).pruned()

    def _in_order(self) -> Iterable[Node]:
        """A node that serves again must follow its new guards. One that does not waits until it is needed."""
        if not self._has_forgotten:
            return self._emitted
        left = [node for node in self._nodes.values() if node in self._unguarded]
        measures = [
            (node, dims.symbols(*(x for x, _ in node.op.measures))) for node in left if node.op.measures
        ]
        waiting, ordered = set(left), list[Node]()
        stack = [(node, False) for node in reversed([*self._emitted, *left])]
        waiting.update(self._emitted)
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                ordered.append(node)
            elif node in waiting:
                waiting.remove(node)
                needs = [x.node for x in node.inputs] + [
                    x for x, sizes in measures if sizes & node.op.symbols
                ]
                stack += [(node, True), *((x, False) for x in needs if x is not None and x in waiting)]
        return ordered


def _typed(op: Op, *operands: TensorType) -> _Typed:
    """The types of the results, and the guards that some sizes break."""
    types = op.infer(*operands)
    check_results(op, types)
    return types, tuple([guard for guard in op.guards(*operands) if not guard.verdict])


def guarded_symbols(guards: Iterable[Guard]) -> frozenset[Symbol]:
    return dims.symbols(*(side for guard in guards for side in (guard.left, guard.right)))


def with_guarded_measures(graph: Graph, needed: frozenset[Symbol]) -> Graph:
    """Marks the `Measure` of each symbol that is `needed` outside the graph, so that no pass drops it."""
    if needed.isdisjoint(graph.measured):
        return graph
    nodes = [
        Node(replace(node.op, guarded=True), node.inputs, node.source)
        if isinstance(node.op, Measure) and node.op.size.symbols <= needed
        else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=tuple(nodes))


def _is_uniform_or_constant(node: Node) -> bool:
    if isinstance(node.op, Broadcast):
        source = node.inputs[0].node
        return source is not None and isinstance(source.op, Constant)
    return isinstance(node.op, Constant)


class _NoSizes:
    """Evaluates ops that mention no symbol and hold no graph."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(dims.evaluate(dim, {}) for dim in shape)

    def run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        raise NotImplementedError("bodies are not folded")


_NO_SIZES = _NoSizes()


def _is_symbolic(item: object) -> bool:
    return isinstance(item, Expr) or (isinstance(item, tuple) and any(map(_is_symbolic, item)))


def _folded(node: Node, budget: Budget) -> list[Array] | None:
    op = node.op
    if op.graphs or any(_is_symbolic(getattr(op, x.name)) for x in fields(op)):
        return None
    arrays = [array for value in node.inputs if (array := known_array(value)) is not None]
    stored = sum(stored_elements(array).size for array in arrays)
    shapes = [_NO_SIZES.shape(value.type.shape) for value in (*node.inputs, *node.outputs)]
    if any(math.prod(max(n, 1) for n in shape) > max(_FOLD_READS, 4 * stored) for shape in shapes):
        return None
    if isinstance(op, Check):  # a bad constant may sit in a branch that never runs
        return None if op.offenders(_NO_SIZES, arrays[0]).size else []
    count, dtype = math.prod(shapes[-1]), node.outputs[0].type.dtype.numpy
    if count > max(_FOLD_GROWTH, 4 * stored) or not budget.may_fold(count * dtype.itemsize):
        return None
    (result,) = (np.asarray(y, dtype) for y in op.evaluate(_NO_SIZES, *arrays))
    budget.add_fold(result)
    return [result]
