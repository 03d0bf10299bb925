import functools
from typing import Any

import torch
from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import dense
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks

_check = Checks("affinity_walk", z="B K d")


@kernels.register
def affinity_walk(
    z: Tensor, *, steps: int, temperature: float, alpha: float, squared: bool = False
) -> Tensor:
    """High-order similarity within a batch, for each intent (DisCo, Eq. 3-4).

    Computes this for each k, with half of each matrix product::

        P = softmax_j(-dist(z[i, k], z[j, k]) / temperature)
        alpha * I + (1 - alpha) * matrix_power(P, steps)

    Equal rows are at a distance of exactly 0, with gradient 0. The result is a training target,
    so its backward pass is plain torch.

    Args:
        z: [B, K, d], with B at most 32,768.
        squared: use the squared Euclidean distance.

    Returns:
        [K, B, B], with rows that sum to 1.
    """
    dtype = _check.tensors(z)
    _check.temperature("temperature", temperature)
    _check.walk(z, steps, alpha)
    backend = choice.choose("affinity_walk", dtype, z)
    if steps == 0 or backend == "reference":
        return reference.affinity_walk(
            z, steps=steps, temperature=temperature, alpha=alpha, squared=squared
        )
    out: Tensor = _forward(backend, z.float(), steps, temperature, alpha, squared)
    return out.to(dtype)


def _fake(z: Tensor, *_: Any) -> Tensor:
    return z.new_empty(z.shape[1], z.shape[0], z.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.settings = dict(zip(("steps", "temperature", "alpha", "squared"), inputs[1:], strict=True))


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    # A symbolic number arrives as a float64 tensor, which would widen the whole walk.
    settings: Any = {k: v.float() if isinstance(v, Tensor) else v for k, v in ctx.settings.items()}
    walk = functools.partial(reference.affinity_walk, **settings)
    return tuple(torch.func.vjp(walk, *ctx.saved_tensors)[1](grad))


_forward = registry.forward_pass(dense.affinity_walk, _fake, _save, _gradients)
