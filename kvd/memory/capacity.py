"""How much more host memory this process can take without being killed for it."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from kvd.protocol.errors import CapacityError

# For each version of cgroups: its mount, and the names of the limit, the usage and the reclaimable cache.
_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", ("inactive_file", "active_file"))
_V1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups(Path("/")))])


def available_memory(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _cgroups(root))])


def require_memory(nbytes: int) -> None:
    if nbytes > (available := available_memory()):
        raise CapacityError(
            f"{nbytes:,} bytes of memory are needed, but the machine or cgroup has {available:,} available"
        )


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the usage of each cgroup that limits this process."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, cache = _V1 if controllers else _V2
        own = Path(group.lstrip("/"))
        # Any ancestor's limit binds too. A container may see only the top of the tree.
        for directory in (root / mount / level for level in (own, *own.parents)):
            if (directory / limit).exists() and (most := (directory / limit).read_text().strip()) != "max":
                stat = dict(row.split() for row in (directory / "memory.stat").read_text().splitlines())
                used = int((directory / usage).read_text()) - sum(int(stat[name]) for name in cache)
                yield int(most), used
