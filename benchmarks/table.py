"""Results as Markdown. `python -m benchmarks.table RESULTS.json` prints stored ones again."""

import json
import os
import platform
import re
import sys
from pathlib import Path

import torch

from disen_ops import native

from .limit import peak_gflops
from .race import OURS

LIMIT_SHARE = 0.8  # of the processor's limit, at which a dense op also meets its goal


def machine(device="cpu"):
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return {
        "processor": torch.cuda.get_device_name()
        if device == "cuda"
        else model[1]
        if model
        else platform.processor(),
        "instruction set": native.library.current_isa(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "graphs": "published" if "DISEN_OPS_DATA" in os.environ else "generated",
        "limit in GFLOP/s": None if device == "cuda" else round(peak_gflops()),
    }


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _row(result, limit):
    ours, rivals = result["calls"][OURS], {n: c for n, c in result["calls"].items() if n != OURS}
    best, *others = sorted(rivals, key=lambda name: rivals[name]["ms"])
    ratio, goal = rivals[best]["ms"] / ours["ms"], result["goal"]
    share = result["flops"] / ours["ms"] / 1e6 / limit if result["flops"] and limit else None
    verdict = (
        "met"
        if goal and ratio >= goal
        else "met by the limit"
        if (share or 0) >= LIMIT_SHARE
        else "missed"
    )
    return [
        result["name"],
        f"{_number(ours['ms'])} ({'-'.join(map(_number, ours['quartiles_ms']))})",
        f"{best}, {_number(rivals[best]['ms'])}",
        f"**{ratio:.2f}x**",
        f"{goal:g}x: {verdict}" if goal else "",
        f"{share:.0%} ({_number(result['flops'] / 1e9)})" if share else "",
        f"{ours['peak_mb']:,.0f} / {rivals[best]['peak_mb']:,.0f}",
        "; ".join(
            f"{n} {rivals[n]['ms'] / ours['ms']:.1f}x ({rivals[n]['peak_mb']:,.0f} MB)"
            for n in others
        ),
    ]


def markdown(stored):
    header = [
        "Work",
        "Ours, ms (quartiles)",
        "Fastest rival, ms",
        "Ratio",
        "Goal",
        "Of the limit (GFLOP)",
        "Peak MB, ours / rival",
        "Other rivals",
    ]
    rows = [
        header,
        ["---"] * len(header),
        *(_row(r, stored["machine"]["limit in GFLOP/s"]) for r in stored["results"]),
    ]
    about = "; ".join(f"{name}: {value}" for name, value in stored["machine"].items() if value)
    return "\n".join(
        [f"{about[0].upper()}{about[1:]}.", "", *(f"| {' | '.join(row)} |" for row in rows)]
    )


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1]).read_text())))
