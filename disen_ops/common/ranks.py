"""Sums of tensors over torchrun's ranks, which must all make the same calls in the same order."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_together = contextvars.ContextVar("together", default=False)


@contextlib.contextmanager
def together(wanted: bool = True) -> Iterator[None]:
    """Meanwhile, all ranks compute one loss, each on its part of the batch."""
    token = _together.set(wanted)
    try:
        yield
    finally:
        _together.reset(token)


def are_together() -> bool:
    return not torch.compiler.is_compiling() and _together.get()


def on_wire(tensor: Tensor) -> Tensor:
    """Where the back end can send it from."""
    return tensor.cuda() if dist.get_backend() == "nccl" else tensor


def start_adding(tensors: Sequence[Tensor], how: str = "SUM") -> Callable[[], None]:
    """`add_up` in the background. The tensors hold the result once the function given returns."""
    sent, reduction = list(map(on_wire, tensors)), getattr(dist.ReduceOp, how)
    works = [dist.all_reduce(tensor, reduction, async_op=True) for tensor in sent]

    def wait() -> None:
        for work, tensor, summed in zip(works, tensors, sent, strict=True):
            work.wait()
            if tensor is not summed:
                tensor.copy_(summed)

    return wait


def add_up(tensors: Sequence[Tensor], how: str = "SUM") -> None:
    """Replaces each contiguous tensor by its sum over the ranks; or by its "MAX" or "MIN"."""
    start_adding(tensors, how)()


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
