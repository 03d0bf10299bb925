"""Expert torch for the sparse ops: the fastest stock kernels, under hand-written backward passes.

The functions take the same arguments as ours, so that a model can run on either.
"""

import functools

import torch
import torch.nn.functional as F
from torch.autograd import Function


class Sparse:
    """A graph in the forms that torch's kernels want, prepared once."""

    def __init__(self, graph):
        self.shape, self.cols, self.offsets = graph.shape, graph.cols, graph.offsets.int()
        self.heads, self.tails = graph.edges()
        self.long_offsets = graph.offsets
        self.csr = self.matrix(graph.weight)

    def matrix(self, weight):
        return torch.sparse_csr_tensor(
            self.offsets, self.cols, weight, self.shape, check_invariants=False
        )

    def product(self, weight, x):
        if x.is_cuda:
            return self.matrix(weight) @ x
        return F.embedding_bag(
            self.cols,
            x,
            self.offsets,
            mode="sum",
            per_sample_weights=weight,
            include_last_offset=True,
        )

    def dots(self, own, other):
        return torch.sparse.sampled_addmm(self.csr, own, other.T, beta=0).values()

    def row_sums(self, values):
        return torch.segment_reduce(values, "sum", offsets=self.long_offsets, unsafe=True)


@functools.lru_cache(maxsize=4)
def prepared(graph):
    """A graph and its transpose."""
    return Sparse(graph), Sparse(graph.T)


class _Propagate(Function):
    @staticmethod
    def forward(ctx, graph, x):
        ctx.graph = graph
        return prepared(graph)[0].product(graph.weight, x.detach())

    @staticmethod
    def backward(ctx, grad):
        return None, prepared(ctx.graph)[1].product(ctx.graph.t_weight, grad.contiguous())


propagate = _Propagate.apply


class _PropagateCsr(Function):
    @staticmethod
    def forward(ctx, graph, x):
        ctx.graph = graph
        return prepared(graph)[0].csr @ x

    @staticmethod
    def backward(ctx, grad):
        return None, prepared(ctx.graph)[1].csr @ grad


propagate_csr = _PropagateCsr.apply


class _PropagateIntents(Function):
    @staticmethod
    def forward(ctx, graph, x, weight):
        ctx.graph = graph
        ctx.x, ctx.weight = x.detach().transpose(0, 1).contiguous(), weight.detach().T.contiguous()
        sparse = prepared(graph)[0]
        return torch.stack(
            [sparse.product(*pair) for pair in zip(ctx.weight, ctx.x, strict=True)], 1
        )

    @staticmethod
    def backward(ctx, grad):
        sparse, transposed = prepared(ctx.graph)
        grad = grad.transpose(0, 1).contiguous()
        grad_x = [
            transposed.product(weight.index_select(0, ctx.graph.t_order), part)
            for weight, part in zip(ctx.weight, grad, strict=True)
        ]
        grad_weight = [sparse.dots(*pair) for pair in zip(grad, ctx.x, strict=True)]
        return None, torch.stack(grad_x, 1), torch.stack(grad_weight).T


propagate_intents = _PropagateIntents.apply


class _MaskedPropagate(Function):
    """For a symmetric pattern, whose mask is its own transpose."""

    @staticmethod
    def forward(ctx, graph, keys, x):
        sparse, x = prepared(graph)[0], x.detach()
        inverse = keys.norm(dim=1, keepdim=True).clamp_(min=1e-12).reciprocal_()
        units = keys * inverse
        mask = sparse.dots(units, units).add_(1).mul_(0.5)
        scale = sparse.row_sums(mask).clamp_(min=1e-6).reciprocal_()[:, None]
        out = sparse.product(mask, x).mul_(scale)
        ctx.graph = graph
        ctx.save_for_backward(units, inverse, mask, scale, x, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        units, inverse, mask, scale, x, out = ctx.saved_tensors
        sparse, h = prepared(ctx.graph)[0], grad * scale
        pull = sparse.dots(h, x).sub_(torch.linalg.vecdot(h, out).index_select(0, sparse.heads))
        grad_units = sparse.product(pull.add_(pull.index_select(0, ctx.graph.t_order)), units)
        radial = torch.linalg.vecdot(grad_units, units)[:, None]
        grad_keys = grad_units.addcmul_(units, radial, value=-1).mul_(inverse / 2)
        return None, grad_keys, sparse.product(mask, h)


masked_propagate = _MaskedPropagate.apply


def _blocks(x):
    """Slices of rows whose temporaries stay in a CPU's cache."""
    size = len(x) if x.is_cuda else 4096
    return [slice(start, start + size) for start in range(0, len(x), size)]


class _IntentAggregate(Function):
    @staticmethod
    def forward(ctx, graph, x, w1, w2, slope):
        m = prepared(graph)[0].product(graph.weight, x.detach())
        flat = [w.transpose(0, 1).flatten(1) for w in (w1, w2)]
        out = x.new_empty(len(x), flat[0].shape[1])
        for rows in _blocks(x):
            torch.mm(x[rows] + m[rows], flat[0], out=out[rows]).addmm_(x[rows] * m[rows], flat[1])
            F.leaky_relu_(out[rows], slope)
        ctx.graph, ctx.slope, ctx.intents = graph, slope, len(w1)
        ctx.save_for_backward(x, m, out, *flat)
        return out.view(len(x), len(w1), -1)

    @staticmethod
    def backward(ctx, grad):
        x, m, out, w1, w2 = ctx.saved_tensors
        grad_x, grad_m, grad_w = (
            torch.empty_like(x),
            torch.empty_like(x),
            w1.new_zeros(2, *w1.shape),
        )
        for rows in _blocks(x):
            inner = torch.ops.aten.leaky_relu_backward(
                grad[rows].flatten(1), out[rows], ctx.slope, True
            )
            grad_w[0].addmm_((x[rows] + m[rows]).T, inner)
            grad_w[1].addmm_((x[rows] * m[rows]).T, inner)
            added, multiplied = inner @ w1.T, inner @ w2.T
            torch.addcmul(added, multiplied, m[rows], out=grad_x[rows])
            torch.addcmul(added, multiplied, x[rows], out=grad_m[rows])
        grad_x += prepared(ctx.graph)[1].product(ctx.graph.t_weight, grad_m)
        return None, grad_x, *grad_w.unflatten(2, (ctx.intents, -1)).transpose(1, 2), None


def intent_aggregate(graph, x, w1, w2, negative_slope=0.05):
    return _IntentAggregate.apply(graph, x, w1, w2, negative_slope)
