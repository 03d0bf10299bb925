from typing import Any

from torch import Tensor

from disen_ops import native, reference
from disen_ops.ops import registry
from disen_ops.ops.checks import Checks

_check = Checks("intent_attention", x="N D", prototypes="D K")


@registry.wrappable
def intent_attention(x: Tensor, prototypes: Tensor) -> Tensor:
    """Each node's expected intent prototype (DCCF, Eq. 7-8).

    Computes this without storing the [N, K] probabilities::

        (x @ prototypes).softmax(dim=-1) @ prototypes.T

    Args:
        x: [N, D] node embeddings.
        prototypes: [D, K], one intent a column.
    """
    dtype = _check.tensors(x, prototypes)
    if not native.serves(x, dtype):
        return reference.intent_attention(x, prototypes)
    out: Tensor = _forward(x.float(), prototypes.float())
    return out.to(dtype)


def _fake(x: Tensor, prototypes: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _fake_backward(grad: Tensor, x: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(prototypes.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    return tuple(_backward(grad, *ctx.saved_tensors))


_forward = registry.define_differentiable("intent_attention", _fake, _save, _gradients)
_backward = registry.define("intent_attention_backward", _fake_backward)
