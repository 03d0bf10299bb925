"""Run by torchrun for `benchmarks.scale`: steps on the ranks, taking turns with rank 0 alone."""

import itertools
import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

from disen_ops.cli import host
from disen_ops.models import MODELS
from disen_ops.nn import GraphHolder
from disen_ops.training import distributed
from disen_ops.training.building import built
from disen_ops.training.trainer import Trainer

from . import graphs

CPU, WARM_UP, ROUNDS = torch.device("cpu"), 1, 3
ALL_CORES = os.sched_getaffinity(0)


def trainer_for(model, preset, data):
    config = MODELS[model].config_class.preset(preset)
    split = graphs.game_video() if model == "disco" else graphs.split(data)
    config = config.updated({"dim": 128}) if data == "generated_20m" else config  # as `fit` does
    return Trainer(built(MODELS[model], split, config, 0, CPU), split, config, 0)


def seconds(trainer, batches):
    start = time.perf_counter()
    trainer.step(next(batches))
    return time.perf_counter() - start


def edges(trainer):
    holders = [m for m in trainer.model.modules() if isinstance(m, GraphHolder)]
    return sum(getattr(h.graph, "own", h.graph).num_edges for h in holders)


@host.keeping_freed_memory()
def race(*case):
    whole, part = trainer_for(*case), trainer_for(*case)
    distributed.keep_share(part)
    batches = [itertools.chain.from_iterable(itertools.repeat(t.batches)) for t in (whole, part)]
    times = {"one": [], "threads": [], "ranks": []}
    own_cores = os.sched_getaffinity(0)
    for turn in range(WARM_UP + ROUNDS):
        os.sched_setaffinity(0, ALL_CORES)  # a process alone is not held to a rank's core
        for name, threads in (("threads", dist.get_world_size()), ("one", 1)):
            torch.set_num_threads(threads)
            with whole.stream.seeded(turn):
                times[name].append(seconds(whole, batches[0]) if dist.get_rank() == 0 else 0)
        os.sched_setaffinity(0, own_cores)
        dist.barrier()
        with part.stream.seeded(turn):
            times["ranks"].append(seconds(part, batches[1]))
    held = torch.tensor(edges(part) / edges(whole))
    dist.all_reduce(held, dist.ReduceOp.MAX)
    medians = {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}
    return medians | {"largest_share": held.item()}


if __name__ == "__main__":
    with host.as_rank(distributed.stopped), distributed.joined("cpu"):
        result = race(*sys.argv[1:])
        if dist.get_rank() == 0:
            print(json.dumps(result))
