import math
from typing import Any

import torch
from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import sparse
from disen_ops.functional import take_rows
from disen_ops.graph import Graph
from disen_ops.graph.share import Share
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks
from disen_ops.ops.propagate import propagate

_check = Checks("intent_aggregate", x="N D", w1="K D d", w2="K D d")


@kernels.register
def intent_aggregate(
    graph: Graph,
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    negative_slope: float = 0.05,
    *,
    rows: Tensor | None = None,
) -> Tensor:
    """A graph layer with K channels (DisCo, Eq. 1-2); K = 1 is the ordinary layer.

    Computes this with one sparse pass for all the channels::

        m = A @ x
        out[:, k] = leaky_relu((x + m) @ w1[k] + (x * m) @ w2[k], negative_slope)

    Args:
        graph: [N, N].
        x: [N, D].
        w1, w2: [K, D, d].
        rows: [R] ids. Only these rows are computed, at their cost.

    Returns:
        [N, K, d]; with `rows`, [R, K, d].
    """
    dtype = _check.tensors(x, w1, w2)
    _check.graph(graph, x, square=True)
    _check.number("negative_slope", negative_slope, -math.inf)
    rows = _check.rows(rows, x)
    if isinstance(graph, Share):  # the kernel would go on before the ranks' sums are added
        own, m = x if rows is None else take_rows(x, rows), propagate(graph, x, rows=rows)
        return reference.channels(own, m, w1, w2, negative_slope).to(dtype)
    backend = choice.choose("intent_aggregate", dtype, x, w1, w2)
    if backend == "reference":
        return reference.intent_aggregate(graph, x, w1, w2, negative_slope, rows=rows)
    edges = graph.weight, graph.t_weight, rows, *graph.pattern
    settings = negative_slope, kernels.reduces_precision(x)
    out: Tensor = _forward(backend, x.float(), w1.float(), w2.float(), *edges, *settings)[0]
    return out.to(dtype)


def _fake(x: Tensor, w1: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows = rest[3]
    count = x.shape[0] if rows is None else rows.shape[0]
    heads, width, head_width = w1.shape
    signs = x.new_empty(count, (heads * head_width + 31) // 32, dtype=torch.int32)
    return x.new_empty(count, heads, head_width), x.new_empty(count, width), signs


def _torch_fake(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, message, _ = _fake(*inputs)
    return out, message, out.new_empty(out.flatten(1).shape, dtype=torch.int8)


def _fake_backward(
    grad: Tensor, message: Tensor, signs: Tensor, *inputs: Any
) -> tuple[Tensor, ...]:
    return tuple(grad.new_empty(tensor.shape) for tensor in inputs[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.negative_slope, ctx.bf16 = inputs
    ctx.save_for_backward(*output[1:], *tensors)


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    return tuple(_backward(ctx, grad, *ctx.saved_tensors, ctx.negative_slope, ctx.bf16))


_forward = registry.forward_pass(
    sparse.intent_aggregate, _fake, _save, _gradients, torch_fake=_torch_fake
)
_backward = registry.backward_pass(sparse.intent_aggregate_backward, _fake_backward)
