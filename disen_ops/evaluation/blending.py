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
from disen_ops.scoring.sparse import Sparse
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
_MIX: Ladders = {
    "walk_weight": (0.0, 1.0, 2.0, 3.5, 6.0, 9.0, 14.0, 22.0, 36.0, 60.0, 100.0),
    "popularity_weight": (-0.5, -0.3, -0.15, 0.0, 0.15, 0.3, 0.5, 0.75, 1.0, 1.5),
}
_FOCUS: Ladders = {"sharpness": (0.7, 1.0, 1.5, 2.0, 3.0), "likeness": (0.0, 2.0, 4.0, 8.0, 14.0)}
_MOST_PAIRS, _USERS = 5 * 10**7, (4096, 8192)


def climbed(
    start: Settings, stages: list[Ladders], quality: Callable[[Settings], float]
) -> Settings:
    """Moves each setting in turn along its values, for as long as that gains."""

    @functools.cache
    def rated(*values: float) -> float:
        return quality(dict(zip(start, values, strict=True)))

    best = start
    for name, values in [ladder for stage in stages for ladder in stage.items()]:
        for step in (1, -1):
            while 0 <= (place := values.index(best[name]) + step) < len(values):
                tried = best | {name: values[place]}
                if rated(*best.values()) >= rated(*tried.values()):
                    break
                best = tried
    return best


def tune(judge: Judge, scorers: Contenders) -> None:
    """Fills in the scorers' settings and neighbours. With too few users to tell, the usual ones."""
    problem, valid, chosen = judge.problem, judge.problem.split.valid, scorers.chosen
    most = min(max(_MOST_PAIRS // valid.shape[1], _USERS[0]), _USERS[1])
    sample = some_users(valid, most, judge.seed)
    users, walks = sample.degrees().nonzero()[:, 0], Walks(problem, neighbour_count(problem))
    smoothing = 4.0 * problem.is_cold
    usual = WalkConfig(0.5, 0.5, 0.25, smoothing, smoothing)
    chosen |= {"walk": dataclasses.asdict(usual), "neighbours": walks.k, **USUAL_WEIGHTS}
    if len(users) < FEWEST_USERS:
        return
    rate = _rating(judge, sample)

    def alone(settings: Settings) -> float:
        return rate(scorers.walk_alone(Walk(*walks.of_users(WalkConfig(**settings), users))))

    chosen["walk"] = climbed(chosen["walk"], [_ACROSS if problem.is_cold else _WITHIN], alone)
    scorers.neighbours = walks.neighbours(WalkConfig(**chosen["walk"]))
    focus, histories = scorers.focus(), Sparse.pattern(problem.source.train)
    model = scorers.standardised(scorers.tables.factors()[0])

    def blended(each: Settings) -> float:
        walk = Walk(histories, focus(each["sharpness"], each["likeness"]), each["walk_weight"])
        return rate(scorers.blend(model, walk, each["popularity_weight"]))

    heard = _MIX | {"walk_weight": _MIX["walk_weight"][2:]}  # a silent walk cannot be focused
    chosen |= climbed(USUAL_WEIGHTS, [heard, _FOCUS, _MIX], blended)
    scorers.focused = focus(chosen["sharpness"], chosen["likeness"])


def _rating(judge: Judge, held_out: Graph) -> Callable[[Scorer], float]:
    """The sum of several metrics, which is steadier than one."""
    problem, cutoffs = judge.problem, judge.cutoffs
    if problem.is_cold:  # the first ten among 1,000 are the first hundredth of all, without luck
        cutoffs = [min(max(10, held_out.shape[1] // share), 1000) for share in (100, 50)]
    device = problem.device
    ranking = AllItemRanking(held_out.to(device), problem.split.train.to(device), cutoffs)
    rows = ranking.held_out.degrees()[ranking.users] if problem.is_cold else 1
    return lambda scorer: sum((each * rows).sum().item() for each in ranking(scorer).values())
