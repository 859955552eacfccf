"""Which layer is being traced: the source of its nodes, and the name in its errors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from rnnc import _trace as t
from rnnc._errors import InputError, RnncError, UnsupportedError
from rnnc._importers.custom import advice_on
from rnnc._ir.graph import IllTypedError
from rnnc._trace.builder import current_source
from rnnc.nn._parameter import Parameter, held_ids


class Layer:
    """The base of models and optimizers: an object whose attributes may hold layers and parameters."""

    def _takes_doubles(self) -> bool:
        """Whether it needs all the digits of a float64 argument, which is otherwise taken for float32."""
        return False


@dataclass
class Scope:
    paths: dict[int, str]  # by the id of each layer
    results: dict[str, Any] = field(default_factory=dict)  # of each layer's latest call
    named: RnncError | None = None  # the error that names its layer already


Member: TypeAlias = Layer | Parameter
_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def members(value: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Member]]:
    """Each layer and parameter in `value`, once for every attribute path that leads to it."""
    if id(value) in above:
        return
    if isinstance(value, Layer | Parameter):
        yield path, value
    if isinstance(value, Layer | Mapping | list | tuple):
        held = vars(value) if isinstance(value, Layer) else value
        for key, item in held.items() if isinstance(held, Mapping) else enumerate(held):
            yield from members(item, f"{path}.{key}" if path else str(key), (*above, id(value)))


@contextmanager
def root_scope(root: Layer) -> Iterator[Scope]:
    """The scope that is open, or else one in which paths start at `root`."""
    if (scope := _scope.get()) is not None:
        yield scope
        return
    source = current_source()  # in a converter, the layer that is being converted
    found = list(members(root, source))
    paths = {id(item): path for path, item in reversed(found)}
    scope = Scope({**paths, id(root): source or type(root).__name__})
    tokens = _scope.set(scope), held_ids.set(paths)
    try:
        yield scope
    finally:
        _scope.reset(tokens[0])
        held_ids.reset(tokens[1])


@contextmanager
def layer_scope(layer: Layer) -> Iterator[Scope]:
    """Names the nodes that are traced within it, and the errors that leave it, after `layer`."""
    with root_scope(layer) as scope, t.layer(path := scope.paths.get(id(layer), current_source())):
        try:
            yield scope
        except RnncError as error:
            if error is scope.named:
                raise
            kind = InputError if isinstance(error, IllTypedError) else type(error)
            scope.named = kind(f"{_title(path, layer)}: {error}")
            raise scope.named.with_traceback(error.__traceback__) from None
        except TypeError as error:
            if (advice := advice_on(error)) is None:
                raise
            scope.named = UnsupportedError(f"{_title(path, layer)}: {advice}")
            raise scope.named from error


def _title(path: str, layer: Layer) -> str:
    kind = type(layer).__name__
    return kind if path == kind else f"{path} ({kind})"
