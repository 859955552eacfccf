"""The functions that call the kernels: the entry point, and what each thread runs in a fork."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from rnnc._backends.cpu.kernels.elements import KernelCode
from rnnc._backends.cpu.kernels.nests import generate_nest
from rnnc._backends.cpu.kernels.products import generate_product
from rnnc._backends.cpu.kernels.repeats import Generated, Repeats
from rnnc._backends.cpu.kernels.updates import generate_update
from rnnc._backends.cpu.loops import ir
from rnnc._backends.cpu.loops.addresses import Addresses
from rnnc._backends.cpu.loops.ir import PART, PARTS, Code
from rnnc._backends.cpu.loops.report import Report
from rnnc._backends.cpu.loops.symbols import free_symbols
from rnnc._backends.cpu.machine import Machine
from rnnc._backends.cpu.scheduling.parallel import (
    CYCLES_PER_FORK,
    Estimator,
    kernel_cycles,
    kernel_parts,
    least_cycles,
)
from rnnc._backends.cpu.watching import Watcher
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.types import BOOL
from rnnc._ops import Check, Measure, Require
from rnnc._schedule.steps import (
    THREADS,
    Choose,
    Define,
    Fork,
    Inspect,
    Kernel,
    Pipeline,
    Product,
    Repeat,
    Rows,
    Step,
    Update,
    may_stop,
)
from rnnc._schedule.views import View

_CYCLES_PER_LOOK = 16  # fewer than most processors take, so that a wait outlasts a wrong estimate


@dataclass(frozen=True)
class _Stage:
    """A scan of a pipeline, with the window that a thread has in hand."""

    pipeline: Pipeline
    thread: Dim
    window: Dim
    looks: Dim  # how long the thread waits for its turn
    number: int  # of the scan's counter


class CallWriter:
    def __init__(
        self,
        machine: Machine,
        threads: int,
        addresses: Addresses,
        report: Report,
        watcher: Watcher,
        in_process: bool,
    ) -> None:
        self.watcher, self.in_process, self._repeats = watcher, in_process, Repeats()
        self.machine, self.threads, self.addresses, self.report = machine, threads, addresses, report
        self._stage: _Stage | None = None

    def block(self, code: Code, block: list[Step], threads: Dim) -> None:
        """`threads` is how many each kernel may use."""
        for step, least in zip(block, least_cycles(block)):
            with self.report.timing(code, step):
                self._step(code, step, threads, least)

    def _step(self, code: Code, step: Step, threads: Dim, least: int) -> None:
        load = self.addresses.load
        match step:
            case Kernel() | Update():
                self._call(code, step, threads, least)
            case Inspect(Check() as check, view, source):
                for index in code.nest([(0, size) for size in view.shape]):
                    self.report.check(code, check, source, load(code, view, index))
            case Inspect(Measure() as measure, view, source):
                self.report.measure(code, measure, source, load(code, view))
            case Inspect(Require() as requirement, _, source):
                self.report.require(code, requirement, source)
            case Define(symbol, value):
                code.add(ir.Let(symbol, load(code, value) if isinstance(value, View) else value))
            case Repeat():
                self._repeat(code, step, threads)
            case Choose(condition, then, otherwise):
                holds = code.register(load(code, condition))
                for test, branch in ((holds, then), (ir.Compute("not", (holds,), BOOL, 1), otherwise)):
                    for _ in code.when(test):
                        self.block(code, branch, threads)
            case Fork():
                self._fork(code, step, threads)
                if may_stop(step) or step in self.watcher.watched:  # a task can only end itself
                    self.report.stop_if_failed(code)
            case Pipeline():
                self._pipeline(code, step)

    def _repeat(self, code: Code, loop: Repeat, threads: Dim, shares: Dim = 1, share: Dim = 0) -> None:
        """Runs it on that share of its rows."""
        if loop.takes_turns and (stage := self._stage) is not None:
            for _ in code.when(stage.window - self._finished(code, stage, stage.looks)):
                code.add(ir.Return())
        for _ in _blocks(code, loop.rows, shares, share) if loop.rows else [None]:
            going = None if loop.only_while is None else self.addresses.load(code, loop.only_while)
            for _ in code.loop(0, loop.count, 1, loop.counter, going):
                self.watcher.before_step(code, loop, self.machine, self.report)
                self.block(code, loop.body, 1 if loop.serial else threads)

    def _call(self, code: Code, step: Kernel | Update, threads: Dim, least: int) -> None:
        parts: Dim = 1
        if threads != 1 and isinstance(step, Kernel):
            parts = kernel_parts(kernel_cycles(step, self.machine), threads, least)
        kernel = self._repeats.generated(step, parts != 1, self._generated)
        addresses = tuple(self.addresses.of(code, buffer, offset) for buffer, offset in kernel.operands)
        code.add(ir.Call(kernel.function, addresses, kernel.sizes, parts))

    def _generated(self, step: Kernel | Update, shares: bool) -> Generated:
        inner = KernelCode()
        if isinstance(step, Update):
            kind = "scatter"
            generate_update(inner, step, self.machine)
        else:
            for view in step.fetched:
                inner.prefetch(view)
            kind = "product" if isinstance(step.total, Product) else "reduce" if step.total else "map"
            (generate_product if kind == "product" else generate_nest)(inner, step, self.machine, shares)
        sizes = free_symbols(inner.body)
        pointers = [f"p{index}" for index in range(len(inner.operands))]
        function = ir.Function(kind, pointers, sizes, inner.body, shares, step.source)
        return Generated(function, inner.operands, tuple(sizes))

    def _fork(self, code: Code, fork: Fork, threads: Dim) -> None:
        """A job is a scan and a share of its rows. With one part, the kernels use the threads instead."""
        count, stage = len(fork.scans), self._stage
        for window in filter(None, (scan.window for scan in fork.scans)):
            code.add(ir.Let(window.start, stage.pipeline.start if stage else 0))
            code.add(ir.Let(window.count, stage.pipeline.count if stage else window.length))
        parts, shares = self._estimator(code).shares(fork, {}, threads)

        task = Code(code)
        self.addresses.enter(task, fork, PART + (stage.thread if stage else 0))  # one of the two is 0
        task.add(ir.Let(THREADS, _left_to_a_part(threads)))
        for job in task.loop(PART, shares * count, PARTS):
            for index, scan in enumerate(fork.scans):
                for _ in task.when(ir.is_equal(job % count, index)):
                    with self.report.timing(task, scan):
                        self._repeat(task, scan, THREADS, shares, job // count)
        if stage is not None:
            task.add(ir.Publish(self._counter(task, stage.pipeline, stage.number), stage.window + 1))
        self._run(code, "scans", task, parts, self.watcher.while_waiting(fork))

    def _pipeline(self, code: Code, pipeline: Pipeline) -> None:
        """Each part takes the next window, and runs a scan's steps once the window before has had its turn.

        So a part waits only for work that another has begun, and never for long. If that other has lost its
        core, all the parts leave. The caller then starts them again, and they skip the scans that are done.
        """
        parts, windows, cycles, _ = self._estimator(code).windows(pipeline, self.threads)
        looks = code.let("looks", parts * cycles // _CYCLES_PER_LOOK)
        steps = code.let("steps", pipeline.length // windows)
        longer = code.let("longer", pipeline.length - steps * windows)  # windows with one step more
        starts = [index for index, step in enumerate(pipeline.body) if isinstance(step, Fork)]

        task = Code(code)
        thread, threads = task.symbol("thread"), task.let("threads", _left_to_a_part(self.threads), 1)
        task.add(ir.Let(thread, PART))
        for _ in task.loop(0, windows):
            window = task.let("window", ir.Ticket(self._counter(task, pipeline, 0)))
            for _ in task.when(window - windows + 1):
                task.add(ir.Return())
            first, end = (n * steps + dims.minimum(n, longer) for n in (window, window + 1))
            task.add(ir.Let(pipeline.start, pipeline.length - end if pipeline.reverse else first))
            task.add(ir.Let(pipeline.count, end - first))
            for number, (start, stop) in enumerate(zip(starts, [*starts[1:], None]), 1):
                fork, *kernels = pipeline.body[start:stop]
                stage = self._stage = _Stage(pipeline, thread, window, looks, number)
                for _ in task.when(window - self._finished(task, stage) + 1):
                    self.block(task, [fork], threads)
                    for _ in task.when(window - self._finished(task, stage) + 1):
                        task.add(ir.Publish(self._counter(task, pipeline, 0), windows))
                        task.add(ir.Return())
                    for kernel in kernels:
                        self._step(task, kernel, threads, CYCLES_PER_FORK)
        self._stage = None

        tickets, *finished = (self._counter(code, pipeline, number) for number in range(len(starts) + 1))
        for counter in finished:
            code.add(ir.Store(counter, ir.Ramp(0)))
        is_unfinished = ir.Compute("lt", (ir.Load(finished[-1]), ir.Ramp(windows)), BOOL, 1)
        for _ in code.loop(0, windows, counter=code.symbol("try"), only_while=is_unfinished):
            code.add(ir.Store(tickets, ir.Load(finished[-1])))
            self._run(code, "pipeline", task, parts)

    def _counter(self, code: Code, pipeline: Pipeline, number: int) -> ir.Address:
        return self.addresses.load(code, pipeline.counters, (number, 0)).address

    def _finished(self, code: Code, stage: _Stage, looks: Dim = 1) -> Dim:
        """The windows that the scan has finished. With more `looks`, it waits for this window's turn."""
        counter = self._counter(code, stage.pipeline, stage.number)
        return code.let("finished", ir.Await(counter, stage.window, looks, self.in_process and looks != 1))

    def _estimator(self, code: Code) -> Estimator:
        return Estimator(self.machine, partial(code.let, "estimate"))

    def _run(self, code: Code, kind: str, task: Code, parts: Dim, watch: ir.Watch | None = None) -> None:
        sizes = free_symbols(task.body)
        function = ir.Function(kind, self.addresses.roots, sizes, task.body, shares=True)
        code.add(ir.Call(function, self.addresses.root_addresses(), tuple(sizes), parts, watch))


def _blocks(code: Code, rows: Rows, shares: Dim, share: Dim) -> Iterator[None]:
    """Cuts a share of the rows into equal blocks, and sets the symbols for each in turn."""
    first, end = code.share(rows.total, shares, share)
    count = 1 if rows.most is None else code.let("blocks", dims.ceildiv(end - first, rows.most))
    for block in code.loop(0, count):
        start, stop = code.share(end - first, count, block)
        code.add(ir.Let(rows.start, first + start))
        code.add(ir.Let(rows.count, stop - start))
        yield


def _left_to_a_part(threads: Dim) -> Dim:
    """A lone part may use all the threads."""
    return 1 + (threads - 1) * dims.maximum(2 - PARTS, 0)
