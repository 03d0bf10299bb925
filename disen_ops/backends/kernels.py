"""The kernels as a back end: where they exist, and how they are called."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from disen_ops import native

Op = TypeVar("Op", bound=Callable[..., Any])

ops: dict[str, Callable[..., Any]] = {}
"""Every op, by name."""
device_types: dict[str, frozenset[str]] = {}
"""Where each op has a kernel."""


def raw_op(name: str) -> Any:
    """`torch.ops.disen.<name>`, if the library is there and has it."""
    packet = None if native.library is None else getattr(torch.ops.disen, name, None)
    return None if packet is None else packet.default


def register(op: Op) -> Op:
    """Makes a function an op: it gets a choice of back end, and a row in `doctor`."""
    ops[op.__name__] = op
    device_types[op.__name__] = native.device_types if raw_op(op.__name__) else frozenset()
    return op


def reduces_precision(like: Tensor) -> bool:
    """Whether a kernel may work in 16 bits: under autocast, which on a CPU must be to bfloat16."""
    if like.is_cuda:
        return torch.is_autocast_enabled("cuda")
    return (
        like.is_cpu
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
