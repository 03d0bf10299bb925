"""Held-out items that are probably a product the user already has, listed in the other domain."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from disen_ops.graph import Graph

_BLOCK_PAIRS = 2**23  # of items compared at once


def twin_rows(source: Graph, target: Graph, held_out: Graph) -> Tensor:
    """For each edge of `held_out`, whether its user has a twin of its item in `source`.

    All three graphs have the same users as rows. Twins share at least two of the users who are in
    both `source` and `target`, with a Jaccard index of 0.8 or more.
    """
    both = ((source.degrees() > 0) & (target.degrees() > 0)).nonzero()[:, 0]
    (ours, our_kinds), (theirs, their_kinds) = (_kinds(g.select(both)) for g in (source, target))
    our_sizes, their_sizes = np.diff(ours.indptr), np.diff(theirs.indptr)
    cold, users = held_out.edges()[0].unique(return_inverse=True)
    had = source.select(cold)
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
        shared = (theirs[block] @ ours[alike].T).tocoo()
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
    items = graph.T.binary().to_scipy()
    hashes = items @ np.random.default_rng(0).random(graph.shape[0])
    _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    return items[firsts], kinds
