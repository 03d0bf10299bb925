"""From a trained model to a run that serves: choose, read the test, then learn from everything."""

import dataclasses
import warnings
from collections import Counter
from typing import Any

import torch

from disen_ops.data.problem import Data, domains_of, problems_of
from disen_ops.data.split import Split
from disen_ops.evaluation.comparison import Scored, gathered, scored, validated
from disen_ops.evaluation.protocols import held_out_parts
from disen_ops.learned import Learned, Side, checked_tables
from disen_ops.models import Model
from disen_ops.models.naming import short
from disen_ops.nn import GraphHolder
from disen_ops.recommender import Recommender
from disen_ops.training import growing
from disen_ops.training.continuing import continued
from disen_ops.training.job import Trained
from disen_ops.training.plan import Plan
from disen_ops.training.store import RunError
from disen_ops.training.trainer import Trainer


def _interactions(data: Data) -> int:
    return sum(domain.train.num_edges for domain in domains_of(data))


def _having_learned(run: Recommender, data: Data, steps: int) -> tuple[Learned, Model]:
    model = continued(run.model, run.served.data, data, run.description["seed"], steps)
    return Learned.of(data, model, run.metrics["selection"], run.name, run.device), model


def _release_graphs(run: Recommender) -> None:
    """Of a run whose model is about to be succeeded. Two sets of graphs would be the job's peak."""
    vars(run).pop("judges", None)
    for module in run.model.modules():
        if isinstance(module, GraphHolder):
            del module.graph


@torch.no_grad()
def _validated(
    plan: Plan, model: Model, device: torch.device, *, compare: bool
) -> tuple[Learned, dict[str, list[Scored]]]:
    problems, name = problems_of(plan.data, device), short(plan.description["model"])
    has_valid = "valid" in held_out_parts(problems)
    found = [
        validated(problem, tables, plan.seed, baselines=compare, has_valid=has_valid)
        for problem, tables in zip(problems, checked_tables(model, problems), strict=True)
    ]
    learned = Learned(plan.data, [Side(scorers, name) for scorers, _ in found])
    return learned, {"valid": [figures for _, figures in found]} if has_valid else {}


def finished(
    plan: Plan, trained: Trained, device: torch.device, *, compare: bool, refit: bool | None
) -> Recommender:
    """Validation makes every choice, and the test is read after them and before it is learned."""
    data, (model, history, best_epoch, steps) = plan.data, trained
    learned, parts = _validated(plan, model, device, compare=compare)
    selection = [side.scorers.chosen for side in learned.sides]
    run = Recommender(plan.description, history, {"selection": selection}, learned, model, data)
    run.model_class = type(model)
    del learned, model

    has_test, before_test = "test" in held_out_parts(run.problems), []
    if refit is not False and has_test and growing.has_borrowed_validation(data):
        _release_graphs(run)
        served, model = _having_learned(run, growing.pooled(data, before_test := ["valid"]), steps)
        run = dataclasses.replace(run, served=served, _model=model)
    if has_test:
        pairs = list(zip(run.judges, run.served.sides, strict=True))
        parts = {
            "test": [scored(j, s.scorers, "test", baselines=compare) for j, s in pairs]
        } | parts
        for chosen, judge in zip(selection, run.judges, strict=True):
            chosen["test_users"] = int(judge.problem.split.test.degrees().count_nonzero())

    after_test = []
    if growing.is_own_split(data) or not has_test if refit is None else refit:
        domains = domains_of(run.served.data)
        after_test = [p for p in ("valid", "test") if any(d.part(p).num_edges for d in domains)]
    if after_test:
        _release_graphs(run)
        served, model = _having_learned(run, growing.pooled(run.served.data), steps)
        run = run.succeeded_by(served, model, {})
    run.metrics = gathered(selection, parts) | {
        "data": plan.description["data"],
        "best_epoch": best_epoch,
        "learned": {
            "steps": steps,
            "before_test": before_test,
            "after_test": after_test,
            "interactions": _interactions(run.served.data),
            "updates": [],
        },
    }
    return run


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
