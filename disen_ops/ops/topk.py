from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import ranking
from disen_ops.common.precision import in_dtype
from disen_ops.graph import Graph
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks

_check = Checks("topk", queries="N D", items="M D")


@kernels.register
def topk(
    queries: Tensor, items: Tensor, k: int, exclude: Graph | None = None
) -> tuple[Tensor, Tensor]:
    """The largest inner products of each query.

    Computes this with no [N, M] matrix::

        (queries @ items.T).topk(k)

    Ties go to the lower id, and a NaN ranks first. Where fewer than k items are left, the missing
    places hold -inf and -1.

    Args:
        queries: [N, D].
        items: [M, D].
        exclude: [N, M], whose edges are skipped.

    Returns:
        Scores [N, k], falling and differentiable, and int64 ids [N, k].
    """
    dtype = _check.tensors(queries, items)
    _check.count("k", k)
    if exclude is not None:
        _check.is_graph("exclude", exclude, queries)
        if exclude.shape != (queries.shape[0], items.shape[0]):
            raise _check.error(
                f"exclude must be [queries, items] = [{queries.shape[0]}, {items.shape[0]}],"
                f" not {list(exclude.shape)}"
            )
    backend = choice.choose("topk", dtype, queries, items)
    if backend == "reference":
        return reference.topk(queries, items, k, exclude)
    skipped = (None, None) if exclude is None else (exclude.offsets, exclude.cols)
    scores, ids = _forward(backend, queries.float(), items.float(), k, *skipped)
    return in_dtype(scores, dtype), ids


def _fake(queries: Tensor, items: Tensor, k: int, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    shape = queries.shape[0], k
    return queries.new_empty(shape), queries.new_empty(shape, dtype=torch.int64)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1].clone())  # the caller may edit the ids


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    queries, items, ids = ctx.saved_tensors
    # Missing places point at a spare row of zeros.
    ids, grad = ids + 1, grad.masked_fill(ids < 0, 0)[:, :, None]
    grad_queries = (F.embedding(ids, F.pad(items, (0, 0, 1, 0))) * grad).sum(dim=1)
    grad_items = torch.ops.aten.embedding_dense_backward(  # repeatable on every device
        grad * queries[:, None], ids, items.shape[0] + 1, -1, False
    )
    return grad_queries, grad_items[1:]


_forward = registry.forward_pass(ranking.topk, _fake, _save, _gradients)
