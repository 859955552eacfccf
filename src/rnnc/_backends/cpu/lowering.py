"""From an optimised graph to one function of the loop IR, with its weights and its memory plan.

The entry function takes a pointer per input, then per output, then the weights, the workspace and the
thread team, and the value of each input symbol, and of `dims.ROOM` if the graph has it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rnnc._backends.cpu.calls import CallWriter
from rnnc._backends.cpu.denormals import needs_denormals
from rnnc._backends.cpu.loops import ir
from rnnc._backends.cpu.loops.addresses import Addresses
from rnnc._backends.cpu.loops.report import Report
from rnnc._backends.cpu.machine import Machine
from rnnc._backends.cpu.passes.linear_scans import split_linear_scans
from rnnc._backends.cpu.scheduling import contractions, lookups, state_tiles
from rnnc._backends.cpu.scheduling.context import CpuContext
from rnnc._backends.cpu.scheduling.pipelines import form_pipelines
from rnnc._backends.cpu.scheduling.signs import use_known_signs
from rnnc._backends.cpu.watching import Watcher
from rnnc._backends.cpu.weights import Weights
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Graph, Guard, Op
from rnnc._ir.types import BOOL, INT
from rnnc._ops import Contract, Scan, Take
from rnnc._schedule import steps
from rnnc._schedule.forks import fork_scans
from rnnc._schedule.fusion import Block, drop_unread_stores
from rnnc._schedule.memory import plan_memory
from rnnc._schedule.overwriting import update_in_place
from rnnc._schedule.scheduler import COMMON_RULES, Rule, Scheduler
from rnnc._schedule.sizes import SizeNames
from rnnc._schedule.views import View

RULES: dict[type[Op], Rule] = {
    **COMMON_RULES,
    Contract: contractions.schedule_product,
    Scan: state_tiles.schedule_scan,
    Take: lookups.schedule_take,
}


@dataclass
class Module:
    entry: ir.Function
    workspace: Dim  # bytes
    weights: Weights
    report: Report
    takes_signals: bool
    schedule: list[steps.Step]
    names: SizeNames  # of the sizes in the schedule


def lower(
    graph: Graph,
    guards: Sequence[Guard],
    machine: Machine,
    threads: int,
    in_place: Mapping[int, int] | None = None,
    timed_depth: int = 0,
    in_process: bool = False,
) -> Module:
    """With `timed_depth`, steps down to that level of nesting add up their clock ticks in the report.

    `in_place` gives, for some outputs, the input that they are stored over. Their own pointers go unused.
    Code that runs `in_process` lets Python handle signals in a loop that may never end, and shares weights.
    """
    symbols = dims.symbols(*(size for x in graph.input_types for size in x.shape))
    symbols |= dims.ROOM.symbols & graph.symbols
    names = SizeNames(symbols)
    keeps_denormals = needs_denormals(graph)
    graph = split_linear_scans(graph, machine, threads).renamed(names.short)
    weights = sum(contractions.weight_bytes(node, machine) for node in graph.walk())
    context = CpuContext(RULES, machine=machine, threads=threads, weights_overflow=weights > machine.l2)
    context.matrices = lookups.plain_matrices(graph)
    block = Block()
    inputs = [View.fresh(x.dtype, x.shape) for x in graph.input_types]
    outputs = [View.fresh(y.dtype, y.shape) for y in graph.output_types]
    Scheduler(context, block, graph).run(inputs, outputs)
    schedule = form_pipelines(fork_scans(block.steps), context) if threads > 1 else block.steps
    updates = [(inputs[x], outputs[y]) for y, x in (in_place or {}).items()]
    schedule += update_in_place(schedule, updates, context.shared)
    for index in in_place or ():
        outputs[index] = View.fresh(outputs[index].memory.dtype, ())
    tensors = {view.memory: f"tensor{index}" for index, view in enumerate(inputs + outputs)}
    drop_unread_stores(schedule, {*tensors, *context.shared})
    if not keeps_denormals:
        use_known_signs(schedule, context.shared)
    plan = plan_memory(schedule, set(tensors), context.shared, threads, names)
    report = Report(schedule, guards, timed_depth)
    addresses = Addresses(tensors, context.shared, plan, report.bytes, Weights(in_process))
    code = ir.Code()
    for name, value in names.definitions:
        code.add(ir.Let(name, value))
    for name, condition, size in names.gates:  # a select, since a product would keep an overflow
        is_taken = ir.Compute("lt", (ir.Ramp(0), ir.Ramp(condition)), BOOL, 1)
        code.add(ir.Let(name, ir.Compute("select", (is_taken, ir.Ramp(size), ir.Ramp(0)), INT, 1)))
    report.clear(code)
    updated = steps.buffers([view for pair in updates for view in pair])
    watcher = Watcher(schedule, updated, in_process)
    CallWriter(machine, threads, addresses, report, watcher, in_process).block(code, schedule, threads)
    sizes = [dims.from_atom(symbol) for symbol in sorted(symbols, key=lambda symbol: symbol.name)]
    entry = ir.Function("model", addresses.roots, sizes, code.body, keeps_denormals=keeps_denormals)
    workspace = names.long(report.bytes + plan.size)
    return Module(entry, workspace, addresses.weights, report, watcher.takes_signals, schedule, names)
