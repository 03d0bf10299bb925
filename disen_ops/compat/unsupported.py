"""The error for a part of a package that its stand-in lacks."""


class Unsupported(NotImplementedError, AttributeError):
    """Also an AttributeError, so that `hasattr`, `copy` and `pickle` work."""

    def __init__(self, what: str, module: str = "disen_ops.compat.torch_sparse") -> None:
        super().__init__(f"{what} is not supported by {module}")
