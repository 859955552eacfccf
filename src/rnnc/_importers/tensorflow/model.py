"""Opening a frozen graph, a SavedModel or a checkpoint's MetaGraph."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rnnc._errors import UnsupportedError
from rnnc._importers.reading import inside
from rnnc._importers.tensorflow import protos
from rnnc._importers.tensorflow.checkpoint import Checkpoint
from rnnc._importers.tensorflow.decoding import Library
from rnnc._importers.tensorflow.graph import Function, Nodes, Ref

_NAMES = ("saved_model.pb", "saved_model.pbtxt")


@dataclass(frozen=True)
class Model:
    proto: Any  # a MetaGraphDef, or only a GraphDef
    nodes: Nodes
    library: Library
    signatures: Mapping[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    restorer: str = ""  # the node that loads the checkpoint into the variables
    saved: dict[str, tuple[Function, Ref]] = field(default_factory=dict)  # what that gives each, once found


def read_model(model: Any) -> Model:
    """From a path or a GraphDef."""
    with protos.reading(model if isinstance(model, Path) else "the graph"):
        if not isinstance(model, Path):
            return _frozen(protos.parsed(protos.GraphDef, model.SerializeToString()))
        if model.is_dir():
            model = inside(model, next(path for name in _NAMES if (path := model / name).exists()))
        data = model.read_bytes()
        text = re.match(rb"(?:\s|#.*\n)*([a-z_]{4,})\s*[:{]", data[:4096])
        first = text[1] if text else b""
        if data.startswith(b"\x08") or first in (b"saved_model_schema_version", b"meta_graphs"):
            saved = protos.parsed(protos.SavedModel, data, bool(text))
            return _restorable(_served(saved), Checkpoint(model.parent / "variables" / "variables", model))
        if model.suffix == ".meta" or first == b"meta_info_def":
            return _restorable(
                protos.parsed(protos.MetaGraphDef, data, bool(text)),
                Checkpoint(model.with_suffix(""), model),
            )
        return _frozen(protos.parsed(protos.GraphDef, data, bool(text)))


def _frozen(graph: Any) -> Model:
    library = Library(graph)
    return Model(graph, _nodes(library, graph), library)


def _restorable(meta: Any, checkpoint: Checkpoint) -> Model:
    library = Library(meta.graph_def, meta.meta_info_def.stripped_op_list.op)
    return Model(
        meta,
        _nodes(library, meta.graph_def),
        library,
        {name: item for name, item in sorted(meta.signature_def.items()) if not name.startswith("__saved_")},
        checkpoint,
        meta.saver_def.restore_op_name.partition(":")[0],
    )


def _nodes(library: Library, graph: Any) -> Nodes:
    if not graph.node:
        raise ValueError("it has no nodes")
    return library.nodes(graph.node)


def _served(saved: Any) -> Any:
    """The graph with the fewest tags besides "serve", since others are for one kind of device."""
    graphs = list(saved.meta_graphs)
    if not graphs:
        raise ValueError("it has no graph")
    served = [meta for meta in graphs if "serve" in meta.meta_info_def.tags]
    if not served and len(graphs) > 1:
        tags = [list(meta.meta_info_def.tags) for meta in graphs]
        raise UnsupportedError(f"the SavedModel's graphs are tagged {tags}; save one with the tag 'serve'")
    return min(served or graphs, key=lambda meta: len(meta.meta_info_def.tags))
