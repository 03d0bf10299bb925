"""One ranking problem: whose items to rank, from what history, and how to judge the ranking."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from disen_ops.data.split import Split
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.evaluation.sampled import SampledRanking
from disen_ops.evaluation.scorer import Scorer
from disen_ops.evaluation.statistics import intervals, means
from disen_ops.evaluation.twins import twin_rows
from disen_ops.graph import Graph
from disen_ops.models.baselines import Popularity, RandomWalk, WalkConfig

Ranking = AllItemRanking | SampledRanking


class Target:
    """Within one domain: all items are ranked, and Recall@20 decides.

    Attributes:
        split: the users to rank for, and their interactions with the items to be ranked.
        source: the domain that their histories come from.
        domain: the domain of the items, with its own users.
    """

    cutoffs: Sequence[int] = (20, 40)
    criterion = "recall@20"

    def __init__(
        self, split: Split, source: Split, domain: Split, seed: int, device: torch.device
    ) -> None:
        self.split, self.source, self.domain = split, source, domain
        self.name, self.seed, self.device = split.name, seed, device
        self.ranking = functools.cache(self._ranking)

    def has(self, part: str) -> bool:
        return self.split.part(part).num_edges > 0

    def _ranking(self, part: str, cutoffs: Sequence[int] | None = None) -> Ranking:
        return self.ranking_of(self.split.part(part), part, cutoffs or self.cutoffs)

    def ranking_of(self, held_out: Graph, part: str, cutoffs: Sequence[int]) -> Ranking:
        return AllItemRanking(
            held_out.to(self.device), self.split.masked(part).to(self.device), cutoffs
        )

    def judge(
        self, scorer: Scorer, part: str, cutoffs: Sequence[int] | None = None
    ) -> tuple[dict[str, float], dict[str, Any]]:
        """The metrics, and their bootstrap intervals."""
        ranking = self.ranking(part, tuple(cutoffs)) if cutoffs else self.ranking(part)
        figures: dict[str, float] = {}
        bounds: dict[str, Any] = {}
        for values, users in self._views(ranking, scorer, part):
            figures |= means(values)
            bounds |= intervals(values, users) if part == "test" else {}
        return figures, bounds

    def _views(
        self, ranking: Ranking, scorer: Scorer, part: str
    ) -> list[tuple[dict[str, Tensor], Tensor]]:
        return [(ranking(scorer), ranking.users)]

    def popularity(self, graph: Graph | None = None) -> Popularity:
        """Among the users of `split`, which across domains are the overlapping ones."""
        counted = self.split.train if graph is None else graph
        return Popularity(
            counted.to(self.device), max(len(self.split.user_ids), len(self.domain.user_ids)) + 1
        )

    def popularities(self) -> dict[str, Scorer]:
        return {"popularity": self.popularity()}

    def walk(self, config: WalkConfig, histories: Graph | None = None) -> RandomWalk:
        graphs = {id(s): s.train.to(self.device) for s in (self.source, self.split, self.domain)}
        source, target, domain = (graphs[id(s)] for s in (self.source, self.split, self.domain))
        return RandomWalk(source, target, domain, config, histories)


class ColdTarget(Target):
    """Across two domains: each held-out item is ranked among 999 others, and HR@10 decides."""

    cutoffs = (10,)
    criterion = "hr@10"

    @functools.cached_property
    def _plain_rows(self) -> dict[str, Tensor]:
        """By part, the held-out rows that have no twin."""
        return {}

    def ranking_of(self, held_out: Graph, part: str, cutoffs: Sequence[int]) -> Ranking:
        return SampledRanking(held_out.to(self.device), self.seed, cutoffs)

    def _views(
        self, ranking: Ranking, scorer: Scorer, part: str
    ) -> list[tuple[dict[str, Tensor], Tensor]]:
        held_out, sampled = self.split.part(part), ranking(scorer)
        whole = super().ranking_of(held_out, part, ranking.cutoffs)
        views = [
            (sampled, ranking.users),
            ({f"all_items_{name}": value for name, value in whole(scorer).items()}, whole.users),
        ]
        if part not in self._plain_rows:
            twins = twin_rows(self.source.train, self.split.train, held_out)
            self._plain_rows[part] = ~twins.to(self.device)
        if (plain := self._plain_rows[part]).any():
            kept = {f"no_twins_{name}": value[plain] for name, value in sampled.items()}
            views.append((kept, ranking.users[plain]))
        return views

    def popularities(self) -> dict[str, Scorer]:
        return {
            "popularity": self.popularity(self.domain.train),
            "overlap_popularity": self.popularity(),
        }
