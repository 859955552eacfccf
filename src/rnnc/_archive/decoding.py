"""A program from a JSON document that is not trusted. Every node is rebuilt through its type rule."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from rnnc._archive.compact import narrow_form
from rnnc._archive.layers import confirmed
from rnnc._archive.schema import RECORDS, InconsistentError, conforms, field_types, require, require_known
from rnnc._archive.validation import validated
from rnnc._errors import RnncError
from rnnc._host.narrow_weights import wide_strides
from rnnc._ir import dims, limits, room
from rnnc._ir.checking import check_node, check_type
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Graph, Node, Op, Value
from rnnc._ir.program import Program
from rnnc._ir.stores import LEAST_BYTES, Place, Store
from rnnc._ir.types import FLOAT, Array, DType, TensorType
from rnnc._ops import Composite, Constant

T = TypeVar("T")

_CALLS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "floordiv": operator.floordiv,
    "min": dims.minimum,
    "max": dims.maximum,
}

_SET_BY_PASSES = {"Scan": ("prologue", "chunk", "running"), "Contract": ("precision",)}

# What Python raises on meeting a document of the wrong form.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def decode(document: Any, tensors: Mapping[str, Array]) -> Program:
    """Raises `InconsistentError` or `LimitError`."""
    try:
        require_known(document, ("symbols", "arrays", "root"), "the program has no key")
        program = _Decoder(document, tensors).value(document["root"])
        require(isinstance(program, Program), "it holds no program")
        return validated(program)
    except limits.LimitError:
        raise
    except RnncError as error:
        raise InconsistentError(str(error)) from None
    except _MALFORMED as error:
        raise InconsistentError(f"an entry is malformed ({type(error).__name__}: {error})") from None


def decode_value(document: Any) -> Any:
    """What `encode_value` was given. Unlike a program, it is trusted."""
    return _Decoder(document, {}).value(document["root"])


class _Decoder:
    def __init__(self, document: Any, tensors: Mapping[str, Array]) -> None:
        lows = document["symbols"]
        for low in lows.values():
            require(conforms(low, int) and 0 <= low <= limits.ELEMENTS, "a size has a bad least value")
        self._symbols = {
            name: dims.ROOM if (name, low) == (room.NAME, 1) else dims.symbol(name, low)
            for name, low in lows.items()
        }
        self._sizes: dict[str, Dim] = {}  # a few sizes make up most of a document
        stores: dict[object, Store] = {}
        self._arrays = [_array(entry, tensors, stores) for entry in document["arrays"]]
        self._nodes_left = limits.NODES
        self._depth = -1
        unused = set(tensors) - {x.get(key) for x in document["arrays"] for key in ("tensor", "scales")}
        require(not unused, f"the tensors {sorted(unused)} are never used")

    def value(self, item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(self.value, item))
        if not isinstance(item, dict):
            return item
        ((tag, content),) = item.items()
        match tag:
            case "float":
                require(content in ("inf", "-inf", "nan"), f"{content!r} is no name of a float")
                return float(content)
            case "size":
                return self._size(content)
            case "array":
                found = _numbered(self._arrays, content)
                return found.array() if isinstance(found, Place) else found
            case "graph":
                return self._graph(content)
        return self._record(tag, content)

    def _record(self, name: str, stored: Any) -> Any:
        require_known([name], RECORDS, "there is no operator")
        kind = RECORDS[name]
        require_known(stored, field_types(kind), f"{name} has no field")
        match stored:
            case {"array": {"array": number} as only} if kind is Constant and len(only) == 1:
                if isinstance(place := _numbered(self._arrays, number), Place):
                    return Constant.at(place)
        values = {key: self.value(item) for key, item in stored.items()}
        for key, value in values.items():
            require(conforms(value, field_types(kind)[key]), f"{name}.{key} has the wrong type")
        require(values.keys().isdisjoint(_SET_BY_PASSES.get(name, ())), f"a {name} is already optimised")
        return kind(**values)

    def _dim(self, item: Any) -> Dim:
        dim = self.value(item)
        require(isinstance(dim, Expr) or conforms(dim, int), "a size is no whole number or expression")
        return dim

    def _size(self, terms: Any) -> Dim:
        if (key := repr(terms)) not in self._sizes:
            products = (self._dim(factor) * dims.product(map(self._atom, atoms)) for factor, *atoms in terms)
            self._sizes[key] = dims.from_terms(term for each in products for term in dims.terms(each))
        return self._sizes[key]

    def _atom(self, item: Any) -> Dim:
        if isinstance(item, str):
            return self._symbols[item]
        function, left, right = item
        return _CALLS[function](self._dim(left), self._dim(right))

    def _graph(self, stored: Any) -> Graph:
        require_known(stored, ("inputs", "nodes", "outputs"), "a graph has no key")
        self._depth += 1
        self._nodes_left -= len(stored["nodes"])
        if self._depth > limits.NESTING or self._nodes_left < 0:
            raise limits.too_many_nodes() if self._nodes_left < 0 else limits.too_deep()
        inputs = [Value(self._type(dtype, shape)) for dtype, shape in stored["inputs"]]
        values, nodes = list(inputs), []
        for record, operands, source in stored["nodes"]:
            op = self.value(record)
            require(isinstance(op, Op) and isinstance(source, str), "a node is malformed")
            op = confirmed(op) if isinstance(op, Composite) else op
            nodes.append(Node(op, [_numbered(values, number) for number in operands], source))
            check_node(nodes[-1])
            values.extend(nodes[-1].outputs)
        self._depth -= 1
        return Graph(tuple(inputs), tuple(nodes), tuple(_numbered(values, n) for n in stored["outputs"]))

    def _type(self, dtype: Any, shape: Any) -> TensorType:
        type = TensorType(DType(dtype), tuple(map(self._dim, shape)))
        require(all(size >= 0 for size in type.shape if isinstance(size, int)), "a size is negative")
        check_type(type)
        return type


def _numbered(items: Sequence[T], number: Any) -> T:
    require(type(number) is int and 0 <= number < len(items), f"number {number!r} is used but not defined")
    return items[number]


def _array(entry: Any, tensors: Mapping[str, Array], stores: dict[object, Store]) -> Array | Place:
    """Axis i of the tensor is axis `axes[i]` of the result, which is constant along all others.

    A large tensor that was compacted is widened only when it is read, in one of the `stores`.
    """
    require_known(entry, ("tensor", "scales", "bits", "axes", "shape"), "a constant has no key")
    tensor, axes, shape = tensors[entry["tensor"]], entry["axes"], entry["shape"]
    if (narrow := narrow_form(entry, tensors)) is None:
        require(any(tensor.dtype == dtype.numpy for dtype in DType), f"a weight has the type {tensor.dtype}")
    elif 4 * tensor.size < LEAST_BYTES:
        tensor, narrow = narrow.widened(), None
    require(conforms(tuple(shape), tuple[int, ...]), "a weight's shape is not of whole numbers")
    if math.prod(shape) > tensor.size + limits.STRETCHED_ELEMENTS:
        raise limits.too_stretched()
    require(list(tensor.shape) == [_numbered(shape, axis) for axis in axes], "a weight has the wrong shape")
    require(tensor.dtype != bool or tensor.view(np.uint8).max(initial=0) <= 1, "a boolean is not 0 or 1")
    rest = [axis for axis in range(len(shape)) if axis not in axes]
    padded = np.require(tensor, requirements="A").reshape(tensor.shape + (1,) * len(rest))
    view = np.broadcast_to(np.moveaxis(padded, range(padded.ndim), axes + rest), shape)
    if narrow is None:
        return view
    store = stores.setdefault((entry["tensor"], entry.get("scales")), narrow.store())
    return Place(store, FLOAT.numpy, 0, view.shape, wide_strides(view))
