"""A sparse product that keeps the largest entries of each row."""

import dataclasses
import functools
import itertools
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from disen_ops.backends import choice
from disen_ops.backends import kernels as native
from disen_ops.graph import Graph
from disen_ops.graph.csr import edge_rows, starts_of

_BLOCK_TERMS = 2**24  # of the product that scipy holds at once


@functools.cache
def _kernel(name: str) -> Any:
    return native.raw_op(name)


def kernel_for(name: str, like: Tensor) -> Any:
    """A serving kernel, or None. These run on the CPU, wherever `topk` has its own."""
    is_native = like.is_cpu and choice.choose("topk", torch.float32, like) == "native"
    return _kernel(name) if is_native else None


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse:
    """CSR in main memory. Unlike a `Graph`, it has no transpose, and no order within a row."""

    offsets: Tensor
    cols: Tensor
    weight: Tensor | None
    """None for all ones."""
    columns: int

    @classmethod
    def pattern(cls, graph: Graph) -> Self:
        graph.verify()
        return cls(graph.offsets.cpu(), graph.cols.cpu(), None, graph.shape[1])

    @classmethod
    def picking(cls, rows: Tensor, columns: int) -> Self:
        """The matrix whose product with another is those rows of it."""
        return cls(torch.arange(len(rows) + 1), rows.int().cpu(), None, columns)

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def values(self) -> Tensor:
        return _ones(len(self.cols)) if self.weight is None else self.weight

    def is_sound(self) -> bool:
        """Whether the kernels, which do not check each entry, may read it."""
        offsets, cols = self.offsets, self.cols
        kinds = [(each.dtype, each.dim()) for each in (offsets, cols, self.values)]
        return bool(
            kinds == [(torch.int64, 1), (torch.int32, 1), (torch.float32, 1)]
            and len(cols) == len(self.values)
            and [*offsets[:1], *offsets[-1:]] == [0, len(cols)]
            and (offsets.diff() >= 0).all()
            and (not len(cols) or 0 <= cols.min() <= cols.max() < self.columns)
        )

    def plus_identity(self, scale: float) -> "Sparse":
        """`I + scale * self`, with the diagonal as one more entry in each row."""
        places = torch.arange(len(self.cols)) + edge_rows(self.offsets)
        offsets = self.offsets + torch.arange(self.rows + 1)
        cols, weight = edge_rows(offsets), _ones(len(self.cols) + self.rows)
        cols[places], weight[places] = self.cols, scale * self.values
        return Sparse(offsets, cols, weight, self.columns)

    def to_scipy(self) -> Any:
        import scipy.sparse

        parts = tuple(each.numpy() for each in (self.values, self.cols, self.offsets))
        return scipy.sparse.csr_array(parts, shape=(self.rows, self.columns), copy=True)


def _ones(count: int) -> Tensor:
    return torch.ones(count, dtype=torch.float32)


def strongest(
    a: Sparse,
    b: Sparse,
    k: int,
    *,
    rows: Tensor | None = None,
    inner: Tensor | None = None,
    columns: Tensor | None = None,
    skip_diagonal: bool = False,
) -> Sparse:
    """The k largest positive entries in each row of `a @ b`. Ties go to the lower column.

    `rows`, `inner` and `columns` scale the rows of `a`, those of `b` and its columns, by 0 or more.
    """
    given = (rows, a.rows), (inner, b.rows), (columns, b.columns)
    scales = [_ones(size) if scale is None else scale for scale, size in given]
    if not (kernel := kernel_for("sparse_topk", a.offsets)):
        return _by_scipy(a, b, k, scales, skip_diagonal)
    offsets, cols, weight = kernel(
        a.offsets, a.cols, a.weight, b.offsets, b.cols, b.weight, *scales, k, skip_diagonal
    )
    return Sparse(offsets, cols[: offsets[-1]], weight[: offsets[-1]], b.columns)


def _by_scipy(a: Sparse, b: Sparse, k: int, scales: list[Tensor], skip_diagonal: bool) -> Sparse:
    by_row, inner, by_column = (scale.numpy() for scale in scales)
    left, right = a.to_scipy(), b.to_scipy()
    left.data *= inner[left.indices] * (by_row > 0).repeat(np.diff(left.indptr))
    left.eliminate_zeros()
    terms = np.append(0, np.diff(right.indptr)[left.indices].cumsum())[left.indptr]
    held = np.minimum(np.diff(terms), b.columns).cumsum() // _BLOCK_TERMS
    cols, weight = [np.zeros(0, np.int32)], [np.zeros(0, np.float32)]
    for first, last in itertools.pairwise([0, *np.flatnonzero(np.diff(held)) + 1, a.rows]):
        block = left[first:last] @ right
        for row, (start, end) in enumerate(itertools.pairwise(block.indptr), first):
            found = block.indices[start:end]
            values = block.data[start:end] * by_column[found]
            if skip_diagonal:
                values[found == row] = 0
            bar = np.partition(values, -k)[-k] if len(values) > k else 0
            kept = np.flatnonzero((values >= bar) & (values > 0))
            kept = kept[np.lexsort((found[kept], -values[kept]))[:k]]
            cols.append(found[kept].astype(np.int32))
            weight.append(values[kept] * by_row[row])
    offsets = starts_of(torch.tensor([len(each) for each in cols[1:]], dtype=torch.int64))
    ids, sums = (torch.from_numpy(np.concatenate(part)) for part in (cols, weight))
    return Sparse(offsets, ids, sums, b.columns)
