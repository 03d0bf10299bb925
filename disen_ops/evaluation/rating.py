"""One number for a scorer, by which a search compares settings."""

import dataclasses

import torch
from torch import Tensor

from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.graph.sparse import Sparse
from disen_ops.ops.edges import entry_dots
from disen_ops.scoring.mixture import Mixture
from disen_ops.scoring.scorer import Scorer

_SHORTLIST = 2.5  # times the largest cut-off


@dataclasses.dataclass(frozen=True)
class Rating:
    """The sum of a ranking's metrics, which is steadier than any one of them."""

    ranking: AllItemRanking
    user_weight: Tensor | float = 1.0

    def __call__(self, scorer: Scorer) -> float:
        return self.of_hits(self.ranking.hits(self.ranking.ranked(scorer)))

    def of_hits(self, hits: Tensor) -> float:
        by_user = torch.stack([*self.ranking.metrics(hits).values()]).sum(dim=0)
        return self.ranking.axis.team.sum((by_user * self.user_weight).sum().item())


class Shortlist:
    """Each user's best items under a blend, among which nearby blends are rated at little cost."""

    def __init__(self, rating: Rating, blend: Mixture) -> None:
        assert blend.walk is not None
        self.rating, ranking = rating, rating.ranking
        self.depth, users = max(ranking.cutoffs), ranking.users
        scores, items = ranking.best(blend, min(int(_SHORTLIST * self.depth), len(blend.bias)))
        self.rows, self.places = ranking.hits(items).nonzero().unbind(1)
        is_absent, self.items = items < 0, items.clamp(min=0)
        offsets = torch.arange(len(users) + 1, device=users.device) * items.shape[1]
        pairs = Sparse(offsets, self.items.flatten().int(), None, len(blend.bias))
        queries = blend.queries[users] * blend.scale[users, None]
        model = entry_dots(pairs, queries, blend.table.vectors).view_as(scores)
        walk = (scores - model - blend.bias[self.items]) / blend.walk.weight
        self.model = model.masked_fill_(is_absent, -torch.inf)
        self.walk = walk.masked_fill_(is_absent, 0)

    def rated(self, walk_weight: float, bias: Tensor) -> float:
        """The rating of the same blend with another weight of the walk, and another bias."""
        scores = self.model.add(self.walk, alpha=walk_weight).add_(bias.take(self.items))
        # Only the held-out items' places matter, and counting is quicker than sorting.
        rivals, own = scores[self.rows], scores[self.rows, self.places, None]
        is_earlier = torch.arange(scores.shape[1], device=scores.device) < self.places[:, None]
        places = ((rivals > own) | ((rivals == own) & is_earlier)).sum(dim=1)
        hits = torch.zeros_like(scores, dtype=torch.bool)
        hits[self.rows, places] = True
        return self.rating.of_hits(hits[:, : self.depth])
