"""The schedule: kernels on views, in order, within loops, branches and forks.

Every element of a buffer is written once per pass through its block, so a step depends only on the steps
that write what it reads. Carries are the exception, and only their own `Repeat` updates them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr, Shape
from rnnc._ops import Check, Measure, Require
from rnnc._schedule.formulas import Formula, Storing, views_of
from rnnc._schedule.views import Buffer, View

THREADS = dims.from_atom(dims.Symbol("$threads", 1))  # within a `Fork`: how many each kernel may use


@dataclass
class Reduction:
    """Folds `formula`, whose shape is the kernel's followed by `depth`."""

    function: str
    neutral: float | int
    depth: Shape
    formula: Formula


@dataclass
class Product:
    """As `Contract`. A packed `right` is [*batch, panel, *depth, column within the panel]."""

    left: View
    right: View
    batch: int
    depth: int
    packed: bool
    turn: Dim = 0  # on odd turns the columns are walked backwards, to begin with what is still in cache
    is_cold: bool = False  # whether other weights push these out of the core's cache between uses
    is_far: bool = False  # whether `right` is part of weights of `Machine.far_bytes` or more
    unpacked: View | None = None  # the same matrix where it lies, if it may be read there
    is_filled: Dim = 1  # 0 where the sizes do not repay packing, so that only `unpacked` may be read
    thin_in_place: bool = False  # whether up to 3 rows read `unpacked` even if `right` is filled
    is_lean: bool = False  # whether it has few kinds of tile, and short loops, so as to compile quickly
    has_epilogue: bool = True  # whether elementwise work may join its kernel

    @property
    def depth_shape(self) -> Shape:
        return self.left.shape[-self.depth :]


@dataclass(eq=False)
class Kernel:
    """For each element of `shape`: works out `total`, then each formula in turn, then stores them.

    A formula may read a view that an earlier one is stored to. That never goes through memory.
    An element may be worked out twice, but never after it has been stored.
    """

    shape: Shape
    stores: list[tuple[View, Formula]]
    source: str
    total: Reduction | Product | None = None
    unstored: set[View] = field(default_factory=set)  # results that no other step reads
    fetched: tuple[View, ...] = ()  # what later kernels touch, to be brought into the cache meanwhile

    def loads(self) -> list[View]:
        """The views of the kernel's own shape that come from memory."""
        made = {view for view, _ in self.stores}
        return [view for _, formula in self.stores for view in views_of(formula) if view not in made]

    def operands(self) -> list[View]:
        if isinstance(self.total, Product):
            return [self.total.left, self.total.right, *filter(None, [self.total.unpacked])]
        return [] if self.total is None else views_of(self.total.formula)

    def results(self) -> list[View]:
        return [view for view, _ in self.stores if view not in self.unstored]


@dataclass(eq=False)
class Update:
    """target[positions[i]] is combined with updates[i], in place."""

    target: View
    positions: View
    updates: View
    combine: str
    source: str


@dataclass(eq=False)
class Inspect:
    """A `Check` or a `Measure` of the integers in `view`, or a `Require`, which reads nothing."""

    op: Check | Measure | Require
    view: View
    source: str


@dataclass(eq=False)
class Define:
    """Names a size for the rest of the block. `limit` bounds it, for the memory plan."""

    symbol: Expr
    value: Dim | View
    limit: Dim


@dataclass(eq=False)
class Repeat:
    counter: Expr
    count: Dim
    body: list[Step]
    carries: list[View] = field(default_factory=list)  # the body may update them under other names
    only_while: View | None = None
    rows: Rows | None = None  # set on a scan whose rows are independent
    serial: bool = False  # whether its kernels are too small ever to be shared among threads
    source: str = ""
    # If the body chooses between ways to do the same work, costs are estimated from these steps.
    costs_like: list[Step] | None = None
    forks_inside: bool = False  # whether threads share the scans in its body, and not the loop itself
    window: Window | None = None  # set on a scan that may join a `Pipeline`
    takes_turns: bool = False  # whether these are that scan's steps, as opposed to its prologue


