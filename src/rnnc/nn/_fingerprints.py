"""Telling whether a resumed run is given the data that it began on."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from rnnc._importers.signature import as_array
from rnnc._ir.types import Array
from rnnc.nn._batches import arrays_in

_MODULUS = 1 << 256
NOTHING = "0"


def of_arrays(arrays: Sequence[Array]) -> str:
    digest = hashlib.sha256()
    for x in arrays:
        digest.update(f"{x.dtype.name}{list(x.shape)}".encode())
        # A piece at a time, since it may be strided, or mapped from a file larger than memory.
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        for piece in np.nditer(x, flags, order="C", buffersize=1 << 18):
            digest.update(np.asarray(piece).tobytes())
    return digest.hexdigest()


def with_batch(total: str, batch: Sequence[Any]) -> str:
    """Adds the hash of each row to `total`. A sum ignores order, so a loader may shuffle its rows."""
    arrays = [np.atleast_1d(as_array(x, "a batch")) for x in arrays_in(batch)]
    rows = [x if len(x) == len(arrays[0]) else [x] * len(arrays[0]) for x in arrays]
    digests = (hashlib.sha256(b"".join(x.tobytes() for x in row)).digest() for row in zip(*rows))
    return f"{(int(total, 16) + sum(int.from_bytes(x, 'big') for x in digests)) % _MODULUS:x}"


def of_batches(batches: Iterable[Sequence[Any]]) -> str:
    return reduce(with_batch, batches, NOTHING)
