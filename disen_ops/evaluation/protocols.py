"""How a problem's rankings are judged."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from disen_ops.data.problem import Problem
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.evaluation.sampled import SampledRanking
from disen_ops.evaluation.statistics import intervals, means
from disen_ops.evaluation.twins import twin_rows
from disen_ops.graph import Graph
from disen_ops.scoring.scorer import Scorer

Ranking = AllItemRanking | SampledRanking
View = tuple[dict[str, Tensor], Tensor]
"""Each metric for some rows, and those rows' users."""


class Judge:
    """Within one domain: all items are ranked, and Recall@20 decides."""

    cutoffs: Sequence[int] = (20, 40)
    criterion = "recall@20"

    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem, self.seed = problem, seed
        self._rankings: dict[tuple[Any, ...], Ranking] = {}
        self._plain_rows: dict[str, Tensor] = {}  # by part, the held-out rows that have no twin

    def ranking(self, part: str, cutoffs: Sequence[int] | None = None) -> Ranking:
        cutoffs = cutoffs or self.cutoffs
        if (key := (part, *cutoffs)) not in self._rankings:
            self._rankings[key] = self.ranking_of(self.problem.split.part(part), part, cutoffs)
        return self._rankings[key]

    def ranking_of(self, held_out: Graph, part: str, cutoffs: Sequence[int]) -> Ranking:
        device, masked = self.problem.device, self.problem.split.masked(part)
        return AllItemRanking(held_out.to(device), masked.to(device), cutoffs)

    def __call__(
        self, scorer: Scorer, part: str, cutoffs: Sequence[int] | None = None
    ) -> tuple[dict[str, float], dict[str, Any]]:
        """The metrics, and on the test their bootstrap intervals."""
        figures: dict[str, float] = {}
        bounds: dict[str, Any] = {}
        for values, users in self._views(self.ranking(part, cutoffs), scorer, part):
            figures |= means(values)
            bounds |= intervals(values, users) if part == "test" else {}
        return figures, bounds

    def _views(self, ranking: Ranking, scorer: Scorer, part: str) -> list[View]:
        return [(ranking(scorer), ranking.users)]


class ColdJudge(Judge):
    """Across two domains: each held-out item is ranked among 999 others, and HR@10 decides."""

    cutoffs = (10,)
    criterion = "hr@10"

    def ranking_of(self, held_out: Graph, part: str, cutoffs: Sequence[int]) -> Ranking:
        return SampledRanking(held_out.to(self.problem.device), self.seed, cutoffs)

    def _views(self, ranking: Ranking, scorer: Scorer, part: str) -> list[View]:
        problem = self.problem
        held_out, sampled = problem.split.part(part), ranking(scorer)
        whole = super().ranking_of(held_out, part, ranking.cutoffs)
        views = [
            (sampled, ranking.users),
            ({f"all_items_{name}": value for name, value in whole(scorer).items()}, whole.users),
        ]
        if part not in self._plain_rows:
            twins = twin_rows(problem.source.train, problem.split.train, held_out)
            self._plain_rows[part] = ~twins.to(problem.device)
        if (plain := self._plain_rows[part]).any():
            kept = {f"no_twins_{name}": value[plain] for name, value in sampled.items()}
            views.append((kept, ranking.users[plain]))
        return views


def judge_of(problem: Problem, seed: int) -> Judge:
    return (ColdJudge if problem.is_cold else Judge)(problem, seed)


def held_out_parts(problems: Sequence[Problem]) -> list[str]:
    """Those of "test" and "valid" that every problem has."""
    return [p for p in ("test", "valid") if all(each.split.part(p).num_edges for each in problems)]


def by_domain(names: Sequence[str], values: Sequence[Any]) -> Any:
    """One domain's value as it is, or several under their names."""
    return dict(zip(names, values, strict=True)) if names[1:] else values[0]


def some_users(held_out: Graph, most: int, seed: int) -> Graph:
    """The edges of a seeded sample of the users; with 0, of all."""
    users = held_out.degrees().nonzero()[:, 0]
    if not 0 < most < len(users):
        return held_out
    order = torch.randperm(len(users), generator=torch.Generator().manual_seed(seed))
    return held_out.filtered(torch.isin(held_out.edges()[0], users[order[:most]]))


class Validation:
    """An epoch's figures on the validation part. `score` picks the best epoch."""

    def __init__(self, problems: Sequence[Problem], seed: int, most_users: int = 0) -> None:
        judges = [judge_of(problem, seed) for problem in problems]
        self.names, self.criterion = [p.name for p in problems], judges[0].criterion
        self.rankings = [
            judge.ranking_of(some_users(p.split.valid, most_users, seed), "valid", judge.cutoffs)
            for judge, p in zip(judges, problems, strict=True)
        ]

    def __call__(self, scorers: Sequence[Scorer]) -> dict[str, Any]:
        valid = [means(rank(scorer)) for rank, scorer in zip(self.rankings, scorers, strict=True)]
        score = statistics.mean(metrics[self.criterion] for metrics in valid)
        return {"valid": by_domain(self.names, valid), "score": score}
