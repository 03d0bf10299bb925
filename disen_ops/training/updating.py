"""A run learns a batch of new events."""

import dataclasses
import warnings
from collections import Counter
from typing import Any

import torch

from disen_ops.common.errors import Notice, Option, RunError, UsageError
from disen_ops.data import growing
from disen_ops.data.problem import domains_of
from disen_ops.data.split import Split
from disen_ops.training.finishing import interactions, learn
from disen_ops.training.run import AnyRun, Run


def _by_domain(
    run: Run, events: Any, side: int | None, options: dict[str, Any]
) -> list[Split | None]:
    domains, sources = domains_of(run.learned), events if isinstance(events, tuple) else (events,)
    if len(sources) not in (1, len(domains)) or (sources[1:] and side is not None):
        raise ValueError("give one source of events, or one for each of a run's two domains")
    read = [growing.read_events(each, run.description["data_options"], options) for each in sources]
    if len(read) == len(domains):
        return [*read]
    if side is None:
        known = [len(set(read[0].item_ids) & set(each.item_ids)) for each in domains]
        if min(known) * 2 >= max(known):
            cause = "the items do not tell whose events these are"
            raise UsageError(f"{cause}; say so with ", Option("domain"))
        side = known.index(max(known))
    return [read[0] if place == side else None for place in range(len(domains))]


def updated(run: AnyRun, events: Any, side: int | None, options: dict[str, Any]) -> AnyRun:
    """A copy of the run that has learned the events too. `side` is the place of their domain."""
    if not run.metrics:
        raise RunError(
            "an unfinished run cannot be updated; finish it with ", Option("resume", True)
        )
    old, record = run.learned, run.metrics["learned"]
    new = _by_domain(run, events, side, options)
    successor = dataclasses.replace(run, path=None, data_or_reader=run.data)
    fingerprints = [each and each.fingerprint() for each in new]
    if [fingerprints] == [update["fingerprints"] for update in record["updates"][-1:]]:
        # A nightly job that is run twice must not add its weights twice.
        said = "these events are the last update's, so nothing is learned"
        warnings.warn(Notice(said), stacklevel=3)
        return successor
    is_weighted = bool((run.description["data_options"] | options).get("weight_column"))
    data = growing.with_events(old, new, weights_add=is_weighted)
    after, before = (
        torch.tensor([d.train.shape for d in domains_of(x)]).sum(0) for x in (data, old)
    )
    update = {
        "interactions": sum(each.train.num_edges for each in new if each),
        **dict(zip(("new_users", "new_items"), (after - before).tolist(), strict=True)),
        "dropped": dict(sum((Counter(e.protocol.get("dropped")) for e in new if e), Counter())),
        "fingerprints": fingerprints,
    }
    record = record | {
        "after_test": [
            p for p in ("valid", "test") if p in run.metrics and p not in record["before_test"]
        ],
        "interactions": interactions(data),
        "updates": [*record["updates"], update],
    }
    successor.metrics = run.metrics | {"learned": record}
    successor.measured_tables = run.measured_tables or run.tables
    learn(successor, data, record["steps"])
    return successor
