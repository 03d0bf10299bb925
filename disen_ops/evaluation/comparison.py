"""The model beside the baselines. Validation alone chooses their settings, and what to serve."""

from typing import Any

from disen_ops.data.split import active_users
from disen_ops.evaluation.blending import choose_blend
from disen_ops.evaluation.protocols import ENOUGH_USERS, Judge, by_domain, held_out_parts, judge_of
from disen_ops.evaluation.statistics import FEWEST_USERS
from disen_ops.scoring.scorers import PERSONAL, Scorers
from disen_ops.scoring.timed import USUAL_REPEAT_WEIGHTS, TimedScorers

Scored = dict[str, tuple[dict[str, float], dict[str, Any]]]
"""For each scorer: its metrics on one part of one problem, and their intervals."""
_COMMON = 0.02  # of what known users had next
_LUCK = 4.0
"""Over the root of the users: a lead that seldom lasts, as a timed blend holds its rivals."""


def judge_for(scorers: Scorers, seed: int) -> Judge:
    """The judge of the reported figures: of the same sample of users each time, if of a sample."""
    samples = (scorers.chosen.get(name, 0) for name in ("judged_users", "judged_valid_users"))
    return judge_of(scorers.problem, seed, *samples)


def _scored(judge: Judge, scorers: Scorers, part: str, *, baselines: bool) -> Scored:
    """The figures of the model, and of the `baselines`. It records how many users they are of."""
    scorers.chosen[f"{part}_users"] = active_users(judge.held_out(part))
    names = scorers.names if baselines else ["model"]
    return {name: judge(scorers[name], part) for name in names}


def validated(scorers: Scorers, seed: int, *, baselines: bool) -> Scored:
    """Makes every choice in `scorers.chosen`, and gives the figures on validation."""
    problem, chosen = scorers.problem, scorers.chosen
    whole = judge_of(problem, seed)
    if most := whole.sample_size():
        chosen["judged_users"] = most
    if active_users(whole.held_out("valid")) > 2 * ENOUGH_USERS and held_out_parts([problem])[1:]:
        chosen["judged_valid_users"] = ENOUGH_USERS  # the figures that count are the test's
    if baselines:
        choose_blend(whole, scorers)
    if not whole.held_out("valid").total_edges:
        return {}
    judge = judge_for(scorers, seed)
    figures = _scored(judge, scorers, "valid", baselines=baselines)
    if baselines and chosen["valid_users"] < FEWEST_USERS:
        chosen["serves"] = "blend"
    elif baselines:  # a tie goes to the first
        scores = {name: figures[name][0][judge.criterion] for name in [*PERSONAL, *figures]}
        if isinstance(scorers, TimedScorers):
            scores["blend"] *= 1 + _LUCK / chosen["valid_users"] ** 0.5
        chosen["serves"] = max(scores, key=scores.__getitem__)
    return figures


def validated_with_repeats(scorers: Scorers, seed: int) -> Scored:
    """The same for lists with a user's own items. There are figures only if repeats are common."""
    if not isinstance(scorers, TimedScorers) or scorers.problem.is_cold or not scorers.has_walk:
        return {}
    chosen = scorers.chosen["repeats"] = {"serves": "blend", "weights": USUAL_REPEAT_WEIGHTS}
    again = scorers.with_repeats()
    new, whole = (each.problem.judged("valid").total_edges for each in (scorers, again))
    chosen["share"] = share = 1 - new / whole if whole else 0.0
    if share >= _COMMON:
        return validated(again, seed, baselines=True)
    choose_blend(judge_of(again.problem, seed), again)
    return {}


def tested(scorers: Scorers, seed: int, *, baselines: bool) -> Scored:
    judge = judge_for(scorers, seed)
    return _scored(judge, scorers, "test", baselines=baselines)


def gathered(domains: list[str], parts: dict[str, list[Scored]]) -> dict[str, Any]:
    """The figures of metrics.json, from each part's for each problem."""
    sections = dict[str, Any]()
    for part, results in parts.items():
        for name in results[0]:
            section = sections.setdefault(name, {})
            section[part] = by_domain(domains, [each[name][0] for each in results])
            if part == "test":
                section["test_intervals"] = by_domain(domains, [each[name][1] for each in results])
    own, blend = sections.pop("model", {}), sections.pop("blend", None)
    return {**own, "baselines": sections, **({"blend": blend} if blend else {})}


def with_repeats(metrics: dict[str, Any]) -> dict[str, Any] | None:
    """metrics.json as it is for lists with a user's own items, if those were compared."""
    if "repeats" not in metrics:
        return None
    return dict(metrics["repeats"], selection=[c | c["repeats"] for c in metrics["selection"]])


def section_of(metrics: dict[str, Any], name: str) -> dict[str, Any]:
    """A scorer's part of metrics.json; empty if it was not compared."""
    found = metrics if name == "model" else (metrics["baselines"] | metrics).get(name, {})
    return dict(found)


def tabulated(model: str, metrics: dict[str, Any]) -> list[tuple[str, dict[str, dict[str, float]]]]:
    """For each domain of metrics.json: the part shown (test, if any), and figures by method."""
    part = next((part for part in ("test", "valid") if part in metrics), "")
    methods = {
        **metrics["baselines"],
        model: metrics,
        **({"blend": metrics["blend"]} if "blend" in metrics else {}),
    }
    domains = [chosen["domain"] for chosen in metrics["selection"]]
    if not part:
        return [("", {})] * len(domains)
    if not domains[1:]:
        return [(part, {name: each[part] for name, each in methods.items()})]
    return [(part, {name: each[part][d] for name, each in methods.items()}) for d in domains]
