"""Storing the next value of a carry, or of a parameter, over the last.

On its way through a step, a value may be copied from buffer to buffer: by a scatter before it changes a few
rows, by a branch that passes it on, and by an inner loop that carries it. Where those buffers can all be
names for the carry's own memory, the copies are dropped.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from rnnc._ir import dims
from rnnc._ir.graph import Graph, Node, Value
from rnnc._ops import Scatter
from rnnc._schedule import steps
from rnnc._schedule.formulas import Formula, Read, Storing, views_of
from rnnc._schedule.sizes import nominal
from rnnc._schedule.steps import Choose, Kernel, Reduction, Step
from rnnc._schedule.views import Buffer, View


def like(carry: View) -> View:
    """Fresh memory, in the carry's own layout if that is dense, so that the two may become one."""
    view = View.fresh(carry.memory.dtype, carry.shape, carry.order())
    return view if view.strides == carry.strides else View.fresh(carry.memory.dtype, carry.shape)


def scratch_of(body: list[Step], results: list[View]) -> set[Buffer]:
    """What a step of a scan writes besides its results, which nothing outside it uses."""
    return set().union(*map(steps.writes, body)) - steps.buffers(results)


def update_in_place(
    body: list[Step],
    pairs: Iterable[tuple[View, View]],
    shared: dict[Buffer, View],
    scratch: Collection[Buffer] = (),
    only_copies: bool = True,
) -> list[Step]:
    """Lets each new value share its old one's memory. If that is unsafe, gives a copy to follow `body`.

    The buffers in `scratch`, which nothing outside `body` uses, may share it too. Unless `only_copies`,
    so may one that is made from it element by element, as when a state decays before it is added to.
    """
    copies: list[Step] = []
    accesses = cache(lambda step: (steps.reads(step), steps.writes(step)))
    for old, new in pairs:
        sharing = _Sharing(old, new.memory, frozenset([old.memory, new.memory]), accesses)
        if 0 in old.shape:
            continue
        if old.strides != new.strides or not sharing.is_safe(body):
            copies.append(Kernel(old.shape, [(old, Read(new))], ""))
            continue
        sharing = sharing.widened(body, set(scratch) - set(shared), only_copies)
        sharing.drop_copies(body)
        names = sharing.names - {old.memory}
        for alias, view in shared.items():  # inner loops gave names to buffers that are now names themselves
            if view.buffer in names:
                shared[alias] = sharing.resolved(view)
        shared.update(dict.fromkeys(names, old))
    return copies


