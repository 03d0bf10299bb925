"""Held-out items that are probably a product the user already has, listed in the other domain."""

import functools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disen_ops.graph import Graph
from disen_ops.graph.axes import WHOLE
from disen_ops.graph.share import gathered_rows, moved

_BLOCK_PAIRS = 2**23  # of items compared at once


def twin_rows(source: Graph, target: Graph, held_out: Graph) -> Tensor:
    """For each edge of `held_out`, whether its user has a twin of its item in `source`.

    All three graphs have the same users as rows. Twins share at least two of the users who are in
    both `source` and `target`, with a Jaccard index of 0.8 or more. Ranks get the answer for
    all of the job's edges.
    """
    both = ((source.degrees() > 0) & (target.degrees() > 0)).nonzero()[:, 0]
    (ours, our_kinds), (theirs, their_kinds) = (_kinds(g.select(both)) for g in (source, target))
    team, held_out = source.axes[0].team, moved(held_out, WHOLE)
    our_sizes, their_sizes = (team.sum(np.diff(each.indptr)) for each in (ours, theirs))
    cold, users = held_out.edges()[0].unique(return_inverse=True)
    had = gathered_rows(source, cold)
    columns = torch.from_numpy(our_kinds)[had.cols]
    owned = Graph.from_edges(had.edges()[0], columns, (len(cold), len(our_sizes))).to_scipy()

    wanted, found = their_kinds[held_out.cols.numpy()], np.zeros(held_out.num_edges, bool)
    order = np.lexsort((wanted, their_sizes[wanted]))  # so that a block's sizes are alike
    size = max(1, _BLOCK_PAIRS // len(our_sizes))
    for edges in np.split(order, range(size, len(order), size)):
        block, places = np.unique(wanted[edges], return_inverse=True)
        sizes = their_sizes[block]
        is_alike = (5 * our_sizes >= 4 * sizes.min()) & (4 * our_sizes <= 5 * sizes.max())
        alike = np.flatnonzero(is_alike)
        parts = team.in_turn([theirs[block] @ ours[alike].T])
        shared = functools.reduce(operator.add, parts).tocoo()
        either = sizes[shared.row] + our_sizes[alike[shared.col]] - shared.data
        shared.data *= (shared.data >= 2) & (5 * shared.data >= 4 * either)
        shared.eliminate_zeros()
        matches = shared.tocsr()[places].multiply(owned[users.numpy()[edges]][:, alike])
        found[edges] = np.diff(matches.tocsr().indptr) > 0
    return torch.from_numpy(found)


def _kinds(graph: Graph) -> tuple[Any, Any]:
    """The distinct sets of users that items have, as a matrix; and each item's row in it.

    A few users who have everything make all items alike, and comparing those would never end.
    """
    items, users = graph.local.T.binary().to_scipy(), graph.axes[0]
    keys = torch.from_numpy(np.random.default_rng(0).random(users.length(graph.shape[0])))
    hashes = users.team.sum(items @ users.cut(keys).numpy())
    _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    return items[firsts], kinds
