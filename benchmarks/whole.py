"""Whole epochs and commands, into results/whole.json: `python -m benchmarks.whole [PATTERN]`."""

import collections
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

import pandas as pd
import torch

import disen_ops
from disen_ops.cli.host import keeping_freed_memory
from disen_ops.models import MODELS
from disen_ops.training.trainer import Trainer, built

from . import commands, graphs, stored

EPOCHS, SHARED_TURNS = 3, 3


def epochs(model, **changes):
    """The trainer's own epochs with the paper preset. Glue is all but the native ops."""
    config = MODELS[model].config_class.paper(**changes)
    data = graphs.game_video() if model == "disco" else graphs.split("dccf_gowalla")
    trainer = Trainer(built(MODELS[model], data, config, 0, torch.device("cpu")), data, config, 0)
    spent, call = collections.Counter(), torch._ops.OpOverload
    untimed, seconds, steps = call.__call__, [], []

    def timed(op, *args, **kwargs):
        start, result = time.perf_counter(), untimed(op, *args, **kwargs)
        spent[op.namespace] += time.perf_counter() - start
        return result

    def after_step():
        bound_growth()
        marks.append((time.perf_counter(), spent["disen"]))

    with mock.patch.object(call, "__call__", timed), keeping_freed_memory() as bound_growth:
        for _ in range(EPOCHS):
            marks = [(time.perf_counter(), spent["disen"])]
            trainer.run_epoch(after_step)
            seconds.append(time.perf_counter() - marks[0][0])
            steps += torch.tensor(marks, dtype=torch.float64).diff(dim=0).tolist()
    return {
        "seconds": sorted(seconds),
        "steps": len(trainer.batches),
        "step_ms": 1e3 * statistics.median(whole for whole, _ in steps),
        "glue_ms": 1e3 * statistics.median(whole - kernels for whole, kernels in steps),
    }


def whole_commands():
    users, items = graphs.interactions("lightgcn_gowalla").edges()
    with tempfile.TemporaryDirectory() as folder:
        events, run = f"{folder}/events.csv", f"{folder}/run"
        pd.DataFrame({"user": users, "item": items}).to_csv(events, index=False)
        disen_ops.fit(events, out=run, epochs=1, batches_per_epoch=1)
        lines = [
            "--help",
            "data EVENTS",
            "recommend RUN --user 7 --using model",
            "recommend RUN --user 7 --using blend",
            "recommend RUN --all --using model",
            "recommend RUN --all --using blend",
            "evaluate RUN",
            "export RUN --format npz",
        ]
        paths = {"EVENTS": events, "RUN": run}
        return {
            'python -c "import torch"': commands.python("-c", "import torch", repeats=3),
            **{
                f"disen-ops {line}": commands.disen_ops(
                    *(paths.get(word, word) for word in line.split()), repeats=3
                )
                for line in lines
            },
        }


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
    dccf = functools.partial(epochs, "dccf")
    plan = {
        "DCCF": dccf,
        "DCCF, `precision=bf16`": functools.partial(dccf, precision="bf16"),
        "DCCF, `contrast_method=moments`": functools.partial(dccf, contrast_method="moments"),
        "DisCo": functools.partial(epochs, "disco"),
        "commands": whole_commands,
        "shared cores": shared_cores,
    }
    stored.measure("whole", plan)
