"""Moving into a scan's step the work that widens its sequences, and the work that narrows its stacks.

A model may work out `exp(dt * A)` for all steps before its loop, or stack its states and read them out after
it. Those tensors are many times the size of what they are made from or into, and need never exist.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Graph, Node, Value
from rnnc._ops.rules import replaced
from rnnc._passes.rewriting import is_safe_anywhere
from rnnc._trace import Tensor
from rnnc._trace.builder import Builder
from rnnc._trace.loops import ScanBuilder
from rnnc._trace.pruning import without_unused
from rnnc._trace.sizes import Sizes
from rnnc._trace.tensor import emit_all

_STEPWISE = (
    ops.Broadcast, ops.Reshape, ops.Transpose, ops.Slice, ops.Elementwise, ops.Concat, ops.Pad, ops.Reduce,
    ops.Contract,
)  # fmt: skip
_LEAST_RATIO = 2
LARGE_STATE = 1 << 13  # elements at one step, with each axis that varies at its typical size
_TYPICAL_SIZE = 16


def typical(size: Dim) -> int:
    return dims.evaluate(size, {symbol.name: _TYPICAL_SIZE for symbol in dims.symbols(size)})


class _Track(NamedTuple):
    """A value, and where the scan's steps lie in it."""

    value: Value
    axis: int
    start: Dim = 0
    stride: int = 1

    @property
    def elements(self) -> int:
        return typical(dims.product(replaced(self.value.type.shape, self.axis)))


def absorb(graph: Graph) -> Graph:
    if not any(isinstance(node.op, ops.Scan) for node in graph.nodes):
        return graph
    with Builder(Sizes(trusting=True)).active() as builder:
        inputs = [builder.input(type) for type in graph.input_types]
        new = dict(zip(graph.inputs, map(Tensor, inputs)))
        for node in builder.claim(graph).nodes:
            if not (isinstance(node.op, ops.Scan) and _Absorber(graph, node, node.op, new).emit()):
                _copy(node, new)
        return without_unused(builder.finish(inputs, [builder.adopt(new[y].value) for y in graph.outputs]))


def _copy(node: Node, new: dict[Value, Tensor]) -> None:
    if not node.outputs or node.outputs[0] not in new:
        with t.layer(node.source):
            new.update(zip(node.outputs, emit_all(node.op, *(new[x] for x in node.inputs))))


def _operands(track: _Track) -> list[_Track | None] | None:
    """The track in each operand, or None in one that all steps share. None if the op mixes steps."""
    node = track.value.node
    if node is None or not isinstance(node.op, _STEPWISE) or not track.value.type.dtype.is_float:
        return None
    if isinstance(op := node.op, ops.Slice) and op.axis == track.axis:
        return [_Track(node.inputs[0], op.axis, op.start + track.start * op.step, track.stride * op.step)]
    axes = op.axis_map(*node.input_types)[track.axis]
    if axes is None or (isinstance(op, ops.Contract) and axes[0] is None):  # one column would be slow
        return None
    return [
        None if axis is None else track._replace(value=x, axis=axis) for x, axis in zip(node.inputs, axes)
    ]


