"""The sums, means, extremes and softmaxes of `torch_scatter`. Anything else raises an error."""

import sys
from typing import Any

import torch
from torch import Tensor

from disen_ops.compat.report import count
from disen_ops.compat.structure import structure_of
from disen_ops.compat.torch_calls import suits_kernel
from disen_ops.compat.unsupported import Unsupported

__all__ = [
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_softmax",
    "scatter_sum",
]


composite = utils = sys.modules[__name__]  # the package's parts, which are one module here


def __getattr__(name: str) -> Any:
    raise Unsupported(name, __name__)


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """An index in the shape of `other`. One with a single axis runs along `dim`."""
    leading = (1,) * (dim % other.dim()) if src.dim() == 1 else ()
    trailing = (1,) * (other.dim() - src.dim() - len(leading))
    return src.reshape((*leading, *src.shape, *trailing)).expand_as(other)


def _groups(index: Tensor, dim_size: int | None) -> int:
    if dim_size is not None:
        return int(dim_size)
    return int(index.max()) + 1 if index.numel() else 0


def _zeros(src: Tensor, index: Tensor, dim: int, dim_size: int | None) -> Tensor:
    shape = list(src.shape)
    shape[dim] = _groups(index, dim_size)
    return src.new_zeros(shape)


def _sum_of_rows(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor | None:
    """`scatter_sum` as a sparse product, or None where the call is not a sum of whole rows."""
    is_by_row = src.dim() > 1 and dim in (0, -src.dim()) and index.shape == src.shape[:1]
    if not is_by_row or out is not None or not suits_kernel(src):
        return None
    places = torch.arange(len(index), dtype=torch.int32, device=index.device)
    structure = structure_of(index, places, (_groups(index, dim_size), len(index)))
    sums = structure.multiply(None, src.flatten(1))
    return sums.view(len(sums), *src.shape[1:])


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Adds the entries of `src` along `dim` into the groups that `index` names."""
    if (sums := _sum_of_rows(src, index, dim, out, dim_size)) is not None:
        count("torch_scatter.scatter_sum")
        return sums
    out = _zeros(src, index, dim, dim_size) if out is None else out
    return out.scatter_add_(dim, broadcast(index, src, dim), src)


scatter_add = scatter_sum


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """An empty group's mean is 0, and that of integers is rounded down."""
    if src.dtype in (torch.float16, torch.bfloat16):  # whose sums and counts overflow or stall
        wide = scatter_mean(src.float(), index, dim, out if out is None else out.float(), dim_size)
        return wide.to(src.dtype) if out is None else out.copy_(wide)
    sums = scatter_sum(src, index, dim, out, dim_size)
    axis = min(dim % src.dim(), index.dim() - 1)
    sizes = scatter_sum(src.new_ones(index.shape), index, axis, None, sums.shape[dim])
    rounding = None if sums.is_floating_point() else "floor"
    return sums.div_(broadcast(sizes.clamp_(min=1), sums, dim), rounding_mode=rounding)


def _extreme(
    kind: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> tuple[Tensor, Tensor]:
    length, plain = src.shape[dim], src.detach()
    base = _zeros(plain, index, dim, dim_size) if out is None else out.detach()
    index = broadcast(index, src, dim)
    # As in the real package, an entry wins only if it beats `out`, or else the type's limit.
    limits = torch.finfo(src.dtype) if src.is_floating_point() else torch.iinfo(src.dtype)
    limit, beats = (limits.min, torch.gt) if kind == "amax" else (limits.max, torch.lt)
    start = torch.full_like(base, limit) if out is None else base
    plain = plain.masked_fill(plain.isnan(), limit)
    best = start.scatter_reduce(dim, index, plain, kind)
    places = broadcast(torch.arange(length, device=src.device), src, dim)
    places = places.where(plain == best.gather(dim, index), length)
    first = torch.full_like(best, length, dtype=torch.int64)
    first.scatter_reduce_(dim, index, places, "amin").masked_fill_(~beats(best, start), length)
    # Gathered, so that of equal entries the first alone gets the gradient.
    found = src.gather(dim, first.clamp(max=length - 1)) if length else base
    found = found.where(first < length, base)
    return found if out is None else out.copy_(found), first


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each group's largest entry and its place; for an empty group, 0 and `src.shape[dim]`."""
    return _extreme("amax", src, index, dim, out, dim_size)


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return _extreme("amin", src, index, dim, out, dim_size)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    if reduce in ("sum", "add", "mean"):
        return (scatter_mean if reduce == "mean" else scatter_sum)(src, index, dim, out, dim_size)
    if reduce in ("max", "min"):
        return _extreme(f"a{reduce}", src, index, dim, out, dim_size)[0]
    raise Unsupported(f"reduce={reduce!r}", __name__)


def _shifted(
    src: Tensor, index: Tensor, dim: int, dim_size: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each entry less its group's largest; the exponentials of that; and their group's sum."""
    if not src.is_floating_point():
        raise ValueError(f"scatter_softmax: src must hold floating-point numbers, not {src.dtype}")
    spread, zeros = broadcast(index, src, dim), _zeros(src, index, dim, dim_size)
    largest = zeros.scatter_reduce(dim, spread, src.detach(), "amax", include_self=False)
    shifted = src - largest.gather(dim, spread)
    powers = shifted.exp()
    sums = scatter_sum(powers, index, dim, None, zeros.shape[dim])
    return shifted, powers, sums.gather(dim, spread)


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax within each group, in the shape of `src`."""
    _, powers, sums = _shifted(src, index, dim, dim_size)
    return powers / sums


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    shifted, _, sums = _shifted(src, index, dim, dim_size)
    return shifted - (sums + eps).log()
