"""Joining elementwise work to the kernel that produces its operands."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from rnnc._ir.dims import Shape
from rnnc._ops import Measure
from rnnc._schedule import steps
from rnnc._schedule.formulas import Formula, Gather, Read, Storing, cost, map_views, parts, views_of
from rnnc._schedule.sizes import nominal
from rnnc._schedule.steps import Inspect, Kernel, Product, Reduction, Step
from rnnc._schedule.views import Buffer, View, inverse, reshaped

# A product's epilogue is repeated for every register of every tile, so costly work gets a loop of its own.
_EPILOGUE_COST = 12
_MOST_STORES = 24
_LEAST_RUN = 32  # elements in a row; with fewer, a joined map measured slower
_MOST_PASSED = 3  # steps that a map may be moved past, so that it can take in a formula which reads them too


class Block:
    """A list of steps that grows at its end."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._last_writer: dict[Buffer, int] = {}
        self._fence = 0  # steps before this index precede a new size or a guard, so nothing may join them

    def append(self, step: Step) -> None:
        self._last_writer.update(dict.fromkeys(steps.writes(step), len(self.steps)))
        self.steps.append(step)
        if (isinstance(step, Inspect) and isinstance(step.op, Measure)) or steps.may_stop(step):
            self._fence = len(self.steps)

    def store(self, target: View, formula: Formula, source: str) -> None:
        """Adds `target = formula`, as a kernel of its own unless it can join another."""
        if 0 not in target.shape and not self.join(target, formula):
            self.append(Kernel(target.shape, [(target, formula)], source))

    def laid_out(self, view: View, order: list[int], source: str) -> View:
        """Adds a copy of `view` with its axes in `order`. What is broadcast is copied only once."""
        copy = View.fresh(view.memory.dtype, view.core_shape, order)
        self.store(copy, Read(replace(view, shape=copy.shape)), source)
        return copy.broadcast(view.shape)

    def join(self, target: View, formula: Formula) -> bool:
        """Tries to add the store to the last kernel that it reads, or to one of the very last."""
        writers = (self._last_writer.get(buffer, -1) for buffer in steps.buffers(views_of(formula)))
        for index in dict.fromkeys([max(writers, default=-1), len(self.steps) - 1]):
            kernel = self.steps[index] if index >= self._fence else None
            if isinstance(kernel, Kernel) and _join(kernel, target, formula):
                self._last_writer[target.memory] = max(index, self._last_writer.get(target.memory, -1))
                return True
        for index in range(max(self._fence, len(self.steps) - _MOST_PASSED - 1), len(self.steps) - 1):
            kernel = self.steps[index]
            if (
                isinstance(kernel, Kernel)
                and self._may_wait(index, formula)
                and _join(kernel, target, formula)
            ):
                passed = [*self.steps[index + 1 :], kernel]
                del self.steps[index:]
                for step in passed:
                    self.append(step)
                return True
        return False

    def _may_wait(self, index: int, formula: Formula) -> bool:
        """Whether that step is a map which the formula reads, and which may as well run last."""
        kernel, *later = self.steps[index:]
        made, used = steps.writes(kernel), steps.reads(kernel)
        return (
            all(isinstance(step, Kernel) and step.total is None for step in self.steps[index:])
            and not made.isdisjoint(steps.buffers(views_of(formula)))
            and not any(made & steps.reads(step) or (made | used) & steps.writes(step) for step in later)
        )


def _join(kernel: Kernel, target: View, formula: Formula) -> bool:
    stored = [view for view, _ in kernel.stores]
    made = steps.buffers(stored)
    gathers = any(isinstance(part, Gather) and part.view.buffer in made for part in parts(formula))
    if len(stored) >= _MOST_STORES or gathers or (link := _link(kernel, formula)) is None:
        return False
    if (aligned := _alignment(*link, [target, *views_of(formula)])) is None:
        return False
    target, formula = aligned(target), map_views(formula, aligned)
    if any(view.buffer in made and view not in stored for view in views_of(formula)):
        return False
    total = kernel.total
    if isinstance(total, Product) and not (total.has_epilogue and _suits_epilogue(kernel, target, formula)):
        return False
    kernel.stores.append((target, formula))
    return True


def _alignment(ours: View, theirs: View, views: list[View]) -> Callable[[View], View] | None:
    """Turns `views`, which go with `ours`, to go with `theirs`. The two may differ by any transposing and
    reshaping, and are lined up in the order of memory."""
    order, their_order = ours.order(), theirs.order()
    shape: Shape = theirs.transpose(their_order).shape
    if any(view.transpose(order).reshape(shape) is None for view in views):
        return None
    return lambda view: reshaped(view.transpose(order), shape).transpose(inverse(their_order))


