"""The machine's limits on torch's threads: float32 multiply-adds from registers, and copying."""

import ctypes
import functools
import os
import subprocess
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor

import torch

from disen_ops import native

LANES = {"avx512": 16, "avx2": 8, "baseline": 4}
CHAINS, TURNS = 12, 5_000_000
SOURCE = """
typedef float Vec __attribute__((vector_size(4 * LANES)));
float spin(float factor) {
  Vec sums[CHAINS];
  for (int i = 0; i < CHAINS; ++i) sums[i] = (Vec){} + (float)i;
  for (int turn = 0; turn < TURNS; ++turn)
    _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; ++i) sums[i] = sums[i] * factor + factor;
  for (int i = 1; i < CHAINS; ++i) sums[0] += sums[i];
  float total = 0;
  for (int lane = 0; lane < LANES; ++lane) total += sums[0][lane];
  return total;
}
"""


_seconds = []


@functools.cache
def _compiled(lanes):
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "-O2",
            "-march=native",
            "-ffp-contract=fast",
            f"-DLANES={lanes}",
            f"-DCHAINS={CHAINS}",
            f"-DTURNS={TURNS}",
        ]
        command = [
            os.environ.get("CC", "cc"),
            *flags,
            "-shared",
            "-fPIC",
            "-xc",
            "-",
            "-o",
            f"{folder}/limit.so",
        ]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        return ctypes.CDLL(f"{folder}/limit.so").spin


def peak_gflops():
    """The best of this call and the earlier ones: a shared machine has slow minutes."""
    lanes, threads = LANES[native.library.current_isa()], torch.get_num_threads()
    spin = _compiled(lanes)
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(spin, [ctypes.c_float(0.5)] * threads))
            _seconds.append(time.perf_counter() - start)
    return 2 * lanes * CHAINS * TURNS * threads / min(_seconds) / 1e9


@functools.cache
def copy_gigabytes():
    """Bytes read and written in a second, far past the cache."""
    source, target = torch.ones(2, 2**26)
    return (
        2
        * source.nbytes
        / min(timeit.repeat(lambda: target.copy_(source), number=1, repeat=20))
        / 1e9
    )
