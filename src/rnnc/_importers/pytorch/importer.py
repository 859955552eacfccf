"""From a module and an example to a program."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rnnc import _trace as t
from rnnc._analysis.draws import samples
from rnnc._errors import InputError, UnsupportedError
from rnnc._importers.options import Options
from rnnc._importers.pytorch import converters, memory  # noqa: F401 (converters fill the registry)
from rnnc._importers.pytorch.arguments import Arguments
from rnnc._importers.pytorch.conditions import IrregularLoopError
from rnnc._importers.pytorch.diagnosis import explained, refuse_drifting, works_when_longer
from rnnc._importers.pytorch.generator import new_generator
from rnnc._importers.pytorch.kept_state import KeptState
from rnnc._importers.pytorch.modules import unscripted, unwrapped
from rnnc._importers.pytorch.proxy import Proxy, half_type
from rnnc._importers.pytorch.python import calls, machine, tensors
from rnnc._importers.pytorch.python.exceptions import Raised
from rnnc._importers.pytorch.python.frames import UNBOUND
from rnnc._importers.pytorch.python.generators import refuse_abandoned
from rnnc._importers.pytorch.realising import note_made, realised
from rnnc._importers.pytorch.restarts import Tracing
from rnnc._importers.pytorch.results import Results
from rnnc._importers.pytorch.selection import chosen_results
from rnnc._importers.pytorch.session import CaptureState, Restart, Session, at_line, session
from rnnc._importers.pytorch.training import import_for_training
from rnnc._importers.unused import without_unused_inputs
from rnnc._importers.weights import are_kept_apart, fine_tuning
from rnnc._ir.program import Program, Tree
from rnnc._ir.types import TensorType
from rnnc._trace import Tensor


def import_module(model: torch.nn.Module, options: Options) -> Program:
    model = unwrapped(unscripted(model))
    capture = partial(_captured, arguments=Arguments(model, options), options=options)
    tuning = fine_tuning.get()
    return capture(model) if tuning is None else import_for_training(model, capture, tuning)


def _captured(model: torch.nn.Module, arguments: Arguments, options: Options) -> Program:
    def capture() -> Program:
        try:
            return _captured_once(model, arguments, options, keeps_state=False)
        except UnsupportedError as error:
            if are_kept_apart() or not memory.is_about_state(error):
                raise
        return _captured_once(model, arguments, options, keeps_state=True)

    return arguments.captured(capture)


def _captured_once(
    model: torch.nn.Module, arguments: Arguments, options: Options, keeps_state: bool
) -> Program:
    importer = _Importer(model, arguments, options, keeps_state)
    try:
        program = importer.trace()
    except InputError:
        raise
    except Exception as error:  # a converter may raise anything
        raise explained(error, model, arguments) from error
    if importer.changed is not None:
        why = memory.carries_state(importer.changed)
        refuse_drifting(model, arguments, program.graph.input_types, why, samples(program.graph))
    return without_unused_inputs(program) if options.outputs else program


class _Importer:
    def __init__(
        self, model: torch.nn.Module, arguments: Arguments, options: Options, keeps_state: bool
    ) -> None:
        self._model, self._arguments, self._outputs = model, arguments, options.outputs
        self._inputs, found = arguments.ports(options.shapes)
        self._capture = CaptureState(arguments.arrays, set(found.hints) - set(found.keep), arguments.unread)
        self._tracing = Tracing(self._capture, found.types, found.hints, found.keep)
        self._layer_names = {id(module): name for name, module in reversed([*model.named_modules()])}
        self.changed: str | None = None  # the name of something that outlives a call, and that it changed
        self._apart: set[int] = set()
        self._state = KeptState(model, self._retype_state) if keeps_state else None

    def trace(self) -> Program:
        graph, guards = self._tracing.trace(self._forward)
        results = self._chosen or self._results
        inputs = tuple(replace(x, is_apart=i in self._apart or None) for i, x in enumerate(self._inputs))
        program = Program(graph, guards, inputs, (*results.ports,), self._arguments.tree, results.tree)
        program = replace(program, half=half_type(self._model.parameters()))
        return program if self._state is None else self._state.with_ports(program)

    def _forward(self, *inputs: Tensor) -> list[Tensor]:
        model, wanted = self._model, self._outputs or ()
        current = Session(self._capture, inputs, calls.call, machine.result_of)
        with current.active(), t.layer(type(model).__name__), torch.no_grad():
            current.generator = new_generator()
            current.modules = [model]
            current.layer_names = self._layer_names
            current.modes["grad"] = are_kept_apart()
            current.layer_results |= {name: UNBOUND for name in self._layer_names.values() if name in wanted}
            if self._state is None:
                self._run(model)
                self.changed, following = memory.refuse_state(model, partial(self._called, model)), []
            else:
                following = self._state.captured(inputs[len(self._inputs) :], self._run)
            return (self._chosen or self._results).tensors + following

    def _run(self, forward: Any) -> tuple[Tree, list[Tensor]]:
        """Calls the model, or a function in its place. Gives the results that the engine is to have."""
        current = session()
        try:
            with self._tracing.gathering():
                self._results = self._called(forward)
        except IrregularLoopError as error:
            if self._tracing.equalities:
                raise Restart from None
            if not works_when_longer(self._model, self._arguments, self._tracing.types, error.count):
                t.fix(error.count, "the model has no more steps")
            raise
        if self._tracing.equalities:
            raise Restart
        layers = dict.fromkeys(self._layer_names.values(), UNBOUND) | realised(current.layer_results)
        layers = {
            name: x for name, x in layers.items() if x is not UNBOUND or name not in current.layer_results
        }
        self._chosen = chosen_results(self._outputs, self._results, layers) if self._outputs else None
        if not (wanted := self._chosen or self._results).tensors:
            raise UnsupportedError("the model returns no tensor")
        return wanted.tree, wanted.tensors

    def _retype_state(self, types: list[TensorType]) -> None:
        count = len(self._inputs)
        self._tracing.types = [*self._tracing.types[:count], *types]
        zeros = [np.zeros([t.hint(size) or 0 for size in x.shape], x.dtype.numpy) for x in types]
        self._capture.example = [*self._capture.example[:count], *zeros]

    def _called(self, forward: Any) -> Results:
        """Runs the model, on new arguments round the graph's inputs."""
        proxies = [Proxy.of(x, getattr(torch, port.dtype)) for x, port in zip(session().inputs, self._inputs)]
        call = tensors.call_traced(self._arguments.bound, proxies)
        note_made(call)
        session().arguments |= call.positions
        try:
            value = calls.call(forward, call.args, call.kwargs)
        except Raised as raised:
            raise UnsupportedError(
                f"forward raises {raised.error!r}{at_line(raised.line)} when its sizes and values are not "
                "known; fix the sizes with shapes=, or describe that layer with @rnnc.converter"
            ) from None
        refuse_abandoned()
        self._apart = session().apart | call.written_positions() if len(self._inputs) > 1 else set()
        return Results(realised(value, call.made.values()), call)
