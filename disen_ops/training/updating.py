"""A run learns a batch of new events."""

import dataclasses
import warnings
from typing import Any

from disen_ops.common.errors import Notice, Option, RunError
from disen_ops.data.problem import problems_of
from disen_ops.data.updates import with_batch
from disen_ops.evaluation.drift import on_new_events
from disen_ops.training.finishing import interactions, learn
from disen_ops.training.run import AnyRun


def updated(run: AnyRun, events: Any, side: int | None, options: dict[str, Any]) -> AnyRun:
    """A copy of the run that has learned the events too. `side` is the place of their domain."""
    if not run.metrics:
        raise RunError(
            "an unfinished run cannot be updated; finish it with ", Option("resume", True)
        )
    record = run.metrics["learned"]
    data, added = with_batch(run.learned, events, run.description["data_options"], options, side)
    successor = dataclasses.replace(run, path=None, data_or_reader=run.data)
    if not added["interactions"] and not added["rejected"]:
        reasons = ", ".join(f"{why}: {count:,}" for why, count in added["dropped"].items())
        said = "no row of these events counts, so nothing is learned"
        warnings.warn(Notice(f"{said} (dropped, {reasons})" if reasons else said), stacklevel=3)
        return successor
    if [added["fingerprints"]] == [update["fingerprints"] for update in record["updates"][-1:]]:
        # A nightly job that is run twice must not add its weights twice.
        said = "these events are the last update's, so nothing is learned"
        warnings.warn(Notice(said), stacklevel=3)
        return successor
    grown = zip(run.scorers, problems_of(data, run.device), strict=True)
    before = [on_new_events(*each, run.description["seed"]) for each in grown]
    record = record | {"updates": [*record["updates"], {**added, "before": before}]}
    successor.metrics = run.metrics | {"learned": record}
    successor.measured_tables = run.measured_tables or run.tables
    if not added["interactions"]:  # only dislikes, which need no training
        successor.serve(data, run.model)
        return successor
    held_out = [part for part in ("valid", "test") if part in run.metrics]
    record["after_test"] = [part for part in held_out if part not in record["before_test"]]
    record["interactions"] = interactions(data)
    learn(successor, data, record["steps"])
    return successor
