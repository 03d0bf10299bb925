"""Interactions divided for training and evaluation."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from disen_ops.common.errors import DataError
from disen_ops.common.team import Team
from disen_ops.data.pairs import Pairs
from disen_ops.data.timeline import TEST, TRAIN, VALID, Timeline
from disen_ops.graph import Graph
from disen_ops.graph.axes import Axis
from disen_ops.graph.csr import starts_of
from disen_ops.graph.share import placed
from disen_ops.graph.spread import as_bytes, blocks_of

PARTS = ("train", "valid", "test")
Edges = tuple[Tensor, Tensor, Tensor]
"""Rows, columns and weights."""


def edges_of(graph: Graph) -> Edges:
    return torch.repeat_interleave(graph.degrees().int()), graph.cols, graph.weight


def joined(parts: Sequence[Edges], shape: tuple[int, int], *, add: bool = False) -> Graph:
    """One graph of all the edges. The weights of a repeated one `add`, or it has the largest."""
    rows, cols, weights = map(torch.cat, zip(*parts, strict=True))
    if add:
        return Graph.from_edges(rows, cols, shape, weights)
    if (weights == 1).all():
        return Graph.from_edges(rows, cols, shape).binary()
    graph, slots = Graph.with_slots(rows, cols, shape)
    largest = torch.zeros_like(graph.weight).scatter_reduce(0, slots, weights, "amax")
    return graph.with_weight(largest)


def union(*graphs: Graph) -> Graph:
    """The edges that are in any of the graphs, with weight 1."""
    filled = [graph for graph in graphs if graph.num_edges]
    if len(filled) < 2:
        return (filled or graphs)[0].binary()
    rows, cols, _ = zip(*map(edges_of, filled), strict=True)
    both = Graph.from_edges(torch.cat(rows), torch.cat(cols), graphs[0].shape)
    return placed(both.binary(), graphs[0].axes[0])


def no_edges(like: Graph) -> Graph:
    return placed(Graph.from_edges([], [], like.shape), like.axes[0])


def active_users(graph: Graph) -> int:
    """How many of the job's users have an edge."""
    return graph.axes[0].team.count(graph.degrees())


def of_users(graph: Graph, users: Tensor) -> Graph:
    """The edges of the rows where a mask is true."""
    return graph.filtered(users.repeat_interleave(graph.degrees()))


def _counting(count: int) -> torch.dtype:
    return torch.int32 if count < 2**31 else torch.int64


@dataclasses.dataclass(frozen=True)
class Split:
    """One domain. The three graphs are [users, items], and `valid` and `test` may be empty.

    Under torchrun it may be a rank's share, with only that rank's users, numbered from 0.
    """

    name: str
    train: Graph
    valid: Graph
    test: Graph
    user_ids: Sequence[str]
    item_ids: Sequence[str]
    protocol: dict[str, Any] = dataclasses.field(default_factory=dict)
    """How the parts were read and made."""
    mask_valid: bool = False
    """Whether a test ranking skips validation items too. Published splits skip only training's."""
    rejected: Pairs = dataclasses.field(default_factory=Pairs)
    """What users disliked, or rated too low to count. It is never learned, and never offered."""
    timeline: Timeline | None = None
    """The events that the graphs were made from, if they have times and were split by those."""

    def __post_init__(self) -> None:
        if self.train.total_edges == 0:
            raise DataError(f"{self.name} has no interactions to train on")

    @property
    def axis(self) -> Axis:
        """Which of a job's users it has."""
        return self.train.axes[0]

    @property
    def team(self) -> Team:
        return self.axis.team

    def all_user_ids(self) -> Sequence[str]:
        """The job's."""
        return self.axis.joined_ids(self.user_ids)

    def part(self, name: str) -> Graph:
        return {"train": self.train, "valid": self.valid, "test": self.test}[name]

    def divided_as(self, timeline: Timeline) -> Self:
        train, valid, test = map(timeline.graph, (TRAIN, VALID, TEST))
        return dataclasses.replace(self, train=train, valid=valid, test=test, timeline=timeline)

    def masked(self, part: str) -> Graph:
        """The items to skip when ranking for `part`."""
        return union(self.train, self.valid) if part == "test" and self.mask_valid else self.train

    def seen(self) -> Graph:
        return union(self.train, self.valid, self.test)

    def with_validation(self, seed: int, share: float = 0.05) -> Self:
        """This split, with a seeded share of training set aside if it has no validation part."""
        edges = self.train.total_edges
        if self.valid.total_edges or self.timeline or int(share * edges) == 0:
            return self
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(edges, generator=generator, dtype=_counting(edges))
        held = self.axis.cut(order, self.axis.joined(self.train.degrees())) < int(share * edges)
        return dataclasses.replace(
            self,
            train=self.train.filtered(~held),
            valid=self.train.filtered(held),
            protocol=self.protocol | {"validation": f"{share:.0%} of training edges, seed {seed}"},
            mask_valid=True,
        )

    def fingerprint(self) -> str:
        """A hash of the ids and of each part's edges."""
        ids = [list(self.all_user_ids()), list(self.item_ids)]
        digest = hashlib.sha256(json.dumps(ids).encode())

        def add(values: Tensor, lengths: Tensor) -> None:
            for block in blocks_of(self.axis.spread(values, lengths)):
                digest.update(as_bytes(block).data)

        for part in map(self.part, PARTS):
            digest.update(as_bytes(starts_of(self.axis.joined(part.degrees()))).data)
            add(part.cols, part.degrees())
            if self.team.any(part.weight != 1):
                add(part.weight, part.degrees())
        if self.timeline:
            add(self.timeline.times, self.timeline.lengths())
        return digest.hexdigest()[:16]

    def summary(self) -> dict[str, Any]:
        cold_users, cold_items = self.train.degrees() == 0, self.train.T.degrees() == 0
        sizes = {name: self.part(name).total_edges for name in PARTS}
        return {
            "name": self.name,
            "users": self.axis.length(self.train.shape[0]),
            "items": self.train.shape[1],
            "interactions": sum(sizes.values()),
            **sizes,
            "untrained_users": self.team.count(cold_users),
            "untrained_items": int(cold_items.sum()),
            "untrained_users_in_test": self.team.count(cold_users & (self.test.degrees() > 0)),
            "untrained_items_in_test": int((cold_items & (self.test.T.degrees() > 0)).sum()),
            "fingerprint": self.fingerprint(),
            "protocol": self.protocol,
        }


