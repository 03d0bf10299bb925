"""The memory and the cores that this process may use. It imports no torch."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _settings(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in some files, for each Linux cgroup that has them, from ours to the root."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # version 2 lists none
            continue
        for level in (Path(group), *Path(group).parents):
            folder = _GROUPS / (controllers and controller) / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                yield [int(word) for name in names for word in (folder / name).read_text().split()]


def memory_bytes(sharing: int = 1) -> int:
    """For each of so many processes that share the machine and its container."""
    limits = [psutil.virtual_memory().total // sharing]
    if sys.platform == "linux":  # no other system enforces it
        process = psutil.Process()
        if (addresses := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:  # unused ones count there too
            limits.append(max(addresses - process.memory_info().vms + process.memory_info().rss, 1))
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += (numbers[0] // sharing for numbers in _settings("memory", name))
    return min(limit for limit in limits if limit > 0)


def cpu_quota() -> float:
    """In cores; infinite if there is none."""
    quotas = (
        *_settings("cpu", "cpu.max"),
        *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    return min((quota / period for quota, period in quotas if quota > 0), default=math.inf)
