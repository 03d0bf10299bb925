"""Held-out items that are probably a product the user already has, listed in the other domain."""

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from disen_ops.graph import Graph

_BLOCK = 512  # items compared at once: the whole item-by-item product may not fit


def twin_rows(source: Graph, target: Graph, held_out: Graph) -> Tensor:
    """For each edge of `held_out`, whether its user has a twin of its item in `source`.

    All three graphs have the same users as rows. Twins share at least two of the users who are in
    both `source` and `target`, with a Jaccard index of 0.8 or more.
    """
    both = ((source.degrees() > 0) & (target.degrees() > 0)).nonzero()[:, 0]
    users, items = (ids.cpu().numpy() for ids in held_out.edges())
    ours, theirs = (graph.select(both).T.binary().to_scipy() for graph in (source, target))
    our_sizes, their_sizes = np.diff(ours.indptr), np.diff(theirs.indptr)
    asked = np.unique(items)
    asked = asked[their_sizes[asked].argsort()]
    pairs = [np.zeros((2, 0), int)]
    for first in range(0, len(asked), _BLOCK):
        block = asked[first : first + _BLOCK]
        low, high = their_sizes[block[[0, -1]]]
        alike = np.flatnonzero((5 * our_sizes >= 4 * low) & (4 * our_sizes <= 5 * high))
        shared = (theirs[block] @ ours[alike].T).tocoo()
        pair = np.stack([block[shared.row], alike[shared.col]])
        either = their_sizes[pair[0]] + our_sizes[pair[1]] - shared.data
        pairs.append(pair[:, (shared.data >= 2) & (5 * shared.data >= 4 * either)])
    ends = np.concatenate(pairs, axis=1)
    shape = target.shape[1], source.shape[1]
    twins = scipy.sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), shape)
    cold, row = np.unique(users, return_inverse=True)
    owned = source.select(torch.from_numpy(cold)).binary().to_scipy() @ twins.T
    found = owned[row, items.copy()]  # scipy cannot index with a tensor's memory
    return torch.from_numpy(np.asarray(found) > 0)