@dataclass(frozen=True)
class Rows:
    """A scan works on `count` rows from `start`, of `total`. It runs once for each such block of rows."""

    start: Expr
    count: Expr
    total: Dim
    least: int  # the fewest rows that are worth a thread of their own
    most: int | None = None  # in one block

    @property
    def largest(self) -> Dim:
        return self.total if self.most is None else dims.minimum(self.total, self.most)


@dataclass(frozen=True)
class Window:
    """A scan runs the `count` steps from `start`, of `length`. Its `Fork` sets the two symbols."""

    start: Expr
    count: Expr
    length: Dim
    reverse: bool
    chunk: Dim  # the most steps that its prologue takes at once, or 0 if it has none
    constants: set[Buffer]
    sequences: list[View]  # with all the steps, on axis 0
    stacks: list[View]


@dataclass(eq=False)
class Choose:
    condition: View
    then: list[Step]
    otherwise: list[Step]
    conditions: tuple[Dim, ...]  # see `Op.conditions`


@dataclass(eq=False)
class Fork:
    """Scans that need nothing from one another. Threads share out the scans, and then their rows."""

    scans: list[Repeat]

    def __post_init__(self) -> None:
        self.blocks: list[list[Step]] = [[scan] for scan in self.scans]


@dataclass(eq=False)
class Pipeline:
    """Forks of one scan each, and the kernels after them, which run `count` steps from `start` at a time.

    A thread takes one such window through the whole body, while other threads have the windows before it.
    """

    body: list[Step]
    start: Expr
    count: Expr
    length: Dim
    reverse: bool
    counters: View  # in column 0: the windows handed out, and then those that each scan has finished
    pitches: dict[Buffer, Dim]  # the elements from one step to the next, in buffers that the body writes

    @property
    def scans(self) -> list[Repeat]:
        return [step.scans[0] for step in self.body if isinstance(step, Fork)]


Step: TypeAlias = Kernel | Update | Inspect | Define | Repeat | Choose | Fork | Pipeline


def blocks_of(step: Step) -> list[list[Step]]:
    match step:
        case Repeat() | Pipeline():
            return [step.body]
        case Choose():
            return [step.then, step.otherwise]
        case Fork():
            return step.blocks
    return []


def walk(block: list[Step]) -> Iterator[Step]:
    for step in block:
        yield step
        for inner in blocks_of(step):
            yield from walk(inner)


def may_stop(step: Step) -> bool:
    """Whether the call can end in this step, on a broken guard or for want of room."""
    ops = (inner.op for inner in walk([step]) if isinstance(inner, Inspect))
    return any(isinstance(op, Require) or (isinstance(op, Measure) and op.asks_for_room) for op in ops)


def own_kernels(block: list[Step]) -> Iterator[Kernel]:
    """Those of the block and of its branches, but not of its loops."""
    for step in block:
        if isinstance(step, Choose):
            yield from own_kernels(step.then + step.otherwise)
        elif isinstance(step, Kernel):
            yield step


def own_reads(step: Step) -> list[View]:
    """What the step reads itself, leaving aside the steps within it."""
    match step:
        case Kernel():
            return step.loads() + step.operands()
        case Update():
            return [step.target, step.positions, step.updates]
        case Inspect(view=view) | Choose(condition=view) | Define(value=View() as view):
            return [view]
        case Repeat():
            return step.carries
        case Pipeline():
            return [step.counters]
    return []


def own_writes(step: Step) -> list[View]:
    match step:
        case Kernel(total=Reduction(formula=Storing() as storing)):
            return step.results() + storing.results
        case Kernel():
            return step.results()
        case Update():
            return [step.target]
        case Repeat():
            return step.carries
    return []


def buffers(views: list[View]) -> set[Buffer]:
    return {view.buffer for view in views if view.buffer is not None}


def reads(step: Step) -> set[Buffer]:
    return buffers([view for inner in walk([step]) for view in own_reads(inner)])


def writes(step: Step) -> set[Buffer]:
    return buffers([view for inner in walk([step]) for view in own_writes(inner)])


def local_symbol(name: str) -> Expr:
    """A counter or size of the compiler's own. No model's symbol can hold a $."""
    return dims.from_atom(dims.Symbol(f"${name}", 0))
