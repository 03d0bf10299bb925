"""Recall and NDCG with every item ranked."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops.graph import Graph
from disen_ops.scoring.scorer import Scorer, best_items, in_blocks


def discounts(places: Tensor) -> Tensor:
    """The gain of a hit at each place, counted from 0."""
    return 1 / torch.log2(places.double() + 2)


def edge_places(graph: Graph, rows: Tensor, cols: Tensor) -> Tensor:
    """The place of each pair among a graph's edges, or -1."""
    own_rows, own_cols = graph.edges()
    keys, asked = own_rows * graph.shape[1] + own_cols, rows * graph.shape[1] + cols
    places = torch.searchsorted(keys, asked)
    keys = F.pad(keys, (0, 1), value=-1)  # for those past the last
    return places.masked_fill_((keys[places] != asked) | (cols >= graph.shape[1]), -1)


class AllItemRanking:
    """Ranks all items but those `masked`, for each user who has a `held_out` item.

    `held_out` may have more columns than `masked`: items that are too new to be listed. On a
    rank's share, it ranks for that rank's users, who may be none.
    """

    def __init__(self, held_out: Graph, masked: Graph, cutoffs: Sequence[int] = (20, 40)) -> None:
        self.cutoffs, self.held_out, self.masked = cutoffs, held_out, masked
        self.users, self.axis = held_out.degrees().nonzero()[:, 0], held_out.axes[0]
        # Ties go to the lower id, and low ids are often popular: so ids are shuffled.
        order = torch.randperm(masked.shape[1], generator=torch.Generator().manual_seed(0))
        self.order = order.to(masked.device)
        places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order)))
        self.places = places.to(self.order.device)
        self.blocks = in_blocks(self.users, masked.degrees()[self.users])
        self._last_excluded: tuple[Tensor, Graph] | None = None

    def _excluded(self, users: Tensor) -> Graph:
        if self._last_excluded is None or self._last_excluded[0] is not users:
            rows, edges = self.masked.row_edges(users)
            cols = self.places.index_select(0, self.masked.cols.index_select(0, edges))
            self._last_excluded = users, Graph.from_edges(rows, cols, (len(users), len(self.order)))
        return self._last_excluded[1]

    def best(self, scorer: Scorer, k: int) -> tuple[Tensor, Tensor]:
        """[users, k] scores and items, with -inf and -1 where there are no more."""
        found = [best_items(scorer, b, k, self._excluded(b), self.order) for b in self.blocks]
        scores, ids = map(torch.cat, zip(*found, strict=True))
        return scores, self.order[ids].masked_fill_(ids < 0, -1)

    def ranked(self, scorer: Scorer) -> Tensor:
        """The items up to the largest cut-off."""
        return self.best(scorer, max(self.cutoffs))[1]

    def hits(self, ranked: Tensor) -> Tensor:
        return (edge_places(self.held_out, self.users[:, None], ranked) >= 0) & (ranked >= 0)

    def __call__(self, scorer: Scorer) -> dict[str, Tensor]:
        """Each metric, for each of `self.users`."""
        return self.metrics(self.hits(self.ranked(scorer)))

    def metrics(self, hits: Tensor) -> dict[str, Tensor]:
        """The same from whether each place of their lists holds a held-out item."""
        hits, relevant = hits.double(), self.held_out.degrees()[self.users]
        gains = discounts(torch.arange(max(self.cutoffs), device=hits.device))
        metrics = {}
        for k in self.cutoffs:
            found, ideal = hits[:, :k], gains.cumsum(0)[relevant.clamp(max=k) - 1]
            metrics[f"recall@{k}"] = found.sum(dim=1) / relevant
            metrics[f"ndcg@{k}"] = found @ gains[: found.shape[1]] / ideal
        return metrics
