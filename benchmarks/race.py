"""Times ours beside its rivals: in one run, taking turns, after checking that all agree."""

import ctypes
import dataclasses
import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

OURS = "disen_ops"
ROUNDED = ", TF32"  # ends the name of a rival that may err by ROUNDED_TOLERANCE
ROUNDED_TOLERANCE = 0.05
TURN_SECONDS = 0.05  # a turn repeats a quick call, so that each is timed with a warm cache
MAX_ROUNDS, MIN_ROUNDS, SECONDS_EACH = 9, 3, 2.0
BRIEF_ROUNDS = 5
SLOW_SECONDS, FAR_BEHIND = 1.0, 3  # a slow rival is timed once, if another is this much quicker


@dataclasses.dataclass
class Workload:
    """Calls that each return the same list of tensors."""

    name: str
    calls: dict[str, Callable]
    goal: float | None
    flops: float | None = None
    """The matrix-product operations that our kernel performs."""
    device: str = "cpu"
    streamed: float | None = None
    """Where memory sets the speed: the bytes that a forward and a backward pass must touch."""
    tolerance: float = 2e-3
    """The relative error that counts as agreement."""


def with_gradients(function, *variables):
    """A call of `function(*variables)` and of its backward pass under a fixed gradient."""

    @functools.cache
    def upstream(shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(variables[0])

    def call():
        out = function(*variables)
        return [out.detach(), *torch.autograd.grad(out, variables, upstream(out.shape))]

    return call


def _seconds(call, device, repeats=1):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def _status_megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _peak_megabytes(call, device):
    """How far memory rises during a call (resident memory on a CPU), and the call's time."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, seconds = torch.cuda.memory_allocated(), _seconds(call, device)
        return (torch.cuda.max_memory_allocated() - before) / 2**20, seconds
    if sys.platform != "linux":
        return float("nan"), _seconds(call, device)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, seconds = _status_megabytes("VmRSS"), _seconds(call, device)
    return _status_megabytes("VmHWM") - before, seconds


def _check_agreement(workload, name, expected):
    allowed = max(workload.tolerance, ROUNDED_TOLERANCE * name.endswith(ROUNDED))
    for place, (found, ours) in enumerate(zip(workload.calls[name](), expected, strict=True)):
        error = (found - ours).norm() / ours.norm().clamp(min=1e-12)
        assert error < allowed, f"{workload.name}: result {place} of {name} is off by {error:.1e}"


def _admit(workload, lenient):
    """Checks the rivals, which also compiles and warms them. Returns why any were dropped."""
    expected, dropped = [tensor.clone() for tensor in workload.calls[OURS]()], {}
    for name, call in list(workload.calls.items()):
        try:
            if name != OURS:
                _check_agreement(workload, name, expected)
            for _ in range(4 * (workload.device == "cuda")):  # until a step is replayed
                call()
        except (AssertionError, RuntimeError) as error:
            if name == OURS or not lenient:
                raise
            dropped[name] = str(error).partition("\n")[0]
            del workload.calls[name]
    return dropped


def race(workload, *, brief=False, lenient=False):
    """Each call's median time, quartiles and peak memory.

    A lenient race goes on without a rival that fails, and names it in the result.
    """
    dropped = _admit(workload, lenient)
    first = {name: _peak_megabytes(call, workload.device) for name, call in workload.calls.items()}
    quickest = min(seconds for name, (_, seconds) in first.items() if name != OURS)
    slow = max(SLOW_SECONDS, FAR_BEHIND * quickest)
    times = {name: [seconds] * (seconds > slow) for name, (_, seconds) in first.items()}
    for turn in range(BRIEF_ROUNDS if brief else MAX_ROUNDS):
        for name, call in workload.calls.items():
            seconds = min(times[name], default=first[name][1])
            if first[name][1] > slow or (turn >= MIN_ROUNDS and turn * seconds > SECONDS_EACH):
                continue
            if seconds < TURN_SECONDS:
                call()
            times[name].append(_seconds(call, workload.device, int(TURN_SECONDS / seconds) + 1))
    calls = {}
    for name, samples in times.items():
        low, median, high = statistics.quantiles(samples * 2, n=4, method="inclusive")
        calls[name] = {
            "ms": 1e3 * median,
            "quartiles_ms": [1e3 * low, 1e3 * high],
            "peak_mb": first[name][0],
        }
    return {
        "name": workload.name,
        "device": workload.device,
        "goal": workload.goal,
        "flops": workload.flops,
        "streamed": workload.streamed,
        "threads": torch.get_num_threads(),
        "calls": calls,
    } | ({"dropped": dropped} if lenient else {})
