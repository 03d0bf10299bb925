"""Splits the ops' work over the ranks of torch.distributed, under a model that does not know it.

Every rank holds all dense tables and runs the same steps. An op computes the rank's share of its
rows and fetches the rest. The job's loss is the mean of the ranks' losses, so gradients stay
partial until `average`, and an op's backward pass exchanges one tensor whatever its inputs.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from disen_ops.functional import take_rows
from disen_ops.graph import Graph
from disen_ops.ops import registry

Op = Callable[..., Tensor]


@dataclasses.dataclass(frozen=True)
class Shares:
    """Rank r has the rows from `bounds[r]` up to `bounds[r + 1]`."""

    bounds: Sequence[int]

    @staticmethod
    def even(rows: int) -> "Shares":
        ranks = dist.get_world_size()
        return Shares([rows * rank // ranks for rank in range(ranks + 1)])

    @staticmethod
    def by_edges(graph: Graph) -> "Shares":
        edges = graph.offsets.new_tensor(Shares.even(graph.num_edges).bounds[:-1])
        return Shares([*torch.searchsorted(graph.offsets, edges).tolist(), graph.shape[0]])

    def among(self, rows: Tensor) -> "Shares":
        """The same shares, as places in some sorted rows."""
        return Shares(torch.searchsorted(rows, rows.new_tensor(self.bounds)).tolist())

    @property
    def own(self) -> slice:
        return slice(*self.bounds[dist.get_rank() :][:2])

    def cut(self, graph: Graph) -> Graph:
        """A graph of the same shape, with edges in this rank's rows alone."""
        keep = torch.zeros_like(graph.cols, dtype=torch.bool)
        keep[graph.offsets[self.own.start] : graph.offsets[self.own.stop]] = True
        return graph.filtered(keep)

    def join(self, own: Tensor) -> Tensor:
        """Every rank's rows, from this one's."""
        counts = [last - first for first, last in itertools.pairwise(self.bounds)]
        whole: Tensor = _Join.apply(own, counts)  # type: ignore[no-untyped-call]
        return whole


class _Join(torch.autograd.Function):
    """An all-gather, and a reduce-scatter backward. gloo's own need equal shares."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, counts: list[int]) -> Tensor:
        ctx.counts = counts
        whole = own.new_empty(sum(counts), *own.shape[1:])
        parts = whole.split(counts)
        parts[dist.get_rank()].copy_(own)
        _wait([dist.broadcast(part, rank, async_op=True) for rank, part in enumerate(parts)])
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ranks, rows = len(ctx.counts), ctx.counts[dist.get_rank()]
        parts = grad.new_empty(ranks, rows, *grad.shape[1:])
        dist.all_to_all_single(parts.flatten(0, 1), grad.contiguous(), [rows] * ranks, ctx.counts)
        return parts.sum(dim=0), None


def _wait(works: list[Any]) -> None:
    for work in works:
        work.wait()


def total(tensor: Tensor) -> Tensor:
    """The sum over the ranks, in place."""
    dist.all_reduce(tensor)
    return tensor


def average(tensors: list[Tensor]) -> None:
    """Replaces each gradient or loss by its mean over the ranks."""
    ranks = dist.get_world_size()
    _wait([dist.all_reduce(tensor.div_(ranks), async_op=True) for tensor in tensors])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Shard(Graph):
    """A rank's rows of a graph. Under `split_ops`, it stands for the whole."""

    shares: Shares

    @staticmethod
    def of(graph: Graph) -> "Shard":
        shares = Shares.by_edges(graph)
        return Shard(**vars(shares.cut(graph)), shares=shares)

    def reached(self, rows: Tensor) -> Tensor:
        return total(super().reached(rows).int()) > 0


def _by_graph_rows(op: Op, graph: Graph, *args: Any, **kwargs: Any) -> Tensor:
    out = op(graph, *args, **kwargs)
    return graph.shares.join(out[graph.shares.own]) if isinstance(graph, Shard) else out


def _by_chosen_rows(
    op: Op, graph: Graph, *args: Any, rows: Tensor | None = None, **kwargs: Any
) -> Tensor:
    if not isinstance(graph, Shard):
        return op(graph, *args, rows=rows, **kwargs)
    rows = torch.arange(graph.shape[0], device=graph.device) if rows is None else rows
    wanted, places = rows.unique(return_inverse=True)
    shares = graph.shares.among(wanted)
    out = shares.join(op(graph, *args, rows=wanted[shares.own], **kwargs))
    return out if torch.equal(wanted, rows) else take_rows(out, places)


def _propagate(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    split = _by_graph_rows if kwargs.get("rows") is None else _by_chosen_rows
    return split(op, *args, **kwargs)


def _intent_attention(op: Op, x: Tensor, prototypes: Tensor) -> Tensor:
    shares = Shares.even(len(x))
    return shares.join(op(x[shares.own], prototypes))


def _info_nce(
    op: Op, anchor: Tensor, positive: Tensor, negatives: Tensor | None = None, **kwargs: Any
) -> Tensor:
    """A rank's anchors against all negatives, weighted so that the ranks' mean is the loss."""
    if kwargs.get("reduction", "mean") != "mean" or kwargs.get("method") == "moments":
        return op(anchor, positive, negatives, **kwargs)
    own, others = Shares.even(len(anchor)).own, positive if negatives is None else negatives
    weight: float = dist.get_world_size() * (own.stop - own.start) / max(len(anchor), 1)
    return weight * op(anchor[own], positive[own], others, **kwargs)


@contextlib.contextmanager
def split_ops() -> Iterator[None]:
    """While this lasts, every rank must make the same calls on the same tensors."""
    registry.wrappers.update(
        propagate=_propagate,
        masked_propagate=_by_graph_rows,
        intent_aggregate=_by_chosen_rows,
        intent_attention=_intent_attention,
        info_nce=_info_nce,
    )
    try:
        yield
    finally:
        registry.wrappers.clear()
