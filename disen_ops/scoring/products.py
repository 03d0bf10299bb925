"""The strongest entries of `source.T @ target`, for two graphs that have the same users.

An entry is a sum over all users, so ranks cannot each choose among their own parts of it. They
divide the items instead. Each takes the target's edges to its own items, sees the source's items
pass by a few at a time, and chooses among its columns. The best of those choices are exact.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from disen_ops.common import ranks
from disen_ops.common.team import Team
from disen_ops.graph import Graph
from disen_ops.graph.csr import edge_rows, starts_of
from disen_ops.graph.share import Share
from disen_ops.graph.sparse import Sparse
from disen_ops.ops.sparse_topk import sparse_topk

_BLOCK_EDGES = 2**21


def product_of(source: Graph, target: Graph, *, weighted: bool) -> Callable[..., Sparse]:
    """It takes the later arguments of `sparse_topk`, with all of a job's users in `inner`.

    The source's weights never count, and the target's only if `weighted`.
    """
    ends = Sparse.weighted if weighted else Sparse.pattern
    if not (isinstance(source, Share) and isinstance(target, Share)):
        return functools.partial(sparse_topk, Sparse.pattern(source.T), ends(target))
    by_item = _of_own_items(target)
    starts = Sparse.pattern((by_item if source is target else _of_own_items(source)).T)
    return functools.partial(_shared_topk, source.axes[0].team, starts, ends(by_item))


def _of_own_items(share: Share) -> Graph:
    """All users' edges to a stretch of the items. Each rank's has about as many edges."""
    users, by_item = share.axes[0], share.local.T
    team, ends = users.team, starts_of(share.T.degrees())
    shares = torch.arange(team.size + 1, device=share.device) * ends[-1] // team.size
    counts = by_item.offsets[torch.searchsorted(ends, shares)].diff()
    own = users.own.int().to(share.device).index_select(0, by_item.cols)
    rows, cols, weight = (
        team.exchanged(each, counts) for each in (own, edge_rows(by_item.offsets), by_item.weight)
    )
    return Graph.from_edges(rows, cols, (users.length(), share.shape[1]), weight)


def _shared_topk(
    team: Team, starts: Sparse, ends: Sparse, k: int, *, rows: Tensor, **scales: Any
) -> Sparse:
    found = [
        sparse_topk(block.to(starts.device), ends, k, rows=rows, **scales)
        for block in team.in_turn(_blocks(starts, rows > 0))
    ]
    # No row is in two blocks, and they came in order.
    offsets = torch.stack([each.offsets for each in found]).sum(dim=0)
    cols, values = map(torch.cat, zip(*((each.cols, each.values) for each in found), strict=True))
    del found
    return _best_of_all(team, Sparse(offsets, cols, values, ends.columns), k)


def _blocks(starts: Sparse, is_wanted: Tensor) -> list[Sparse]:
    """Matrices on the CPU that add up to the wanted rows. There is at least one."""
    rows = torch.arange(starts.rows, device=starts.device)
    block = (starts.offsets.diff() * is_wanted).cumsum(0) // _BLOCK_EDGES
    return [
        starts.select(rows.where(is_wanted & (block == each), -1)).to("cpu")
        for each in block.unique()
    ]


def _best_of_all(team: Team, own: Sparse, k: int) -> Sparse:
    """From each rank's choice among its own columns. Each merges a stretch of the rows."""
    bounds = torch.arange(team.size + 1, device=own.device) * own.rows // team.size
    lengths = team.exchanged(own.offsets.diff(), bounds.diff())
    cols, values = (team.exchanged(t, own.offsets[bounds].diff()) for t in (own.cols, own.values))
    stacked, count = (
        Sparse(starts_of(lengths), cols, values, own.columns),
        len(lengths) // team.size,
    )
    places = torch.arange(len(lengths), dtype=torch.int32, device=own.device)
    offsets = torch.arange(count + 1, device=own.device) * team.size
    adding = Sparse(offsets, places.view(team.size, count).T.flatten(), None, len(lengths))
    best = sparse_topk(adding, stacked, k)
    lengths, cols, values = map(ranks.joined, (best.offsets.diff(), best.cols, best.values))
    return Sparse(starts_of(lengths), cols, values, own.columns)
