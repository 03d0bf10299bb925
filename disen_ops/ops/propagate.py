from typing import Any

from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import sparse
from disen_ops.common.precision import in_dtype
from disen_ops.functional import take_rows
from disen_ops.graph import Graph, multiply_with
from disen_ops.graph.share import Share
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks

_check = Checks("propagate", x="N D", weight="E")
_check_intents = Checks("propagate", x="N K d", weight="E")
_check_weighted_intents = Checks("propagate", x="N K d", weight="E K")


@kernels.register
def propagate(
    graph: Graph, x: Tensor, weight: Tensor | None = None, *, rows: Tensor | None = None
) -> Tensor:
    """The sparse product `A @ x`, with no [E, D] tensor.

    Args:
        graph: [M, N].
        x: [N, D], or [N, K, d].
        weight: replaces the graph's own, in the order of `graph.edges()`, and gets a gradient.
            [E], or [E, K] for one weighting per intent.
        rows: [R] ids. Only these rows are computed, at their cost.

    Returns:
        [M, D] or [M, K, d]; with `rows`, R in place of M.
    """
    if isinstance(graph, Share):  # other ranks ask for other rows, so all are computed
        out = graph.axes[0].summed(propagate(graph.local, x, weight))
        return out if rows is None else take_rows(out, rows)
    if isinstance(weight, Tensor) and weight.dim() == 2:
        check = _check_weighted_intents
    else:
        check = _check_intents if isinstance(x, Tensor) and x.dim() > 2 else _check
    dtype = check.tensors(x) if weight is None else check.tensors(x, weight)
    _check.graph(graph, x)
    rows = _check.rows(rows, x)
    if weight is not None:
        _check.edge_values(graph, "weight", weight)
    backend = choice.choose("propagate", dtype, x, weight)
    if backend == "reference":
        return reference.propagate(graph, x, weight, rows=rows)
    weights = (graph.weight, graph.t_weight) if weight is None else (weight.float(), None)
    return in_dtype(_forward(backend, x.float(), *weights, rows, *graph.pattern), dtype)


def _fake(
    x: Tensor, weight: Tensor, t_weight: Any, rows: Tensor | None, *pattern: Tensor
) -> Tensor:
    return x.new_empty(pattern[0].shape[0] - 1 if rows is None else rows.shape[0], *x.shape[1:])


def _fake_backward(
    grad: Tensor, x: Tensor | None, weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    *_, t_offsets, _, _, want_x = rest
    grad_x = grad.new_empty((t_offsets.shape[0] - 1, *grad.shape[1:]) if want_x else 0)
    return grad_x, registry.empty_if(x is not None, weight, grad)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *rest = inputs
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, *rest)


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    want_x, want_weight = ctx.needs_input_grad[:2]
    grad_x, grad_weight = _backward(ctx, grad, *ctx.saved_tensors, want_x)
    return grad_x if want_x else None, grad_weight if want_weight else None


_forward = registry.forward_pass(sparse.propagate, _fake, _save, _gradients)
_backward = registry.backward_pass(sparse.propagate_backward, _fake_backward)
multiply_with(propagate)
