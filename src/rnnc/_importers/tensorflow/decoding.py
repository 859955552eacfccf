"""From a GraphDef to nodes and functions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from rnnc._errors import FormatError, UnsupportedError
from rnnc._importers.tensorflow.arrays import Stored, element_of, shape_of
from rnnc._importers.tensorflow.frames import restructure
from rnnc._importers.tensorflow.graph import Function, Node, Nodes, Ref
from rnnc._importers.tensorflow.protos import reading
from rnnc._importers.tensorflow.registry import CONVERTERS
from rnnc._ir import limits

_DEEPEST_CALL = 48

# Inputs that are only printed, or that name a file, are never computed.
_KEPT_INPUTS = {"Assert": slice(1), "Print": slice(1), "PrintV2": slice(0), "RestoreV2": slice(1, None)}


def ref_of(text: str) -> Ref:
    """From "node" or "node:1"."""
    match = re.fullmatch(r"(.*):([0-9]+)", text)
    return Ref(match[1], int(match[2])) if match else Ref(text)


class Library:
    """The functions of a GraphDef, each decoded when first needed."""

    def __init__(self, graph: Any, operators: Iterable[Any] = ()) -> None:
        self._protos = {function.signature.name: function for function in graph.library.function}
        signatures = [*operators, *(function.signature for function in self._protos.values())]
        self._signatures = {signature.name: signature for signature in signatures}
        self._functions: dict[str, Function] = {}
        self._sizes: dict[str, tuple[int, int]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._protos

    def function(self, name: str) -> Function:
        if name not in self._protos:
            raise FormatError(f"the graph calls the function {name!r}, but lacks it; save the model again")
        if name not in self._functions:
            with reading(f"the function {name!r}"):
                self._inlined(name, ())
                self._functions[name] = self._decoded(self._protos[name])
        return self._functions[name]

    def nodes(self, protos: Iterable[Any], resolve: Any = ref_of) -> Nodes:
        nodes = Nodes()
        for position, proto in enumerate(protos):
            if proto.name in nodes:
                raise ValueError(f"two nodes are called {proto.name!r}")
            inputs = [resolve(text) for text in proto.input if not text.startswith("^")]
            controls = tuple(text[1:] for text in proto.input if text.startswith("^"))
            kept = tuple(inputs[_KEPT_INPUTS.get(proto.op, slice(None))])
            nodes[proto.name] = Node(proto.name, proto.op, kept, controls, _Attributes(proto, self), position)
        restructure(nodes)
        return nodes

    def _inlined(self, name: str, callers: tuple[str, ...]) -> tuple[int, int]:
        """How many nodes tracing a function visits, and how deep. A small file can stand for any number."""
        if name in callers:
            raise UnsupportedError(f"the function {name!r} calls itself; write the recursion as a loop")
        if name not in self._sizes and len(callers) <= _DEEPEST_CALL:
            count, depth = 0, 0
            for node in self._protos[name].node_def:
                inner = [self._inlined(x, (*callers, name)) for x in _callees(node) if x in self._protos]
                visits = 2 if node.op.endswith(("If", "Case")) else 1  # a branch gets a dry run first
                count += 1 + visits * sum(size for size, _ in inner)
                depth = max([depth, *(1 + levels for _, levels in inner)])
            self._sizes[name] = count, depth
        if name not in self._sizes or len(callers) + self._sizes[name][1] > _DEEPEST_CALL:
            raise UnsupportedError(f"functions nest more than {_DEEPEST_CALL} deep; flatten the model")
        if self._sizes[name][0] > limits.NODES:
            raise limits.too_many_nodes()
        return self._sizes[name]

    def _decoded(self, function: Any) -> Function:
        protos = {proto.name: proto for proto in function.node_def}

        def resolve(text: str) -> Ref:
            # A parameter may have the name of a node, so it gets a prefix that no node can have.
            name, *rest = text.split(":")
            return self._result(protos[name], rest[0], int(rest[1])) if len(rest) == 2 else Ref(f":{name}")

        parameters = tuple(Ref(f":{item.name}") for item in function.signature.input_arg)
        returned = dict(function.ret)
        return Function(
            self.nodes(function.node_def, resolve),
            parameters,
            tuple(resolve(returned[item.name]) for item in function.signature.output_arg),
            tuple(sorted(function.control_ret.values())),
            function.signature.name,
            frozenset({item.name for item in function.signature.input_arg} - protos.keys()),
        )

    def _result(self, proto: Any, label: str, index: int) -> Ref:
        """Inside a function, a result goes by the name that its operator gives it."""
        if proto.op in CONVERTERS:
            labels = CONVERTERS[proto.op].results.split()
            return Ref(proto.name, labels.index(label) if labels else index)
        if proto.op in ("Switch", "RefSwitch", "Merge", "RefMerge"):
            return Ref(proto.name, int(label in ("output_true", "value_index")))
        if proto.op in ("Enter", "Exit", "NextIteration", "LoopCond"):
            return Ref(proto.name)
        for item in self._signatures[proto.op].output_arg if proto.op in self._signatures else ():
            if item.name == label:
                return Ref(proto.name, index)
            if item.type_list_attr:
                index += len(proto.attr[item.type_list_attr].list.type)
            else:
                index += proto.attr[item.number_attr].i if item.number_attr else 1
        return Ref(proto.name, f"{label}:{index}")


def _callees(node: Any) -> Iterator[str]:
    yield node.op
    for value in node.attr.values() if node.op.endswith(("Call", "Case", "If", "While")) else ():
        yield from (item.name for item in (value.func, *value.list.func))


class _Attributes(Mapping[str, Any]):
    """Those with a leading underscore are hints to TensorFlow's own runtime, and change no result."""

    def __init__(self, proto: Any, library: Library) -> None:
        self._proto, self._library = proto, library

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    @cached_property
    def _values(self) -> dict[str, Any]:
        items = sorted(self._proto.attr.items())
        with reading(f"the node {self._proto.name!r}"):
            return {key: self._value(value) for key, value in items if _is_kept(key, value)}

    def _value(self, value: Any) -> Any:
        kind = value.WhichOneof("value") or "list"
        if kind == "list":
            return [self._item(field.name, x) for field, items in value.list.ListFields() for x in items]
        return self._item(kind, getattr(value, kind))

    def _item(self, kind: str, item: Any) -> Any:
        match kind:
            case "s":
                return item.decode(errors="replace")
            case "type":
                return element_of(item)
            case "shape":
                return shape_of(item)
            case "tensor":
                return Stored(item)
            case "func":
                return self._library.function(item.name)
        return item


def _is_kept(key: str, value: Any) -> bool:
    """Of TensorFlow's private attributes, only the one that tf.custom_gradient leaves matters."""
    return not key.startswith("_") or (key == "_gradient_op_type" and value.s.startswith(b"CustomGradient"))
