"""How many processors the process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

from rnnc._host import cgroups


def default_threads() -> int:
    """The processors that this process may use: its affinity, cut to the whole cores of its cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, _quota(cgroups.MEMBERSHIP, cgroups.ROOT))))


def _quota(membership: Path, root: Path) -> float:
    """The tightest limit, in cores, on this process's control group or any above it."""
    return min(
        (_group_quota(folder) for folder, _ in cgroups.folders("cpu", membership, root)), default=math.inf
    )


def _group_quota(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup 2, then 1
        with suppress(OSError, ValueError):  # no limit is spelled "max", or -1
            allowed, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            if allowed > 0 and period > 0:
                return allowed / period
    return math.inf
