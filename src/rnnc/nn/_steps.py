"""Compiled steps: programs that take the weights as inputs, and may update them in place."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from rnnc._backends import Executable, Settings, backend_for, build
from rnnc._errors import InputError
from rnnc._host import fork_safety
from rnnc._ir.graph import Graph
from rnnc._ir.program import Branch, Port, leaves
from rnnc._ir.types import Array
from rnnc._runtime.arrays import Converter
from rnnc._runtime.nesting import Signature, nester
from rnnc.nn._atomic_updates import with_atomic_updates
from rnnc.nn._parameter import parameter_lock
from rnnc.nn._programs import Method, program_of
from rnnc.nn._scope import members
from rnnc.nn._snapshot import KEPT_IN_EVAL, MODE
from rnnc.nn._state import Setup
from rnnc.nn._variables import StepTrace, current_step
from rnnc.tensor._control import loop_counters


class Step:
    """Called as an engine is. It serves for as long as the model's settings stay, whatever the weights."""

    def __init__(self, method: Method, given: Mapping[str, Any], training: bool, setup: Setup) -> None:
        traces: list[StepTrace] = []
        layers = (item for _, item in members(method.model) if item is not method.model)
        kept_in_eval = {id(x) for _, x in members([x for x in layers if vars(x).get(MODE) == KEPT_IN_EVAL])}

        def recorded(*args: Any, **kwargs: Any) -> Any:
            step = StepTrace(setup.random, training, kept_in_eval)
            traces.append(step)
            tokens = current_step.set(step), loop_counters.set(() if training else None)
            try:
                result = method.function(*args, **kwargs)
            finally:
                current_step.reset(tokens[0])
                loop_counters.reset(tokens[1])
            if step.draws or step.must_be_finite:  # the count of steps seeds the next masks and shuffle
                step.write(setup.random, step.read(setup.random) + np.array([0, 1]))
            return result, tuple(step.must_be_finite), tuple(x[-1] for x in step.versions.values() if x[1:])

        program = program_of(method._replace(function=recorded), given)
        graph, count = program.graph, len(program.inputs)
        step = next(trace for trace in traces if trace.builder.owns(graph.outputs[0]))
        assert isinstance(program.results, Branch)
        result, watched, updated = program.results.children

        self._variables = [(variable, bool(versions[1:])) for variable, versions in step.versions.items()]
        written = [count + index for index, (_, is_written) in enumerate(self._variables) if is_written]
        in_place = dict(zip(leaves(updated), written))
        self._watched = list(leaves(watched))
        self._result_count = len(list(leaves(result)))

        held = [versions[0].value for versions in step.versions.values()]
        graph = step.differentiator.shared(Graph((*graph.inputs, *held), graph.nodes, graph.outputs))
        ports = [Port(f"variable {index}", value.type.dtype.value) for index, value in enumerate(held)]
        self._program = replace(
            program,
            graph=with_atomic_updates(graph, in_place, self._watched) if in_place else graph,
            inputs=(*program.inputs, *ports),
        )
        self.input_count, self.loss_notes = count, step.loss_notes
        self._settings = Settings(setup.threads, in_place)
        self._executable: Executable | None = None
        self._signature = Signature(program.arguments, program.inputs)
        self._converter = Converter(program.inputs, program.outputs[: self._result_count])
        self._nest = nester(result)
        self._turn = _updating if in_place else nullcontext

    def _compiled(self) -> Executable:
        """Compiles on the first call, since `fit` traces some steps only to look at their graphs."""
        with parameter_lock():
            if self._executable is None:
                self._executable = build(backend_for(), self._program, self._settings)
            return self._executable

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        executable = self._executable or self._compiled()
        arrays, as_torch = self._converter.arrays(self._signature.from_call(args, kwargs))
        with self._turn():
            held = [x._writable() if is_written else x._values() for x, is_written in self._variables]
            outputs = executable.run(arrays + held)
        _require_finite([outputs[index] for index in self._watched])
        return self._nest(self._converter.results(outputs[: self._result_count], as_torch))


_update = threading.Lock()


@contextmanager
def _updating() -> Iterator[None]:
    """Steps that write take turns, since models may share weights. A fork waits for the step to end."""
    with fork_safety.delayed(), _update:
        yield


def _require_finite(watched: list[Array]) -> None:
    for loss, norm in zip(watched[::2], watched[1::2]):
        if not np.isfinite(loss):
            raise InputError(
                f"the loss is {float(loss)}, so no weight was changed; look for NaN or infinity "
                "in the batch, and for a log or a division that meets zero, or lower the learning rate"
            )
        if not np.isfinite(norm):
            raise InputError(
                f"the loss is {float(loss):g} but its gradient is not finite, so no weight was changed; "
                "look for a sqrt or a power of zero, or lower the learning rate"
            )
