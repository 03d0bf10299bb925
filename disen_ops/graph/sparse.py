"""A plain sparse matrix, for the ops that need no transpose."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor

from disen_ops.graph import Graph
from disen_ops.graph.csr import edge_rows, starts_of


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse:
    """A matrix in CSR form. Unlike a `Graph`, it has no transpose and is not checked when made.

    The columns of a row differ from each other, and may come in any order.
    """

    offsets: Tensor
    """[rows + 1], int64."""
    cols: Tensor
    """[entries], int32."""
    weight: Tensor | None
    """[entries], float32; None for all ones."""
    columns: int

    @classmethod
    def pattern(cls, graph: Graph) -> Self:
        """A graph's edges, each with a weight of 1."""
        graph.verify()
        return cls(graph.offsets, graph.cols, None, graph.shape[1])

    @classmethod
    def weighted(cls, graph: Graph) -> Self:
        """A graph's edges, with their weights."""
        graph.verify()
        return cls(graph.offsets, graph.cols, graph.weight, graph.shape[1])

    @classmethod
    def picking(cls, rows: Tensor, columns: int) -> Self:
        """The matrix whose product with another is those rows of it."""
        return cls(torch.arange(len(rows) + 1, device=rows.device), rows.int(), None, columns)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """From a CSR matrix of float32, whose memory it shares."""
        offsets, cols, weight = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
        return cls(offsets.long(), cols.int(), weight, matrix.shape[1])

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The tensors, as `torch.ops.disen` takes them."""
        return self.offsets, self.cols, self.weight

    @property
    def rows(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def device(self) -> torch.device:
        return self.cols.device

    @property
    def values(self) -> Tensor:
        """The weights, also where they are all 1."""
        if self.weight is None:
            return torch.ones_like(self.cols, dtype=torch.float32)
        return self.weight

    def to(self, device: torch.device | str) -> "Sparse":
        weight = None if self.weight is None else self.weight.to(device)
        return Sparse(self.offsets.to(device), self.cols.to(device), weight, self.columns)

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

    def select(self, rows: Tensor) -> "Sparse":
        """The matrix whose row i is this one's row `rows[i]`, or is empty where that is -1."""
        starts = self.offsets.index_select(0, rows.clamp(min=0))
        offsets = starts_of(self.offsets.index_select(0, rows + 1) - starts)
        entries = (starts - offsets[:-1]).index_select(0, edge_rows(offsets))
        return self._taken(offsets, entries.add_(torch.arange(len(entries), device=self.device)))

    def filtered(self, keep: Tensor) -> "Sparse":
        """The entries where `keep` is true."""
        entries = keep.nonzero()[:, 0]
        return self._taken(torch.searchsorted(entries, self.offsets), entries)

    def _taken(self, offsets: Tensor, entries: Tensor) -> "Sparse":
        weight = None if self.weight is None else self.weight.index_select(0, entries)
        return Sparse(offsets, self.cols.index_select(0, entries), weight, self.columns)

    def diagonal_last(self) -> "Sparse":
        """The same square matrix, in which each row ends with its diagonal entry, even one of 0."""
        rows, values = edge_rows(self.offsets), self.values
        is_diagonal = rows == self.cols
        diagonal = values.new_zeros(self.rows)
        diagonal[rows[is_diagonal]] = values[is_diagonal]
        others = dataclasses.replace(self, weight=values).filtered(~is_diagonal)
        offsets = others.offsets + torch.arange(self.rows + 1, device=self.device)
        cols = edge_rows(offsets)
        weight = diagonal.index_select(0, cols)
        places = torch.arange(len(others.cols), device=self.device) + edge_rows(others.offsets)
        cols[places], weight[places] = others.cols, others.values
        return Sparse(offsets, cols, weight, self.columns)

    def dense(self) -> Tensor:
        """[rows, columns]"""
        values = self.values
        places = edge_rows(self.offsets).long().mul_(self.columns).add_(self.cols)
        cells = values.new_zeros(self.rows * self.columns).scatter_(0, places, values)
        return cells.view(self.rows, self.columns)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array`, which shares the memory of a matrix on the CPU."""
        import scipy.sparse  # which takes longer to load than a stored run does

        parts = tuple(each.cpu().numpy() for each in (self.values, self.cols, self.offsets.int()))
        return scipy.sparse.csr_array(parts, shape=(self.rows, self.columns))
