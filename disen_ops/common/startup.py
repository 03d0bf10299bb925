"""What the command line must settle before torch loads. A library's host is left alone."""

import gc
import io
import math
import os
import sys
from pathlib import Path
from typing import Any

SPINS = "3000"
"""How long an idle OpenMP thread spins: past the gap between two ops, far short of a time slice."""


def is_command() -> bool:
    """Whether this process is `disen-ops` or `python -m disen_ops`."""
    if sys.argv[:1] == ["-m"]:  # Python is still importing the module that it was given
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "disen_ops"
    return bool(sys.argv) and Path(sys.argv[0]).name in ("disen-ops", "disen-ops.exe")


def prepare() -> None:
    from disen_ops.common import limits  # a library's host need not wait for psutil

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # the same bytes, whatever the console is
            stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", SPINS)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # large tables fault in as huge pages
    if sys.platform == "linux" and (quota := limits.cpu_quota()) < len(os.sched_getaffinity(0)):
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, math.floor(quota))))
    if "--debug" not in sys.argv:
        sys.excepthook = _tell
    gc.disable()  # until `imported`


def imported() -> None:
    """The objects of the imports last as long as the process, so none is searched again."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


def _tell(kind: Any, error: BaseException, traceback: Any) -> None:
    print(one_line(error), file=sys.stderr)


def one_line(error: BaseException) -> str:
    message = getattr(error, "with_flags", str(error))
    text = " ".join(message.split("\n")).strip()
    if isinstance(error, KeyboardInterrupt):
        return "interrupted" + f"; {text}" * bool(text)
    signs = "allocate memory", "out of memory", "bad_alloc", "failed to map segment"
    if isinstance(error, MemoryError) or any(sign in text for sign in signs):
        return f"error: out of memory ({text[-160:]})" if text else "error: out of memory"
    if isinstance(error, ValueError | OSError | FloatingPointError):
        return f"error: {text}"
    return f"error: {type(error).__name__}: {text[:300]} (--debug shows where)"
