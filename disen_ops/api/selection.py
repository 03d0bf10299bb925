"""Chooses, on validation alone, the walk's settings, the blend's weight and what to serve."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from disen_ops.api.target import ColdTarget, Target
from disen_ops.evaluation.scorer import USER_BATCH, Scorer
from disen_ops.graph import Graph
from disen_ops.models.baselines import Blend, WalkConfig, standardised

MAX_WALK_WORK = 1e11
"""Held-out users times training edges. Above this, evaluating the walk would take minutes."""
MAX_COLD_WALK_WORK = 1e10
"""The same across domains, where the walk has more passes and its search more settings."""
_MAX_SCORES = 2**25  # users times items that a search holds in memory

_WITHIN = {
    "popularity_power": (0.0, 0.25, 0.5),
    "history_power": (0.5, 1.0),
    "user_power": (0.5, 1.0, 1.5),
}
_ACROSS = {
    "target_smoothing": (0.0, 4.0, 16.0, 64.0),
    "source_smoothing": (0.0, 4.0, 16.0, 64.0),
    **_WITHIN,
}
_BLEND_WEIGHTS = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)


@dataclasses.dataclass(frozen=True)
class _Stored:
    """Scores computed once, for sorted users."""

    users: Tensor
    table: Tensor

    def scores(self, users: Tensor) -> Tensor:
        return self.table[torch.searchsorted(self.users, users)]


def _validation_sample(target: Target) -> Graph:
    valid = target.split.valid
    users = valid.degrees().nonzero()[:, 0]
    order = torch.randperm(len(users), generator=torch.Generator().manual_seed(target.seed))
    return valid.filtered(
        torch.isin(valid.edges()[0], users[order[: max(256, _MAX_SCORES // valid.shape[1])]])
    )


def tune(target: Target, model: Scorer) -> dict[str, Any]:
    """The walk's settings and its weight in the blend; nothing where the walk is too slow."""
    held_out = int(((target.split.valid.degrees() + target.split.test.degrees()) > 0).sum())
    edges = (target.source.train.num_edges + target.domain.train.num_edges) / 2
    is_cold = isinstance(target, ColdTarget)
    if held_out * edges > (MAX_COLD_WALK_WORK if is_cold else MAX_WALK_WORK):
        return {}
    if not target.has("valid"):
        return {"walk": dataclasses.asdict(WalkConfig())}
    ranking = target.ranking_of(_validation_sample(target), "valid", target.cutoffs)

    @functools.cache
    def quality(config: WalkConfig) -> float:
        return rate(target.walk(config))

    def rate(scorer: Scorer) -> float:
        return sum(values.mean().item() for values in ranking(scorer).values())  # steadier than one

    best = WalkConfig()
    for name, values in list((_ACROSS if is_cold else _WITHIN).items()) * (2 if is_cold else 1):
        best = max((dataclasses.replace(best, **{name: value}) for value in values), key=quality)

    users = ranking.users.unique()
    batches = users.split(USER_BATCH)
    ours, walks = (
        torch.cat([standardised(s.scores(b)) for b in batches]) for s in (model, target.walk(best))
    )
    weight = max(_BLEND_WEIGHTS, key=lambda w: rate(_Stored(users, torch.lerp(ours, walks, w))))
    return {"walk": dataclasses.asdict(best), "walk_weight": weight}


def contenders(
    target: Target, model: Scorer, tuned: dict[str, Any], histories: Graph | None = None
) -> dict[str, Scorer]:
    """Everything that can score a target's users, or else new users' `histories`."""
    scorers = {"model": model, **target.popularities()}
    if "walk" in tuned:
        scorers["walk"] = walk = target.walk(WalkConfig(**tuned["walk"]), histories)
        if "walk_weight" in tuned:
            scorers["blend"] = Blend(model.scores, walk.scores, tuned["walk_weight"])
    return scorers
