"""Keras models, run eagerly by Keras 3 or by tf-keras, whichever the model belongs to."""

import importlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rnnc._errors import InputError, UnsupportedError
from rnnc._importers.keras import subclasses
from rnnc._importers.keras.config import is_own_module
from rnnc._importers.keras.files import read_file
from rnnc._importers.keras.live import graph_of, keras_of, nodes_of
from rnnc._importers.keras.model import flatten, mapped, unwrapped
from rnnc._importers.keras.support import needs_code
from rnnc._ir.program import Branch, Program, Tree
from rnnc._ir.types import Array
from rnnc._verify.frameworks.base import Framework, Observation, SourceError, narrowest, running_source


class Adapter(Framework):
    def __init__(self, model: Any, program: Program) -> None:
        self._model = _loaded(model) if isinstance(model, Path) else model
        self._keras, self._program = keras_of(self._model), program
        self.name = f"Keras {self._keras.__version__}"
        self.dtype = narrowest(layer.compute_dtype for layer in self._model._flatten_layers())
        self._pins = {name: np.asarray(value) for name, value in program.pins or ()}
        self._states = dict(
            _states(self._model, [] if hasattr(self._model, "layers") else [self._model.name])
        )
        self._fed = {taker: giver for taker, giver in program.state if taker in self._states}
        self._ports = [port.name for port in program.inputs if port.name not in self._fed]
        self._graph = graph_of(self._model)
        self._inputs = self._named_inputs()
        self._runner = self._model if program.chosen is None else self._up_to(self._chosen(program.chosen))

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        with running_source(), self._starting_from(feeds):
            results = self._call(self._runner, feeds)
            states = [self._array(self._states[name]) for name in self._fed]
        tree = self._program.results
        outputs = _leaves(tree.children[0] if self._fed and isinstance(tree, Branch) else tree, results)
        if len(outputs) + len(states) != len(self._program.outputs):
            raise InputError("the model's outputs are not the engine's; pass the engine's own model")
        return [*outputs, *states]

    def observe(self, feeds: Mapping[str, Array]) -> Iterable[Observation]:
        with running_source(), self._starting_from(feeds):
            nodes = [pair for pair in nodes_of(self._functional()) if type(pair[1]).__name__ != "InputLayer"]
            results = self._call(self._up_to([flatten(node.outputs) for node, _ in nodes]), feeds)
        arrays = iter(flatten(results))
        return [
            Observation(layer.name, [next(arrays) for _ in flatten(node.outputs)]) for node, layer in nodes
        ]

    def title(self, layer: str) -> str:
        return layer or self._model.name

    def holds(self, layer: str, source: str) -> bool:
        return source == layer or source.startswith(f"{layer}/")

    def _named_inputs(self) -> dict[str, Any]:
        """The model's symbolic inputs under the engine's names, or nothing for a model that has none."""
        if self._graph is None:
            return {}
        nested = (
            self._graph.input if not hasattr(self._graph, "_inputs_struct") else self._graph._inputs_struct
        )
        is_flat_dict = isinstance(nested, dict) and len(flatten(nested)) == len(nested)
        named = dict(nested) if is_flat_dict else {x._keras_history[0].name: x for x in flatten(nested)}
        given = [*self._ports, *self._pins]
        if len(named) == len(given) == 1:  # a model that was built late names its input at will
            return dict(zip(given, named.values()))
        if unknown := [name for name in given if name not in named]:
            raise InputError(
                f"the engine has the input {unknown[0]!r}, but the model's are {list(named)}; "
                "pass the model that the engine was compiled from"
            )
        return named

    def _functional(self) -> Any:
        if self._graph is None:
            program = self._program
            declared = {
                port.name: ([size if isinstance(size, int) else None for size in type.shape], port.dtype)
                for port, type in zip(program.inputs, program.graph.input_types)
                if port.name in self._ports
            }
            self._graph = subclasses.as_functional(self._keras, self._model, declared)
            self._inputs = {x._keras_history[0].name: x for x in self._graph.inputs}
        return self._graph

    def _chosen(self, names: Iterable[str]) -> Any:
        graph = self._functional()
        known = {layer.name: unwrapped(node.outputs) for node, layer in nodes_of(graph)}
        ends = graph._outputs_struct if hasattr(graph, "_outputs_struct") else graph._nested_outputs
        known |= ends if isinstance(ends, dict) else {}
        if missing := [name for name in names if name not in known]:
            raise InputError(f"the model has no layer {missing[0]!r}; pass the engine's own model")
        return [known[name] for name in names]

    def _up_to(self, outputs: Any) -> Any:
        """Keras 3 refuses inputs that lead nowhere, so each is an output too, which `_call` drops."""
        inputs = list(self._inputs.values())
        return self._keras.Model(inputs, [*flatten(outputs), *inputs])

    def _call(self, model: Any, feeds: Mapping[str, Array]) -> Any:
        given = {**self._pins, **feeds}
        if model is not self._model:
            arguments: Any = [self._tensor(given, name) for name in self._inputs]
            return mapped(self._array, model.call(arguments, training=False)[: -len(arguments)])
        if graph_of(model) is None:
            every, is_chain = [*self._ports, *self._pins], isinstance(model, self._keras.Sequential)
            tensors = {"inputs" if is_chain else name: self._convert(given[name]) for name in every}
            # Keras marks a model as built when it is first called.
            directly = not model.built and not is_own_module(type(model).call.__module__)
            return mapped(self._array, subclasses.run(model, tensors, directly))
        graph = self._graph
        nested = graph._inputs_struct if hasattr(graph, "_inputs_struct") else graph._nested_inputs
        names = {id(x): name for name, x in self._inputs.items()}
        # `call` skips the check of declared sizes, which `shapes=` may have opened.
        return mapped(self._array, model.call(mapped(lambda x: self._tensor(given, names[id(x)]), nested)))

    def _tensor(self, given: Mapping[str, Array], name: str) -> Any:
        """An input that the chosen outputs do not need gets ones."""
        declared = self._inputs[name]
        shape = [size or 1 for size in declared.shape]
        array = given[name] if name in given else np.ones(shape)
        array = array.reshape([1] * len(shape)) if name in self._pins and not array.ndim else array
        return self._convert(array.astype(getattr(declared.dtype, "name", declared.dtype)))

    def _convert(self, array: Array) -> Any:
        if hasattr(self._keras, "ops"):
            return self._keras.ops.convert_to_tensor(array)
        return self._keras.backend.constant(array, array.dtype.name)

    def _array(self, tensor: Any) -> Array:
        array = np.array(self._keras.ops.convert_to_numpy(tensor) if hasattr(self._keras, "ops") else tensor)
        return array.astype(np.float32) if "float16" in array.dtype.name else array

    @contextmanager
    def _starting_from(self, feeds: Mapping[str, Array]) -> Iterator[None]:
        """Stateful layers start from zero, or from what is fed. All that a call may assign is put back."""
        seeds = _global_seeds(self._keras)
        changing = [*self._states.values(), *self._model.non_trainable_variables, *seeds]
        found = [(variable, self._array(variable)) for variable in changing]
        try:
            for name, variable in self._states.items():
                fed = feeds[name] if name in self._fed else np.zeros(variable.shape)
                variable.assign(fed.astype(self._array(variable).dtype))
            yield
        finally:
            for variable, array in found:
                if not np.array_equal(self._array(variable), array):
                    variable.assign(array)


