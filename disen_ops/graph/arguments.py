"""Turns what a caller passes into checked sizes, ids and weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_SIZE = 2**31 - 1
"""The most rows, columns or edges of a graph: its indices are 32-bit."""


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(f"Graph: {rule}")


def checked_shape(shape: Sequence[int]) -> tuple[int, int]:
    fits = len(shape) == 2 and all(size == int(size) and 0 <= size <= MAX_SIZE for size in shape)
    require(fits, f"shape must be two whole sizes from 0 to {MAX_SIZE}, not {tuple(shape)}")
    return int(shape[0]), int(shape[1])


def as_tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    # Through numpy, because torch reads a Series by its labels. A copy, because torch cannot view
    # an array that is read-only or has negative strides.
    array = np.array(values.to_numpy() if hasattr(values, "to_numpy") else values, order="C")
    if array.dtype == object:
        array = np.array(array.tolist())
    require(array.dtype.kind in "biuf", f"{name} must hold numbers, not {array.dtype.name}")
    return torch.as_tensor(array.astype(array.dtype.newbyteorder("="), copy=False))


def integers(name: str, values: Any) -> Tensor:
    """One axis of int32 or int64. Their values are not read, so this never waits for a GPU."""
    ids = as_tensor(name, values)
    if ids.dim() != 1:
        raise ValueError(f"Graph: {name} must have one axis, but its shape is {list(ids.shape)}")
    whole = not (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool)
    require(whole or len(ids) == 0, f"{name} must hold integers, not {ids.dtype}")
    return ids if ids.dtype == torch.int32 else ids.long()


def checked_ids(name: str, values: Any, size: int) -> Tensor:
    ids = integers(name, values)
    for end in map(int, ids.aminmax() if len(ids) else ()):
        require(0 <= end < size, f"{name} must lie in [0, {size}), but one is {end}")
    return ids.int()


def checked_weight(values: Any, edges: int) -> Tensor:
    weight = as_tensor("weight", values)
    require(weight.shape == (edges,), f"weight must have shape [{edges}], not {list(weight.shape)}")
    require(
        not (weight.requires_grad and torch.is_grad_enabled()),
        "a graph's own weights are constants; pass a learned weight to propagate(graph, x, weight)",
    )
    require(not weight.is_complex(), f"weight must be real, not {weight.dtype}")
    return weight.detach().float().contiguous()
