"""A module's arguments, as ports and a tree."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from rnnc import _trace as t
from rnnc._errors import InputError, UnsupportedError
from rnnc._importers.defaults import with_required
from rnnc._importers.options import Options
from rnnc._importers.pytorch.calls import Call
from rnnc._importers.pytorch.complex_proxy import Complex
from rnnc._importers.pytorch.containers import LITERALS
from rnnc._importers.pytorch.counters import Varying, field_of, varying_numbers
from rnnc._importers.pytorch.example_types import accepted_types
from rnnc._importers.pytorch.measuring import UsedAsSize
from rnnc._importers.pytorch.numbers import number
from rnnc._importers.pytorch.proxy import Proxy
from rnnc._importers.pytorch.sequences import Steps
from rnnc._importers.pytorch.session import outside_tracing
from rnnc._importers.pytorch.sharing import Copy
from rnnc._importers.pytorch.templates import Input, Setting, Splitter
from rnnc._importers.pytorch.unreadable import Unreadable
from rnnc._importers.signature import Axis, Declared, Signature, check_names, signature
from rnnc._ir.program import Branch, Fixed, Port, Program, Tree
from rnnc._ir.types import Array

_Kind = inspect.Parameter


class Arguments:
    """The example, split into the arrays that become inputs and the nesting round them."""

    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        self._parameters, self._pin = _parameters(model), dict(options.pin)
        self._given, self._named = self._by_name(options.example), set(options.shapes)
        self._varying = Varying()
        self._split()
        self._settle_types(model)
        if self._example.settings:
            with outside_tracing():
                varying = varying_numbers(self._example, partial(self._trial, Copy(model)))
            self._vary(varying)

    def captured(self, capture: Callable[[], Program]) -> Program:
        """Runs `capture`, and again if a number that was guessed to be an input has to be compiled in.

        The guess rests on the path that the example takes, whereas the capture sees every path.
        """
        varying = self._varying
        try:
            program = capture()
        except UsedAsSize as found:
            alike = (x for x in varying.unread if field_of(x) == field_of(self.names[found.position]))
            fewer = replace(varying, unread=varying.unread.difference(alike))
        except UnsupportedError:
            if not varying.names:
                raise
            fewer = (
                replace(varying, data=set(), unread=set()) if varying.data or varying.unread else Varying()
            )
        else:
            used = {x for node in program.graph.nodes for x in node.inputs}
            read = {port.name for port, x in zip(program.inputs, program.graph.inputs) if x in used}
            if varying.unread.isdisjoint(read):
                return program
            fewer = replace(varying, unread=varying.unread - read)
        self._vary(fewer)
        return self.captured(capture)

    @property
    def names(self) -> list[str]:
        return self._example.names

    @property
    def unread(self) -> list[int]:
        return [position for position, name in enumerate(self.names) if name in self._varying.unread]

    @property
    def arrays(self) -> list[Array]:
        return self._example.arrays

    @property
    def inputs(self) -> list[Input]:
        return self._example.inputs

    def ports(self, shapes: Mapping[str, Sequence[Axis]]) -> tuple[tuple[Port, ...], Signature]:
        """The inputs, and their types with the axes that `shapes` gives."""
        paired = {name for name, x in zip(self.names, self.inputs) if x.is_complex}
        shapes = {name: (*shape, 2) if name in paired else shape for name, shape in shapes.items()}
        declared = [Declared(name, x.dtype) for name, x in zip(self.names, self.arrays)]
        found = signature(declared, shapes, dict(zip(self.names, self.arrays)))
        pairs = zip(self.names, found.dtypes)
        return tuple(Port(name, x.name, is_complex=name in paired or None) for name, x in pairs), found

    def _vary(self, varying: Varying) -> None:
        """Splits the example again, with the types that were settled."""
        settled, self._varying = self._example, varying
        self._split()
        typed = dict(zip(settled.names, settled.arrays))
        self._example.arrays = [typed.get(name, x) for name, x in zip(self.names, self.arrays)]
        self._example.pinned = settled.pinned

    def _split(self) -> None:
        self._example = Splitter(self._pin, self._named | self._varying.names)
        self._templates: dict[str, Any] = {}
        trees: dict[str, Tree] = {}
        for name, value in self._given.items():
            self._templates[name], part = self._example.split(name, value)
            if name not in self._pin:
                trees[name] = part
        for item in self._parameters:  # so that a caller may spell out a default
            if item.name not in self._templates and isinstance(item.default, LITERALS):
                trees[item.name] = Fixed(item.default)
        order = [*self._positional_names(len(self._templates)), *trees]
        trees = {name: trees[name] for name in order if name in trees}
        check_names(sorted(self._example.unpinned), [*self._templates, *self.names], "pin=")
        tree = Branch("dict", tuple(trees.values()), tuple(trees))
        self.tree = with_required(tree, self._parameters, self._pin)

    def _settle_types(self, model: torch.nn.Module) -> None:
        example, count = self._example, len(self.arrays)

        def run(arrays: Sequence[Array]) -> Any:
            example.pinned = list(arrays[count:])
            return run_real(model, self, arrays[:count])

        arrays = accepted_types(model, [*example.arrays, *example.pinned], run)
        example.arrays, example.pinned = arrays[:count], arrays[count:]

    def _trial(
        self, copy: Copy, arrays: Sequence[Array], settings: Mapping[str, Any]
    ) -> tuple[Any, Call] | None:
        with torch.no_grad(), torch.random.fork_rng([], is_only_thread()):
            call = self.bound([torch.from_numpy(array.copy()) for array in arrays], settings)
            try:
                return copy(*call.args, **call.kwargs), call
            except Exception:  # the model's own code may raise anything
                return None

    def call(self, model: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Calls `model` with `values`, which are tensors, in place of the example's arrays."""
        call = self.bound(values)
        return model(*call.args, **call.kwargs)

    def bound(
        self, values: Sequence[Any], settings: Mapping[str, Any] | None = None, hides: bool = True
    ) -> Call:
        """New arguments round `values`, which are real tensors or proxies. `settings` overrule numbers.

        Once a capture has shown that the model does not use them, the unreadable fields need not be hidden.
        """

        def leaf(template: Input | Setting | Unreadable) -> Any:
            if isinstance(template, Unreadable):
                return template if hides else self._example.hidden.get(id(template), template)
            if isinstance(template, Setting):
                return (settings or {}).get(template.name, template.value)
            value = values[template.position]
            if template.is_complex:
                return Complex.of_pairs(value) if isinstance(value, Proxy) else torch.view_as_complex(value)
            if not isinstance(value, Proxy):
                return value.tolist() if template.is_python else value
            if (name := self.names[template.position]) in self._varying.sizes:
                other, axis = self._varying.sizes[name]
                size = values[self.names.index(other)].form.shape[axis]
                t.check_range(
                    value.read(),
                    size,
                    size,
                    f"{name!r}, which must be the size of axis {axis} of {other!r}: value",
                )
                return number(size)
            if template.is_python:
                numbers: Any = value.tolist() if value.ndim else Proxy.of_numbers(value.read())
                return list(numbers.parts) if type(numbers) is Steps else numbers
            if template.width is not None:
                value.width = template.width
            return value

        positional = takewhile(self._templates.__contains__, self._positional_names(len(self._templates)))
        return Call(self._example, self._templates, list(positional), leaf)

    def _positional_names(self, count: int) -> list[str]:
        names = []
        for item in self._parameters:
            if item.kind == _Kind.VAR_POSITIONAL:
                names += [f"{item.name}_{index}" for index in range(count)]
            elif item.kind in (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD):
                names.append(item.name)
        return names

    def _by_name(self, example: Any) -> dict[str, Any]:
        if example is None:
            raise InputError("a PyTorch model needs an example of its arguments: rnnc.compile(model, (x,))")
        named = [p for p in self._parameters if p.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)]
        required = [p.name for p in named if p.default is p.empty and p.name not in self._pin]
        takes_any = any(p.kind == _Kind.VAR_KEYWORD for p in self._parameters)
        if isinstance(example, Mapping) and (takes_any or len(required) != 1 or required[0] in example):
            given = dict(example)
            if not takes_any:
                check_names(
                    given, self._positional_names(len(given)) + [p.name for p in named], "the example"
                )
        else:
            values = list(example) if type(example) in (tuple, list) else [example]
            order = self._positional_names(len(values))
            free = [name for name in order if name not in self._pin]
            if len(values) > len(order):
                raise InputError(f"the example has {len(values)} arguments, but forward takes {order}")
            covers_pinned = len(values) > len(free) or set(order[len(values) :]).isdisjoint(
                [*required, *self._pin]
            )
            given = dict(zip(order if covers_pinned else free, values))
        if missing := [name for name in required if name not in given]:
            raise InputError(f"the example lacks {', '.join(map(repr, missing))}, which forward needs")
        given |= {p.name: None for p in named if p.name in self._pin and p.name not in given}
        order = [*self._positional_names(len(given)), *given]
        return {name: given[name] for name in dict.fromkeys(order) if name in given}


def is_only_thread() -> bool:
    """Random generators are shared, so winding one back would make another thread draw the same again."""
    return threading.active_count() == 1


def run_real(model: torch.nn.Module, arguments: Arguments, arrays: Sequence[Array]) -> Any:
    """PyTorch's own answer, from a copy of the model."""
    with outside_tracing():
        return run_copy(Copy(model), arguments, arrays)


def run_copy(copy: Copy, arguments: Arguments, arrays: Sequence[Array]) -> Any:
    with torch.no_grad(), torch.random.fork_rng([], is_only_thread()):
        return arguments.call(copy, [torch.from_numpy(array.copy()) for array in arrays])


def _parameters(model: torch.nn.Module) -> list[inspect.Parameter]:
    return list(inspect.signature(model.forward).parameters.values())
