"""Loads the native libraries, unless they are missing or stale."""

import ctypes
import hashlib
import importlib.util
import itertools
import os
import sys
import warnings
from pathlib import Path

import torch

from disen_ops.common import stamps

_HERE = Path(__file__).parent
_CSRC = _HERE.parent / "csrc"  # in a checkout
_NOTES = _HERE / stamps.NOTES

build_notes = _NOTES.read_text("utf-8").splitlines() if _NOTES.exists() else []
"""What the install built, or why it did not: a line for the CPU, and one for CUDA."""

_loaded: dict[str, dict[str, str]] = {}  # each library's stamp


class Library:
    """The CPU library. Loading it registers `torch.ops.disen`, and its methods choose the kernels.

    It is plain C to Python, so one build serves every version of Python.
    """

    def __init__(self, path: Path, stamp: dict[str, str]) -> None:
        self.path = path
        self.compiler, self.built_with_torch = stamp["compiler"], stamp["torch"]
        self._c = ctypes.CDLL(str(path))
        self._c.disen_isa_name.restype = self._c.disen_current_isa.restype = ctypes.c_char_p

    def available_isas(self) -> list[str]:
        """The instruction sets that are both built and supported by this processor, best first."""
        names = map(self._c.disen_isa_name, itertools.count())
        return [name.decode() for name in itertools.takewhile(bool, names)]

    def current_isa(self) -> str:
        return str(self._c.disen_current_isa().decode())

    def use_isa(self, name: str) -> None:
        if name not in (names := self.available_isas()):
            choices = f"{', '.join(names)} on this processor"
            raise ValueError(f"the instruction set must be one of {choices}, not {name!r}")
        self._c.disen_use_isa(names.index(name))

    def load_cuda(self, path: str) -> None:
        get_stream = ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
        self._c.disen_use_cuda(ctypes.CDLL(path).disen_cuda_backend, get_stream)

    def load_emulation(self, path: str, name: str) -> None:
        """For tests: makes a host build of the CUDA kernels one more instruction set."""
        self._c.disen_add_isa(name.encode(), ctypes.CDLL(path).disen_cuda_backend)


def _fresh_stamp(kind: str, path: Path) -> dict[str, str]:
    """Kernels are called by their place in a table, so a library of other sources must not run."""
    if not path.exists():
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
        f" To build them, install it again {needs} (in a checkout, `pip install -e .`).",
        RuntimeWarning,
        stacklevel=3,
    )


def _load() -> Library | None:
    spec = importlib.util.find_spec("disen_ops._C")
    path = Path(spec.origin) if spec and spec.origin else _HERE / stamps.CPU_LIBRARY
    try:
        stamp = _fresh_stamp("cpu", path)
        library = Library(path, stamp)
    except (ImportError, OSError) as error:
        _warn("native", error, "with GCC or Clang")
        return None
    if isa := os.environ.get("DISEN_OPS_ISA"):
        try:
            library.use_isa(isa)
        except ValueError as error:
            raise ValueError(f"DISEN_OPS_ISA: {error}") from None
    _loaded["cpu"] = stamp
    return library


def _load_cuda(library: Library) -> None:
    path = library.path.with_name(stamps.CUDA_LIBRARY)
    try:
        stamp = _fresh_stamp("cuda", path)
        library.load_cuda(str(path))
        _loaded["cuda"] = stamp
    except (ImportError, OSError) as error:
        if torch.cuda.device_count():  # which, unlike is_available, is safe before a fork
            _warn("CUDA", error, "beside this torch")


library = _load()
if library is not None and torch.version.cuda and sys.platform == "linux":
    _load_cuda(library)

device_types = frozenset(_loaded)
library_hash = hashlib.sha256(repr(_loaded).encode()).hexdigest()[:16] if _loaded else ""
"""Names the sources, compilers and flags of the loaded kernels. It is empty if there are none."""
