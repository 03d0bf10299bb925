"""Interactions divided for training and evaluation."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from disen_ops.common.errors import DataError
from disen_ops.data.pairs import Pairs
from disen_ops.data.timeline import TEST, TRAIN, VALID, Timeline
from disen_ops.graph import Graph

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
    return Graph.from_edges(torch.cat(rows), torch.cat(cols), graphs[0].shape).binary()


def of_users(graph: Graph, users: Tensor) -> Graph:
    """The edges of the rows where a mask is true."""
    return graph.filtered(users.repeat_interleave(graph.degrees()))


@dataclasses.dataclass(frozen=True)
class Split:
    """One domain. The three graphs are [users, items], and `valid` and `test` may be empty."""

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
        if self.train.num_edges == 0:
            raise DataError(f"{self.name} has no interactions to train on")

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
        edges = self.train.num_edges
        if self.valid.num_edges or self.timeline or int(share * edges) == 0:
            return self
        order = torch.randperm(edges, generator=torch.Generator().manual_seed(seed))
        held = order < int(share * edges)
        return dataclasses.replace(
            self,
            train=self.train.filtered(~held),
            valid=self.train.filtered(held),
            protocol=self.protocol | {"validation": f"{share:.0%} of training edges, seed {seed}"},
            mask_valid=True,
        )

    def fingerprint(self) -> str:
        """A hash of the ids and of each part's edges."""
        digest = hashlib.sha256(json.dumps([list(self.user_ids), list(self.item_ids)]).encode())
        for part in map(self.part, PARTS):
            digest.update(part.offsets.cpu().numpy().data)
            digest.update(part.cols.cpu().numpy().data)
            if (part.weight != 1).any():
                digest.update(part.weight.cpu().numpy().data)
        if self.timeline:
            digest.update(self.timeline.times.numpy().data)
        return digest.hexdigest()[:16]

    def summary(self) -> dict[str, Any]:
        cold_users, cold_items = self.train.degrees() == 0, self.train.T.degrees() == 0
        sizes = {name: self.part(name).num_edges for name in PARTS}
        return {
            "name": self.name,
            "users": self.train.shape[0],
            "items": self.train.shape[1],
            "interactions": sum(sizes.values()),
            **sizes,
            "untrained_users": int(cold_users.sum()),
            "untrained_items": int(cold_items.sum()),
            "untrained_users_in_test": int((cold_users & (self.test.degrees() > 0)).sum()),
            "untrained_items_in_test": int((cold_items & (self.test.T.degrees() > 0)).sum()),
            "fingerprint": self.fingerprint(),
            "protocol": self.protocol,
        }


@dataclasses.dataclass(frozen=True)
class CrossSplit:
    """Two domains. A domain's held-out users are cold there, and known in the other."""

    domains: tuple[Split, Split]
    shared: Tensor
    """[m, 2]: the ids in each domain of everyone who is in both, cold or not."""

    def __post_init__(self) -> None:
        if len(self.overlap()) == 0:
            names = " and ".join(domain.name for domain in self.domains)
            raise DataError(f"no user has training interactions in both {names}")

    def overlap(self) -> Tensor:
        """The rows of `shared` that have training edges in both domains."""
        a, b = (
            d.train.degrees()[ids] > 0 for d, ids in zip(self.domains, self.shared.T, strict=True)
        )
        return self.shared[a & b]

    def direction(self, side: int) -> Split:
        """A domain's interactions with the other domain's users as rows: the task to be solved."""
        target, source = self.domains[side], self.domains[1 - side]
        counterpart = torch.full((len(target.user_ids),), -1)
        counterpart[self.shared[:, side]] = self.shared[:, 1 - side]

        def moved(graph: Graph) -> Graph:
            rows, cols = graph.edges()
            known = counterpart[rows] >= 0
            shape = len(source.user_ids), len(target.item_ids)
            return Graph.from_edges(
                counterpart[rows[known]], cols[known], shape, graph.weight[known]
            )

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
            "overlapping_training_users": len(self.overlap()),
            "fingerprint": digest.hexdigest()[:16],
        }
