from typing import Any

from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice, kernels
from disen_ops.backends.torch import dense
from disen_ops.ops import registry


@kernels.register
def unit(v: Tensor) -> Tensor:
    """`reference.unit` in one pass, for the models. Its backward pass reads the result."""
    backend = choice.choose("unit", v.dtype, v)
    if backend == "reference":
        return reference.unit(v)
    out: Tensor = _forward(backend, v.float())[0]
    return out


def _fake(v: Tensor) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), v.new_empty(v.shape[:-1])


def _save(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output)


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    return (_backward(ctx, grad, *ctx.saved_tensors),)


_forward = registry.forward_pass(dense.unit, _fake, _save, _gradients)
_backward = registry.backward_pass(dense.unit_backward, lambda grad, *_: grad.new_empty(grad.shape))
