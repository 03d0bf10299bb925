"""The model beside the baselines. Validation alone chooses their settings, and what to serve."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from disen_ops.evaluation.protocols import Judge, by_domain, held_out_parts
from disen_ops.graph import Graph
from disen_ops.scoring.blend import standardised
from disen_ops.scoring.contenders import contenders
from disen_ops.scoring.scorer import Scorer, user_batch
from disen_ops.scoring.walk import RandomWalk, WalkConfig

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


def _validation_sample(valid: Graph, seed: int) -> Graph:
    users = valid.degrees().nonzero()[:, 0]
    order = torch.randperm(len(users), generator=torch.Generator().manual_seed(seed))
    return valid.filtered(
        torch.isin(valid.edges()[0], users[order[: max(256, _MAX_SCORES // valid.shape[1])]])
    )


def tune(judge: Judge, model: Scorer) -> dict[str, Any]:
    """The walk's settings and its weight in the blend; nothing where the walk is too slow."""
    problem, split, is_cold = judge.problem, judge.problem.split, judge.problem.is_cold
    held_out = int(((split.valid.degrees() + split.test.degrees()) > 0).sum())
    edges = (problem.source.train.num_edges + problem.domain.train.num_edges) / 2
    if held_out * edges > (MAX_COLD_WALK_WORK if is_cold else MAX_WALK_WORK):
        return {}
    if not split.valid.num_edges:
        return {"walk": dataclasses.asdict(WalkConfig())}
    ranking = judge.ranking_of(_validation_sample(split.valid, judge.seed), "valid", judge.cutoffs)

    @functools.cache
    def quality(config: WalkConfig) -> float:
        return rate(RandomWalk.on(problem, config))

    def rate(scorer: Scorer) -> float:
        return sum(values.mean().item() for values in ranking(scorer).values())  # steadier than one

    best = WalkConfig()
    for name, values in list((_ACROSS if is_cold else _WITHIN).items()) * (2 if is_cold else 1):
        best = max((dataclasses.replace(best, **{name: value}) for value in values), key=quality)

    users = ranking.users.unique()
    batches = users.split(user_batch(split.valid.shape[1], problem.device))
    ours, walks = (
        torch.cat([standardised(s.scores(b)) for b in batches])
        for s in (model, RandomWalk.on(problem, best))
    )
    weight = max(_BLEND_WEIGHTS, key=lambda w: rate(_Stored(users, torch.lerp(ours, walks, w))))
    return {"walk": dataclasses.asdict(best), "walk_weight": weight}


@torch.no_grad()
def compared(
    judges: Sequence[Judge], models: Sequence[Scorer], *, baselines: bool = True
) -> dict[str, Any]:
    """The figures of metrics.json. Those of the test are read after every choice has been made."""
    problems = [judge.problem for judge in judges]
    names, parts = [problem.name for problem in problems], held_out_parts(problems)
    results, selections = [], []
    for judge, model in zip(judges, models, strict=True):
        tuned = tune(judge, model) if baselines else {}
        scorers = contenders(judge.problem, model, tuned) if baselines else {"model": model}
        judged = {name: {part: judge(s, part) for part in parts} for name, s in scorers.items()}
        personal = [n for n in ("model", "blend", "walk") if n in judged and "valid" in parts]
        valid = {name: judged[name]["valid"][0][judge.criterion] for name in personal}
        serves = max(valid, key=valid.__getitem__, default="model")
        selections.append({"domain": judge.problem.name, "serves": serves, **tuned})
        results.append(judged)

    def section(name: str) -> dict[str, Any]:
        figures = {part: by_domain(names, [r[name][part][0] for r in results]) for part in parts}
        if "test" in parts:
            figures["test_intervals"] = by_domain(names, [r[name]["test"][1] for r in results])
        return figures

    sections = {name: section(name) for name in results[0] if all(name in r for r in results)}
    own, blend = sections.pop("model"), sections.pop("blend", None)
    return own | {
        "baselines": sections,
        **({"blend": blend} if blend else {}),
        "selection": selections,
    }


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
