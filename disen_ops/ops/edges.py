"""The ops on a number for each edge, or for each edge and intent."""

from typing import Any

from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import edges
from disen_ops.graph import Graph
from disen_ops.graph.share import Share, refuse
from disen_ops.graph.sparse import Sparse
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks

# Each pair is without and with an axis of intents.
_check_dot = Checks("edge_dot", a="M D", b="N D"), Checks("edge_dot", a="M K d", b="N K d")
_check_sum = Checks("edge_sum", values="E"), Checks("edge_sum", values="E K")
_check_softmax = Checks("edge_softmax", scores="E"), Checks("edge_softmax", scores="E K")
_check_routing = Checks("routing_weights", logits="E K")


def _suiting(checks: tuple[Checks, Checks], first: Tensor, plain_axes: int) -> Checks:
    return checks[1] if isinstance(first, Tensor) and first.dim() > plain_axes else checks[0]


@kernels.register
def edge_dot(graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    """`a[row] @ b[col]` for each edge, with no [E, D] tensor. The graph's weights are not read.

    Args:
        graph: [M, N].
        a, b: [M, D] and [N, D]; or [M, K, d] and [N, K, d].

    Returns:
        [E] or [E, K], in the order of `graph.edges()`.
    """
    check = _suiting(_check_dot, a, 2)
    dtype = check.tensors(a, b)
    check.is_graph("graph", graph, a)
    if graph.shape != (a.shape[0], b.shape[0]):
        raise check.error(
            f"graph has shape {graph.shape}, but a has {a.shape[0]} rows and b has {b.shape[0]}"
        )
    backend = choice.choose("edge_dot", dtype, a, b)
    if backend == "reference":
        return reference.edge_dot(graph, a, b)
    out: Tensor = _dot(backend, a.float(), b.float(), *graph.pattern)
    return out.to(dtype)


def entry_dots(matrix: Sparse, a: Tensor, b: Tensor) -> Tensor:
    """`edge_dot` for the entries of a plain matrix, which needs no sort, and has no gradient."""
    backend = "native" if choice.choose("edge_dot", a.dtype, a) == "native" else "torch"
    tables = a.detach().float(), b.detach().float()
    dots: Tensor = _dot(backend, *tables, matrix.offsets, matrix.cols, None, None, None)
    return dots


@kernels.register
def edge_sum(graph: Graph, values: Tensor) -> Tensor:
    """Each row's sum of its edges' values: [M] from [E], or [M, K] from [E, K].

    The values are in the order of `graph.edges()`. The graph's weights are not read.
    """
    if isinstance(graph, Share):
        return graph.axes[0].summed(edge_sum(graph.local, values))
    check = _suiting(_check_sum, values, 1)
    dtype = check.tensors(values)
    check.edge_values(graph, "values", values)
    backend = choice.choose("edge_sum", dtype, values)
    if backend == "reference":
        return reference.edge_sum(graph, values)
    out: Tensor = _sum(backend, values.float(), graph.offsets, graph.cols)
    return out.to(dtype)


def entry_sums(matrix: Sparse) -> Tensor:
    """`edge_sum` for the values of a plain matrix."""
    values = matrix.values
    backend = "native" if choice.choose("edge_sum", values.dtype, values) == "native" else "torch"
    sums: Tensor = _sum(backend, values, matrix.offsets, matrix.cols)
    return sums


@kernels.register
def edge_softmax(graph: Graph, scores: Tensor) -> Tensor:
    """The softmax over each row's edges, of [E] scores or of each column of [E, K].

    The scores are in the order of `graph.edges()`. One of -inf gives 0, even if its whole row is.
    """
    if isinstance(graph, Share) and graph.axes[0].items:
        refuse("edge_softmax over an item's edges")
    check = _suiting(_check_softmax, scores, 1)
    dtype = check.tensors(scores)
    check.edge_values(graph, "scores", scores)
    backend = choice.choose("edge_softmax", dtype, scores)
    if backend == "reference":
        return reference.edge_softmax(graph, scores)
    out: Tensor = _softmax(backend, scores.float(), graph.offsets, graph.cols)
    return out.to(dtype)


@kernels.register
def routing_weights(graph: Graph, logits: Tensor) -> Tensor:
    """`reference.routing_weights`, for `nn.IntentRouting`. Its backward pass reads the result."""
    dtype = _check_routing.tensors(logits)
    _check_routing.edge_values(graph, "logits", logits)
    if isinstance(graph, Share):
        shares = logits.softmax(dim=1)
        return reference.divided_by_roots(graph, shares, edge_sum(graph, shares))
    backend = choice.choose("routing_weights", dtype, logits)
    if backend == "reference":
        return reference.routing_weights(graph, logits)
    out: Tensor = _routing(backend, logits.float(), *graph.pattern)[0]
    return out.to(dtype)


def _like_first(first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(first.shape)


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _dot_gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    wanted = ctx.needs_input_grad[:2]
    grads = _dot_backward(ctx, grad, *ctx.saved_tensors, *wanted)
    return tuple(g if want else None for g, want in zip(grads, wanted, strict=True))


_dot = registry.forward_pass(
    edges.edge_dot,
    fake=lambda a, b, offsets, cols, *_: a.new_empty((cols.shape[0], *a.shape[1:-1])),
    save=_save_inputs,
    gradients=_dot_gradients,
)
_dot_backward = registry.backward_pass(
    edges.edge_dot_backward,
    fake=lambda grad, a, b, *rest: (
        registry.empty_if(rest[-2], a, grad),
        registry.empty_if(rest[-1], b, grad),
    ),
)
_sum = registry.forward_pass(
    edges.edge_sum,
    fake=lambda values, offsets, _: values.new_empty((offsets.shape[0] - 1, *values.shape[1:])),
    save=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:]),
    gradients=lambda ctx, grad: (_sum_backward(ctx, grad, *ctx.saved_tensors),),
)
_sum_backward: registry.Function = registry.backward_pass(
    edges.edge_sum_backward,
    fake=lambda grad, _, cols: grad.new_empty((cols.shape[0], *grad.shape[1:])),
)
_softmax = registry.forward_pass(
    edges.edge_softmax,
    fake=_like_first,
    save=_save_inputs,
    gradients=lambda ctx, grad: (_softmax_backward(ctx, grad, *ctx.saved_tensors),),
)
_softmax_backward: registry.Function = registry.backward_pass(
    edges.edge_softmax_backward, _like_first
)
_routing = registry.forward_pass(
    edges.routing_weights,
    fake=lambda logits, offsets, *_: (
        _like_first(logits),
        logits.new_empty(offsets.shape[0] - 1, logits.shape[1]),
    ),
    save=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], *output, *inputs[1:]),
    gradients=lambda ctx, grad: (_routing_backward(ctx, grad, *ctx.saved_tensors),),
)
_routing_backward: registry.Function = registry.backward_pass(
    edges.routing_weights_backward, _like_first
)
