"""The walk's settings and the blend's weights, chosen on a sample of validation's users."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from disen_ops.evaluation.protocols import Judge, some_users
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.evaluation.statistics import FEWEST_USERS
from disen_ops.graph import Graph
from disen_ops.scoring.contenders import USUAL_WEIGHTS, Contenders
from disen_ops.scoring.mixture import Walk
from disen_ops.scoring.neighbours import Walks, neighbour_count
from disen_ops.scoring.scorer import Scorer
from disen_ops.scoring.walk import WalkConfig

Settings = dict[str, Any]
Ladders = dict[str, Sequence[float]]
"""Each setting's values, in order."""

_WITHIN: Ladders = {
    "popularity_power": (0.0, 0.125, 0.25, 0.375, 0.5, 0.75),
    "history_power": (0.25, 0.5, 0.75, 1.0),
    "user_power": (0.0, 0.5, 1.0, 1.5),
}
_SMOOTHINGS = 0.0, 1.0, 4.0, 16.0, 64.0
_ACROSS: Ladders = {"target_smoothing": _SMOOTHINGS, "source_smoothing": _SMOOTHINGS, **_WITHIN}
_BLEND: Ladders = {
    "walk_weight": (0.0, 0.5, 1.0, 2.0, 4.0, 6.0, 9.0, 14.0, 24.0, 48.0),
    "popularity_weight": (-0.3, -0.15, 0.0, 0.15, 0.3, 0.5, 0.75, 1.0, 1.5),
    "walk_roots": (0, 1),
}
_MOST_PAIRS, _USERS = 2**29, (2048, 8192)


def climbed(
    start: Settings, ladders: Ladders, quality: Callable[[Settings], float], rounds: int
) -> Settings:
    """Moves each setting in turn along its values, for as long as that gains."""

    @functools.cache
    def rated(*values: float) -> float:
        return quality(dict(zip(start, values, strict=True)))

    best = start
    for name, values in [*ladders.items()] * rounds:
        for step in (1, -1):
            while 0 <= (place := values.index(best[name]) + step) < len(values):
                if rated(*(tried := best | {name: values[place]}).values()) <= rated(
                    *best.values()
                ):
                    break
                best = tried
    return best


def tuned(judge: Judge, scorers: Contenders) -> tuple[Settings, Walks]:
    """What `Contenders` reads of a selection. With too few users to tell, the usual settings."""
    problem, valid = judge.problem, judge.problem.split.valid
    walks = Walks(problem, neighbour_count(problem))
    ladders = _ACROSS if problem.is_cold else _WITHIN
    smoothing = 4.0 * problem.is_cold
    config = dataclasses.asdict(WalkConfig(source_smoothing=smoothing, target_smoothing=smoothing))
    weights = USUAL_WEIGHTS
    most = min(max(_MOST_PAIRS // valid.shape[1], _USERS[0]), _USERS[1])
    sample = some_users(valid, most, judge.seed)
    if len(users := sample.degrees().nonzero()[:, 0]) >= FEWEST_USERS:
        rate = _rating(judge, sample)

        def walk_of(settings: Settings) -> Walk:
            return Walk(*walks.of_users(WalkConfig(**settings), users))

        config = climbed(config, ladders, lambda s: rate(scorers.walk_alone(walk_of(s))), 1)
        model, walk = scorers.standardised(scorers.tables.factors()[0]), walk_of(config)
        weights = climbed(weights, _BLEND, lambda each: rate(scorers.blend(model, walk, each)), 2)
    return {"walk": config, "neighbours": walks.k, **weights}, walks


def _rating(judge: Judge, held_out: Graph) -> Callable[[Scorer], float]:
    """The sum of several metrics, which is steadier than one."""
    problem, cutoffs = judge.problem, judge.cutoffs
    if problem.is_cold:  # the first ten among 1,000 are the first hundredth of all, without luck
        cutoffs = [min(max(10, held_out.shape[1] // share), 1000) for share in (100, 50)]
    device = problem.device
    ranking = AllItemRanking(held_out.to(device), problem.split.train.to(device), cutoffs)
    rows = ranking.held_out.degrees()[ranking.users] if problem.is_cold else 1
    return lambda scorer: sum((each * rows).sum().item() for each in ranking(scorer).values())
