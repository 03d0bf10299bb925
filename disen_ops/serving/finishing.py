"""From a trained model to a run that serves: choose, read the test, then learn from everything."""

import dataclasses

import torch

from disen_ops.data import growing
from disen_ops.data.problem import Data, domains_of, problems_of
from disen_ops.evaluation.comparison import Scored, gathered, scored, validated
from disen_ops.evaluation.protocols import held_out_parts
from disen_ops.models import Model
from disen_ops.models.naming import short
from disen_ops.nn import GraphHolder
from disen_ops.runs.job import Trained
from disen_ops.serving.learned import Learned, Side, checked_tables
from disen_ops.serving.recommender import Recommender
from disen_ops.training.continuing import continued
from disen_ops.training.plan import Plan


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
