"""Everything that can score a problem's users."""

from typing import Any

from disen_ops.data.problem import Problem
from disen_ops.data.split import Split
from disen_ops.graph import Graph
from disen_ops.scoring.blend import Blend
from disen_ops.scoring.popularity import Popularity
from disen_ops.scoring.scorer import Scorer
from disen_ops.scoring.walk import RandomWalk, WalkConfig


def popularity(problem: Problem, among: Split) -> Popularity:
    users = max(len(problem.split.user_ids), len(problem.domain.user_ids)) + 1
    return Popularity(among.train.to(problem.device), users)


def contenders(
    problem: Problem, model: Scorer, tuned: dict[str, Any], histories: Graph | None = None
) -> dict[str, Scorer]:
    """By name, with the settings that validation chose. `histories` are those of new users."""
    scorers = {"model": model, "popularity": popularity(problem, problem.domain)}
    if problem.is_cold:
        scorers["overlap_popularity"] = popularity(problem, problem.split)
    if "walk" in tuned:
        scorers["walk"] = walk = RandomWalk.on(problem, WalkConfig(**tuned["walk"]), histories)
        if "walk_weight" in tuned:
            scorers["blend"] = Blend(model.scores, walk.scores, tuned["walk_weight"])
    return scorers
