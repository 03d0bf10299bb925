"""What a mean hides: each user's figures, those by degree, and how smooth the embeddings are."""

import itertools
from typing import Any

import torch
from torch import Tensor

from disen_ops.evaluation.protocols import Judge
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.models.embeddings import Embeddings
from disen_ops.reference import unit
from disen_ops.scoring.scorer import Scorer

_GROUPS = 4


class Breakdown:
    """A scorer's results on one part, from a single ranking."""

    def __init__(self, judge: Judge, scorer: Scorer, part: str) -> None:
        ranking, self.held_out = judge.ranking(part), judge.held_out(part)
        self.judge, self.users = judge, ranking.users.cpu()
        if isinstance(ranking, AllItemRanking):
            lists = ranking.ranked(scorer)
            metrics = ranking.metrics(ranking.hits(lists))
            owner = torch.repeat_interleave(self.held_out.degrees()[self.users])
            heads = lists[:, : judge.cutoffs[0]].int().cpu()
            is_found = (heads[owner] == self.held_out.cols[:, None]).any(dim=1)
        else:
            metrics = ranking(scorer)
            is_found = metrics[judge.headline]
        self.metrics = {name: values.cpu() for name, values in metrics.items()}
        """Each metric, for each of `users`."""
        self._is_found = is_found.double().cpu()  # for each held-out item

    def by_user(self) -> dict[str, list[Any]]:
        """Columns with a row for each judged user: its id, its weight in the mean, and each metric.

        Across domains every held-out item is a case of its own, so a user weighs as many as it has.
        """
        users, owner, cases = self.users.unique(return_inverse=True, return_counts=True)
        means = {
            name: (owner.bincount(each) / cases).tolist() for name, each in self.metrics.items()
        }
        ids = self.judge.problem.split.user_ids
        return {"user": [ids[user] for user in users.tolist()], "weight": cases.tolist(), **means}

    def by_degree(self) -> dict[str, dict[str, float]]:
        """The headline metric by the degree of "users", and the share found by that of "items"."""
        activity = self.judge.problem.source.train.degrees()
        popularity = self.judge.problem.domain.train.T.degrees()
        return {
            "users": _by_quartile(activity[self.users], self.metrics[self.judge.headline]),
            "items": _by_quartile(popularity[self.held_out.cols], self._is_found),
        }


def _by_quartile(degrees: Tensor, values: Tensor) -> dict[str, float]:
    """Mean values in groups of about equal size, under their ranges of degrees."""
    cuts = degrees.sort().values[torch.arange(_GROUPS) * len(degrees) // _GROUPS].unique().tolist()
    means = {}
    for low, high in itertools.pairwise([*cuts, int(degrees.max()) + 1]):
        name = f"{low}-{high - 1}" if high - low > 1 else str(low)
        means[name] = values[(degrees >= low) & (degrees < high)].mean().item()
    return means


def smoothness(tables: Embeddings) -> dict[str, float]:
    """MAD, the mean cosine distance between two rows, of "users" and of "items"."""
    users, items = tables.without_popularity()
    return {"users": _mean_distance(users), "items": _mean_distance(items)}


def _mean_distance(table: Tensor) -> float:
    units, pairs = unit(table.double()), max(1, len(table) * (len(table) - 1))
    return 1 - (units.sum(dim=0).square().sum() - units.square().sum()).item() / pairs
