"""The indexed copy: rows written to positions that come from data."""

from rnnc._backends.cpu.kernels.elements import KernelCode, clamped
from rnnc._backends.cpu.loops import ir
from rnnc._backends.cpu.machine import Machine
from rnnc._schedule.sizes import ANY
from rnnc._schedule.steps import Update
from rnnc._schedule.views import merged_shape, reshaped


def generate_update(code: KernelCode, update: Update, machine: Machine) -> None:
    views = [update.target, update.updates]
    *outer, size = merged_shape(update.target.shape, views, range(1, len(update.target.shape))) or (1,)
    target, updates = (reshaped(view, (view.shape[0], *outer, size)) for view in views)
    whole = size // machine.lanes * machine.lanes
    for row in code.loop(0, updates.shape[0]):
        found = ir.Load(code.address(update.positions) + row * update.positions.strides[0])
        position = code.let("row", clamped(code.let("row", found, ANY), target.shape[0]))
        for index in code.nest([(0, count) for count in outer]):
            for start, stop, lanes in ((0, whole, machine.lanes), (whole, size, 1)):
                for column in code.loop(start, stop, lanes):
                    source = code.address(updates) + (updates.at([row, *index, column]) - updates.offset)
                    address = code.address(target) + (target.at([position, *index, column]) - target.offset)
                    value: ir.Vector = ir.Load(source, lanes, updates.strides[-1])
                    if update.combine != "set":
                        old = ir.Load(address, lanes, target.strides[-1])
                        value = ir.Compute(update.combine, (old, value), value.dtype, lanes)
                    code.add(ir.Store(address, value, target.strides[-1]))
