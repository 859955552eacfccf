"""The seed that each call of an engine gets, for a model that samples."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from rnnc._analysis.draws import samples
from rnnc._backends import Backend, Executable, Launch, Settings, build
from rnnc._host.arrays import DeviceArray
from rnnc._ir.program import Program
from rnnc._passes.seeding import with_seed_input

# From one call's seed to the next. It is odd and large, so the runs of nearby seeds do not overlap.
_STRIDE = 0xD1342543DE82EF95


class Seeds:
    """It needs no lock, since taking from a `count` is atomic.

    Until it is started, each seed comes from the system, so a forked child has no state to repeat.
    """

    def __init__(self) -> None:
        self._sequence: Iterator[int] | None = None

    def start(self, first: int | None) -> None:
        self._sequence = None if first is None else count(first, _STRIDE)

    def take(self) -> int:
        """A number that fits an int64."""
        sequence = self._sequence
        seed = int.from_bytes(os.urandom(8)) if sequence is None else next(sequence)
        return (seed + (1 << 63)) % (1 << 64) - (1 << 63)


class Seeded(Executable):
    """Runs `code`, whose last input is the seed, with the next of `seeds`."""

    def __init__(self, program: Program, code: Executable, seeds: Seeds) -> None:
        super().__init__(code.backend, program, code.settings)
        self.code, self._seeds = code, seeds

    def run(
        self, inputs: Sequence[DeviceArray], into: Sequence[DeviceArray | None] | None = None
    ) -> list[DeviceArray]:
        seed = self.backend.arrays.from_host([np.array(self._seeds.take(), np.int64)])
        return self.code.run([*inputs, *seed], into)

    def launch(
        self,
        shapes: tuple[tuple[int, ...], ...],
        takes_arrays: bool = False,
        sizes: dict[str, int] | None = None,
    ) -> Launch | None:
        """It cannot be grown, since a call that starts again must keep its seed."""
        if (launch := self.code.launch((*shapes, ()), takes_arrays, sizes)) is None:
            return None
        run, take, inputs = launch.run, self._seeds.take, len(shapes)

        def seeded(*addresses: Any) -> Any:
            seed = np.array(take(), np.int64) if takes_arrays else ctypes.c_int64(take())
            place = seed if isinstance(seed, np.ndarray) else ctypes.addressof(seed)
            return run(*addresses[:inputs], place, *addresses[inputs:])

        launch.run = seeded
        return launch


def build_seeded(
    backend: Backend, program: Program, settings: Settings, seeds: Seeds, checksum: str | None = None
) -> Executable:
    """`build`, for any program. One that does not sample runs as it is."""
    code = build(backend, with_seed_input(program), settings, checksum)
    return Seeded(program, code, seeds) if samples(program.graph) else code
