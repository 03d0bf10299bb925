"""The ops' passes in fast plain torch, with the signatures of `torch.ops.disen`.

A pass takes checked float32 tensors, and runs outside autograd and autocast. It holds no [E, D]
tensor and no whole score matrix, and gives the same bits each time. Off the CPU it never reads a
tensor's values, so that nothing waits for the device and a CUDA graph can capture it.
It ignores `bf16`: torch rounds a 16-bit product's result too, which errs more than the ops may.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def caller(function: Callable[..., Any]) -> Callable[..., Any]:
    """Calls a pass under those conditions. Its results are no views, so a caller may edit them."""

    def call(*inputs: Any) -> Any:
        kind = inputs[0].device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return call(*inputs)
        output = function(
            *[v.detach() if isinstance(v, Tensor) and v.requires_grad else v for v in inputs]
        )
        if isinstance(output, tuple):
            return tuple([part.detach() for part in output])
        return output.detach()

    return call
