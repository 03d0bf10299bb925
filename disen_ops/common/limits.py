"""The memory and the cores that this process may use. It imports no torch."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _settings(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in some files, for each cgroup that has them, from ours up to the root."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # version 2 lists none
            continue
        for level in (Path(group), *Path(group).parents):
            folder = _GROUPS / (controllers and controller) / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                yield [int(word) for name in names for word in (folder / name).read_text().split()]


def memory_bytes() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += resource.getrlimit(resource.RLIMIT_AS)[:1]
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += (numbers[0] for numbers in _settings("memory", name))
    return min(limit for limit in limits if limit > 0)


def cpu_quota() -> float:
    """In cores; infinite if there is none."""
    quotas = (
        *_settings("cpu", "cpu.max"),
        *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    return min((quota / period for quota, period in quotas if quota > 0), default=math.inf)
