"""Times the training steps and every op, saving after each: `python -m benchmarks.gpu_times`."""

import argparse
import functools
import sys
import time
import traceback
from pathlib import Path

from . import gpu_rivals, race, steps, stored, table, workloads

OPS = [
    "info_nce",
    "masked_propagate",
    "propagate",
    "intent_attention",
    "intent_aggregate",
    "affinity_walk",
    "intra_domain_loss",
    "inter_domain_loss",
]


def forms(make, device):
    """An op's races. A step has its own TF32 rivals, and the trainer replays it."""
    workload = gpu_rivals.with_tf32(make(device)) if device == "cuda" else make(device)
    return [workload, gpu_rivals.replayed(workload)] if device == "cuda" else [workload]


def plan(device):
    """Functions that give races, the most wanted first."""
    dccf = functools.partial(steps.dccf_step, device, "dccf_gowalla")
    quick = [functools.partial(getattr(workloads, op), slow_rivals=device == "cuda") for op in OPS]
    quick.insert(0, functools.partial(workloads.softmax_loss, dim=192))
    quick += [workloads.logsumexp_scores, workloads.propagate_intents, workloads.topk]
    quick.append(functools.partial(workloads.topk, queries=48, k=1000))
    yield lambda: [steps.default_step(device)]
    yield lambda: [dccf(paper_style=device == "cuda")]
    yield from (functools.partial(forms, make, device) for make in quick)
    yield lambda: [workloads.blend(device), workloads.neighbours(device, data=workloads.GOWALLA)]
    yield lambda: [steps.disco_step(device)]
    yield lambda: [dccf(paper_style=False, precision="bf16")]
    # Compiling is slow, so those rivals get what time is left, and then replace the first result.
    yield from (functools.partial(forms, getattr(workloads, op), device) for op in OPS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=180, help="start nothing new after this")
    options = parser.parse_args()
    race.MAX_ROUNDS, race.SECONDS_EACH, deadline = 5, 1.0, time.monotonic() + options.seconds
    found, has_failed = {"machine": table.machine(options.device)}, False
    for make in plan(options.device):
        if time.monotonic() > deadline:
            print("out of time: the later races were not run")
            break
        try:
            for workload in make():
                if options.device == "cuda":
                    workload.goal = 1 if workload.name.startswith("propagate,") else 2
                found[workload.name] = result = race.race(workload, lenient=True)
                stored.write(options.out, found)
                print(workload.name, "{}: {:.2f}x".format(*table.fastest(result)), flush=True)
                for name, cause in result["dropped"].items():
                    print(f"  without {name}: {cause}")
        except Exception:  # the other figures are still worth having
            has_failed = True
            traceback.print_exc()
    print(table.markdown(found))
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
