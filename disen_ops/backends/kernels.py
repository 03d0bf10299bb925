"""The kernels as a back end: where they exist, and how they are called."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from disen_ops import native

CPU_ONLY: frozenset[str] = frozenset()
"""The ops that have a CPU kernel and no CUDA kernel."""

kernels: dict[str, frozenset[str]] = {}
"""Every op, with the device types on which it has a kernel."""


def raw_op(name: str) -> Any:
    """`torch.ops.disen.<name>`, if the library is there and has it."""
    packet = None if native.library is None else getattr(torch.ops.disen, name, None)
    return None if packet is None else packet.default


def enter(op: str) -> None:
    device_types = frozenset() if raw_op(op) is None else native.device_types
    kernels[op] = device_types - {"cuda"} if op in CPU_ONLY else device_types


def reduces_precision(like: Tensor) -> bool:
    """Whether a kernel may multiply in 16 bits: under autocast, where that is quicker."""
    if like.is_cuda:
        return torch.is_autocast_enabled("cuda")
    return (
        native.bf16_dots
        and like.is_cpu
        and torch.is_autocast_enabled("cpu")
        and torch.get_autocast_dtype("cpu") == torch.bfloat16
    )


def caller(op: Callable[..., Any]) -> Callable[..., Any]:
    """Calls a raw op for its values alone."""

    def call(*inputs: Any) -> Any:
        try:
            with torch._C._AutoDispatchBelowAutograd():
                return op(*inputs)
        except RuntimeError as error:  # the stable ABI cannot throw torch's own type
            if "out of memory" in str(error):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    return call
