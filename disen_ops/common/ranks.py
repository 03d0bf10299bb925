"""What torchrun's ranks exchange. All ranks must make the same calls, in the same order."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_together = contextvars.ContextVar("together", default=False)


@contextlib.contextmanager
def together(wanted: bool = True) -> Iterator[None]:
    """Meanwhile, all ranks run the same code, so work that can be divided among them is."""
    token = _together.set(wanted)
    try:
        yield
    finally:
        _together.reset(token)


def are_together() -> bool:
    return not torch.compiler.is_compiling() and _together.get()


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replaces each contiguous tensor by its sum over the ranks."""
    needs_gpu = dist.get_backend() == "nccl"
    sent = [tensor.cuda() if needs_gpu else tensor for tensor in tensors]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in sent]:
        work.wait()
    for tensor, summed in zip(tensors, sent, strict=True):
        if tensor is not summed:
            tensor.copy_(summed)


def total(part: Tensor, first: int = 0) -> Tensor:
    """A copy in which the rows from `first` on are summed over the ranks. So is its gradient."""
    summed: Tensor = _Total.apply(part, first)  # type: ignore[no-untyped-call]
    return summed


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, first: int) -> Tensor:
        ctx.first, copy = first, part.clone(memory_format=torch.contiguous_format)
        add_up([copy[first:] if first else copy])
        return copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return total(grad, ctx.first), None


def joined(own: Tensor) -> Tensor:
    """Every rank's rows, one rank after another. They may differ in number."""
    rank, counts = dist.get_rank(), torch.zeros(dist.get_world_size(), dtype=torch.int64)
    counts[rank] = len(own)
    add_up([counts])
    before, after = (
        own.new_zeros(int(others.sum()), *own.shape[1:])
        for others in (counts[:rank], counts[rank + 1 :])
    )
    return total(torch.cat([before, own, after]))


def own_stretch(costs: Tensor) -> slice:
    """This rank's part of some tasks, when each takes a stretch of about the same cost."""
    rank, ranks, ends = dist.get_rank(), dist.get_world_size(), costs.cumsum(0)
    owners = (ends - 1).clamp(min=0) * ranks // costs.sum().clamp(min=1)
    return slice(int((owners < rank).sum()), int((owners <= rank).sum()))


def gathered(value: Any) -> list[Any]:
    """Each rank's value."""
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone
