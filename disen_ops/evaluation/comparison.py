"""The model beside the baselines. Validation alone chooses their settings, and what to serve."""

import dataclasses
from typing import Any

from disen_ops.data.problem import Problem
from disen_ops.data.split import union
from disen_ops.evaluation.blending import tune
from disen_ops.evaluation.protocols import Judge, by_domain, judge_of, some_users
from disen_ops.evaluation.sampled import KEPT_ROWS
from disen_ops.evaluation.statistics import FEWEST_USERS
from disen_ops.models.embeddings import Embeddings
from disen_ops.scoring.contenders import PERSONAL, Contenders

Scored = dict[str, tuple[dict[str, float], dict[str, Any]]]
"""For each scorer: its metrics on one part of one problem, and their intervals."""

MOST_PAIRS, ENOUGH_USERS = 2**32, 20_000
"""Past this many users times items, a sample of at least so many users is judged."""
_ENOUGH_COLD_USERS = 1000


def _sample_size(problem: Problem) -> int:
    """How many users to judge; 0 for all."""
    split = problem.split
    users = int((split.valid.degrees() + split.test.degrees()).count_nonzero())
    most = max(ENOUGH_USERS, MOST_PAIRS // len(split.item_ids))
    if problem.is_cold:  # each row has negatives of its own, which should be drawn only once
        rows = max(split.valid.num_edges, split.test.num_edges, 1)
        most = min(most, max(_ENOUGH_COLD_USERS, int(0.9 * KEPT_ROWS * users / rows)))
    return most if most < users else 0


def judge_for(problem: Problem, seed: int, chosen: dict[str, Any]) -> Judge:
    """The judge of a problem's figures: of the same sample of users each time, if of a sample."""
    if most := chosen.get("judged_users"):
        split = problem.split
        users = some_users(union(split.valid, split.test), most, seed).degrees() > 0
        valid, test = (
            part.filtered(users.repeat_interleave(part.degrees()))
            for part in (split.valid, split.test)
        )
        split = dataclasses.replace(split, valid=valid, test=test)
        problem = dataclasses.replace(problem, split=split)
    return judge_of(problem, seed)


def scored(judge: Judge, scorers: Contenders, part: str, *, baselines: bool) -> Scored:
    names = scorers.names if baselines else ["model"]
    return {name: judge(scorers[name], part) for name in names}


def validated(
    problem: Problem, tables: Embeddings, seed: int, *, baselines: bool, has_valid: bool
) -> tuple[Contenders, Scored]:
    """The scorers with every choice made, and their figures on validation."""
    chosen: dict[str, Any] = {"domain": problem.name, "serves": "model"}
    if most := _sample_size(problem):
        chosen["judged_users"] = most
    judge, scorers = judge_for(problem, seed, chosen), Contenders(problem, tables, chosen)
    if baselines:
        tune(judge_of(problem, seed), scorers)
    if not has_valid:
        return scorers, {}
    figures = scored(judge, scorers, "valid", baselines=baselines)
    chosen["valid_users"] = int(judge.problem.split.valid.degrees().count_nonzero())
    if baselines and chosen["valid_users"] < FEWEST_USERS:
        chosen["serves"] = "blend"
    elif baselines:  # a tie goes to the first
        chosen["serves"] = max([*PERSONAL, *figures], key=lambda n: figures[n][0][judge.criterion])
    return scorers, figures


def gathered(selection: list[dict[str, Any]], parts: dict[str, list[Scored]]) -> dict[str, Any]:
    """The figures of metrics.json, from each part's for each problem."""
    domains, sections = [chosen["domain"] for chosen in selection], dict[str, Any]()
    for part, results in parts.items():
        for name in results[0]:
            section = sections.setdefault(name, {})
            section[part] = by_domain(domains, [each[name][0] for each in results])
            if part == "test":
                section["test_intervals"] = by_domain(domains, [each[name][1] for each in results])
    own, blend = sections.pop("model", {}), sections.pop("blend", None)
    return {
        **own,
        "baselines": sections,
        **({"blend": blend} if blend else {}),
        "selection": selection,
    }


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
    return [
        (
            part,
            {
                name: m[part][domain] if domains[1:] else m[part]
                for name, m in methods.items()
                if part
            },
        )
        for domain in domains
    ]
