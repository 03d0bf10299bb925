"""The walk's settings and the blend's weights, chosen on a sample of validation's users."""

import dataclasses
from collections.abc import Callable

from disen_ops.common.climbing import Candidates, Settings, climb
from disen_ops.data.problem import Problem
from disen_ops.data.split import active_users
from disen_ops.data.timeline import HALF_LIVES
from disen_ops.evaluation.fitting import CANDIDATES, fit_weights
from disen_ops.evaluation.protocols import Judge, some_users
from disen_ops.evaluation.rating import Rating, Shortlist
from disen_ops.evaluation.statistics import FEWEST_USERS
from disen_ops.graph import Graph
from disen_ops.graph.sparse import Sparse
from disen_ops.graph.terms import Walk
from disen_ops.scoring.neighbours import Walks, neighbour_count
from disen_ops.scoring.regression import regressed, suits
from disen_ops.scoring.scorers import Scorers
from disen_ops.scoring.timed import USUAL_WEIGHTS, TimedScorers
from disen_ops.scoring.walk import WalkConfig

USUAL_SETTINGS = {"walk_weight": 9.0, "popularity_weight": 0.15, "sharpness": 1.5, "likeness": 4.0}
_USUAL_WITH_REGRESSION = {"walk_weight": 14.0, "popularity_weight": 0.0}
_WITHIN: Candidates = {
    "popularity_power": (0.0, 0.125, 0.25, 0.375, 0.5, 0.75),
    "history_power": (0.25, 0.5, 0.75, 1.0),
    "user_power": (0.0, 0.5, 1.0, 1.5),
}
_SMOOTHINGS = 0.0, 1.0, 4.0, 16.0, 64.0
_ACROSS: Candidates = {"target_smoothing": _SMOOTHINGS, "source_smoothing": _SMOOTHINGS, **_WITHIN}
_MIX: Candidates = {
    "walk_weight": (0.0, 1.0, 2.0, 3.5, 6.0, 9.0, 14.0, 22.0, 36.0, 60.0, 100.0),
    "popularity_weight": (-0.5, -0.3, -0.15, 0.0, 0.15, 0.3, 0.5, 0.75, 1.0, 1.5),
}
_FOCUS: Candidates = {
    "sharpness": (0.7, 1.0, 1.5, 2.0, 3.0),
    "likeness": (0.0, 2.0, 4.0, 8.0, 14.0),
}
_MOST_USERS, _MOST_PAIRS, _MOST_EDGES = 8192, 3 * 10**7, 300_000
_FITTED_USERS, _TIMED_SHARPNESS, _COLD_TRUST = 2048, 2.0, 0.5


def choose_blend(judge: Judge, scorers: Scorers) -> None:
    """Fills in the scorers' settings and neighbours. With too few users to tell, the usual ones."""
    problem, valid = judge.problem, judge.held_out("valid")
    if not problem.repeats:  # which keep the walk that has been chosen without them
        smoothing = 4.0 if problem.is_cold else 0.0
        walk = dataclasses.asdict(WalkConfig(0.5, 0.5, 0.25, smoothing, smoothing))
        scorers.chosen.update(walk=walk, neighbours=neighbour_count(problem), **USUAL_SETTINGS)
    if isinstance(scorers, TimedScorers):
        # Few users cross over in one window, so those known in both domains are used too.
        judge = Judge(dataclasses.replace(problem, warm=True), judge.seed)
        sample = some_users(judge.held_out("valid"), _FITTED_USERS, judge.seed)
        _fit(judge, scorers.only_for(sample.degrees() > 0), sample)
    elif active_users(valid) >= FEWEST_USERS:
        _search(judge, scorers, some_users(valid, _searched_users(problem), judge.seed))


