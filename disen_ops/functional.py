"""Plain-torch steps that models need, in forms that are repeatable and quick."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops.common import ranks
from disen_ops.randomness import generator


def runs_ahead(tensor: Tensor) -> bool:
    """Whether reading a value, or a size that depends on one, would wait for a device."""
    return not tensor.is_cpu


def take_rows(table: Tensor, ids: Tensor) -> Tensor:
    """`table[ids]` for 1-D ids, with a backward pass that gives the same bits every time."""
    if table.device == torch.device("cpu"):
        return table.index_select(0, ids)
    return F.embedding(ids, table.flatten(1)).view(-1, *table.shape[1:])


def distinct(ids: Tensor, size: int) -> tuple[Tensor, Tensor | None]:
    """The sorted distinct values of ids below `size`, and what to give `info_nce` as `count`.

    On a GPU they are padded with zeros to a fixed length, so that nothing waits.
    """
    if not runs_ahead(ids):
        return ids.unique(), None
    present = ids.new_zeros(size, dtype=torch.bool).index_fill_(0, ids, True)
    return present.nonzero_static(size=min(len(ids), size), fill_value=0)[:, 0], present.sum()


def job_sum(values: Tensor) -> Tensor:
    """`values.sum()`, for a loss that is a sum over users or over a batch, and not a mean.

    Under torchrun a rank has only its own of those, so the other ranks' sums are added.
    """
    return ranks.total(values.sum()) if ranks.are_together() else values.sum()


def noise_like(x: Tensor) -> Tensor:
    """`torch.randn_like`, from a training run's own generator."""
    return torch.empty_like(x).normal_(generator=generator(x.device))


def dropout(x: Tensor, rate: float) -> Tensor:
    """`F.dropout` with the rate rounded to 1/256. A byte of randomness a value is enough for
    that, and on a CPU the generator is most of dropout's time."""
    dropped = min(round(rate * 256), 255)
    if dropped == 0:
        return x
    words = x.new_empty(x.numel() // 8 + 1, dtype=torch.int64)
    words.random_(-(2**63), 2**63 - 1, generator=generator(x.device))
    draws = words.view(torch.uint8)[: x.numel()].view(x.shape)
    return x * draws.to(x.dtype).sub_(dropped - 1).clamp_(0, 1).mul_(256 / (256 - dropped))


def add_at(values: Tensor, places: Tensor, size: int) -> Tensor:
    """[size] sums of 1-D `values` by place, with the same bits every time."""
    zeros = values.new_zeros(size)
    return (
        zeros.index_add(0, places, values)
        if values.is_cpu
        else zeros.index_put((places,), values, True)
    )
