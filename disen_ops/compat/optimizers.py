"""Adam's step in one pass over each table, where torch's default on a CPU takes seven."""

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from disen_ops.compat import setting
from disen_ops.compat.report import count

Group = dict[str, Any]

_fused: WeakKeyDictionary[Optimizer, list[Group]] = WeakKeyDictionary()
"""The groups that say `fused=True` for the step in progress."""


@contextlib.contextmanager
def fusing_adam() -> Iterator[None]:
    """For `Adam` and `AdamW` with no choice of `fused` or `foreach`. Their state stays the same."""
    with register_optimizer_step_pre_hook(_fuse), register_optimizer_step_post_hook(_restore):
        yield


def _fuse(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling() or type(optimizer) not in (Adam, AdamW):
        return
    _restore(optimizer)  # after a step that was interrupted
    # A closure or a hook could change what is checked here, or see the setting.
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    has_closure = any(value is not None for value in (*args[1:], *kwargs.values()))
    if has_hooks or has_closure or hasattr(optimizer, "grad_scale"):
        return
    with torch._C.DisableTorchFunction():
        if not all(_can_fuse(optimizer, group) for group in optimizer.param_groups):
            return
    count("Adam.step")
    _fused[optimizer] = list(optimizer.param_groups)
    for group in optimizer.param_groups:
        group["fused"] = True


def _restore(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or type(optimizer) not in (Adam, AdamW):
        return
    for group in _fused.pop(optimizer, ()):
        group["fused"] = None
        # The fused step does not mark its edits, so a stale backward pass would go unnoticed.
        with torch._C.DisableTorchFunction():
            torch.autograd.graph.increment_version(_stepped(group))


def _stepped(group: Group) -> list[Tensor]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def _can_fuse(optimizer: Optimizer, group: Group) -> bool:
    numbers = *group["betas"], group["lr"], group["eps"], group["weight_decay"]
    return (
        group["fused"] is None
        and group["foreach"] is None
        and not (group["capturable"] or group["differentiable"])
        and not any(isinstance(number, Tensor) for number in numbers)
        and all(_fits(p, optimizer.state.get(p), group["amsgrad"]) for p in _stepped(group))
    )


def _fits(parameter: Tensor, state: dict[str, Any] | None, amsgrad: bool) -> bool:
    """The fused kernel checks no shape, and loaded state may have any."""
    tables = [parameter, parameter.grad]
    if state:
        names = "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * amsgrad
        tables += [state.get(name) for name in names]
        if not _is_plain(state.get("step"), ()):
            return False
    return all(_is_plain(table, parameter.shape) for table in tables)


def _is_plain(tensor: Any, shape: tuple[int, ...]) -> bool:
    is_dense = setting.is_dense(tensor)
    return is_dense and tensor.is_cpu and tensor.shape == shape and tensor.is_contiguous()
