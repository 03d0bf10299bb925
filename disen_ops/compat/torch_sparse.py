"""The part of `torch_sparse` that published recommenders use. Anything else raises an error."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from disen_ops.compat.report import count
from disen_ops.compat.structure import ends, structure_of
from disen_ops.compat.torch_scatter import scatter
from disen_ops.compat.unsupported import Unsupported
from disen_ops.functional import add_at
from disen_ops.graph import Graph
from disen_ops.graph.csr import starts_of

__all__ = [
    *("SparseTensor", "coalesce", "eye", "fill_diag", "from_scipy", "matmul", "mul"),
    *("remove_diag", "set_diag", "spmm", "spspmm", "sum", "t", "to_scipy", "transpose"),
]

Entries = tuple[Tensor, Tensor | None]
"""An index [2, E], and its values."""

storage = tensor = sys.modules[__name__]  # the package's parts, which are one module here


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
) -> Entries:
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


def coalesce(index: Tensor, value: Tensor | None, m: int, n: int, op: str = "add") -> Entries:
    """Sorts the edges by row, and reduces the values of repeated ones."""
    row, col = ends("coalesce: index", index)
    keys, slots = (row * n + col).unique(return_inverse=True)
    merged = None if value is None else scatter(value, slots, 0, None, len(keys), op)
    return torch.stack([keys // n, keys % n]), merged


def transpose(
    index: Tensor, value: Tensor | None, m: int, n: int, coalesced: bool = True
) -> Entries:
    return coalesce(index.flip(0), value, n, m) if coalesced else (index.flip(0), value)


def eye(m: int, dtype: torch.dtype | None = None, device: Any = None) -> tuple[Tensor, Tensor]:
    return torch.arange(m, device=device).repeat(2, 1), torch.ones(m, dtype=dtype, device=device)


def from_scipy(A: Any) -> Entries:
    coo = A.tocoo()
    index = torch.stack([torch.from_numpy(coo.row), torch.from_numpy(coo.col)])
    return index.long(), torch.from_numpy(coo.data)


def to_scipy(index: Tensor, value: Tensor, m: int, n: int) -> Any:
    import scipy.sparse  # which takes a while to load

    parts = value.numpy(force=True), tuple(index.numpy(force=True))
    return scipy.sparse.coo_matrix(parts, (m, n))


class _Strict(type):
    def __getattr__(cls, name: str) -> Any:
        raise Unsupported(f"SparseTensor.{name}")


class SparseStorage:
    """A matrix's parts, sorted by row and then column."""

    def __init__(self, matrix: SparseTensor) -> None:
        self._row, self._col, self._value = matrix.coo()
        self.sparse_sizes, self.has_value = matrix.sparse_sizes, matrix.has_value

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(f"SparseStorage.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):  # the matrix would not see it
            raise Unsupported(f"setting SparseStorage.{name}")
        super().__setattr__(name, value)

    def row(self) -> Tensor:
        return self._row

    def col(self) -> Tensor:
        return self._col

    def value(self) -> Tensor | None:
        return self._value

    def rowcount(self) -> Tensor:
        return self._row.bincount(minlength=self.sparse_sizes()[0])

    def colcount(self) -> Tensor:
        return self._col.bincount(minlength=self.sparse_sizes()[1])

    def rowptr(self) -> Tensor:
        return starts_of(self.rowcount())

    def colptr(self) -> Tensor:
        return starts_of(self.colcount())


class SparseTensor(metaclass=_Strict):
    """A sparse matrix as an edge list. Making one costs nothing, so it can be done every step.

    The package sorts the edges at once. Here that waits for a call that shows their order.
    """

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
        height, width = sparse_sizes or (None, None)
        if rowptr is not None:
            row = torch.repeat_interleave(rowptr.diff()) if row is None else row
            height = len(rowptr) - 1 if height is None else height
        if row is None or col is None or row.dim() != 1 or row.shape != col.shape:
            raise ValueError("SparseTensor: row and col must be 1-D tensors of one length")
        if value is not None and value.dim() > 1:
            raise Unsupported("a value with more than one axis")
        if value is not None and value.shape != row.shape:
            raise ValueError(
                f"SparseTensor: there are {len(row)} edges, but {value.numel()} values"
            )
        self._row, self._col, self._value = row, col, value
        self._shape = _extent(row, height), _extent(col, width)
        self._is_sorted = is_sorted

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(f"SparseTensor.{name}")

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
        return cls(row, None, col, edge_attr, sparse_sizes, is_sorted)

    @classmethod
    def from_torch_sparse_coo_tensor(cls, mat: Tensor, has_value: bool = True) -> SparseTensor:
        mat = mat.coalesce()
        return cls.from_edge_index(mat.indices(), mat.values() if has_value else None, mat.shape)

    @classmethod
    def from_torch_sparse_csr_tensor(cls, mat: Tensor, has_value: bool = True) -> SparseTensor:
        value = mat.values() if has_value else None
        return cls(None, mat.crow_indices(), mat.col_indices(), value, mat.shape, is_sorted=True)

    @classmethod
    def from_dense(cls, mat: Tensor, has_value: bool = True) -> SparseTensor:
        row, col = mat.nonzero(as_tuple=True)
        return cls(row, None, col, mat[row, col] if has_value else None, mat.shape)

    @classmethod
    def from_scipy(cls, mat: Any, has_value: bool = True) -> SparseTensor:
        index, value = from_scipy(mat.tocsr())
        return cls.from_edge_index(index, value if has_value else None, mat.shape, is_sorted=True)

    @classmethod
    def eye(
        cls,
        M: int,
        N: int | None = None,
        has_value: bool = True,
        dtype: torch.dtype | None = None,
        device: Any = None,
    ) -> SparseTensor:
        width = M if N is None else N
        index, value = eye(min(M, width), dtype, device)
        return cls.from_edge_index(index, value if has_value else None, (M, width))

    def sparse_sizes(self) -> tuple[int, int]:
        return self._shape

    def sizes(self) -> list[int]:
        return list(self._shape)

    def size(self, dim: int) -> int:
        return self._shape[dim]

    sparse_size = size

    def dim(self) -> int:
        return 2

    def nnz(self) -> int:
        return len(self._row)

    def has_value(self) -> bool:
        return self._value is not None

    def device(self) -> torch.device:
        return self._row.device

    def dtype(self) -> torch.dtype:
        return torch.float32 if self._value is None else self._value.dtype

    def coo(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """(row, col, value), sorted by row and then column, with repeats kept."""
        if not self._is_sorted:
            keys = self._row.long() * self._shape[1] + self._col
            if (keys.diff() < 0).any():
                order = keys.argsort(stable=True)
                self._row, self._col = self._row[order], self._col[order]
                if self._value is not None:
                    with torch.inference_mode(False):  # which also turns gradients on
                        self._value = self._value[order.clone()]
            self._is_sorted = True
        return self._row, self._col, self._value

    def csr(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.storage.rowptr(), self._col, self._value

    @property
    def storage(self) -> SparseStorage:
        return SparseStorage(self)

    def _index(self) -> Tensor:
        return torch.stack(self.coo()[:2])

    def _values(self, dtype: torch.dtype | None = None) -> Tensor:
        if self._value is None:
            return torch.ones(self.nnz(), dtype=dtype, device=self.device())
        return self._value

    def to_dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """As in the package, a repeated edge keeps one of its values."""
        places, values = self.coo()[:2], self._values(dtype)
        return values.new_zeros(self._shape).index_put(places, values)

    def to_torch_sparse_coo_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.sparse_coo_tensor(self._index(), self._values(dtype), self._shape)

    def to_torch_sparse_csr_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.sparse_csr_tensor(*self.csr()[:2], self._values(dtype), self._shape)

    def to_scipy(self, layout: str | None = None, dtype: torch.dtype | None = None) -> Any:
        return to_scipy(self._index(), self._values(dtype), *self._shape).asformat(layout)

    def _with_value(self, value: Tensor | None) -> SparseTensor:
        """`value` is in the present order of the edges."""
        device = self.device() if value is None else value.device
        row, col = self._row.to(device), self._col.to(device)
        return SparseTensor(row, None, col, value, self._shape, self._is_sorted)

    def set_value(self, value: Tensor | None, layout: str | None = None) -> SparseTensor:
        """`value` is sorted by row and then column; or with the layout "csc", the other way."""
        if layout == "csc":
            return self.t().set_value(value).t()
        self.coo()
        return self._with_value(value)

    def set_value_(self, value: Tensor | None, layout: str | None = None) -> SparseTensor:
        vars(self).update(vars(self.set_value(value, layout)))
        return self

    def fill_value(self, fill_value: float, dtype: torch.dtype | None = None) -> SparseTensor:
        return self._with_value(
            torch.full((self.nnz(),), fill_value, dtype=dtype, device=self.device())
        )

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> SparseTensor:
        if self._value is not None:
            return self._with_value(change(self._value))
        return self._with_value(change(self._values()))._with_value(None)

    def to(self, *args: Any, **kwargs: Any) -> SparseTensor:
        return self._mapped(lambda value: value.to(*args, **kwargs))

    def cuda(self, *args: Any, **kwargs: Any) -> SparseTensor:
        return self._mapped(lambda value: value.cuda(*args, **kwargs))

    def cpu(self) -> SparseTensor:
        return self.to("cpu")

    def detach(self) -> SparseTensor:
        return self._mapped(Tensor.detach)

    def clone(self) -> SparseTensor:
        return self._mapped(Tensor.clone)

    def t(self) -> SparseTensor:
        return SparseTensor(self._col, None, self._row, self._value, self._shape[::-1])

    def coalesce(self, reduce: str = "sum") -> SparseTensor:
        index, value = coalesce(self._index(), self._value, *self._shape, reduce)
        return SparseTensor.from_edge_index(index, value, self._shape, is_sorted=True)

    def to_symmetric(self, reduce: str = "sum") -> SparseTensor:
        index, size = self._index(), max(self._shape)
        value = None if self._value is None else self._value.repeat(2)
        both_ways = torch.cat([index, index.flip(0)], dim=1)
        return SparseTensor.from_edge_index(both_ways, value, (size, size)).coalesce(reduce)

    def remove_diag(self) -> SparseTensor:
        keep = self._row != self._col
        value = None if self._value is None else self._value[keep]
        return SparseTensor(self._row[keep], None, self._col[keep], value, self._shape)

    def set_diag(self, values: Tensor | None = None) -> SparseTensor:
        rest = self.remove_diag()
        index, ones = eye(min(self._shape), self.dtype(), self.device())
        value = None
        if rest._value is not None:
            value = torch.cat([rest._value, ones])
            if values is not None:
                value[rest.nnz() :] = values
        index = torch.cat([torch.stack([rest._row, rest._col]), index], dim=1)
        return SparseTensor.from_edge_index(index, value, self._shape)

    def fill_diag(self, fill_value: float) -> SparseTensor:
        return self.set_diag(self._values().new_full((), fill_value))

    def mul(self, other: Tensor) -> SparseTensor:
        """Scales the rows by [rows, 1] factors, or the columns by [1, columns]."""
        if not isinstance(other, Tensor):
            raise Unsupported(f"SparseTensor.mul by a {type(other).__name__}")
        if other.shape == (self._shape[0], 1):
            factors = other[self._row, 0]
        elif other.shape == (1, self._shape[1]):
            factors = other[0, self._col]
        else:
            raise ValueError(f"SparseTensor: cannot scale {self._shape} by {tuple(other.shape)}")
        if self._value is None:
            return self._with_value(factors)
        return self._with_value(factors.to(self._value.dtype) * self._value)

    __mul__ = __rmul__ = mul

    def sum(self, dim: int | None = None) -> Tensor:
        values = self._values(self.dtype())
        if dim is None:
            return values.sum()
        if dim not in (0, 1, -1, -2):
            raise ValueError(f"SparseTensor.sum: dim must be 0 or 1, not {dim}")
        return add_at(values, (self._col, self._row)[dim], self._shape[1 - dim % 2])

    def matmul(self, other: Tensor | SparseTensor, reduce: str = "sum") -> Any:
        if reduce not in ("sum", "add", "mean"):
            raise Unsupported(f"reduce={reduce!r}")
        if isinstance(other, SparseTensor):
            return self._times_sparse(other, reduce)
        count("SparseTensor.matmul")
        value = None if self._value is None else self._value.to(other.dtype)
        out = structure_of(self._row, self._col, self._shape).multiply(value, other)
        if reduce == "mean":
            out = out / self._row.bincount(minlength=self._shape[0]).clamp(min=1)[:, None]
        return out[:, 0] if other.dim() == 1 else out

    __matmul__ = spmm = matmul

    def _times_sparse(self, other: SparseTensor, reduce: str) -> SparseTensor:
        if reduce == "mean":
            raise Unsupported("reduce='mean' between two sparse matrices")
        if self._shape[1] != other._shape[0]:
            raise ValueError(f"SparseTensor: cannot multiply {self._shape} by {other._shape}")
        a, b = ((torch.stack([part._row, part._col]), part._value) for part in (self, other))
        index, value = spspmm(*a, *b, *self._shape, other._shape[1])
        return SparseTensor.from_edge_index(index, value, (self._shape[0], other._shape[1]))


def _extent(ids: Tensor, size: int | None) -> int:
    if size is not None:
        return int(size)
    return int(ids.max()) + 1 if len(ids) else 0


def matmul(src: SparseTensor, other: Tensor | SparseTensor, reduce: str = "sum") -> Any:
    return src.matmul(other, reduce)


fill_diag, remove_diag = SparseTensor.fill_diag, SparseTensor.remove_diag
set_diag, mul = SparseTensor.set_diag, SparseTensor.mul
sum, t = SparseTensor.sum, SparseTensor.t
