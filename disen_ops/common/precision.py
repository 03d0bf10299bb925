"""The ops' rule for dtypes: sums in float32 at least, and a result in the inputs' common type."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def common_dtype(*values: object) -> torch.dtype:
    dtypes = [v.dtype for v in values if isinstance(v, Tensor) and v.is_floating_point()]
    return functools.reduce(torch.promote_types, dtypes)


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def in_dtype(result: Tensor, dtype: torch.dtype) -> Tensor:
    """`result.to(dtype)`, which takes a microsecond even where it does nothing."""
    return result if result.dtype == dtype else result.to(dtype)


def loss_dtype(like: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Under autocast a loss stays in float32, as torch's own do."""
    if dtype == summing_dtype(dtype) or not _has_autocast(like):
        return dtype
    return torch.float32 if torch.is_autocast_enabled(like.device.type) else dtype


def _has_autocast(tensor: Tensor) -> bool:
    return tensor.device.type != "meta"


def full_precision(*, loss: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Gives a plain-torch function the same rule."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            values = [*args, *kwargs.values()]
            dtype = common_dtype(*values)
            like = next(value for value in values if isinstance(value, Tensor))
            wide = [_cast(value, summing_dtype(dtype)) for value in values]
            with torch.autocast(like.device.type if _has_autocast(like) else "cpu", enabled=False):
                result = function(
                    *wide[: len(args)], **dict(zip(kwargs, wide[len(args) :], strict=True))
                )
            if isinstance(result, tuple):
                return tuple(_cast(value, dtype) for value in result)
            return _cast(result, loss_dtype(like, dtype) if loss else dtype)

        return cast(Callable[P, R], wrapper)

    return decorate


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
