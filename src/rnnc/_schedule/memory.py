"""The memory plan: one workspace, in which buffers that are never live together share a slot."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from rnnc._host.allocation import ALIGNMENT
from rnnc._ir import dims
from rnnc._ir.bounds import longest
from rnnc._ir.dims import Dim
from rnnc._ops import Measure
from rnnc._schedule import steps
from rnnc._schedule.sizes import SizeNames, nominal
from rnnc._schedule.steps import Choose, Define, Fork, Inspect, Pipeline, Repeat, Step
from rnnc._schedule.views import Buffer, View


@dataclass
class Plan:
    """Byte offsets. Within a `Fork` they count from the start of each thread's own area."""

    size: Dim = 0
    offsets: dict[Buffer, Dim] = field(default_factory=dict)
    private: set[Buffer] = field(default_factory=set)
    # The offset of the first area, and the size of each.
    areas: dict[Fork, tuple[Dim, Dim]] = field(default_factory=dict)


@dataclass
class _Slot:
    size: Dim
    busy_until: int
    tenants: list[Buffer | Step]
    kind: object  # only tenants of one kind share a slot


def plan_memory(
    block: list[Step], external: set[Buffer], shared: Mapping[Buffer, View], threads: int, names: SizeNames
) -> Plan:
    planner = _Planner(block, external, shared, threads, names)
    planner.plan.size = planner.size_of(block, {})
    planner.locate(block, 0, private=False)
    return planner.plan


class _Planner:
    """A buffer belongs to the innermost block that holds all its uses. To that block's parent, the block
    is one more buffer, live for one step."""

    def __init__(
        self,
        root: list[Step],
        external: set[Buffer],
        shared: Mapping[Buffer, View],
        threads: int,
        names: SizeNames,
    ):
        self.external, self.shared, self.threads, self.names = external, shared, threads, names
        self.plan = Plan()
        self.uses = self._uses(root)
        self.slots: dict[int, list[_Slot]] = {}  # by the id of the block
        self.inner_sizes: dict[Step, Dim] = {}

    def _uses(self, block: list[Step]) -> Counter[Buffer]:
        uses: Counter[Buffer] = Counter()
        for step in steps.walk(block):
            for buffer in sorted(steps.buffers(steps.own_reads(step) + steps.own_writes(step)), key=hash):
                buffer = self.shared[buffer].memory if buffer in self.shared else buffer
                if buffer not in self.external and buffer.contents is None:
                    uses[buffer] += 1
        return uses

    def size_of(self, block: list[Step], limits: dict[str, Dim], owner: Step | None = None) -> Dim:
        limits = dict(limits)
        spans: dict[Buffer | Step, tuple[int, int]] = {}
        own = {buffer for buffer, count in self._uses(block).items() if count == self.uses[buffer]}
        for index, step in enumerate(block):
            if isinstance(step, Define):
                limits[str(step.symbol)] = step.limit
            elif isinstance(step, Inspect) and isinstance(step.op, Measure):
                limits[str(step.op.size)] = step.op.limit
            for inner in steps.blocks_of(step):
                own -= {buffer for buffer, count in self._uses(inner).items() if count == self.uses[buffer]}
                spans[step] = (index, index)
            for buffer in self._uses([step]):
                if buffer in own:
                    spans[buffer] = (spans.get(buffer, (index,))[0], index)
        slots = self.slots[id(block)] = []
        for tenant, (first, last) in spans.items():
            size = self._bytes(tenant, limits) if isinstance(tenant, Buffer) else self._inner(tenant, limits)
            kind = _kind_in(owner, tenant, size) if isinstance(owner, Pipeline) else None
            free = [slot for slot in slots if slot.busy_until < first and slot.kind == kind]
            slot = min(free, key=lambda slot: abs(nominal(slot.size - size)), default=None)
            if slot is None:
                slots.append(_Slot(size, last, [tenant], kind))
            else:
                slot.size, slot.busy_until = dims.maximum(slot.size, size), last
                slot.tenants.append(tenant)
        for slot in slots:  # sizes may be negative where the run does not go
            slot.size = dims.maximum(slot.size, 0)
        return sum(aligned(slot.size) for slot in slots)

    def _bytes(self, buffer: Buffer, limits: dict[str, Dim]) -> Dim:
        return dims.product(longest(size, limits) for size in buffer.shape) * buffer.dtype.numpy.itemsize

    def _inner(self, step: Step, limits: dict[str, Dim]) -> Dim:
        if isinstance(step, Repeat) and step.rows:
            limits = limits | {str(step.rows.count): step.rows.largest}
        size: Dim = 0
        for index, inner in enumerate(steps.blocks_of(step)):
            condition = step.conditions[index] if isinstance(step, Choose) else 1
            size = dims.maximum(size, self.names.gated(condition, self.size_of(inner, limits, step)))
        self.inner_sizes[step] = size
        return size * self.threads if isinstance(step, Fork) else size

    def locate(self, block: list[Step], offset: Dim, private: bool) -> None:
        for slot in self.slots[id(block)]:
            for tenant in slot.tenants:
                if isinstance(tenant, Buffer):
                    self.plan.offsets[tenant] = offset
                    self.plan.private |= {tenant} if private else set()
                    continue
                forks = isinstance(tenant, Fork)
                if isinstance(tenant, Fork):
                    self.plan.areas[tenant] = (offset, self.inner_sizes[tenant])
                for inner in steps.blocks_of(tenant):
                    self.locate(inner, 0 if forks else offset, private or forks)
            offset += aligned(slot.size)


def _kind_in(pipeline: Pipeline, tenant: Buffer | Step, size: Dim) -> object:
    """Threads are at different places in a pipeline, so each must keep to the same bytes of a slot."""
    if not isinstance(tenant, Buffer):
        return "areas", size
    return pipeline.pitches[tenant] * tenant.dtype.numpy.itemsize if tenant in pipeline.pitches else tenant


def aligned(size: Dim) -> Dim:
    return dims.ceildiv(size, ALIGNMENT) * ALIGNMENT
