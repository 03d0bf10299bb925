"""Runs unchanged code on our kernels."""

from __future__ import annotations

import multiprocessing.spawn
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from disen_ops.compat import structure, torch_calls
from disen_ops.compat.imports import Supplier
from disen_ops.compat.masks import speed_up_masks
from disen_ops.compat.optimizers import fuse_adam
from disen_ops.compat.patches import Patches
from disen_ops.compat.report import Report

_PRODUCTS = (
    (torch.sparse, "mm", torch_calls.sparse_mm, "torch.sparse.mm"),
    (torch, "spmm", torch_calls.mm, "torch.spmm"),
    (torch, "mm", torch_calls.mm, "torch.mm"),
    (Tensor, "mm", torch_calls.mm, "torch.mm"),
    (torch, "matmul", torch_calls.matmul, "torch.matmul"),
    (Tensor, "matmul", torch_calls.matmul, "torch.matmul"),
    (Tensor, "__matmul__", torch_calls.matmul, "sparse @ dense"),
)


def accelerate() -> Acceleration:
    """Sends torch's sparse products to our kernels, and supplies torch_sparse and torch_scatter.

    On a CPU it also speeds up Adam and indexing by a long mask. Call it before the imports of the
    code to speed up. It holds for the whole process until `undo()`, or the end of a `with` block.
    A second call returns the same object.
    """
    return Acceleration.active or Acceleration()


class Acceleration:
    active: ClassVar[Acceleration | None] = None

    def __init__(self) -> None:
        self._patches = Patches()
        Supplier(self._patches)
        for owner, name, ours, label in _PRODUCTS:
            self._patches.divert(owner, name, ours, label, _has_sparse_factor)
        self._patches.divert(torch.sparse, "sum", torch_calls.sparse_sum, "torch.sparse.sum")
        self._patches.divert(Tensor, "coalesce", torch_calls.coalesce, "coalesce", _is_uncoalesced)
        fuse_adam(self._patches)
        speed_up_masks(self._patches)
        _pass_to_children(self._patches)
        self._report = Report()
        Acceleration.active = self

    def report(self) -> str:
        """What was sped up so far, and the lines that took most of the remaining time."""
        return str(self._report)

    def undo(self) -> None:
        """Gives torch its own functions back, withdraws the stand-ins, and frees the graphs."""
        if Acceleration.active is self:
            Acceleration.active = None
            self._report.stop()
            self._patches.close()
            structure.clear_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<disen_ops acceleration, {'on' if Acceleration.active is self else 'undone'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return accelerate, ()


def _has_sparse_factor(args: tuple[Any, ...]) -> bool:
    is_sparse = torch_calls.is_sparse
    return len(args) > 1 and (is_sparse(args[0]) or is_sparse(args[1]))


def _is_uncoalesced(args: tuple[Any, ...]) -> bool:
    return args[0].is_sparse and not args[0].is_coalesced()


def _pass_to_children(patches: Patches) -> None:
    """A spawned worker imports the script anew. It unpickles this data first, and so has ours."""
    original = multiprocessing.spawn.get_preparation_data

    def with_ours(name: str) -> dict[str, Any]:
        return {**original(name), "disen_ops": Acceleration.active}

    patches.replace(multiprocessing.spawn, "get_preparation_data", with_ours)
