"""What evaluation and recommendation ask of a model, and the ranking that both share."""

import dataclasses
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from disen_ops.graph import Graph
from disen_ops.ops.topk import topk

USER_BATCH = 48
"""How many users' scores to hold at once: one block of the top-k kernel."""
_BLOCK_EDGES = 2**20


class Scorer(Protocol):
    def scores(self, users: Tensor) -> Tensor:
        """[len(users), items], finite; higher is better. Quickest if stored item by item."""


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
        return (self.items @ self.users[users].T).T


def in_blocks(users: Tensor, edges: Tensor) -> list[Tensor]:
    """Runs of users with about a million `edges` each, since a copy of all would double memory."""
    block = edges.cumsum(0) // _BLOCK_EDGES
    return list(users.tensor_split((block.diff().nonzero()[:, 0] + 1).tolist()))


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
    found = []
    for rows in torch.arange(len(users), device=users.device).split(USER_BATCH):
        # One-hot queries pick the scores out exactly. That is several times faster than torch's
        # masking and top-k, and keeps one rule for ties.
        items = scorer.scores(users[rows]).T.contiguous()
        items = items if order is None else items.index_select(0, order)
        found.append(
            topk(torch.eye(len(rows), device=users.device), items, k, exclude.select(rows))
        )
    scores, ids = map(torch.cat, zip(*found, strict=True))
    return scores, ids
