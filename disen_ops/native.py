"""Loads the native libraries, unless they are missing or stale."""

import hashlib
import importlib
import importlib.util
import os
import sys
import warnings
from pathlib import Path
from types import ModuleType

import torch

from disen_ops.common import stamps, startup

_HERE = Path(__file__).parent
_CSRC = _HERE.parent / "csrc"  # in a checkout
_NOTES = _HERE / stamps.NOTES

build_notes = _NOTES.read_text().splitlines() if _NOTES.exists() else []
"""What the install built, or why it did not: a line for the CPU, and one for CUDA."""

_loaded: dict[str, dict[str, str]] = {}  # each library's stamp


def _fresh_stamp(kind: str, path: Path | None) -> dict[str, str]:
    """Kernels are called by their place in a table, so a library of other sources must not run."""
    if path is None or not path.exists():
        causes = [note for note in build_notes if note.startswith(f"{kind.upper()} kernels not")]
        raise ImportError(causes[0].partition("kernels ")[2] if causes else "they are not built")
    if not (stamp := stamps.read(path)):
        raise ImportError(f"{path.name} is damaged, or left from an earlier version")
    if kind == "cuda" and stamp.get("cpu") != _loaded["cpu"]["cpu"]:
        raise ImportError(f"{path.name} is stale: the CPU library was built from other sources")
    if (_CSRC / "backend.h").exists() and stamp.get(kind) != stamps.source_hash(_CSRC, kind):
        raise ImportError(f"{path.name} is stale: csrc has changed since it was built")
    return stamp


def _warn(kind: str, error: Exception, needs: str) -> None:
    warnings.warn(
        f"disen_ops cannot use its {kind} kernels ({error}), so the `torch` back end runs instead."
        f" To build them, install it again with {needs} (in a checkout, `pip install -e .`).",
        RuntimeWarning,
        stacklevel=3,
    )


def _load() -> ModuleType | None:
    spec = importlib.util.find_spec("disen_ops._C")
    try:
        stamp = _fresh_stamp("cpu", Path(spec.origin) if spec and spec.origin else None)
        module = importlib.import_module("disen_ops._C")
    except (ImportError, OSError) as error:
        _warn("native", error, "a C++20 compiler")
        return None
    if isa := os.environ.get("DISEN_OPS_ISA"):
        try:
            module.use_isa(isa)
        except ValueError as error:
            if startup.is_command():
                sys.exit(f"error: DISEN_OPS_ISA: {error}")  # the command's own handler comes later
            raise ValueError(f"DISEN_OPS_ISA: {error}") from None
    _loaded["cpu"] = stamp
    return module


def _load_cuda(module: ModuleType) -> None:
    path = Path(str(module.__file__)).with_name(stamps.CUDA_LIBRARY)
    try:
        stamp = _fresh_stamp("cuda", path)
        module.load_cuda(str(path))
        _loaded["cuda"] = stamp
    except (ImportError, OSError, RuntimeError) as error:
        if torch.cuda.device_count():  # which, unlike is_available, is safe before a fork
            _warn("CUDA", error, "nvcc on PATH")


library = _load()
if library is not None and torch.version.cuda:
    _load_cuda(library)

device_types = frozenset(_loaded)
library_hash = hashlib.sha256(repr(_loaded).encode()).hexdigest()[:16] if _loaded else ""
"""Names the sources, compilers and flags of the loaded kernels. It is empty if there are none."""

bf16_dots = library is not None and (
    library.has_fast_bf16() or os.environ.get("DISEN_OPS_BF16") == "1"
)
