from typing import Any

from torch import Tensor

from disen_ops import reference
from disen_ops.backends import choice
from disen_ops.ops import registry


def unit(v: Tensor) -> Tensor:
    """`reference.unit` in one pass, for the models. Its backward pass reads the result."""
    if not choice.serves("unit", v, v.dtype):
        return reference.unit(v)
    out: Tensor = _forward(v.float())[0]
    return out


def _fake(v: Tensor) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), v.new_empty(v.shape[:-1])


def _save(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output)


def _gradients(ctx: Any, grad: Tensor) -> registry.Gradients:
    return (_backward(grad, *ctx.saved_tensors),)


_forward = registry.define_differentiable("unit", _fake, _save, _gradients)
_backward = registry.define("unit_backward", lambda grad, *_: grad.new_empty(grad.shape))
