"""The engines behind direct calls of a model."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from rnnc._errors import InputError
from rnnc._importers.signature import as_array
from rnnc._ir.binding import bind_sizes, check_guards
from rnnc._ir.program import Program
from rnnc._runtime.engine import Engine
from rnnc.nn._parameter import tracing
from rnnc.nn._programs import Method, program_of
from rnnc.nn._scope import Layer
from rnnc.nn._snapshot import ENGINES, Snapshot
from rnnc.tensor._trees import flatten

_MOST_ENGINES = 32
_MOST_SHAPES = 1024


class Compiled(Protocol):
    _program: Program

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...


class _Engines:
    """One engine serves every size of its dynamic axes. A model that fixes an axis gets one for each size."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.compiled: list[tuple[Hashable, Compiled]] = []
        self._by_shapes: dict[Hashable, Compiled] = {}

    def find(self, form: Hashable, shapes: tuple[tuple[int, ...], ...]) -> Compiled | None:
        engine = self._by_shapes.get((form, shapes))
        if engine is None:
            engine = next((x for key, x in self.compiled if key == form and _takes(x, shapes)), None)
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes = {}
            if engine is not None:
                self._by_shapes[form, shapes] = engine
        return engine

    def add(self, form: Hashable, engine: Compiled) -> None:
        self.compiled = [(form, engine), *self.compiled[: _MOST_ENGINES - 1]]
        self._by_shapes = {}


def engine_for(method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Compiled:
    """An engine that takes these arguments, with the model's present weights and settings."""
    return compiled_for(
        method,
        args,
        kwargs,
        lambda: Engine(program_of(method, method.by_name(args, kwargs), {}, {})),
        ENGINES,
    )


def compiled_for(
    method: Method,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    build: Callable[[], Compiled],
    store: str,
    kind: Hashable = None,
) -> Compiled:
    """What the model's attribute `store` holds of this kind for these arguments, or else a new one."""
    leaves: list[Any] = []
    tree = flatten((*args, kwargs), leaves, fix_numbers=True)
    arrays = [x if type(x) is np.ndarray else as_array(x, "an argument") for x in leaves]
    # By its text, since 1, 1.0 and True are equal but trace differently.
    form = (
        method.function.__name__,
        kind,
        repr(tree),
        tuple([x.dtype.kind == "f" or x.dtype for x in arrays]),
    )
    shapes = tuple([x.shape for x in arrays])
    engine = _current(method.model, store).find(form, shapes)
    if engine is not None:
        return engine
    with tracing():
        engines = _current(method.model, store)
        engine = engines.find(form, shapes)
        if engine is None:
            engine = build()
            # The trace may have made parameters, which no earlier engine can have used.
            engines.snapshot = Snapshot(method.model, store == ENGINES)
            engines.add(form, engine)
        return engine


def _current(model: Layer, store: str) -> _Engines:
    engines: _Engines | None = vars(model).get(store)
    if engines is None or not engines.snapshot.is_current():
        with tracing():  # another thread's trace may be half way through making parameters
            engines = vars(model).get(store)
            if engines is None or not engines.snapshot.is_current():
                engines = vars(model)[store] = _Engines(Snapshot(model, store == ENGINES))
    return engines


def _takes(engine: Compiled, shapes: Sequence[tuple[int, ...]]) -> bool:
    try:
        check_guards(engine._program.guards, bind_sizes(engine._program, shapes))
    except InputError:
        return False
    return True
