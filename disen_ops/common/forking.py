"""Lets a forked process use torch, as a web server's workers do with a run loaded beforehand.

A child has none of its parent's threads, but GNU OpenMP, which torch uses on Linux, still waits for
them. So they are ended before a fork, and each process starts its own when it next needs them.
"""

import ctypes
import functools
import os
import sys

import torch

_OMP_PAUSE_SOFT = 1


@functools.cache
def allow() -> None:
    if sys.platform != "linux":
        return
    openmp = ctypes.CDLL(torch._C.__file__)  # finds the symbols of the runtime that torch links to
    if hasattr(openmp, "omp_pause_resource_all"):
        os.register_at_fork(before=lambda: openmp.omp_pause_resource_all(_OMP_PAUSE_SOFT))
    else:  # before OpenMP 5, a child can only do without threads
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
