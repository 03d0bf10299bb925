"""Adam's step in one pass over each table, where torch's default on a CPU takes seven."""

import sys
from typing import Any

import torch
from torch import Tensor

from disen_ops.compat.patches import Patches
from disen_ops.compat.report import count


def fuse_adam(patches: Patches) -> None:
    """For `Adam` and `AdamW` with no choice of `fused` or `foreach`. Their state stays the same."""
    module = sys.modules[torch.optim.Adam.__module__]
    original = module.adam

    def diverted(*lists: list[Tensor], **options: Any) -> None:
        if torch.compiler.is_compiling() or not _can_fuse(lists, options):
            original(*lists, **options)
            return
        count("Adam.step")
        original(*lists, **options | {"fused": True})
        torch.autograd.graph.increment_version(lists[0])  # so that a stale backward pass fails

    patches.replace(module, "adam", diverted)


def _can_fuse(lists: tuple[list[Tensor], ...], options: dict[str, Any]) -> bool:
    unchosen = "fused", "foreach", "grad_scale", "found_inf"
    return (
        len(lists) == 6
        and len(lists[0]) > 0
        and all(options.get(name) is None for name in unchosen)
        and not (options.get("capturable") or options.get("differentiable"))
        and not any(isinstance(value, Tensor) for value in options.values())
        and all(_is_plain(tensor) for tensors in lists for tensor in tensors)
    )


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and (tensor.dtype, tensor.layout) == (torch.float32, torch.strided)
        and tensor.is_contiguous()
    )
