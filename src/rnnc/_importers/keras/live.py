"""Reading a model that is in memory, in Keras 3 on any backend or in tf-keras."""

import importlib
from typing import Any

import numpy as np

from rnnc._errors import InputError, UnsupportedError
from rnnc._importers.keras.config import PARTS, TF_OPERATIONS, decoded, is_own_module
from rnnc._importers.keras.custom import converter_for
from rnnc._importers.keras.model import Call, Layer, Network, Ref, Version, chain, flatten, mapped, unwrapped
from rnnc._importers.keras.subclasses import as_functional, declared_by
from rnnc._importers.options import Options
from rnnc._ir.types import Array

_ATTRIBUTES = {**PARTS, "Bidirectional": ("forward_layer", "backward_layer")}
_MISSING_FROM_CONFIGS = (
    "output_padding",
    "causal",
    "reverse_state_order",
)  # settings that some configs leave out


def keras_of(model: Any) -> Any:
    """The package that the model's classes come from."""
    base = next(base for base in type(model).__mro__ if base.__name__ == "Layer")
    return importlib.import_module(base.__module__.partition(".")[0])


def graph_of(model: Any) -> Any:
    """The functional model behind a model, if it has one and runs no `call` of the user's."""
    graph = getattr(model, "_functional", model)
    has_nodes = getattr(graph, "_nodes_by_depth", None) and getattr(graph, "inputs", None)
    return graph if has_nodes and is_own_module(type(model).call.__module__) else None


def ends_of(graph: Any) -> tuple[Any, Any]:
    """The symbolic inputs and outputs of a functional model, nested as the user gave them."""
    if hasattr(graph, "_inputs_struct"):  # Keras 3
        return graph._inputs_struct, graph._outputs_struct
    return graph._nested_inputs, graph._nested_outputs


def to_array(keras: Any, value: Any) -> Array:
    """A copy of a tensor or variable, which later training does not change. Half floats become float32."""
    array = np.array(keras.ops.convert_to_numpy(value) if hasattr(keras, "ops") else value)
    return array.astype(np.float32) if "float" in array.dtype.name and array.itemsize < 4 else array


def nodes_of(graph: Any) -> list[tuple[Any, Any]]:
    """Each call with its layer, from the inputs to the outputs."""
    levels = graph._nodes_by_depth
    nodes = [node for depth in sorted(levels, reverse=True) for node in levels[depth]]
    return [(node, node.operation if hasattr(node, "operation") else node.layer) for node in nodes]


def read_live(model: Any, options: Options) -> tuple[Layer, Version]:
    reader = _Reader(keras_of(model))
    layer = reader.layer(model)
    if layer.is_foreign and converter_for(layer) is None:
        layer = reader.layer(as_functional(reader.keras, model, declared_by(model, options.example)))
    return layer, Version.parse(reader.keras.__version__)


def _shadows_builtin(function: Any) -> bool:
    """Whether an activation differs from the one in keras.activations that its config names."""
    module = getattr(function, "__module__", None) or "keras"
    if ".ops." in module and getattr(function, "__name__", "") == "gelu":
        return is_own_module(module)  # keras.ops.gelu is the approximate one
    return not (is_own_module(module) or module.startswith("tensorflow."))


