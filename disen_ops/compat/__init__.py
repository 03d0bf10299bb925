"""Stand-ins for other libraries' calls, so that existing code runs on our kernels."""

from typing import TYPE_CHECKING, Any

from disen_ops.compat import torch_sparse

if TYPE_CHECKING:
    from disen_ops.compat.lgconv import LGConv

__all__ = ["LGConv", "torch_sparse"]


def __getattr__(name: str) -> Any:
    """`LGConv` imports PyG if it is installed, which takes seconds, so it loads on first use."""
    if name != "LGConv":
        raise AttributeError(f"module 'disen_ops.compat' has no attribute {name!r}")
    from disen_ops.compat.lgconv import LGConv

    return LGConv
