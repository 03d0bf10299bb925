"""Times every op and both training steps, saving after each: `python -m benchmarks.gpu_times`."""

import argparse
import functools
import sys
import time
import traceback
from pathlib import Path

from . import race, steps, stored, table, workloads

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=180, help="start nothing new after this")
    options = parser.parse_args()
    race.MAX_ROUNDS, race.SECONDS_EACH, deadline = 7, 1.0, time.monotonic() + options.seconds
    on_gpu = options.device == "cuda"
    plan = {name: functools.partial(getattr(workloads, name), slow_rivals=True) for name in OPS}
    plan |= {"propagate_intents": workloads.propagate_intents, "topk": workloads.topk}
    plan["dccf_step"] = functools.partial(steps.dccf_step, graph="dccf_gowalla", paper_style=on_gpu)
    plan["disco_step"] = steps.disco_step
    # Compiling is slow, so those rivals get what time is left, and then replace the first result.
    plan = [*plan.items(), *((name, getattr(workloads, name)) for name in OPS)]

    results, failures, machine = {}, {}, table.machine(options.device)
    for name, make in plan:
        if name in results and time.monotonic() > deadline:
            continue
        try:
            workload = make(device=options.device)
            if on_gpu:
                workload.goal = 1 if name == "propagate" else 2
            results[name] = race.race(workload)
        except Exception:  # the other figures are still worth having
            failures[name] = traceback.format_exc()
        found = {"machine": machine, **results}
        stored.write(options.out, found)
    print(table.markdown(found), *failures.values(), sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
