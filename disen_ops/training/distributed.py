"""A training job under torchrun: joining it, and cutting a trainer down to one rank's share."""

import contextlib
import importlib
import os
import time
import uuid
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from disen_ops.data.sampling import Column
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.models import Model, Objective
from disen_ops.nn import GraphHolder, IntentRouting
from disen_ops.scoring.scorer import Scorer
from disen_ops.training import sharding
from disen_ops.training.resources import checked_device
from disen_ops.training.sharding import Shares
from disen_ops.training.trainer import Trainer

_PATIENCE_SECONDS = 1800  # torch's own


def launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and dist.is_torchelastic_launched()


def stopped() -> ConnectionError:
    return ConnectionError(
        f"rank {os.environ['RANK']} stopped, because another rank or the job has ended;"
        " the same command with --resume continues it"
    )


@contextlib.contextmanager
def joined(device: str) -> Iterator[str]:
    """Joins torchrun's other ranks, unless the caller has, and gives this one's device."""
    device = f"cuda:{os.environ['LOCAL_RANK']}" if device == "cuda" else device
    on_gpu, is_ours = checked_device(device).type == "cuda", not dist.is_initialized()
    # Adam imports this module, whose default arguments would keep the group's threads running
    # into the interpreter's exit, where they abort it.
    importlib.import_module("torch.distributed.nn")
    try:
        with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
            if is_ours:
                store, rank, size = next(rendezvous("env://"))
                store = PrefixStore(_attempt(store, rank, size), store)
                backend = "nccl" if on_gpu else "gloo"
                dist.init_process_group(backend, store=store, rank=rank, world_size=size)
            yield device
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):  # it has no type of its own
            raise stopped() from error
        raise
    if is_ours:
        dist.destroy_process_group()


def _attempt(store: Store, rank: int, size: int) -> str:
    """A name that the ranks now running agree on. torchrun's store outlives a restart, with the
    dead ranks' addresses in it, and its count of restarts differs from machine to machine."""
    token, deadline = uuid.uuid4().hex, time.monotonic() + _PATIENCE_SECONDS
    if rank:
        store.set(f"disen/hello/{rank}", token)
        token = store.get(f"disen/welcome/{token}").decode()
        store.add(f"disen/joined/{token}", 1)
    while not rank and store.add(f"disen/joined/{token}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise stopped()
        for other in range(1, size):
            store.set("disen/welcome/" + store.get(f"disen/hello/{other}").decode(), token)
        time.sleep(0.01)
    return token


def gathered(value: Any) -> list[Any]:
    """Each rank's value."""
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone


def restarted() -> bool:
    return any(gathered(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))))


def require_agreement(**facts: Any) -> None:
    """Ranks that read different files would train on quietly, to a wrong result."""
    everyone = gathered(facts)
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


def keep_share(trainer: Trainer) -> None:
    """Drops the other ranks' edges. The trainer then works as before, with all ranks in step."""
    for module in trainer.model.modules():
        if isinstance(module, GraphHolder) and not isinstance(module, IntentRouting):
            module.graph = sharding.Shard(module.graph)  # type: ignore[assignment]
        if isinstance(module, Model | Objective):
            module.ranks = sharding.Divided()
    for sampler in getattr(trainer.batches, "samplers", ()):
        sampler.items = _SplitColumn(sampler.items)
        sampler.negatives.keys = _SplitColumn(sampler.negatives.keys)
    if trainer.validation:
        trainer.validation.rankings = [
            _SplitRanking(ranking) if isinstance(ranking, AllItemRanking) else ranking
            for ranking in trainer.validation.rankings
        ]
    trainer.combine = sharding.average
    del trainer.data
