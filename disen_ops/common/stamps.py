"""The stamp inside each native library, which says what it was built from.

The build runs this file on its own, so it imports nothing of the package or of torch.
"""

import hashlib
import json
import mmap
import sys
from pathlib import Path

CPU_LIBRARY = "_C.pyd" if sys.platform == "win32" else "_C.so"
CUDA_LIBRARY = "libdisen_cuda.so"
NOTES = "_build.txt"
"""Beside the libraries: a line for each, on what the install built or why it did not."""

_MARK = "disen_ops stamp "
_SUFFIXES = {"cpu": (".h", ".cpp"), "cuda": (".cuh", ".cu")}


def source_hash(csrc: Path, kind: str) -> str:
    """Of the C++ sources ("cpu"), or of those that only the "cuda" library reads."""
    digest = hashlib.sha256()
    for file in sorted(csrc.rglob("*")):
        if file.suffix in _SUFFIXES[kind] and not file.name.startswith("."):
            digest.update(f"\0{file.relative_to(csrc).as_posix()}\0".encode() + file.read_bytes())
    return digest.hexdigest()[:16]


def as_source(stamp: dict[str, str]) -> str:
    """A C++ file that holds the stamp alone, so that a new one recompiles nothing else."""
    text = json.dumps(_MARK + json.dumps(stamp))
    return f'extern "C" __attribute__((visibility("default"))) const char disen_stamp[] = {text};\n'


def read(library: Path) -> dict[str, str]:
    """A library's stamp, without loading it. Empty if it has none."""
    with library.open("rb") as file:
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                start = content.find(_MARK.encode()) + len(_MARK)
                return dict(json.loads(content[start : content.find(b"\0", start)]))
        except (ValueError, TypeError):
            return {}
