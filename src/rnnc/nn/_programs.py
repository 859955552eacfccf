"""Tracing a method of a model into a program."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rnnc import _trace as t
from rnnc._errors import InputError, UnsupportedError
from rnnc._importers.options import Options
from rnnc._importers.signature import Declared, as_array, check_names, signature
from rnnc._importers.unused import without_unused_inputs
from rnnc._ir.dims import Expr
from rnnc._ir.graph import Graph
from rnnc._ir.program import Branch, Port, Program, Tree
from rnnc._ir.types import stored_elements
from rnnc._ops import Constant
from rnnc._runtime.nesting import nester
from rnnc._trace.tensor import copied
from rnnc.nn._parameter import parameter_lock
from rnnc.nn._scope import Layer, members, root_scope
from rnnc.nn._snapshot import Snapshot
from rnnc.tensor._trees import flatten, leaf_names

_Kind = inspect.Parameter


class Method(NamedTuple):
    """A function of a model that can be compiled, with the signature that names its inputs."""

    model: Layer
    function: Callable[..., Any]
    parameters: Callable[[], list[inspect.Parameter]]  # found lazily, since only compiling needs them

    @staticmethod
    def of(model: Layer, function: Callable[..., Any], like: Callable[..., Any] | None = None) -> "Method":
        """A method with the signature of `like`, or else of `function`."""
        return Method(model, function, lambda: list(inspect.signature(like or function).parameters.values()))

    def positions(self, count: int) -> list[str]:
        """The names of the arguments that may come by position, with `count` of them for *args."""
        names = []
        for item in self.parameters():
            if item.kind == _Kind.VAR_POSITIONAL:
                names += [f"{item.name}_{index}" for index in range(count)]
            elif item.kind in (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD):
                names.append(item.name)
        return names

    def by_name(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], skip: Sequence[str] = ()
    ) -> dict[str, Any]:
        names = [name for name in self.positions(len(args)) if name not in skip]
        if len(args) > len(names):
            title = type(self.model).__name__
            raise InputError(f"{len(args)} arguments were given, but {title} takes {names}")
        if twice := [name for name in names[: len(args)] if name in kwargs]:
            raise InputError(f"argument {twice[0]!r} is given both by position and by name")
        return {**dict(zip(names, args)), **kwargs}

    def in_order(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments in the signature's order, with defaults for any gaps. It refuses an invalid call."""
        named = [p for p in self.parameters() if p.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)]
        positions = self.positions(len(given))
        if not any(p.kind == _Kind.VAR_KEYWORD for p in self.parameters()):
            check_names(given, list(dict.fromkeys([*positions, *(p.name for p in named)])), "the call")
        if missing := [p.name for p in named if p.default is p.empty and p.name not in given]:
            raise InputError(f"{type(self.model).__name__} needs {missing[0]!r}, which is missing; pass it")
        count = max((index + 1 for index, name in enumerate(positions) if name in given), default=0)
        defaults = {p.name: p.default for p in named}
        return {**{name: defaults.get(name) for name in positions[:count]}, **given}

    def call(self, arguments: Mapping[str, Any]) -> Any:
        rest = dict(arguments)
        args = [rest.pop(name) for name in self.positions(len(rest)) if name in rest]
        return self.function(*args, **rest)


def program_for_options(method: Method, options: Options) -> Program:
    """What `rnnc.compile` asks for."""
    example, pinned = options.example, dict(options.pin)
    if not isinstance(example, Mapping):
        values = example or ()
        covers_pinned = len(values) > len([x for x in method.positions(len(values)) if x not in pinned])
        example = method.by_name(values, {}, () if covers_pinned else list(pinned))
    taken: list[Any] = []
    nested = {x for key, value in example.items() for x in leaf_names(flatten(value, taken), key)}
    shaped = {name: _SHAPE_ONLY for name in options.shapes if name not in nested and name not in example}
    if not example and not shaped:
        raise InputError("the model needs an example of its arguments, rnnc.compile(model, (x,)), or shapes=")
    program = program_of(method, {**example, **shaped}, options)
    return program if options.outputs is None else without_unused_inputs(program)


_SHAPE_ONLY = object()  # a float32 input that has no example


