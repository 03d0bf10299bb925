"""Builds the CUDA kernels, from their own source, for the host emulation."""

import functools
import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from disen_ops import native

HERE = Path(__file__).parent
CSRC, BUILD = HERE.parents[1] / "csrc", HERE.parents[1] / "build/emulation"
FLAGS = [
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-DDISEN_BACKEND=gpu",
]
FLAGS += ["-U_FORTIFY_SOURCE"]  # its longjmp refuses to change stacks
FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # as a GPU faults


def build(csrc=CSRC):
    """The library for a tree of sources, from the cache if they are unchanged."""
    if sys.platform != "linux":
        pytest.skip("the emulation switches stacks by glibc's means")
    compiler = os.environ.get("CXX", "c++")
    files = [*sorted(csrc.glob("*/*.cu")), csrc / "backend.cpp", *sorted(HERE.glob("*.cpp"))]
    headers = sorted([*csrc.rglob("*.h"), *csrc.rglob("*.cuh"), *HERE.glob("*.h")])
    shared = str([compiler, FLAGS]).encode() + b"".join(header.read_bytes() for header in headers)

    def made(content, suffix, *arguments):
        target = BUILD / f"{hashlib.sha256(shared + content).hexdigest()[:20]}{suffix}"
        if not target.exists():
            partial = target.with_suffix(f".{os.getpid()}")
            subprocess.run(
                [compiler, *FLAGS, f"-I{csrc}", f"-I{HERE}", *arguments, "-o", partial], check=True
            )
            partial.replace(target)
        return target

    BUILD.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(
            pool.map(lambda file: made(file.read_bytes(), ".o", "-xc++", "-c", file), files)
        )
    return made(str(objects).encode(), ".so", "-shared", *objects)


@functools.cache
def load(csrc=CSRC):
    """Makes those kernels an instruction set for CPU tensors, and returns its name."""
    library = build(csrc)
    native.library.load_emulation(str(library), library.stem)
    return library.stem
