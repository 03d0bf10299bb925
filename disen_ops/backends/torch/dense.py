"""The passes of unit vectors, attention and the walk."""

import torch
from torch import Tensor

from disen_ops.backends.torch import blocks


def unit(v: Tensor) -> tuple[Tensor, Tensor]:
    norm = torch.linalg.vector_norm(v, dim=-1)
    inverse = norm.reciprocal().masked_fill_(norm < 1e-12, 0)
    return v * inverse[..., None], inverse


def unit_backward(grad: Tensor, units: Tensor, inverse_norm: Tensor) -> Tensor:
    out = grad * units
    torch.addcmul(grad, units, out.sum(dim=-1, keepdim=True), value=-1, out=out)
    return out.mul_(inverse_norm[..., None])


def intent_attention(
    x: Tensor, prototypes: Tensor, keep: bool, bf16: bool
) -> tuple[Tensor, Tensor]:
    intents = prototypes.shape[1]
    out, kept = x.new_empty(x.shape), x.new_empty((len(x), intents) if keep else 0)
    for b in blocks.of_table(x, max(prototypes.shape)):
        weights = torch.softmax(x[b] @ prototypes, 1, out=kept[b] if keep else None)
        torch.mm(weights, prototypes.T, out=out[b])
    return out, kept


def intent_attention_backward(
    grad: Tensor, x: Tensor, prototypes: Tensor, kept: Tensor | None, bf16: bool
) -> tuple[Tensor, Tensor]:
    grad_x, grad_prototypes = x.new_empty(x.shape), x.new_zeros(prototypes.shape)
    for b in blocks.of_table(x, max(prototypes.shape)):
        weights = (x[b] @ prototypes).softmax(dim=1) if kept is None else kept[b]
        logits = torch.ops.aten._softmax_backward_data(grad[b] @ prototypes, weights, 1, x.dtype)
        torch.mm(logits, prototypes.T, out=grad_x[b])
        grad_prototypes.addmm_(x[b].T, logits).addmm_(grad[b].T, weights)
    return grad_x, grad_prototypes


def squared_distances(z: Tensor) -> Tensor:
    """[K, B, B] from [K, B, d], by products in float64: in float32 close rows would cancel."""
    if z.is_mps:  # which has no float64
        return torch.cdist(z, z, compute_mode="donot_use_mm_for_euclid_dist").square_()
    intents, rows, width = z.shape
    out, z = z.new_empty(intents, rows, rows), z.double()
    # Norms a few roundings short take equal rows below 0, and so to exactly 0.
    norms = z.square().sum(dim=-1, keepdim=True).mul_(1 - (width + 2) * 2**-51)
    ones = torch.ones_like(norms)
    left, right = torch.cat([-2 * z, norms, ones], dim=-1), torch.cat([z, ones, norms], dim=-1).mT
    for b in blocks.of_rows(z, rows, 2 * intents * rows, 2**19 // max(intents * rows, 1)):
        out[:, b] = left[:, b] @ right
    return out.clamp_(min=0)


def affinities(z: Tensor, temperature: float, squared: bool = False) -> Tensor:
    """[K, B, B] from [K, B, d]: a walk's steps, before their rows are divided by their sums."""
    distances = squared_distances(z) if squared else squared_distances(z).sqrt_()
    return distances.mul_(-1 / temperature).exp_()


def affinity_walk(z: Tensor, steps: int, temperature: float, alpha: float, squared: bool) -> Tensor:
    transition = affinities(z.transpose(0, 1), temperature, squared)
    transition /= transition.sum(dim=-1, keepdim=True)
    walk = transition.matrix_power(steps).mul_(1 - alpha)
    walk.diagonal(dim1=1, dim2=2).add_(alpha)
    return walk
