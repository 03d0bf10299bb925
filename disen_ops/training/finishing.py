"""From a trained model to a run that serves: choose, read the test, then learn from everything."""

import warnings

import torch

from disen_ops.common.errors import Notice
from disen_ops.data import growing
from disen_ops.data.problem import Data, caveat_of, domains_of
from disen_ops.evaluation.comparison import gathered, tested, validated, validated_with_repeats
from disen_ops.evaluation.protocols import held_out_parts
from disen_ops.nn import GraphHolder
from disen_ops.training.continuing import continued
from disen_ops.training.run import Run


def interactions(data: Data) -> int:
    return sum(domain.train.total_edges for domain in domains_of(data))


def learn(run: Run, data: Data, steps: int) -> None:
    """Has the run go on to learn `data`, after `steps` of training."""
    run.serve(data, continued(run.model, run.learned, data, run.description["seed"], steps))


def _learn_held_out(run: Run, parts: list[str], steps: int) -> None:
    for module in run.model.modules():  # two sets of graphs would be the job's peak
        if isinstance(module, GraphHolder):
            del module.graph
    run.serve(run.learned, run.model, run.tables)  # which drops what the scorers have built
    learn(run, growing.pooled(run.learned, parts), steps)


def finish(run: Run, best_epoch: int, steps: int, *, compare: bool, refit: bool | None) -> None:
    """Validation makes every choice, and the test is read after them and before it is learned."""
    data, seed, held_out = run.data, run.description["split_seed"], held_out_parts(run.problems)
    selection = [each.chosen for each in run.scorers]
    run.metrics = {"selection": selection}
    with torch.no_grad():
        parts = {"valid": [validated(each, seed, baselines=compare) for each in run.scorers]}
        again = validated_with_repeats(run.scorers[0], seed)
    repeats = {"valid": [again]} if again else {}

    before_test = []
    is_stale = growing.has_borrowed_validation(data) or growing.is_by_date(data)
    if refit is not False and held_out == ["test", "valid"] and is_stale:
        before_test = ["valid"]
        _learn_held_out(run, before_test, steps)
    if "test" in held_out:
        parts["test"] = [tested(each, seed, baselines=compare) for each in run.scorers]
        if repeats:
            repeats["test"] = [tested(run.scorers[0].with_repeats(), seed, baselines=True)]
    if held_out and (caveat := caveat_of(data)):
        warnings.warn(Notice(caveat), stacklevel=3)

    if refit is None:
        refit = growing.is_own_split(data) or "test" not in held_out
    domains = domains_of(run.learned) if refit else ()
    after_test = [p for p in ("valid", "test") if any(d.part(p).total_edges for d in domains)]
    if after_test:
        run.measured_tables = run.tables
        _learn_held_out(run, after_test, steps)

    names = [problem.name for problem in run.problems]
    run.metrics = gathered(names, {part: parts[part] for part in held_out}) | {
        **({"repeats": gathered(names, repeats)} if repeats else {}),
        "selection": selection,
        "data": run.description["data"],
        "best_epoch": best_epoch,
        "learned": {
            "steps": steps,
            "before_test": before_test,
            "after_test": after_test,
            "interactions": interactions(run.learned),
            "updates": [],
        },
    }