def _searched_users(problem: Problem) -> int:
    """Fewer where each costs more: with many items to rank, or with a long history to walk."""
    source = problem.source
    history = source.train.total_edges / source.axis.length(len(source.user_ids))
    by_items = max(_MOST_PAIRS // len(problem.split.item_ids), _MOST_USERS // 2)
    by_history = max(int(_MOST_EDGES / history), _MOST_USERS // 4)
    return min(by_items, by_history, _MOST_USERS)


def _fit(judge: Judge, scorers: TimedScorers, sample: Graph) -> None:
    chosen = scorers.chosen
    if not scorers.problem.repeats:
        chosen.update(sharpness=_TIMED_SHARPNESS, weights=USUAL_WEIGHTS)
    if active_users(sample) < FEWEST_USERS:
        return
    fit_weights(scorers, judge.all_items(sample, "valid", [CANDIDATES]))
    if scorers.problem.is_cold:  # the model and the walk have seen the warm users in this domain
        weights = chosen["weights"]
        chosen["weights"] = weights | {n: [_COLD_TRUST * weights[n][0]] for n in ("model", "walk")}
    if not scorers.timeline.is_by_date:  # then validation cannot tell how fast things fade
        return
    rate = judge.rating(sample)
    baseline = "buy_again" if scorers.problem.repeats else "recent_popularity"

    def rated(half_life: float) -> float:
        chosen[f"{baseline}_half_life"] = half_life
        return rate(scorers.build(baseline))

    chosen[f"{baseline}_half_life"] = max(HALF_LIVES[:-1], key=rated)


def _search(judge: Judge, scorers: Scorers, sample: Graph) -> None:
    problem, chosen, rate = judge.problem, scorers.chosen, judge.rating(sample)
    users, walks = sample.degrees().nonzero()[:, 0], Walks(problem, chosen["neighbours"])

    def alone(settings: Settings) -> float:
        return rate(scorers.walk_alone(Walk(*walks.of_users(WalkConfig(**settings), users))))

    chosen["walk"] = climb(chosen["walk"], [_ACROSS if problem.is_cold else _WITHIN], alone)
    scorers.neighbours = walks.neighbours(WalkConfig(**chosen["walk"]))
    focus = scorers.focus()
    focused = _Blends(scorers, rate, lambda each: focus(each["sharpness"], each["likeness"]))
    heard = _MIX | {"walk_weight": _MIX["walk_weight"][2:]}  # a silent walk cannot be focused
    settings = climb(USUAL_SETTINGS, [heard], focused)
    if suits(problem):
        neighbours = regressed(walks)
        regression = _Blends(scorers, rate, lambda _: neighbours)
        weights = climb(_USUAL_WITH_REGRESSION, [_MIX], regression)
        if regression(weights) > focused(settings):
            chosen.update(weights, regression=True)
            scorers.focused = neighbours
            return
    chosen.update(climb(settings, [_FOCUS, _MIX], focused))
    scorers.focused = focus.served(chosen["sharpness"], chosen["likeness"])


class _Blends:
    """Rates the blend under any settings. All items are ranked only for new neighbours."""

    def __init__(
        self, scorers: Scorers, rating: Rating, neighbours: Callable[[Settings], Sparse]
    ) -> None:
        self.scorers, self.rating, self.neighbours = scorers, rating, neighbours
        self.model = scorers.standardised(scorers.tables.factors()[0])
        self.histories = Sparse.pattern(scorers.histories).to(scorers.problem.device)
        self.shortlists: dict[tuple[float, ...], Shortlist] = {}

    def __call__(self, settings: Settings) -> float:
        walk_weight, popularity_weight = (settings[name] for name in _MIX)
        key = tuple(value for name, value in settings.items() if name not in _MIX)
        if key not in self.shortlists:
            walk = Walk(self.histories, self.neighbours(settings), walk_weight)
            blend = self.scorers.blend(self.model, walk, popularity_weight)
            self.shortlists[key] = Shortlist(self.rating, blend)
        bias = self.scorers.popularity_bias(popularity_weight)
        return self.shortlists[key].rated(walk_weight, bias)
