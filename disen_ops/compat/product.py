"""`propagate` with derivatives of every order, as the calls that it stands in for have."""

from typing import Any

import torch
from torch import Tensor

from disen_ops.common import transforms
from disen_ops.graph import Graph
from disen_ops.ops.edges import edge_dot
from disen_ops.ops.propagate import propagate
from disen_ops.ops.registry import wants_grad


def product(graph: Graph, x: Tensor, weight: Tensor | None = None) -> Tensor:
    """`A @ x` for x [N, D]."""
    is_eager = not torch.compiler.is_compiling() and not transforms.are_transformed(x, weight)
    apply: Any = _Product.apply if is_eager and wants_grad(x, weight) else propagate
    out: Tensor = apply(graph, x, weight)
    return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, x: Tensor, weight: Tensor | None) -> Tensor:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        return propagate(graph, x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        graph, (x, weight) = ctx.graph, ctx.saved_tensors
        grad_x = grad_weight = None
        if ctx.needs_input_grad[1]:
            t_weight = None if weight is None else weight.index_select(0, graph.t_order)
            grad_x = product(graph.T, grad, t_weight)
        if x is not None and torch.is_grad_enabled():
            rows, cols = graph.edges()
            grad_weight = (grad[rows] * x[cols]).sum(dim=1)
        elif x is not None:
            grad_weight = edge_dot(graph, grad, x)
        return None, grad_x, grad_weight
