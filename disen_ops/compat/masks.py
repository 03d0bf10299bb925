"""`edges[:, keep]` with no branch an edge. Under a random mask, torch mispredicts half of its."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from disen_ops.compat.setting import is_dense

LEAST_LENGTH = 10_000


def is_long_mask(index: Any) -> bool:
    """Whether `index` ends in a long boolean tensor."""
    mask = index[-1] if type(index) is tuple and index else index
    return type(mask) is Tensor and mask.dtype is torch.bool and mask.numel() >= LEAST_LENGTH


def masked(values: Any, index: Any) -> Tensor | None:
    """`values[mask]` or `values[:, mask]` on a CPU, for constant values."""
    *before, mask = index if type(index) is tuple else (index,)
    if not all(type(part) is slice and part == slice(None) for part in before):
        return None
    if not (is_dense(values, values.dtype) and is_dense(mask, torch.bool)) or values.requires_grad:
        return None
    axis = len(before)
    if not (values.is_cpu and mask.is_cpu) or values.shape[axis : axis + 1] != mask.shape:
        return None
    places = np.flatnonzero(np.from_dlpack(mask))  # `numpy()` would forbid resizing the mask
    out: Tensor = values[(*before, torch.from_numpy(places))]
    return out
