"""Neighbours by ridge regression of each item on all the others (EASE; Steck, WWW 2019).

A walk can only add evidence. In a dense log, where nearly all items meet, it counts the same taste
many times over; the regression's negative weights take that back.
"""

import torch

from disen_ops.data.problem import Problem
from disen_ops.graph.sparse import Sparse
from disen_ops.scoring.neighbours import Walks
from disen_ops.scoring.walk import WalkConfig

_MOST_ITEMS = 4096  # the time grows with their cube, and the memory with their square
_FEWEST_USERS_AN_ITEM = 25
_ITEM_POWER, _USER_POWER = 0.125, 0.5  # popular items and busy users count for less
_PENALTY = 3.0  # times the mean of the Gram matrix's diagonal


def suits(problem: Problem) -> bool:
    """Whether a catalogue is small and dense enough."""
    train = problem.split.train
    is_dense = train.total_edges >= _FEWEST_USERS_AN_ITEM * train.shape[1]
    return is_dense and train.shape[1] <= _MOST_ITEMS and not problem.is_cold


def regressed(walks: Walks) -> Sparse:
    """[items, items]: each item's weights that are furthest from 0, in the 16 bits of a run."""
    hop, items = walks.hop, len(walks.hop.popularity)
    gram = hop.strongest(WalkConfig(_ITEM_POWER, _USER_POWER, _ITEM_POWER), items).dense()
    gram.diagonal().add_(_PENALTY * gram.diagonal().mean())
    inverse = torch.linalg.cholesky(gram.cpu()).cholesky_inverse().to(gram.device)
    scale = hop.popularity.clamp(min=1).float() ** _ITEM_POWER
    weights = inverse.mul_(-scale / inverse.diagonal()).div_(scale[:, None]).fill_diagonal_(0)
    cols = weights.abs().topk(min(walks.k, items), sorted=False).indices
    offsets = torch.arange(items + 1, device=cols.device) * cols.shape[1]
    kept = weights.gather(1, cols).flatten().bfloat16().float()
    return Sparse(offsets, cols.flatten().int(), kept, items).filtered(kept != 0)
