"""The device and the memory that a job takes."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

_SPARE_BYTES = 2**28


def checked_device(name: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # a meta tensor has no value
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"cannot use the device {name!r}: {str(error).splitlines()[0][:120]}"
        ) from None


def require_memory(needed: float, device: torch.device) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with contextlib.suppress(OSError, ValueError):  # a container's limit
            total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if needed > total:
        raise ValueError(
            f"training would need about {needed / 1e9:,.1f} GB, but {device} has"
            f" {total / 1e9:.1f} GB; lower dim, layers or batch_size, or filter the data"
        )


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[Callable[[], None]]:
    """glibc hands large blocks back to the system at once, and each step faults them in again.

    Gives a function to call after each step. Kept blocks fragment, so it bounds their growth.
    """
    if platform.libc_ver()[0] != "glibc":
        yield lambda: None
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    after_first_step = functools.cache(_resident_bytes)

    def bound_growth() -> None:
        if _resident_bytes() > after_first_step() + _SPARE_BYTES:
            libc.malloc_trim(0)

    libc.malloc_trim(0)
    libc.mallopt(mmap_threshold, 1 << 25)
    libc.mallopt(trim_threshold, 1 << 29)
    try:
        yield bound_growth
    finally:
        libc.mallopt(trim_threshold, 1 << 26)  # the two are now where glibc itself would move them
        libc.malloc_trim(0)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
