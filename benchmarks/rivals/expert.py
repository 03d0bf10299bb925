"""Expert torch: the package's own `torch` back end, and the quicker ways that it must forgo.

Those give up a guarantee: memory, exact distances, repeatable bits on a GPU, or the order of ties.
"""

import contextlib
import functools

import torch
import torch.nn.functional as F
from torch.autograd import Function

from disen_ops.backends import kernels, scope
from disen_ops.backends.torch import blocks, dense, sparse
from disen_ops.backends.torch.csr import Csr
from disen_ops.ops import intent_attention

EXPERT, CORNERS, BARE = "expert torch", "torch cutting corners", "bare torch"
_ALL = dict.fromkeys(kernels.ops, "torch")


def back_end():
    return scope.forcing(_ALL)


def _gram_distances(z):
    """In float32, which is inexact between close rows."""
    norms = z.square().sum(dim=-1, keepdim=True)
    ones = torch.ones_like(norms)
    squares = torch.cat([-2 * z, norms, ones], dim=-1) @ torch.cat([z, ones, norms], dim=-1).mT
    squares.diagonal(dim1=-2, dim2=-1).zero_()
    return squares.clamp_(min=0)


def uncut(offsets, cols):
    """On a CPU it sums a hub's edges in one go, which is quicker and less exact."""
    csr = Csr(offsets, cols)
    csr.hubs = {}
    return csr


def _matrix_product(graph, weight, x):
    return graph.matrix(weight.contiguous(), len(x)) @ x


_ON_CPU = [
    (sparse, "Csr", functools.lru_cache(8)(uncut)),
    (dense, "squared_distances", _gram_distances),
    (intent_attention, "_keeps", lambda *_: True),
]
_CORNERS = {
    "cpu": _ON_CPU,
    "cuda": [*_ON_CPU, (Csr, "product", _matrix_product), (Csr, "dots", Csr.sampled_dots)],
}


@contextlib.contextmanager
def cutting_corners(device):
    """The back end with graphs prepared once, Gram distances, kept attention, and cuSPARSE."""
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in _CORNERS[device]]
    try:
        for change in _CORNERS[device]:  # mock.patch would outlast a small op
            setattr(*change)
        with back_end():
            yield
    finally:
        for change in before:
            setattr(*change)


class _Linear(Function):
    @staticmethod
    def forward(ctx, forward, backward, x):
        ctx.transposed = backward
        return forward(x.detach())

    @staticmethod
    def backward(ctx, grad):
        return None, None, ctx.transposed(grad)


def bare_products(graph, prepare=uncut):
    """`propagate` as one stock call each way, with no checks and everything prepared."""
    sides = [(prepare(side.offsets, side.cols), side) for side in (graph, graph.T)]
    bags = (functools.partial(csr.product, side.weight) for csr, side in sides)
    matrices = (csr.matrix(side.weight, side.shape[1]).matmul for csr, side in sides)
    return {
        "embedding_bag": functools.partial(_Linear.apply, *bags),
        "torch CSR": functools.partial(_Linear.apply, *matrices),
    }


class _Intents(Function):
    """`propagate` with a weighting for each intent, whose tables are turned over only once."""

    @staticmethod
    def forward(ctx, sides, order, x, weight):
        ctx.sides, ctx.order = sides, order
        ctx.x, ctx.weight = x.detach().transpose(0, 1).contiguous(), weight.detach().T.contiguous()
        return torch.stack([sides[0].product(*p) for p in zip(ctx.weight, ctx.x, strict=True)], 1)

    @staticmethod
    def backward(ctx, grad):
        (csr, transposed), grad = ctx.sides, grad.transpose(0, 1).contiguous()
        weights = (weight.index_select(0, ctx.order) for weight in ctx.weight)
        grad_x = [transposed.product(*pair) for pair in zip(weights, grad, strict=True)]
        return None, None, torch.stack(grad_x, 1), csr.dots(grad, ctx.x).T


def bare_intents(graph):
    sides = [uncut(side.offsets, side.cols) for side in (graph, graph.T)]
    return functools.partial(_Intents.apply, sides, graph.t_order)


