"""Maps and reductions: a nest of loops, with vectors along whichever axis makes the accesses cheapest."""

import math
from dataclasses import replace
from itertools import product

from rnnc._backends.cpu.kernels.elements import (
    Elements,
    KernelCode,
    at_index,
    gathered_views,
    regrouped,
    with_views,
)
from rnnc._backends.cpu.kernels.folds import UNROLLED_DEPTH, folded_in, generate_fold, needs_doubles
from rnnc._backends.cpu.kernels.lookups import RowLookups
from rnnc._backends.cpu.kernels.runs import shared_ranges, vector_runs
from rnnc._backends.cpu.kernels.shuffles import transposed
from rnnc._backends.cpu.kernels.tiles import BUSY_ACCUMULATORS
from rnnc._backends.cpu.loops import ir
from rnnc._backends.cpu.loops.ir import Vector
from rnnc._backends.cpu.machine import Machine
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.types import FLOAT
from rnnc._schedule.formulas import Storing, cost, map_views, views_of
from rnnc._schedule.sizes import nominal
from rnnc._schedule.steps import Kernel, Reduction
from rnnc._schedule.views import View, inverse, merged_shape, reshaped

_MOST_REPEATED_COST = 8  # of a formula that is written out for each row of a square
_MOST_SHORT_VECTORS = 16  # in a sum whose lanes are added up together with its neighbours'
_CHEAP_FOLD = 4  # so few instructions would wait for the sum of the last term


