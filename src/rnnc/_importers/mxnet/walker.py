"""Tracing a graph node by node, and saying which node is at fault."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers import custom
from rnnc._importers.mxnet import elements
from rnnc._importers.mxnet.open_axes import OpenAxes
from rnnc._importers.mxnet.registry import CONVERTERS, listed
from rnnc._importers.mxnet.symbol import Entry, Graph, Node, with_bodies
from rnnc._importers.operators import Checked, Missing, converting, unsupported
from rnnc._trace import Tensor

Body = Callable[[Sequence[Tensor]], list[Tensor]]  # a converter takes its bodies before its inputs

_FILLS = ("_zeros", "_zeros_without_dtype", "_ones", "_full")


class Walker:
    """With `types_only`, a node takes the results of an earlier one that did the same to the same types.

    That finds what the graph demands of its inputs' axes at the cost of one step, however far it is unrolled.
    """

    def __init__(self, types_only: bool = False) -> None:
        self.axes = OpenAxes()
        self._types_only = types_only
        self.results: dict[Node, list[Tensor]] = {}

    def run(self, nodes: Iterable[Node], variables: Mapping[Node, Tensor]) -> None:
        earlier: dict[Hashable, list[Tensor]] = {}
        for node in nodes:
            key = self._likeness(node)
            if key not in earlier:
                earlier[key] = [_declared(node, variables[node])] if node.is_variable else self._convert(node)
            self.results[node] = earlier[key]

    def _likeness(self, node: Node) -> Hashable:
        if not self._types_only or not node.inputs or node.graphs or _users_converter(node):
            return node
        return node.op, *node.attributes.items(), *(self.find(entry).type for entry in reads(node))

    def find(self, entry: Entry) -> Tensor:
        node, index = entry
        if index >= len(self.results[node]):
            raise UnsupportedError(
                f"output {index} of {node.op} node {node.name!r} is used, but it gives "
                f"{len(self.results[node])}; register a converter that gives more with rnnc.converter"
            )
        return self.results[node][index]

    def _run_body(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        self.run(graph.needed_for(graph.heads, reads), dict(zip(graph.variables, arguments, strict=True)))
        return [self.find(head) for head in graph.heads]

    def _convert(self, node: Node) -> list[Tensor]:
        with converting(node.op, node.name, "check the inputs' shapes, or save the model again"):
            inputs = [self.find(entry) for entry in reads(node)]
            given = self._apply(node, inputs)
            results = [t.as_tensor(y) for y in (given if isinstance(given, tuple | list) else [given])]
            keeps_types = node.graphs or _users_converter(node)
            return results if keeps_types else elements.inherited(node, inputs, results)

    def _apply(self, node: Node, inputs: list[Tensor]) -> Any:
        arguments = [*(partial(self._run_body, graph) for graph in node.graphs), *inputs]
        if (function := _users_converter(node)) is not None:
            return custom.call(Checked(function), arguments, _users_attributes(node))
        converter = CONVERTERS[node.op]
        attributes = converter.effective(node.attributes)
        if node.op in _FILLS:
            attributes["shape"] = tuple(
                self.axes.size((node, axis), node.name) if size in (0, -1) else size
                for axis, size in enumerate(listed(attributes.get("shape")))
            )
        return converter(arguments, attributes)


def _declared(variable: Node, x: Tensor) -> Tensor:
    return (
        x if isinstance(x, elements.Integers) else elements.typed(x, elements.declared_type(variable) or "")
    )


def reads(node: Node) -> Sequence[Entry]:
    """The inputs that matter at inference, which a loss head's label does not."""
    converter = None if _users_converter(node) else CONVERTERS.get(node.op)
    return node.inputs if converter is None else node.inputs[: converter.reads]


def has_open_axes(nodes: Iterable[Node]) -> bool:
    fills = (node for node in with_bodies(nodes) if node.op in _FILLS)
    return any(size in (0, -1) for node in fills for size in listed(node.attributes.get("shape")))


def refuse_unsupported(nodes: Iterable[Node]) -> None:
    """Lists every operator that has no converter."""
    missing = [
        Missing(_key(node), node.name, len(node.inputs), _users_attributes(node))
        for node in with_bodies(nodes)
        if not (node.is_variable or node.op in CONVERTERS or _users_converter(node))
    ]
    if missing:
        raise unsupported("MXNet", missing)


def _key(node: Node) -> str:
    """An operator written in Python goes by the name that it was registered under."""
    return str(node.attributes.get("op_type", node.op)) if node.op == "Custom" else node.op


def _users_converter(node: Node) -> Callable[..., Any] | None:
    return None if node.is_variable else custom.registered.get(f"mxnet:{_key(node)}")


def _users_attributes(node: Node) -> dict[str, Any]:
    return {key: value for key, value in node.attributes.items() if (node.op, key) != ("Custom", "op_type")}
