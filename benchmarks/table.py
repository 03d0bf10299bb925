"""Races as Markdown. `python -m benchmarks.table RESULTS.json` prints stored ones again."""

import json
import os
import platform
import re
import sys
from pathlib import Path

import torch

from disen_ops import native

from . import limit
from .markdown import number, table
from .race import OURS


def machine(device="cpu"):
    if device == "cuda":
        about = {"processor": torch.cuda.get_device_name()}
    else:
        info = Path("/proc/cpuinfo")
        text = info.read_text() if info.exists() else ""
        model = re.search(r"cpu family\s*: (.*)\n.*\nmodel name\s*: (.*)", text)
        about = {
            "processor": f"{model[2]}, family {model[1]}" if model else platform.processor(),
            "instruction set": native.library.current_isa(),
            "threads": torch.get_num_threads(),
            "GFLOP/s": round(limit.peak_gflops()),
            "GB/s": round(limit.copy_gigabytes()),
        }
    graphs = "published" if "DISEN_OPS_DATA" in os.environ else "generated"
    return about | {"torch": torch.__version__, "graphs": graphs}


def ratios(result):
    """How many times faster we are than each rival, the fastest rival first."""
    calls = result["calls"]
    rivals = sorted(set(calls) - {OURS}, key=lambda name: calls[name]["ms"])
    return {name: calls[name]["ms"] / calls[OURS]["ms"] for name in rivals}


def fastest(result):
    return next(iter(ratios(result).items()))


def _of_the_limit(result, machine):
    """Our share of the machine's limit, with its count."""
    for count, rate, unit in (("flops", "GFLOP/s", "GFLOP"), ("streamed", "GB/s", "GB")):
        if result[count] and rate in machine:
            cores = result["threads"] / machine["threads"] if count == "flops" else 1
            share = result[count] / result["calls"][OURS]["ms"] / 1e6 / (machine[rate] * cores)
            return f"{share:.0%} ({number(result[count] / 1e9)} {unit})"
    return ""


def _row(result, machine):
    calls, ((best, ratio), *others) = result["calls"], ratios(result).items()
    ours = calls[OURS]
    return [
        result["name"],
        f"{number(ours['ms'])} ({'-'.join(map(number, ours['quartiles_ms']))})",
        f"{best}, {number(calls[best]['ms'])}",
        f"**{ratio:.2f}x**",
        _of_the_limit(result, machine),
        f"{ours['peak_mb']:,.0f} / {calls[best]['peak_mb']:,.0f}",
        "; ".join(f"{n} {times:.1f}x ({calls[n]['peak_mb']:,.0f} MB)" for n, times in others),
    ]


def races(stored):
    return [result for name, result in stored.items() if name != "machine"]


def rows(results, machine):
    header = ["Work", "Ours, ms (quartiles)", "Fastest rival, ms", "Ratio"]
    header += ["Of the limit", "Peak MB, ours / rival", "Other rivals"]
    return table(header, (_row(result, machine) for result in results))


def machines(*each):
    return table([key[0].upper() + key[1:] for key in each[0]], (m.values() for m in each))


def markdown(stored):
    return f"{machines(stored['machine'])}\n\n{rows(races(stored), stored['machine'])}"


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1]).read_text())))