@dataclass(frozen=True)
class _Sharing:
    """Buffers that are all to be names for the memory of `old`."""

    old: View
    new: Buffer
    names: frozenset[Buffer]
    accesses: Callable[[Step], tuple[set[Buffer], set[Buffer]]]  # what a step reads, and what it writes

    def resolved(self, view: View) -> View:
        if view.buffer is self.old.buffer:
            return view
        return replace(view, buffer=self.old.buffer, offset=view.offset + self.old.offset)

    def is_safe(self, body: list[Step]) -> bool:
        """Whether no name is read after its contents have been overwritten under another."""
        held = self._held_after(body, {self.old.memory}, {self.old.memory})
        return held is not None and self.new in held

    def widened(self, body: list[Step], spare: set[Buffer], only_copies: bool) -> "_Sharing":
        """With each `spare` buffer that is made from a name, or is copied to one, if that is safe."""
        size, dtype = dims.product(self.old.shape), self.old.memory.dtype
        spare = {x for x in spare if (dims.product(x.shape), x.dtype) == (size, dtype)}
        for kernel in steps.own_kernels(body) if spare else ():
            for target, formula in kernel.stores:
                is_copy, ends = isinstance(formula, Read), steps.buffers([target, *views_of(formula)])
                if ends & self.names and (added := spare & (ends if is_copy else {target.memory})):
                    wider, spare = replace(self, names=self.names | added), spare - added
                    is_read = not only_copies and any(added & self.accesses(step)[0] for step in body)
                    if (target in wider._copies(kernel) if is_copy else is_read) and wider.is_safe(body):
                        return wider.widened(body, spare, only_copies)
        return self

    def drop_copies(self, block: list[Step]) -> None:
        for step in block:
            if isinstance(step, Choose):
                self.drop_copies(step.then)
                self.drop_copies(step.otherwise)
            elif isinstance(step, Kernel) and (copies := self._copies(step)):
                step.stores = [store for store in step.stores if store[0] not in copies]
        block[:] = [step for step in block if not isinstance(step, Kernel) or step.stores]

    def _copies(self, kernel: Kernel) -> list[View]:
        """The results that would be the whole memory, stored onto itself."""
        return [
            target
            for target, formula in kernel.stores
            if target.buffer in self.names
            and isinstance(formula, Read)
            and formula.view.buffer in self.names
            and formula.view in kernel.loads()
            and self.resolved(target) == self.resolved(formula.view)
            and dims.product(target.shape) == dims.product(self.old.shape)
        ]

    def _held_after(self, block: list[Step], held: set[Buffer], begun: set[Buffer]) -> set[Buffer] | None:
        """The names whose contents the memory holds, or None if a step would find the wrong ones.

        Adds to `begun` each name that is written. A buffer may be written in parts, by several steps.
        """
        for step in block:
            read, written = (self.names & buffers for buffers in self.accesses(step))
            if not read and not written:
                continue
            if isinstance(step, Choose):
                if step.condition.buffer in self.names - held:
                    return None
                sides = set(begun), set(begun)
                then, otherwise = map(self._held_after, steps.blocks_of(step), (held, held), sides)
                if then is None or otherwise is None:
                    return None
                held = then & otherwise
                begun.update(*sides)
                continue
            copies = self._copies(step) if isinstance(step, Kernel) else []
            changed = written - steps.buffers(copies)
            if (read - written | written & begun) - held or len(changed) > 1:
                return None
            if changed and read - changed and not self._is_pointwise(step, changed):
                return None
            held = set(changed) or held | written
            begun.update(written)
        return held

    def _is_pointwise(self, step: Step, changed: Collection[Buffer]) -> bool:
        """Whether the step reads each element of the memory only to store that same element."""
        if not isinstance(step, Kernel):
            return False
        if isinstance(step.total, Reduction) and isinstance(step.total.formula, Storing):
            folded = {self.resolved(view) for view in step.operands() if view.buffer in self.names}
            return len(folded) == 1 and self.names.isdisjoint(steps.buffers(step.loads() + step.results()))
        if not self.names.isdisjoint(steps.buffers(step.operands())):
            return False
        stored = [self.resolved(view) for view in step.results() if view.buffer in changed]
        return all([self.resolved(view)] == stored for view in step.loads() if view.buffer in self.names)


def parts_read_later(graph: Graph, node: Node, formulas: Mapping[Value, Formula]) -> list[Value]:
    """Values that show a part of a buffer which `node` scatters into, and that are still to be used.

    Storing them before the node leaves it free to change the buffer in place.
    """
    inner = (node, *(x for body in node.op.graphs for x in body.walk()))
    if not any(isinstance(x.op, Scatter) for x in inner):
        return []
    types = {y.type for y in node.outputs}
    given = [formulas[x] for x in node.inputs if x.type in types]
    sizes = {
        x.view.buffer: nominal(dims.product(x.view.shape))
        for x in given
        if isinstance(x, Read) and x.view.buffer
    }
    later = {*graph.outputs, *(x for user in graph.nodes[graph.nodes.index(node) :] for x in user.inputs)}
    return [
        value
        for value, formula in formulas.items()
        if value in later
        and any(nominal(value.type.size) < sizes.get(x, 0) for x in steps.buffers(views_of(formula)))
    ]
