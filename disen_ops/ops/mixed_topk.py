import torch
from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import neighbours
from disen_ops.graph import Graph
from disen_ops.graph.sparse import Sparse
from disen_ops.graph.terms import Terms

_kernel = kernels.caller(kernels.raw_op("mixed_topk"))
_ABSENT = None, None, None


@kernels.register
def mixed_topk(
    terms: Terms,
    users: Tensor,
    k: int,
    exclude: Graph | None = None,
    rows: Tensor | None = None,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Some users' best items by a sum of dense and sparse terms. It has no gradient.

    Computes this with no sort, and on a CPU with no row of scores::

        scores[users][:, order].masked_fill(exclude[rows], -inf).topk(k)

    Ties go to the lower place. A score of -inf or NaN is never listed, and where fewer than k
    items are left, the missing places hold -inf and -1.

    Args:
        users: [N], int64.
        exclude: [any, items], whose edges are skipped.
        rows: [N], each user's row of `exclude`, or -1 for none. By default they are 0 to N - 1.
        order: [items], a permutation. Column j of `exclude` and of the result is item `order[j]`.

    Returns:
        Scores [N, k], falling, and int64 places [N, k].
    """
    bias, table, walk = terms.bias, terms.table, terms.walk
    backend = choice.choose("mixed_topk", bias.dtype, bias)
    if backend == "reference":
        return reference.mixed_topk(terms, users, k, exclude, rows, order)
    rows = torch.arange(len(users), device=users.device) if rows is None else rows
    if backend == "torch":
        skipped = None if exclude is None else Sparse.pattern(exclude).select(rows)
        return neighbours.mixed_topk(terms, users, k, skipped, order)
    if exclude is not None:
        exclude.verify()
    found: tuple[Tensor, Tensor] = _kernel(
        users,
        *(terms.queries, terms.scale, table.vectors, table.packed if bias.is_cpu else None, bias),
        *(walk.histories.parts + walk.neighbours.parts if walk else _ABSENT + _ABSENT),
        *((walk.weight, walk.root) if walk else (0.0, False)),
        *(terms.boosts.parts if terms.boosts else _ABSENT),
        *((None, None) if exclude is None else (exclude.offsets, exclude.cols)),
        *(rows, order, k),
    )
    return found
