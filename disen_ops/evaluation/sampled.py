"""Hit rate and NDCG among sampled negatives, as in DisCo's paper."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from disen_ops.evaluation.ranking import discounts
from disen_ops.graph import Graph
from disen_ops.graph.axes import WHOLE
from disen_ops.graph.share import moved
from disen_ops.scoring.scorer import Scorer, user_batch

KEPT_ROWS = 2**16
"""Negatives take 4 KB a row. Above this many rows, they are drawn again for each ranking."""


class SampledRanking:
    """Ranks each held-out item among distinct negatives that its user has not in `held_out`.

    The negatives, and the order among equal scores, are fixed by the seed. A rank draws for every
    rank's rows, so as to get one process's, and ranks its own.
    """

    def __init__(
        self, held_out: Graph, seed: int, cutoffs: Sequence[int] = (10,), negatives: int = 999
    ) -> None:
        self.cutoffs, self.seed, self.count = cutoffs, seed, negatives
        self.users, self.items = held_out.edges()
        self.block = 4 * user_batch(max(held_out.shape[1], negatives), held_out.device)
        self.axis, self.held_out = held_out.axes[0], moved(held_out.to("cpu"), WHOLE)
        self._is_own = self.axis.numbers(self.held_out.edges()[0]) >= 0
        self._sizes = [int(block.sum()) for block in self._is_own.split(self.block)]
        self._kept = list(self.draws()) if self.held_out.num_edges <= KEPT_ROWS else None

    def draws(self) -> Iterator[Tensor]:
        """Each block's negatives, with -1 where a user has too few; and then each row's luck."""
        random, items = np.random.default_rng(self.seed), self.held_out.shape[1]
        offsets, cols = self.held_out.offsets.numpy(), self.held_out.cols.numpy()
        everyone, device = self.held_out.edges()[0], self.users.device
        for users, is_own in zip(
            everyone.split(self.block), self._is_own.split(self.block), strict=True
        ):
            picks = np.full((len(users), self.count), -1, np.int32)
            for row, user in zip(picks, users.tolist(), strict=True):
                had = cols[offsets[user] : offsets[user + 1]]
                unseen = items - len(had)
                nth = random.choice(unseen, min(unseen, self.count), replace=False, shuffle=False)
                # The n-th unseen item is n, plus the user's own items that come before it.
                row[:unseen] = nth + (had - np.arange(len(had))).searchsorted(nth, "right")
            yield torch.from_numpy(picks[is_own.numpy()]).to(device)
        yield torch.from_numpy(random.random(len(everyone)))[self._is_own].to(device)

    @torch.no_grad()
    def __call__(self, scorer: Scorer) -> dict[str, Tensor]:
        """Each metric, for each held-out interaction."""
        counts, draws = [], iter(self._kept or self.draws())
        for users, items in zip(
            self.users.split(self._sizes), self.items.split(self._sizes), strict=True
        ):
            distinct, row = users.unique_consecutive(return_inverse=True)
            scores, negatives = scorer.scores(distinct), next(draws)
            own, others = scores[row, items][:, None], scores[row[:, None], negatives]
            rivals = torch.stack([~(others <= own), others == own])  # a NaN loses
            counts.append((rivals & (negatives >= 0)).sum(dim=2))
        ahead, level = torch.cat(counts, dim=1)
        place = ahead + (next(draws) * (level + 1)).long()
        metrics = {}
        for k in self.cutoffs:
            metrics[f"hr@{k}"] = (place < k).double()
            metrics[f"ndcg@{k}"] = (place < k) * discounts(place)
        return metrics
