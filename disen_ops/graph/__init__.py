"""The sparse matrix that the ops read."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from disen_ops.graph import seal
from disen_ops.graph.arguments import (
    MAX_SIZE,
    as_tensor,
    checked_shape,
    checked_weight,
    integers,
    require,
)
from disen_ops.graph.axes import WHOLE, Axis
from disen_ops.graph.csr import (
    NAMES,
    Parts,
    edge_rows,
    from_csr,
    mapped,
    merged,
    shared,
    slots_of,
    starts_of,
)

__all__ = ["MAX_SIZE", "Graph", "multiply_with", "sorted_edges"]

_PRODUCTS = torch.sparse.mm, torch.spmm, torch.mm, torch.matmul
_product: Callable[[Graph, Tensor], Tensor]


def multiply_with(function: Callable[[Graph, Tensor], Tensor]) -> None:
    """Says what computes `graph @ x` for x [N, D]. The ops, which build on this module, do."""
    global _product
    _product = function


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _as_sparse_tensors(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function with a sparse COO tensor in the place of each graph."""
    args, kwargs = pytree.tree_map_only(
        Graph,
        lambda graph: graph.to_torch(torch.sparse_coo),
        (args, kwargs),
        is_leaf=lambda value: isinstance(value, Graph),
    )
    return function(*args, **kwargs)


