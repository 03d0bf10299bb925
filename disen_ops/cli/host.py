"""What only the command line may do to its process: the allocator, signals and scheduling."""

import contextlib
import ctypes
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

import psutil
import torch

_SPARE_BYTES, _WATCH_SECONDS = 192 << 20, 0.02


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[Callable[[], None]]:
    """glibc hands large blocks back to the system at once, and each step faults them in again.

    Kept blocks fragment, so it gives a function to call now and then. That releases them if they
    take the process well above the most that it has needed so far.
    """
    if platform.libc_ver()[0] != "glibc":
        yield lambda: None
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    process, needed = psutil.Process(), 0

    def bound_growth() -> None:
        nonlocal needed
        if process.memory_info().rss > needed + _SPARE_BYTES:
            libc.malloc_trim(0)
            needed = max(needed, process.memory_info().rss)

    libc.malloc_trim(0)
    libc.mallopt(mmap_threshold, 1 << 25)
    libc.mallopt(trim_threshold, 1 << 29)
    try:
        yield bound_growth
    finally:
        libc.mallopt(trim_threshold, 1 << 26)  # the two are now where glibc itself would move them
        libc.malloc_trim(0)


@contextlib.contextmanager
def managing_memory() -> Iterator[None]:
    """Keeps freed memory, while a thread bounds its growth in every stage of a command."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_WATCH_SECONDS):
            bound_growth()

    with keeping_freed_memory() as bound_growth:
        (thread := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


class _NoPandas:
    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def spare_pandas() -> None:
    """Arrow imports pandas, if it can, to ask whether a list is a Series. That takes 0.3 s.

    It asks once, so this is only for a process that runs no code of the user's.
    """
    import pyarrow as pa  # type: ignore[import-untyped]

    sys.meta_path.insert(0, _NoPandas)
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(_NoPandas)


def is_later_rank() -> bool:
    """Whether this is one of torchrun's ranks, and not the first, which speaks for all."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0"


def _schedule_rank() -> None:
    if sys.platform == "linux":
        # Else gloo's socket thread can preempt its own sender, and stall it for a time slice.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        cores = sorted(os.sched_getaffinity(0))
        if torch.get_num_threads() == 1 and len(cores) == int(os.environ["LOCAL_WORLD_SIZE"]):
            os.sched_setaffinity(0, [cores[int(os.environ["LOCAL_RANK"])]])


@contextlib.contextmanager
def as_rank(stopped: Callable[[], Exception]) -> Iterator[None]:
    """Sets how this rank is scheduled, for gloo's threads to inherit, and how it ends."""

    def stop(*_: object) -> NoReturn:
        raise stopped() from None

    with contextlib.suppress(OSError):  # some sandboxes refuse, which costs only speed
        _schedule_rank()
    signal.signal(signal.SIGTERM, stop)  # how torchrun ends the others when a rank dies
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that the message is not cut short
