"""Linux's control groups, which limit a process's processor time and memory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP, ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def folders(controller: str, membership: Path, root: Path) -> Iterator[tuple[Path, int]]:
    """The folder of this process's group and of each one above it, with the version of cgroups: 1 or 2."""
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, version = (root / controller, 1) if controllers else (root, 2)
                group = Path(name.lstrip("/"))
                yield from ((mount / level, version) for level in (group, *group.parents))
