"""Samplers of edges and negatives. They draw on the graph's device, and never wait for it."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from disen_ops.common.errors import DataError
from disen_ops.graph import Graph
from disen_ops.graph.csr import has_kernels
from disen_ops.randomness import generator


def integers(bound: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randint(bound, shape, device=device, generator=generator(device))


def _below(bounds: Tensor) -> Tensor:
    """A uniform integer below each bound."""
    return integers(2**62, bounds.shape, bounds.device) % bounds.clamp(min=1)


def shuffled(count: int, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.randperm(count, dtype=dtype, device=device, generator=generator(device))


class NegativeSampler:
    """Uniform unseen items, with no rejection loop: the n-th unseen item is one binary search."""

    def __init__(self, seen: Graph) -> None:
        self.offsets, self.items = seen.offsets, seen.shape[1]
        self.unseen = self.items - seen.degrees()
        self._cols: Tensor | None = seen.cols
        if not has_kernels(seen.cols):
            _ = self.keys

    @functools.cached_property
    def keys(self) -> Tensor:
        """For each edge, how many unseen items come before it; then each user gets its own range.

        They replace the graph's columns, which only the CPU's kernel can search row by row.
        """
        cols, self._cols, device = self._cols, None, self.offsets.device
        assert cols is not None
        starts = self.offsets[:-1] + self.items * torch.arange(len(self.unseen), device=device)
        keys = starts.repeat_interleave(self.offsets.diff(), output_size=len(cols))
        places = torch.arange(len(cols), dtype=torch.int32, device=device)
        return keys.add_(places.neg_().add_(cols))

    def nth_unseen(self, users: Tensor, n: Tensor) -> Tensor:
        """Each user's n-th unseen item, from 0; or -1 where it has no more."""
        if self._cols is not None:
            users, n = torch.broadcast_tensors(users.long(), n)
            graph = self.offsets, self._cols, self.items
            found: Tensor = torch.ops.disen.nth_absent(users.flatten(), n.flatten(), *graph)
            return found.view(n.shape)
        passed = torch.searchsorted(self.keys, users * self.items + n, right=True)
        return torch.where(n < self.unseen[users], n + passed - self.offsets[users], -1)

    def sample(self, users: Tensor) -> Tensor:
        """An item for each entry of `users`; -1 for a user who has every item."""
        return self.nth_unseen(users, _below(self.unseen[users]))


class EdgeSampler:
    """Interactions with negatives. A user who has every item has no negative, and is left out."""

    def __init__(self, graph: Graph) -> None:
        self.offsets, self.items, self.device = graph.offsets, graph.cols, graph.device
        self.negatives = NegativeSampler(graph)
        degrees = graph.degrees() * (self.negatives.unseen > 0)
        self.users = degrees.nonzero()[:, 0]
        self.degrees = degrees[self.users]
        self.ends = self.degrees.cumsum(0)
        self.num_edges = int(self.degrees.sum())
        if self.num_edges == 0:
            raise DataError("every user has every item, so there is nothing to rank")

    def one_pass(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Every edge once, shuffled, as batches of (users, items)."""
        for numbers in shuffled(self.num_edges, self.device, torch.int32).split(size):
            yield self._edges(numbers.long())

    def in_parts(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The same as so many batches. If there are more of those than edges, edges repeat."""
        numbers = shuffled(max(self.num_edges, count), self.device, torch.int32)
        for part in numbers.tensor_split(count):
            yield self._edges(part.long() % self.num_edges)

    def by_edge(self, size: int) -> tuple[Tensor, Tensor]:
        """Uniform edges, as (users, items)."""
        return self._edges(integers(self.num_edges, (size,), self.device))

    def by_user(self, size: int) -> tuple[Tensor, Tensor]:
        """Uniform users, and one item of each."""
        picks = integers(len(self.users), (size,), self.device)
        users = self.users[picks]
        return users, self.items[self.offsets[users + 1] - 1 - _below(self.degrees[picks])].long()

    def distinct_users(self, most: int) -> Tensor:
        return self.users[shuffled(len(self.users), self.device)[:most]]

    def with_negatives(self, users: Tensor, items: Tensor, count: int) -> Tensor:
        """[B, 1 + count]: each item, then its user's negatives."""
        return torch.cat(
            [items[:, None], self.negatives.sample(users[:, None].expand(-1, count))], 1
        )

    def _edges(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        picks = torch.searchsorted(self.ends, numbers, right=True)
        users = self.users[picks]
        return users, self.items[self.offsets[users + 1] - self.ends[picks] + numbers].long()
