"""Whether this machine can take a job."""

import contextlib
import os
from pathlib import Path

import torch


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
