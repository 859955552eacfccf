"""The compiled engines and steps that a model keeps, and when they go out of date."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from rnnc._errors import InputError
from rnnc._importers.signature import as_array
from rnnc._ir.binding import bind_sizes, broken_guard
from rnnc._runtime.engine import Engine
from rnnc.nn._parameter import parameter_lock
from rnnc.nn._programs import Method, program_of
from rnnc.nn._scope import Layer
from rnnc.nn._snapshot import ENGINES, STEPS, Snapshot
from rnnc.nn._state import setup_of
from rnnc.nn._steps import Step
from rnnc.tensor._trees import flatten

_MOST_ENGINES = 32
_MOST_SHAPES = 1024

_Compiled = TypeVar("_Compiled", Engine, Step)


class _Cache:
    """One engine serves every size of its dynamic axes. A model that fixes an axis gets one for each size."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._compiled: list[tuple[Hashable, Engine | Step]] = []
        self._by_shapes: dict[Hashable, Engine | Step] = {}

    def find(self, key: Hashable, shapes: tuple[tuple[int, ...], ...]) -> Any:
        engine = self._by_shapes.get((key, shapes))
        if engine is None:
            engine = next((x for own, x in self._compiled if own == key and _takes(x, shapes)), None)
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes = {}
            if engine is not None:
                self._by_shapes[key, shapes] = engine
        return engine

    def add(self, key: Hashable, engine: Engine | Step) -> None:
        self._compiled = [(key, engine), *self._compiled[: _MOST_ENGINES - 1]]
        self._by_shapes = {}


def engine_for(method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Engine:
    """An engine that takes these arguments, with the model's present weights compiled in."""
    return _cached(method, args, kwargs, ENGINES, None, lambda given: Engine(program_of(method, given)))


def step_for(
    method: Method, args: Sequence[Any], kwargs: Mapping[str, Any], training: bool, kind: Hashable = None
) -> Step:
    """A step that takes these arguments. `kind` tells apart methods that have the same name."""
    setup = setup_of(method.model)
    kind = (training, kind, setup.threads)
    return _cached(method, args, kwargs, STEPS, kind, lambda given: Step(method, given, training, setup))


def _cached(
    method: Method,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    store: str,
    kind: Hashable,
    build: Callable[[dict[str, Any]], _Compiled],
) -> _Compiled:
    """Looks in the model's attribute `store`. On a miss, `build` is given the arguments by name."""
    leaves: list[Any] = []
    tree = flatten((*args, kwargs), leaves, fix_numbers=True)
    arrays = [x if type(x) is np.ndarray else as_array(x, "an argument") for x in leaves]
    dtypes = tuple([x.dtype.kind == "f" or x.dtype for x in arrays])
    # The tree goes in as text, since 1, 1.0 and True are equal but trace differently.
    key, shapes = (method.function.__name__, kind, repr(tree), dtypes), tuple([x.shape for x in arrays])
    if (engine := _current(method.model, store).find(key, shapes)) is not None:
        return engine
    with parameter_lock():
        cache = _current(method.model, store)
        if (engine := cache.find(key, shapes)) is None:
            engine = build(method.by_name(args, kwargs))
            # The trace may have made parameters, which no earlier engine can have used.
            cache.snapshot = Snapshot(method.model, store == ENGINES)
            cache.add(key, engine)
        return engine


def _current(model: Layer, store: str) -> _Cache:
    """The model's cache, which is emptied if anything that a trace may read has changed."""
    cache: _Cache | None = vars(model).get(store)
    if cache is None or not cache.snapshot.is_current():
        with parameter_lock():  # another thread's trace may be half way through making parameters
            cache = vars(model).get(store)
            if cache is None or not cache.snapshot.is_current():
                cache = vars(model)[store] = _Cache(Snapshot(model, store == ENGINES))
    return cache


def _takes(engine: Engine | Step, shapes: Sequence[tuple[int, ...]]) -> bool:
    try:
        return broken_guard(engine._program.guards, bind_sizes(engine._program, shapes)) is None
    except InputError:
        return False
