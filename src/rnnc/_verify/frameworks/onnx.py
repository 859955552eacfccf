"""ONNX models, run by ONNX Runtime with its graph optimisations off."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from rnnc._importers.onnx.external import load_data
from rnnc._importers.onnx.model import parsed
from rnnc._ir.program import Program
from rnnc._ir.types import Array
from rnnc._verify.frameworks import base
from rnnc._verify.frameworks.base import Framework, Observation, narrowest, running_source


class Adapter(Framework):
    name = "ONNX Runtime"

    def __init__(self, model: onnx.ModelProto | Path, program: Program) -> None:
        self._runtime, self._program = base.required("onnxruntime", "an ONNX model", "onnxruntime"), program
        with base.loading(self.name):
            self._model = parsed(model) if isinstance(model, Path) else copy.deepcopy(model)
            load_data(self._model, model if isinstance(model, Path) else None)
            self._tensors = self._output_tensors()
            self._session = self._open(self._tensors)
        self._declared = {x.name: x.type.tensor_type for x in self._model.graph.input}
        self.dtype = narrowest(map(onnx.TensorProto.DataType.Name, _element_types(self._model.graph)))
        given = [*self._pins, *(port.name for port in program.inputs)]
        base.check_inputs(given, self._declared)
        overridden = (x for x in self._session.get_overridable_initializers() if x.name in given)
        self._inputs = [x.name for x in (*self._session.get_inputs(), *overridden)]

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        with running_source():
            return self._session.run(self._tensors, self._typed(feeds))

    def observe(self, feeds: Mapping[str, Array]) -> Iterable[Observation]:
        nodes = [node for node in _needed(self._model.graph, self._tensors) if node.op_type != "Constant"]
        names = [name for node in nodes for name in node.output if name]
        with running_source():
            arrays = dict(zip(names, self._open(names).run(names, self._typed(feeds))))
        local = {(function.domain, function.name) for function in self._model.functions}
        for node in nodes:
            outputs = [y for name in node.output if isinstance(y := arrays.get(name), np.ndarray)]
            prefix = f"{_label(node)}/" if (node.domain, node.op_type) in local else None
            yield Observation(_label(node), outputs, prefix=prefix, inner={*map(_label, _nodes_in(node))})

    def _output_tensors(self) -> list[str]:
        """The tensor behind each output of the engine, which `outputs=` may have named after its node."""
        graph, outputs = self._model.graph, [port.name for port in self._program.outputs]
        known = {name: name for node in graph.node for name in node.output}
        known = {node.name: node.output[0] for node in graph.node if node.output} | known
        known |= {x.name: x.name for x in (*graph.input, *graph.initializer)}
        declared = [x.name for x in graph.output]
        missing = [name for name in outputs if name not in known]
        if missing or (self._program.chosen is None and len(set(declared)) != len(set(outputs))):
            raise base.wrong_model(f"the engine gives {outputs}, but the model gives {declared}")
        return [known[name] for name in outputs]

    def _open(self, outputs: Sequence[str]) -> Any:
        """A session for just these tensors. It drops the declared shapes, which are often wrong."""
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
        for x in graph.input:
            for size in () if x.name in weights else x.type.tensor_type.shape.dim:
                size.Clear()
        options = self._runtime.SessionOptions()
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        return self._runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def _typed(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The inputs in the model's own types. One that only a dead branch reads gets zeros."""
        typed = {}
        for name in self._inputs:
            declared = self._declared[name]
            array = self._array_for(name, [size.dim_value for size in declared.shape.dim], feeds)
            typed[name] = array.astype(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type), copy=False)
        return typed


def _element_types(graph: onnx.GraphProto) -> set[int]:
    nodes = [*graph.node, *(inner for node in graph.node for inner in _nodes_in(node))]
    casts = (x.i for node in nodes if node.op_type == "Cast" for x in node.attribute if x.name == "to")
    inputs = (x.type.tensor_type.elem_type for x in graph.input)
    return {*casts, *inputs, *(x.data_type for x in graph.initializer)}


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
