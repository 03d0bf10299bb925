"""Whole commands: their time and their peak memory."""

import json
import subprocess
import sys

# A process starts with its parent's peak memory as its own, so a small one stands in between.
WATCH = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps({"seconds": time.perf_counter() - start, "peak_gb": peak * 1024 / 1e9}))
"""


def python(*arguments, repeats=1):
    """The median run."""
    command = [sys.executable, "-c", WATCH, sys.executable, *map(str, arguments)]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(repeats)]
    return sorted(runs, key=lambda run: run["seconds"])[repeats // 2]


def disen_ops(*arguments, repeats=1):
    return python("-m", "disen_ops", *arguments, repeats=repeats)
