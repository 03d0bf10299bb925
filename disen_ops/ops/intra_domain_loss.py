from typing import Any

from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import losses
from disen_ops.common.precision import loss_dtype
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks

_check = Checks("intra_domain_loss", online="B K d", target="B K d")


@kernels.register
def intra_domain_loss(
    online: Tensor,
    target: Tensor,
    *,
    temperature: float,
    steps: int,
    affinity_temperature: float,
    alpha: float,
) -> Tensor:
    """Cross entropy between the walk on a batch and its similarities (DisCo, Eq. 5-6).

    Computes the mean of this over i and k, through thin products and with no matrix power::

        T = affinity_walk(unit(target), steps=steps, temperature=affinity_temperature, alpha=alpha)
        -sum_j T[k, i, j] * log_softmax_j(cos(online[i, k], target[j, k]) / temperature)

    Args:
        online: [B, K, d], with B at most 32,768.
        target: [B, K, d], a constant.
    """
    dtype = _check.tensors(online, target)
    _check.temperature("temperature", temperature)
    _check.temperature("affinity_temperature", affinity_temperature)
    _check.walk(target, steps, alpha)
    backend = choice.choose("intra_domain_loss", dtype, online, target)
    if backend == "reference":
        return reference.intra_domain_loss(
            online,
            target,
            temperature=temperature,
            steps=steps,
            affinity_temperature=affinity_temperature,
            alpha=alpha,
        )
    settings = temperature, steps, affinity_temperature, alpha
    choices = kernels.reduces_precision(online), registry.wants_grad(online)
    tensors = online.float(), target.detach().float()
    loss: Tensor = _forward(backend, *tensors, *settings, *choices)[0]
    return loss.to(loss_dtype(online, dtype))


def _fake(online: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return online.new_empty(()), registry.empty_if(rest[-1], online, online)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    return (ctx.saved_tensors[0] * grad,)


_forward = registry.forward_pass(losses.intra_domain_loss, _fake, _save, _gradients)
