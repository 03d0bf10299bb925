"""Reads the [users, items] matrices and the ids that research code holds."""

from typing import Any

import torch
from torch import Tensor

from disen_ops.compat.structure import structure_of
from disen_ops.graph import Graph
from disen_ops.graph.arguments import as_tensor


def pattern_of(name: str, matrix: Any, device: torch.device) -> Graph:
    """The nonzero entries of a Graph, scipy matrix, tensor or array: for equal ones, one object."""
    if isinstance(matrix, Graph):
        rows, cols, values, compressed = matrix.offsets, matrix.cols, matrix.values(), True
    elif hasattr(matrix, "tocoo") and matrix.ndim == 2:
        compressed = matrix.format == "csr"
        matrix = matrix if compressed else matrix.tocoo()
        parts = (matrix.indptr, matrix.indices) if compressed else (matrix.row, matrix.col)
        rows, cols, values = (as_tensor(name, part) for part in (*parts, matrix.data))
    elif getattr(matrix, "ndim", None) == 2:
        matrix = as_tensor(name, matrix).detach().to_sparse_coo()
        (rows, cols), values, compressed = matrix._indices(), matrix._values(), False
    else:
        raise ValueError(f"{name} must be a [users, items] matrix, not {_described(matrix)}")
    if values.count_nonzero() < len(values):
        rows = torch.repeat_interleave(rows.diff()) if compressed else rows
        rows, cols, compressed = rows[values != 0], cols[values != 0], False
    height, width = matrix.shape
    return structure_of(rows.to(device), cols.to(device), (height, width), compressed).graph


def ids_of(name: str, values: Any, size: int, lowest: int = 0) -> Tensor:
    """int64 ids of any shape, each checked."""
    ids = as_tensor(name, values)
    if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise ValueError(f"{name} must hold integer ids, not {ids.dtype}")
    ids = ids.long()
    for end in map(int, ids.aminmax() if ids.numel() else ()):
        if not lowest <= end < size:
            raise ValueError(f"{name} must lie in [{lowest}, {size}), but one is {end}")
    return ids


def _described(value: Any) -> str:
    return f"of shape {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
