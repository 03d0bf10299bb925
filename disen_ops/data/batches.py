"""An epoch of batches: something with a length, that can be iterated again and again."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from disen_ops.data.sampling import EdgeSampler, integers
from disen_ops.graph import Graph


class Batches(Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """Each batch holds the arguments of the model's `loss`."""


class TripleBatches:
    """Batches of (users, positives, negatives), each [size].

    Args:
        count: batches an epoch. With 0, an epoch is as long as one pass over the edges.
        by: "edges" are drawn uniformly; or "users" are, and then one item of each.
    """

    def __init__(
        self, graph: Graph, size: int, count: int = 0, by: Literal["edges", "users"] = "edges"
    ) -> None:
        self.samplers = [EdgeSampler(graph)]
        self.size, self.count, self.by = size, count, by

    def __len__(self) -> int:
        return self.count or math.ceil(self.samplers[0].num_edges / self.size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        (sampler,) = self.samplers
        draw = sampler.by_edge if self.by == "edges" else sampler.by_user
        is_pass = self.by == "edges" and not self.count
        pairs = sampler.one_pass(self.size) if is_pass else map(draw, [self.size] * len(self))
        return ((users, items, sampler.negatives.sample(users)) for users, items in pairs)


class NodeBatches:
    """Batches of uniform (users, items), unrelated to each other, for steps that learn from every
    edge and need only a few rows to contrast."""

    def __init__(self, graph: Graph, size: int, count: int) -> None:
        self.shape, self.device, self.size, self.count = graph.shape, graph.device, size, count

    def __len__(self) -> int:
        return max(self.count, 1)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        for _ in range(len(self)):
            yield tuple(integers(bound, (self.size,), self.device) for bound in self.shape)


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
        self.size, self.negatives, self.contrast_users = size, negatives, contrast_users
        self.count = count or math.ceil(max(a.num_edges, b.num_edges) / size if size else 1)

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
