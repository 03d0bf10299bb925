from typing import Any

from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import losses
from disen_ops.common.precision import loss_dtype
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks

_check = Checks("logsumexp_scores", a="B D", b="M D")


@kernels.register
def logsumexp_scores(a: Tensor, b: Tensor, *, temperature: float = 1.0) -> Tensor:
    """The log of each row's softmax denominator, as contrastive losses need it.

    Computes this with no [B, M] matrix, in the forward or the backward pass:

        (a @ b.T / temperature).logsumexp(dim=1)

    The rows are not normalised. Each row's largest score is subtracted before the exponential, so
    large scores do not overflow. Under autocast the products and the result stay in float32.

    Args:
        a: [B, D].
        b: [M, D]. If it has no rows, every result is -inf.
        temperature: divides the scores.

    Returns:
        [B], differentiable in `a` and `b`.
    """
    dtype = _check.tensors(a, b)
    _check.temperature("temperature", temperature)
    backend = choice.choose("logsumexp_scores", dtype, a, b)
    if backend == "reference" or b.shape[0] == 0:
        return reference.logsumexp_scores(a, b, temperature=temperature)
    out: Tensor = _forward(backend, a.float(), b.float(), temperature)
    return out.to(loss_dtype(a, dtype))


def _fake(a: Tensor, b: Tensor, temperature: float) -> Tensor:
    return a.new_empty(a.shape[0])


def _fake_backward(
    grad: Tensor, a: Tensor, b: Tensor, temperature: float, want_b: bool
) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.shape), registry.empty_if(want_b, b, a)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, ctx.temperature = inputs
    ctx.save_for_backward(a, b)


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    want_a, want_b = ctx.needs_input_grad[:2]
    grad_a, grad_b = _backward(ctx, grad, *ctx.saved_tensors, ctx.temperature, want_b)
    return grad_a if want_a else None, grad_b if want_b else None


_forward = registry.forward_pass(losses.logsumexp_scores, _fake, _save, _gradients)
_backward = registry.backward_pass(losses.logsumexp_scores_backward, _fake_backward)
