"""The batches of an epoch, from arrays or from an iterable."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from rnnc._errors import InputError
from rnnc._importers.signature import as_array
from rnnc._ir.program import Tree
from rnnc._ir.types import Array
from rnnc._runtime.nesting import nester
from rnnc.nn import _checks
from rnnc.nn._survey import survey
from rnnc.nn._training import Trainable
from rnnc.tensor._trees import flatten

_DEFAULT_SIZE = 32
_FORMS = "pass a tuple of arrays, as in (x, labels), or a list or other iterable of such tuples"


class Batches:
    """A tuple holds arrays with examples along their batch axes. Any other iterable gives batches."""

    def __init__(self, model: Trainable, data: Any, size: int | None, what: str) -> None:
        self._data, self._what = data, what
        self.size = _DEFAULT_SIZE if size is None else _checks.count("batch_size", size)
        self.rows: int | None = None
        self.arrays: list[Array] = []
        if isinstance(data, tuple):
            leaves: list[Any] = []
            self._nest = nester(_tree(data, leaves))
            self.arrays = [as_array(x, f"array {index} of {what}") for index, x in enumerate(leaves)]
            self._axes = self._batch_axes(model)
            counts = [x.shape[axis] for x, axis in zip(self.arrays, self._axes) if x.ndim]
            if len(set(counts)) != 1 or not counts[0]:
                found = f"arrays of {counts} rows" if counts else "no array"
                raise InputError(f"{what} holds {found}; give each a row per example, and one or more")
            self.rows = counts[0]
        elif hasattr(data, "shape") or isinstance(data, str | bytes | Mapping) or not _is_iterable(data):
            raise InputError(f"{what} is a {type(data).__name__}; {_FORMS}")

    def _batch_axes(self, model: Trainable) -> list[int]:
        """The axis to cut in each array. A model may fix its batch size at one batch, or at all the data."""
        cut = [x[: self.size] if x.ndim else x for x in self.arrays]
        found = survey(model, self._nest(cut)) or survey(model, self._nest(self.arrays))
        axes = [0] * len(cut) if found is None else found.batch_axes
        for index, (x, axis) in enumerate(zip(self.arrays, axes)):
            if x.ndim and axis is None:
                raise InputError(
                    f"the model reads along the first axis of its data, and array {index} of {self._what}, "
                    f"of shape {list(x.shape)}, has no other axis that can be cut into batches; pass a list "
                    "of batches instead, as in [(x, targets)]"
                )
        return [axis or 0 for axis in axes]

    @property
    def count(self) -> int | None:
        """The number of batches in an epoch, if that is known."""
        if self.rows is not None:
            return -(-self.rows // self.size)
        try:
            return len(self._data) if isinstance(self._data, Sized) else None
        except TypeError:  # a loader over a stream
            return None

    @property
    def is_stored(self) -> bool:
        """Whether it can be read with no side effect, such as advancing a loader's shuffling."""
        return isinstance(self._data, Sequence)

    @property
    def runs_once(self) -> bool:
        return isinstance(self._data, Iterator)

    def epoch(self, seed: Sequence[int] | None = None) -> Iterator[tuple[Any, ...]]:
        """`seed` shuffles the rows of arrays."""
        if self.rows is not None:
            rows = np.arange(self.rows) if seed is None else _shuffled(self.rows, seed)
            for start in range(0, self.rows, self.size):
                chosen = rows[start : start + self.size]
                indices = ((*[slice(None)] * axis, chosen) for axis in self._axes)
                yield tuple(self._nest([x[i] if x.ndim else x for x, i in zip(self.arrays, indices)]))
            return
        batch = None
        for batch in self._data:
            if not isinstance(batch, tuple | list):
                raise InputError(f"{self._what} gives a {type(batch).__name__} as a batch; {_FORMS}")
            yield tuple(batch)
        if batch is None:
            raise InputError(f"{self._what} gives no batch; it is empty, or an iterator that is used up")


def rows_of(batch: Sequence[Any], axes: Sequence[int | None]) -> int:
    """The weight of a batch in a mean: its number of examples. With no batch axis, its steps count."""
    pairs = [(shape, axis) for shape, axis in zip(map(np.shape, arrays_in(batch)), axes) if shape]
    shape, axis = next((pair for pair in pairs if pair[1] is not None), pairs[0] if pairs else ((1,), 0))
    return int(shape[axis or 0])


def arrays_in(batch: Sequence[Any]) -> list[Any]:
    leaves: list[Any] = []
    flatten(tuple(batch), leaves, fix_numbers=True)
    return leaves


def _shuffled(count: int, seed: Sequence[int]) -> Array:
    """A permutation from raw bits, which NumPy keeps stable, so that a run resumes after an upgrade."""
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


def _tree(data: tuple[Any, ...], leaves: list[Any]) -> Tree:
    """How the data nests. A Python list in it is one array of examples, and not a level of nesting."""

    def joined(item: Any) -> Any:
        if isinstance(item, list):
            return as_array(item, "a list of examples (pad sequences to one length; batches go in a list)")
        if isinstance(item, Mapping):
            return {key: joined(x) for key, x in item.items()}
        if hasattr(item, "_fields"):
            return type(item)(*map(joined, item))
        return tuple(map(joined, item)) if isinstance(item, tuple) else item

    return flatten(joined(data), leaves, fix_numbers=True)


def _is_iterable(data: Any) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")
