"""A compiled model, as users call it."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from rnnc import _archive
from rnnc._backends import DEFAULT_DEVICE, Settings, backend_for
from rnnc._errors import InputError
from rnnc._host import fork_safety
from rnnc._ir.program import Program, returned_part, with_every_axis
from rnnc._runtime.afresh import afresh
from rnnc._runtime.arrays import Converter, count_of
from rnnc._runtime.direct import Direct
from rnnc._runtime.nesting import Signature, namer, nester
from rnnc._runtime.seeds import Seeded, Seeds, build_seeded
from rnnc._runtime.sequences import Batcher
from rnnc._runtime.specs import TensorSpec, specs, summary
from rnnc._runtime.stepper import Steppers
from rnnc._runtime.stream import Stream
from rnnc._runtime.updates import updater_for
from rnnc._streaming import AxisChoice

_NAMES = (str, type(None))


class Engine:
    """A model as native code. Get one from `rnnc.compile` or `rnnc.load`.

    It keeps none of the model's state between calls, and may be called from many threads at once.
    """

    __module__ = "rnnc"

    def __init__(
        self,
        program: Program,
        threads: int | None = None,
        _checksum: str | None = None,
        _device: str = DEFAULT_DEVICE,
    ) -> None:
        if not isinstance(program, Program):
            raise InputError("an Engine is not made directly; use rnnc.compile(model) or rnnc.load(path)")
        self._threads, self._is_cached = threads, _checksum is not None
        self._seeds = Seeds()
        called = afresh(program)
        self._executable = build_seeded(
            backend_for(_device), called, Settings(threads), self._seeds, _checksum
        )
        self._present(called, program)

    @fork_safety.delayed()
    def _present(self, program: Program, stored: Program) -> None:
        """Sets up what depends on the interface. Calls run `program`, and files and streams get `stored`."""
        self._program, self._stored = program, stored
        self._steppers = Steppers(stored, self._executable, self._seeds, self._is_cached)
        self._signature = Signature(program.arguments, program.inputs, program.pins or ())
        self._converter = Converter(program.inputs, program.outputs, self._executable.backend.arrays)
        self._direct = Direct(self._executable, self._converter.direct_types)
        self._nest = nester(returned_part(program.results))
        self._updater = updater_for(self._signature, program.arguments, program.inputs, program.results)
        self._output_names = [port.name for port in program.outputs]
        self._name = namer(self._output_names)
        self._batchers: dict[Any, Batcher] = {}  # by the options of `map`

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, type and shape of each input."""
        return specs(self._program.inputs, self._program.graph.input_types)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, type and shape of each output."""
        return specs(self._program.outputs, self._program.graph.output_types)

    @property
    def precision(self) -> str:
        """What it was compiled with: "float32", "float16", "bfloat16" or "int8"."""
        return self._program.precision or "float32"

    @property
    def device(self) -> str:
        """Where it runs, such as "cpu" or "cuda:0"."""
        return self._executable.backend.device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model. Arguments and results nest as the source model's do.

        Results are torch tensors if any argument is one, and NumPy arrays otherwise. They are on the engine's
        GPU if any argument is. An engine has no gradient, so `backward` through a result raises if an
        argument needs one. If the model changes an object, a dict or a list among its arguments, so does
        the call.
        """
        if self._updater is not None:
            return self._updater.call(self._results, args, kwargs)
        signature = self._signature  # What follows is `from_call` and `_results`, less the time to call them.
        values = signature.from_call(args, kwargs) if kwargs or len(args) != signature.flat_count else args
        outputs = self._direct[type(values[0])](values, 0) if values else None
        return self._nest(outputs if type(outputs) is list else self._converted(values, outputs))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Runs the model on inputs by name. Gives the outputs by name, in their order."""
        values = self._signature.from_names(inputs)
        outputs = self._direct[type(values[0])](values, 0) if values else None
        return self._name(outputs if type(outputs) is list else self._converted(values, outputs))

    def map(
        self,
        sequences: Iterable[Any],
        *,
        lengths: str | None = None,
        mask: str | None = None,
        batch_size: int = 64,
        time_axis: AxisChoice = None,
        batch_axis: AxisChoice = None,
    ) -> list[Any]:
        """Runs sequences of any lengths in batches. Gives, in order, the result that each would get alone.

        Sequences are padded only where the graph shows that this changes no result. Otherwise those of equal
        length share a batch, or, if the model mixes rows, each runs by itself.

        Args:
            sequences: Each is an array, a tuple of arrays in the order of `inputs`, or a dict of them by
                name, which gives a dict. Neither these nor the results have a batch axis.
            lengths: An input to fill with each sequence's length, which the sequences then leave out.
            mask: An input to fill with true, or 1, at each sequence's steps, likewise.
            batch_size: The most sequences in one call.
            time_axis: As for `stream`, to settle a doubt.
            batch_axis: As for `stream`.

        Raises:
            InputError: An option does not fit the model, or a sequence, which is named, does not.
        """
        if type(sequences) is not list and (
            isinstance(sequences, Mapping | str) or not isinstance(sequences, Iterable)
        ):
            raise InputError(
                f"map takes a list with an item for each sequence, not a {type(sequences).__name__}"
            )
        batcher = self._batcher(lengths, mask, time_axis, batch_axis)
        is_count = type(batch_size) is int and batch_size > 0
        return batcher.run(sequences, batch_size if is_count else count_of("batch_size", batch_size))

    def stream(
        self, batch: int = 1, *, time_axis: AxisChoice = None, batch_axis: AxisChoice = None
    ) -> Stream:
        """Fresh state for `batch` callers, to run the model a chunk at a time. The weights are shared.

        An engine compiled with `state=` feeds those outputs back. Any other has its forward recurrences and
        causal convolutions carried along time. The axes are inferred; to settle a doubt, give a position in
        the first input, the name of a size in `inputs`, or `{input: position}`.

        Raises:
            UnsupportedError: A layer needs later frames, or the total length.
            InputError: The batch does not fit the model, or an axis is in doubt.
        """
        return Stream(self._steppers.get(time_axis, batch_axis, count_of("batch", batch)), batch)

    def seed(self, seed: int | None) -> None:
        """Makes the calls that follow repeatable, for a model that samples. None goes back to fresh entropy.

        The same seed and the same calls, in the same order, give the same random numbers. Calls of `map` and
        of this engine's streams count too. The seed is not saved, copied or pickled.
        """
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral)):
            raise InputError(f"seed takes a whole number or None, not {seed!r:.80}")
        self._seeds.start(None if seed is None else operator.index(seed))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `rnnc.load` opens on any device. It replaces `path` whole or not at all."""
        _archive.write(self._stored, path)

    def _results(self, values: Sequence[Any]) -> list[Any]:
        outputs = self._direct[type(values[0])](values, 0) if values else None
        return outputs if type(outputs) is list else self._converted(values, outputs)

    def _converted(self, values: Sequence[Any], key: Any) -> list[Any]:
        self._direct.note(key)
        arrays, as_torch = self._converter.arrays(values)
        return self._converter.results(self._executable.run(arrays), as_torch)

    def _batcher(self, lengths: Any, mask: Any, time_axis: AxisChoice, batch_axis: AxisChoice) -> Batcher:
        options = lengths, mask, time_axis, batch_axis
        is_plain = time_axis is batch_axis is None and type(lengths) in _NAMES and type(mask) in _NAMES
        key = options if is_plain else repr(options)  # which is slow, but takes a dict, and tells 1 from True
        if (batcher := self._batchers.get(key)) is None:
            with fork_safety.delayed():
                batcher = self._batchers.setdefault(key, Batcher(self._program, self._executable, *options))
        return batcher

    def _with_every_axis(self) -> "Engine":
        """The same code, with ports of the graph's own rank: none is squeezed, and none is complex."""
        if not any(x.squeezed or x.is_complex for x in (*self._program.inputs, *self._program.outputs)):
            return self
        return self._with_ports(with_every_axis)

    def _with_ports(self, change: Callable[[Program], Program]) -> "Engine":
        """The same code behind other ports. `change` must leave the graph as it is."""
        twin = object.__new__(Engine)
        vars(twin).update(vars(self))
        twin._present(change(self._program), change(self._stored))
        return twin

    def __copy__(self) -> "Engine":
        """Nothing in an engine changes but its seeds. A copy of one that samples has its own."""
        if not isinstance(self._executable, Seeded):
            return self
        twin = object.__new__(Engine)
        vars(twin).update(vars(self), _seeds=Seeds())
        twin._executable = Seeded(self._program, self._executable.code, twin._seeds)
        twin._present(self._program, self._stored)
        return twin

    def __deepcopy__(self, memo: Any) -> "Engine":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (_archive.to_bytes(self._stored), self._threads, self.device)

    def __repr__(self) -> str:
        return f"<rnnc.Engine {summary(self.inputs, self.outputs)}>"


@fork_safety.delayed()
def _unpickle(data: bytes, threads: int | None, device: str) -> Engine:
    return Engine(_archive.from_bytes(data, "the pickled engine"), threads, _device=device)
