"""What the CPU's rules for products and scans share while one program is scheduled."""

from dataclasses import dataclass, field
from typing import TypeAlias

from rnnc._backends.cpu.machine import Machine
from rnnc._schedule.fusion import Block
from rnnc._schedule.scheduler import Context, Scheduler
from rnnc._schedule.views import Buffer, View


@dataclass
class Outermost:
    """The outermost scan that is being scheduled. Steps added to `block` run once, before it."""

    block: Block
    constants: set[Buffer]
    packed: dict[tuple[View, int], View] = field(default_factory=dict)


@dataclass(kw_only=True)
class CpuContext(Context):
    machine: Machine
    threads: int
    weights_overflow: bool  # whether all the weights together are too large for a core's cache
    outermost: Outermost | None = None


CpuScheduler: TypeAlias = Scheduler[CpuContext]
