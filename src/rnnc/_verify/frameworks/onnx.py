"""ONNX models, run by ONNX Runtime with its graph optimisations off."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from rnnc._errors import InputError, UnsupportedError
from rnnc._importers.onnx.external import load_data
from rnnc._importers.onnx.model import parsed
from rnnc._ir.program import Program
from rnnc._ir.types import Array
from rnnc._verify.frameworks.base import Framework, Observation, SourceError, narrowest, running_source


class Adapter(Framework):
    name = "ONNX Runtime"

    def __init__(self, model: onnx.ModelProto | Path, program: Program) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise UnsupportedError(
                "verifying an ONNX model needs ONNX Runtime; install it with `pip install onnxruntime`"
            ) from None
        self._runtime = onnxruntime
        self._outputs = [port.name for port in program.outputs]
        try:
            with running_source():
                self._model = _whole(model)
                self._tensors = self._tensors_for(program)
                self._session = self._open(self._tensors)
        except SourceError as error:
            raise UnsupportedError(
                f"ONNX Runtime cannot load the model, so it is no reference: {error}"
            ) from None
        self._declared = {x.name: x.type.tensor_type for x in self._model.graph.input}
        self.dtype = narrowest(map(onnx.TensorProto.DataType.Name, _element_types(self._model.graph)))
        self._pins = {name: np.asarray(value) for name, value in program.pins or ()}
        given = {*self._pins, *(port.name for port in program.inputs)}
        if unknown := sorted(given - set(self._declared)):
            raise InputError(
                f"the engine has the input {unknown[0]!r}, but the model's are {list(self._declared)}; "
                "pass the model that the engine was compiled from"
            )
        self._unused = [x.name for x in self._session.get_inputs() if x.name not in given]

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        with running_source():
            return self._session.run(self._tensors, self._typed(feeds))

    def observe(self, feeds: Mapping[str, Array]) -> Iterable[Observation]:
        nodes = [node for node in _needed(self._model.graph, self._tensors) if node.op_type != "Constant"]
        names = [name for node in nodes for name in node.output if name]
        with running_source():
            arrays = dict(zip(names, self._open(names).run(names, self._typed(feeds))))
        local = {(function.domain, function.name) for function in self._model.functions}
        self._calls = {_label(node) for node in nodes if (node.domain, node.op_type) in local}
        self._inner = {_label(node): {_label(inner) for inner in _nodes_in(node)} for node in nodes}
        return [
            Observation(
                _label(node), [y for name in node.output if isinstance(y := arrays.get(name), np.ndarray)]
            )
            for node in nodes
        ]

    def holds(self, layer: str, source: str) -> bool:
        return (
            source == layer
            or source in self._inner[layer]
            or (layer in self._calls and source.startswith(f"{layer}/"))
        )

    def _tensors_for(self, program: Program) -> list[str]:
        """The tensor behind each output. One that was chosen by its node's name may be named after that."""
        graph = self._model.graph
        known = {name: name for node in graph.node for name in node.output}
        known = {node.name: node.output[0] for node in graph.node if node.output} | known
        known |= {x.name: x.name for x in (*graph.input, *graph.initializer)}
        declared = [x.name for x in graph.output]
        missing = [name for name in self._outputs if name not in known]
        if missing or (program.chosen is None and len(set(declared)) != len(set(self._outputs))):
            raise InputError(
                f"the engine gives {self._outputs}, but the model gives {declared}; "
                "pass the model that the engine was compiled from"
            )
        return [known[name] for name in self._outputs]

    def _open(self, outputs: Sequence[str]) -> Any:
        """A session for just these tensors. Declared shapes go, since they are often wrong or too narrow."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph, needed = model.graph, _needed(self._model.graph, outputs)
        read = {*outputs, *(name for node in needed for name in _reads(node))}
        inputs = [x for x in self._model.graph.input if x.name in read]
        for field in ("node", "input", "output", "value_info"):
            graph.ClearField(field)
        graph.node.extend(needed)
        graph.input.extend(inputs)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs))
        weights = {x.name for x in graph.initializer}
        for size in (
            size for x in graph.input if x.name not in weights for size in x.type.tensor_type.shape.dim
        ):
            size.Clear()
        options = self._runtime.SessionOptions()
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        return self._runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def _typed(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """In the model's own types. An input that the engine lost with a dead branch gets zeros."""
        taken = [*self._session.get_inputs(), *self._session.get_overridable_initializers()]
        given, typed = {**self._pins, **feeds}, {}
        for name in (x.name for x in taken if x.name in given or x.name in self._unused):
            declared = self._declared[name]
            shape = [max(size.dim_value, 1) for size in declared.shape.dim]
            array = given[name] if name in given else np.zeros(shape)
            array = array.reshape([1] * len(shape)) if name in self._pins and not array.ndim else array
            typed[name] = array.astype(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type), copy=False)
        return typed


def _element_types(graph: onnx.GraphProto) -> set[int]:
    nodes = [*graph.node, *(inner for node in graph.node for inner in _nodes_in(node))]
    casts = (x.i for node in nodes if node.op_type == "Cast" for x in node.attribute if x.name == "to")
    inputs = (x.type.tensor_type.elem_type for x in graph.input)
    return {*casts, *inputs, *(x.data_type for x in graph.initializer)}


def _whole(model: onnx.ModelProto | Path) -> onnx.ModelProto:
    """With its external data, found as the importer finds it."""
    proto = parsed(model) if isinstance(model, Path) else copy.deepcopy(model)
    load_data(proto, model if isinstance(model, Path) else None)
    return proto


def _label(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def _nodes_in(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    inner = [
        x for attribute in node.attribute for graph in (attribute.g, *attribute.graphs) for x in graph.node
    ]
    return [*inner, *(deeper for x in inner for deeper in _nodes_in(x))]


def _reads(node: onnx.NodeProto) -> set[str]:
    everything = [node, *_nodes_in(node)]
    passed_on = (y.name for x in everything for attribute in x.attribute for y in attribute.g.output)
    return {*passed_on, *(name for x in everything for name in x.input if name)}


def _needed(graph: onnx.GraphProto, outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, in the file's order."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needed: set[int] = set()
    pending = list(outputs)
    while pending:
        if (index := makers.get(pending.pop())) is not None and index not in needed:
            needed.add(index)
            pending.extend(_reads(graph.node[index]))
    return [graph.node[index] for index in sorted(needed)]
