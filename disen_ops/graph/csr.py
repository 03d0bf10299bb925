"""Builds the tensors of a matrix in CSR form and of its transpose."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from disen_ops import native
from disen_ops.graph.arguments import MAX_SIZE, checked_ids, checked_shape, checked_weight, require

Parts = tuple[Tensor, ...]
"""A graph's tensors, in the order of `NAMES`."""

NAMES = "offsets", "cols", "weight", "order", "t_offsets", "t_cols", "t_weight", "t_order"


def merged(
    rows: Any, cols: Any, shape: Sequence[int], weight: Any
) -> tuple[Parts, Tensor | None, Tensor]:
    """As `sorted_edges`, with the graph's parts."""
    height, width = checked_shape(shape)
    rows = checked_ids("rows", rows, height)
    cols = checked_ids("cols", cols, width).to(rows.device)
    require(len(rows) == len(cols), f"rows has {len(rows)} ids but cols has {len(cols)}")
    require(len(rows) <= MAX_SIZE, f"{len(rows)} edges are more than the limit, {MAX_SIZE}")
    if weight is not None:
        weight = checked_weight(weight, len(cols)).to(cols.device)
    if presorted := _presorted(rows, cols, weight, height, width):
        return *presorted, torch.ones_like(cols, dtype=torch.bool)
    offsets, cols, sources, is_first = _sorted_pairs(rows, cols, height, width)
    del rows
    if weight is not None:
        weight = weight.index_select(0, sources)
    if not is_first.all():
        starts = torch.nn.functional.pad(is_first, (0, 1), value=True).nonzero()[:, 0]
        offsets, cols = torch.searchsorted(starts, offsets), cols.index_select(0, starts[:-1])
        if weight is None:
            weight = starts.diff().float()
        else:
            weight = torch.segment_reduce(weight.double(), "sum", offsets=starts).float()
        del starts
    return from_csr(offsets, cols, weight, width), sources, is_first


def slots_of(sources: Tensor | None, is_first: Tensor) -> Tensor:
    """From `merged`'s results, each given edge's place in the graph."""
    slots = is_first.cumsum(0).sub_(1)
    return slots if sources is None else torch.empty_like(slots).scatter_(0, sources.long(), slots)


def _presorted(
    rows: Tensor, cols: Tensor, weight: Tensor | None, height: int, width: int
) -> tuple[Parts, Tensor | None] | None:
    """The parts and the sorted order, if the edges are distinct and come by row or by column.

    They are then the matrix or its transpose already, and so is any subset of them.
    """
    for major, minor, sizes in ((rows, cols, (height, width)), (cols, rows, (width, height))):
        if (offsets := _offsets_if_sorted(major, minor, sizes[0])) is None:
            continue
        own = None if weight is None else weight.clone()
        parts = from_csr(offsets, minor.clone(), own, sizes[1], major)
        if major is rows:
            return parts, None
        return parts[4:] + parts[:4], parts[7]
    return None


def _offsets_if_sorted(major: Tensor, minor: Tensor, size: int) -> Tensor | None:
    if has_kernels(major):
        offsets: Tensor = torch.ops.disen.sorted_offsets(major, minor, size)
        return offsets if len(offsets) else None
    if len(major) > 1 and major.diff().min() < 0:
        return None
    offsets = starts_of(torch.bincount(major, minlength=size))
    return offsets if rise_within_rows(offsets, minor) else None


def rise_within_rows(offsets: Tensor, cols: Tensor) -> bool:
    steps = cols.new_empty(len(cols) + 1)
    torch.sub(cols[1:], cols[:-1], out=steps[1:-1])
    return bool(steps.index_fill_(0, offsets, 1).min() > 0)


def from_csr(
    offsets: Tensor, cols: Tensor, weight: Tensor | None, width: int, rows: Tensor | None = None
) -> Parts:
    """The default weight is 1. `rows`, each edge's, saves a pass where the caller has them."""
    rows = edge_rows(offsets) if rows is None else rows
    t_offsets, t_cols, t_weight, t_order, order = _transposed(rows, cols, weight, width)
    if weight is None:
        weight = t_weight = torch.ones_like(cols, dtype=torch.float32)
    else:
        t_weight = shared(t_weight, weight)
    if torch.equal(offsets, t_offsets) and torch.equal(cols, t_cols):
        return offsets, cols, weight, order, offsets, cols, t_weight, order
    return offsets, cols, weight, order, t_offsets, t_cols, t_weight, t_order


def has_kernels(ids: Tensor) -> bool:
    """Whether the native library can sort and search these ids."""
    return ids.is_cpu and native.library is not None and not torch.compiler.is_compiling()


def _transposed(rows: Tensor, cols: Tensor, weight: Tensor | None, width: int) -> tuple[Any, ...]:
    """A stable sort by column: the offsets, rows and weights, the order, and its inverse."""
    if has_kernels(cols):
        return tuple(torch.ops.disen.transpose_edges(rows, cols, weight, width))
    sources = cols.argsort(stable=True)
    places = torch.arange(len(cols), dtype=torch.int32, device=cols.device)
    places = torch.empty_like(places).scatter_(0, sources, places)
    t_rows, t_weight = (t if t is None else t.index_select(0, sources) for t in (rows, weight))
    return starts_of(torch.bincount(cols, minlength=width)), t_rows, t_weight, sources.int(), places


def _sorted_pairs(rows: Tensor, cols: Tensor, height: int, width: int) -> tuple[Tensor, ...]:
    """A stable sort: the rows' offsets, the columns, the order, and which pairs are no repeats."""
    if has_kernels(rows):
        return tuple(torch.ops.disen.sort_pairs(rows, cols, height, width))
    keys, sources = (rows.long() * width + cols).sort(stable=True)
    offsets = starts_of(torch.bincount(rows, minlength=height))
    is_first = keys.diff(prepend=keys.new_full((1,), -1)) > 0
    return offsets, cols.index_select(0, sources), sources.int(), is_first


def starts_of(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def edge_rows(offsets: Tensor) -> Tensor:
    """Each edge's row, as int32."""
    if has_kernels(offsets):
        rows: Tensor = torch.ops.disen.edge_rows(offsets)
        return rows
    return torch.repeat_interleave(offsets.diff().int())


def shared(tensor: Tensor, twin: Tensor) -> Tensor:
    return twin if torch.equal(tensor, twin) else tensor


def mapped(function: Callable[[Tensor], Tensor], parts: Parts) -> Parts:
    """Applies a function once to each distinct tensor, so that shared ones stay shared."""
    results: list[Tensor] = []
    for place, part in enumerate(parts):
        twins = [results[before] for before in range(place) if parts[before] is part]
        results.append(twins[0] if twins else function(part))
    return tuple(results)
