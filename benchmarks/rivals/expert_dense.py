"""Expert torch for the dense ops: cache-sized blocks, in-place steps, and gradients formed in the
forward sweep. The functions take the same arguments as ours."""

import torch
import torch.nn.functional as F
from torch.autograd import Function


def _blocks(rows, like, size):
    size = max(size, 4096) if like.is_cuda else size
    return [slice(start, start + size) for start in range(0, rows, size)]


class _Formed(Function):
    """A loss whose gradients, for the inputs that need one, `sweep` returns beside it."""

    @staticmethod
    def forward(ctx, sweep, *inputs):
        loss, *ctx.grads = sweep(*inputs)
        return loss

    @staticmethod
    def backward(ctx, grad):
        return None, *(part * grad for part in ctx.grads)


def intent_attention_sdpa(x, prototypes):
    keys = prototypes.T.contiguous()[None, None]
    return F.scaled_dot_product_attention(x[None, None], keys, keys, scale=1.0)[0, 0]


class _IntentAttention(Function):
    @staticmethod
    def forward(ctx, x, prototypes):
        out, ctx.weights = torch.empty_like(x), []
        for rows in _blocks(len(x), x, 2048):
            ctx.weights.append((x[rows] @ prototypes).softmax(dim=1))
            torch.mm(ctx.weights[-1], prototypes.T, out=out[rows])
        ctx.save_for_backward(x, prototypes)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, prototypes = ctx.saved_tensors
        grad_x, grad_prototypes = torch.empty_like(x), torch.zeros_like(prototypes)
        for rows, weights in zip(_blocks(len(x), x, 2048), ctx.weights, strict=True):
            logits = torch._softmax_backward_data(grad[rows] @ prototypes, weights, 1, x.dtype)
            torch.mm(logits, prototypes.T, out=grad_x[rows])
            grad_prototypes.addmm_(x[rows].T, logits).addmm_(grad[rows].T, weights)
        return grad_x, grad_prototypes


intent_attention = _IntentAttention.apply


def info_nce(anchor, positive, *, temperature, bf16=False):
    """Cosines are bounded, so this takes exp with no maximum: sound above temperature 0.02."""

    def sweep(a, p):
        scaled, total, pull = a / temperature, a.new_empty(len(a), 1), 1 / (len(a) * temperature)
        grad_a, grad_p = torch.empty_like(a), -a
        queries, keys = (t.bfloat16() if bf16 else t for t in (scaled, p))
        for rows in _blocks(len(a), a, 200):
            weights = (queries[rows] @ keys.T).exp_()
            if bf16:  # a product cannot write to float32
                total[rows], grad_a[rows] = weights.sum(dim=1, keepdim=True), weights @ keys
                grad_p += ((a[rows] / total[rows]).bfloat16().T @ weights).T
            else:
                torch.sum(weights, dim=1, keepdim=True, out=total[rows])
                torch.mm(weights, p, out=grad_a[rows])
                grad_p.addmm_(weights.T, a[rows] / total[rows])
        loss = total.log().mean() - (scaled * p).sum() / len(a)
        return loss, grad_a.div_(total).sub_(p).mul_(pull), grad_p.mul_(pull)

    return _Formed.apply(sweep, F.normalize(anchor), F.normalize(positive))


def _affinity(z, temperature):
    """[..., B, B] from the Gram matrix, which is quick but inexact between close rows."""
    norms = z.square().sum(dim=-1, keepdim=True)
    ones = torch.ones_like(norms)
    squares = torch.cat([-2 * z, norms, ones], dim=-1) @ torch.cat([z, ones, norms], dim=-1).mT
    squares.diagonal(dim1=-2, dim2=-1).zero_()
    return squares.clamp_(min=0).sqrt_().mul_(-1 / temperature).exp_()


def affinity_walk(z, *, steps, temperature, alpha):
    transition = _affinity(z.transpose(0, 1), temperature)
    transition /= transition.sum(dim=-1, keepdim=True)
    walk = torch.linalg.matrix_power(transition, steps).mul_(1 - alpha)
    walk.diagonal(dim1=1, dim2=2).add_(alpha)
    return walk


def _intent_groups(z):
    """All intents at once while their [B, B] matrices fit a CPU's cache, else one at a time."""
    intents, rows, _ = z.shape
    return _blocks(intents, z, intents if intents * rows * rows <= 2**21 else 1)


def intra_domain_loss(online, target, *, temperature, steps, affinity_temperature, alpha):
    keys = F.normalize(target, dim=-1).transpose(0, 1).contiguous()

    def sweep(a):
        loss, grad, terms = 0, torch.empty_like(a), a.shape[0] * a.shape[1]
        for k in _intent_groups(a):
            affinity, mean = _affinity(keys[k], affinity_temperature), keys[k]
            degree = affinity.sum(dim=-1, keepdim=True)
            for _ in range(steps):
                mean = (affinity @ mean).div_(degree)
            mean = torch.lerp(mean, keys[k], alpha)
            scaled = a[k] / temperature
            weights = torch.bmm(scaled, keys[k].mT, out=affinity).exp_()
            total = weights.sum(dim=-1, keepdim=True)
            loss = loss + total.log().sum() - (scaled * mean).sum()
            torch.sub((weights @ keys[k]).div_(total), mean, out=grad[k])
        return loss / terms, grad.div_(terms * temperature)

    return _Formed.apply(sweep, F.normalize(online, dim=-1).transpose(0, 1).contiguous())


def inter_domain_loss(decoded, target, log_prior, walk, *, temperature):
    keys = F.normalize(target, dim=-1).transpose(0, 1).contiguous()

    def sweep(a, prior):
        loss, grad_a, grad_prior = 0, torch.empty_like(a), torch.empty_like(prior)
        for rows in _blocks(len(walk), a, max(64, 2**20 // (len(a) * len(walk)))):
            joint = ((a[:, rows] / temperature) @ keys.mT).exp_()
            joint *= prior[:, rows] / joint.sum(dim=-1, keepdim=True)
            mixture = joint.sum(dim=0)
            ratio = walk[rows] / mixture
            loss = loss - mixture.log_().mul_(walk[rows]).sum()
            posterior = joint * ratio
            grad_prior[:, rows] = posterior.sum(dim=-1, keepdim=True) / prior[:, rows]
            grad_a[:, rows] = posterior.addcmul_(joint, grad_prior[:, rows], value=-1) @ keys
        return loss / len(walk), grad_a.div_(-len(walk) * temperature), grad_prior.div_(-len(walk))

    units = F.normalize(decoded, dim=-1).transpose(0, 1).contiguous()
    return _Formed.apply(sweep, units, log_prior.exp().T[:, :, None])


def topk(queries, items, k):
    parts = [(queries[rows] @ items.T).topk(k) for rows in _blocks(len(queries), queries, 96)]
    return tuple(torch.cat(part) for part in zip(*parts, strict=True))
