"""Weights: their shapes, first values and place in a graph."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rnnc import _trace as t
from rnnc._errors import InputError, UnsupportedError
from rnnc._host import fork_safety
from rnnc._importers.signature import as_array
from rnnc._ir.graph import Value
from rnnc._ir.types import Array, TensorType
from rnnc._trace.builder import is_tracing
from rnnc.nn import _checks
from rnnc.nn._names import is_built_in
from rnnc.nn._variables import Variable, current_step

Initialiser: TypeAlias = Callable[[np.random.Generator, tuple[int, ...]], Any]

# The ids of the parameters that the model being traced holds.
held_ids: ContextVar[Collection[int] | None] = ContextVar("held_ids", default=None)

_lock = threading.RLock()
_seeds = np.random.SeedSequence(0)


@contextmanager
def parameter_lock() -> Iterator[None]:
    """Held while a trace reads parameters, and while a parameter changes."""
    with fork_safety.delayed(), _lock:
        yield


def seed(value: int) -> None:
    """Decides the first weights, dropout and shuffling of models made afterwards. A process starts with 0."""
    global _seeds
    _seeds = np.random.SeedSequence(_checks.count("the seed", value, least=0))


def next_seed() -> np.random.SeedSequence:
    return _seeds.spawn(1)[0]


@dataclass(frozen=True)
class Uniform:
    """Uniform within 1 / sqrt(fan), as in PyTorch. `per_input` multiplies the fan by the input size."""

    fan: int = 1
    per_input: bool = False

    def __call__(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return (2 * random.random(shape, np.float32) - 1) / math.sqrt(self.fan)


class Parameter(t.Tensor, Variable):
    """A float32 weight. In `forward` it is a tensor; elsewhere, use `numpy` and `assign`.

    Args:
        shape: A tuple of sizes, or else an array to copy. A size of None stands for the input size of the
            layer that holds the parameter, and is filled in on first use.
        init: A number, or `init(random, shape)` with a NumPy generator. By default a vector is zero, and
            anything larger is uniform within 1 / sqrt(shape[0]), which suits `x @ weight`.
        trainable: Whether optimizers change it. The attribute of this name may be set at any time.
    """

    __hash__ = object.__hash__

    def __init__(
        self, shape: Any, init: float | Initialiser | None = None, *, trainable: bool = True
    ) -> None:
        Variable.__init__(self, None)
        self.trainable = trainable
        # A seed of its own, so that values do not depend on the order in which layers are first used.
        self._seed = next_seed()
        self._init = init if init is None or callable(init) else _checks.number("init", init)
        if isinstance(shape, tuple):
            self._shape = tuple(size if size is None else _checks.count("a size", size) for size in shape)
            if None not in self._shape and not (isinstance(init, Uniform) and init.per_input):
                self._initialise(1)
        elif init is None and (hasattr(shape, "dtype") or isinstance(shape, list | float)):
            self._shape = as_array(shape, "a parameter's value").shape
            self.assign(shape)
        else:
            raise InputError(
                f"a Parameter takes a tuple of sizes and an init, or an array alone, not {shape!r:.80}"
            )

    @property
    def type(self) -> TensorType:
        return TensorType(t.FLOAT, self._values().shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        """A size is None until it has been inferred."""
        return self._shape

    @property
    def dtype(self) -> Any:
        return t.FLOAT

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def value(self) -> Value:  # type: ignore[override]
        """The one place where a parameter enters a graph."""
        if not is_tracing():
            raise UnsupportedError("a parameter is a tensor only inside `forward`; read it with .numpy()")
        held = held_ids.get()
        if held is not None and id(self) not in held:
            raise UnsupportedError(
                "it uses a parameter that the model does not hold, which could not be saved; make layers and "
                "parameters in __init__, and keep them in attributes, or in lists, tuples or dicts there"
            )
        step = current_step.get()
        return (t.as_tensor(self._lent()) if step is None else step.read(self)).value

    @property
    def requires_grad(self) -> bool:
        """PyTorch's name for `trainable`."""
        return self.trainable

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.trainable = value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("trainable", "requires_grad"):
            value = _checks.flag(name, value)
        elif not name.startswith("_") and is_built_in(self):
            raise InputError(
                f"a parameter has no setting {name!r}; set `trainable`, or change its values with assign()"
            )
        super().__setattr__(name, value)

    def numpy(self) -> Array:
        """The values as they are now, read-only. Use `assign` to change them."""
        return np.lib.stride_tricks.as_strided(self._lent(), writeable=False)

    def assign(self, values: Any) -> None:
        """Takes a copy of `values`, which must have the parameter's shape."""
        self._store(self._checked(values, "the parameter"))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise UnsupportedError("a parameter is changed whole; pass an edited copy of .numpy() to .assign()")

    def __getstate__(self) -> dict[str, Any]:
        self._is_lent = True
        return vars(self)

    def __repr__(self) -> str:
        return f"Parameter({self._shape})"

    def _values(self) -> Array:
        if self._array is None:
            raise InputError(
                f"a parameter of shape {list(self._shape)} has no values until its layer is first used; "
                "call the model, or model.compile(inputs), or assign it"
            )
        return self._array

    def _initialise(self, inputs: int) -> None:
        shape = tuple(inputs if size is None else size for size in self._shape)
        init = self._init
        if init is None:
            init = Uniform(shape[0]) if len(shape) > 1 else 0.0
        elif isinstance(init, Uniform) and init.per_input:
            init = Uniform(init.fan * inputs)
        values = init(np.random.default_rng(self._seed), shape) if callable(init) else np.full(shape, init)
        self._store(self._checked(values, "the parameter that init= fills"))

    def _checked(self, values: Any, what: str) -> Array:
        given = as_array(values, f"the value for {what}")
        fits = all(size in (None, found) and found for size, found in zip(self._shape, given.shape))
        if given.ndim != self.ndim or not fits:
            raise InputError(f"{what} has shape {list(self._shape)}, but was given {list(given.shape)}")
        try:
            with np.errstate(over="raise"):
                return np.array(given, np.float32, order="C")
        except FloatingPointError:
            raise InputError(
                f"the value for {what} holds a number too large for float32; rescale it"
            ) from None

    def _store(self, array: Array) -> None:
        with parameter_lock():
            super()._store(array)
            self._shape, self._init = array.shape, None


class Statistic(Parameter):
    """A running average. Its layer updates it, and no optimizer does."""

    def __init__(self, shape: tuple[int | None, ...], init: float) -> None:
        super().__init__(shape, init, trainable=False)
