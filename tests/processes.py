"""Python in a process of its own, alone or as torchrun's ranks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
INDUCTOR = "inductor" if sys.platform != "win32" or shutil.which("cl") else "aot_eager"
"""torch.compile's default back end, where it has the compiler that it needs."""
_LOOPBACK = {"linux": {"GLOO_SOCKET_IFNAME": "lo"}, "darwin": {"GLOO_SOCKET_IFNAME": "lo0"}}


def python(*arguments, **settings):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, encoding="utf-8", check=False, **settings
    )


def torchrun(ranks, module, *arguments):
    if sys.platform == "win32":
        pytest.skip("torchrun needs libuv, which torch's wheels for Windows lack")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return subprocess.Popen(
        [sys.executable, *launch, f"--nproc-per-node={ranks}", "-m", module, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | _LOOPBACK.get(sys.platform, {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def workers_of(job):
    """A torchrun job's ranks, in order."""
    return sorted(psutil.Process(job.pid).children(), key=lambda rank: int(rank.environ()["RANK"]))


def finished(job):
    output = job.communicate(timeout=300)[0]
    assert job.returncode == 0, output
    return output