class _Absorber:
    """Within the step, a value that is moved there keeps its axis of time, with size 1."""

    def __init__(self, graph: Graph, node: Node, op: ops.Scan, new: dict[Value, Tensor]) -> None:
        self._graph, self._node, self._op, self._new = graph, node, op, new
        self._read, self._is_early = cache(self._least_read), cache(self._may_come_first)
        needed = {*graph.outputs, *node.inputs[: op.constants + op.carries]}
        self._private = {node}  # the nodes that serve only to make its sequences
        for other in reversed(graph.nodes[: graph.nodes.index(node)]):
            users = (user for y in other.outputs for user in graph.users[y])
            if needed.isdisjoint(other.outputs) and self._private.issuperset(users):
                self._private.add(other)

    def emit(self) -> bool:
        """Emits the scan, unless there is nothing to move."""
        node, op, new, loop = self._node, self._op, self._new, ScanBuilder()
        constants, initial, sequences = op.groups(node.inputs)
        items = [_Track(x, 0) for x in sequences]
        while shared := self._products_before(items):  # the step reads them, and does not repeat them
            self._private -= shared
            self._read.cache_clear()
        chains = [self._narrowing(y) for y in node.outputs[op.carries :]]
        if op.prologue or not (any(map(self._widens, items)) or any(len(chain) > 1 for chain in chains)):
            return False
        for x in (
            x for chain in chains for track in chain[1:] if track.value.node for x in track.value.node.inputs
        ):
            self._bring_forward(x)
        steps: dict[_Track, Tensor] = {}

        def at_step(track: _Track, is_moved: bool = False) -> Tensor:
            if track not in steps:
                steps[track] = moved(track) if is_moved or self._widens(track) else read(track)
            return steps[track]

        def read(track: _Track) -> Tensor:
            x, axis = new[track.value], track.axis
            item = loop.item(
                track,
                x.type.with_shape(replaced(x.shape, axis)),
                lambda length: t.moveaxis(t.narrow(x, axis, track.start, length, track.stride), axis, 0),
            )
            return t.expand_dims(item, axis)

        def moved(track: _Track) -> Tensor:
            maker, tracks = track.value.node, _operands(track)
            assert maker is not None and tracks is not None
            given = [new[x] if inner is None else at_step(inner) for x, inner in zip(maker.inputs, tracks)]
            with t.layer(maker.source):
                match maker.op:
                    case ops.Slice(axis) if axis == track.axis:
                        return given[0]
                    case ops.Broadcast(shape):
                        return t.broadcast_to(given[0], replaced(shape, track.axis, 1))
                    case ops.Reshape(shape):
                        return t.reshape(given[0], replaced(shape, track.axis, 1))
                return emit_all(maker.op, *given)[0]

        carries = [loop.carry(new[x]) for x in initial]
        with loop.body.active():
            given = [*(new[x] for x in constants), *(carry.inner for carry in carries)]
            given += [_without_axis(at_step(item), 0) for item in items]
            results = _inlined(loop.body.claim(op.body), given)
            for carry, following in zip(carries, results):
                carry.following = following
            stacks = {
                y: (loop.stack(x), 0) for y, x in zip(node.outputs[op.carries :], results[op.carries :])
            }
            for first, *links in chains:
                steps[first] = t.expand_dims(stacks[first.value][0].inner, 0)
                made = [at_step(track, is_moved=True) for track in links]
                for track, y in zip(links[-1:], made[-1:]):
                    stacks[track.value] = loop.stack(_without_axis(y, track.axis)), track.axis
        with t.layer(node.source):
            loop.finish(op.length, reverse=op.reverse, only_while=carries[0] if op.early_exit else None)
            new.update(zip(node.outputs, (carry.final for carry in carries)))
            new.update((y, t.moveaxis(stack.stacked, 0, axis)) for y, (stack, axis) in stacks.items())
        return True

    def _products_before(self, items: list[_Track]) -> set[Node]:
        """The products that could be moved, but that something which stays before the scan needs."""
        tracks, needed = list(items), set[Value]()
        for track in tracks:
            if not self._widens(track):
                needed.add(track.value)
                continue
            assert track.value.node is not None
            for x, inner in zip(track.value.node.inputs, _operands(track) or ()):
                needed.update([x] if inner is None else [])
                tracks += [] if inner is None or inner in tracks else [inner]
        for node in reversed(self._graph.nodes):
            needed.update(node.inputs if node in self._private and needed.intersection(node.outputs) else ())
        return {x.node for x in needed if x.node in self._private and isinstance(x.node.op, ops.Contract)}

    def _widens(self, track: _Track) -> bool:
        return self._read(track) < track.elements

    def _least_read(self, track: _Track) -> int:
        """The elements that a step must read to have this one."""
        maker, tracks = track.value.node, _operands(track)
        if (
            maker is None
            or tracks is None
            or not (maker in self._private or isinstance(maker.op, ops.Broadcast))
        ):
            return track.elements
        total = sum(self._read(inner) for inner in set(tracks) if inner is not None)
        return total if _LEAST_RATIO * total <= track.elements else track.elements

    def _narrowing(self, stack: Value) -> list[_Track]:
        """The stack, and what is made from it up to a much smaller value, if that is made step by step."""
        chain, graph = [_Track(stack, 0)], self._graph
        while chain[0].elements >= LARGE_STATE and not self._op.early_exit:
            last = chain[-1]
            if _LEAST_RATIO * last.elements <= chain[0].elements:
                return chain
            if graph.use_count(last.value) != 1 or last.value in graph.outputs:
                break
            (user,) = graph.users[last.value]
            tracks = [_Track(y, axis) for y in user.outputs[:1] for axis in range(y.type.rank)]
            following = next((x for x in tracks if last in (_operands(x) or ())), None)
            if following is None or not self._may_follow(user, last, following):
                break
            chain.append(following)
        return chain[:1]

    def _may_follow(self, user: Node, last: _Track, following: _Track) -> bool:
        operands = _operands(following) or []
        if isinstance(user.op, ops.Contract) and operands[1] is None and user.outputs[0].type.shape[-1] != 1:
            return False  # weights are better read once for many steps
        return (
            following.value.type.shape[following.axis] == self._op.length
            and self._is_movable(user)
            and all(
                x == last if x and x.value is last.value else self._is_early(value)
                for value, x in zip(user.inputs, operands)
            )
        )

    def _is_movable(self, node: Node) -> bool:
        return is_safe_anywhere(node) and not node.op.graphs and node.op.symbols <= self._graph.symbols

    def _may_come_first(self, value: Value) -> bool:
        """Whether the value is at hand, or can be made before the scan."""
        node = value.node
        return value in self._new or (
            node is not None and self._is_movable(node) and all(map(self._is_early, node.inputs))
        )

    def _bring_forward(self, value: Value) -> None:
        if value.node is not None and value not in self._new and self._is_early(value):
            for x in value.node.inputs:
                self._bring_forward(x)
            _copy(value.node, self._new)


def _without_axis(x: Tensor, axis: int) -> Tensor:
    """Reshapes that undo each other are left out, since the gradient is taken before they are simplified."""
    node, shape = x.value.node, replaced(x.shape, axis)
    if node is not None and isinstance(node.op, ops.Reshape) and node.inputs[0].type.shape == shape:
        return Tensor(node.inputs[0])
    return t.reshape(x, shape)


def _inlined(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    new = dict(zip(graph.inputs, inputs))
    for node in graph.nodes:
        _copy(node, new)
    return [new[y] for y in graph.outputs]
