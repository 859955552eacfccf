"""What all generators share: a kernel's parameters, and formulas as vector code."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from rnnc._backends.cpu.loops import ir
from rnnc._backends.cpu.loops.ir import Address, Code, Vector
from rnnc._backends.cpu.machine import CACHE_LINE
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.types import INT
from rnnc._schedule.formulas import (
    Apply,
    Formula,
    Gather,
    Literal,
    Read,
    Storing,
    Total,
    map_views,
    parts,
    views_of,
)
from rnnc._schedule.sizes import ANY
from rnnc._schedule.steps import Kernel, Reduction
from rnnc._schedule.views import Buffer, View

# For a view: how far its first lane is from the view's offset, and the stride between lanes.
Locate: TypeAlias = Callable[[View], tuple[Dim, Dim]]


class KernelCode(Code):
    """The caller adds each view's offset, so kernels that differ only there are one function."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: list[tuple[Buffer, Dim]] = []

    def address(self, view: View) -> Address:
        for index, (buffer, offset) in enumerate(self.operands):
            if buffer is view.buffer and isinstance(view.offset - offset, int):
                return Address(f"p{index}", view.offset - offset, buffer.dtype)
        self.operands.append((view.memory, view.offset))
        return Address(f"p{len(self.operands) - 1}", 0, view.memory.dtype)

    def prefetch(self, view: View) -> None:
        """Its last axis must be contiguous."""
        *outer, size = view.shape
        for index in self.nest([(0, count) for count in outer]):
            for column in self.loop(0, size, CACHE_LINE // view.memory.dtype.numpy.itemsize):
                self.add(ir.Prefetch(self.address(view) + (view.at([*index, column]) - view.offset)))


class Elements:
    """Works out formulas at one place, `lanes` elements at once."""

    def __init__(
        self,
        code: KernelCode,
        locate: Locate,
        lanes: int,
        total: Vector | None = None,
        loads: dict[ir.Load, Vector] | None = None,
    ) -> None:
        """`loads` holds what neighbouring places have loaded already."""
        self.code, self.locate, self.lanes, self.total = code, locate, lanes, total
        self.known: dict[View, Vector] = {}
        self.loads = {} if loads is None else loads

    def value(self, formula: Formula) -> Vector:
        match formula:
            case Literal(value, dtype):
                return ir.Number(value, dtype, self.lanes)
            case Total():
                assert self.total is not None
                return self.total
            case Apply(function, operands, dtype):
                return ir.Compute(function, tuple(map(self.value, operands)), dtype, self.lanes)
            case Read(view):
                if view not in self.known:
                    self.known[view] = self._read(view)
                return self.known[view]
            case Gather():
                return self._gather(formula)
            case Storing(stores, _, after):
                pending, result = self._stores(stores, formula.results), self.value(after)
                self.code.body.extend(pending)  # after every load, which may be of what they overwrite
                return result

    def results(self, kernel: Kernel) -> list[ir.Store]:
        return self._stores(kernel.stores, kernel.results())

    def _stores(self, formulas: Sequence[tuple[View, Formula]], results: list[View]) -> list[ir.Store]:
        """Every load comes before these stores, so a carry may be updated in place."""
        stores = []
        for view, formula in formulas:
            self.known[view] = self.code.register(self.value(formula))
            if view in results:
                offset, stride = self.locate(view)
                address, value = self.code.address(view) + offset, self.known[view]
                if address.dtype != value.dtype:
                    value = ir.Compute("convert", (value,), address.dtype, self.lanes)
                stores.append(ir.Store(address, value, stride))
        return stores

    def _read(self, view: View) -> Vector:
        offset, stride = self.locate(view)
        if view.buffer is None:
            return ir.Ramp(view.offset + offset, stride, self.lanes)
        load = ir.Load(self.code.address(view) + offset, self.lanes, stride)
        if load not in self.loads:
            self.loads[load] = self.code.register(load)
        return self.loads[load]

    def _gather(self, gather: Gather) -> Vector:
        offset, stride = self.locate(gather.view)
        address = self.code.address(gather.view) + offset
        if all(view not in self.known and self.locate(view)[1] == 0 for view in views_of(gather.position)):
            scalars = Elements(self.code, self.locate, 1, loads=self.loads)
            position = self.code.let("row", scalars.value(gather.position), ANY)
            return ir.Load(address + clamped(position, gather.limit) * gather.stride, self.lanes, stride)
        offsets = self.value(gather.position)
        for function, operand in (("min", gather.limit - 1), ("max", 0), ("mul", gather.stride)):
            offsets = ir.Compute(function, (offsets, ir.Ramp(operand, 0, self.lanes)), INT, self.lanes)
        return ir.Load(address, self.lanes, stride, offsets)


def clamped(position: Dim, limit: Dim) -> Dim:
    return dims.maximum(dims.minimum(position, limit - 1), 0)


def at_index(index: Sequence[Dim], axis: int) -> Locate:
    """Lanes run along `axis`. A view with fewer axes than `index` is the same along the others."""

    def locate(view: View) -> tuple[Dim, Dim]:
        return view.at(index) - view.offset, view.strides[axis] if axis < len(view.strides) else 0

    return locate


def with_views(kernel: Kernel, change: Callable[[View], View]) -> Kernel:
    """The kernel with each view of its own shape changed. Equal views stay equal."""
    changed: dict[View, View] = {}

    def once(view: View) -> View:
        if view not in changed:
            changed[view] = change(view)
        return changed[view]

    stores = [(once(view), map_views(formula, once)) for view, formula in kernel.stores]
    return replace(kernel, shape=stores[0][0].shape, stores=stores, unstored=set(map(once, kernel.unstored)))


def regrouped(kernel: Kernel, order: Sequence[int], shape: dims.Shape) -> Kernel:
    """The kernel with its axes put in `order` and then merged into `shape`."""

    def change(view: View) -> View:
        merged = view.transpose(order).reshape(shape)
        if merged is None:  # only a result that stays in a register is allowed not to fit
            assert view in kernel.unstored
            return View.fresh(view.memory.dtype, shape)
        return merged

    return with_views(kernel, change)


def gathered_views(kernel: Kernel) -> set[View]:
    """Views that a gather reaches beyond, which therefore cannot be stored afresh."""
    formulas = [formula for _, formula in kernel.stores]
    formulas += [kernel.total.formula] if isinstance(kernel.total, Reduction) else []
    return {part.view for formula in formulas for part in parts(formula) if isinstance(part, Gather)}
