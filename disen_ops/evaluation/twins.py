"""Held-out items that are probably a product the user already has, listed in the other domain."""

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from disen_ops.graph import Graph


def twin_rows(source: Graph, target: Graph, held_out: Graph) -> Tensor:
    """For each edge of `held_out`, whether its user has a twin of its item in `source`.

    All three graphs have the same users as rows. Twins share at least two of the users who are in
    both `source` and `target`, with a Jaccard index of 0.8 or more.
    """
    both = ((source.degrees() > 0) & (target.degrees() > 0)).nonzero()[:, 0]
    users, items = (ids.cpu().numpy() for ids in held_out.edges())
    asked, column = np.unique(items, return_inverse=True)
    ours, theirs = (
        source.select(both).binary().to_scipy(),
        target.select(both).binary().to_scipy()[:, asked],
    )
    shared = (ours.T @ theirs).tocoo()
    either = ours.sum(axis=0)[shared.row] + theirs.sum(axis=0)[shared.col] - shared.data
    is_twin = (shared.data >= 2) & (5 * shared.data >= 4 * either)
    twins = scipy.sparse.csr_array((is_twin, (shared.col, shared.row)), shape=shared.shape[::-1])
    twins.eliminate_zeros()
    return torch.from_numpy(
        source.binary().to_scipy()[users].multiply(twins[column]).sum(axis=1) > 0
    )
