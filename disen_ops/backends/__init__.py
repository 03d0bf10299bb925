"""Which implementation runs an op: `native` kernels, fast plain `torch`, or the `reference`."""

from disen_ops.backends.choice import choices, using

__all__ = ["choices", "using"]
