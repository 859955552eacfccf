"""The CPU as a back end: its passes, the loop IR, LLVM and the loader, in that order."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from rnnc._backends.building import Image, ImageBackend, do_spare_work
from rnnc._backends.cpu import bridge, pool, targets
from rnnc._backends.cpu.codegen import llvm
from rnnc._backends.cpu.codegen.emit import emit_module
from rnnc._backends.cpu.executable import CpuExecutable, GrowingExecutable, Manifest
from rnnc._backends.cpu.lowering import Module, lower
from rnnc._backends.cpu.passes.pipeline import optimise
from rnnc._backends.cpu.row_times import Estimate, most_gain
from rnnc._backends.cpu.targets import Target
from rnnc._backends.interface import RowTimes, Settings
from rnnc._host.allocation import weight_bytes
from rnnc._host.arrays import HOST_ARRAYS
from rnnc._host.systems import SYSTEM
from rnnc._ir.dims import Dim, Expr
from rnnc._ir.graph import Graph
from rnnc._ir.program import Program

T = TypeVar("T")

_LEAST_BYTES_FOR_A_THREAD = 32 << 20


@dataclass(frozen=True)
class Cpu(ImageBackend):
    target: Target

    device = "cpu"
    arrays = HOST_ARRAYS

    def optimise(self, program: Program) -> Graph:
        return optimise(program)

    def row_times(
        self, graph: Graph, batch: Expr | None, settings: Settings
    ) -> Callable[[Mapping[str, int]], RowTimes]:
        return Estimate(graph, batch, self.target.machine, pool.usable_threads(settings.threads)).at

    def most_gain(self, graph: Graph, settings: Settings) -> Dim:
        return most_gain(graph, self.target.machine, pool.usable_threads(settings.threads))

    def compile(self, program: Program, graph: Graph, settings: Settings) -> Image:
        threads, machine = pool.usable_threads(settings.threads), self.target.machine
        module = lower(graph, program.guards, machine, threads, settings.in_place, in_process=True)
        return self.image_of(program, module)

    def cache_key(self, settings: Settings) -> object:
        return (
            pool.usable_threads(settings.threads),
            settings.in_place,
            self.target,
            llvm.VERSION,
            bridge.layout(),
        )

    def load(self, program: Program, image: Image, settings: Settings) -> CpuExecutable:
        grows = program.extents.has_room
        return (GrowingExecutable if grows else CpuExecutable)(self, program, settings, image)

    def lowered(self, program: Program, threads: int, timed_depth: int = 0) -> Module:
        return lower(optimise(program), program.guards, self.target.machine, threads, {}, timed_depth)

    def llvm_text(self, program: Program, module: Module) -> str:
        tensors, sizes = len(program.inputs) + len(program.graph.outputs), len(module.entry.sizes)
        return emit_module(module.entry, self.target) + bridge.definition(tensors, sizes, self.target)

    def image_of(self, program: Program, module: Module) -> Image:
        weights, report = weight_bytes(module.weights.bytes), module.report
        with ThreadPoolExecutor(2) as executor:  # LLVM, NumPy and PyTorch all let go of Python's lock
            pays = len(weights) >= _LEAST_BYTES_FOR_A_THREAD and SYSTEM.processors() > 1
            threads = executor if pays else None
            filled = _started(threads, partial(module.weights.fill, weights))
            text = self.llvm_text(program, module)
            compiled = _started(threads, partial(llvm.cached_object, text, self.target))
            if pays:
                do_spare_work()
            code = compiled()
            filled()
        manifest = Manifest(
            tuple(map(str, module.entry.sizes)),
            module.workspace,
            tuple(tuple(map(report.largest, y.shape)) for y in program.graph.output_types),
            tuple(report.checks),
            tuple(str(measure.size) for measure in report.measures),
            len(report.timed),
            module.takes_signals,
        )
        return Image(code, weights, manifest, tuple(module.weights.borrowed.values()))


def _started(threads: ThreadPoolExecutor | None, work: Callable[[], T]) -> Callable[[], T]:
    """What gives the result. Without a thread, the work waits for that."""
    try:
        return work if threads is None else threads.submit(work).result
    except RuntimeError:  # the main thread has ended, or the process may have no more threads
        return work


def backend_named(name: str = "cpu") -> Cpu:
    return Cpu(targets.host())
