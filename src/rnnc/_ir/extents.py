"""Showing that no size, count of elements or offset in a graph can overflow generated code's integers."""

import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from rnnc._ir import dims, limits, room
from rnnc._ir.dims import Atom, Dim, Expr, Interval, Shape, Symbol
from rnnc._ir.graph import Graph, Guard, expressions

_OVERFLOW = 1 << 63
_HEADROOM = 4  # sizes up to so many times a call's are cleared with it, so most calls check nothing

_Path: TypeAlias = tuple[Dim, ...]  # the conditions, 1 or 0, of the branches that lead to a node


class Extents:
    """Every distinct shape and size of a graph, each with a layer that uses it."""

    def __init__(self, graph: Graph, guards: Iterable[Guard]) -> None:
        self._shapes: dict[tuple[Shape, _Path], str] = {(x.shape, ()): "" for x in graph.input_types}
        self._sizes: dict[tuple[Dim, _Path], str] = {
            (side, ()): "" for guard in guards for side in (guard.left, guard.right)
        }
        self._measured: list[tuple[Expr, Dim]] = []
        self._cleared: dict[str, int] = {}
        self._given = dims.symbols(*(size for x in graph.input_types for size in x.shape))
        self._add(graph, ())
        self.has_room = room.is_in(*(size for size, _ in self._sizes))  # whether it mentions `dims.ROOM`

    def _add(self, graph: Graph, path: _Path) -> None:
        for node in graph.nodes:
            for shape in (*(y.type.shape for y in node.outputs), *node.op.spans(*node.input_types)):
                self._shapes.setdefault((shape, path), node.source)
            for size in expressions(vars(node.op).values()):
                # Generated code works out divisions on entry, whichever branches it goes on to take.
                self._sizes.setdefault((size, () if size.depth else path), node.source)
            self._measured += node.op.measures
            for body, condition in zip(node.op.graphs, node.op.conditions(*node.inputs)):
                is_known = condition != 1 and dims.symbols(condition) <= self._given
                self._add(body, (*path, condition) if is_known else path)

    def formulas(self) -> list[Expr]:
        """Every size and count of elements that varies, for code that must bound them by itself."""
        sizes = [size for size, _ in self._sizes]
        sizes += [dims.product(n for n in shape if n != 0) for shape, _ in self._shapes]
        for symbol, limit in reversed(self._measured):
            sizes = [dims.substitute(size, {str(symbol): limit}) for size in sizes]
        return list(dict.fromkeys(expressions(sizes)))

    def overflow(self, sizes: Mapping[str, int]) -> str | None:
        """What is too large at these sizes, if anything. A size that is not given is taken at its least."""
        cleared = self._cleared
        if cleared and all(value <= cleared.get(name, -1) for name, value in sizes.items()):
            return None
        wider = {name: max(_HEADROOM * value, cleared.get(name, 0)) for name, value in sizes.items()}
        if self._overflow({name: (0, value) for name, value in wider.items()}) is None:
            self._cleared = wider
            return None
        return self._overflow({name: (value, value) for name, value in sizes.items()})

    def elements(self, sizes: Mapping[str, int]) -> float:
        """Of one tensor of each shape, whatever is measured."""
        ranges = self._ranges({name: (value, value) for name, value in sizes.items()})
        shapes = {shape for shape, path in self._shapes if ranges.may_take(path)}
        return sum(math.prod(max(ranges.largest(size), 0) for size in shape) for shape in shapes)

    def _ranges(self, given: dict[str, Interval]) -> "_Intervals":
        for symbol, limit in self._measured:  # two bodies may use one name
            most = max(_Intervals(given).largest(limit), given.get(str(symbol), (0, 0))[1])
            given[str(symbol)] = (0, most)
        return _Intervals(given)

    def _overflow(self, given: dict[str, Interval]) -> str | None:
        ranges = self._ranges(given)
        for (size, path), layer in self._sizes.items():
            if ranges.largest(size) >= _OVERFLOW and ranges.may_take(path):
                return f"a size in {layer}" if layer else "a size"
        for (shape, path), layer in self._shapes.items():
            # An empty axis counts as 1, since the others still give strides.
            elements = math.prod(max(ranges.largest(size), 1) for size in shape)
            if elements > limits.ELEMENTS and ranges.may_take(path):
                return f"a tensor in {layer}" if layer else "a tensor"
        return None


class _Intervals:
    def __init__(self, symbols: Mapping[str, Interval]) -> None:
        self._symbols = symbols
        self._known: dict[Dim, Interval] = {}

    def may_take(self, path: _Path) -> bool:
        return all(self.largest(condition) > 0 for condition in path)

    def largest(self, dim: Dim) -> float:
        """`_OVERFLOW` for a size whose terms might overflow, in whatever order they are summed."""
        try:
            return self._of(dim)[1]
        except OverflowError:
            return _OVERFLOW

    def _of(self, dim: Dim) -> Interval:
        if dim not in self._known:
            magnitude = sum(
                math.prod((max(*map(abs, self._atom(atom)), 1) for atom in monomial), start=abs(factor))
                for monomial, factor in dims.terms(dim)
            )
            if magnitude > limits.MAGNITUDE if isinstance(dim, Expr) else not -_OVERFLOW <= dim < _OVERFLOW:
                raise OverflowError
            self._known[dim] = dims.interval(dim, self._atom)
        return self._known[dim]

    def _atom(self, atom: Atom) -> Interval:
        if isinstance(atom, Symbol):
            return self._symbols.get(atom.name, (atom.low, atom.low))
        return dims.call_interval(atom, self._of)
