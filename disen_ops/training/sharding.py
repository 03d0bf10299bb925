"""Divides a model's graphs and dense work among the ranks of torch.distributed.

Every rank holds all dense tables and runs the same steps. An op computes the rank's share of its
rows and fetches the rest. The job's loss is the mean of the ranks' losses, so gradients stay
partial until `average`, and an op's backward pass exchanges one tensor whatever its inputs.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from disen_ops.functional import take_rows
from disen_ops.graph import Graph
from disen_ops.models.ranks import Op, Ranks
from disen_ops.ops.intent_aggregate import intent_aggregate
from disen_ops.ops.propagate import propagate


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


class Divided(Ranks):
    """A model's dense work, divided by rows."""

    def rows(self, op: Op, x: Tensor, *rest: Any) -> Tensor:
        shares = Shares.even(len(x))
        return shares.join(op(x[shares.own], *rest))

    def contrast(self, op: Op, anchor: Tensor, positive: Tensor, **settings: Any) -> Tensor:
        """A rank's anchors against all negatives, weighted so that the ranks' mean is the loss."""
        if settings.get("reduction", "mean") != "mean" or settings.get("method") == "moments":
            return op(anchor, positive, **settings)
        count, negatives = settings.pop("count", None), settings.pop("negatives", None)
        anchor, positive = anchor[:count], positive[:count]
        own, others = Shares.even(len(anchor)).own, positive if negatives is None else negatives
        weight: float = dist.get_world_size() * (own.stop - own.start) / max(len(anchor), 1)
        return weight * op(anchor[own], positive[own], others, **settings)

    def softmax(
        self, op: Op, graph: Any, users: Tensor, items: Tensor, weight: Tensor, **settings: Any
    ) -> Tensor:
        if not isinstance(graph, Shard):
            return op(graph, users, items, user_weight=weight, **settings)
        weight = weight * (graph.degrees() > 0)
        share = dist.get_world_size() * weight[graph.shares.own].sum() / weight.sum()
        return share * op(graph.own, users, items, user_weight=weight, **settings)


class Refused(AttributeError, ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} needs the whole graph, but under torchrun a GraphHolder keeps only this rank's"
            " rows; hold that graph in a plain attribute"
        )


class Shard:
    """A rank's rows of a graph. In the ops it stands for the whole; all else it refuses."""

    def __init__(self, graph: Graph) -> None:
        self.shares, self.shape, self.device = Shares.by_edges(graph), graph.shape, graph.device
        self.own, self.degrees = self.shares.cut(graph), graph.degrees().clone
        self.is_symmetric = graph.cols is graph.t_cols and graph.weight is graph.t_weight

    def __getattr__(self, name: str) -> Any:
        if name == "T" and self.is_symmetric:
            return self
        raise Refused(f"graph.{name}")

    def to(self, device: torch.device) -> "Shard":
        if device != self.device:
            raise Refused("moving a graph")
        return self

    def __matmul__(self, x: Tensor) -> Tensor:
        return (
            self.run_op(propagate, x[:, None])[:, 0] if x.dim() == 1 else self.run_op(propagate, x)
        )

    __torch_function__ = inspect.getattr_static(Graph, "__torch_function__")

    def reached(self, rows: Tensor) -> Tensor:
        return total(self.own.reached(rows).int()) > 0

    def run_op(self, op: Op, *args: Any, **kwargs: Any) -> Tensor:
        call = inspect.signature(op).bind(self.own, *args, **kwargs)
        if call.arguments.get("weight") is not None:
            raise Refused("a weight for each edge")
        rows = call.arguments.get("rows")
        if rows is None and op is not intent_aggregate:  # whose dense part pays for every row
            return self.shares.join(op(*call.args, **call.kwargs)[self.shares.own])
        rows = torch.arange(self.shape[0], device=self.device) if rows is None else rows.long()
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.shape[0]:
            raise ValueError(f"{op.__name__}: rows must lie in [0, {self.shape[0]})")
        wanted, places = rows.unique(return_inverse=True)
        shares = self.shares.among(wanted)
        out = shares.join(op(*call.args, **call.kwargs | {"rows": wanted[shares.own]}))
        return out if torch.equal(wanted, rows) else take_rows(out, places)
