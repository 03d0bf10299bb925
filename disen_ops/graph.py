"""The sparse matrix that the ops read."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from disen_ops import native

MAX_SIZE = 2**31 - 1
"""The most rows, columns or edges of a graph: its indices are 32-bit."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A weighted sparse matrix in CSR form, with its transpose. Build one with `from_edges`.

    It is validated once and must not be edited. Where the pattern or the weights are symmetric,
    the transpose shares their tensors.
    """

    offsets: Tensor  # [rows + 1], int64
    cols: Tensor  # [E], int32
    weight: Tensor  # [E], float32
    order: Tensor  # [E], int32: where each edge stands in the transpose
    t_offsets: Tensor
    t_cols: Tensor
    t_weight: Tensor
    t_order: Tensor

    @staticmethod
    def from_edges(rows: Any, cols: Any, shape: Sequence[int], weight: Any = None) -> Graph:
        """A graph from edges in any order. Repeated edges add; the default weight is 1.

        Args:
            rows, cols: [E] integer ids, as tensors, arrays or lists.
            shape: (number of rows, number of columns).
            weight: [E], stored as float32. A learned weight goes to `propagate` instead.
        """
        return _merged(rows, cols, shape, weight)[0]

    @staticmethod
    def with_slots(
        rows: Any, cols: Any, shape: Sequence[int], weight: Any = None
    ) -> tuple[Graph, Tensor]:
        """`from_edges`, and the place in `edges()` of each edge that was given."""
        graph, sources, is_first = _merged(rows, cols, shape, weight)
        slots = is_first.cumsum(0).sub_(1)
        return graph, torch.empty_like(slots).index_copy_(0, sources.long(), slots)

    @staticmethod
    def from_scipy(matrix: Any) -> Graph:
        """From a scipy sparse matrix or array of any format."""
        coo = matrix.tocoo()
        return Graph.from_edges(coo.row, coo.col, coo.shape, coo.data)

    @staticmethod
    def from_torch(matrix: Tensor) -> Graph:
        """From a sparse COO or CSR tensor, or a dense one."""
        _require(matrix.dim() == 2, f"the matrix must have two axes, not {matrix.dim()}")
        coo = matrix.to_sparse_coo().coalesce()
        return Graph.from_edges(coo.indices()[0], coo.indices()[1], coo.shape, coo.values())

    @staticmethod
    def from_edge_index(
        edge_index: Tensor, num_nodes: int | None = None, edge_weight: Tensor | None = None
    ) -> Graph:
        """From PyG's [2, E] index. Its first row is the source: a column here, not a row."""
        shape = list(edge_index.shape)
        _require(len(shape) == 2 and shape[0] == 2, f"edge_index must be [2, E], not {shape}")
        if num_nodes is None:
            num_nodes = int(edge_index.max()) + 1 if edge_index.numel() else 0
        return Graph.from_edges(edge_index[1], edge_index[0], (num_nodes, num_nodes), edge_weight)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array` with its own memory."""
        import scipy.sparse

        weight, cols, offsets = (t.cpu().numpy() for t in (self.weight, self.cols, self.offsets))
        return scipy.sparse.csr_array((weight, cols, offsets), shape=self.shape, copy=True)

    def to_torch(self, layout: torch.layout = torch.sparse_csr) -> Tensor:
        """A sparse tensor with its own memory."""
        indices, weight = torch.stack(self.edges()), self.weight.clone()
        coo = torch.sparse_coo_tensor(
            indices, weight, self.shape, is_coalesced=True, check_invariants=False
        )
        return coo.to_sparse(layout=layout)

    def __matmul__(self, x: Tensor) -> Tensor:
        from disen_ops.ops.propagate import propagate  # the ops are built on this module

        return propagate(self, x[:, None])[:, 0] if x.dim() == 1 else propagate(self, x)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Lets a graph stand where code multiplies a sparse tensor by a dense one."""
        products = torch.sparse.mm, torch.spmm, torch.mm, torch.matmul
        if function in products and not kwargs and len(args) == 2 and isinstance(args[1], Tensor):
            return args[0] @ args[1]
        return NotImplemented

    @property
    def shape(self) -> tuple[int, int]:
        return self.offsets.shape[0] - 1, self.t_offsets.shape[0] - 1

    @property
    def num_edges(self) -> int:
        return self.cols.shape[0]

    @property
    def device(self) -> torch.device:
        return self.cols.device

    @property
    def pattern(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The index tensors, as `torch.ops.disen` takes them."""
        return self.offsets, self.cols, self.t_offsets, self.t_cols, self.t_order

    @property
    def T(self) -> Graph:
        """The transpose, at no cost."""
        return Graph(
            *(self.t_offsets, self.t_cols, self.t_weight, self.t_order),
            *(self.offsets, self.cols, self.weight, self.order),
        )

    def degrees(self) -> Tensor:
        """[rows], the number of edges in each row."""
        return self.offsets.diff()

    def edges(self) -> tuple[Tensor, Tensor]:
        """(rows, cols) as int64, sorted by row and then column, with repeats merged."""
        return torch.repeat_interleave(self.degrees(), output_size=self.num_edges), self.cols.long()

    def row_edges(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The edges of some rows: each one's place in `rows`, and its place in `edges()`."""
        starts = self.offsets[rows]
        counts = self.offsets[rows + 1] - starts
        owner = torch.repeat_interleave(counts)
        shift = (starts - counts.cumsum(0) + counts).index_select(0, owner)
        return owner, torch.arange(owner.shape[0], device=self.device) + shift

    def reached(self, rows: Tensor) -> Tensor:
        """[columns], whether any of some rows has an edge there."""
        chosen = self.weight.new_zeros(self.shape[0]).index_fill_(0, rows, 1)
        return self.binary().T.__matmul__(chosen) > 0  # Dynamo cannot trace the operator

    def select(self, rows: Tensor) -> Graph:
        """The graph whose row i is this one's row `rows[i]`."""
        offsets = _starts(self.offsets[rows + 1] - self.offsets[rows])
        return self._taken(offsets, self.row_edges(rows)[1])

    def filtered(self, keep: Tensor) -> Graph:
        """The edges where `keep`, in the order of `edges()`, is true."""
        _require(
            keep.shape == self.cols.shape,
            f"keep must have shape [{self.num_edges}], not {list(keep.shape)}",
        )
        edges = keep.nonzero()[:, 0]
        return self._taken(torch.searchsorted(edges, self.offsets), edges)

    def _taken(self, offsets: Tensor, edges: Tensor) -> Graph:
        cols, weight = self.cols.index_select(0, edges), self.weight.index_select(0, edges)
        return _from_csr(offsets, cols, weight, self.shape[1])

    def to(self, device: torch.device | str | int) -> Graph:
        tensors = [getattr(self, field.name) for field in dataclasses.fields(self)]
        distinct = {id(tensor): tensor for tensor in tensors}
        moved = {key: tensor.to(torch.device(device)) for key, tensor in distinct.items()}
        return Graph(*(moved[id(tensor)] for tensor in tensors))

    def with_weight(self, weight: Any) -> Graph:
        """The same pattern with other constant weights, in the order of `edges()`."""
        weight = _checked_weight(weight, self.num_edges).to(self.device, copy=True)
        t_weight = _shared(weight.index_select(0, self.t_order), weight)
        return dataclasses.replace(self, weight=weight, t_weight=t_weight)

    def binary(self) -> Graph:
        """The same pattern with every weight 1."""
        ones = torch.ones_like(self.weight)
        return dataclasses.replace(self, weight=ones, t_weight=ones)

    def bipartite(self) -> Graph:
        """[U, I] to the symmetric [U + I, U + I], users first."""
        (users, items), edges = self.shape, self.num_edges
        _checked_shape((users + items,) * 2)
        _require(2 * edges <= MAX_SIZE, f"{2 * edges} edges are more than the limit, {MAX_SIZE}")
        half = (
            torch.cat([self.offsets, self.t_offsets[1:] + edges]),
            torch.cat([self.cols + users, self.t_cols]),
            torch.cat([self.weight, self.t_weight]),
            torch.cat([self.order + edges, self.t_order]),
        )
        return Graph(*half, *half)

    def normalized(self, mode: Literal["sym", "row"] = "sym") -> Graph:
        """ "sym" is `D_row^-1/2 A D_col^-1/2`, and "row" is `D_row^-1 A`. Empty rows stay zero."""
        _require(mode in ("sym", "row"), f"the normalisation must be 'sym' or 'row', not {mode!r}")
        power = -0.5 if mode == "sym" else -1.0
        by_row = self._degree_power(power)
        scale = by_row.index_select(0, _edge_rows(self.offsets))
        is_symmetric = mode == "sym" and self.cols is self.t_cols and self.weight is self.t_weight
        if mode == "sym":
            by_column = by_row if is_symmetric else self.T._degree_power(power)
            scale *= by_column.index_select(0, self.cols)
        scale *= self.weight
        if is_symmetric:
            return dataclasses.replace(self, weight=scale, t_weight=scale)
        return self.with_weight(scale)

    def _degree_power(self, power: float) -> Tensor:
        if self.num_edges == 0:
            return self.weight.new_zeros(self.shape[0])
        degree = torch.segment_reduce(self.weight.double(), "sum", offsets=self.offsets)
        lowest = degree.min().item()
        _require(power == -1 or not lowest < 0, f"'sym' needs degrees of 0 or more, not {lowest}")
        return torch.where(degree == 0, 0, degree**power).float()

    def __repr__(self) -> str:
        return f"Graph(shape={self.shape}, num_edges={self.num_edges}, device='{self.device}')"


torch.export.register_dataclass(Graph, serialized_type_name="disen_ops.Graph")


def _merged(
    rows: Any, cols: Any, shape: Sequence[int], weight: Any
) -> tuple[Graph, Tensor, Tensor]:
    """The graph; the given edges' sorted order; and, in that order, which are no repeats."""
    height, width = _checked_shape(shape)
    rows = _checked_ids("rows", rows, height)
    cols = _checked_ids("cols", cols, width).to(rows.device)
    _require(len(rows) == len(cols), f"rows has {len(rows)} ids but cols has {len(cols)}")
    _require(len(rows) <= MAX_SIZE, f"{len(rows)} edges are more than the limit, {MAX_SIZE}")
    sources = _sorted(cols, width)[1]
    offsets, by_row = _sorted(rows.index_select(0, sources), height)[:2]
    sources = sources.index_select(0, by_row)
    del rows, by_row
    cols = cols.index_select(0, sources)
    if weight is not None:
        weight = _checked_weight(weight, len(cols)).to(cols.device).index_select(0, sources)
    is_first = cols.new_empty(len(cols) + 1, dtype=torch.bool)
    torch.ne(cols[1:], cols[:-1], out=is_first[1:-1])
    if is_first.index_fill_(0, offsets, True).count_nonzero() < len(is_first):
        starts = is_first.nonzero()[:, 0]
        offsets, cols = torch.searchsorted(starts, offsets), cols.index_select(0, starts[:-1])
        if weight is None:
            weight = starts.diff().float()
        else:
            weight = torch.segment_reduce(weight.double(), "sum", offsets=starts).float()
        del starts
    weight = torch.ones_like(cols, dtype=torch.float32) if weight is None else weight
    return _from_csr(offsets, cols, weight, width), sources, is_first[:-1]


def _from_csr(offsets: Tensor, cols: Tensor, weight: Tensor, width: int) -> Graph:
    t_offsets, t_order, order = _sorted(cols, width)
    t_cols = _edge_rows(offsets).index_select(0, t_order)
    t_weight = _shared(weight.index_select(0, t_order), weight)
    if torch.equal(offsets, t_offsets) and torch.equal(cols, t_cols):
        return Graph(offsets, cols, weight, order, offsets, cols, t_weight, order)
    return Graph(offsets, cols, weight, order, t_offsets, t_cols, t_weight, t_order)


def _sorted(ids: Tensor, size: int) -> tuple[Tensor, ...]:
    """A stable sort of int32 ids: where each id starts, the order, and the order's inverse."""
    if ids.is_cpu and native.library is not None and not torch.compiler.is_compiling():
        return tuple(torch.ops.disen.sort_ids(ids, size))
    sources = ids.argsort(stable=True)
    places = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    places = torch.empty_like(places).scatter_(0, sources, places)
    return _starts(torch.bincount(ids, minlength=size)), sources.int(), places


def _starts(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def _edge_rows(offsets: Tensor) -> Tensor:
    return torch.repeat_interleave(offsets.diff().int())


def _shared(tensor: Tensor, twin: Tensor) -> Tensor:
    return twin if torch.equal(tensor, twin) else tensor


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(f"Graph: {rule}")


def _checked_shape(shape: Sequence[int]) -> tuple[int, int]:
    fits = len(shape) == 2 and all(size == int(size) and 0 <= size <= MAX_SIZE for size in shape)
    _require(fits, f"shape must be two whole sizes from 0 to {MAX_SIZE}, not {tuple(shape)}")
    return int(shape[0]), int(shape[1])


def _as_tensor(values: Any) -> Tensor:
    # A copy, because torch cannot view an array that is read-only or has negative strides.
    return torch.as_tensor(values.copy() if hasattr(values, "flags") else values)


def _checked_ids(name: str, values: Any, size: int) -> Tensor:
    ids = _as_tensor(values)
    _require(ids.dim() == 1, f"{name} must have one axis, but its shape is {list(ids.shape)}")
    if len(ids) == 0:
        return ids.int()
    whole = not (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool)
    _require(whole, f"{name} must hold integers, not {ids.dtype}")
    ids = ids if ids.dtype == torch.int32 else ids.long()
    for end in map(int, ids.aminmax()):
        _require(0 <= end < size, f"{name} must lie in [0, {size}), but one is {end}")
    return ids.int()


def _checked_weight(values: Any, edges: int) -> Tensor:
    weight = _as_tensor(values)
    _require(
        weight.shape == (edges,), f"weight must have shape [{edges}], not {list(weight.shape)}"
    )
    _require(
        not (weight.requires_grad and torch.is_grad_enabled()),
        "a graph's own weights are constants; pass a learned weight to propagate(graph, x, weight)",
    )
    return weight.detach().float().contiguous()
