"""Graphs for edge lists that callers pass afresh on every step.

An edge list is recognised by its content, compared with a private copy. Identity and version
counters would miss an edit made through `.data` or numpy.
"""

import functools
import threading

import torch
from torch import Tensor

from disen_ops.functional import add_at
from disen_ops.graph import Graph
from disen_ops.ops.propagate import propagate

MAX_STRUCTURES = 8
MAX_BYTES = 2 << 30
"""Of all cached structures together. The newest is kept at any size."""
MAX_OFFSET_BYTES = 128 << 20
"""Of what they take beyond `_EDGE_BYTES` an edge: few edges can span millions of rows."""
_EDGE_BYTES = 64


class Structure:
    def __init__(self, rows: Tensor, cols: Tensor, shape: tuple[int, int]) -> None:
        self.graph, slots = Graph.with_slots(rows, cols, shape)
        self.rows, self.cols = rows.clone(), cols.clone()
        in_order = torch.equal(slots, torch.arange(len(slots), device=slots.device))
        self.slots = None if in_order else slots
        parts = *vars(self.graph).values(), self.rows, self.cols, self.slots
        self.nbytes = sum({id(part): part.nbytes for part in parts if part is not None}.values())
        self.nbytes += 2 * self.graph.weight.nbytes  # for `gcn_normalized`
        self.offset_bytes = max(0, self.nbytes - _EDGE_BYTES * len(rows))

    def matches(self, rows: Tensor, cols: Tensor, shape: tuple[int, int]) -> bool:
        same_kind = (rows.device, rows.dtype, shape) == (
            self.rows.device,
            self.rows.dtype,
            self.graph.shape,
        )
        return same_kind and torch.equal(rows, self.rows) and torch.equal(cols, self.cols)

    @functools.cached_property
    def gcn_normalized(self) -> Graph:
        """Scaled at both ends by the rows' degrees, as PyG does also for a directed graph."""
        with torch.inference_mode(False):
            return self.graph.with_weight(
                gcn_weights(*self.graph.edges(), self.graph.weight, self.graph.shape[0])
            )

    def check(self, values: Tensor | None) -> None:
        if values is not None and values.shape != self.rows.shape:
            raise ValueError(
                f"there are {len(self.rows)} edges, but the values' shape is {list(values.shape)}"
            )

    def multiply(self, values: Tensor | None, x: Tensor) -> Tensor:
        """`out[row] += value * x[col]`, with `values` in the caller's order."""
        self.check(values)
        if not x.is_floating_point() and not x.is_complex():
            dtype = x.dtype if values is None else torch.promote_types(values.dtype, x.dtype)
            return self.multiply(
                values, x.to(dtype if dtype.is_floating_point else torch.float64)
            ).to(dtype)
        if values is not None and not values.is_floating_point():
            values = values.to(x.dtype)
        if values is not None and self.slots is not None:
            values = add_at(values, self.slots, self.graph.num_edges)
        return batched_product(self.graph, x, values)


def gcn_weights(rows: Tensor, cols: Tensor, values: Tensor, nodes: int) -> Tensor:
    degree = add_at(values, rows, nodes)
    scale = degree.masked_fill(degree == 0, torch.inf).rsqrt()
    return scale.index_select(0, rows) * values * scale.index_select(0, cols)


def batched_product(graph: Graph, x: Tensor, weight: Tensor | None = None) -> Tensor:
    """`propagate` on the last two axes of x [..., N, D], or on a vector as one column."""
    if x.dim() <= 2:
        return propagate(graph, x if x.dim() == 2 else x[:, None], weight)
    columns = x.movedim(-2, 0)
    out = propagate(graph, columns.flatten(1), weight)
    return out.view(graph.shape[0], *columns.shape[1:]).movedim(0, -2).contiguous()


_recent: list[Structure] = []  # the newest first
_lock = threading.Lock()


def _is_too_large() -> bool:
    return (
        sum(known.nbytes for known in _recent) > MAX_BYTES
        or sum(known.offset_bytes for known in _recent) > MAX_OFFSET_BYTES
    )


def structure_of(rows: Tensor, cols: Tensor, shape: tuple[int, int]) -> Structure:
    with _lock:
        found = next((known for known in _recent if known.matches(rows, cols, shape)), None)
        if found is None:
            with torch.inference_mode(False):  # or it could never be used in training
                found = Structure(rows, cols, shape)
        if not _recent or _recent[0] is not found:
            _recent[:] = [found, *(known for known in _recent if known is not found)][
                :MAX_STRUCTURES
            ]
            while len(_recent) > 1 and _is_too_large():
                _recent.pop()
        return found


def clear_cache() -> None:
    """Frees the cached graphs."""
    with _lock:
        _recent.clear()


def ends(name: str, index: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(index, Tensor) or index.dim() != 2 or index.shape[0] != 2:
        found = list(index.shape) if isinstance(index, Tensor) else type(index).__name__
        raise ValueError(f"{name} must be a [2, E] tensor, not {found}")
    first, second = index.unbind()
    return first, second
