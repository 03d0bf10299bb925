"""The passes of the graph ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops.backends.torch import blocks
from disen_ops.backends.torch.csr import Csr, selected, spread
from disen_ops.backends.torch.dense import unit, unit_backward

_FLOOR = 1e-6


def product(graph: Csr, weight: Tensor, x: Tensor) -> Tensor:
    if weight.dim() == 1:
        return graph.product(weight, x.flatten(1)).view(graph.rows, *x.shape[1:])
    intents = zip(weight.T.contiguous(), x.transpose(0, 1).contiguous(), strict=True)
    return torch.stack([graph.product(*intent) for intent in intents], dim=1)


def propagate(
    x: Tensor,
    weight: Tensor,
    t_weight: Tensor | None,
    rows: Tensor | None,
    offsets: Tensor,
    cols: Tensor,
    t_offsets: Tensor,
    t_cols: Tensor,
    t_order: Tensor,
) -> Tensor:
    return selected("propagate", product(Csr(offsets, cols), weight, x), rows)


def propagate_backward(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor,
    t_weight: Tensor | None,
    rows: Tensor | None,
    offsets: Tensor,
    cols: Tensor,
    t_offsets: Tensor,
    t_cols: Tensor,
    t_order: Tensor,
    want_x: bool,
) -> tuple[Tensor, Tensor]:
    grad = spread(grad, rows, len(offsets) - 1)
    grad_x, grad_weight = grad.new_empty(0), grad.new_empty(0)
    if want_x:
        t_weight = weight.index_select(0, t_order) if t_weight is None else t_weight
        grad_x = product(Csr(t_offsets, t_cols), t_weight, grad)
    if x is not None:
        graph = Csr(offsets, cols)
        if weight.dim() == 1:
            grad_weight = graph.dots(grad.flatten(1), x.flatten(1))
        else:
            grad_weight = graph.dots(grad.transpose(0, 1), x.transpose(0, 1)).T
    return grad_x, grad_weight


def masked_propagate(
    keys: Tensor,
    x: Tensor,
    offsets: Tensor,
    cols: Tensor,
    t_offsets: Tensor,
    t_cols: Tensor,
    t_order: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    graph = Csr(offsets, cols)
    units, inverse_norm = unit(keys)
    mask = graph.dots(units, units).add_(1).mul_(0.5).relu_()
    total = graph.sums(mask, len(x))
    out = graph.product(mask, x).div_(total.clamp(min=_FLOOR)[:, None])
    return out, units, inverse_norm, mask, total


def masked_propagate_backward(
    grad: Tensor,
    x: Tensor,
    units: Tensor,
    inverse_norm: Tensor,
    mask: Tensor,
    total: Tensor,
    offsets: Tensor,
    cols: Tensor,
    t_offsets: Tensor,
    t_cols: Tensor,
    t_order: Tensor,
) -> tuple[Tensor, Tensor]:
    graph, floored = Csr(offsets, cols), total.clamp(min=_FLOOR)
    grad = grad / floored[:, None]
    pull = graph.dots(grad, x)
    mean = graph.sums(pull * mask, len(x)).div_(floored).masked_fill_(total < _FLOOR, 0)
    pull.sub_(mean.index_select(0, graph.heads))
    torch.ops.aten.threshold_backward(pull, mask, 0, grad_input=pull)
    t_pull = pull.index_select(0, t_order)
    if (cols.data_ptr(), offsets.data_ptr()) == (t_cols.data_ptr(), t_offsets.data_ptr()):
        # The pattern is symmetric, and so the mask is.
        grad_units, grad_x = graph.product(t_pull.add_(pull), units), graph.product(mask, grad)
    else:
        transposed = Csr(t_offsets, t_cols)
        grad_units = graph.product(pull, units).add_(transposed.product(t_pull, units))
        grad_x = transposed.product(mask.index_select(0, t_order), grad)
    return unit_backward(grad_units, units, inverse_norm / 2), grad_x


def _side_by_side(weights: Tensor) -> Tensor:
    """[K, D, d] as [D, K d]."""
    return weights.transpose(0, 1).flatten(1)


def intent_aggregate(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weight: Tensor,
    t_weight: Tensor,
    rows: Tensor | None,
    offsets: Tensor,
    cols: Tensor,
    t_offsets: Tensor,
    t_cols: Tensor,
    t_order: Tensor,
    negative_slope: float,
    bf16: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    m = selected("intent_aggregate", Csr(offsets, cols).product(weight, x), rows)
    x = selected("intent_aggregate", x, rows)
    flat1, flat2 = _side_by_side(w1), _side_by_side(w2)
    out = x.new_empty(len(x), flat1.shape[1])
    signs = torch.empty_like(out, dtype=torch.int8)
    for b in blocks.of_table(x, max(flat1.shape)):
        torch.mm(x[b] + m[b], flat1, out=out[b]).addmm_(x[b] * m[b], flat2)
        signs[b] = out[b].sign()
        F.leaky_relu_(out[b], negative_slope)
    return out.view(len(x), *w1.shape[::2]), m, signs


def intent_aggregate_backward(
    grad: Tensor,
    m: Tensor,
    signs: Tensor,
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weight: Tensor,
    t_weight: Tensor,
    rows: Tensor | None,
    offsets: Tensor,
    cols: Tensor,
    t_offsets: Tensor,
    t_cols: Tensor,
    t_order: Tensor,
    negative_slope: float,
    bf16: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    nodes, x = len(x), selected("intent_aggregate", x, rows)
    flat1, flat2 = _side_by_side(w1), _side_by_side(w2)
    grad_x, grad_m = torch.empty_like(m), torch.empty_like(m)
    grad_w1, grad_w2 = torch.zeros_like(flat1), torch.zeros_like(flat2)
    for b in blocks.of_table(x, max(flat1.shape)):
        inner = torch.ops.aten.leaky_relu_backward(
            grad[b].flatten(1), signs[b].float(), negative_slope, False
        )
        grad_w1.addmm_((x[b] + m[b]).T, inner)
        grad_w2.addmm_((x[b] * m[b]).T, inner)
        added, multiplied = inner @ flat1.T, inner @ flat2.T
        torch.addcmul(added, multiplied, m[b], out=grad_x[b])
        torch.addcmul(added, multiplied, x[b], out=grad_m[b])
    grad_x = spread(grad_x, rows, nodes)
    grad_x += Csr(t_offsets, t_cols).product(t_weight, spread(grad_m, rows, nodes))
    grad_w1, grad_w2 = (g.unflatten(1, w1.shape[::2]).transpose(0, 1) for g in (grad_w1, grad_w2))
    return grad_x, grad_w1, grad_w2
