"""Ops with no operands."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np

from rnnc._ir.dims import Dim, Symbol
from rnnc._ir.graph import AxisMap, Evaluator, Graph, Guard, Op
from rnnc._ir.stores import LEAST_BYTES, Place, Store
from rnnc._ir.types import INT, Array, DType, TensorType
from rnnc._ops.rules import expect, not_negative

T = TypeVar("T")

_COMPARED_BY_VALUE = 256  # bytes; larger constants are equal only if they show the same memory
_ELEMENTS = {dtype.numpy: dtype for dtype in DType}


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """`array` is never written to, and may have any strides.

    A large one is held as a `place`. Reading its `array` may have to restore the memory, and so be slow.
    """

    is_opaque: ClassVar[bool] = False  # the tracer may not read or fold it
    place: ClassVar[Place | None] = None

    array: Array

    def __post_init__(self) -> None:
        array, own = self.array, vars(self)
        place, is_small = Place.of(array), array.nbytes <= _COMPARED_BY_VALUE
        own["_type"] = array.dtype, array.shape
        own["_value"] = (array.dtype, array.shape, array.tobytes()) if is_small else place
        if place is not None and is_small:
            own["array"] = array.copy()
        elif place is not None:
            own["place"] = place
            del own["array"]

    @staticmethod
    def at(place: Place) -> "Constant":
        """It leaves a large store as it is, given up or not."""
        if place.store.bytes < LEAST_BYTES or place.size * place.dtype.itemsize <= _COMPARED_BY_VALUE:
            return Constant(place.array())
        self = object.__new__(Constant)
        vars(self).update(_type=(place.dtype, place.shape), _value=place, place=place)
        return self

    def summary(self, function: Callable[..., T], *options: Hashable) -> T:
        """`function(array, *options)`, which is small. Asking again does not restore the memory."""
        if self.place is None:
            return function(self.array, *options)
        known, key = self.place.store.summaries, (function, options, self.place[1:])
        if key not in known:
            known[key] = function(self.array, *options)
        return cast(T, known[key])

    def __getattr__(self, name: str) -> Any:
        if name != "array" or self.place is None:
            raise AttributeError(name)
        return self.place.array()

    def _key(self) -> object:
        return self._value or id(self.array)

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key() == other._key()

    @property
    def size(self) -> int:
        return math.prod(self._type[1])

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset()

    def map_sizes(self, change: Callable[[Dim], Dim], change_body: Callable[[Graph], Graph]) -> Self:
        return self

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        dtype, shape = self._type
        expect(not operands and dtype in _ELEMENTS, self, *operands)
        return (TensorType(_ELEMENTS[dtype], shape),)

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        return [self.array]

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return (None,) * len(self._type[1])


def release_weights(graph: Graph) -> None:
    """Gives up the memory that reading the graph's constants has restored."""
    for store in stores_of(graph):
        store.release()


def stores_of(graph: Graph) -> set[Store]:
    constants = (node.op for node in graph.walk() if isinstance(node.op, Constant))
    return {op.place.store for op in constants if op.place is not None}


@dataclass(frozen=True)
class Size(Op):
    """A symbolic size, as an integer scalar."""

    size: Dim

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        expect(not operands, self, *operands)
        return (TensorType(INT, ()),)

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        return [np.array(evaluator.shape((self.size,))[0], np.int64)]

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return ()


@dataclass(frozen=True)
class Seed(Op):
    """The seed of a call's random numbers, as an integer scalar. It stands outside loops and branches.

    It holds the place of an input, which it becomes before a back end or an exporter sees the graph. It is
    therefore no primitive. The interpreter takes it to be 0.
    """

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        expect(not operands, self, *operands)
        return (TensorType(INT, ()),)

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        return [np.array(0, np.int64)]

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return ()


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ... count - 1."""

    count: Dim

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        expect(not operands, self, *operands)
        return (TensorType(INT, (self.count,)),)

    def guards(self, *operands: TensorType) -> Iterable[Guard]:
        return not_negative([self.count], "the length of a range")

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        return [np.arange(evaluator.shape((self.count,))[0], dtype=np.int64)]

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return (None,)