def generate_nest(code: KernelCode, kernel: Kernel, machine: Machine, shares: bool) -> None:
    kernel = _simplified(kernel)
    axis = _vector_axis(kernel, machine)
    kernel = _with_constants_along(kernel, axis)
    total, rank = kernel.total, len(kernel.shape)
    assert total is None or isinstance(total, Reduction)
    if total is not None and _slides(total, rank, axis):
        _generate_sliding(code, kernel, total, machine, shares)
        return
    if (across := _axis_across(kernel, axis, machine)) is not None:
        _generate_transposing(code, kernel, axis, across, machine, shares)
        return
    width = _width(kernel, axis, machine)
    along = axis if axis < rank else rank - 1
    order = [a for a in range(rank) if a != along] + [along]
    together = axis >= rank and _folds_together(kernel, axis, machine)
    step = width if axis < rank else machine.lanes if together else 1
    counts = [code.let("n", kernel.shape[a] // (step if a == along else 1)) for a in order]
    ranges, ends_here = shared_ranges(code, counts, shares)
    for outer in code.nest(ranges[:-1]):
        lookups = RowLookups(code, kernel, outer, machine) if axis == rank - 1 else None
        for position, lanes in vector_runs(code, ranges[-1], kernel.shape[along], step, machine, ends_here):
            index = [*outer[:along], position, *outer[along:]]
            folded = None
            if total is not None:
                folded = generate_fold(code, total, index, axis, lanes, width, together, machine)
            loads = lookups.before(position) if lookups else None
            code.body.extend(Elements(code, at_index(index, along), lanes, folded, loads).results(kernel))


def _axis_across(kernel: Kernel, axis: int, machine: Machine) -> int | None:
    """For a cheap map, another axis along which lies every view that does not lie along the vectors."""
    if kernel.total is not None or gathered_views(kernel):
        return None
    strided = [view for view in kernel.loads() + kernel.results() if view.strides[axis] not in (0, 1)]
    if not strided or sum(cost(formula) for _, formula in kernel.stores) > _MOST_REPEATED_COST:
        return None
    axes = [a for a in range(len(kernel.shape)) if all(view.strides[a] == 1 for view in strided)]
    return (
        axes[0] if axes and all(nominal(kernel.shape[a]) >= machine.lanes for a in (axis, axes[0])) else None
    )


def _generate_transposing(
    code: KernelCode, kernel: Kernel, axis: int, across: int, machine: Machine, shares: bool
) -> None:
    """The elements go in squares. Views that lie across the vectors are transposed in registers."""
    lanes, (length, size) = machine.lanes, (kernel.shape[a] for a in (across, axis))
    order = [a for a in range(len(kernel.shape)) if a not in (across, axis)] + [across, axis]
    counts = [*(kernel.shape[a] for a in order[:-2]), dims.ceildiv(length, lanes)]

    def elements(index: list[Dim], count: int) -> Elements:
        return Elements(code, at_index([index[a] for a in inverse(order)], axis), count)

    def square(outer: list[Dim], first: Dim, column: Dim) -> None:
        rows = [elements([*outer, first + row, column], lanes) for row in range(lanes)]
        for view in dict.fromkeys(kernel.loads()):
            if view.buffer is not None and view.strides[axis] not in (0, 1):
                start = code.address(view) + rows[0].locate(view)[0]
                loaded = (ir.Load(start + lane * view.strides[axis], lanes) for lane in range(lanes))
                for row, vector in zip(rows, transposed(code, list(map(code.register, loaded)))):
                    row.known[view] = vector
        for stores in zip(*[row.results(kernel) for row in rows]):
            if (stride := stores[0].stride) != 1:
                columns = enumerate(transposed(code, [store.value for store in stores]))
                stores = tuple(ir.Store(stores[0].address + i * stride, vector) for i, vector in columns)
            code.body.extend(stores)

    for *outer, run in code.nest(shared_ranges(code, [code.let("n", count) for count in counts], shares)[0]):
        first = code.let("first", run * lanes)
        is_whole = 1 if length % lanes == 0 else ir.is_positive(length - first - lanes + 1)
        done = code.let("done", is_whole * (size // lanes))
        for column in code.loop(0, done):
            square(outer, first, column * lanes)
        for row in code.loop(first, dims.minimum(first + lanes, length)) if size != done * lanes else ():
            for column, count in vector_runs(code, (done, size // lanes), size, lanes, machine):
                code.body.extend(elements([*outer, row, column], count).results(kernel))


def _folds_together(kernel: Kernel, axis: int, machine: Machine) -> bool:
    """Whether sums along the vectors are so short that adding up their lanes one by one would dominate."""
    total = kernel.total
    assert isinstance(total, Reduction)
    size, terms = total.depth[axis - len(kernel.shape)], dims.product(total.depth)
    is_short = isinstance(size, int) and dims.at_least(_MOST_SHORT_VECTORS * machine.lanes, terms)
    in_rows = all(view.strides[-1] in (0, 1) for view in kernel.results() + kernel.loads())
    return bool(is_short) and in_rows and total.function == "add" and total.formula.dtype == FLOAT


def _slides(total: Reduction, rank: int, axis: int) -> bool:
    """Whether neighbouring results, along the axis outside the vectors, fold mostly the same elements."""
    size = total.depth[-1]
    if axis != rank - 1 or rank < 2 or not isinstance(size, int) or not 3 <= size <= UNROLLED_DEPTH:
        return False
    if needs_doubles(total, 1) or isinstance(total.formula, Storing):
        return False
    strides = [(view.strides[axis - 1], view.strides[-1]) for view in views_of(total.formula)]
    return all(outer in (0, inner, 2 * inner) for outer, inner in strides) and any(o != 0 for o, _ in strides)


def _generate_sliding(
    code: KernelCode, kernel: Kernel, total: Reduction, machine: Machine, shares: bool
) -> None:
    """Several neighbours are folded together, so that each element and each weight is loaded once for all."""
    *outer_sizes, length, size = kernel.shape
    together, axis, dtype = machine.accumulators // 2, len(kernel.shape) - 1, total.formula.dtype
    counts = [code.let("n", count) for count in (*outer_sizes, dims.ceildiv(length, together))]
    length = code.let("n", length)

    def fold(outer: list[Dim], places: list[Dim]) -> None:
        for column, lanes in vector_runs(code, (0, size // machine.lanes), size, machine.lanes, machine):
            indices = [[*outer, place, column] for place in places]
            sums = [code.register(ir.Number(total.neutral, dtype, lanes)) for _ in places]
            for inner in code.nest([(0, count) for count in total.depth[:-1]]):
                loads: dict[ir.Load, Vector] = {}
                for tap, (index, register) in product(range(nominal(total.depth[-1])), zip(indices, sums)):
                    elements = Elements(code, at_index([*index, *inner, tap], axis), lanes, loads=loads)
                    code.add(folded_in(total.function, register, elements.value(total.formula)))
            for index, register in zip(indices, sums):
                for store in Elements(code, at_index(index, axis), lanes, register).results(kernel):
                    code.add(store)

    for *outer, run in code.nest(shared_ranges(code, counts, shares)[0]):
        first = code.let("first", run * together)
        for _ in code.when(length - first - together + 1):
            fold(outer, [first + offset for offset in range(together)])
        for _ in code.when(first + together - length):
            for place in code.loop(first, length):
                fold(outer, [place])


def _simplified(kernel: Kernel) -> Kernel:
    """With the axes in the order of memory, and as few of them as the views allow. Never with none."""
    order = (kernel.results() or [kernel.stores[0][0]])[0].order()
    rank, total = len(order), kernel.total
    kernel = with_views(kernel, lambda view: _in_order(view, order, kernel))
    if isinstance(total, Reduction):
        views = [view for view in views_of(total.formula) if not view.is_movable]
        inner = (
            [axis for axis in views[0].order() if axis >= rank]
            if views
            else range(rank, rank + len(total.depth))
        )
        formula = map_views(total.formula, lambda view: _in_order(view, [*order, *inner], kernel))
        total = replace(total, depth=tuple(total.depth[axis - rank] for axis in inner), formula=formula)
    operands = views_of(total.formula) if isinstance(total, Reduction) else []
    shape = merged_shape(kernel.shape, kernel.results() + kernel.loads() + operands, range(rank)) or (1,)
    if isinstance(total, Reduction):
        depth = merged_shape(kernel.shape + total.depth, operands, range(rank, rank + len(total.depth))) or (
            1,
        )
        total = replace(
            total, depth=depth, formula=map_views(total.formula, lambda v: reshaped(v, shape + depth))
        )
    return replace(regrouped(kernel, range(rank), shape), total=total)


def _in_order(view: View, order: list[int], kernel: Kernel) -> View:
    movable = view.is_movable and view not in gathered_views(kernel)
    return (view.rearranged(order) if movable else view).transpose(order)


def _with_constants_along(kernel: Kernel, axis: int) -> Kernel:
    tables = gathered_views(kernel)

    def change(view: View) -> View:
        if not view.is_movable or view in tables or axis >= len(view.shape) or view.strides[axis] in (0, 1):
            return view
        return view.rearranged([a for a in range(len(view.shape)) if a != axis] + [axis])

    total = kernel.total
    if isinstance(total, Reduction):
        total = replace(total, formula=map_views(total.formula, change))
    return replace(with_views(kernel, change), total=total)


def _vector_axis(kernel: Kernel, machine: Machine) -> int:
    """An axis of the kernel's shape, or (counting on from there) of its reduction's depth."""
    total, rank = kernel.total, len(kernel.shape)
    depth = total.depth if isinstance(total, Reduction) else ()
    each = sum(cost(formula) for _, formula in kernel.stores) + 1

    def instructions(views: list[View], axis: int, lanes: int) -> float:
        whole = [view.strides[axis] in (0, 1) or view.is_movable for view in views]
        return sum(1 if at_once else 2 * lanes for at_once in whole)

    def likely(size: Dim) -> int:
        """A count of long frames has no nominal value."""
        return nominal(size) if nominal(size) > 0 else 1 if dims.at_least(1, size) else machine.lanes

    def per_element(axis: int) -> float:
        size = likely((kernel.shape + depth)[axis])
        lanes = min(size, machine.lanes)
        vectors = math.ceil(size / lanes) / size
        views = kernel.results() + kernel.loads()
        result = (instructions(views, axis, lanes) + each) * vectors if axis < rank else len(views) + each + 8
        if isinstance(total, Reduction):
            fold = instructions(views_of(total.formula), axis, lanes) + cost(total.formula) + 1
            result += fold * vectors * math.prod(map(likely, depth))
        return result

    return min(reversed(range(rank + len(depth))), key=per_element)


def _width(kernel: Kernel, axis: int, machine: Machine) -> int:
    """Several registers go through together, to hide the latency of long formulas and of folds."""
    views = kernel.operands() + (kernel.results() + kernel.loads() if axis < len(kernel.shape) else [])
    if any(view.strides[axis] not in (0, 1) for view in views) or gathered_views(kernel):
        return machine.lanes
    if not isinstance(kernel.total, Reduction):
        return 2 * machine.lanes
    size = (kernel.shape + kernel.total.depth)[axis]
    is_cheap = cost(kernel.total.formula) + sum(cost(formula) for _, formula in kernel.stores) <= _CHEAP_FOLD
    is_cheap &= not isinstance(kernel.total.formula, Storing)  # its operands need the other registers
    is_wide = is_cheap and axis < len(kernel.shape) and size % (BUSY_ACCUMULATORS * machine.lanes) == 0
    return machine.lanes * (BUSY_ACCUMULATORS if is_wide else 4)
