"""The pass of `softmax_loss`: batched products over the groups, and two sparse ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops.backends.torch import blocks
from disen_ops.backends.torch.csr import Csr
from disen_ops.backends.torch.dense import unit, unit_backward


def _dealt(table: Tensor, groups: int, fill: float = 0) -> Tensor:
    """[groups, n, D] from [about groups * n, D]."""
    padded = F.pad(table, (0, 0, 0, -len(table) % groups), value=fill)
    return padded.view(-1, groups, table.shape[1]).transpose(0, 1).contiguous()


def _collected(dealt: Tensor, count: int) -> Tensor:
    return dealt.transpose(0, 1).flatten(0, 1)[:count]


def _placed(values: Tensor, ids: Tensor, size: int) -> Tensor:
    return values.new_zeros(size, *values.shape[1:]).index_copy_(0, ids, values)


def _sweep(
    queries: Tensor, keys: Tensor, bias: Tensor, share: Tensor, want_grad: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each query's log-sum and expected key; each key's weighted sum of queries, and of 1."""
    groups, rows, width = len(queries), queries.shape[1], keys.shape[1]
    log_sum, expected = torch.empty_like(share), torch.empty_like(queries)
    pushed, mass = torch.zeros_like(keys), torch.zeros_like(bias)
    cpu_rows = min(max(200, 2**19 // width), 2048)  # a product's longer sums would drift
    for g in blocks.of_rows(keys, groups, rows * width, 2**19 // max(rows * width, 1)):
        for b in blocks.of_rows(keys, rows, width, cpu_rows):
            terms = torch.baddbmm(bias[g].mT, queries[g, b], keys[g].mT)
            shift = terms.amax(dim=-1, keepdim=True)
            total = terms.sub_(shift).exp_().sum(dim=-1, keepdim=True)
            log_sum[g, b] = total.log().add_(shift)
            if want_grad:
                factor = share[g, b] / total
                expected[g, b] = (terms @ keys[g]).div_(total)
                pushed[g].baddbmm_(terms.mT, queries[g, b] * factor)
                mass[g] += terms.mT @ factor  # baddbmm_ would add each term to the total
    return log_sum, expected, pushed, mass


def softmax_loss(
    users: Tensor,
    items: Tensor,
    user_weight: Tensor | None,
    item_bias: Tensor | None,
    weight: Tensor,
    t_weight: Tensor,
    offsets: Tensor,
    cols: Tensor,
    t_offsets: Tensor,
    t_cols: Tensor,
    user_order: Tensor | None,
    item_order: Tensor | None,
    groups: int,
    temperature: float,
    bf16: bool,
    want_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    def outputs(loss: Tensor, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        inputs = users, items, user_weight, item_bias
        a, b, c, d = (
            grad if want_grad and given is not None else users.new_empty(0)
            for grad, given in zip(grads, inputs, strict=True)
        )
        return loss, a, b, c, d

    height, width = len(users), len(items)
    graph, transposed = Csr(offsets, cols), Csr(t_offsets, t_cols)
    if graph.edges == 0:
        return outputs(*map(users.new_zeros, ((), users.shape, items.shape, (height,), (width,))))
    if user_order is None or item_order is None:
        user_order, item_order = (torch.arange(n, device=users.device) for n in (height, width))
    totals = graph.sums(weight, width)
    absent = totals.index_select(0, user_order) == 0
    if blocks.on_cpu(users):
        ids = user_order[~absent]
    else:
        ids = user_order.index_select(0, absent.byte().argsort(stable=True))
    totals = totals.index_select(0, ids)[:, None]
    absent = totals == 0
    part = totals.reciprocal().masked_fill_(absent, 0)
    share = torch.ones_like(part)
    if user_weight is not None:
        share = user_weight.index_select(0, ids)[:, None]
    whole = share.masked_fill_(absent, 0).sum()
    inverse_whole = whole.reciprocal().masked_fill_(whole == 0, 0)
    share *= inverse_whole

    (a, inverse), n = unit(users.index_select(0, ids).masked_fill_(absent, 0)), unit(items)
    bias = items.new_zeros(width, 1) if item_bias is None else item_bias[:, None]
    queries = a / temperature
    log_sum, expected, pushed, mass = _sweep(
        _dealt(queries, groups),
        _dealt(n[0].index_select(0, item_order), groups),
        _dealt(bias.index_select(0, item_order), groups, -torch.inf),
        _dealt(share, groups),
        want_grad,
    )
    positive = graph.product(weight, n[0]).index_select(0, ids).mul_(part)
    losses = _collected(log_sum, len(ids)) - (queries * positive).sum(dim=1, keepdim=True)
    if item_bias is not None:
        losses -= graph.product(weight, bias).index_select(0, ids) * part
    loss = (losses.masked_fill_(absent, 0) * share).sum()
    if not want_grad:
        return outputs(loss, *[loss] * 4)

    pulls = share * part
    grad_a = (_collected(expected, len(ids)) - positive).mul_(share / temperature)
    grad_n = _placed(_collected(pushed, width), item_order, width)
    grad_n -= transposed.product(t_weight, _placed(queries.mul_(pulls), ids, height))
    grad_bias = _placed(_collected(mass, width), item_order, width)
    grad_bias -= transposed.product(t_weight, _placed(pulls, ids, height))
    grad_weight = (losses - loss).mul_(inverse_whole).masked_fill_(absent, 0)
    return outputs(
        loss,
        _placed(unit_backward(grad_a, a, inverse), ids, height),
        unit_backward(grad_n, *n),
        _placed(grad_weight[:, 0], ids, height),
        grad_bias[:, 0],
    )
