"""What `verify` needs from a source framework."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rnnc._errors import RnncError
from rnnc._ir.types import Array


class SourceError(Exception):
    """The framework refused to run the model on these inputs."""


@dataclass(frozen=True)
class Observation:
    """One call of one layer."""

    layer: str
    outputs: Sequence[Array]
    inputs: Sequence[Array] = ()


class Framework(ABC):
    """Runs a source model as an engine's program sees it: with its ports, pins and chosen outputs."""

    name: str
    dtype = "float32"  # or "float16" or "bfloat16", if the model computes anything in that
    example: dict[str, Array] | None = None  # by input port, where the adapter was given it

    @property
    def resolution(self) -> float:
        """The share of a layer's variation that a half-precision model's own rounding may reach."""
        return {"float16": 0.01, "bfloat16": 0.08}.get(self.dtype, 0)

    def in_float64(self) -> "Framework":
        """The same model with every float widened. Raises `SourceError`."""
        raise SourceError(f"{self.name} cannot widen a model")

    @abstractmethod
    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        """One array for each output port, from one for each input port. Raises `SourceError`."""

    @abstractmethod
    def observe(self, feeds: Mapping[str, Array]) -> Iterable[Observation]:
        """The calls of layers, in the order that they end. Raises `SourceError`."""

    def holds(self, layer: str, source: str) -> bool:
        """Whether a node with this `source` is part of the layer."""
        return source == layer

    def title(self, layer: str) -> str:
        return layer


def narrowest(dtypes: Iterable[object]) -> str:
    """The `Framework.dtype` of a model that holds these types, in any framework's spelling."""
    names = " ".join(map(str, set(dtypes))).lower()
    return next((name for name in ("bfloat16", "float16") if name in names), "float32")


@contextmanager
def running_source() -> Iterator[None]:
    """A framework, or the user's own code in it, may raise anything."""
    try:
        yield
    except RnncError:
        raise
    except Exception as error:
        raise SourceError(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}") from error
