"""A run learns a batch of new events."""

import dataclasses
import warnings
from collections import Counter
from typing import Any

import torch

from disen_ops.common.errors import RunError
from disen_ops.data import growing
from disen_ops.data.problem import domains_of
from disen_ops.data.split import Split
from disen_ops.serving.finishing import _having_learned, _interactions
from disen_ops.serving.recommender import Recommender
from disen_ops.training.trainer import Trainer


def _by_domain(
    run: Recommender, events: Any, domain: str | None, options: dict[str, Any]
) -> list[Split | None]:
    sides, sources = run.served.sides, events if isinstance(events, tuple) else (events,)
    if len(sources) not in (1, len(sides)) or (sources[1:] and domain is not None):
        raise ValueError("give one source of events, or one for each of a run's two domains")
    side = run.side(domain)
    read = [growing.read_events(each, run.description["data_options"], options) for each in sources]
    if len(read) == len(sides):
        return [*read]
    if domain is None:
        known = [sum(item in each.item_numbers for item in read[0].item_ids) for each in sides]
        if min(known) * 2 >= max(known):
            raise ValueError("the items do not tell whose events these are; say so with --domain")
        side = known.index(max(known))
    return [read[0] if place == side else None for place in range(len(sides))]


def updated(
    run: Recommender, events: Any, domain: str | None, options: dict[str, Any]
) -> Recommender:
    if not run.metrics:
        raise RunError("an unfinished run cannot be updated; finish it with --resume")
    model, old = run.model, run.served.data
    record = run.metrics.get("learned") or {  # format 1 has none
        "steps": run.metrics["best_epoch"] * len(Trainer(model, old, model.config, 0).batches),
        "before_test": [],
        "after_test": [],
        "updates": [],
    }
    new = _by_domain(run, events, domain, options)
    fingerprints = [each and each.fingerprint() for each in new]
    if [fingerprints] == [update["fingerprints"] for update in record["updates"][-1:]]:
        # A nightly job that is run twice must not add its weights twice.
        warnings.warn("these events are the last update's, so nothing is learned", stacklevel=4)
        return dataclasses.replace(run, path=None)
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
        "interactions": _interactions(data),
        "updates": [*record["updates"], update],
    }
    served, model = _having_learned(run, data, record["steps"])
    return run.succeeded_by(served, model, run.metrics | {"learned": record})
