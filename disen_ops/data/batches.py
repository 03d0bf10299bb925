"""An epoch of batches: something with a length, that can be iterated again and again."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from disen_ops.data.sampling import EdgeSampler, integers
from disen_ops.graph import Graph
from disen_ops.graph.share import Share


class Batches(Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """Each batch holds the arguments of the model's `loss`."""


def _own_part(size: int, graph: Graph) -> int:
    """Each of torchrun's ranks draws its part of a batch, from its own users."""
    return math.ceil(size / dist.get_world_size()) if isinstance(graph, Share) else size


class TripleBatches:
    """Batches of (users, positives, negatives), each [size].

    Args:
        count: batches an epoch. With 0, an epoch is as long as one pass over the edges.
        by: "edges" are drawn uniformly; or "users" are, and then one item of each.
    """

    def __init__(
        self, graph: Graph, size: int, count: int = 0, by: Literal["edges", "users"] = "edges"
    ) -> None:
        self.sampler, self.size, self.by = EdgeSampler(graph), _own_part(size, graph), by
        self.is_pass, self.is_share = by == "edges" and not count, isinstance(graph, Share)
        edges = graph.axes[0].total(
            torch.sum, graph.degrees() * (self.sampler.negatives.unseen > 0)
        )
        self.count = count or math.ceil(int(edges) / size)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        sampler = self.sampler
        if self.is_pass:  # every rank must take as many steps
            pairs = sampler.in_parts(self.count) if self.is_share else sampler.one_pass(self.size)
        else:
            draw = sampler.by_edge if self.by == "edges" else sampler.by_user
            pairs = map(draw, [self.size] * self.count)
        return ((users, items, sampler.negatives.sample(users)) for users, items in pairs)


class NodeBatches:
    """Batches of uniform (users, items), unrelated to each other, for steps that learn from every
    edge and need only a few rows to contrast."""

    def __init__(self, graph: Graph, size: int, count: int) -> None:
        self.shape = [axis.length(held) for axis, held in zip(graph.axes, graph.shape, strict=True)]
        self.device, self.size, self.count = graph.device, size, count
        self.own = graph.axes[0].own.to(self.device) if isinstance(graph, Share) else None

    def __len__(self) -> int:
        return max(self.count, 1)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        for _ in range(len(self)):
            users, items = (integers(bound, (self.size,), self.device) for bound in self.shape)
            if self.own is not None:  # this rank's part of the same draw
                users = torch.searchsorted(self.own, users[torch.isin(users, self.own)])
                items = items[items % dist.get_world_size() == dist.get_rank()]
            yield users, items


class DomainBatch(NamedTuple):
    """One domain's part of a step."""

    users: Tensor  # [B]
    items: Tensor  # [B, 1 + negatives], the positive first
    pairs: Tensor  # [C] rows of `overlap`: users to score from the other domain
    pair_items: Tensor  # [C, 1 + negatives], in this domain
    contrast_users: Tensor  # distinct users, for the intra-domain losses
    contrast_pairs: Tensor  # distinct rows of `overlap`, for the inter-domain loss


class DomainBatches:
    """Pairs of `DomainBatch`, for two graphs and the [n, 2] ids of the users who are in both."""

    def __init__(
        self,
        a: Graph,
        b: Graph,
        overlap: Tensor,
        size: int,
        count: int = 0,
        negatives: int = 1,
        contrast_users: int = 256,
    ) -> None:
        self.samplers = [  # for each domain in turn: all of its users, and the overlapping ones
            EdgeSampler(part)
            for graph, ids in zip((a, b), overlap.to(a.device).T, strict=True)
            for part in (graph, graph.select(ids))
        ]
        self.size, self.negatives = _own_part(size, a), negatives
        self.contrast_users = contrast_users
        self.count = count or math.ceil(max(a.total_edges, b.total_edges) / size if size else 1)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[tuple[DomainBatch, DomainBatch]]:
        for _ in range(self.count):
            yield self._batch(self.samplers[:2]), self._batch(self.samplers[2:])

    def _batch(self, samplers: list[EdgeSampler]) -> DomainBatch:
        drawn = []
        for sampler in samplers:
            users, items = sampler.by_edge(self.size)
            drawn += [users, sampler.with_negatives(users, items, self.negatives)]
        return DomainBatch(*drawn, *(s.distinct_users(self.contrast_users) for s in samplers))
