"""The scorers of a log with times, where recent events count for more. See docs/timed.md."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from disen_ops.data.problem import Problem
from disen_ops.data.timeline import HALF_LIVES, TRAIN, Timeline
from disen_ops.graph import Graph
from disen_ops.graph.sparse import Sparse
from disen_ops.models.embeddings import Embeddings
from disen_ops.scoring.mixture import Mixture
from disen_ops.scoring.scorers import ColdScorers, Neighbours, Scorers

Weights = dict[str, list[float]]
"""For each kind of term in the blend, the weights of its columns."""

USUAL_WEIGHTS: Weights = {
    "model": [0.8],
    "walk": [2.5],
    "popularity": [0.0, 0.0, 0.0, 0.0, 0.0, 0.2, 0.8, 0.5, -0.5, -0.3],
}
USUAL_REPEAT_WEIGHTS = USUAL_WEIGHTS | {
    "model": [0.6],
    "walk": [0.6],
    "own": [0.0, 0.0, -0.1, 0.3, 0.6, 2.5, -0.3, 0.9],
}
_USUAL_HALF_LIVES = {"recent_popularity": 1.0, "buy_again": 4.0}
_TIE_BREAK = 1e-4  # after a user's own items come those that are popular now


def popularity_terms(popularity: Tensor) -> Tensor:
    """Two logarithms of each popularity. Together they can bend where sales are few."""
    return torch.cat([(popularity + 0.1).log(), popularity.log1p()], dim=1)


class TimedScorers(Scorers):
    @property
    def impersonal(self) -> tuple[str, ...]:
        return *super().impersonal, "recent_popularity"

    @property
    def names(self) -> list[str]:
        return super().names + ["buy_again"] * self._has_own_terms

    @property
    def _has_own_terms(self) -> bool:
        return self.problem.repeats and not self.problem.is_cold

    @functools.cached_property
    def timeline(self) -> Timeline:
        """Of the users' histories."""
        assert self.problem.source.timeline is not None
        return self.problem.source.timeline

    def only_for(self, users: Tensor) -> Self:
        """The same for the users where a mask is true, which spares counting everyone's repeats."""
        if not self._has_own_terms:
            return self
        other = copy.copy(self)
        other.timeline, other._built = self.timeline.of_users(users), {}
        return other

    @property
    def histories(self) -> Graph:
        return self.problem.fresh_histories()

    def _starts(self, histories: Graph) -> Sparse:
        return Sparse.weighted(histories)

    def build(self, name: str) -> Mixture:
        return self._with_own(name, super().build(name), self.timeline)

    def for_basket(self, name: str, items: Sequence[int]) -> Mixture:
        basket = self.timeline.of_basket(items)
        history = basket.graph(TRAIN).with_weight(basket.freshness)
        return self._with_own(name, self.for_new(name, history), basket)

    def _scorer(self, name: str, queries: Tensor, histories: Graph) -> Mixture:
        if name in _USUAL_HALF_LIVES:
            recent = self.popularity[:, self._place("recent_popularity")].log1p()
            scorer = Mixture.of_bias(recent * _TIE_BREAK if name == "buy_again" else recent)
        elif name == "blend":
            scorer = self._blend(queries, self.chosen["weights"]["model"][0])
            walk, weight = self.walk_from(histories, name), self.chosen["weights"]["walk"][0]
            if weight:
                walk = dataclasses.replace(walk, weight=weight, root=True)
                scorer = dataclasses.replace(scorer, walk=walk)
        else:
            scorer = super()._scorer(name, queries, histories)
        return scorer.restricted(self.counts > 0)  # nobody could know of a later item

    def _blend(self, queries: Tensor, model_weight: float) -> Mixture:
        model = self.standardised(queries)
        bias = self.item_terms @ model.bias.new_tensor(self.chosen["weights"]["popularity"])
        return dataclasses.replace(model, bias=bias, scale=model_weight * model.scale)

    def _with_own(self, name: str, scorer: Mixture, histories: Timeline) -> Mixture:
        """Adds what speaks for having an item again."""
        if not self._has_own_terms or name not in ("blend", "buy_again"):
            return scorer
        own, terms = self.own_terms(histories)
        if name == "buy_again":
            boosts = terms[:, self._place(name)].contiguous()
        else:
            boosts = terms @ terms.new_tensor(self.chosen["weights"]["own"])
        return dataclasses.replace(scorer, boosts=Sparse.weighted(own.with_weight(boosts)))

    def _place(self, name: str) -> int:
        """Among the half-lives, that of a baseline."""
        return HALF_LIVES.index(self.chosen.get(f"{name}_half_life", _USUAL_HALF_LIVES[name]))

    @functools.cached_property
    def popularity(self) -> Tensor:
        """[items, half-lives]: the users that each item has had, counted by how lately."""
        domain = self.problem.domain
        assert domain.timeline is not None
        counts = domain.timeline.counts()
        totals = counts.new_zeros(len(domain.item_ids), len(HALF_LIVES))
        totals.index_add_(0, domain.train.cols.long(), counts)
        return domain.team.sum(totals).to(self.problem.device)

    @functools.cached_property
    def item_terms(self) -> Tensor:
        return popularity_terms(self.popularity)

    def own_terms(self, histories: Timeline) -> tuple[Graph, Tensor]:
        """Some users' items, and a row for each edge: its count at each half-life, a constant,
        the length of the user's history, and how often the item is had again by anyone."""
        own = histories.graph(TRAIN).to(self.problem.device)
        users, items = own.edges()
        again = ((self.popularity[:, -1] + 2) / (self.counts + 2)).log()
        others = torch.ones_like(own.weight), own.degrees().float().log()[users], again[items]
        return own, torch.column_stack([histories.counts().to(own.device), *others])


class TimedColdScorers(TimedScorers, ColdScorers):
    def within(self) -> tuple[str, Mixture]:
        """The model alone knows little of what sells now. Its weight was fitted for others."""
        if not self.has_walk:
            return super().within()
        return "blend", self._blend(self.tables.users, USUAL_WEIGHTS["model"][0])


def scorers_of(
    problem: Problem, tables: Embeddings, chosen: dict[str, Any], stored: Neighbours | None = None
) -> Scorers:
    kinds = (TimedScorers, TimedColdScorers) if problem.domain.timeline else (Scorers, ColdScorers)
    return kinds[problem.is_cold](problem, tables, chosen, stored)
