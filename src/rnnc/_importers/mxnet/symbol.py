"""Reading a -symbol.json file into plain graphs of nodes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from rnnc._importers.reading import reading
from rnnc._ir import limits

Entry: TypeAlias = "tuple[Node, int]"  # one output of a node

# Notes for the optimiser, the initialiser and the memory planner. Any node may carry them.
_NOTE = re.compile(r"__\w+__|(\w+_)?(ctx_group|lr_mult|wd_mult|force_mirroring|mirror_stage|profiler_scope)")
_WORDS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    name: str
    inputs: tuple[Entry, ...]
    attributes: Mapping[str, Any]
    notes: dict[str, Any]
    graphs: tuple[Graph, ...]

    @property
    def is_variable(self) -> bool:
        return self.op == "null"


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]  # each after those that it reads
    heads: tuple[Entry, ...]

    @property
    def variables(self) -> list[Node]:
        """In the order that a loop or branch counts its body's inputs."""
        return [node for node in self.nodes if node.is_variable]

    def needed_for(self, entries: Iterable[Entry], reads: Callable[[Node], Sequence[Entry]]) -> list[Node]:
        needed = {node for node, _ in entries}
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(source for source, _ in reads(node))
        return [node for node in self.nodes if node in needed]


def with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for graph in node.graphs:
            yield from with_bodies(graph.nodes)


def read_symbol(path: Path) -> Graph:
    with reading(path):
        return _graph(json.loads(path.read_bytes()))


def parsed(text: str) -> Any:
    """An attribute's text as a number, a truth value, None or a tuple of those; or else as it is."""
    word = text.strip()
    if re.fullmatch(r"[(\[][^(\[]*[)\]]", word):
        items = tuple(parsed(item) for item in word[1:-1].split(",") if item.strip())
        return text if any(isinstance(item, str) for item in items) else items
    if re.fullmatch(r"[-+]?\d{1,30}L?", word):  # Python 2 wrote 3L
        return int(word.removesuffix("L"))
    try:
        return float(word)
    except ValueError:
        return _WORDS.get(word.lower(), text)


def _graph(stored: Any, depth: int = 0) -> Graph:
    if depth > limits.NESTING:
        raise limits.too_deep()
    nodes: list[Node] = []
    for item in stored["nodes"]:
        nodes.append(_node(item, nodes, depth))
    if not stored["heads"]:
        raise ValueError("it has no outputs")
    return Graph(tuple(nodes), tuple(_entry(head, nodes) for head in stored["heads"]))


def _node(stored: Any, earlier: Sequence[Node], depth: int) -> Node:
    op, name = stored["op"], stored["name"]
    if not isinstance(op, str) or not isinstance(name, str):
        raise ValueError("a node's name or operator is not text")
    texts = {**stored.get("param", {}), **stored.get("attr", {}), **stored.get("attrs", {})}
    values = {key: parsed(text) for key, text in texts.items()}
    notes = {key: value for key, value in values.items() if _NOTE.fullmatch(key)}
    return Node(
        op,
        name,
        tuple(_entry(entry, earlier) for entry in stored["inputs"]),
        {key: value for key, value in values.items() if key not in notes},
        notes,
        tuple(_graph(graph, depth + 1) for graph in stored.get("subgraphs", ())),
    )


def _entry(stored: Any, earlier: Sequence[Node]) -> Entry:
    node, output = stored[:2]
    if type(node) is not int or type(output) is not int or not 0 <= node < len(earlier) or output < 0:
        raise ValueError(f"{stored} is no output of an earlier node")
    return earlier[node], output
