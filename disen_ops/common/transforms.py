"""Notices `torch.func` and forward-mode derivatives, which only the reference can follow.

torch has no public test for either. tests/test_transforms.py fails if these private ones change.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def has_tangent(*tensors: Tensor | None) -> bool:
    return in_forward_mode() and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def are_transformed(*tensors: Tensor | None) -> bool:
    return torch._C._are_functorch_transforms_active() or has_tangent(*tensors)