class _Masked(Function):
    """`masked_propagate` for a symmetric pattern only, and with no care for a mask of 0."""

    @staticmethod
    def forward(ctx, graph, csr, dots, keys, x):
        inverse = keys.norm(dim=1, keepdim=True).clamp_(min=1e-12).reciprocal_()
        units, x = keys * inverse, x.detach()
        mask = dots(units, units).add_(1).mul_(0.5)
        total = torch.segment_reduce(mask, "sum", offsets=graph.offsets, unsafe=True)
        scale = total.clamp_(min=1e-6).reciprocal_()[:, None]
        out = csr.product(mask, x).mul_(scale)
        ctx.prepared = graph.t_order, csr, dots
        ctx.save_for_backward(units, inverse, mask, scale, x, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        (order, csr, dots), (units, inverse, mask, scale, x, out) = ctx.prepared, ctx.saved_tensors
        grad = grad * scale
        pull = dots(grad, x).sub_(torch.linalg.vecdot(grad, out).index_select(0, csr.heads))
        grad_units = csr.product(pull.add_(pull.index_select(0, order)), units)
        radial = torch.linalg.vecdot(grad_units, units)[:, None]
        grad_keys = grad_units.addcmul_(units, radial, value=-1).mul_(inverse / 2)
        return None, None, None, grad_keys, csr.product(mask, grad)


def bare_masked(graph):
    csr = uncut(graph.offsets, graph.cols)
    pattern = csr.matrix(graph.weight, graph.shape[1])

    def dots(own, other):
        return torch.sparse.sampled_addmm(pattern, own, other.T, beta=0).values()

    return functools.partial(_Masked.apply, graph, csr, dots)


def bare_topk(queries, items, k):
    parts = blocks.of_rows(queries, len(queries), len(items) // 8, 96)
    found = [(queries[rows] @ items.T).topk(k) for rows in parts]
    return tuple(torch.cat(part) for part in zip(*found, strict=True))


def intent_attention_sdpa(x, prototypes):
    keys = prototypes.T.contiguous()[None, None]
    return F.scaled_dot_product_attention(x[None, None], keys, keys, scale=1.0)[0, 0]


class _Contrast(Function):
    """InfoNCE from a sweep's log-sums, expected positives, and each positive's sum of anchors."""

    @staticmethod
    def forward(ctx, sweep, a, p, temperature):
        log_sum, expected, pulled = sweep(a, p, temperature)
        ctx.grads, ctx.pull = (expected - p, pulled - a), 1 / (len(a) * temperature)
        return log_sum.mean() - (a * p).sum() * ctx.pull

    @staticmethod
    def backward(ctx, grad):
        return None, *(part * (grad * ctx.pull) for part in ctx.grads), None


def _info_nce(sweep, anchor, positive, *, temperature):
    return _Contrast.apply(sweep, F.normalize(anchor), F.normalize(positive), temperature)


def _bf16_sweep(a, p, temperature):
    total, expected, pulled = a.new_empty(len(a), 1), torch.empty_like(a), torch.zeros_like(p)
    queries, keys = (a / temperature).bfloat16(), p.bfloat16()
    for rows in blocks.of_rows(a, len(a), len(p), 200):
        weights = (queries[rows] @ keys.T).exp_()
        total[rows], expected[rows] = weights.sum(dim=1, keepdim=True), weights @ keys
        pulled += ((a[rows] / total[rows]).bfloat16().T @ weights).T
    return total.log(), expected.div_(total), pulled


def _attend(queries, keys, scale, bias=None):
    """Attention over the keys themselves, with the log-sums that torch's public call drops."""
    q, k, aten = queries[None, None], keys[None, None], torch.ops.aten
    bias = None if bias is None else bias.expand(1, 1, len(queries), -1)
    if q.is_cuda:
        found = aten._scaled_dot_product_efficient_attention(q, k, k, bias, True, scale=scale)
    else:
        found = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, k, attn_mask=bias, scale=scale
        )
    return found[0][0, 0], found[1][0, 0, : len(queries)]


def _sdpa_sweep(a, p, temperature):
    expected, log_sum = _attend(a, p, 1 / temperature)
    mean, log_mass = _attend(p, a, 1 / temperature, -log_sum)
    return log_sum, expected, mean * log_mass.exp()[:, None]


info_nce_bf16 = functools.partial(_info_nce, _bf16_sweep)
info_nce_sdpa = functools.partial(_info_nce, _sdpa_sweep)
