"""torch's calls on a sparse matrix, on our kernels and cached graphs.

Each function returns None for a call whose result or gradients it could not reproduce.
"""

from typing import Any

import torch
from torch import Tensor

from disen_ops.backends import choice
from disen_ops.compat.product import product
from disen_ops.compat.structure import Structure, structure_of
from disen_ops.functional import add_at
from disen_ops.graph import Graph
from disen_ops.graph.csr import edge_rows
from disen_ops.ops.registry import wants_grad

_FROM_VALUES = ("SparseCooTensorWithDimsAndTensorsBackward", "SparseCompressedTensorBackward")
_WITHIN_PATTERN = tuple(
    f"{name}Backward"
    for name in (
        *("Add", "Clone", "Coalesce", "Div", "Mul", "Neg", "Permute"),
        *("T", "ToCopy", "ToSparse", "ToSparseCsr", "Transpose"),
    )
)


def is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is not torch.strided


def sparse_mm(a: Any, b: Any) -> Tensor | None:
    """`torch.sparse.mm`, whose gradient for `a` lies on its pattern."""
    return _multiply(a, b) if _fits(a, b) else None


def mm(a: Any, b: Any) -> Tensor | None:
    """`torch.mm` and `torch.spmm`, with the sparse matrix on either side."""
    matrix, x = (a, b) if is_sparse(a) else (b, a)
    if not _fits(matrix, x) or (wants_grad(matrix) and not _ends_in_values(matrix.grad_fn)):
        return None
    if matrix is a:
        return _multiply(a, b)
    out = _multiply(b, a.T, transposed=True)
    return None if out is None else out.T.contiguous()


def matmul(a: Any, b: Any) -> Tensor | None:
    """`mm`, and a sparse matrix times a vector."""
    if type(b) is not Tensor or is_sparse(b) or b.dim() != 1:
        return mm(a, b)
    out = mm(a, b[:, None])
    return None if out is None else out[:, 0]


def coalesce(matrix: Any) -> Tensor | None:
    """`matrix.coalesce()`, with no sort of indices that are in order or were seen before."""
    if (found := _coo_looked_up(matrix)) is None:
        return None
    out: Tensor = Coalesce.apply(matrix, *found)  # type: ignore[no-untyped-call]
    return out


def sparse_sum(input: Any, dim: Any = None) -> Tensor | None:
    """`torch.sparse.sum` over one axis, which torch does with two sorts."""
    if type(dim) is not int or not -2 <= dim < 2 or (found := _coo_looked_up(input)) is None:
        return None
    structure, values = found
    weight = _Weights.apply(input, values, structure)  # type: ignore[no-untyped-call]
    graph = structure.graph if dim % 2 else structure.graph.T
    places = edge_rows(graph.offsets) if dim % 2 else structure.graph.cols
    filled = graph.degrees().nonzero().T
    sums = add_at(weight, places, graph.shape[0]).index_select(0, filled[0])
    return torch.sparse_coo_tensor(
        filled, sums, graph.shape[:1], is_coalesced=True, check_invariants=False
    )


def suits_kernel(*tensors: Any) -> bool:
    """Whether these are plain float32 tensors, in a setting where our product is the quicker."""
    first = tensors[0]
    if not all(
        type(t) in (Tensor, torch.nn.Parameter)
        and (t.dtype, t.device) == (torch.float32, first.device)
        and not t.is_nested
        and t.numel() > 0
        for t in tensors
    ):
        return False
    if not (first.is_cpu or first.is_cuda) or torch.is_autocast_enabled(first.device.type):
        return False
    if first.is_cuda and torch.cuda.is_current_stream_capturing():  # a lookup waits for the GPU
        return False
    backend = choice.choose("propagate", torch.float32, *tensors)
    return backend == "native" or (backend == "torch" and first.is_cpu)


def _fits(matrix: Any, x: Any) -> bool:
    return (
        suits_kernel(matrix, x)
        and matrix.layout in (torch.sparse_coo, torch.sparse_csr)
        and x.layout is torch.strided
        and matrix.dim() == matrix.sparse_dim() == x.dim() == 2
    )


def _ends_in_values(node: Any) -> bool:
    """Whether only the gradient on the pattern is used. `mm` gives a leaf a dense gradient."""
    name = "" if node is None else node.name()
    if name.startswith(_WITHIN_PATTERN):
        return all(_ends_in_values(before) for before, _ in node.next_functions if before)
    return name.startswith(_FROM_VALUES)


def _looked_up(matrix: Tensor, as_weights: bool = False) -> tuple[Structure, Tensor] | None:
    """Its structure, and its values as they are stored, which may be wanted as constant weights."""
    plain, (height, width) = matrix.detach(), matrix.shape
    if matrix.is_sparse:
        (rows, cols), values = plain._indices(), plain._values()
    else:
        rows, cols, values = plain.crow_indices(), plain.col_indices(), plain.values()
    key = rows, cols, (height, width), not matrix.is_sparse
    try:
        return structure_of(*key, matrix, values if as_weights else None), values
    except ValueError:  # too large for a Graph, or with indices for torch to complain of
        return None


def _coo_looked_up(matrix: Any) -> tuple[Structure, Tensor] | None:
    fits = suits_kernel(matrix) and matrix.is_sparse and matrix.dim() == matrix.sparse_dim() == 2
    # A graph has offsets for every row and column, so a nearly empty matrix is quicker to sort.
    return _looked_up(matrix) if fits and sum(matrix.shape) <= 4 * matrix._nnz() else None


def _coo(graph: Graph, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(
        graph.indices(), values, graph.shape, is_coalesced=True, check_invariants=False
    )


def _multiply(matrix: Tensor, x: Tensor, transposed: bool = False) -> Tensor | None:
    if len(x) != matrix.shape[0 if transposed else 1]:
        return None
    is_constant = not wants_grad(matrix)
    if (found := _looked_up(matrix, is_constant)) is None:
        return None
    structure, values = found
    if is_constant:
        graph = structure.weighted(values)
        return product(graph.T if transposed else graph, x)
    if not matrix.is_sparse and not structure.is_in_order:  # no valid CSR: columns out of order
        return None
    graph = structure.graph
    weight = _Weights.apply(matrix, values, structure)  # type: ignore[no-untyped-call]
    if transposed:
        graph, weight = graph.T, weight.index_select(0, graph.t_order)
    return product(graph, x, weight)


class _Weights(torch.autograd.Function):
    """`matrix.coalesce().values()`, with no sort."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, values: Tensor, structure: Structure) -> Tensor:
        ctx.structure, ctx.layout = structure, matrix.layout
        return structure.merged(values.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        structure = ctx.structure
        graph: Graph = structure.graph
        if ctx.layout is torch.sparse_csr:
            parts = structure.rows.clone(), structure.cols.clone(), grad.contiguous()
            return torch.sparse_csr_tensor(*parts, graph.shape, check_invariants=False), None, None
        return _coo(graph, grad), None, None


class Coalesce(torch.autograd.Function):
    """Its node has the name and the formula of torch's own."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, structure: Structure, values: Tensor) -> Tensor:
        return _coo(structure.graph, structure.merged(values.clone()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None
