"""The weights of a timed blend: one convex fit of a softmax to what validation's users did next."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops.common.team import ALONE, Team
from disen_ops.data.timeline import HALF_LIVES
from disen_ops.evaluation.ranking import AllItemRanking, edge_places
from disen_ops.scoring.mixture import walk_scores
from disen_ops.scoring.scorer import user_batch
from disen_ops.scoring.timed import TimedScorers, Weights, popularity_terms

CANDIDATES = 400
"""A user's best items under the usual weights, among which the softmax is taken at first."""
_LISTED, _MOST_ROUNDS, _FEW_OUTSIDERS = 40, 6, 0.02
_DEAD_AGES = 2.0, 4.0, 8.0, 16.0, 32.0  # in windows
_PULL = 0.1  # toward the usual weights, in users' worth
_MOST_STEPS, _TOLERANCE = 20, 1e-5


def fit_weights(scorers: TimedScorers, ranking: AllItemRanking) -> None:
    """Chooses them for the users and held-out items of a ranking of `CANDIDATES`.

    Weights that suit the candidates can favour items unlike any of them, such as those that nobody
    has had of late. So the items that they list become candidates too, until few of them are new.
    """
    usual: Weights = scorers.chosen["weights"]
    candidates, team = ranking.ranked(scorers.build("blend")), ranking.axis.team
    for _ in range(_MOST_ROUNDS):
        scorers.chosen["weights"] = _fitted_among(candidates, scorers, ranking, usual)
        listed = ranking.best(scorers.build("blend"), _LISTED)[1]
        is_outsider = (listed[:, :, None] != candidates[:, None]).all(dim=2) & (listed >= 0)
        if team.count(is_outsider) <= _FEW_OUTSIDERS * team.count(listed >= 0):
            break
        candidates = torch.cat([candidates, listed.where(is_outsider, -1)], dim=1)


def _fitted_among(
    candidates: Tensor, scorers: TimedScorers, ranking: AllItemRanking, usual: Weights
) -> Weights:
    hits = ranking.hits(candidates)
    is_useful = hits.any(dim=1)
    users, candidates, hits = ranking.users[is_useful], candidates[is_useful], hits[is_useful]
    if not (team := ranking.axis.team).sum(len(users)):
        return usual
    # Where everything sells steadily, the data cannot tell what a dead item is worth. So each
    # user's first candidate comes once more, as if nobody had had it for long, and is no hit.
    candidates, hits = torch.cat([candidates, candidates[:, :1]], dim=1), F.pad(hits, (0, 1))
    terms = _terms(scorers, users, candidates.clamp(min=0))
    terms["popularity"][:, -1] = _as_if_dead(scorers, candidates[:, -1])
    targets = hits / ranking.held_out.degrees()[users, None]  # as recall counts them
    while True:
        start = targets.new_tensor([weight for name in terms for weight in usual[name]])
        columns = torch.cat([*terms.values()], dim=2)
        found = _softmax_fit(columns, candidates < 0, targets, start, team)
        parts = found.split([len(usual[name]) for name in terms])
        weights = {name: part.tolist() for name, part in zip(terms, parts, strict=True)}
        # A taste never speaks against an item, so such a term is noise, and is left out.
        if not (negative := [n for n in ("model", "walk") if weights.get(n, [0])[0] < 0]):
            return {"model": [0.0], "walk": [0.0]} | weights
        del terms[negative[-1]]


def _as_if_dead(scorers: TimedScorers, items: Tensor) -> Tensor:
    """Their popularity terms after a long time with no event, which differs among them."""
    popularity = scorers.popularity[items]
    ages = popularity.new_tensor(_DEAD_AGES)[items % len(_DEAD_AGES), None]
    halvings = ages / popularity.new_tensor(HALF_LIVES)
    return popularity_terms(popularity * 0.5**halvings)  # on a GPU, exp2 is compiled on first use


def _terms(scorers: TimedScorers, users: Tensor, candidates: Tensor) -> dict[str, Tensor]:
    """[users, candidates, columns], under the names of their weights."""
    model = scorers.standardised(scorers.tables.factors()[0])
    walk = scorers.walk_from(scorers.histories, "blend")
    walk = dataclasses.replace(walk, weight=1.0, root=True)
    size, by_model, by_walk = user_batch(len(model.bias), users.device), [], []
    for some, items in zip(users.split(size), candidates.split(size), strict=True):
        by_model.append(model.scores(some).gather(1, items))
        by_walk.append(walk_scores(walk, some).gather(1, items))
    terms = {
        "model": torch.cat(by_model)[..., None],
        "walk": torch.cat(by_walk)[..., None],
        "popularity": scorers.item_terms[candidates],
    }
    if scorers.problem.repeats:
        own, columns = scorers.own_terms(scorers.timeline)
        edges = edge_places(own, users[:, None], candidates)
        terms["own"] = columns[edges] * (edges >= 0)[..., None]
    return terms


def _softmax_fit(
    terms: Tensor, is_absent: Tensor, targets: Tensor, start: Tensor, team: Team = ALONE
) -> Tensor:
    """Newton's method on the cross-entropy of `terms @ weights`, with a pull toward `start`."""
    terms = terms - terms.mean(dim=1, keepdim=True)  # a softmax ignores it; rounding does not
    rows, masses = terms.flatten(0, 1), targets.sum(dim=1)
    observed = team.sum(targets.flatten() @ rows)

    def logits(weights: Tensor) -> Tensor:
        return (terms @ weights).masked_fill_(is_absent, -torch.inf)

    def loss(weights: Tensor) -> float:
        entropy = team.sum(masses @ logits(weights).logsumexp(dim=1)) - observed @ weights
        return team.max(float(entropy + _PULL / 2 * (weights - start).square().sum()))

    weights, lowest = start, loss(start)
    for _ in range(_MOST_STEPS):
        chances = logits(weights).softmax(dim=1)
        means = (chances[:, None] @ terms)[:, 0]
        gradient = team.sum(masses @ means) - observed + _PULL * (weights - start)
        squares = rows.T @ (rows * (chances * masses[:, None]).view(-1, 1))
        hessian = team.sum(squares - means.T @ (means * masses[:, None]))
        hessian += torch.full_like(start, _PULL).diag()
        step = torch.linalg.solve(hessian.cpu(), gradient.cpu())
        step = team.gathered(step)[0].to(start.device)  # other processors may round it otherwise
        if team.any(gradient @ step < _TOLERANCE * team.sum(masses.sum())):
            break
        tried = (weights - step / 2**halvings for halvings in range(10))
        if not (better := next(((w, at) for w in tried if (at := loss(w)) < lowest), None)):
            break
        weights, lowest = better
    return weights
