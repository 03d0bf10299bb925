"""Hit rate and NDCG among sampled negatives, as in DisCo's paper."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from disen_ops.data.sampling import NegativeSampler
from disen_ops.evaluation.ranking import discounts
from disen_ops.evaluation.scorer import USER_BATCH, Scorer
from disen_ops.graph import Graph


class SampledRanking:
    """Ranks each held-out item among distinct negatives that its user has not in `held_out`.

    The negatives, and the order among equal scores, are fixed by the seed.
    """

    def __init__(
        self, held_out: Graph, seed: int, cutoffs: Sequence[int] = (10,), negatives: int = 999
    ) -> None:
        self.cutoffs = cutoffs
        self.users, self.items = held_out.edges()
        sampler, random = NegativeSampler(held_out), np.random.default_rng(seed)
        picks = np.full((len(self.users), negatives), held_out.shape[1], np.int32)  # none: too high
        for row, unseen in zip(picks, sampler.unseen[self.users].tolist(), strict=True):
            row[:unseen] = random.choice(
                unseen, min(unseen, negatives), replace=False, shuffle=False
            )
        parts = zip(self.users.split(1024), torch.from_numpy(picks).split(1024), strict=True)
        self.negatives = torch.cat(
            [sampler.nth_unseen(users[:, None], n.to(users)).int() for users, n in parts]
        )
        self.luck = torch.from_numpy(random.random(len(self.users))).to(held_out.device)

    @torch.no_grad()
    def __call__(self, scorer: Scorer) -> dict[str, Tensor]:
        """Each metric, for each held-out interaction."""
        places = []
        columns = self.users, self.items, self.negatives, self.luck
        for users, items, negatives, luck in zip(
            *(c.split(4 * USER_BATCH) for c in columns), strict=True
        ):
            distinct, row = users.unique_consecutive(return_inverse=True)
            scores = scorer.scores(distinct)
            own, others = scores[row, items][:, None], scores[row[:, None], negatives]
            ahead = (~(others <= own) & (negatives >= 0)).sum(dim=1)  # a NaN loses
            level = ((others == own) & (negatives >= 0)).sum(dim=1)
            places.append(ahead + (luck * (level + 1)).long())
        place = torch.cat(places)
        metrics = {}
        for k in self.cutoffs:
            metrics[f"hr@{k}"] = (place < k).double()
            metrics[f"ndcg@{k}"] = (place < k) * discounts(place)
        return metrics
