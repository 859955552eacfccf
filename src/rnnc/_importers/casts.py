"""Casts for the frameworks that have uint64, of which a graph holds only the lower half."""

from rnnc import _trace as t
from rnnc._library.casts import converted
from rnnc._trace import Tensor


def cast(x: Tensor, name: str) -> Tensor:
    """Half floats round and narrow integers wrap round. A uint64 that an int64 cannot hold fails the call."""
    y = converted(x, name)
    if name == "uint64":
        t.check_range(y, 0, 2**63 - 1, "rnnc holds a uint64 in an int64, so its value")
    return y
