"""DGCF's routing in expert torch: an intent at a time, on prepared graphs, with no [E, K, d].

Tables are [K, N, d] and edge values [K, E], so that every sparse kernel reads contiguous memory
and the softmax runs along whole rows.
"""

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .expert import uncut


class _Product(Function):
    @staticmethod
    def forward(ctx, layer, weight, x):
        ctx.layer, ctx.inputs = layer, (weight.detach(), x.detach())
        return layer.product(*ctx.inputs)

    @staticmethod
    def backward(ctx, grad):
        layer, (weight, x), grad = ctx.layer, ctx.inputs, grad.contiguous()
        if not ctx.needs_input_grad[1]:  # the first iteration's, which are symmetric
            return None, None, layer.product(weight, grad)
        return None, layer.csr.dots(grad, x), layer.product(weight, grad, transposed=True)


class _Dots(Function):
    @staticmethod
    def forward(ctx, layer, a, b):
        ctx.layer, ctx.inputs = layer, (a.detach(), b.detach())
        return layer.csr.dots(*ctx.inputs)

    @staticmethod
    def backward(ctx, grad):
        layer, (a, b), grad = ctx.layer, ctx.inputs, grad.contiguous()
        return None, layer.product(grad, b), layer.product(grad, a, transposed=True)


class _Degrees(Function):
    @staticmethod
    def forward(ctx, layer, shares):
        ctx.csr = csr = layer.csr
        return torch.stack([csr.sums(share, csr.rows) for share in shares.detach()])

    @staticmethod
    def backward(ctx, grad):
        return None, torch.stack([row.index_select(0, ctx.csr.heads) for row in grad])


class IntentRouting:
    def __init__(self, graph, iterations):
        self.csr, self.order = uncut(graph.offsets, graph.cols), graph.t_order
        self.equal, self.iterations = graph.binary().normalized().weight, iterations

    def product(self, weight, x, transposed=False):
        weights = (w.index_select(0, self.order) for w in weight) if transposed else weight
        return torch.stack([self.csr.product(*pair) for pair in zip(weights, x, strict=True)])

    def __call__(self, x):
        out = _Product.apply(self, self.equal[None], x.flatten(1)[None]).view_as(x).transpose(0, 1)
        x, logits = x.transpose(0, 1).contiguous(), None
        keys = F.normalize(x, dim=-1).tanh()
        for _ in range(self.iterations - 1):
            gains = _Dots.apply(self, F.normalize(out.contiguous(), dim=-1), keys)
            logits = gains if logits is None else logits + gains
            shares = logits.softmax(dim=0)
            root = _Degrees.apply(self, shares).clamp(min=1e-12).rsqrt()[..., None]
            out = root * _Product.apply(self, shares, root * x)
        return out.transpose(0, 1)
