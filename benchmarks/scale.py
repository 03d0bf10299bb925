"""Measures what docs/scale.md reports, into results/scale.json.

python -m benchmarks.scale [PATTERN]    whole runs on generated graphs, each in a new process
"""

import functools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np

import disen_ops
from disen_ops.api.fitting import Progress
from disen_ops.data.synthetic import planted_graph, tastes

STORED = Path(__file__).parent / "results/scale.json"
USERS, ITEMS, EDGES = 138_000, 27_000, 20_000_000
PLAN = [f"dccf {m}" for m in (1, 10, 20, 100)] + [f"disco {m}" for m in (1, 10, 100)]
STEPS = 3


@functools.cache
def movielens_like():
    graph = planted_graph(tastes(USERS, 16, 0), ITEMS, EDGES, 16, 0, skew=1)
    return [ids.int().numpy() for ids in graph.edges()]


def write_table(path, edges, first_edge=0, first_user=0):
    """Some users of that graph, or all of them several times over, in MovieLens's CSV layout."""
    users, items = (np.roll(ids, -first_edge) for ids in movielens_like())
    with duckdb.connect() as db:
        db.execute("SET enable_progress_bar = false")
        db.register("base", {"n": np.arange(EDGES), "u": (users - users[0]) % USERS, "i": items})
        db.execute(
            f"""COPY (SELECT u + copy * {USERS} + {first_user} AS userId, i AS movieId,
                    3.5 AS rating, 1100000000 + n AS timestamp
                FROM base, range({-(-edges // EDGES)}) AS copies(copy) WHERE n < {edges}
            ) TO '{path}'"""
        )


class Clock(Progress):
    def __init__(self):
        self.marks = [time.perf_counter()]

    def mark(self, *_):
        self.marks.append(time.perf_counter())

    start = step = epoch = mark


def whole_run(model, folder, *files):
    """A few steps with default settings, validation, the final comparison, and recommendations."""
    clock, settings = Clock(), {"epochs": 1, "batches_per_epoch": STEPS}
    run = disen_ops.fit(*files, model=model, out=f"{folder}/run", progress=clock, **settings)
    clock.mark()
    run.recommend(using="model")
    clock.mark()
    read, *steps, validate, compare, recommend = np.diff(clock.marks)
    return {
        "read": read,
        "step": statistics.median(steps),
        "validate": validate,
        "compare": compare,
        "recommend": recommend,
        "peak_gb": peak_bytes() / 1e9,
        "estimate_gb": run.task.peak_bytes(run.data, run.task.config) / 1e9,
    }


def peak_bytes():
    """Not ru_maxrss, which starts from that of the parent process."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name):
    model, edges = name.split()[0], int(name.split()[1]) * 10**6
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{side}.csv" for side in "ab"[: 1 + (model == "disco")]]
        write_table(files[0], edges // len(files))
        if model == "disco":  # a twentieth of each domain's users are in both
            write_table(files[1], edges // 2, EDGES // 2, USERS * edges // EDGES * 19 // 40)
        command = [sys.executable, "-m", "benchmarks.scale", "--child", model, folder, *files]
        return json.loads(subprocess.check_output(command))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        sys.exit(print(json.dumps(whole_run(*sys.argv[2:]))))
    stored = json.loads(STORED.read_text()) if STORED.exists() else {}
    for name in filter(re.compile("".join(sys.argv[1:])).search, PLAN):
        stored[name] = {key: round(value, 3) for key, value in measure(name).items()}
        STORED.write_text(json.dumps(stored, indent=1) + "\n")
        print(name, stored[name], flush=True)
