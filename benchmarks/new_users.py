"""How well someone new is served from a list of items, with no retraining.

The users are taken out of the training data altogether, and then scored from their histories.
"""

import dataclasses

import torch

import disen_ops
from disen_ops.data.loading import load_domains, load_split
from disen_ops.data.problem import Problem
from disen_ops.data.split import CrossSplit
from disen_ops.evaluation.protocols import judge_of


def _of(graph, users, keep=True):
    return graph.filtered(torch.isin(graph.edges()[0], users) == keep)


def _judged(run, side, histories, problem):
    scorers, judge = run.scorers[side], judge_of(problem, 0)
    return {
        name: judge(scorers.for_new(name, histories), "test")[0][judge.criterion]
        for name in scorers.names
    }


def one_domain(source):
    """A tenth of the users."""
    data, cpu = load_split(source), torch.device("cpu")
    new = torch.randperm(len(data.user_ids), generator=torch.Generator().manual_seed(0))[::10]
    rest = {part: _of(data.part(part), new, keep=False) for part in ("train", "valid", "test")}
    run, theirs = (
        disen_ops.fit(dataclasses.replace(data, **rest)),
        dataclasses.replace(data, test=_of(data.test, new)),
    )
    return {data.name: _judged(run, 0, data.train, Problem(theirs, data, data, cpu))}


def two_domains(source):
    """Half of the cold users, taken out of the other domain too."""
    data, cpu = load_domains(source), torch.device("cpu")
    new = torch.cat(
        [domain.test.degrees().nonzero()[::2, 0] for domain in data.domains]
    )  # shared ids
    parts = "train", "valid", "test"
    rest = [
        dataclasses.replace(d, **{p: _of(d.part(p), new, keep=False) for p in parts})
        for d in data.domains
    ]
    run, found = disen_ops.fit(CrossSplit(tuple(rest), data.shared)), {}
    for side, domain in enumerate(data.domains):
        direction, other = data.direction(side), data.domains[1 - side]
        theirs = dataclasses.replace(direction, test=_of(direction.test, new))
        found[domain.name] = _judged(run, side, other.train, Problem(theirs, other, domain, cpu))
    return found
