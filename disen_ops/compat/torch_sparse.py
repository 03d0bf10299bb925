"""The part of `torch_sparse` that DCCF, BIGCF and SSLRec use. Anything else raises an error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from disen_ops.compat.report import count
from disen_ops.compat.structure import ends, structure_of
from disen_ops.functional import add_at
from disen_ops.graph import Graph

__all__ = ["SparseTensor", "matmul", "spmm", "spspmm"]


class Unsupported(NotImplementedError, AttributeError):
    """Also an AttributeError, so that `hasattr`, `copy` and `pickle` work."""

    def __init__(self, what: str, module: str = __name__) -> None:
        super().__init__(f"{what} is not supported by {module}")


def __getattr__(name: str) -> Any:
    raise Unsupported(name)


def spmm(index: Tensor, value: Tensor, m: int, n: int, matrix: Tensor) -> Tensor:
    """`out[row] += value * matrix[col]`, for edges in any order and `matrix` [..., n, D]."""
    count("torch_sparse.spmm")
    return structure_of(*ends("spmm: index", index), (int(m), int(n))).multiply(value, matrix)


def spspmm(
    indexA: Tensor,
    valueA: Tensor | None,
    indexB: Tensor,
    valueB: Tensor | None,
    m: int,
    k: int,
    n: int,
    coalesced: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The product of [m, k] and [k, n] sparse matrices, as a sorted index and its values.

    Edges may come in any order, whatever `coalesced` says. A side with no values holds ones; if
    neither has any, nor has the product.
    """
    left, left_slots = Graph.with_slots(*ends("spspmm: indexA", indexA), (m, k))
    right, right_slots = Graph.with_slots(*ends("spspmm: indexB", indexB), (k, n))
    rows, middles = left.edges()
    first, second = right.row_edges(middles)
    keys, slots = (rows[first] * n + right.cols[second]).unique(return_inverse=True)
    index, given = torch.stack([keys // n, keys % n]), valueB if valueA is None else valueA
    if given is None:
        return index, None
    valueA = given.new_ones(len(left_slots)) if valueA is None else valueA
    valueB = given.new_ones(len(right_slots)) if valueB is None else valueB
    products = (
        add_at(valueA, left_slots, left.num_edges)[first]
        * add_at(valueB, right_slots, right.num_edges)[second]
    )
    return index, add_at(products, slots, len(keys))


class _Strict(type):
    def __getattr__(cls, name: str) -> Any:
        raise Unsupported(f"SparseTensor.{name}")


class SparseTensor(metaclass=_Strict):
    """A sparse matrix as an edge list. Making one costs nothing, so it can be done every step."""

    def __init__(
        self,
        row: Tensor | None = None,
        rowptr: Tensor | None = None,
        col: Tensor | None = None,
        value: Tensor | None = None,
        sparse_sizes: Sequence[int | None] | None = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> None:
        if row is None and rowptr is not None:
            row = torch.repeat_interleave(rowptr.diff())
            sparse_sizes = sparse_sizes or (len(rowptr) - 1, None)
        if row is None or col is None or row.dim() != 1 or row.shape != col.shape:
            raise ValueError("SparseTensor: row and col must be 1-D tensors of one length")
        if value is not None and value.dim() > 1:
            raise Unsupported("a value with more than one axis")
        if value is not None and value.shape != row.shape:
            raise ValueError(
                f"SparseTensor: there are {len(row)} edges, but {value.numel()} values"
            )
        height, width = (
            int(size) if size is not None else int(ids.max()) + 1 if len(ids) else 0
            for size, ids in zip(sparse_sizes or (None, None), (row, col), strict=True)
        )
        self._row, self._col, self._value, self._shape = row, col, value, (height, width)

    @classmethod
    def from_edge_index(
        cls,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        sparse_sizes: Sequence[int | None] | None = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> SparseTensor:
        row, col = ends("SparseTensor: edge_index", edge_index)
        return cls(row=row, col=col, value=edge_attr, sparse_sizes=sparse_sizes)

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(f"SparseTensor.{name}")

    def sparse_sizes(self) -> tuple[int, int]:
        return self._shape

    def size(self, dim: int) -> int:
        return self._shape[dim]

    def nnz(self) -> int:
        return len(self._row)

    def _moved(self, move: Callable[[Tensor], Tensor]) -> SparseTensor:
        value = None if self._value is None else move(self._value)
        device = (
            move(self._row.new_zeros(0, dtype=torch.float32)) if value is None else value
        ).device
        return SparseTensor(self._row.to(device), None, self._col.to(device), value, self._shape)

    def to(self, *args: Any, **kwargs: Any) -> SparseTensor:
        return self._moved(lambda tensor: tensor.to(*args, **kwargs))

    def cuda(self, *args: Any, **kwargs: Any) -> SparseTensor:
        return self._moved(lambda tensor: tensor.cuda(*args, **kwargs))

    def cpu(self) -> SparseTensor:
        return self.to("cpu")

    def t(self) -> SparseTensor:
        return SparseTensor(self._col, None, self._row, self._value, self._shape[::-1])

    def coo(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """(row, col, value), sorted by row and then column, with repeats kept."""
        order = (self._row.long() * self._shape[1] + self._col).argsort(stable=True)
        return (
            self._row[order],
            self._col[order],
            None if self._value is None else self._value[order],
        )

    def _values(self) -> Tensor:
        return (
            torch.ones_like(self._row, dtype=torch.float32) if self._value is None else self._value
        )

    def sum(self, dim: int | None = None) -> Tensor:
        if dim is None:
            return self._values().sum()
        if dim not in (0, 1, -1, -2):
            raise ValueError(f"SparseTensor.sum: dim must be 0 or 1, not {dim}")
        return add_at(self._values(), (self._col, self._row)[dim], self._shape[1 - dim % 2])

    def matmul(self, other: Tensor | SparseTensor, reduce: str = "sum") -> Any:
        if reduce not in ("sum", "add"):
            raise Unsupported(f"reduce={reduce!r}")
        if not isinstance(other, SparseTensor):
            count("SparseTensor.matmul")
            value = None if self._value is None else self._value.to(other.dtype)
            out = structure_of(self._row, self._col, self._shape).multiply(value, other)
            return out[:, 0] if other.dim() == 1 else out
        if self._shape[1] != other._shape[0]:
            raise ValueError(f"SparseTensor: cannot multiply {self._shape} by {other._shape}")
        a, b = ((torch.stack([part._row, part._col]), part._value) for part in (self, other))
        index, value = spspmm(*a, *b, *self._shape, other._shape[1])
        return SparseTensor.from_edge_index(index, value, (self._shape[0], other._shape[1]))

    __matmul__ = matmul


def matmul(src: SparseTensor, other: Tensor | SparseTensor, reduce: str = "sum") -> Any:
    return src.matmul(other, reduce)
