"""Whether torch is running plainly, so that a kernel can take the place of one of its calls.

torch has no public test for most of this. The tests of `compat` fail if the private ones change.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from disen_ops.common import transforms

Rule = Callable[..., Any]
"""Takes a call's arguments. Gives None if it cannot reproduce what torch would do with them."""


def is_plain() -> bool:
    """Whether nothing records, transforms or overrides this thread's calls."""
    return not (
        torch._C._is_tracing()
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or transforms.are_transformed()
        or transforms.in_forward_mode()
        or torch.is_anomaly_enabled()
        or saved_tensors_hooks()  # a checkpoint runs its block again, where we do not see it
        or any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
    )


def compilations() -> set[int]:
    """A number for each call of `torch.compile` so far."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return {key for key, backend in backends.items() if backend}


def saved_tensors_hooks() -> Any:
    """The innermost pair, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_dense(value: object, dtype: torch.dtype = torch.float32) -> bool:
    """Whether this is an ordinary tensor of that type, on a CPU or a CUDA device."""
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, torch.nn.Parameter)
        and value.dtype is dtype
        and value.layout is torch.strided
        and (value.is_cpu or value.is_cuda)
        and not value.is_nested
    )


def is_on_default_stream(tensor: Tensor) -> bool:
    """Which a CUDA graph's capture never is."""
    device = tensor.device
    return tensor.is_cpu or torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


def attempt(rule: Rule, *args: Any, **kwargs: Any) -> Any:
    """The rule's result, or None if it does not take these arguments."""
    try:
        return rule(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # raised inside the rule
            raise
        return None
