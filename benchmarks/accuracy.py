"""Trains what docs/accuracy.md reports, and writes that page from the stored results.

python -m benchmarks.accuracy train [PATTERN]    trains the runs that are not stored yet
python -m benchmarks.accuracy                    writes the page
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import disen_ops
from disen_ops.cli.host import keeping_freed_memory
from disen_ops.data.loading import load_data

from . import accuracy_page, baselines, graphs, new_users
from .accuracy_page import CURVES, ONE_DOMAIN, PAPERS, QUICKER, TWO_DOMAINS
from .markdown import ROOT

STORED = ROOT / "benchmarks/results/accuracy.jsonl"
JOINT, JOINT_SETTINGS = "benchmarks.baselines:JointLightGCN", {"score_temperature": 0.25}
CURVE_SECONDS = 20

MAIN = [(model, data) for data in ONE_DOMAIN for model in ("dccf", "lightgcn")]
MAIN += [(model, data) for data in TWO_DOMAINS for model in ("disco", "joint")]
PLAN = [f"{model} {data} {seed}" for seed in range(3) for model, data in MAIN]
PLAN += [f"{step} {data} 0" for data in ONE_DOMAIN for step in ("als-settings", "als", "race")]
PLAN += [f"curve {data} 0 {each}" for data, runs in CURVES.items() for each in runs]
PLAN += [f"new {data} 0" for data in ("rlmrec-amazon", "game-video")]
PLAN += [f"{m} {data} {seed} --preset={p}" for m, data, p in PAPERS for seed in range(3)]
PLAN += [f"dccf rlmrec-amazon 0 {change}" for change in QUICKER]


def stored():
    lines = STORED.read_text().splitlines() if STORED.exists() else []
    return {result["run"]: result for result in map(json.loads, lines)}


def source_of(data):
    return (
        graphs.published(("cdrib/" if data in TWO_DOMAINS else "") + data.replace("-", "_")) or data
    )


def curve(data, model, preset, enough=1):
    """Validation against seconds since the data was read, with everything that `fit` does."""

    class Enough(Exception):
        pass

    def note(record):
        points.append([time.perf_counter() - start, record["score"]])
        if points[-1][0] > CURVE_SECONDS or record["score"] >= enough:
            raise Enough

    settings = {"model": JOINT, **JOINT_SETTINGS} if model == "joint" else {"model": model}
    settings |= {"batches_per_epoch": 4} if preset == "paper" else {}  # to get some points in time
    disen_ops.fit(
        graphs.split("rlmrec_amazon"), model="lightgcn", epochs=0, compare=False
    )  # imports
    points, start = [], time.perf_counter()
    with contextlib.suppress(Enough), keeping_freed_memory():
        disen_ops.fit(data, preset=preset, compare=False, callback=note, **settings)
    return {"curve": points}


def command(model, source, seed, changes):
    if model == "joint":
        model, changes = JOINT, [f"{name}={value}" for name, value in JOINT_SETTINGS.items()]
    with tempfile.TemporaryDirectory() as run:
        words = ["-m", "disen_ops", "train", model, source, "--out", run, "--seed", seed]
        words += [change if change.startswith("--") else f"--set={change}" for change in changes]
        subprocess.run([sys.executable, *words], check=True, cwd=ROOT, capture_output=True)
        metrics = json.loads(Path(run, "metrics.json").read_text())
    for section in (metrics, metrics.get("blend", {}), *metrics["baselines"].values()):
        section.pop("test_intervals", None)
    return {"metrics": metrics | {"data": metrics["data"]["fingerprint"]}}


def train(name):
    kind, data, seed, *changes = name.split()
    source = source_of(data)
    if kind == "new":
        return {
            "new": (new_users.two_domains if data in TWO_DOMAINS else new_users.one_domain)(source)
        }
    if kind == "als-settings":
        return {"settings": baselines.als_settings(load_data(source))}
    if kind == "als":
        return baselines.als(load_data(source), stored()[f"als-settings {data} 0"]["settings"])
    if kind == "race":
        goal = max(score for _, score in stored()[f"als {data} 0"]["curve"])
        return curve(load_data(source), "lightgcn", "default", goal)
    return (
        curve(load_data(source), *changes)
        if kind == "curve"
        else command(kind, source, seed, changes)
    )


if __name__ == "__main__":
    if sys.argv[1:2] != ["train"]:
        sys.exit(accuracy_page.write(stored()))
    for name in PLAN:
        if name not in stored() and re.search("".join(sys.argv[2:]), name):
            found = json.loads(json.dumps(train(name)), parse_float=lambda t: round(float(t), 5))
            with STORED.open("a") as file:
                print(json.dumps({"run": name, **found}), file=file)
            print(name, flush=True)
