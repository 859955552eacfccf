"""The limit on the memory of a call.

Linux grants nearly any allocation, and kills the process once the pages are touched. So a large one is first
compared with what the process can still get.
"""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rnnc._errors import InputError
from rnnc._host import cgroups

LARGE_BYTES = 32 << 20  # below this, asking the system would show in the time of a call
MOST_BYTES = 1 << 46  # far beyond any memory, and far short of overflowing the generated arithmetic

# The files of the limit and of the use, and the prefix in memory.stat of counts that include subgroups.
_CGROUP_2 = ("memory.max", "memory.current", "")
_CGROUP_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


class _Ledger:
    """The bytes promised to running calls, which the system counts as free until they are touched."""

    def __init__(self) -> None:
        self.promised: dict[object, int] = {}
        self.room = 0.0  # what there was before any of them began


_ledger = _Ledger()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ledger.promised.clear)


@contextmanager
def reserved(size: int, what: str) -> Iterator[None]:
    """Raises `InputError` unless `size` more bytes fit, and if an allocation inside fails all the same."""
    token = object()
    try:
        if size >= LARGE_BYTES:
            room = available_bytes()
            _ledger.promised[token] = size
            others = sum(_ledger.promised.values()) - size
            _ledger.room = max(_ledger.room, room) if others else room
            if size > (left := min(room, _ledger.room - others)):
                raise refusal(what, size, left)
        yield
    except MemoryError:
        raise refusal(what, size) from None
    finally:
        _ledger.promised.pop(token, None)


def refusal(what: str, size: int, left: float | None = None) -> InputError:
    having = "" if left is None else f", and the process can get {_amount(left)}"
    return InputError(
        f"there is not enough memory for {what}: that takes {_amount(size)}{having}; "
        "pass fewer rows or steps at once"
    )


def available_bytes() -> float:
    """The least of the system's free memory and swap, and the room under the cgroup and address limits."""
    if sys.platform != "linux":
        return min(MOST_BYTES, _physical_bytes())
    groups = _room_in_groups(cgroups.MEMBERSHIP, cgroups.ROOT)
    return min(MOST_BYTES, _room_in_system(), _room_in_address_space(), groups)


def _amount(size: float) -> str:
    return f"{max(int(size), 0) >> 20:,} MiB"


def _physical_bytes() -> float:
    with suppress(AttributeError, OSError, ValueError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    if found is None:
        raise ValueError(name)
    return int(found[1])


def _room_in_system() -> float:
    with suppress(OSError, ValueError):
        text = Path("/proc/meminfo").read_text()
        return (_field(text, "MemAvailable") + _field(text, "SwapFree")) << 10
    return _physical_bytes()


def _room_in_address_space() -> float:
    import resource  # Windows has none

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        with suppress(OSError, ValueError):
            return limit - int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return math.inf


def _room_in_groups(membership: Path, root: Path) -> float:
    """The least room in this process's control group or any above it."""
    groups, names = cgroups.folders("memory", membership, root), {1: _CGROUP_1, 2: _CGROUP_2}
    return min((_room_in(folder, *names[version]) for folder, version in groups), default=math.inf)


def _room_in(folder: Path, limit: str, used: str, prefix: str) -> float:
    with suppress(OSError, ValueError):  # no limit is spelled "max", or as a huge number
        if (most := int((folder / limit).read_text())) < MOST_BYTES:
            counts = (folder / "memory.stat").read_text()
            cache = _field(counts, f"{prefix}inactive_file") + _field(counts, f"{prefix}active_file")
            return most - int((folder / used).read_text()) + cache  # cached files give way
    return math.inf
