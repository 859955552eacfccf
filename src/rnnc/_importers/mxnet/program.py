"""From a checkpoint and the user's options to a program."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from rnnc import _trace as t
from rnnc._errors import InputError
from rnnc._importers.inputs import inputs_of
from rnnc._importers.mxnet import interface
from rnnc._importers.mxnet.checkpoint import read_checkpoint
from rnnc._importers.mxnet.elements import Integers, typed
from rnnc._importers.mxnet.ordering import step_by_step
from rnnc._importers.mxnet.training import note_training_rules
from rnnc._importers.mxnet.walker import Walker, has_open_axes, reads, refuse_unsupported
from rnnc._importers.options import Options
from rnnc._importers.signature import check_names, example_arrays
from rnnc._importers.weights import as_weight, fine_tuning
from rnnc._ir.graph import IllTypedError
from rnnc._ir.program import Branch, Port, Program
from rnnc._ir.types import Array, DType
from rnnc._trace import Tensor


def import_checkpoint(path: Path, options: Options) -> Program:
    checkpoint = read_checkpoint(path)
    graph = checkpoint.graph
    wanted = interface.chosen_outputs(graph, options.outputs)
    nodes = step_by_step(graph.needed_for(wanted.values(), reads))
    refuse_unsupported(nodes)
    if (tuning := fine_tuning.get()) is not None:
        note_training_rules(nodes, tuning)

    named = {*options.shapes, *options.pin, *(options.example if isinstance(options.example, dict) else ())}
    arguments = interface.input_names(checkpoint, named)
    variables = {node.name: node for node in nodes if node.is_variable}
    unnamed = [variables[name] for name in arguments if name in variables and name not in named]
    interface.check_weights(checkpoint, unnamed, options.outputs is None)
    check_names(options.shapes, arguments, "shapes=")
    check_names(options.pin, arguments, "pin=")
    unused = [name for name in arguments if name not in variables]
    examples = example_arrays(options.example, arguments, [*options.pin, *unused])

    described = {*examples, *options.shapes}
    declared = [
        interface.declared(variables[name], graph, bool(described) and name not in {*described, *options.pin})
        for name in arguments
        if name in variables
    ]
    inputs = inputs_of(declared, options, examples)
    names, given, pinned = inputs.names, inputs.signature, inputs.pinned
    if not names:
        raise InputError(f"the outputs {list(wanted)} depend on no input; choose others with outputs=")
    stored = {name: x for name, x in (checkpoint.weights | pinned).items() if name in variables}
    constants = {name: _widened(x) for name, x in stored.items() if name not in names}
    is_open = has_open_axes(nodes)
    results: list[Tensor] = []

    def function(*tensors: Tensor, types_only: bool = False) -> Sequence[Tensor]:
        values = {
            name: t.typed_constant(x)
            if name in pinned
            else typed(as_weight(x, name, name), stored[name].dtype.name)
            for name, x in constants.items()
        } | dict(zip(names, tensors))
        for name in (*names, *pinned):
            values[name] = t.cast(values[name], DType.of(np.dtype(interface.dtype_of(variables[name]))))
        walker = Walker(types_only)

        def run() -> list[Tensor]:
            walker.run(nodes, {node: values[node.name] for node in nodes if node.is_variable})
            return [walker.find(entry) for entry in wanted.values()]

        if is_open:
            walker.axes.settle(run)
        results[:] = run()
        return results

    try:
        # Each axis that gets settled starts the trace again, and a cell's states have many.
        sketch, _ = t.trace(partial(function, types_only=True), given.types, given.hints, given.keep)
        traced, guards = t.trace(function, sketch.input_types, given.hints, given.keep, given.declared)
    except IllTypedError as error:
        raise IllTypedError(f"{error}. Check the inputs' shapes, which an MXNet file does not hold") from None
    outputs = [
        Port(name, y.element if isinstance(y, Integers) else y.dtype.value)
        for name, y in zip(wanted, results)
    ]
    return Program(
        traced,
        guards,
        inputs.ports,
        tuple(outputs),
        inputs.arguments,
        0 if len(wanted) == 1 else Branch("tuple", tuple(range(len(wanted)))),
    )


def _widened(array: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(DType.of(array.dtype).numpy, copy=False)