class _Reader:
    def __init__(self, keras: Any) -> None:
        self.keras = keras
        self._layers: dict[int, Layer] = {}

    def layer(self, source: Any) -> Layer:
        if id(source) not in self._layers:
            self._layers[id(source)] = self._read(source)
        return self._layers[id(source)]

    def _read(self, source: Any) -> Layer:
        kind = type(source).__name__
        layer = Layer(kind, source.name, {}, source=source)
        if isinstance(source, self.keras.Sequential) and is_own_module(type(source).call.__module__):
            layer.kind = "Sequential"
            self._read_sequential(layer, source)
        elif graph_of(source) is not None:
            layer.network = self._network(source)
            layer.parts = list(dict.fromkeys(call.layer for call in layer.network.calls.values()))
        else:
            layer.is_foreign = not is_own_module(type(source).__module__)
            is_layer = isinstance(source, self.keras.layers.Layer)
            layer.is_operation = not layer.is_foreign and (kind in TF_OPERATIONS or not is_layer)
            layer.config = self._config(source, layer)
            if kind in PARTS and not layer.is_foreign:
                for key in PARTS[kind]:
                    layer.config.pop(key, None)
                inner = flatten([getattr(source, name) for name in _ATTRIBUTES[kind]])
                layer.parts = [self.layer(part) for part in inner]
            elif is_layer:
                variables = [*source.trainable_weights, *source.non_trainable_weights]
                layer.set_weights((getattr(v, "path", v.name), to_array(self.keras, v)) for v in variables)
        return layer

    def _read_sequential(self, layer: Layer, source: Any) -> None:
        layer.parts = [self.layer(part) for part in source.layers]
        if (graph := graph_of(source)) is not None and len(graph.inputs) == 1:
            layer.parts.insert(0, self.layer(graph.inputs[0]._keras_history[0]))
        if not layer.parts:
            raise InputError(f"the Sequential model {source.name!r} has no layers; add some")
        layer.network = chain(layer.parts, None)

    def _config(self, source: Any, layer: Layer) -> dict[str, Any]:
        if layer.kind == "Lambda":
            return {"arguments": dict(source.arguments), "mask": source.mask is not None}
        if layer.kind in TF_OPERATIONS[:2]:
            return {"function": source.symbol}
        try:
            config = decoded(source.get_config())
        except Exception as error:  # a custom layer need not have a config
            if not layer.is_foreign:
                raise UnsupportedError(
                    f"{layer.kind} {layer.name!r} cannot give its config ({error!r:.200}); "
                    "define get_config in the custom layers inside it"
                ) from error
            config = {}
        for key in () if layer.is_foreign else _MISSING_FROM_CONFIGS:
            if (value := getattr(source, key, None)) is not None and value is not False:
                config[key] = value
        for key in ("activation", "recurrent_activation"):
            if isinstance(name := config.get(key), str) and _shadows_builtin(getattr(source, key, None)):
                config[key] = {"module": "builtins", "class_name": "function", "config": name}
        if layer.is_foreign and hasattr(source, "state_size"):
            config["state_size"] = source.state_size
        return config

    def _network(self, model: Any) -> Network:
        nodes, owners = zip(*nodes_of(model))
        keys = [(owner.name, number) for number, owner in enumerate(owners)]
        refs = {
            id(y): Ref(key, index)
            for key, node in zip(keys, nodes)
            for index, y in enumerate(flatten(node.outputs))
        }

        def plain(item: Any) -> Any:
            if id(item) in refs:
                return refs[id(item)]
            if hasattr(item, "_keras_history"):
                raise UnsupportedError(f"model {model.name!r} reads a tensor from outside; make it an input")
            if hasattr(item, "as_numpy_dtype"):
                return item.name
            if type(item).__name__ == "TensorShape":
                return item.as_list()
            return (
                to_array(self.keras, item) if hasattr(item, "shape") and not isinstance(item, type) else item
            )

        calls = {}
        for key, node, owner in zip(keys, nodes, owners):
            layer = self.layer(owner)
            if layer.kind == "InputLayer":
                calls[key] = Call(layer)
            elif hasattr(node, "arguments") and hasattr(node.arguments, "args"):
                calls[key] = Call(layer, *mapped(plain, [node.arguments.args, node.arguments.kwargs]))
            else:
                # Only the first argument stays positional, as in a file.
                first, args, kwargs = owner._call_spec.split_out_first_arg(node.call_args, node.call_kwargs)
                names = owner._call_spec.arg_names[1:]
                arguments = [(first, *args[len(names) :]), dict(zip(names, args)) | kwargs]
                calls[key] = Call(layer, *mapped(plain, arguments))
        return Network(calls, *(unwrapped(mapped(plain, end)) for end in ends_of(model)))
