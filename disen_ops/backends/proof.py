"""At a GPU's first use, each kernel must show that it runs, is right and is not slow."""

import contextlib
import ctypes
import dataclasses
import hashlib
import json
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs
import torch

from disen_ops import native
from disen_ops.backends import kernels, samples, scope, selfcheck
from disen_ops.backends.selfcheck import Outcome
from disen_ops.common.files import replacing

FAULTS = ("wrong", "cannot run")
CLEAR_LOSS = 1.5
"""A kernel is dropped if it takes this many times as long as torch. Less may be noise."""
_EXACT, _ROUNDED = 1e-4, 3e-2  # relative errors: in float32, and with products in 16 bits or TF32


@dataclasses.dataclass(frozen=True)
class Verdict:
    finding: str
    """Either "ok", "slow", one of `FAULTS`, or "unchecked" where memory ran out."""
    error: float | None = None
    native_ms: float | None = None
    torch_ms: float | None = None
    cause: str = ""


class _Examiner(threading.local):
    is_working = False


_UNCHECKED = Verdict("unchecked")
_lock = threading.Lock()
_known: dict[torch.device, dict[str, Verdict]] = {}
_examiner = _Examiner()


def is_needed(device: torch.device) -> bool:
    return device.type == "cuda"


def finding(op: str, device: torch.device) -> str:
    if _examiner.is_working:
        return "unchecked"
    return (_known.get(device) or verdicts(device)).get(op, _UNCHECKED).finding


# What torch.compiler.assume_constant_result sets, without its second of imports.
finding._dynamo_marked_constant = True  # type: ignore[attr-defined]


def verdicts(device: torch.device, *, afresh: bool = False) -> dict[str, Verdict]:
    """Each kernel's verdict on a device: from memory, from the cache, or found now."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    with _lock:
        if device in _known and not afresh:
            return _known[device]
        path = _cache_path(device)
        found = {} if afresh else _read(path)
        missing = [op for op in _ops(device) if op not in found]
        if missing and _is_capturing(device):
            return found  # nothing may wait now, so torch serves until a later call can check
        if missing:
            try:
                examine(device, missing, found)
            finally:
                _write(path, found)
        _known[device] = found
    if faulty := [f"{op} ({v.finding})" for op, v in found.items() if v.finding in FAULTS]:
        warnings.warn(
            f"disen_ops uses its torch back end on {device} for {', '.join(faulty)};"
            " `disen-ops doctor` has the details",
            RuntimeWarning,
            stacklevel=2,
        )
    return found


def examine(
    device: torch.device, ops: list[str] | None = None, found: dict[str, Verdict] | None = None
) -> dict[str, Verdict]:
    """Checks and times kernels, adding each verdict to `found` as it is reached."""
    results = {} if found is None else found

    def work() -> None:
        _examiner.is_working = True
        small, large = samples.all_samples(), samples.all_samples("large")
        current = torch.cuda.device(device if device.type == "cuda" else -1)
        # The caller may be autograd's own thread for the device, which then cannot serve us.
        with torch.autograd.set_multithreading_enabled(False), current:
            for op in _ops(device) if ops is None else ops:
                try:
                    results[op] = _verdict(op, device, small[op], large[op])
                except torch.OutOfMemoryError:
                    results[op] = Verdict("unchecked", cause="out of memory")
                except RuntimeError as error:
                    results[op] = Verdict("cannot run", cause=str(error).partition("\n")[0])
                    _require_alive(op, device)

    # A new thread has none of the caller's modes: inference, autocast, dispatch or default device.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    return results


def _verdict(
    op: str, device: torch.device, small: samples.Arguments, large: samples.Arguments
) -> Verdict:
    ours, theirs = _on_backend(op, "native"), _on_backend(op, "torch")
    cast = torch.autocast(device.type, torch.float16 if device.type == "cuda" else None)(ours)

    def beside_truth(run: Callable[..., object], call: samples.Arguments) -> list[Outcome]:
        return [
            selfcheck.outcome(run, selfcheck.converted(call, device)),
            selfcheck.truth(op, call),
        ]

    calls = [small | changes for changes in ({}, *samples.variants(op))]
    gaps = [selfcheck.gap(*beside_truth(ours, call)) for call in calls]
    if not (error := torch.tensor(gaps).max().item()) < tolerance():  # which keeps a NaN
        return Verdict("wrong", error)
    # A rounding may flip a rectifier or swap two ranks, so the rest compare floats by their norms.
    for call in (small | samples.smooth(op), calls[-1]):
        if not (gap := selfcheck.norm_gap(*beside_truth(cast, call))) < _ROUNDED:
            return Verdict("wrong", gap, cause="under autocast")
    large = selfcheck.converted(large, device)
    runs = [selfcheck.repeatable(function, large) for function in (ours, theirs)]
    if not (gap := selfcheck.norm_gap(runs[0](), runs[1]())) < _ROUNDED:
        return Verdict("wrong", gap, cause="on a large input")
    turns = [[_milliseconds(run, device) for run in runs] for _ in range(3)]
    native_ms, torch_ms = map(min, zip(*turns, strict=True))
    is_slow = native_ms > CLEAR_LOSS * torch_ms
    return Verdict("slow" if is_slow else "ok", error, native_ms, torch_ms)


def tolerance() -> float:
    """The relative error up to which an op counts as right."""
    return _ROUNDED if _has_tf32() else _EXACT


def _on_backend(op: str, backend: str) -> Callable[..., object]:
    return scope.forcing({op: backend})(selfcheck.function(op))


def _ops(device: torch.device) -> list[str]:
    return [op for op in kernels.ops if device.type in kernels.device_types[op]]


def _milliseconds(run: Callable[[], object], device: torch.device) -> float:
    _wait(device)
    start = time.perf_counter()
    run()
    _wait(device)
    return 1e3 * (time.perf_counter() - start)


def _wait(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def _require_alive(op: str, device: torch.device) -> None:
    """After an illegal access, CUDA refuses the process everything."""
    try:
        _wait(device)
    except RuntimeError as error:
        raise RuntimeError(
            f"the {op} kernel crashed on {device}. Start again, and it will not be used."
        ) from error


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _has_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _hardware(device: torch.device) -> list[object]:
    driver = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    return [torch.cuda.get_device_name(device), driver.value]


def _cache_path(device: torch.device) -> Path:
    key = [*_hardware(device), torch.__version__, native.library_hash, _has_tf32()]
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:20]
    return platformdirs.user_cache_path("disen_ops", appauthor=False) / f"kernels-{name}.json"


def _read(path: Path) -> dict[str, Verdict]:
    try:
        return {op: Verdict(**fields) for op, fields in json.loads(path.read_text()).items()}
    except (OSError, ValueError, TypeError, AttributeError):  # absent or damaged: check again
        return {}


def _write(path: Path, found: dict[str, Verdict]) -> None:
    lasting = {op: dataclasses.asdict(v) for op, v in found.items() if v.finding != "unchecked"}
    with contextlib.suppress(OSError):  # with no cache, each process checks for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_text(json.dumps(lasting, indent=1))
