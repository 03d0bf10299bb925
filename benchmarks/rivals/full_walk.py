"""The item walk in full, with no cut to the strongest neighbours: the yardstick for those."""

from torch import Tensor

from disen_ops.data.problem import Problem
from disen_ops.graph import Graph
from disen_ops.ops.propagate import propagate
from disen_ops.scoring.walk import WalkConfig


def _scaled(graph: Graph, row_power: float, column_power: float) -> Graph:
    rows, cols = (g.degrees().clamp(min=1).float() for g in (graph, graph.T))
    by_row = (rows**-row_power).repeat_interleave(graph.degrees())
    return graph.with_weight(by_row * (cols**-column_power).index_select(0, graph.cols))


class FullWalk:
    """From a user's items to the users who share them, and on to those users' items.

    Args:
        source: [U, I], the interactions that a walk starts from.
        target: [U, J], the same users' interactions where it ends. Within one domain, `source`.
        target_domain: [any, J], all of the target domain, for smoothing.
        histories: [any, I], the users to score. Defaults to `source`.
    """

    def __init__(
        self,
        source: Graph,
        target: Graph,
        target_domain: Graph,
        config: WalkConfig,
        histories: Graph | None = None,
    ) -> None:
        self.config, self.histories = config, source if histories is None else histories
        hops = source, target
        if target is not source:  # only the users who are in both domains lead anywhere
            bridge = target.degrees().nonzero()[:, 0]
            hops = source.select(bridge), target.select(bridge)
        self.to_users = _scaled(hops[0], config.user_power / 2, config.history_power)
        self.to_items = _scaled(hops[1], config.user_power / 2, config.popularity_power).T
        self.smoothers = [
            (_scaled(graph, 0.5, 0.5), weight) if weight else None
            for graph, weight in (
                (source, config.source_smoothing),
                (target_domain, config.target_smoothing),
            )
        ]

    @staticmethod
    def on(problem: Problem, config: WalkConfig, histories: Graph | None = None) -> "FullWalk":
        splits = problem.source, problem.split, problem.domain
        graphs = {id(split): split.train.to(problem.device) for split in splits}
        source, target, domain = (graphs[id(split)] for split in splits)
        return FullWalk(source, target, domain, config, histories)

    def scores(self, users: Tensor) -> Tensor:
        owner, edges = self.histories.row_edges(users)
        mass = self.histories.weight.new_zeros(self.histories.shape[1], len(users))
        mass[self.histories.cols[edges], owner] = 1
        mass = propagate(self.to_items, propagate(self.to_users, self._smoothed(mass, 0)))
        return self._smoothed(mass, 1).T

    def _smoothed(self, mass: Tensor, side: int) -> Tensor:
        if (smoother := self.smoothers[side]) is None:
            return mass
        graph, weight = smoother
        return mass.add_(propagate(graph.T, propagate(graph, mass)), alpha=weight)