def _link(kernel: Kernel, formula: Formula) -> tuple[View, View] | None:
    """A view of the formula's and one of the kernel's that show which elements of the two belong together."""
    reads = [view for view in views_of(formula) if view.buffer is not None]
    for read in reads:
        for stored, _ in kernel.stores:
            if (read.buffer, read.offset) == (stored.buffer, stored.offset):
                return read, stored
    for read in reads if kernel.total is None else ():
        for loaded in kernel.loads():
            if read.buffer is loaded.buffer and {*read.strides, 0} == {*loaded.strides, 0}:
                return read, loaded
    return None


def _suits_epilogue(kernel: Kernel, target: View, formula: Formula) -> bool:
    if cost(formula) + sum(cost(other) for _, other in kernel.stores) > _EPILOGUE_COST:
        return False
    positions = [view for p in parts(formula) if isinstance(p, Gather) for view in views_of(p.position)]
    whole_vectors = all(
        view.strides[-1] in (0, 1) or view.is_movable for view in (target, *views_of(formula))
    )
    return whole_vectors and all(view.strides[-1] == 0 for view in positions)


def fold_while_storing(body: list[Step], kept: set[Buffer], shared: Mapping[Buffer, View]) -> None:
    """Joins each map to a reduction that is the first to need its result, so that the two take one pass.

    `kept` is what the steps after `body` read. No step may join these afterwards.
    """

    def memory(buffers: set[Buffer]) -> set[Buffer]:
        return {shared[x].memory if x in shared else x for x in buffers}

    def meets(first: Step, later: Step) -> bool:
        made, used = memory(steps.writes(first)), memory(steps.reads(first))
        return bool(made & memory(steps.reads(later)) or (made | used) & memory(steps.writes(later)))

    for first in [step for step in body if isinstance(step, Kernel) and step.total is None]:
        following = body[body.index(first) + 1 :]
        second = next((x for x in following if not isinstance(x, Kernel) or meets(first, x)), None)
        if not isinstance(second, Kernel):
            continue
        total, made = second.total, steps.writes(first)
        if not isinstance(total, Reduction) or memory(made) & memory(steps.buffers(second.loads())):
            continue
        if memory(steps.writes(second)) & memory(made | steps.reads(first)):
            continue
        others = kept.union(*(steps.reads(step) for step in body if step not in (first, second)))
        if (storing := _storing(first, total.formula, others)) is not None:
            second.total = replace(total, formula=storing)
            body.remove(first)


def _storing(kernel: Kernel, formula: Formula, kept: set[Buffer]) -> Storing | None:
    """None unless the formula reads each element of the map once, and vectors suit both."""
    stored, formulas = zip(*kernel.stores)
    reads = [view for view in views_of(formula) if view.buffer in steps.buffers(list(stored))]
    if not reads or any(isinstance(part, Gather) for each in (formula, *formulas) for part in parts(each)):
        return None
    ours = next(view for view in stored if view.buffer is reads[0].buffer)
    if (aligned := _alignment(ours, reads[0], [*stored, *kernel.loads()])) is None:
        return None
    stores = tuple((aligned(view), map_views(each, aligned)) for view, each in kernel.stores)
    # A map that has joined already goes in the same list, since only that shows what the kernel writes.
    rest = formula if isinstance(formula, Storing) else Storing((), (), formula)
    unstored = tuple(view.buffer not in kept for view in stored)
    storing = Storing(stores + rest.stores, unstored + rest.unstored, rest.formula)
    axis = reads[0].order()[-1]
    in_vectors = all(view.strides[axis] in (0, 1) for view in views_of(storing))
    is_long = nominal(reads[0].shape[axis]) >= _LEAST_RUN
    return storing if in_vectors and is_long and set(reads) <= {view for view, _ in stores} else None


def drop_unread_stores(block: list[Step], kept: set[Buffer]) -> None:
    """Leaves in registers every result that only its own kernel reads."""
    kernels = [step for step in steps.walk(block) if isinstance(step, Kernel)]
    fetched = [view for kernel in kernels for view in kernel.fetched]
    read = kept.union(steps.buffers(fetched), *map(steps.reads, block))
    for kernel in kernels:
        kernel.unstored = {view for view, _ in kernel.stores if view.buffer not in read}
