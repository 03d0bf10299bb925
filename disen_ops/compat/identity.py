"""Knows a tensor again: by its content, or on a GPU, where reading means a wait, by what it is."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

Identity = tuple[Any, ...]
"""Equal for views of the same part of one tensor, until torch counts an edit of it."""


def have_same_content(a: Tensor, b: Tensor) -> bool:
    if (a.device, a.dtype, a.shape) != (b.device, b.dtype, b.shape):
        return False
    if a.is_cpu and type(a) is type(b) is Tensor and a.dtype in (torch.int64, torch.float32):
        # numpy is some times quicker, and `numpy()` would forbid resizing the tensors.
        return np.array_equal(np.from_dlpack(a.detach()), np.from_dlpack(b.detach()))
    return torch.equal(a, b)


def identity_of(tensor: Tensor, owner: Tensor | None = None) -> Identity | None:
    """`owner` is the sparse tensor that it is a part of. None where the content must be read."""
    if "_copy_of" in vars(tensor):
        known: Identity | None = vars(tensor)["_copy_of"]
        return known
    if owner is None:
        owner = tensor if tensor._base is None else tensor._base
    if tensor.is_cpu or owner.is_inference():
        return None
    return WeakIdRef(owner), owner._version, tensor.data_ptr(), tensor.shape, tensor.stride()


def pass_on(tensor: Tensor, copy: Tensor) -> None:
    """Lets a private copy be known as its source was at this moment."""
    vars(copy)["_copy_of"] = identity_of(tensor)
