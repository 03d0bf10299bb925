"""What docs/scale.md reports, into results/scale.json: `python -m benchmarks.scale [PATTERN]`."""

import contextlib
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
from pyarrow import csv

import disen_ops
from disen_ops.data.synthetic import planted_graph, tastes
from disen_ops.training.resources import job_bytes

from . import commands, stored

USERS, ITEMS, EDGES = 138_000, 27_000, 20_000_000
SIZES = {"dccf": (1, 10), "lightgcn": (10,), "disco": (1, 10)}  # in millions of edges
STEPS = 3


@functools.cache
def movielens_like():
    graph = planted_graph(tastes(USERS, 16, 0), ITEMS, EDGES, 16, 0, skew=1)
    return [ids.int().numpy() for ids in graph.edges()]


def write_table(path, edges, first_edge=0, first_user=0):
    """Some users of that graph, or all of them several times over, in MovieLens's CSV layout."""
    users, items = (np.roll(ids, -first_edge) for ids in movielens_like())
    users, options = (users - users[0]) % USERS + first_user, csv.WriteOptions(include_header=False)
    with Path(path).open("wb") as file:
        file.write(b"userId,movieId,rating,timestamp\n")
        for copy, start in enumerate(range(0, edges, EDGES)):
            n = min(EDGES, edges - start)
            times = 1_100_000_000 + np.random.default_rng(copy).integers(10**8, size=n)
            columns = users[:n] + copy * USERS, items[:n], np.full(n, 3.5), times
            csv.write_csv(pa.table(list(columns), names=list("uirt")), file, options)


class Clock:
    def __init__(self):
        self.marks = [time.perf_counter()]

    def mark(self, *_):
        self.marks.append(time.perf_counter())

    start = step = __call__ = mark


def whole_run(model, folder, *files):
    """A few steps with default settings, validation, the final comparison, and recommendations."""
    clock, settings = Clock(), {"epochs": 1, "batches_per_epoch": STEPS}
    run = disen_ops.fit(*files, model=model, out=f"{folder}/run", callback=clock, **settings)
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
        "estimate_gb": job_bytes(type(run.model), run.model.config, run.data) / 1e9,
    }


def peak_bytes():
    """Not ru_maxrss, which starts from that of the parent process."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_a_new_process(model, edges):
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{side}.csv" for side in "ab"[: 1 + (model == "disco")]]
        write_table(files[0], edges // len(files))
        if model == "disco":  # a twentieth of each domain's users are in both
            write_table(files[1], edges // 2, EDGES // 2, USERS * edges // EDGES * 19 // 40)
        command = [sys.executable, "-m", "benchmarks.scale", "--child", model, folder, *files]
        return json.loads(subprocess.check_output(command))


@contextlib.contextmanager
def events_and_run():
    with tempfile.TemporaryDirectory() as folder:
        write_table(events := f"{folder}/events.csv", EDGES)
        yield events, f"{folder}/run"


def whole_commands():
    with events_and_run() as (events, run):
        train = commands.disen_ops("train", "dccf", events, "--out", run)
        loaded = disen_ops.load(run)
        config = loaded.model_class.config_class(**loaded.description["config"])
        train["epochs"] = len(loaded.history)
        train["estimate_gb"] = job_bytes(loaded.model_class, config, loaded.data) / 1e9
        del loaded
        return {
            "train": train,
            "recommend --all": commands.disen_ops("recommend", run, "--all"),
        }


def torchrun(ranks):
    """Python's arguments before `-m`. Each rank gets one thread."""
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    return [*launch, f"--nproc-per-node={ranks}"] if ranks > 1 else []


@mock.patch.dict(os.environ)
def steps_on_two_ranks():
    with events_and_run() as (events, _):
        case = "dccf", "default", events
        command = [sys.executable, *torchrun(2), "-m", "benchmarks.ranked_step", *case]
        return json.loads(subprocess.check_output(command))


@mock.patch.dict(os.environ)
def commands_on(ranks):
    """The peak is that of the largest process."""
    with events_and_run() as (events, run):
        start = *torchrun(ranks), "-m", "disen_ops"
        train = commands.python(*start, "train", "dccf", events, "--out", run)
        metrics = json.loads(Path(run, "metrics.json").read_text())
        train["recall"] = metrics["test"]["recall@20"]
        return {"train": train, "recommend": commands.python(*start, "recommend", run, "--all")}


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        sys.exit(print(json.dumps(whole_run(*sys.argv[2:]))))
    plan = {
        f"run {model} {millions}": functools.partial(in_a_new_process, model, millions * 10**6)
        for model, sizes in SIZES.items()
        for millions in sizes
    }
    plan["steps default 20M"] = steps_on_two_ranks
    plan |= {f"ranks {count}": functools.partial(commands_on, count) for count in (1, 2, 4)}
    stored.measure("scale", plan | {"commands": whole_commands})
