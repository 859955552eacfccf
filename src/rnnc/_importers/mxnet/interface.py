"""Which variables of a symbol are its inputs, and which tensors are its outputs."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from rnnc._errors import FormatError, InputError
from rnnc._importers.mxnet.checkpoint import Checkpoint
from rnnc._importers.mxnet.elements import declared_type
from rnnc._importers.mxnet.registry import listed
from rnnc._importers.mxnet.symbol import Entry, Graph, Node
from rnnc._importers.operators import unknown_output
from rnnc._importers.signature import Declared

_WEIGHT = re.compile(r"(.*[_.])?(weight|bias|gamma|beta|parameters|(moving|running)_(mean|var))")
_OUTPUT = re.compile(r"(.*)_(?:output(\d{0,9})|(state)|(state_cell))")

# The rank of a state or a length, by the operator that reads it and its position there.
_RANKS = {
    ("FullyConnected", 0): 2,
    ("RNN", 2): 3,
    ("RNN", 3): 3,
    ("RNN", 4): 1,
    **{(op, 1): 1 for op in ("SequenceLast", "SequenceMask", "SequenceReverse")},
    **{(op, position): 2 for op in ("_mul", "_Mul", "elemwise_mul") for position in (0, 1)},
}


def input_names(checkpoint: Checkpoint, named: Collection[str]) -> list[str]:
    """The variables with no saved value, and those that the user names, in the order of the arguments."""
    variables = dict.fromkeys(node.name for node in checkpoint.graph.variables)
    names = [name for name in variables if name not in checkpoint.weights or name in named]
    # Gluon numbers a block's arguments, but the file lists them as the graph happens to meet them.
    if all(re.fullmatch(r"data\d{1,9}", name) for name in names):
        return sorted(names, key=lambda name: int(name[4:]))
    return names


def check_weights(checkpoint: Checkpoint, inputs: Sequence[Node], whole_graph: bool) -> None:
    """`inputs` are the variables that are read, have no saved value, and that the user has not named."""
    params, symbol = checkpoint.params_path, checkpoint.symbol_path
    lacking = [node.name for node in inputs if _WEIGHT.fullmatch(node.name) or "__lr_mult__" in node.notes]
    if lacking and params is None:
        raise FormatError(
            f"{symbol} needs weights such as {lacking[0]!r}; "
            f"put {symbol.stem.removesuffix('-symbol')}-0000.params, or another epoch's, beside it"
        )
    if lacking:
        raise FormatError(
            f"{params} lacks {_some(lacking)}, which {symbol.name} needs; use the file that export() or "
            "save_checkpoint() wrote with the symbol, since save_parameters() gives weights other names"
        )
    spare = sorted(checkpoint.weights.keys() - {node.name for node in checkpoint.graph.variables})
    if spare and whole_graph:
        raise FormatError(
            f"{params} holds {_some(spare)}, which {symbol.name} never reads; check that the files belong "
            "together. If only a part of the model is meant, say which with outputs="
        )


def declared(node: Node, graph: Graph, infer_rank: bool) -> Declared:
    """With `infer_rank`, a state or length that nobody has described takes the rank that its use implies."""
    shape = listed(node.notes.get("__shape__"))
    axes = [size if isinstance(size, int) and size > 0 else None for size in shape]
    if infer_rank and not axes:
        uses = (
            (user.op, position)
            for user in graph.nodes
            for position, (source, _) in enumerate(user.inputs)
            if source is node
        )
        axes = [None] * next((_RANKS[use] for use in uses if use in _RANKS), 0)
    dtype = dtype_of(node)
    return Declared(node.name, None if dtype == "float32" else np.dtype(dtype), axes or None)


def dtype_of(variable: Node) -> str:
    """The type that the graph computes with. Callers may pass ids and lengths as integers all the same."""
    return declared_type(variable) or "float32"


def head_names(graph: Graph) -> dict[str, Entry]:
    """The outputs, named as MXNet lists them. A name that repeats gets a number."""
    names: dict[str, Entry] = {}
    seen = Counter[str]()
    for entry in graph.heads:
        name = stem = output_name(entry)
        while name in names:
            seen[stem] += 1
            name = f"{stem}_{seen[stem]}"
        names[name] = entry
    return names


def output_name(entry: Entry) -> str:
    node, index = entry
    if node.is_variable:
        return node.name
    if node.op == "RNN" and index < 3:
        return f"{node.name}_{('output', 'state', 'state_cell')[index]}"
    return f"{node.name}_output{index if index or _count(node) > 1 else ''}"


def chosen_outputs(graph: Graph, chosen: Sequence[str] | None) -> dict[str, Entry]:
    """A node's name stands for its first output."""
    heads = head_names(graph)
    return heads if chosen is None else {name: heads.get(name) or _entry(graph, name) for name in chosen}


def _entry(graph: Graph, name: str) -> Entry:
    found = [(node, 0) for node in graph.nodes if node.name == name]
    if not found and (match := _OUTPUT.fullmatch(name)):
        index = 1 if match[3] else 2 if match[4] else int(match[2] or 0)
        found = [(node, index) for node in graph.nodes if node.name == match[1]]
    if len(found) > 1:
        raise InputError(f"outputs= names {name!r}, but {len(found)} nodes have that name; choose another")
    if not found:
        raise unknown_output(name, {node.name for node in graph.nodes}, lambda: head_names(graph))
    return found[0]


def _count(node: Node) -> int:
    count = node.attributes.get("num_outputs")
    return count if isinstance(count, int) else 2 if node.attributes.get("ret_typ") == "both" else 1


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")
