"""torch's calls on a sparse matrix, on our kernels and cached graphs.

Each function returns None for a call whose result or gradients it could not reproduce.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from disen_ops.backends import choice
from disen_ops.compat.product import product
from disen_ops.compat.setting import Rule
from disen_ops.compat.structure import Structure, structure_of
from disen_ops.functional import add_at
from disen_ops.graph import Graph
from disen_ops.graph.csr import edge_rows
from disen_ops.ops.edges import edge_dot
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


def concerns(func: Any, args: tuple[Any, ...]) -> bool:
    """Whether a call of one of `RULES` has sparse work to do."""
    if func is Tensor.coalesce:
        return args[0].layout is torch.sparse_coo and not args[0].is_coalesced()
    return any(map(is_sparse, args))


def sparse_mm(a: Any, b: Any, /) -> Tensor | None:
    """`torch.sparse.mm`, whose gradient for `a` lies on its pattern."""
    return _multiply(a, b) if _fits(a, b) else None


def mm(a: Any, b: Any, /) -> Tensor | None:
    """`torch.mm` and `torch.spmm`, with the sparse matrix on either side."""
    is_left = is_sparse(a)
    matrix, x = (a, b) if is_left else (b, a)
    if not _fits(matrix, x):
        return None
    x = x if is_left else x.T
    if not wants_grad(matrix):
        out = _multiply(matrix, x, transposed=not is_left)
    elif matrix.is_sparse and _ends_in_values(matrix.grad_fn):
        out = _multiply_learned(matrix, x, transposed=not is_left)
    else:
        return None
    return out if out is None or is_left else out.T.contiguous()


def matmul(a: Any, b: Any, /) -> Tensor | None:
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


RULES: dict[Any, tuple[str, Rule]] = {
    torch.sparse.mm: ("torch.sparse.mm", sparse_mm),
    **dict.fromkeys((torch.mm, torch.spmm, Tensor.mm), ("torch.mm", mm)),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), ("sparse @ dense", matmul)),
    torch._sparse_sum: ("torch.sparse.sum", sparse_sum),
    Tensor.coalesce: ("coalesce", coalesce),
}


class SparseGradients:
    """`mm` gives a sparse matrix a dense gradient. Its values need only the part on its pattern."""

    are_read = False
    """Whether the script has ever put a hook on a sparse tensor, or the like."""
    pattern_suffices = False
    """Whether the backward pass in progress is known to show nobody the rest."""


@contextlib.contextmanager
def backward_pass(inputs: Any) -> Iterator[None]:
    """Surrounds a pass that is asked for the gradients of `inputs`, or with None of all leaves."""
    inputs = inputs if isinstance(inputs, tuple | list) else [] if inputs is None else [inputs]
    are_dense = all(isinstance(each, Tensor) and not is_sparse(each) for each in inputs)
    SparseGradients.pattern_suffices = are_dense and not SparseGradients.are_read
    try:
        yield
    finally:
        SparseGradients.pattern_suffices = False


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
    if (found := _looked_up(matrix, is_constant and matrix.is_cpu)) is None:
        return None
    structure, values = found
    if is_constant and not matrix.is_cpu:  # looking the values up would mean a wait
        return _product_of(structure, structure.merged(values), x, transposed)
    if is_constant:
        graph = structure.weighted(values)
        return product(graph.T if transposed else graph, x)
    if not matrix.is_sparse and not structure.is_in_order:  # no valid CSR: columns out of order
        return None
    weight = _Weights.apply(matrix, values, structure)  # type: ignore[no-untyped-call]
    return product(structure.graph, x, weight)


def _multiply_learned(matrix: Tensor, x: Tensor, transposed: bool) -> Tensor | None:
    if len(x) != matrix.shape[0 if transposed else 1] or (found := _looked_up(matrix)) is None:
        return None
    out: Tensor = _Mm.apply(matrix, x, found[0], transposed)  # type: ignore[no-untyped-call]
    return out


def _product_of(structure: Structure, weight: Tensor, x: Tensor, transposed: bool) -> Tensor:
    graph = structure.graph
    if transposed:
        return product(graph.T, x, weight.index_select(0, graph.t_order))
    return product(graph, x, weight)


class _Mm(torch.autograd.Function):
    """`torch.mm` of a COO matrix that needs a gradient, or of its transpose, and a dense one."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, x: Tensor, structure: Structure, transposed: bool
    ) -> Tensor:
        ctx.structure, ctx.transposed = structure, transposed
        ctx.save_for_backward(matrix, x)
        return _product_of(structure, structure.merged(matrix._values()), x, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        structure, (matrix, x) = ctx.structure, ctx.saved_tensors
        by_row, by_column = (x, grad) if ctx.transposed else (grad, x)
        if torch.is_grad_enabled() or not SparseGradients.pattern_suffices:
            grad_x = (matrix if ctx.transposed else matrix.t()) @ grad
            return by_row @ by_column.T, grad_x, None, None
        grad_x = None
        if ctx.needs_input_grad[1]:
            weight = structure.merged(matrix._values())
            grad_x = _product_of(structure, weight, grad, not ctx.transposed)
        on_pattern = edge_dot(structure.graph, by_row, by_column)
        return _coo(structure.graph, on_pattern), grad_x, None, None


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
