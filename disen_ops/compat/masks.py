"""`edges[:, keep]` with no branch an edge. Under a random mask, torch mispredicts half of its."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disen_ops.compat.patches import Patches
from disen_ops.compat.report import count

LEAST_LENGTH = 10_000


def speed_up_masks(patches: Patches) -> None:
    """Replaces the CPU kernel of `nonzero`, which indexing calls. A patched `__getitem__` would
    make every tensor a sequence in Python's eyes."""
    original = torch.library.get_kernel("aten::nonzero", "CPU")

    def nonzero(keys: Any, mask: Tensor) -> Any:
        if mask.dtype != torch.bool or mask.dim() != 1 or len(mask) < LEAST_LENGTH:
            return original.call_boxed(keys, mask)
        count("indexing by a mask")
        places = np.flatnonzero(np.from_dlpack(mask))  # `numpy()` would forbid resizing the mask
        return torch.from_numpy(places)[:, None].clone()

    library = torch.library.Library("aten", "IMPL")
    patches.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("nonzero", nonzero, "CPU", with_keyset=True)
