"""Data as a model learns from it, and as ranking problems: one for each domain."""

import dataclasses
from typing import Any

import torch

from disen_ops.common.team import Team
from disen_ops.data.split import PARTS, CrossSplit, Split, of_users
from disen_ops.graph import Graph

Data = Split | CrossSplit

HEAVIEST = 6
"""In training, a weight counts as at most this many times the median one."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """Whose items to rank, for whom, and from what history. In one domain, the three are one."""

    split: Split
    """The users to rank for, with their training and held-out interactions with the items."""
    source: Split
    """The domain of those users' histories."""
    domain: Split
    """The domain of the items, with its own users."""
    device: torch.device
    """Where the scoring happens. The splits stay in main memory."""
    repeats: bool = False
    """Whether a user's own items may be listed, and count when they are had again."""
    warm: bool = False
    """Across domains with times: whether users who are known in both are judged too."""

    @property
    def name(self) -> str:
        return self.split.name

    @property
    def is_cold(self) -> bool:
        """Whether the histories hold other items than those to be ranked."""
        return self.source is not self.domain

    def judged(self, part: str) -> Graph:
        """The held-out interactions that lists are judged by."""
        if not (timeline := self.domain.timeline):
            return self.split.part(part)
        if self.repeats and not self.is_cold:
            return self.of_known_users(timeline.graph(PARTS.index(part), repeats=True))
        return self.of_known_users(self.split.part(part))

    def of_known_users(self, graph: Graph) -> Graph:
        """The edges of the users who have a history; across domains, only in the other one."""
        is_known = self.source.train.degrees() > 0
        if self.is_cold and not self.warm:
            is_known &= self.split.train.degrees() == 0
        return of_users(graph, is_known)

    def fresh_histories(self) -> Graph:
        """The source's training edges, weighted by how recent they are and by nothing else."""
        return faded(self.source.train.binary(), self.source)

    def masked(self, part: str) -> Graph:
        """The items to skip when ranking for a part."""
        if self.repeats:
            return Graph.from_edges([], [], self.split.train.shape)
        return self.split.masked(part)


def domains_of(data: Data) -> tuple[Split, ...]:
    return data.domains if isinstance(data, CrossSplit) else (data,)


def team_of(data: Data) -> Team:
    """The processes that each hold a share of it."""
    return domains_of(data)[0].team


def caveat_of(data: Data) -> str | None:
    """Why the figures on this data overstate, if they do."""
    return next(filter(None, (d.protocol.get("overstates") for d in domains_of(data))), None)


def problems_of(data: Data, device: torch.device) -> list[Problem]:
    if isinstance(data, Split):
        return [Problem(data, data, data, device)]
    warm = bool(data.domains[0].protocol.get("judges_warm_users"))
    return [
        Problem(data.direction(side), data.domains[1 - side], domain, device, warm=warm)
        for side, domain in enumerate(data.domains)
    ]


def _tamed(graph: Graph) -> Graph:
    """Else one wrong row, or one user who leaves a song on repeat, would take the whole loss."""
    team, weights = graph.axes[0].team, graph.weight.cpu().numpy()
    if team.max(weights.max()) <= HEAVIEST * team.min(weights.min()):
        return graph
    median = team.nth(weights, (graph.total_edges - 1) // 2)
    return graph.with_weight(graph.weight.clamp(max=HEAVIEST * median))


def faded(graph: Graph, domain: Split) -> Graph:
    """A graph of the domain's training edges, with less weight on those that are old."""
    return graph.with_weight(graph.weight * domain.timeline.freshness) if domain.timeline else graph


def graphs_of(data: Data) -> list[Any]:
    """What a model is built from: each domain's training graph, and with two, their overlap."""
    graphs = [faded(_tamed(domain.train), domain) for domain in domains_of(data)]
    return [*graphs, data.overlap()] if isinstance(data, CrossSplit) else graphs
