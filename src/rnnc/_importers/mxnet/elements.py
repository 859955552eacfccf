"""Element types: the widths of integers, and which inputs a float64 model takes as float64."""

from collections.abc import Mapping, Sequence

from rnnc import _trace as t
from rnnc._importers.mxnet.params import TYPES
from rnnc._importers.mxnet.symbol import Graph, Node
from rnnc._ir.types import Array
from rnnc._library.casts import converted
from rnnc._trace import Tensor

_CASTS = ("Cast", "cast", "amp_cast")

# The positions of the inputs whose types need not be that of the result.
_UNTIED = {
    **dict.fromkeys(["Embedding", "_contrib_SparseEmbedding", "where"], (0,)),
    **dict.fromkeys(["take", "pick", "batch_take", "gather_nd", "softmax", "softmin", "log_softmax"], (1,)),
    **dict.fromkeys(["SequenceMask", "SequenceLast", "SequenceReverse"], (1,)),
    **dict.fromkeys(["slice_like", "reshape_like", "broadcast_like"], (1,)),
    **dict.fromkeys([*_CASTS, "one_hot", "argsort", "shape_array", "size_array"], (0,)),
}


class Integers(Tensor):
    """A tensor of integers with MXNet's name for their type. A plain one holds int64."""

    __slots__ = ("element",)

    def __init__(self, x: Tensor, element: str) -> None:
        super().__init__(x.value)
        self.element = element


def typed(x: Tensor, element: str) -> Tensor:
    return Integers(x, element) if x.dtype == t.INT and "int" in element else x


def like(y: Tensor, x: Tensor) -> Tensor:
    """`y`, which holds elements of `x`, with their type."""
    return typed(y, x.element) if isinstance(x, Integers) else y


def wrapped_like(y: Tensor, x: Tensor) -> Tensor:
    """`y` in the type of `x`. Integers that do not fit wrap round."""
    return like(converted(y, x.element), x) if isinstance(x, Integers) else t.cast(y, x.dtype)


def inherited(node: Node, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """Integer results that have no type of their own take that of the node's data."""
    tied = [x for position, x in enumerate(inputs) if position not in _UNTIED.get(node.op, ())]
    return [y if isinstance(y, Integers) or not tied else like(y, tied[0]) for y in results]


def declared_type(variable: Node) -> str | None:
    code = variable.notes.get("__dtype__")
    return TYPES[code] if isinstance(code, int) and 0 <= code < len(TYPES) else None


def declare_doubles(graph: Graph, weights: Mapping[str, Array]) -> None:
    """Declares as float64 the inputs that MXNet's type inference makes so, or that are only cast to it."""
    groups = {node: {node} for node in graph.nodes}  # of nodes that have one type
    for node in graph.nodes:
        for position, (source, _) in enumerate(node.inputs):
            if position not in _UNTIED.get(node.op, ()) and groups[source] is not groups[node]:
                smaller, larger = sorted([groups[source], groups[node]], key=len)
                larger |= smaller
                groups.update(dict.fromkeys(smaller, larger))

    def stated(node: Node) -> str | None:
        if node.is_variable:
            return weights[node.name].dtype.name if node.name in weights else declared_type(node)
        return node.attributes.get("dtype") if node.op in _CASTS else None

    def is_double(variable: Node) -> bool:
        if len(groups[variable]) > 1:
            return {"float32", "float64"}.intersection(map(stated, groups[variable])) == {"float64"}
        readers = (node for node in graph.nodes if any(source is variable for source, _ in node.inputs))
        return "float64" in map(stated, readers)

    for node in [node for node in graph.variables if stated(node) is None and is_double(node)]:
        node.notes["__dtype__"] = TYPES.index("float64")