def _converting(operator: str) -> Callable[..., Any]:
    """A sparse tensor's operator, as a method."""
    return lambda *args: _as_sparse_tensors(getattr(Tensor, f"__{operator}__"), *args)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A weighted sparse matrix in CSR form, with its transpose. Build one with `from_edges`.

    It answers as a coalesced sparse COO tensor of float32 does, but never changes. Where the
    pattern or the weights are symmetric, the transpose shares their tensors.

    It is checked when it is made, and again if torch edits one of its tensors. An edit through
    `.numpy()` or `.data` is not seen and can crash the process, as with a sparse tensor's indices.
    """

    # The seal is no field, so that it is never copied or stored.
    __slots__ = ("__dict__", "__weakref__", "_seal")
    _seal: ClassVar[seal.Seal | None]
    axes: ClassVar[tuple[Axis, Axis]] = WHOLE, WHOLE
    """Which of a job's rows and columns it has. Only a rank's `Share` lacks any."""

    offsets: Tensor  # [rows + 1], int64
    cols: Tensor  # [E], int32
    weight: Tensor  # [E], float32
    order: Tensor  # [E], int32: where each edge stands in the transpose
    t_offsets: Tensor
    t_cols: Tensor
    t_weight: Tensor
    t_order: Tensor

    def __post_init__(self) -> None:
        self._hold(*seal.sealed(self._parts(), is_sound=False))

    def __getstate__(self) -> dict[str, Any]:
        self.verify()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        require(state.keys() >= set(NAMES), "a stored graph lacks some of its tensors")
        vars(self).update(state)
        self.__post_init__()

    def _parts(self) -> Parts:
        return (
            *(self.offsets, self.cols, self.weight, self.order),
            *(self.t_offsets, self.t_cols, self.t_weight, self.t_order),
        )

    def _hold(self, parts: Parts, own: seal.Seal | None) -> None:
        for name, part in zip(NAMES, parts, strict=True):
            object.__setattr__(self, name, part)
        object.__setattr__(self, "_seal", own)

    def verify(self) -> None:
        """Raises a ValueError if an edit has left the graph unsound. Every op calls this."""
        if torch.compiler.is_dynamo_compiling():
            if self._seal is not None:
                seal.verify_when_run(self._parts())
        elif self._seal is None:
            self.__post_init__()
        else:
            self._seal.verify()

    @staticmethod
    def from_edges(rows: Any, cols: Any, shape: Sequence[int], weight: Any = None) -> Graph:
        """A graph from edges in any order. Repeated edges add; the default weight is 1.

        Args:
            rows, cols: [E] integer ids, as tensors, arrays or lists.
            shape: (number of rows, number of columns).
            weight: [E], stored as float32. A learned weight goes to `propagate` instead.
        """
        return sorted_edges(rows, cols, shape, weight)[0]

    @staticmethod
    def with_slots(
        rows: Any, cols: Any, shape: Sequence[int], weight: Any = None
    ) -> tuple[Graph, Tensor]:
        """`from_edges`, and the place in `edges()` of each edge that was given."""
        graph, sources, is_first = sorted_edges(rows, cols, shape, weight)
        return graph, slots_of(sources, is_first)

    @staticmethod
    def from_scipy(matrix: Any) -> Graph:
        """From a scipy sparse matrix or array of any format."""
        coo = matrix.tocoo()
        return Graph.from_edges(coo.row, coo.col, coo.shape, coo.data)

    @staticmethod
    def from_torch(matrix: Tensor) -> Graph:
        """From a sparse COO or CSR tensor, or a dense one."""
        require(matrix.dim() == 2, f"the matrix must have two axes, not {matrix.dim()}")
        coo = matrix.to_sparse_coo().coalesce()
        return Graph.from_edges(coo.indices()[0], coo.indices()[1], coo.shape, coo.values())

    @staticmethod
    def from_edge_index(
        edge_index: Tensor, num_nodes: int | None = None, edge_weight: Tensor | None = None
    ) -> Graph:
        """From PyG's [2, E] index. Its first row is the source: a column here, not a row."""
        shape = list(edge_index.shape)
        require(len(shape) == 2 and shape[0] == 2, f"edge_index must be [2, E], not {shape}")
        if num_nodes is None:
            num_nodes = int(edge_index.max()) + 1 if edge_index.numel() else 0
        return Graph.from_edges(edge_index[1], edge_index[0], (num_nodes, num_nodes), edge_weight)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array` with its own memory."""
        import scipy.sparse  # which takes longer to load than a stored run does

        self.verify()
        weight, cols, offsets = (t.cpu().numpy() for t in (self.weight, self.cols, self.offsets))
        return scipy.sparse.csr_array((weight, cols, offsets), shape=self.shape, copy=True)

    def to_torch(self, layout: torch.layout = torch.sparse_csr) -> Tensor:
        """A sparse tensor with its own memory."""
        indices, weight = self.indices(), self.weight.clone()
        coo = torch.sparse_coo_tensor(
            indices, weight, self.shape, is_coalesced=True, check_invariants=False
        )
        return coo.to_sparse(layout=layout)

    def __matmul__(self, x: Tensor) -> Tensor:
        if not _is_dense(x):
            return _as_sparse_tensors(torch.matmul, self, x)  # type: ignore[no-any-return]
        return _product(self, x[:, None])[:, 0] if x.dim() == 1 else _product(self, x)

    @property
    def shape(self) -> tuple[int, int]:
        return self.offsets.shape[0] - 1, self.t_offsets.shape[0] - 1

    @property
    def num_edges(self) -> int:
        return self.cols.shape[0]

    @property
    def total_edges(self) -> int:
        """`num_edges`; for a rank's share, those of all ranks."""
        return self.num_edges

    @property
    def local(self) -> Graph:
        """Itself; for a rank's share, the same edges as a plain graph, whose sums are its own."""
        return self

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
        self.verify()
        parts = self._parts()
        return _sound(parts[4:] + parts[:4])

    def degrees(self) -> Tensor:
        """[rows], the number of edges in each row."""
        self.verify()
        return self.offsets.diff()

    def edges(self) -> tuple[Tensor, Tensor]:
        """(rows, cols) as int64, sorted by row and then column, with repeats merged."""
        return torch.repeat_interleave(self.degrees(), output_size=self.num_edges), self.cols.long()

    def row_edges(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The edges of some rows: each one's place in `rows`, and its place in `edges()`."""
        starts, counts = self._spans(rows)
        owner = torch.repeat_interleave(counts)
        shift = (starts - counts.cumsum(0) + counts).index_select(0, owner)
        return owner, torch.arange(owner.shape[0], device=self.device) + shift

    def _spans(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Where some rows start, and their lengths. Negative ids count from the end."""
        self.verify()
        rows = integers("rows", rows).to(self.device)
        starts = self.offsets[:-1][rows]
        return starts, self.offsets[1:][rows] - starts

    def reached(self, rows: Tensor) -> Tensor:
        """[columns], whether any of some rows has an edge there."""
        rows = integers("rows", rows).to(self.device, torch.int64)
        chosen = self.weight.new_zeros(self.shape[0]).index_fill_(0, rows, 1)
        return self.binary().T.__matmul__(chosen) > 0  # Dynamo cannot trace the operator

    def select(self, rows: Tensor) -> Graph:
        """The graph whose row i is this one's row `rows[i]`."""
        offsets = starts_of(self._spans(rows)[1])
        edges = int(offsets[-1])
        require(edges <= MAX_SIZE, f"{edges} edges are more than the limit, {MAX_SIZE}")
        return self._taken(offsets, self.row_edges(rows)[1])

    def filtered(self, keep: Tensor) -> Graph:
        """The edges where `keep`, in the order of `edges()`, is true."""
        self.verify()
        keep = as_tensor("keep", keep).to(self.device)
        require(
            keep.shape == self.cols.shape,
            f"keep must have shape [{self.num_edges}], not {list(keep.shape)}",
        )
        edges = keep.nonzero()[:, 0]
        return self._taken(torch.searchsorted(edges, self.offsets), edges)

    def _taken(self, offsets: Tensor, edges: Tensor) -> Graph:
        cols, weight = self.cols.index_select(0, edges), self.weight.index_select(0, edges)
        return _sound(from_csr(offsets, cols, weight, self.shape[1]))

    def to(self, *args: Any, **kwargs: Any) -> Graph:
        """The graph on a device, given as to `Tensor.to`."""
        self.verify()
        like = self.weight[:0].to(*args, **kwargs)
        require(like.dtype == self.dtype, f"its weights are always float32, not {like.dtype}")
        if like.device == self.device:
            return self
        return _sound(mapped(lambda part: part.to(like.device), self._parts()))

    def with_weight(self, weight: Any) -> Graph:
        """The same pattern with other constant weights, in the order of `edges()`."""
        self.verify()
        weight = checked_weight(weight, self.num_edges).to(self.device, copy=True)
        t_weight = shared(weight.index_select(0, self.t_order), weight)
        return self._weighted(weight, t_weight)

    def binary(self) -> Graph:
        """The same pattern with every weight 1."""
        self.verify()
        ones = torch.ones_like(self.weight)
        return self._weighted(ones, ones)

    def _weighted(self, weight: Tensor, t_weight: Tensor) -> Graph:
        parts = self._parts()
        return _sound((*parts[:2], weight, *parts[3:6], t_weight, parts[7]))

    def bipartite(self) -> Graph:
        """[U, I] to the symmetric [U + I, U + I], users first."""
        self.verify()
        (users, items), edges = self.shape, self.num_edges
        checked_shape((users + items,) * 2)
        require(2 * edges <= MAX_SIZE, f"{2 * edges} edges are more than the limit, {MAX_SIZE}")
        half = (
            torch.cat([self.offsets, self.t_offsets[1:] + edges]),
            torch.cat([self.cols + users, self.t_cols]),
            torch.cat([self.weight, self.t_weight]),
            torch.cat([self.order + edges, self.t_order]),
        )
        return _sound(half + half)

    def normalized(self, mode: Literal["sym", "row"] = "sym") -> Graph:
        """ "sym" is `D_row^-1/2 A D_col^-1/2`, and "row" is `D_row^-1 A`. Empty rows stay zero."""
        require(mode in ("sym", "row"), f"the normalisation must be 'sym' or 'row', not {mode!r}")
        self.verify()
        power = -0.5 if mode == "sym" else -1.0
        by_row = self._degree_power(power)
        scale = by_row.index_select(0, edge_rows(self.offsets))
        is_symmetric = mode == "sym" and self.cols is self.t_cols and self.weight is self.t_weight
        if mode == "sym":
            by_column = by_row if is_symmetric else self.T._degree_power(power)
            scale *= by_column.index_select(0, self.cols)
        scale *= self.weight
        if is_symmetric:
            return self._weighted(scale, scale)
        return self.with_weight(scale)

    def _degree_power(self, power: float) -> Tensor:
        if self.num_edges == 0:
            degree = self.weight.new_zeros(self.shape[0], dtype=torch.float64)
        else:
            degree = torch.segment_reduce(self.weight.double(), "sum", offsets=self.offsets)
        degree = self.axes[0].summed(degree)
        lowest = degree.min().item() if self.num_edges else 0
        require(power == -1 or not lowest < 0, f"'sym' needs degrees of 0 or more, not {lowest}")
        return torch.where(degree == 0, 0, degree**power).float()

    def __repr__(self) -> str:
        return f"Graph(shape={self.shape}, num_edges={self.num_edges}, device='{self.device}')"

    # What code asks of the sparse tensor that a graph replaces. These answers cost nothing or keep
    # the graph; for any other, it is converted.

    dtype, layout, is_sparse, requires_grad = torch.float32, torch.sparse_coo, True, False
    mm = matmul = __matmul__

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function in _PRODUCTS and not kwargs and len(args) == 2 and _is_dense(args[1]):
            return args[0] @ args[1]
        edited = args[0] if args and _is_in_place(name) else kwargs.get("out")
        if isinstance(edited, Graph):
            return NotImplemented
        return _as_sparse_tensors(function, *args, **kwargs)

    if not TYPE_CHECKING:  # or any misspelled name would pass

        def __getattr__(self, name):
            is_edit = _is_in_place(name) or name in ("data", "grad")
            if name.startswith("_") or is_edit or not hasattr(Tensor, name):
                raise AttributeError(f"'Graph' object has no attribute {name!r}")
            if callable(method := getattr(Tensor, name)):
                return functools.partial(_as_sparse_tensors, method, self)
            return getattr(self.to_torch(torch.sparse_coo), name)

    __add__, __radd__, __sub__, __rsub__ = map(_converting, ("add", "radd", "sub", "rsub"))
    __mul__, __rmul__, __truediv__ = map(_converting, ("mul", "rmul", "truediv"))
    __neg__, __pow__, __getitem__ = map(_converting, ("neg", "pow", "getitem"))

    def indices(self) -> Tensor:
        """[2, E] int64, in a new tensor."""
        return torch.stack(self.edges())

    def values(self) -> Tensor:
        self.verify()
        return self.weight

    _indices, _values = indices, values

    def _nnz(self) -> int:
        return self.num_edges

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 2

    def t(self) -> Graph:
        return self.T

    def transpose(self, dim0: int, dim1: int) -> Graph:
        axes = range(2)
        return self if axes[dim0] == axes[dim1] else self.T

    def is_coalesced(self) -> bool:
        return True

    def coalesce(self) -> Graph:
        return self

    detach = float = coalesce

    def to_dense(self) -> Tensor:
        return self.weight.new_zeros(self.shape).index_put_(self.edges(), self.weight)

    @property
    def is_cuda(self) -> bool:
        return self.weight.is_cuda

    def cuda(
        self, device: torch.device | str | int | None = None, non_blocking: bool = False
    ) -> Graph:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def cpu(self) -> Graph:
        return self.to("cpu")

    # What `nn.Module` asks of a buffer.

    def is_floating_point(self) -> bool:
        """False, so that a module's `half()` and `double()` pass it by."""
        return False

    is_complex = is_floating_point

    @property
    def is_meta(self) -> bool:
        return self.weight.is_meta

    def share_memory_(self) -> Graph:
        for part in self._parts():
            part.share_memory_()
        return self

    def copy_(self, other: Any) -> Graph:
        """Serves `load_state_dict`. A graph never changes, so `other` must equal it."""
        theirs = other if isinstance(other, Graph) else other.to_sparse_coo().coalesce()
        pairs = (self.indices(), theirs.indices()), (self.values(), theirs.values())
        require(
            self.size() == theirs.size() and all(torch.equal(a, b.to(a)) for a, b in pairs),
            "a graph cannot be overwritten by another; use load_state_dict(..., assign=True)",
        )
        return self


def sorted_edges(
    rows: Any, cols: Any, shape: Sequence[int], weight: Any = None
) -> tuple[Graph, Tensor | None, Tensor]:
    """The graph; the given edges' sorted order, or None if they came in it; and, in that order,
    which are no repeats."""
    parts, sources, is_first = merged(rows, cols, shape, weight)
    return _sound(parts), sources, is_first


def _sound(parts: Parts) -> Graph:
    """A graph of tensors that are right by construction, and so need no check."""
    graph = object.__new__(Graph)
    graph._hold(*seal.sealed(parts, is_sound=True))
    return graph


def _flatten(graph: Graph) -> tuple[list[Any], Any]:
    parts = graph._parts()
    if seal.have_values(parts):
        graph.verify()
    return list(parts), [list(NAMES), []]  # the context that torch.export gives a dataclass


def _flatten_with_keys(graph: Graph) -> tuple[list[tuple[Any, Any]], Any]:
    parts, context = _flatten(graph)
    return [
        (pytree.GetAttrKey(name), part) for name, part in zip(NAMES, parts, strict=True)
    ], context


def _unflatten(leaves: Iterable[Any], _: Any) -> Graph:
    """torch also makes trees of shapes, axes and placeholders, which are checked only if used."""
    parts = tuple(leaves)
    if seal.have_values(parts):
        return Graph(*parts)
    graph = object.__new__(Graph)
    graph._hold(parts, None)
    return graph


pytree.register_pytree_node(
    Graph,
    _flatten,
    _unflatten,
    serialized_type_name="disen_ops.Graph",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([Graph])  # loading one runs nothing but its check