def _global_seeds(keras: Any) -> list[Any]:
    """The state that `keras.random` draws from when it is given no seed. tf-keras has none."""
    if not hasattr(keras, "ops"):
        return []
    held = importlib.import_module("keras.src.backend.common.global_state")
    generator = held.get_global_attribute("global_seed_generator")
    return [] if generator is None else [generator.state]


def _states(layer: Any, path: list[str]) -> Iterator[tuple[str, Any]]:
    """The variables of stateful layers, under the names that the importer gives them."""
    stem = "/".join(path)
    for inner in getattr(layer, "layers", ()):
        yield from _states(inner, [*path, inner.name])
    if hasattr(layer, "forward_layer"):
        sides = {f"{stem}_forward": layer.forward_layer, f"{stem}_backward": layer.backward_layer}
    else:
        sides = {stem: layer} if hasattr(layer, "cell") else {}
    for name, side in sides.items():
        if side.stateful:
            yield from ((f"{name}_state{number}", x) for number, x in enumerate(flatten(side.states)))


def _leaves(tree: Tree, results: Any) -> list[Array]:
    """Keras may order a dict of outputs otherwise than the engine does."""
    if isinstance(tree, Branch) and tree.kind == "dict" and isinstance(results, dict):
        return [
            y for key, child in zip(tree.keys, tree.children) for y in _leaves(child, results.get(key, []))
        ]
    if isinstance(tree, Branch) and isinstance(results, list | tuple) and len(results) == len(tree.children):
        return [y for pair in zip(tree.children, results) for y in _leaves(*pair)]
    return flatten(results)


def _loaded(path: Path) -> Any:
    model, version = read_file(path)
    if (name := needs_code(model, version)) is not None:
        raise UnsupportedError(
            f"layer {name!r} in {path} is custom or stored code, which rnnc never runs; "
            "load the model in Keras yourself, and pass that to verify"
        )
    package, project = ("keras", "keras") if version.since(3) else ("tf_keras", "tf-keras")
    try:
        keras = importlib.import_module(package)
    except ImportError:
        raise UnsupportedError(
            f"verifying a Keras {version.number[0]} file needs {project}; install it and TensorFlow with pip"
        ) from None
    try:
        with running_source():
            return keras.models.load_model(str(path), compile=False)
    except SourceError as error:
        raise UnsupportedError(f"{project} cannot load {path}, so it is no reference: {error}") from None
