from typing import Any

from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import dense
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks

_check = Checks("intent_attention", x="N D", prototypes="D K")
_KEPT_ROWS = 48  # as in intent_attention.h


@kernels.register
def intent_attention(x: Tensor, prototypes: Tensor) -> Tensor:
    """Each node's expected intent prototype (DCCF, Eq. 7-8).

    Computes this, keeping the [N, K] probabilities only where they are no more than twice `x`::

        (x @ prototypes).softmax(dim=-1) @ prototypes.T

    Args:
        x: [N, D] node embeddings.
        prototypes: [D, K], one intent a column.
    """
    dtype = _check.tensors(x, prototypes)
    backend = choice.choose("intent_attention", dtype, x, prototypes)
    if backend == "reference":
        return reference.intent_attention(x, prototypes)
    keep = _keeps(x, *prototypes.shape) and registry.wants_grad(x, prototypes)
    bf16 = kernels.reduces_precision(x)
    out: Tensor = _forward(backend, x.float(), prototypes.float(), keep, bf16)[0]
    return out.to(dtype)


def _keeps(x: Tensor, width: int, intents: int) -> bool:
    """Whether reading the probabilities again beats recomputing them."""
    return x.is_cpu and width >= 64 and intents <= 2 * width


def _fake(x: Tensor, prototypes: Tensor, keep: bool, bf16: bool) -> tuple[Tensor, Tensor]:
    kept = (x.shape[0] + _KEPT_ROWS - 1) // _KEPT_ROWS, prototypes.shape[1] + 1, _KEPT_ROWS
    return x.new_empty(x.shape), x.new_empty(kept if keep else 0)


def _torch_fake(x: Tensor, prototypes: Tensor, keep: bool, bf16: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((x.shape[0], prototypes.shape[1]) if keep else 0)


def _fake_backward(grad: Tensor, x: Tensor, prototypes: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(prototypes.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, prototypes, keep, ctx.bf16 = inputs
    ctx.save_for_backward(x, prototypes, output[1] if keep else None)


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    return tuple(_backward(ctx, grad, *ctx.saved_tensors, ctx.bf16))


_forward = registry.forward_pass(
    dense.intent_attention, _fake, _save, _gradients, torch_fake=_torch_fake
)
_backward = registry.backward_pass(dense.intent_attention_backward, _fake_backward)
