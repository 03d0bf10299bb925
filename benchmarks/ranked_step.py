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
    with mock.patch.object(ranks, "add_up", wraps=ranks.add_up) as add_up:
        step(0)
    return sum(tensor.nbytes for call in add_up.call_args_list for tensor in call.args[0])


def with_all_sums_overlapped(step, turn, spare):
    """The most that overlap could gain: as many bytes are summed, but nothing waits for them."""
    add_up, started = ranks.add_up, []

    def start_sums(tensors, *how):
        if (count := sum(tensor.numel() for tensor in tensors)) < 2**18:
            return add_up(tensors, *how)
        return started.append(dist.all_reduce(spare[:count], async_op=True))

    start = time.perf_counter()
    with mock.patch.object(ranks, "add_up", start_sums):
        step(turn)
    for each in started:
        each.wait()
    return time.perf_counter() - start


@host.keeping_freed_memory()
def race(*case):
    team = Team.of_job()
    part = stepper(*case, team)
    whole = stepper(*case, ALONE) if team.rank == 0 else lambda turn: 0
    summed, own_cores = bytes_summed(part), os.sched_getaffinity(0)
    spare, times = torch.zeros(summed // 4), {"one": [], "threads": [], "ranks": [], "overlap": []}
    for turn in range(WARM_UP + ROUNDS):
        os.sched_setaffinity(0, ALL_CORES)  # a process alone is not held to a rank's core
        for way, threads in (("threads", team.size), ("one", 1)):
            torch.set_num_threads(threads)
            times[way].append(whole(turn))
        os.sched_setaffinity(0, own_cores)
        dist.barrier()
        times["ranks"].append(part(turn))
        times["overlap"].append(with_all_sums_overlapped(part, turn, spare))
    return {way: statistics.median(each[WARM_UP:]) for way, each in times.items()} | {
        "bytes": summed
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", Notice)
    with host.as_rank(distributed.stopped), distributed.joined("cpu"):
        result = race(*sys.argv[1:])
        if dist.get_rank() == 0:
            print(json.dumps(result))
