from typing import Any

from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import losses
from disen_ops.common.precision import loss_dtype
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks

_check = Checks("inter_domain_loss", decoded="B K d", target="B K d", log_prior="B K", walk="B B")


@kernels.register
def inter_domain_loss(
    decoded: Tensor, target: Tensor, log_prior: Tensor, walk: Tensor, *, temperature: float
) -> Tensor:
    """Cross entropy between a walk and a mixture of intents' similarities (DisCo, Eq. 9-15).

    Computes the mean of this over i, with no [K, B, B] tensor and no epsilon::

        log_p[k, i, j] = log_softmax_j(cos(decoded[i, k], target[j, k]) / temperature)
        -sum_j walk[i, j] * logsumexp_k(log_prior[i, k] + log_p[k, i, j])

    Args:
        decoded: [B, K, d], the users' source intents in the target domain's space.
        target: [B, K, d], a constant.
        log_prior: [B, K].
        walk: [B, B], a constant.
    """
    dtype = _check.tensors(decoded, target, log_prior, walk)
    _check.temperature("temperature", temperature)
    backend = choice.choose("inter_domain_loss", dtype, decoded, target, log_prior, walk)
    if backend == "reference":
        return reference.inter_domain_loss(
            decoded, target, log_prior, walk, temperature=temperature
        )
    tensors = decoded.float(), target.detach().float(), log_prior.float(), walk.detach().float()
    choices = registry.wants_grad(decoded, log_prior), kernels.reduces_precision(decoded)
    loss: Tensor = _forward(backend, *tensors, temperature, *choices)[0]
    return loss.to(loss_dtype(decoded, dtype))


def _fake(decoded: Tensor, target: Tensor, log_prior: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    grads = (registry.empty_if(rest[-2], like, decoded) for like in (decoded, log_prior))
    return decoded.new_empty(()), *grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    grad_decoded, grad_log_prior = ctx.saved_tensors
    return grad_decoded * grad, None, grad_log_prior * grad


_forward = registry.forward_pass(losses.inter_domain_loss, _fake, _save, _gradients)
