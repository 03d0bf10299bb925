"""Gives the native ops their shapes and gradients."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from disen_ops import native
from disen_ops.graph import Graph

Gradients = tuple[Tensor | None, ...]
Save = Callable[[Any, tuple[Any, ...], Any], None]
P = ParamSpec("P")

wrappers: dict[str, Callable[..., Tensor]] = {}
"""By an op's name, what to call in its place, with the op and its arguments. See `sharding`."""


def wrappable(op: Callable[P, Tensor]) -> Callable[P, Tensor]:
    name = op.__name__

    @functools.wraps(op)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return wrappers[name](op, *args, **kwargs) if name in wrappers else op(*args, **kwargs)

    return call


def stand_in(graph: object) -> Callable[..., Tensor] | None:
    """The `run_op` of an object that stands for a graph, as a rank's share of one does."""
    return None if isinstance(graph, Graph) else getattr(graph, "run_op", None)


def define(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `torch.ops.disen.<name>`, after registering the shapes of its outputs."""
    if native.library is None:
        return fake  # never called: native.serves is false
    torch.library.register_fake(f"disen::{name}", fake)
    op: Callable[..., Any] = getattr(torch.ops.disen, name).default
    return op


def define_differentiable(
    name: str, fake: Callable[..., Any], save: Save, backward: Callable[[Any, Tensor], Gradients]
) -> Callable[..., Any]:
    """The same, for an op whose first output has a gradient; the rest serve its backward pass.

    `backward` returns the gradients of the leading inputs.
    """
    op = define(name, fake)
    if native.library is None:
        return op

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    def first_derivative(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> Gradients:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name}: the kernel has no second derivative (create_graph=True);"
                f" use disen_ops.reference.{name} for that"
            )
        grads = () if grad is None else backward(ctx, grad)
        return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))

    torch.library.register_autograd(f"disen::{name}", first_derivative, setup_context=setup_context)

    # The registered formula costs some 40 microseconds a call. Eager mode takes a shorter way.
    def compute(*inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*inputs)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = compute(*inputs)
        setup_context(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(first_derivative)}
    eager: Any = type(name, (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*inputs)
        needs_graph = torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)
        return eager.apply(*inputs) if needs_graph else compute(*inputs)

    return call


def empty_if(wanted: bool, like: Tensor | None, other: Tensor) -> Tensor:
    """A fake output that the kernel fills only when it is wanted."""
    return other.new_empty(like.shape if wanted and like is not None else 0)


def wants_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
