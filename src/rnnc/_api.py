"""`rnnc.compile` and `rnnc.load`."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, get_args

from rnnc import _archive
from rnnc._analysis.draws import samples
from rnnc._backends import DEFAULT_DEVICE, backend_for
from rnnc._backends.building import offering
from rnnc._errors import InputError, UnsupportedError
from rnnc._host import fork_safety
from rnnc._host.garbage import collected_rarely
from rnnc._importers.dispatch import import_any
from rnnc._importers.options import by_name, checked_options
from rnnc._importers.signature import as_array
from rnnc._importers.weights import borrowed_weights
from rnnc._ir.checking import check_limits
from rnnc._ir.program import Fixed, Precision, Program
from rnnc._ir.state import check_state, open_sizes, paired_ports
from rnnc._ir.types import DType
from rnnc._ops.sources import stores_of
from rnnc._passes.precision import round_weights
from rnnc._passes.rolling import roll
from rnnc._runtime.arrays import count_of
from rnnc._runtime.engine import Engine
from rnnc._trace.pruning import without_unused
from rnnc._verify.frameworks import is_live
from rnnc._verify.generators import Generators
from rnnc._verify.selfcheck import CaptureCheck

PRECISIONS: dict[str, Precision | None] = {"float32": None} | {name: name for name in get_args(Precision)}


def compile(
    model: Any,
    example: Any = None,
    *,
    pin: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    precision: str | None = None,
    threads: int | None = None,
    check: bool = True,
    device: Any = DEFAULT_DEVICE,
) -> Engine:
    """Compiles a model to native code. Every input axis that the model does not fix stays dynamic.

    Args:
        model: A `torch.nn.Module` or `ExportedProgram`, an `onnx.ModelProto`, a Keras model, a TensorFlow
            `GraphDef` or an `rnnc.nn.Model`. Or the path of a file, whose content tells its kind: ONNX,
            `.pt2`, TorchScript, `.keras`, `.h5`, a frozen graph, a SavedModel's folder, or either file of an
            MXNet model.
        example: A tuple of arguments, one array, or a dict of some or all inputs by name. A PyTorch module
            and a subclass of `keras.Model` need one. MXNet needs one, or `shapes`.
        pin: Inputs to turn into constants, as in `{"sr": 16000}`.
        outputs: The tensors to return, by their own name or that of their node or layer.
        state: For each input that a stream feeds back, the output that it comes from.
        shapes: Names or sizes for the axes of inputs, as in `{"x": ("batch", "time", 40)}`.
        precision: "float16", "bfloat16" or "int8", for smaller weights and faster products. The default,
            "float32", is the source's own: float64 stays float64, and all else computes in float32.
        threads: The most threads that a call uses. The default is the CPUs that the process may use.
        check: Whether to compare a live PyTorch or Keras model with its graph, on the example and at a few
            other sizes. The model is left as it was.
        device: "cpu", or a GPU such as "cuda" or "cuda:1". "simulated" runs a GPU's kernels on the CPU.

    Raises:
        UnsupportedError: The model holds something that cannot be compiled faithfully, differs from its
            graph, or is past a limit.
        InputError: An argument does not fit the model.
        FormatError: The file is missing, damaged or of another kind.
    """
    threads = _thread_count(threads)
    narrow, device = narrow_type(precision), backend_for(device).device
    if not isinstance(check, bool):
        raise InputError(f"check= takes True or False, not {check!r}")
    with Generators(is_live(model)) as generators, collected_rarely():
        with borrowed_weights(device == DEFAULT_DEVICE):
            program = import_program(model, example, pin=pin, outputs=outputs, state=state, shapes=shapes)
        checker = CaptureCheck(model, checked_options(example, shapes, pin, outputs), program)
        is_checked, watch = check and is_live(model), ExitStack()

        def run_model() -> None:
            watch.close()
            checker.run_model()

        with _within_means():
            with watch, offering(run_model if is_checked else None):
                watch.enter_context(generators.watching())
                rounded = program if narrow is None else round_weights(program, narrow)
                engine = Engine(rounded, threads, _device=device)
            if is_checked:
                # A GPU would choose and compile its plans for each of the sizes that are tried.
                checker.judge(engine if device == DEFAULT_DEVICE else Engine(rounded, threads))
            for store in stores_of(rounded.graph):
                store.detach()
    return engine


def import_program(
    model: Any,
    example: Any = None,
    *,
    pin: Any = None,
    outputs: Any = None,
    state: Any = None,
    shapes: Any = None,
    precision: Any = None,
) -> Program:
    """The first half of `compile`: the graph, before any code is generated."""
    narrow = narrow_type(precision)
    feedback = by_name("state", state)
    if not all(isinstance(name, str) for name in feedback.values()):
        raise InputError(f'state= takes names, as in {{"h": "h_out"}}, not {state!r}')
    options = checked_options(example, shapes, pin, outputs)
    with _within_means():
        program = import_any(model, options)
        check_limits(program)
        # A loop still carries the generator's state if nothing reads its draws.
        graph = without_unused(program.graph) if samples(program.graph) else program.graph
        program = replace(program, graph=roll(graph))
    pins = tuple((name, _recorded(name, value)) for name, value in options.pin.items())
    program = replace(program, pins=pins or None, chosen=tuple(options.outputs or ()) or None)
    if feedback:
        memory = {port.name for port in program.inputs if port.is_memory}
        own = {taker: giver for taker, giver in program.state if taker in memory}
        program = replace(program, state=tuple((dict(paired_ports(program, feedback)) | own).items()))
        check_state(program)
    program = replace(program, example_sizes=open_sizes(program) or None)
    with _within_means():
        return program if narrow is None else round_weights(program, narrow)


def load(path: str | os.PathLike[str], threads: int | None = None, *, device: Any = DEFAULT_DEVICE) -> Engine:
    """Opens a file from `Engine.save`, and compiles it for a device. The file can run no code of its own.

    Args:
        path: The engine file. The framework that its model came from is not needed.
        threads: The most threads that a call uses. The default is the CPUs that the process may use.
        device: As for `compile`.

    Raises:
        FormatError: The file is missing, damaged, from a newer rnnc, past a limit, or not an engine file.
        UnsupportedError: The device is not there, or there is not enough memory to compile it.
    """
    threads, device = _thread_count(threads), backend_for(device).device
    with _within_means():
        program, checksum = _archive.read_with_checksum(path)
        return Engine(program, threads, checksum, device)


@contextmanager
def _within_means() -> Iterator[None]:
    try:
        with fork_safety.delayed(), collected_rarely():
            yield
    except RecursionError as error:
        raise UnsupportedError(
            "the model nests too deeply for Python's stack; flatten it, or raise sys.setrecursionlimit"
        ) from error
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:  # which is how mmap says it
            raise
        raise UnsupportedError(
            "there is not enough memory to compile the model; allow the process more, or check its sizes"
        ) from error


def _recorded(name: str, pinned: Any) -> Any:
    """A pinned value in a form that the engine file holds."""
    if isinstance(pinned, bool | int | float | str | None):
        return pinned
    if isinstance(pinned, tuple | list):
        items = tuple(_recorded(name, item) for item in pinned)
        if not any(isinstance(item, tuple | Fixed) for item in items):
            return items
    try:
        array = as_array(pinned, name)
    except InputError:
        return Fixed(type(pinned).__name__)
    return array.astype(DType.of(array.dtype).numpy)


def narrow_type(precision: Any) -> Precision | None:
    if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
        raise UnsupportedError(
            f"precision={precision!r} is not available; use float16, bfloat16 or int8, or leave it out"
        )
    return PRECISIONS[precision or "float32"]


def _thread_count(threads: int | None) -> int | None:
    return None if threads is None else count_of("threads", threads)
