"""Divides a recommendation's score among the items of the user's history."""

import torch
from torch import Tensor

from disen_ops.graph.sparse import Sparse
from disen_ops.ops.sparse_topk import sparse_topk
from disen_ops.scoring.mixture import walk_scores
from disen_ops.scoring.scorers import Scorers

Part = tuple[float, Tensor]
"""How far a part of the score lifts the item, and how much each item of the history adds to it."""


def shares(scorers: Scorers, name: str, user: int, item: int) -> dict[int, float]:
    """The user's items that speak for `item` under a scorer, with shares that add to 1."""
    problem = scorers.problem
    had = problem.source.train.select(torch.tensor([user])).cols.long()
    parts = []
    if name in ("model", "blend") and scorers[name].scale[user]:
        parts.append(_of_model(scorers, name, user, had, item))
    if name in ("walk", "blend") and scorers[name].walk:
        parts.append(_of_walk(scorers, name, user, had, item))
    is_other = (had != item) | problem.is_cold
    total = torch.zeros(len(had))
    for lead, causes in parts:
        total += lead * _to_one(causes * is_other)
    return {i: s for i, s in zip(had.tolist(), _to_one(total).tolist(), strict=True) if s > 0}


def _to_one(values: Tensor) -> Tensor:
    return values / values.sum().clamp(min=1e-30)


def _of_model(scorers: Scorers, name: str, user: int, had: Tensor, item: int) -> Part:
    centred = scorers.tables.items[item] - scorers.tables.items.mean(dim=0)
    query = scorers.tables.factors()[0][user, None]
    lead = (query @ centred * scorers[name].scale[user]).item()
    causes = scorers.stand_ins[had.to(centred.device)] @ centred
    return max(lead, 1e-6), causes.cpu().clamp(min=0)


def _of_walk(scorers: Scorers, name: str, user: int, had: Tensor, item: int) -> Part:
    walk = scorers[name].walk
    assert walk is not None
    near, device = walk.neighbours, walk.neighbours.device
    only = torch.zeros(near.columns, dtype=torch.float32, device=device)
    only[item] = 1
    paths = sparse_topk(Sparse.picking(had.to(device), near.rows), near, 1, columns=only).to("cpu")
    causes = paths.values.new_zeros(len(had)).masked_scatter(paths.offsets.diff() > 0, paths.values)
    one = torch.tensor([user], device=device)
    lead = walk_scores(walk, one)[0, item].item()
    return max(lead, 0), causes * walk.histories.select(one).values.cpu()
