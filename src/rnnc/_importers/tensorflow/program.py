"""From a model and the user's options to a program."""

from collections.abc import Sequence
from typing import Any

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers import sizes
from rnnc._importers.inputs import inputs_of
from rnnc._importers.options import Options
from rnnc._importers.signature import Declared, check_names, example_arrays
from rnnc._importers.tensorflow import values
from rnnc._importers.tensorflow.arrays import port_dtype
from rnnc._importers.tensorflow.interface import Input, Interface, interface_of
from rnnc._importers.tensorflow.model import Model, read_model
from rnnc._importers.tensorflow.operators.variables import as_fed, check_assignments
from rnnc._importers.tensorflow.protos import reading
from rnnc._importers.tensorflow.scope import MissingConverterError, Scope, missing_converters
from rnnc._importers.tensorflow.values import Typed
from rnnc._ir.graph import IllTypedError
from rnnc._ir.program import Branch, Port, Program, Tree
from rnnc._trace import Operand, Tensor


def import_model(model: Any, options: Options) -> Program:
    """`model` is a path or a GraphDef."""
    source = read_model(model)
    named = [*options.shapes, *options.pin, *(options.example if isinstance(options.example, dict) else ())]
    with reading("the model's interface"):
        interface = interface_of(source, options.outputs, named)
    try:
        with reading("the graph"):
            return _traced(source, interface, options)
    except UnsupportedError as error:
        # Only now, because an operator in a branch that is never taken needs no converter.
        with reading("the graph"):
            missing = missing_converters(source, interface.function)
        if isinstance(error, MissingConverterError):
            raise missing or error from None
        advice = ". Check the inputs' shapes; shapes= overrules the file's" * isinstance(error, IllTypedError)
        raise type(error)(
            f"{error}{advice}" + (f"\nBesides, {missing}" if missing else "")
        ) from error.__cause__


def _traced(model: Model, interface: Interface, options: Options) -> Program:
    everything = [*interface.inputs, *interface.unused]
    check_names(options.shapes, everything, "shapes=")
    check_names(options.pin, everything, "pin=")
    is_by_name = isinstance(options.example, dict)
    examples = example_arrays(options.example, everything if is_by_name else [*interface.inputs], options.pin)
    declared = [_declared(name, item) for name, item in interface.inputs.items()]
    inputs = inputs_of(declared, options, examples)
    names, given, pinned = inputs.names, inputs.signature, inputs.pinned
    dtypes = dict(zip(names, given.dtypes)) | {name: array.dtype for name, array in pinned.items()}
    results: list[Typed] = []

    def function(*tensors: Tensor) -> Sequence[Tensor]:
        fed: dict[str, Operand] = {**dict(zip(names, tensors)), **pinned}
        arguments = [
            as_fed(model.nodes[item.ref.node], Typed(fed[name], values.element_for(dtypes[name])))
            for name, item in interface.inputs.items()
        ]
        with sizes.symbolic_evaluation():
            scope = Scope(model)
            items = scope.run(interface.function, arguments, interface.function.results)
            check_assignments(scope, interface.function)
            results[:] = [
                values.tensor(y, f"the output {name!r}") for name, y in zip(interface.outputs, items)
            ]
        return results

    graph, guards = t.trace(function, given.types, given.hints, given.keep, given.declared)
    return Program(
        graph,
        guards,
        inputs.ports,
        tuple(Port(name, port_dtype(y.element).name) for name, y in zip(interface.outputs, results)),
        inputs.arguments,
        _nesting(interface),
    )


def _nesting(interface: Interface) -> Tree:
    ports = tuple(range(len(interface.outputs)))
    if len(ports) == 1:
        return 0
    return (
        Branch("dict", ports, tuple(interface.outputs)) if interface.is_signature else Branch("tuple", ports)
    )


def _declared(name: str, item: Input) -> Declared:
    try:
        return Declared(name, None if item.element is None else port_dtype(item.element), item.shape)
    except UnsupportedError as error:
        raise UnsupportedError(f"input {name!r}: {error}") from None
