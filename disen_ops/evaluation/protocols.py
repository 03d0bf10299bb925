"""How a problem's rankings are judged."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from disen_ops.data.problem import Problem
from disen_ops.data.split import active_users, of_users, union
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.evaluation.rating import Rating
from disen_ops.evaluation.sampled import KEPT_ROWS, SampledRanking
from disen_ops.evaluation.statistics import intervals, means
from disen_ops.evaluation.twins import twin_rows
from disen_ops.graph import Graph
from disen_ops.scoring.scorer import Scorer

Ranking = AllItemRanking | SampledRanking
View = tuple[dict[str, Tensor], Tensor]
"""Each metric for some rows, and those rows' users."""

MOST_PAIRS, ENOUGH_USERS = 2**32, 20_000
"""Past this many users times items, a sample of at least so many users is judged."""
_ENOUGH_COLD_USERS = 1000
_FEW_LISTS = 5


def _view(ranking: Ranking, scorer: Scorer) -> View:
    """Of all the job's users."""
    own = ranking(scorer)
    users, values = ranking.axis.in_order(ranking.users, list(own.values()))
    return dict(zip(own, values, strict=True)), users


class Judge:
    """Within one domain: all items are ranked, and Recall@20 decides.

    With `most_users`, it judges a seeded sample of that many; with `most_valid_users`, it takes a
    sample of those for validation.
    """

    cutoffs: Sequence[int] = (20, 40)
    headline = "recall@20"

    def __init__(
        self, problem: Problem, seed: int, most_users: int = 0, most_valid_users: int = 0
    ) -> None:
        self.problem, self.seed = problem, seed
        self.most_users, self.most_valid_users = most_users, most_valid_users
        self._held_out: dict[str, Graph] = {}
        self._rankings: dict[tuple[Any, ...], Ranking] = {}
        self._plain_rows: dict[str, Tensor] = {}  # by part, the held-out rows that have no twin

    @property
    def criterion(self) -> str:
        """The figure that decides. Where a few lists hold the whole catalogue, every scorer finds
        nearly every item, so their order must count."""
        is_small = len(self.problem.split.item_ids) <= _FEW_LISTS * self.cutoffs[0]
        return f"ndcg@{self.cutoffs[0]}" if is_small else self.headline

    def held_out(self, part: str) -> Graph:
        if part not in self._held_out:
            held_out = self.problem.judged(part)
            if self.most_users:
                held_out = of_users(held_out, self._sample)
            if part == "valid" and self.most_valid_users:
                held_out = some_users(held_out, self.most_valid_users, self.seed)
            self._held_out[part] = held_out
        return self._held_out[part]

    @functools.cached_property
    def _sample(self) -> Tensor:
        """Whether each user is judged."""
        return some_users(self._all(), self.most_users, self.seed).degrees() > 0

    def _all(self) -> Graph:
        return union(self.problem.judged("valid"), self.problem.judged("test"))

    def sample_size(self) -> int:
        """How many users to judge; 0 for all."""
        users = active_users(self._all())
        most = self._most_users(users)
        return most if most < users else 0

    def _most_users(self, users: int) -> int:
        return max(ENOUGH_USERS, MOST_PAIRS // len(self.problem.split.item_ids))

    def rating(self, held_out: Graph) -> Rating:
        return Rating(self.all_items(held_out, "valid", self.cutoffs))

    def ranking(self, part: str, cutoffs: Sequence[int] | None = None) -> Ranking:
        cutoffs = cutoffs or self.cutoffs
        if (key := (part, *cutoffs)) not in self._rankings:
            self._rankings[key] = self.ranking_of(self.held_out(part), part, cutoffs)
        return self._rankings[key]

    def ranking_of(self, held_out: Graph, part: str, cutoffs: Sequence[int]) -> Ranking:
        return self.all_items(held_out, part, cutoffs)

    def all_items(self, held_out: Graph, part: str, cutoffs: Sequence[int]) -> AllItemRanking:
        device, masked = self.problem.device, self.problem.masked(part)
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
        return [_view(ranking, scorer)]


class ColdJudge(Judge):
    """Across two domains: each held-out item is ranked among 999 others, and HR@10 decides."""

    cutoffs = (10,)
    headline = "hr@10"

    def _most_users(self, users: int) -> int:
        """Each row has negatives of its own, which should be drawn only once."""
        rows = max(1, *(self.problem.judged(part).total_edges for part in ("valid", "test")))
        most = max(_ENOUGH_COLD_USERS, int(0.9 * KEPT_ROWS * users / rows))
        return min(most, super()._most_users(users))

    def rating(self, held_out: Graph) -> Rating:
        """The first ten among 1,000 are the first hundredth of all items, without the luck."""
        cutoffs = [min(max(10, held_out.shape[1] // share), 1000) for share in (100, 50)]
        ranking = self.all_items(held_out, "valid", cutoffs)
        return Rating(ranking, user_weight=ranking.held_out.degrees()[ranking.users])

    def ranking_of(self, held_out: Graph, part: str, cutoffs: Sequence[int]) -> Ranking:
        return SampledRanking(held_out.to(self.problem.device), self.seed, cutoffs)

    def _views(self, ranking: Ranking, scorer: Scorer, part: str) -> list[View]:
        problem = self.problem
        held_out, (sampled, users) = self.held_out(part), _view(ranking, scorer)
        whole, distinct = _view(self.all_items(held_out, part, ranking.cutoffs), scorer)
        views = [
            (sampled, users),
            ({f"all_items_{name}": value for name, value in whole.items()}, distinct),
        ]
        if part not in self._plain_rows:
            twins = twin_rows(problem.source.train, problem.split.train, held_out)
            self._plain_rows[part] = ~twins.to(problem.device)
        if (plain := self._plain_rows[part]).any():
            kept = {f"no_twins_{name}": value[plain] for name, value in sampled.items()}
            views.append((kept, users[plain]))
        return views


def judge_of(problem: Problem, seed: int, most_users: int = 0, most_valid_users: int = 0) -> Judge:
    return (ColdJudge if problem.is_cold else Judge)(problem, seed, most_users, most_valid_users)


def held_out_parts(problems: Sequence[Problem]) -> list[str]:
    """Those of "test" and "valid" that every problem has."""
    return [p for p in ("test", "valid") if all(each.judged(p).total_edges for each in problems)]


def by_domain(names: Sequence[str], values: Sequence[Any]) -> Any:
    """One domain's value as it is, or several under their names."""
    return dict(zip(names, values, strict=True)) if names[1:] else values[0]


def some_users(held_out: Graph, most: int, seed: int) -> Graph:
    """The edges of a seeded sample of the users; with 0, of all."""
    degrees = held_out.axes[0].joined(held_out.degrees())
    users = degrees.nonzero()[:, 0]
    if not 0 < most < len(users):
        return held_out
    order = torch.randperm(len(users), generator=torch.Generator().manual_seed(seed))
    is_chosen = torch.zeros_like(degrees, dtype=torch.bool).index_fill_(
        0, users[order[:most]], True
    )
    return of_users(held_out, held_out.axes[0].cut(is_chosen))


class Validation:
    """An epoch's figures on the validation part. `score` picks the best epoch."""

    def __init__(self, problems: Sequence[Problem], seed: int, most_users: int = 0) -> None:
        judges = [judge_of(problem, seed) for problem in problems]
        self.names, self.criterion = [p.name for p in problems], judges[0].criterion
        samples = [some_users(j.held_out("valid"), most_users, seed) for j in judges]
        pairs = zip(judges, samples, strict=True)
        self.rankings = [j.ranking_of(sample, "valid", j.cutoffs) for j, sample in pairs]

    def __call__(self, scorers: Sequence[Scorer]) -> dict[str, Any]:
        valid = [means(_view(*each)[0]) for each in zip(self.rankings, scorers, strict=True)]
        score = statistics.mean(metrics[self.criterion] for metrics in valid)
        return {"valid": by_domain(self.names, valid), "score": score}