def program_of(method: Method, given: Mapping[str, Any], options: Options | None = None) -> Program:
    """Traces a call with the arguments `given` by name. `options` may pin others, and choose outputs."""
    pinned, shapes, chosen = (options.pin, options.shapes, options.outputs) if options else ({}, {}, None)
    ordered = method.in_order({**given, **pinned})
    values: list[Any] = []
    tree = flatten({key: x for key, x in ordered.items() if key not in pinned}, values, fix_numbers=True)
    assert isinstance(tree, Branch)
    names = _distinct([x for key, item in zip(tree.keys, tree.children) for x in leaf_names(item, str(key))])
    examples = {name: _example(name, x) for name, x in zip(names, values) if x is not _SHAPE_ONLY}
    is_wide = any(isinstance(x, Layer) and x._takes_doubles() for _, x in members(method.model))
    wide = {name for name, x in examples.items() if is_wide and x.dtype.kind == "f"}
    declared = [Declared(name, np.dtype(np.float64) if name in wide else None) for name in names]
    inputs = signature(declared, shapes, examples)
    results: list[Tree] = []

    def run(*tensors: t.Tensor) -> list[t.Tensor]:
        arguments = nester(tree)(tensors) | mapped(copied, dict(pinned), fix_numbers=True)
        with root_scope(method.model) as scope:
            result = method.call(arguments)
        result_tree, outputs = _flat_result(result, method.model)
        if chosen is not None:
            known = {**scope.results, **dict(zip(_distinct(leaf_names(result_tree, "")), outputs))}
            result_tree, outputs = _flat_result(_picked(chosen, known), method.model)
        results.append(result_tree)
        return outputs

    with parameter_lock():
        graph, guards = t.trace(run, inputs.types, inputs.hints, inputs.keep)
        snapshot = Snapshot(method.model)
        if snapshot.holds_tensors() or snapshot.may_vary():
            # If the next call would read a tensor that was left in an attribute, a second trace raises.
            again, _ = t.trace(run, graph.input_types, inputs.hints, inputs.keep)
            if snapshot.may_vary() and _constants(again) != _constants(graph):
                raise UnsupportedError(
                    f"{type(method.model).__name__} computes with other numbers each time it runs, as from a "
                    "random generator or a clock, and compiling would freeze them; pass them as an argument"
                )
    result_tree = results[-1]
    output_names = _distinct(leaf_names(result_tree, ""))
    if chosen is not None and isinstance(result_tree, Branch):
        result_tree = replace(result_tree, kind="tuple", keys=()) if chosen[1:] else result_tree.children[0]
    return Program(
        graph,
        guards,
        tuple(Port(name, dtype.name) for name, dtype in zip(names, inputs.dtypes)),
        tuple(Port(name, y.dtype.value) for name, y in zip(output_names, graph.output_types)),
        tree,
        result_tree,
    )


def _constants(graph: Graph) -> list[bytes]:
    return [stored_elements(x.op.array).tobytes() for x in graph.walk() if isinstance(x.op, Constant)]


def _example(name: str, value: Any) -> Any:
    array = as_array(value, f"input {name!r}")
    if not array.size:
        raise InputError(f"input {name!r} has shape {list(array.shape)}; give each axis a size of 1 or more")
    return array


def mapped(function: Callable[[Any], Any], value: Any, fix_numbers: bool = False) -> Any:
    """`value` with `function` applied to each tensor or array that is nested in it."""
    leaves: list[Any] = []
    return nester(flatten(value, leaves, fix_numbers=fix_numbers))([function(leaf) for leaf in leaves])


def _flat_result(result: Any, model: Layer) -> tuple[Tree, list[t.Tensor]]:
    leaves: list[Any] = []
    tree = flatten(result, leaves, fix_numbers=True)
    strange = [x for x in leaves if not isinstance(x, t.Tensor | Expr | np.ndarray | np.generic | list)]
    if strange or not leaves:
        found = f"a {type(strange[0]).__name__}" if strange else f"{result!r:.80}"
        raise UnsupportedError(
            f"{type(model).__name__} returns {found}; return tensors, alone or in tuples, lists and dicts"
        )
    return tree, [copied(leaf) for leaf in leaves]


def _picked(names: Sequence[str], known: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"outputs= names {unknown}, but the model's layers and outputs are {list(known)}")
    return {name: known[name] for name in names}


def _distinct(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)
