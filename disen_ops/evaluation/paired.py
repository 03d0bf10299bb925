"""A study's statistics: each figure over the seeds, and paired tests against the first variant."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special

from disen_ops.evaluation.statistics import FEWEST_USERS

Trial = dict[str, Any]
"""What was measured of one variant with one seed: its `cost`, its figures under `domains`, and the
columns of `Breakdown.by_user` for each domain under `by_user`."""


def summarised(trials: Sequence[Trial], first: Sequence[Trial]) -> dict[str, Any]:
    """A variant's part of study.json, from its trials and the first variant's, seed by seed."""
    summary = {key: _over_seeds([trial[key] for trial in trials]) for key in ("cost", "domains")}
    if trials is first:
        return summary
    for domain, figures in summary["domains"].items():
        for metric, figure in figures["metrics"].items():
            theirs = [trial["domains"][domain]["metrics"][metric] for trial in first]
            by_seed = np.subtract(figure["values"], theirs).tolist()
            own, other = (_user_totals(each, domain, metric) for each in (trials, first))
            by_user = [own[user] - other[user] for user in own if user in other]
            figure["difference"] = statistics.fmean(by_seed)
            figure["p_seeds"] = p_value(by_seed)
            figure["p_users"] = p_value(by_user) if len(by_user) >= FEWEST_USERS else None
    return summary


def _over_seeds(values: list[Any]) -> dict[str, Any]:
    """Nested dictionaries of numbers as one, with a mean and a spread in each number's place."""
    if isinstance(values[0], dict):
        return {key: _over_seeds([each[key] for each in values]) for key in values[0]}
    spread = statistics.stdev(values) if values[1:] else None
    return {"mean": statistics.fmean(values), "sd": spread, "values": values}


def _user_totals(trials: Sequence[Trial], domain: str, metric: str) -> dict[str, float]:
    """What each user adds to a metric, as a mean over the seeds."""
    columns = [trial["by_user"][domain] for trial in trials]
    totals = np.mean([each[metric] for each in columns], axis=0) * columns[0]["weight"]
    return dict(zip(columns[0]["user"], totals.tolist(), strict=True))


def p_value(differences: Sequence[float]) -> float | None:
    """Of the two-sided paired t-test. Unlike scipy's, it takes differences that are all alike."""
    if (count := len(differences)) < 2:
        return None
    mean, error = np.mean(differences), np.std(differences, ddof=1) / math.sqrt(count)
    if not error:
        return float(mean == 0)
    return float(2 * scipy.special.stdtr(count - 1, -abs(mean) / error))
