"""What a user does first on a GPU, saving after each part: `python -m benchmarks.gpu_fit`.

The kernels' first-use check; then each model is trained, stopped, resumed, opened and asked for
recommendations. The data is generated, so that pyarrow is not needed.
"""

import argparse
import dataclasses
import functools
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

import disen_ops
from disen_ops import backends
from disen_ops.backends import proof
from disen_ops.data.cross_domain import cold_start_split
from disen_ops.data.synthetic import planted_split, tastes

from . import stored


def first_use(device):
    verdicts = (
        proof.verdicts(device, afresh=True) if device.type == "cuda" else proof.examine(device)
    )
    is_sound = bool(verdicts) and all(v.finding in ("ok", "slow") for v in verdicts.values())
    return {"passed": is_sound} | {op: dataclasses.asdict(v) for op, v in verdicts.items()}


def train(model, device):
    """At the default widths, with items enough for several softmax groups, and with hubs."""
    a, b = (
        planted_split(name, tastes(3_000, 5, 0), 2_000, 100_000, 5, seed)
        for seed, name in enumerate("ab")
    )
    data, ask = (cold_start_split(a, b, seed=0), {"domain": "b"}) if model == "disco" else (a, {})
    settings = {"model": model, "device": device, "seed": 0}
    with tempfile.TemporaryDirectory() as folder:
        whole = disen_ops.fit(data, epochs=3, **settings)
        disen_ops.fit(data, epochs=2, out=f"{folder}/run", **settings)
        resumed = disen_ops.fit(data, epochs=3, out=f"{folder}/run", resume=True, **settings)
        runs = whole, resumed, disen_ops.load(f"{folder}/run", device=device)
        lists = [list(run.recommend(a.user_ids[:5], k=10, **ask)) for run in runs]
    losses = [[record["loss"] for record in run.history] for run in runs[:2]]
    checks = {
        "loss falls": sum(losses[0][-1].values()) < sum(losses[0][0].values()),
        "resumes exactly": losses[0] == losses[1],
        "recommends alike": len(lists[0]) == 50 and lists[0] == lists[1] == lists[2],
    }
    return {"passed": all(checks.values()), **checks, "back ends": backends.choices(device)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", default="cuda", type=torch.device)
    options, found = parser.parse_args(), {}
    torch.zeros(1, device=options.device)  # starting CUDA is no part of the check's time
    plan = {"first use": first_use}
    plan |= {model: functools.partial(train, model) for model in ("dccf", "lightgcn", "disco")}
    for name, part in plan.items():
        start = time.perf_counter()
        try:
            found[name] = part(options.device)
        except Exception:  # the other parts are still worth having
            found[name] = {"passed": False, "error": traceback.format_exc()}
        found[name]["seconds"] = time.perf_counter() - start
        stored.write(options.out, found)
        print(name, found[name], flush=True)
    sys.exit(not all(result["passed"] for result in found.values()))


if __name__ == "__main__":
    main()
