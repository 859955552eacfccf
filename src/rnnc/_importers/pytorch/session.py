"""The state of one run of `forward`, and what is kept from one run to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rnnc._errors import UnsupportedError
from rnnc._importers.pytorch.heap import Entry, Heap, Mutable
from rnnc._importers.pytorch.measuring import Measurer
from rnnc._importers.pytorch.scopes import Scope, scope
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Symbol
from rnnc._ir.graph import Value
from rnnc._ir.types import Array
from rnnc._trace import Tensor
from rnnc._trace.builder import current, current_source
from rnnc._trace.sizes import placed, user_line

_active: ContextVar[Session | None] = ContextVar("session", default=None)


class Signal(BaseException):
    """Unwinds rnnc's own calls. It is no `Exception`, so a converter's error handling lets it through."""


class Restart(Signal):
    """Something was learnt that `forward` must see from its start."""


class RefusalError(UnsupportedError):
    """A refusal whose message already names the layer."""


class NoticedError(RefusalError):
    """A live capture has met an effect, such as a log, that only PyTorch can have."""


def refusal(message: str) -> RefusalError:
    """The error for whatever rnnc does not understand: "cause; remedy". The model cannot catch it."""
    return RefusalError(placed(message, current_source()))


def at_line(line: tuple[str, int] | None) -> str:
    """As in " at model.py:12", for a message."""
    return f" at {Path(line[0]).name}:{line[1]}" if line else ""


@dataclass
class CaptureState:
    """What one capture keeps from each run of `forward` for the next."""

    example: Sequence[Array]
    unnamed: set[str]  # axes that the user has not named
    unread: Sequence[int] = ()  # the positions of the inputs that the example's run had no use for
    names: dict[str, str] = field(default_factory=dict)  # better names for them
    decided_squeezes: set[Any] = field(default_factory=set)  # the sites of those that follow the example
    weights: dict[int, tuple[Any, Array]] = field(default_factory=dict)  # by the id of the torch tensor
    cached: dict[Any, Any] = field(default_factory=dict)  # the results of functions behind an `lru_cache`
    followed: set[Any] = field(default_factory=set)  # the sites of branches on sizes that follow the example
    forked: list[Any] = field(default_factory=list)  # and of those that the latest run took both ways
    # For each loop with irregular state: how many steps it ran alone, and the labels of those places.
    strategies: dict[Any, tuple[int, set[Any]]] = field(default_factory=dict)
    hasty_restarts: int = 0  # those that did not wait for the end of the run
    follows_example: bool = False  # at every branch on sizes
    has_true_packing: bool = False  # packed sequences have PyTorch's layout, and not the padded form


class Session:
    def __init__(self, capture: CaptureState, inputs: Sequence[Tensor], call: Any, run: Any) -> None:
        self.capture, self.inputs = capture, inputs
        self.call: Callable[..., Any] = call  # interprets any callable: call(function, args, kwargs)
        self.run: Callable[[Any], Any] = run  # and this a frame
        self.root = current()
        self.outermost = Scope(self.root)
        self.measurer = Measurer(inputs, capture.example, capture.unread)
        self.measure = self.measurer.measure
        self.heap = Heap()
        self.clock = 0
        self.generator: Any = None  # the storage of the random generator's state
        self.births: dict[int, tuple[Any, int]] = {}  # the objects that the model has made, by id
        self.given: dict[int, str] = {}  # the name of each object among the arguments, by its id
        self.arguments: dict[int, int] = {}  # the position of each input, by the id of its proxy
        self.apart: set[int] = set()  # the inputs that the model takes to share memory with no other
        self.unfinished: dict[int, Any] = {}  # the generators that were last seen waiting in a `try`
        self.fields: dict[int, tuple[Any, dict[Any, Any]]] = {}  # see `objects.fields`
        self.field_owners: dict[int, Any] = {}  # by the id of those dicts
        self.live: Any = None  # in a capture for `accelerate`, its `live.inputs.Inputs`
        self.constants: dict[int, Any] = {}  # proxies, by the id of the torch tensor
        self.tests: dict[Value, Any] = {}  # the boolean scalars that are tests of sizes
        self.trail: list[Callable[[], Any]] = []  # undoes the few changes that the heap does not hold
        self.frames: list[Any] = []  # the functions that are running, outermost first
        self.modules: list[Any] = []  # and the modules
        self.entered: list[int] = []  # the ids of those whose `forward` is running
        self.loops: list[Any] = []  # the loops that are running
        self.checks_data = False  # some values fail a check, where the model would log or raise
        self.passes = 0  # over the steps of loops
        # For what a loop gives, the storage in its step. Two with one origin end as one tensor in PyTorch.
        self.origins: dict[Any, Any] = {}
        self.copies: dict[int, Any] = {}  # what stands for one of several objects, by id
        self.unreadable_sizes: dict[str, str] = {}  # symbols that no test may mention, with the reason
        self.layer_names: dict[int, str] = {}  # by the id of the module
        self.layer_results: dict[str, Any] = {}  # of the layers that `outputs=` names
        self.modes = {"grad": False, "inference": False}
        self._may_be: dict[int, frozenset[Any]] = {}
        # By the id of what a step is given: what a step leaves there.
        self.passed_on: dict[int, list[Any]] = {}
        self._sharers: dict[Any, list[Any]] = {}
        self.read_only: dict[int, tuple[Any, str]] = {}  # by id: the object, and why

    @contextmanager
    def active(self) -> Iterator[Session]:
        self.root.sizes.proves = lambda margin: bool(scope().facts.margins) and scope().facts.proves(margin)
        tokens = _active.set(self), user_line.set(self.line)
        try:
            with self.outermost.entered():
                yield self
        finally:
            _active.reset(tokens[0])
            user_line.reset(tokens[1])

    @contextmanager
    def looking_at(self, heap: Heap) -> Iterator[None]:
        """Inside, objects have the contents that `heap` gives them. Any change to them is forgotten."""
        own, self.heap = self.heap, heap.fork()
        try:
            yield
        finally:
            self.heap = own

    def line(self) -> tuple[str, int] | None:
        """The file and line of the user's own code that is running."""
        return next((frame.place for frame in reversed(self.frames) if frame.is_users), None)

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def name_axes(self, *wanted: tuple[Dim, str]) -> None:
        """Calls the input axis behind each size by the name beside it, unless either is taken."""
        taken, names = {x.name for y in self.inputs for x in dims.symbols(*y.shape)}, self.capture.names
        for dim, name in wanted:
            behind = [item.name for item in dims.symbols(dim)]
            if (
                len(behind) == 1
                and behind[0] in self.capture.unnamed
                and name not in {*taken, *names.values()}
            ):
                names.setdefault(behind[0], name)
        if names:
            raise Restart

    def made(self, value: Any) -> Any:
        """Notes that the model has just made `value`."""
        self.births[id(value)] = value, self.tick()
        return value

    def born(self, value: Any) -> int:
        """0 for what was there before the call."""
        found = self.births.get(id(value))
        return found[1] if found else value.born if issubclass(type(value), Mutable) else 0

    def store(self, owner: Any, contents: Any) -> None:
        """A change by the model."""
        self.disturb(owner)
        self.replace(owner, contents)

    def disturb(self, owner: Any) -> None:
        """`owner` is about to change. Whatever may be the same object, and may not, can no longer be read."""
        if id(owner) in self.read_only:
            raise refusal(self.read_only[id(owner)][1])
        for other in self.sharers(owner):
            self.heap.doubts[id(other)] = _MAYBE_SHARED

    def replace(self, owner: Any, contents: Any) -> None:
        """Other terms for the same contents."""
        self.heap.entries[id(owner)] = Entry(owner, contents, self.tick())
        self.heap.private.discard(id(owner))

    def may_be(self, owner: Any) -> frozenset[Any]:
        """Two objects may be one in PyTorch if these sets of theirs meet."""
        return self._may_be.get(id(owner)) or frozenset([id(owner)])

    def is_uncertain(self, owner: Any) -> bool:
        return id(owner) in self._may_be

    def sharers(self, owner: Any) -> list[Any]:
        return [x for key in self.may_be(owner) for x in self._sharers.get(key, ()) if x is not owner]

    def link(self, owner: Any, sources: Sequence[Any], memory: Any = None) -> None:
        """`owner` is a copy here of what may be one of `sources`, or real `memory`, in PyTorch."""
        keys, sources = self.may_be(owner).union([] if memory is None else [memory]), [*sources]
        for source in sources:  # it grows
            sources += [x for key in self.may_be(source) - keys for x in self.passed_on.get(key, ())]
            keys |= self.may_be(source)
        self._may_be[id(owner)] = keys
        for key, item in [*((id(source), source) for source in sources), *((key, owner) for key in keys)]:
            sharers = self._sharers.setdefault(key, [])
            if not any(x is item for x in sharers[-1:] + sharers[:2]):
                sharers.append(item)
                self.trail += [sharers.pop] if memory is None else []
        for item in (owner, *sources):  # so that no id is used again
            self.births.setdefault(id(item), (item, self.born(item)))

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that forgets all that has happened since. Nodes with no effect stay, unused."""
        heap, steps, guards = self.heap.fork(), len(self.trail), dict(self.root.sizes.guards)
        scopes = [(x, x.builder.mark(), x.facts, x.truths) for x in scope().chain()]

        def restore() -> None:
            self.heap, self.root.sizes.guards = heap.fork(), dict(guards)
            while len(self.trail) > steps:
                self.trail.pop()()
            lost: set[Symbol] = set()
            for x, mark, facts, truths in reversed(scopes):
                x.builder.forget_effects(mark, lost)
                x.measured = {
                    count: size for count, size in x.measured.items() if not lost & dims.symbols(size)
                }
                x.facts, x.truths = facts, truths

        return restore


_MAYBE_SHARED = (
    "a tensor or container is read after an in-place change to another that is the same one only at times, "
    "as after reshape(), contiguous(), view_as_real(), a branch or a loop; change a clone() or a copy instead"
)


def session() -> Session:
    found = _active.get()
    if found is None:
        raise UnsupportedError("a traced tensor or size is used after its model was compiled")
    return found


def is_tracing() -> bool:
    return _active.get() is not None


@contextmanager
def outside_tracing() -> Iterator[None]:
    """For running the real model in the middle of a trace."""
    token = _active.set(None)
    try:
        yield
    finally:
        _active.reset(token)
