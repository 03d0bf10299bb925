"""Run by torchrun for `benchmarks.scale`: steps on the ranks, taking turns with rank 0 alone."""

import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

from disen_ops import sharding
from disen_ops.api import ranks
from disen_ops.api.resources import keeping_freed_memory
from disen_ops.api.tasks import TASKS
from disen_ops.nn import GraphHolder
from disen_ops.training.trainer import Trainer, seeded

from . import graphs

CPU, WARM_UP, ROUNDS = torch.device("cpu"), 2, 9
ALL_CORES = os.sched_getaffinity(0)


def trainer_for(model, preset, data):
    config = TASKS[model].config_class.preset(preset)
    split = graphs.game_video() if model == "disco" else graphs.split(data)
    with seeded(CPU, 0):
        return Trainer(TASKS[model](split, config, 0, CPU), config, 0)


def seconds(trainer, batches):
    start = time.perf_counter()
    trainer.step(next(batches))
    return time.perf_counter() - start


def edges(trainer):
    holders = [m for m in trainer.task.model.modules() if isinstance(m, GraphHolder)]
    return sum(holder.graph.num_edges for holder in holders)


@keeping_freed_memory()
def race(*case):
    whole, part = trainer_for(*case), trainer_for(*case)
    ranks.keep_share(part.task)
    part.combine = sharding.average
    batches = whole.task.batches(), part.task.batches()
    times = {"one": [], "threads": [], "ranks": []}
    own_cores = os.sched_getaffinity(0)
    for turn in range(WARM_UP + ROUNDS):
        os.sched_setaffinity(0, ALL_CORES)  # a process alone is not held to a rank's core
        for name, threads in (("threads", dist.get_world_size()), ("one", 1)):
            torch.set_num_threads(threads)
            with seeded(CPU, turn):
                times[name].append(seconds(whole, batches[0]) if dist.get_rank() == 0 else 0)
        os.sched_setaffinity(0, own_cores)
        dist.barrier()
        with seeded(CPU, turn), sharding.split_ops():
            times["ranks"].append(seconds(part, batches[1]))
    held = torch.tensor(edges(part) / edges(whole))
    dist.all_reduce(held, dist.ReduceOp.MAX)
    medians = {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}
    return medians | {"largest_share": held.item()}


if __name__ == "__main__":
    with ranks.joined("cpu"):
        result = race(*sys.argv[1:])
        if dist.get_rank() == 0:
            print(json.dumps(result))
