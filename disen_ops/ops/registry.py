"""Joins an op's passes, on the native and torch back ends, to autograd and the compiler."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from disen_ops.backends import kernels
from disen_ops.backends import torch as plain
from disen_ops.backends.torch import blocks
from disen_ops.common import transforms
from disen_ops.ops.traced import Traced

Function = Callable[..., Any]
Gradients = tuple[Tensor | None, ...]
Save = Callable[[Any, tuple[Any, ...], Any], None]


class _Pass:
    """A function of `backends.torch`, and the raw op of its name if there is one."""

    def __init__(self, function: Function, fake: Function, torch_fake: Function | None) -> None:
        self.raw = kernels.raw_op(function.__name__)
        self.callers = {"torch": plain.caller(function)}
        if self.raw is not None:
            self.callers["native"] = kernels.caller(self.raw)
            torch.library.register_fake(self.raw, functools.partial(_filled, self.raw, fake))
        self.traced = Traced(function, self.callers, {"native": fake, "torch": torch_fake or fake})


def _filled(raw: Any, fake: Function, *inputs: Any) -> Any:
    """The dispatcher leaves out trailing arguments that are at their defaults."""
    return fake(*inputs, *(each.default_value for each in raw._schema.arguments[len(inputs) :]))


def backward_pass(function: Function, fake: Function) -> Function:
    """Returns `call(ctx, *inputs)`, which runs on the back end that ran the forward pass."""
    it = _Pass(function, fake, None)

    def call(ctx: Any, *inputs: Any) -> Any:
        if ctx.is_traced:
            return it.traced.call(ctx.backend, it.raw, inputs)
        return it.callers[ctx.backend](*inputs)

    return call


def forward_pass(
    function: Function,
    fake: Function,
    save: Save,
    gradients: Callable[[Any, Tensor], Gradients],
    *,
    torch_fake: Function | None = None,
) -> Function:
    """Defines an op, and returns `call(backend, *inputs)`.

    Args:
        function: the pass on the torch back end, which gives the op its name and signature. Its
            first output has a gradient; the rest serve the backward pass.
        fake: empty outputs of the right shapes, from the inputs.
        save: `(ctx, inputs, output)`, as `setup_context` of an autograd function.
        gradients: `(ctx, grad)` to the gradients of the leading inputs.
        torch_fake: where the torch back end keeps other tensors than the kernel does.
    """
    name, it = function.__name__, _Pass(function, fake, torch_fake)

    def prepare(ctx: Any, backend: str, inputs: Any, output: Any, *, is_traced: bool) -> None:
        ctx.backend, ctx.is_traced = backend, is_traced
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    def first_derivative(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> Gradients:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled() or transforms.has_tangent(grad):
            raise NotImplementedError(
                f"{name}: the {ctx.backend} back end has no second derivative (create_graph=True);"
                f" use disen_ops.reference.{name} for that"
            )
        grads = gradients(ctx, grad)
        return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))

    def prepare_raw(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        prepare(ctx, "native", inputs, output, is_traced=True)

    def prepare_traced(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        prepare(ctx, inputs[-1], inputs[:-1], output, is_traced=True)

    if it.raw is not None:
        torch.library.register_autograd(it.raw, first_derivative, setup_context=prepare_raw)
    for op in it.traced.ops:
        torch.library.register_autograd(op, first_derivative, setup_context=prepare_traced)

    # A registered formula costs some 40 microseconds a call. Eager mode takes a shorter way.
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = it.callers[inputs[-1]](*inputs[:-1])
        prepare(ctx, inputs[-1], inputs[:-1], output, is_traced=False)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(first_derivative)}
    eager: Any = type(name, (torch.autograd.Function,), methods)
    # Past the wrapper for torch.func, whose calls the reference back end has already taken.
    apply = super(torch.autograd.Function, eager).apply

    def call(backend: str, *inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            return it.traced.call(backend, it.raw, inputs)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            return apply(*inputs, backend)
        return it.callers[backend](*inputs)

    return call


def formed_gradients(ctx: Any, grad: Tensor) -> Gradients:
    """The `gradients` of a loss that saved them, in order, in its forward pass.

    Unless the graph is kept for another pass, they are scaled in place: on a large table, fresh
    memory costs more than the product.
    """
    pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    is_recorded = ctx.is_traced or torch.compiler.is_compiling()
    is_batched = torch._C._functorch.is_legacy_batchedtensor(grad) or transforms.are_transformed()
    if is_recorded or is_batched or torch._C._autograd._get_current_graph_task_keep_graph():
        return tuple(formed * grad if wanted else None for formed, wanted in pairs)
    if blocks.on_cpu(grad) and grad.item() == 1:
        return tuple(formed if wanted else None for formed, wanted in pairs)
    return tuple(formed.mul_(grad) if wanted else None for formed, wanted in pairs)


def empty_if(wanted: bool, like: Tensor | None, other: Tensor) -> Tensor:
    """A fake output that the kernel fills only when it is wanted."""
    return other.new_empty(like.shape if wanted and like is not None else 0)


def wants_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
