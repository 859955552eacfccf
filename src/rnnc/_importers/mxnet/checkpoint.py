"""A symbol and its parameters: finding one file from the other, and matching their names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rnnc._errors import FormatError
from rnnc._importers.mxnet.elements import declare_doubles
from rnnc._importers.mxnet.params import SIGNATURE, read_params
from rnnc._importers.mxnet.symbol import Graph, Node, read_symbol
from rnnc._importers.reading import reading
from rnnc._ir.types import Array

# How `mx.rnn.save_rnn_checkpoint` names the blocks that it cuts a cell's matrices into.
_GATES = {"lstm": ("_i", "_f", "_c", "_o"), "gru": ("_r", "_z", "_o")}


@dataclass(frozen=True)
class Checkpoint:
    graph: Graph
    weights: dict[str, Array]
    symbol_path: Path
    params_path: Path | None


def checkpoint_files(path: Path) -> tuple[Path, Path | None]:
    """The symbol and the parameters, from the path of either."""
    with path.open("rb") as file:
        is_params = file.read(len(SIGNATURE)) == SIGNATURE
    return (_symbol_beside(path), path) if is_params else (path, _params_beside(path))


def read_checkpoint(path: Path) -> Checkpoint:
    symbol, params = checkpoint_files(path)
    graph = read_symbol(symbol)
    weights = {} if params is None else read_params(params)
    with reading(f"a weight that {params} holds gate by gate"):
        _repack(graph, weights)
    declare_doubles(graph, weights)
    return Checkpoint(graph, weights, symbol, params)


def _symbol_beside(params: Path) -> Path:
    prefix = re.sub(r"-\d+$", "", params.stem)
    for name in (f"{prefix}-symbol.json", f"{params.stem}-symbol.json", f"{prefix}.json"):
        if (params.parent / name).is_file():
            return params.parent / name
    raise FormatError(
        f"{params} holds MXNet weights but no graph; put {prefix}-symbol.json beside it. "
        "A Gluon block writes both with hybridize(), one call and export()"
    )


def _params_beside(symbol: Path) -> Path | None:
    prefix = symbol.stem.removesuffix("-symbol")
    every = sorted(path for path in symbol.parent.glob("*.params") if path.is_file())
    found = [path for path in every if re.fullmatch(rf"{re.escape(prefix)}(-\d+)?", path.stem)]
    if len(found) > 1:
        raise FormatError(
            f"{symbol} has {len(found)} parameter files beside it, {found[0].name} to {found[-1].name}; "
            "pass the path of the one to compile"
        )
    return found[0] if found else None


def _repack(graph: Graph, weights: dict[str, Array]) -> None:
    """Joins the weights that were saved gate by gate into those that the graph reads."""

    def join(name: str, parts: list[str], flat: bool = False) -> None:
        if name not in weights and parts and all(part in weights for part in parts):
            arrays = [weights.pop(part) for part in parts]
            weights[name] = np.concatenate([x.ravel() for x in arrays] if flat else arrays)

    for node in graph.nodes:
        if node.op == "RNN" and len(node.inputs) > 1:
            name = node.inputs[1][0].name
            join(name, list(_fused_parts(node, name.removesuffix("parameters"), len(weights))), flat=True)
        elif node.is_variable and (match := re.fullmatch(r"(.*[ih]2h)(_weight|_bias)", node.name)):
            for gates in _GATES.values():
                join(node.name, [match[1] + gate + match[2] for gate in gates])


def _fused_parts(node: Node, prefix: str, most_layers: int) -> Iterator[str]:
    layers = node.attributes.get("num_layers")
    if not isinstance(layers, int) or layers > most_layers:
        return
    for kind in ("weight", "bias"):
        for layer in range(layers):
            for direction in "lr" if node.attributes.get("bidirectional") else "l":
                for source in ("i2h", "h2h"):
                    for gate in _GATES.get(node.attributes.get("mode", ""), ("",)):
                        yield f"{prefix}{direction}{layer}_{source}{gate}_{kind}"
