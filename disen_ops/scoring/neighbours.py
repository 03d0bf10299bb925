"""The item walk at any size: for each item, the few items where its walks most often end."""

import dataclasses
import functools

import torch
from torch import Tensor

from disen_ops.data.problem import Problem
from disen_ops.graph import Graph
from disen_ops.graph.sparse import Sparse
from disen_ops.ops.edges import entry_dots, entry_sums
from disen_ops.ops.sparse_topk import sparse_topk
from disen_ops.scoring.products import product_of
from disen_ops.scoring.walk import WalkConfig

WITHIN, ACROSS = 200, 500
"""How many neighbours an item keeps. A walk across domains is smoothed, and so spreads wider."""
_SMOOTHING_NEIGHBOURS = 400
_MOST_ENTRIES, _FEWEST_NEIGHBOURS = 2**26, 20  # an entry takes 12 bytes
_TERMS_AN_EDGE, _FREE_TERMS = 1000, 1e10


def neighbour_count(problem: Problem) -> int:
    room = max(_FEWEST_NEIGHBOURS, _MOST_ENTRIES // max(len(problem.source.item_ids), 1))
    return min(ACROSS if problem.is_cold else WITHIN, room)


def _power(degrees: Tensor, power: float) -> Tensor:
    return degrees.clamp(min=1).float() ** -power


class Hop:
    """From the items of one graph, through the users that it shares with another, to its items.

    If `weighted`, each of those last steps counts by its weight in the target.
    """

    def __init__(self, source: Graph, target: Graph, *, weighted: bool = False) -> None:
        if target is not source:  # only the users who are in both lead anywhere
            bridge = target.degrees().nonzero()[:, 0]
            source, target = source.select(bridge), target.select(bridge)
        self.product = product_of(source, target, weighted=weighted)
        self.degrees, self.popularity = source.T.degrees(), target.T.degrees()
        if weighted:
            self.popularity = target.T @ target.weight.new_ones(target.shape[0])
        # A user costs the product of its degrees, and the busiest say the least of any one pair.
        # So they are left out where the time would otherwise outgrow the edges, as with crawlers.
        self.terms = source.axes[0].joined(source.degrees() * target.degrees())
        rising = self.terms.sort().values
        budget = max(_FREE_TERMS, _TERMS_AN_EDGE * max(source.total_edges, target.total_edges))
        affordable = rising[: max(1, int((rising.cumsum(0) <= budget).sum()))]
        self.is_followed = self.terms <= affordable[-1]

    def strongest(
        self, config: WalkConfig, k: int, rows: Tensor | None = None, *, skip_own: bool = False
    ) -> Sparse:
        """With `rows`, a mask, the other items get no neighbours."""
        by_item = _power(self.degrees, config.history_power)
        return self.product(
            k,
            rows=by_item if rows is None else by_item * rows,
            inner=_power(self.terms, config.user_power / 2) * self.is_followed,
            columns=_power(self.popularity, config.popularity_power),
            skip_diagonal=skip_own,
        )


class Walks:
    """A problem's walks under any settings. What those have in common is computed once."""

    def __init__(self, problem: Problem, k: int) -> None:
        self.problem, self.k = problem, k
        self._last_crossing: dict[WalkConfig, Sparse] = {}
        self.histories = problem.source.train.to(problem.device)
        if problem.is_cold:
            self.hop = Hop(self.histories, problem.split.train.to(problem.device))
        elif problem.source.timeline:  # else items that no longer sell would fill the few places
            fresh = problem.fresh_histories().to(problem.device)
            self.hop = Hop(fresh, fresh, weighted=True)
        else:
            self.hop = Hop(self.histories, self.histories)

    @functools.cached_property
    def _round_trips(self) -> list[Sparse]:
        graphs = self.histories, self.problem.domain.train.to(self.problem.device)
        even = WalkConfig(0.5, 1, 0.5)
        return [
            Hop(graph, graph).strongest(even, min(self.k, _SMOOTHING_NEIGHBOURS)).diagonal_last()
            for graph in graphs
        ]

    def _smoothing(self, domain: int, weight: float) -> Sparse:
        """The identity plus `weight` times a domain's round trips."""
        trips = self._round_trips[domain]
        values = weight * trips.values
        values[trips.offsets[1:] - 1] += 1
        return dataclasses.replace(trips, weight=values)

    def _crossing(self, config: WalkConfig) -> Sparse:
        """The hop itself. A search tries many smoothings of one."""
        config = dataclasses.replace(config, source_smoothing=0.0, target_smoothing=0.0)
        if config not in self._last_crossing:
            self._last_crossing = {config: self.hop.strongest(config, self.k)}
        return self._last_crossing[config]

    def neighbours(self, config: WalkConfig) -> Sparse:
        """[source items, items]"""
        if not self.problem.is_cold:
            return self.hop.strongest(config, self.k, skip_own=True)
        items = torch.arange(self.histories.shape[1], device=self.problem.device)
        return self._across(Sparse.picking(items, len(items)), config, self.k)

    def of_users(self, config: WalkConfig, users: Tensor) -> tuple[Sparse, Sparse]:
        """Histories and neighbours that serve these users alone, at less cost than everyone's."""
        train, users = self.histories, users.to(self.problem.device)
        if not self.problem.is_cold:
            theirs = self.hop.strongest(config, self.k, train.reached(users), skip_own=True)
            return Sparse.pattern(train), theirs
        # There are fewer of them than items, so each one's whole history stands for one item.
        places = users.new_zeros(train.shape[0])
        places[users] = torch.arange(len(users), device=users.device)
        walked = self._across(Sparse.pattern(train.select(users)), config, 2 * self.k)
        return Sparse.picking(places, len(users)), walked

    def _across(self, starts: Sparse, config: WalkConfig, k: int) -> Sparse:
        steps = [self._crossing(config)]
        if config.source_smoothing:
            steps.insert(0, self._smoothing(0, config.source_smoothing))
        if config.target_smoothing:
            steps.append(self._smoothing(1, config.target_smoothing))
        return functools.reduce(functools.partial(sparse_topk, k=k), steps, starts)


class Focus:
    """Neighbours as the blend weighs them.

    A model is good at broad tastes, so what a walk adds to it is the few closest items: the next
    volume, the same dish. A power sharpens the weights, and the model's likeness shifts them.

    Args:
        sources, items: a unit vector for each row and for each column of the neighbours.
    """

    def __init__(self, neighbours: Sparse, sources: Tensor, items: Tensor) -> None:
        self.neighbours, self.cosines = neighbours, entry_dots(neighbours, sources, items)
        self.logs = neighbours.values.log()
        self.logs -= self.logs.mean()  # so that no power leaves float32's range
        self._last: tuple[tuple[float, float], Sparse] | None = None

    def __call__(self, sharpness: float, likeness: float) -> Sparse:
        """Weights to the power `sharpness`, times exp(likeness * cosine) over its row's mean."""
        if self._last is None or self._last[0] != (sharpness, likeness):
            lengths, weight = self.neighbours.offsets.diff(), (likeness * self.cosines).exp_()
            means = entry_sums(dataclasses.replace(self.neighbours, weight=weight)) / lengths
            weight /= means.repeat_interleave(lengths, output_size=len(weight))
            weight *= (sharpness * self.logs).exp_()
            self._last = (sharpness, likeness), dataclasses.replace(self.neighbours, weight=weight)
        return self._last[1]

    def served(self, sharpness: float, likeness: float) -> Sparse:
        """The same, rounded to the 16 bits in which a run stores them."""
        weight = self(sharpness, likeness).values.bfloat16().float()
        return dataclasses.replace(self.neighbours, weight=weight)