def overlap_of(shared: Tensor, degrees: Sequence[Tensor]) -> Tensor:
    """The [m, 2] users who have edges in both domains."""
    return shared[(degrees[0][shared[:, 0]] > 0) & (degrees[1][shared[:, 1]] > 0)]


@dataclasses.dataclass(frozen=True)
class CrossSplit:
    """Two domains. A domain's held-out users are cold there, and known in the other."""

    domains: tuple[Split, Split]
    shared: Tensor
    """[m, 2]: the ids in each domain of everyone who is in both, cold or not.

    On a rank's share too they are the whole job's. Each of those people is on one rank.
    """

    def __post_init__(self) -> None:
        if len(self.whole_overlap()) == 0:
            names = " and ".join(domain.name for domain in self.domains)
            raise DataError(f"no user has training interactions in both {names}")

    def whole_overlap(self) -> Tensor:
        """The rows of `shared` that have training edges in both domains."""
        return overlap_of(self.shared, [d.axis.joined(d.train.degrees()) for d in self.domains])

    def overlap(self) -> Tensor:
        """The same; on a rank's share, only its own users, under its own numbers."""
        return self._own(self.whole_overlap())

    def _own(self, pairs: Tensor) -> Tensor:
        numbers = [d.axis.numbers(ids) for d, ids in zip(self.domains, pairs.T, strict=True)]
        return torch.stack(numbers, dim=1)[numbers[0] >= 0]

    def direction(self, side: int) -> Split:
        """A domain's interactions with the other domain's users as rows: the task to be solved."""
        target, source = self.domains[side], self.domains[1 - side]
        counterpart = torch.full((len(target.user_ids),), -1)
        shared = self._own(self.shared)
        counterpart[shared[:, side]] = shared[:, 1 - side]

        def moved(graph: Graph) -> Graph:
            rows, cols = graph.edges()
            known = counterpart[rows] >= 0
            shape = len(source.user_ids), len(target.item_ids)
            edges = counterpart[rows[known]], cols[known]
            return placed(Graph.from_edges(*edges, shape, graph.weight[known]), source.axis)

        train, valid, test = (moved(target.part(part)) for part in PARTS)
        ids = source.user_ids, target.item_ids
        return Split(target.name, train, valid, test, *ids, rejected=target.rejected)

    def summary(self) -> dict[str, Any]:
        domains = [domain.summary() for domain in self.domains]
        digest = hashlib.sha256("".join(domain["fingerprint"] for domain in domains).encode())
        digest.update(self.shared.contiguous().numpy().data)
        return {
            "domains": domains,
            "shared_users": len(self.shared),
            "overlapping_training_users": len(self.whole_overlap()),
            "fingerprint": digest.hexdigest()[:16],
        }
