"""Telling whether a resumed run is given the data that it began on."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rnnc._ir.types import Array
from rnnc.nn._batches import arrays_in

_MODULUS = 1 << 256
NOTHING = "0"


def of_arrays(arrays: Sequence[Array]) -> str:
    digest = hashlib.sha256()
    for x in arrays:
        digest.update(f"{x.dtype.name}{list(x.shape)}".encode())
        # A piece at a time, since it may be strided, or mapped from a file larger than memory.
        for piece in np.nditer(
            x, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=1 << 18
        ):
            digest.update(np.asarray(piece).tobytes())
    return digest.hexdigest()


def with_batch(total: str, batch: Sequence[Any]) -> str:
    """A sum over the rows of batches, so that a loader that shuffles gives the same in every epoch."""
    arrays = [np.atleast_1d(x) for x in arrays_in(batch)]
    rows = [x if len(x) == len(arrays[0]) else [x] * len(arrays[0]) for x in arrays]
    digests = (hashlib.sha256(b"".join(x.tobytes() for x in row)).digest() for row in zip(*rows))
    return f"{(int(total, 16) + sum(int.from_bytes(x, 'big') for x in digests)) % _MODULUS:x}"


def of_batches(batches: Iterable[Sequence[Any]]) -> str:
    total = NOTHING
    for batch in batches:
        total = with_batch(total, batch)
    return total
