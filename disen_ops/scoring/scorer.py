"""What evaluation and recommendation ask of a model, and the ranking that both share."""

from typing import Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops.graph import Graph
from disen_ops.ops.topk import topk

_DEVICE_SCORES = 2**25
_BLOCK_EDGES = 2**20


class Scorer(Protocol):
    def scores(self, users: Tensor) -> Tensor:
        """[len(users), items], finite; higher is better. Quickest if stored item by item."""


@runtime_checkable
class Factored(Protocol):
    def factors(self) -> tuple[Tensor, Tensor]:
        """Tables of users and of items whose inner products are the scores."""


def user_batch(items: int, device: torch.device) -> int:
    """How many users' scores to hold at once: on a CPU, one block of the top-k kernel."""
    return 48 if device.type == "cpu" else max(48, _DEVICE_SCORES // max(items, 1))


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
    if best := getattr(scorer, "best", None):  # a scorer may rank for itself
        ranked: tuple[Tensor, Tensor] = best(users, k, exclude, order)
        return ranked
    if isinstance(scorer, Factored):
        queries, items = scorer.factors()
        return topk(queries[users], items if order is None else items[order], k, exclude)
    found, size = [], user_batch(exclude.shape[1], users.device)
    for rows in torch.arange(len(users), device=users.device).split(size):
        by_item = scorer.scores(users[rows]).T.contiguous()
        by_item = by_item if order is None else by_item.index_select(0, order)
        found.append(_best_of(by_item, k, exclude.select(rows)))
    scores, ids = map(torch.cat, zip(*found, strict=True))
    return scores, ids


def _best_of(by_item: Tensor, k: int, exclude: Graph) -> tuple[Tensor, Tensor]:
    if by_item.is_cpu:
        # One-hot queries pick the scores out exactly. That is several times faster than torch's
        # masking and top-k, and keeps one rule for ties.
        return topk(torch.eye(by_item.shape[1], dtype=by_item.dtype), by_item, k, exclude)
    scores = F.pad(by_item.T, (0, max(0, k - len(by_item))), value=-torch.inf)
    scores[exclude.edges()] = -torch.inf
    scores, ids = (part[:, :k].clone() for part in scores.sort(descending=True, stable=True))
    return scores, ids.masked_fill_(scores == -torch.inf, -1)
