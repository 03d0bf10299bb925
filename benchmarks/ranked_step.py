"""Run by torchrun for `benchmarks.scale`: steps on the ranks, taking turns with rank 0 alone."""

import itertools
import json
import os
import statistics
import sys
import time
import warnings
from unittest import mock

import torch
import torch.distributed as dist

from disen_ops.cli import host
from disen_ops.common import ranks
from disen_ops.common.errors import Notice
from disen_ops.common.team import ALONE, Team
from disen_ops.training import distributed
from disen_ops.training.building import built
from disen_ops.training.plan import Request, planned
from disen_ops.training.trainer import Trainer

CPU, WARM_UP, ROUNDS = torch.device("cpu"), 1, 5
ALL_CORES = os.sched_getaffinity(0)


def stepper(model, preset, source, team):
    """A function that takes a step, and gives its seconds."""
    no_pilot = {"score_temperature": 0.2} if preset == "default" else {}
    plan = planned(Request((source, None), model, None, preset, 0, no_pilot, team=team), {})
    learner = built(plan.model, plan.data, plan.config, 0, CPU, started=False)
    trainer = Trainer(learner, plan.data, plan.config, 0)
    batches = itertools.chain.from_iterable(itertools.repeat(trainer.batches))

    def seconds(turn):
        with trainer.stream.seeded(turn):
            start = time.perf_counter()
            trainer.step(next(batches))
            return time.perf_counter() - start

    return seconds


def bytes_summed(step):
    with mock.patch.object(ranks, "start_adding", wraps=ranks.start_adding) as start:
        step(0)
    return sum(tensor.nbytes for call in start.call_args_list for tensor in call.args[0])


def without_overlap(step, turn):
    start_adding = ranks.start_adding

    def add_at_once(*arguments):
        start_adding(*arguments)()
        return lambda: None

    with mock.patch.object(ranks, "start_adding", add_at_once):
        return step(turn)


@host.keeping_freed_memory()
def race(*case):
    team = Team.of_job()
    part = stepper(*case, team)
    whole = stepper(*case, ALONE) if team.rank == 0 else lambda turn: 0
    summed, own_cores = bytes_summed(part), os.sched_getaffinity(0)
    times = {"one": [], "threads": [], "ranks": [], "waiting": []}
    for turn in range(WARM_UP + ROUNDS):
        os.sched_setaffinity(0, ALL_CORES)  # a process alone is not held to a rank's core
        for way, threads in (("threads", team.size), ("one", 1)):
            torch.set_num_threads(threads)
            times[way].append(whole(turn))
        os.sched_setaffinity(0, own_cores)
        dist.barrier()
        part(turn)  # so that neither way is the first after a pause
        times["ranks"].append(part(turn))
        times["waiting"].append(without_overlap(part, turn))
    return {way: statistics.median(each[WARM_UP:]) for way, each in times.items()} | {
        "bytes": summed
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", Notice)
    with host.as_rank(distributed.stopped), distributed.joined("cpu"):
        result = race(*sys.argv[1:])
        if dist.get_rank() == 0:
            print(json.dumps(result))
