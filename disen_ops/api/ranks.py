"""A training job under torchrun: joining it, and cutting a task down to one rank's share."""

import contextlib
import importlib
import os
import signal
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from disen_ops import sharding
from disen_ops.api.resources import checked_device
from disen_ops.api.tasks import Task
from disen_ops.data.sampling import Column
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.evaluation.scorer import Scorer
from disen_ops.nn import GraphHolder
from disen_ops.sharding import Shard, Shares


class Finished(Exception):
    """Training has ended, and what is left is for rank 0 alone."""


def launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and dist.is_torchelastic_launched()


@contextlib.contextmanager
def joined(device: str) -> Iterator[str]:
    """Joins torchrun's other ranks, and gives this one's device."""

    def stop(*_: object) -> NoReturn:
        raise ConnectionError(
            f"rank {os.environ['RANK']} stopped, because another rank or the job has ended;"
            " the same command with --resume continues it"
        ) from None

    if device == "cuda":
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    on_gpu = checked_device(device).type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    else:
        _settle_on_cores()
    signal.signal(signal.SIGTERM, stop)  # how torchrun ends the others when a rank dies
    # Adam imports this module, whose default arguments would keep the group's threads running
    # into the interpreter's exit, where they abort it.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        yield device
    except Finished:
        pass
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):  # it has no type of its own
            stop()
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that the message is not cut short
    dist.destroy_process_group()


def _settle_on_cores() -> None:
    """Sets how this rank is scheduled, for gloo's threads to inherit."""
    cores = sorted(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):  # some sandboxes refuse, which costs only speed
        # Else gloo's socket thread can preempt its own sender, and stall it for a time slice.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        if torch.get_num_threads() == 1 and len(cores) == int(os.environ["LOCAL_WORLD_SIZE"]):
            os.sched_setaffinity(0, [cores[int(os.environ["LOCAL_RANK"])]])


def require_agreement(**facts: Any) -> None:
    """Ranks that read different files would train on quietly, to a wrong result."""
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, facts)
    for rank, theirs in enumerate(everyone):
        if differing := [name for name in facts if theirs[name] != everyone[0][name]]:
            raise ValueError(
                f"ranks 0 and {rank} differ in their {differing[0]}; every rank needs the same"
                " command, data and run folder"
            )


class _SplitColumn(Column):
    def __init__(self, whole: Column) -> None:
        own = Shares.even(len(whole.values)).own
        self.first, self.values = own.start, whole.values[own].clone()

    def at(self, places: Tensor) -> Tensor:
        places = places - self.first
        is_own = (places >= 0) & (places < len(self.values))
        found = torch.zeros_like(places).masked_scatter_(is_own, super().at(places[is_own]))
        return sharding.total(found)

    def count_up_to(self, bounds: Tensor) -> Tensor:
        return sharding.total(super().count_up_to(bounds))


class _SplitRanking(AllItemRanking):
    def __init__(self, whole: AllItemRanking) -> None:
        shares = Shares.by_edges(whole.masked)
        super().__init__(shares.cut(whole.held_out), shares.cut(whole.masked), whole.cutoffs)
        self.shares = shares.among(whole.users)

    def __call__(self, scorer: Scorer) -> dict[str, Tensor]:
        return {name: self.shares.join(own) for name, own in super().__call__(scorer).items()}


def keep_share(task: Task) -> None:
    """Drops the other ranks' edges. The task then trains and validates as before, but no more."""
    for module in task.model.modules():
        if isinstance(module, GraphHolder):
            module.graph = Shard.of(module.graph)
    for sampler in task.samplers:
        sampler.items = _SplitColumn(sampler.items)
        sampler.negatives.keys = _SplitColumn(sampler.negatives.keys)
    task.validations = [
        _SplitRanking(ranking) if isinstance(ranking, AllItemRanking) else ranking
        for ranking in task.validations
    ]
    task.targets = []
