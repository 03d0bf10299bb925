"""Stand-ins for other libraries' calls, so that existing code runs on our kernels."""

from disen_ops.compat import torch_sparse
from disen_ops.compat.lgconv import LGConv

__all__ = ["LGConv", "torch_sparse"]
