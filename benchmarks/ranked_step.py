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
from disen_ops.common import ranks
from disen_ops.models import MODELS
from disen_ops.training import distributed
from disen_ops.training.building import built
from disen_ops.training.division import Division
from disen_ops.training.trainer import Trainer

from . import graphs

CPU, WARM_UP, ROUNDS = torch.device("cpu"), 1, 3
ALL_CORES = os.sched_getaffinity(0)


def stepper(kind, data, config):
    """A function that takes a step, and gives its seconds."""
    trainer = Trainer(built(kind, data, config, 0, CPU, started=False), data, config, 0)
    batches = itertools.chain.from_iterable(itertools.repeat(trainer.batches))

    def seconds(turn):
        with trainer.stream.seeded(turn):
            start = time.perf_counter()
            trainer.step(next(batches))
            return time.perf_counter() - start

    return seconds


def bytes_summed(step):
    """The size of all that a step sums over the ranks."""
    sizes, add_up = [], ranks.add_up
    ranks.add_up = lambda tensors: (sizes.extend(t.nbytes for t in tensors), add_up(tensors))
    step(0)
    ranks.add_up = add_up
    return sum(sizes)


@host.keeping_freed_memory()
def race(model, preset, name):
    kind = MODELS[model]
    data = graphs.game_video() if model == "disco" else graphs.split(name)
    config = kind.config_class.preset(preset)
    config = config.updated({"dim": 128}) if name == "generated_20m" else config  # as `fit` does
    part = stepper(kind, Division.of(kind, data).share(data), config)
    whole = stepper(kind, data, config) if dist.get_rank() == 0 else lambda turn: 0
    times = {"one": [], "threads": [], "ranks": []}
    own_cores = os.sched_getaffinity(0)
    for turn in range(WARM_UP + ROUNDS):
        os.sched_setaffinity(0, ALL_CORES)  # a process alone is not held to a rank's core
        for way, threads in (("threads", dist.get_world_size()), ("one", 1)):
            torch.set_num_threads(threads)
            times[way].append(whole(turn))
        os.sched_setaffinity(0, own_cores)
        dist.barrier()
        times["ranks"].append(part(turn))
    medians = {way: statistics.median(each[WARM_UP:]) for way, each in times.items()}
    return medians | {"bytes": bytes_summed(part)}


if __name__ == "__main__":
    with host.as_rank(distributed.stopped), distributed.joined("cpu"):
        result = race(*sys.argv[1:])
        if dist.get_rank() == 0:
            print(json.dumps(result))
