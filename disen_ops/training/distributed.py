"""Joins the other ranks of a job under torchrun."""

import contextlib
import importlib
import os
import time
import uuid
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from disen_ops.common.team import Team
from disen_ops.training.resources import checked_device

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
    # torch may import this module later, and its default arguments would then keep the group's
    # threads running into the interpreter's exit, where they abort it.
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
        # gloo's have no type of their own, nor has a signal's that ends a kernel's pause for a sum.
        if isinstance(error, dist.DistError) or any(
            n in str(error) for n in ("gloo", "disen_ranks")
        ):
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


def restarted() -> bool:
    return Team.of_job().any(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0)
