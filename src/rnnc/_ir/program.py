"""A graph with its interface: what importers produce, files hold and engines run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

from rnnc._ir import dims
from rnnc._ir.extents import Extents
from rnnc._ir.graph import Graph, Guard
from rnnc._ir.types import Array


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str  # the NumPy type that callers see, such as "uint8"; half floats are "float32"
    squeezed: tuple[int, ...] | None = None  # axes of an output that callers do not see where their size is 1
    # For each axis of an input whose size is a number, in order: what needs that size, if tracing fixed it.
    fixed_by: tuple[str, ...] | None = None
    # Callers see complex numbers. `dtype` is that of their parts, which lie on a last axis of 2 in the graph.
    is_complex: bool | None = None
    is_memory: bool | None = None  # it carries state that the source model keeps in itself between calls
    # The model changes this input in place, or asks if it is another, so it must share memory with no other.
    is_apart: bool | None = None


@dataclass(frozen=True)
class Fixed:
    """An argument or result that is no tensor, and was compiled in."""

    value: bool | int | float | str | None


@dataclass(frozen=True)
class Opaque:
    """Like `Fixed`, for a value that a file can only describe, such as a class or a member of an enum."""

    text: str


@dataclass(frozen=True)
class Unread:
    """A field that the model was not let see, so that any value of the class `label` will do."""

    label: str | None = None  # None allows anything, and lets the field be absent


@dataclass(frozen=True)
class Branch:
    kind: Literal["tuple", "list", "deque", "dict", "namedtuple", "object"]
    children: tuple[Tree, ...]
    keys: tuple[str | int, ...] = ()  # of a dict, or the fields of a named tuple or an object
    # Of the arguments: those with no tensor that a call must give, since they are not the model's defaults.
    required: tuple[str, ...] | None = None
    label: str | None = None  # the class of an object, as `module:name`
    attributes: Branch | None = None  # what a dict or a named tuple of the model's has beside its items
    identity: int | None = None  # by which an `Alias` or an `Update` refers to it
    maxlen: int | None = None  # of a deque


@dataclass(frozen=True)
class Alias:
    """The very object that stands at another place, where its `Branch` has this identity."""

    identity: int


@dataclass(frozen=True)
class Number:
    """A port with no axes, which callers see as a Python number. An input may also be a list of them."""

    port: int


@dataclass(frozen=True)
class Cut:
    """A result that is stored with padding at the end of some axes."""

    port: int
    sizes: tuple[int | None, ...]  # for each axis, the port that holds its true size, if it is padded


@dataclass(frozen=True)
class Listed:
    """A result that is a Python list, whose length is in the port `count`.

    Every port under `item` has one more leading axis, at least as long as the list, which the position in
    the list indexes. That goes for the `count` of an inner list and the `sizes` of a `Cut` too.
    """

    item: Tree
    count: int


@dataclass(frozen=True)
class Update:
    """What the model changes in the object, dict or list of its arguments whose identity is `target`."""

    target: int
    items: Branch  # an object or a dict of the new values by key, or a list of all the new items
    removed: tuple[str | int, ...]  # keys
    is_returned: bool  # so nothing is lost if the caller gave something that cannot be changed


@dataclass(frozen=True)
class Changed:
    """All the results of a model that changes its arguments. It is never inside another tree."""

    returned: Tree
    updates: tuple[Update, ...]


# How arguments or results nest. An int is the position of a port.
Tree: TypeAlias = int | Fixed | Opaque | Unread | Branch | Alias | Number | Cut | Listed | Changed

# A pinned value. An object that a file cannot hold is a `Fixed` with the name of its type.
_Plain: TypeAlias = Array | bool | int | float | str | None
Pinned: TypeAlias = _Plain | tuple[_Plain, ...] | Fixed
Half: TypeAlias = Literal["float16", "bfloat16"]
Precision: TypeAlias = Literal["float16", "bfloat16", "int8"]


@dataclass(frozen=True)
class Program:
    """Each symbol in the graph is a whole axis of some input, or is defined by a `Measure` node."""

    graph: Graph
    guards: tuple[Guard, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    arguments: Branch  # a dict of the parameters, in the order that they are passed by position
    results: Tree
    state: tuple[tuple[str, str], ...] = ()  # (input, output): what a stream feeds back
    # The `pin` and `outputs` that it was imported with, so that `verify` can run the source model alike.
    pins: tuple[tuple[str, Pinned], ...] | None = None
    chosen: tuple[str, ...] | None = None
    precision: Precision | None = None  # of the weights of large products; None is float32
    half: Half | None = None  # the source model's own type, which a GPU's products keep
    # A plain call starts the model's memory at zero and drops it, so only a stream shows those ports.
    starts_afresh: bool | None = None
    rate: int | None = None  # in Hz, of the sound that it takes; the command line holds files to it
    # The example's value of symbols. `import_program` keeps only those that a stream's state needs.
    example_sizes: tuple[tuple[str, int], ...] | None = None

    @cached_property
    def extents(self) -> Extents:
        return Extents(self.graph, self.guards)


def bare_program(graph: Graph, guards: Iterable[Guard], half: Half | None = None) -> Program:
    """A program whose ports are only numbered, with those of the guards that speak of its own sizes."""
    inputs = tuple(Port(f"x{index}", x.dtype.value) for index, x in enumerate(graph.input_types))
    outputs = tuple(Port(f"y{index}", y.dtype.value) for index, y in enumerate(graph.output_types))
    known = graph.symbols | graph.measured
    return Program(
        graph,
        tuple(guard for guard in guards if dims.symbols(guard.left, guard.right) <= known),
        inputs,
        outputs,
        Branch("dict", tuple(range(len(inputs))), tuple(port.name for port in inputs)),
        Branch("tuple", tuple(range(len(outputs)))),
        half=half,
    )


def subtrees(tree: Tree) -> Iterator[Tree]:
    """The tree and all that is in it, with parents first. Each use of a port appears as an int."""
    yield tree
    parts: tuple[Tree | None, ...] = ()
    match tree:
        case Branch():
            parts = (*tree.children, tree.attributes)
        case Changed():
            parts = (tree.returned, *(update.items for update in tree.updates))
        case Number():
            parts = (tree.port,)
        case Cut():
            parts = (tree.port, *tree.sizes)
        case Listed():
            parts = (tree.item, tree.count)
    for part in parts:
        if part is not None:
            yield from subtrees(part)


def leaves(tree: Tree) -> Iterator[int]:
    """The positions of the ports in a tree."""
    return (part for part in subtrees(tree) if isinstance(part, int))


def padded_ports(tree: Tree) -> set[int]:
    """The ports that hold padding, and those that say where it begins."""
    return {port for part in subtrees(tree) if isinstance(part, Cut | Listed) for port in leaves(part)}


def returned_part(results: Tree) -> Tree:
    """What a call returns, without what it changes in its arguments."""
    return results.returned if isinstance(results, Changed) else results


def identities(tree: Tree) -> list[int]:
    return [x.identity for x in subtrees(tree) if isinstance(x, Branch) and x.identity is not None]


def identities_in_objects(tree: Tree) -> set[int]:
    """Those of the objects, and of the containers that they hold."""
    objects = (x for x in subtrees(tree) if isinstance(x, Branch) and x.kind == "object")
    return {identity for x in objects for identity in identities(x)}


def changes_an_object(arguments: Branch, results: Tree) -> bool:
    """Whether an update is more than one to a plain list or dict, which a caller may do without."""
    targets = [update.target for update in results.updates] if isinstance(results, Changed) else []
    return not identities_in_objects(arguments).isdisjoint(targets)


def renumbered(tree: Tree, number: Callable[[int], int]) -> Tree:
    match tree:
        case int():
            return number(tree)
        case Branch():
            return _renumbered_branch(tree, number)
        case Changed():
            updates = tuple(replace(x, items=_renumbered_branch(x.items, number)) for x in tree.updates)
            return replace(tree, returned=renumbered(tree.returned, number), updates=updates)
        case Number():
            return Number(number(tree.port))
        case Cut():
            return Cut(number(tree.port), tuple(None if x is None else number(x) for x in tree.sizes))
        case Listed():
            return Listed(renumbered(tree.item, number), number(tree.count))
    return tree


def _renumbered_branch(tree: Branch, number: Callable[[int], int]) -> Branch:
    attributes = tree.attributes and _renumbered_branch(tree.attributes, number)
    return replace(tree, children=tuple(renumbered(x, number) for x in tree.children), attributes=attributes)


def with_every_axis(program: Program) -> Program:
    """The program with ports that show the graph's own axes."""
    inputs, outputs = (
        tuple(replace(port, squeezed=None, is_complex=None) for port in side)
        for side in (program.inputs, program.outputs)
    )
    return replace(program, inputs=inputs, outputs=outputs)
