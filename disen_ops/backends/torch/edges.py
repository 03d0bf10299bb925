"""The passes of the ops on a number for each edge, or for each edge and intent."""

import torch
from torch import Tensor

from disen_ops.backends.torch import sparse
from disen_ops.backends.torch.csr import Csr

_LEAST_DEGREE = 1e-12


def edge_dot(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    cols: Tensor,
    t_offsets: Tensor | None,
    t_cols: Tensor | None,
    t_order: Tensor | None,
) -> Tensor:
    graph = Csr(offsets, cols)
    if a.dim() == 2:
        return graph.dots(a, b)
    return graph.dots(a.transpose(0, 1), b.transpose(0, 1)).T.contiguous()


def edge_dot_backward(
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    cols: Tensor,
    t_offsets: Tensor,
    t_cols: Tensor,
    t_order: Tensor,
    want_a: bool,
    want_b: bool,
) -> tuple[Tensor, Tensor]:
    grad_a, grad_b = a.new_empty(0), a.new_empty(0)
    if want_a:
        grad_a = sparse.product(Csr(offsets, cols), grad, b)
    if want_b:
        grad_b = sparse.product(Csr(t_offsets, t_cols), grad.index_select(0, t_order), a)
    return grad_a, grad_b


def edge_sum(values: Tensor, offsets: Tensor, cols: Tensor) -> Tensor:
    return Csr(offsets, cols).totals(values)


def edge_sum_backward(grad: Tensor, offsets: Tensor, cols: Tensor) -> Tensor:
    return grad.index_select(0, Csr(offsets, cols).heads)


def _row_softmax(graph: Csr, scores: Tensor) -> Tensor:
    places = graph.heads.long().view(-1, *[1] * (scores.dim() - 1)).expand_as(scores)
    tops = scores.new_full((graph.rows, *scores.shape[1:]), torch.finfo(scores.dtype).min)
    tops.scatter_reduce_(0, places, scores, "amax")
    terms = (scores - tops.index_select(0, graph.heads)).exp_()
    return terms.div_(graph.totals(terms).clamp_(min=1).index_select(0, graph.heads))


def edge_softmax(scores: Tensor, offsets: Tensor, cols: Tensor) -> Tensor:
    return _row_softmax(Csr(offsets, cols), scores)


def edge_softmax_backward(grad: Tensor, scores: Tensor, offsets: Tensor, cols: Tensor) -> Tensor:
    graph = Csr(offsets, cols)
    shares = _row_softmax(graph, scores)
    pulls = shares * grad
    return pulls.addcmul_(shares, graph.totals(pulls).index_select(0, graph.heads), value=-1)


def _intent_softmax(logits: Tensor) -> Tensor:
    """torch's softmax is several times slower over a short last axis."""
    return logits.T.softmax(dim=0).T.contiguous()


def routing_weights(
    logits: Tensor,
    offsets: Tensor,
    cols: Tensor,
    t_offsets: Tensor,
    t_cols: Tensor,
    t_order: Tensor,
) -> tuple[Tensor, Tensor]:
    graph, shares = Csr(offsets, cols), _intent_softmax(logits)
    degree = graph.totals(shares)
    root = degree.rsqrt().masked_fill_(degree < _LEAST_DEGREE, 0)
    return shares.mul_(root.index_select(0, graph.heads)).mul_(root.index_select(0, cols)), root


def routing_weights_backward(
    grad: Tensor,
    logits: Tensor,
    weights: Tensor,
    root: Tensor,
    offsets: Tensor,
    cols: Tensor,
    t_offsets: Tensor,
    t_cols: Tensor,
    t_order: Tensor,
) -> Tensor:
    graph, shares, terms = Csr(offsets, cols), _intent_softmax(logits), grad * weights
    pulls = graph.totals(terms) + Csr(t_offsets, t_cols).totals(terms, t_order)
    terms.addcmul_(shares, pulls.mul_(root.square()).index_select(0, graph.heads), value=-0.5)
    return terms.addcmul_(shares, terms.sum(dim=1, keepdim=True), value=-1)
