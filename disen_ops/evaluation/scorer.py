"""What evaluation and recommendation ask of a model, and the ranking that both share."""

import dataclasses
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from disen_ops.graph import Graph
from disen_ops.ops.topk import topk

_SCORES_AT_ONCE = 2**22


class Scorer(Protocol):
    def scores(self, users: Tensor) -> Tensor:
        """[len(users), items]; higher is better."""


@runtime_checkable
class Factored(Protocol):
    def factors(self) -> tuple[Tensor, Tensor]:
        """Tables of users and of items whose inner products are the scores."""


@dataclasses.dataclass(frozen=True)
class Factors:
    """A scorer made of two tables."""

    users: Tensor
    items: Tensor

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.users, self.items

    def scores(self, users: Tensor) -> Tensor:
        return self.users[users] @ self.items.T


def user_batch(items: int) -> int:
    """How many users' scores to hold at once."""
    return max(32, _SCORES_AT_ONCE // max(items, 1))


@torch.no_grad()
def best_items(
    scorer: Scorer, users: Tensor, k: int, exclude: Graph, order: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`topk` for any scorer. `exclude` has a row for each of `users`.

    With `order`, column j of `exclude` and of the result stands for item `order[j]`.
    """
    if isinstance(scorer, Factored):
        queries, items = scorer.factors()
        return topk(queries[users], items if order is None else items[order], k, exclude)
    k, size = min(k, exclude.shape[1]), user_batch(exclude.shape[1])
    found = []
    for rows in torch.arange(len(users), device=users.device).split(size):
        scores = scorer.scores(users[rows])
        scores = scores.clone() if order is None else scores.index_select(1, order)
        owner, edges = exclude.row_edges(rows)
        scores[owner, exclude.cols[edges]] = -torch.inf
        found.append(scores.topk(k))
    scores, ids = map(torch.cat, zip(*found, strict=True))
    return scores, ids.masked_fill(scores == -torch.inf, -1)
