"""Whole trainings, into results/whole.json: `python -m benchmarks.whole [PATTERN]`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import disen_ops
from disen_ops.training.resources import job_bytes

from . import commands, graphs, stored

SHARED_TURNS = 3
TRAININGS = [
    ("dccf", n) for n in ("rlmrec_amazon", "rlmrec_yelp", "movielens_1m", "lightgcn_gowalla")
]
TRAININGS += [("disco", "cdrib/game_video"), ("disco", "cdrib/sport_cloth")]


def training(model, name):
    """A whole default `train`, with the estimate of its memory and the size of its folder."""
    source = graphs.published(name) or name.removeprefix("cdrib/").replace("_", "-")
    with tempfile.TemporaryDirectory() as folder:
        found = commands.disen_ops("train", model, source, "--out", folder)
        run, size = disen_ops.load(folder), sum(f.stat().st_size for f in Path(folder).iterdir())
        estimate = job_bytes(run.model_class, run.model.config, run.data)
    return found | {"estimate_gb": estimate / 1e9, "folder_mb": size / 1e6}


def trainings():
    return {f"{model} {name}": training(model, name) for model, name in TRAININGS}


def shared_cores():
    """Whole default runs on RLMRec's Amazon, in turns: medians of the time until all have ended."""
    source = graphs.published("rlmrec_amazon") or "rlmrec-amazon"
    plain = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    spinning = {"GOMP_SPINCOUNT": "300000"}  # OpenMP's own default

    def seconds(count, variables):
        with tempfile.TemporaryDirectory() as folder:
            words, start = [sys.executable, "-m", "disen_ops", "train", "dccf", source], time.time()
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            runs = [
                subprocess.Popen([*words, f"--out={folder}/{n}"], env=plain | variables, **quiet)
                for n in range(count)
            ]
            assert not any([run.wait() for run in runs])  # noqa: C419 (it must wait for all)
            return time.time() - start

    cases = {"one": (1, {}), "one, with OpenMP's usual spinning": (1, spinning), "two": (2, {})}
    turns = [[seconds(*case) for case in cases.values()] for _ in range(SHARED_TURNS)]
    return dict(zip(cases, map(statistics.median, zip(*turns, strict=True)), strict=True))


if __name__ == "__main__":
    plan = {"trainings": trainings, "shared cores": shared_cores}
    stored.measure("whole", plan)
