"""The passes of `sparse_topk` and `mixed_topk`.

A sparse product's size depends on its values, so unlike the other passes these wait for a GPU.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from disen_ops.backends.torch import blocks, ranking
from disen_ops.graph.csr import edge_rows, starts_of
from disen_ops.graph.sparse import Sparse
from disen_ops.graph.terms import Terms

_BLOCK_TERMS = 2**22  # of a product that are held at once


def _product(a: Sparse, b: Sparse) -> Sparse:
    if blocks.on_cpu(a.cols):  # where scipy needs no sort
        return Sparse.from_scipy(a.to_scipy() @ b.to_scipy())
    terms = b.select(a.cols)
    owners = edge_rows(terms.offsets)
    places, order = (edge_rows(a.offsets)[owners].long() * b.columns + terms.cols).sort(stable=True)
    places, counts = places.unique_consecutive(return_counts=True)
    values = (a.values[owners] * terms.values)[order]
    if len(values):
        values = torch.segment_reduce(values, "sum", lengths=counts)
    offsets = torch.searchsorted(places, torch.arange(a.rows + 1, device=a.device) * b.columns)
    return Sparse(offsets, (places % b.columns).int(), values, b.columns)


def _product_in_blocks(a: Sparse, b: Sparse) -> Iterator[tuple[Tensor, Sparse]]:
    """Some rows of `a @ b` at a time, after their numbers."""
    terms_before = starts_of(b.offsets.diff()[a.cols])[a.offsets[:-1]]
    cuts = (terms_before // _BLOCK_TERMS).diff().nonzero()[:, 0] + 1
    for first, last in itertools.pairwise([0, *cuts.tolist(), a.rows]):
        rows = torch.arange(first, last, device=a.device)
        yield rows, _product(a.select(rows), b)


def _is_among_largest(matrix: Sparse, k: int) -> Tensor:
    """For each entry. Rows of about one length are padded to a rectangle, and selected together."""
    keys, lengths = ranking.keys_of(matrix.values, matrix.cols), matrix.offsets.diff()
    bars, width = torch.zeros_like(lengths), k
    while (lengths > width).any():
        rows = ((lengths > width) & (lengths <= 2 * width)).nonzero()[:, 0]
        width *= 2
        steps = torch.arange(width, device=matrix.device)
        padded = keys.take((matrix.offsets[rows, None] + steps).clamp_(max=len(keys) - 1))
        padded.masked_fill_(steps >= lengths[rows, None], 0)
        bars[rows] = padded.topk(k, sorted=False).values.amin(dim=1)
    return keys >= bars.index_select(0, edge_rows(matrix.offsets))


def sparse_topk(
    a: Sparse, b: Sparse, k: int, rows: Tensor, inner: Tensor, columns: Tensor, skip_diagonal: bool
) -> Sparse:
    weight = a.values * inner[a.cols]
    a = dataclasses.replace(a, weight=weight)
    a = a.filtered((weight != 0) & (rows != 0)[edge_rows(a.offsets)])
    b, parts = dataclasses.replace(b, weight=b.values), []
    for numbers, block in _product_in_blocks(a, b):
        values = block.values * columns.index_select(0, block.cols)
        if skip_diagonal:
            values.masked_fill_(numbers.index_select(0, edge_rows(block.offsets)) == block.cols, 0)
        block = dataclasses.replace(block, weight=values.nan_to_num_(0, torch.inf, 0))
        parts.append(block.filtered(_is_among_largest(block, k) & (values > 0)))
    offsets = starts_of(torch.cat([part.offsets.diff() for part in parts]))
    values = torch.cat([part.values for part in parts]) * rows[edge_rows(offsets)]
    return Sparse(offsets, torch.cat([part.cols for part in parts]), values, b.columns)


def mixed_topk(
    terms: Terms, users: Tensor, k: int, exclude: Sparse | None, order: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`exclude` has a row for each of `users`."""

    def write_scores(block: slice, out: Tensor) -> None:
        scores = terms.scores_without_walk(users[block])
        if walk := terms.walk:
            histories = walk.histories.select(users[block])
            for rows, sums in _product_in_blocks(histories, walk.neighbours):
                scores.index_add_(0, rows, walk.scores_of(sums.dense()))
        scores.nan_to_num_(-torch.inf, torch.inf, -torch.inf)
        out.copy_(scores if order is None else scores.index_select(1, order))

    skipped = (None, None) if exclude is None else (exclude.offsets, exclude.cols)
    return ranking.best_in_rows(write_scores, terms.bias, len(users), k, *skipped)
