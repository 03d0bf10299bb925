import torch
from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import neighbours
from disen_ops.graph.sparse import Sparse
from disen_ops.ops.checks import Checks

_check = Checks("sparse_topk")
_kernel = kernels.caller(kernels.raw_op("sparse_topk"))


@kernels.register
def sparse_topk(
    a: Sparse,
    b: Sparse,
    k: int,
    *,
    rows: Tensor | None = None,
    inner: Tensor | None = None,
    columns: Tensor | None = None,
    skip_diagonal: bool = False,
) -> Sparse:
    """The k largest positive entries in each row of a sparse product. It has no gradient.

    Computes this without holding the whole product, with ties to the lower column::

        ((rows[:, None] * a * inner) @ b * columns).topk(k)

    Args:
        a: [N, I].
        b: [I, M].
        rows, inner, columns: [N], [I] and [M], of 0 or more. A zero in the first two saves work.
        skip_diagonal: whether to leave out the entries [i, i].
    """
    _check.count("k", k, 1)
    if a.columns != b.rows:
        raise _check.error(f"a has {a.columns} columns but b has {b.rows} rows")
    rows, inner, columns = (
        torch.ones(size, dtype=torch.float32, device=a.device) if scale is None else scale
        for scale, size in ((rows, a.rows), (inner, b.rows), (columns, b.columns))
    )
    backend = choice.choose("sparse_topk", torch.float32, rows)
    if backend == "reference":
        return reference.sparse_topk(
            a, b, k, rows=rows, inner=inner, columns=columns, skip_diagonal=skip_diagonal
        )
    if backend == "torch":
        return neighbours.sparse_topk(a, b, k, rows, inner, columns, skip_diagonal)
    offsets, cols, values = _kernel(*a.parts, *b.parts, rows, inner, columns, k, skip_diagonal)
    count = int(offsets[-1])
    is_loose = 2 * count < len(cols)  # a view would keep all the unused room
    cols, values = (part[:count].clone() if is_loose else part[:count] for part in (cols, values))
    return Sparse(offsets, cols, values, b.columns)
