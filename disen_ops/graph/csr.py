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


def merged(rows: Any, cols: Any, shape: Sequence[int], weight: Any) -> tuple[Parts, Tensor, Tensor]:
    """The parts; the given edges' sorted order; and, in that order, which are no repeats."""
    height, width = checked_shape(shape)
    rows = checked_ids("rows", rows, height)
    cols = checked_ids("cols", cols, width).to(rows.device)
    require(len(rows) == len(cols), f"rows has {len(rows)} ids but cols has {len(cols)}")
    require(len(rows) <= MAX_SIZE, f"{len(rows)} edges are more than the limit, {MAX_SIZE}")
    if weight is not None:
        weight = checked_weight(weight, len(cols)).to(cols.device)
    if presorted := _presorted(rows, cols, weight, height, width):
        return *presorted, torch.ones_like(cols, dtype=torch.bool)
    sources = _sorted(cols, width)[1]
    offsets, by_row = _sorted(rows.index_select(0, sources), height)[:2]
    sources = sources.index_select(0, by_row)
    del rows, by_row
    cols = cols.index_select(0, sources)
    if weight is not None:
        weight = weight.index_select(0, sources)
    is_first = cols.new_empty(len(cols) + 1, dtype=torch.bool)
    torch.ne(cols[1:], cols[:-1], out=is_first[1:-1])
    if is_first.index_fill_(0, offsets, True).count_nonzero() < len(is_first):
        starts = is_first.nonzero()[:, 0]
        offsets, cols = torch.searchsorted(starts, offsets), cols.index_select(0, starts[:-1])
        if weight is None:
            weight = starts.diff().float()
        else:
            weight = torch.segment_reduce(weight.double(), "sum", offsets=starts).float()
        del starts
    weight = torch.ones_like(cols, dtype=torch.float32) if weight is None else weight
    return from_csr(offsets, cols, weight, width), sources, is_first[:-1]


def _presorted(
    rows: Tensor, cols: Tensor, weight: Tensor | None, height: int, width: int
) -> tuple[Parts, Tensor] | None:
    """The parts and the sorted order, if the edges are distinct and come by row or by column.

    They are then the matrix or its transpose already, and so is any subset of them.
    """
    for major, minor, sizes in ((rows, cols, (height, width)), (cols, rows, (width, height))):
        if len(major) > 1 and major.diff().min() < 0:
            continue
        offsets = starts_of(torch.bincount(major, minlength=sizes[0]))
        if not rise_within_rows(offsets, minor):
            continue
        own = torch.ones_like(minor, dtype=torch.float32) if weight is None else weight.clone()
        parts = from_csr(offsets, minor.clone(), own, sizes[1], major)
        if major is rows:
            return parts, torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        return parts[4:] + parts[:4], parts[7]
    return None


def rise_within_rows(offsets: Tensor, cols: Tensor) -> bool:
    steps = cols.new_empty(len(cols) + 1)
    torch.sub(cols[1:], cols[:-1], out=steps[1:-1])
    return bool(steps.index_fill_(0, offsets, 1).min() > 0)


def from_csr(
    offsets: Tensor, cols: Tensor, weight: Tensor, width: int, rows: Tensor | None = None
) -> Parts:
    """`rows`, each edge's, saves a pass where the caller has them."""
    t_offsets, t_order, order = _sorted(cols, width)
    t_cols = (edge_rows(offsets) if rows is None else rows).index_select(0, t_order)
    t_weight = shared(weight.index_select(0, t_order), weight)
    if torch.equal(offsets, t_offsets) and torch.equal(cols, t_cols):
        return offsets, cols, weight, order, offsets, cols, t_weight, order
    return offsets, cols, weight, order, t_offsets, t_cols, t_weight, t_order


def _sorted(ids: Tensor, size: int) -> tuple[Tensor, ...]:
    """A stable sort of int32 ids: where each id starts, the order, and the order's inverse."""
    if ids.is_cpu and native.library is not None and not torch.compiler.is_compiling():
        return tuple(torch.ops.disen.sort_ids(ids, size))
    sources = ids.argsort(stable=True)
    places = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    places = torch.empty_like(places).scatter_(0, sources, places)
    return starts_of(torch.bincount(ids, minlength=size)), sources.int(), places


def starts_of(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def edge_rows(offsets: Tensor) -> Tensor:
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
