"""Stand-ins for other libraries' calls, so that existing code runs on our kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from disen_ops.compat import torch_scatter, torch_sparse
from disen_ops.compat.acceleration import accelerate

if TYPE_CHECKING:
    from disen_ops.compat.lgconv import LGConv
    from disen_ops.compat.metrics import ranking_metrics
    from disen_ops.compat.sampling import sample_negatives, sample_triples

__all__ = [
    "LGConv",
    "accelerate",
    "ranking_metrics",
    "sample_negatives",
    "sample_triples",
    "torch_scatter",
    "torch_sparse",
]

_LATE = {
    "LGConv": "lgconv",
    "ranking_metrics": "metrics",
    "sample_negatives": "sampling",
    "sample_triples": "sampling",
}


def __getattr__(name: str) -> Any:
    """These load on first use: `LGConv` imports PyG if it is installed, which takes seconds."""
    if name not in _LATE:
        raise AttributeError(f"module 'disen_ops.compat' has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LATE[name]}"), name)
