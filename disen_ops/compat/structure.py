"""Graphs for edge lists that callers pass afresh on every step.

An edge list is recognised by its content, compared with a private copy. Identity and version
counters would miss an edit made through `.data` or numpy. On a GPU the answer means a wait, so
there a tensor that was seen before is trusted, and the device checks it on its own.
"""

import functools
import threading
import weakref
from collections import deque

import torch
from torch import Tensor

from disen_ops.common import transforms
from disen_ops.compat.identity import Identity, have_same_content, identity_of
from disen_ops.compat.product import product
from disen_ops.functional import add_at
from disen_ops.graph import Graph, sorted_edges
from disen_ops.graph.csr import slots_of
from disen_ops.ops.registry import wants_grad

MAX_STRUCTURES = 8
MAX_BYTES = 2 << 30
"""Of all cached structures together. The newest is kept at any size."""
MAX_OFFSET_BYTES = 128 << 20
"""Of what they take beyond `_EDGE_BYTES` an edge: few edges can span millions of rows."""
_EDGE_BYTES = 76
_IDENTITIES = 32
_UNSEEN_EDIT = "disen_ops.compat: a graph's index was edited through `.data` or a shared tensor"


class Structure:
    """`rows` holds each edge's row, or with `compressed` the offsets of CSR.

    `values`, if `weighted` is about to get them, are put in order along with the edges.
    """

    def __init__(
        self,
        rows: Tensor,
        cols: Tensor,
        shape: tuple[int, int],
        compressed: bool = False,
        values: Tensor | None = None,
    ) -> None:
        self.rows, self.cols, self.compressed = rows.clone(), cols.clone(), compressed
        rows = torch.repeat_interleave(rows.diff()) if compressed else rows
        graph, sources, is_first = sorted_edges(rows, cols, shape, values)
        self.slots = slots_of(sources, is_first) if graph.num_edges < len(cols) else None
        self.sources = sources if self.slots is None else None
        self.sole_owner: weakref.ref[Tensor] | None = None
        self.seen_as: deque[list[Identity | None]] = deque(maxlen=_IDENTITIES)
        self._last_weighted: tuple[Tensor, Graph] | None = None
        if values is None:
            self.graph = graph
        elif self.slots is None:
            self.graph, self._last_weighted = graph.binary(), (values.clone(), graph)
        else:
            self.graph = graph.with_weight(self.slots.bincount())
        parts = *vars(self.graph).values(), self.rows, self.cols, self.slots, self.sources
        self.nbytes = sum({id(part): part.nbytes for part in parts if part is not None}.values())
        self.nbytes += 5 * self.graph.weight.nbytes  # for `gcn_normalized` and `weighted`
        self.offset_bytes = max(0, self.nbytes - _EDGE_BYTES * len(cols))

    @property
    def is_in_order(self) -> bool:
        return self.slots is None and self.sources is None

    def matches(self, rows: Tensor, cols: Tensor, shape: tuple[int, int], compressed: bool) -> bool:
        same_kind = (shape, compressed) == (self.graph.shape, self.compressed)
        return (
            same_kind and have_same_content(cols, self.cols) and have_same_content(rows, self.rows)
        )

    def was_seen(
        self,
        seen_as: list[Identity | None],
        rows: Tensor,
        cols: Tensor,
        shape: tuple[int, int],
        compressed: bool,
    ) -> bool:
        """`matches`, with no wait for the device."""
        same_kind = (shape, compressed) == (self.graph.shape, self.compressed)
        if not (same_kind and all(seen_as) and seen_as in self.seen_as):
            return False
        torch._assert_async((rows == self.rows).all() & (cols == self.cols).all(), _UNSEEN_EDIT)
        return True

    def merged(self, values: Tensor) -> Tensor:
        """From the caller's order to the graph's, with repeats added."""
        if self.slots is not None:
            return add_at(values, self.slots, self.graph.num_edges)
        return values if self.sources is None else values.index_select(0, self.sources)

    def spread(self, values: Tensor) -> Tensor:
        """From the graph's order to the caller's."""
        if self.slots is not None:
            return values.index_select(0, self.slots)
        if self.sources is None:
            return values
        return torch.empty_like(values).index_copy(0, self.sources.long(), values)

    def weighted(self, values: Tensor) -> Graph:
        """The graph with constant `values`. The last are kept, as most callers pass them again."""
        last = self._last_weighted
        if last is None or not have_same_content(values, last[0]):
            with torch.inference_mode(False):
                values = values.detach().clone()
                last = self._last_weighted = values, self.graph.with_weight(self.merged(values))
        return last[1]

    @functools.cached_property
    def gcn_normalized(self) -> Graph:
        """Scaled at both ends by the rows' degrees, as PyG does also for a directed graph."""
        with torch.inference_mode(False):
            return self.graph.with_weight(
                gcn_weights(*self.graph.edges(), self.graph.weight, self.graph.shape[0])
            )

    def check(self, values: Tensor | None) -> None:
        if values is not None and values.shape != self.cols.shape:
            raise ValueError(
                f"there are {len(self.cols)} edges, but the values' shape is {list(values.shape)}"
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
        if values is None:
            return batched_product(self.graph, x)
        is_constant = not wants_grad(values) and not transforms.are_transformed(values)
        if is_constant and values.is_cpu and values.dtype == x.dtype == torch.float32:
            return batched_product(self.weighted(values), x)
        return batched_product(self.graph, x, self.merged(values))


def gcn_weights(rows: Tensor, cols: Tensor, values: Tensor, nodes: int) -> Tensor:
    degree = add_at(values, rows, nodes)
    scale = degree.masked_fill(degree == 0, torch.inf).rsqrt()
    return scale.index_select(0, rows) * values * scale.index_select(0, cols)


def batched_product(graph: Graph, x: Tensor, weight: Tensor | None = None) -> Tensor:
    """`propagate` on the last two axes of x [..., N, D], or on a vector as one column."""
    if x.dim() <= 2:
        return product(graph, x if x.dim() == 2 else x[:, None], weight)
    columns = x.movedim(-2, 0)
    out = product(graph, columns.flatten(1), weight)
    return out.view(graph.shape[0], *columns.shape[1:]).movedim(0, -2).contiguous()


_recent: list[Structure] = []  # the newest first
_lock = threading.Lock()


def _is_too_large() -> bool:
    return (
        sum(known.nbytes for known in _recent) > MAX_BYTES
        or sum(known.offset_bytes for known in _recent) > MAX_OFFSET_BYTES
    )


def _forget_spent() -> None:
    """Edge dropout makes a matrix for each step. Kept, they would fill the cache for nothing."""
    spent = [known for known in _recent if known.sole_owner and known.sole_owner() is None]
    for known in spent[1:]:  # the newest may yet come again, in a copy
        _recent.remove(known)


def structure_of(
    rows: Tensor,
    cols: Tensor,
    shape: tuple[int, int],
    compressed: bool = False,
    owner: Tensor | None = None,
    values: Tensor | None = None,
) -> Structure:
    """`owner` is the sparse tensor that holds the indices, if there is one."""
    key = rows, cols, shape, compressed
    seen_as = [identity_of(rows, owner), identity_of(cols, owner)]
    with _lock:
        found = next((known for known in _recent if known.was_seen(seen_as, *key)), None)
        found = found or next((known for known in _recent if known.matches(*key)), None)
        if found is None:
            _forget_spent()
            with torch.inference_mode(False):  # or it could never be used in training
                found = Structure(*key, values)
            found.sole_owner = None if owner is None else weakref.ref(owner)
        elif found.sole_owner and (owner is None or found.sole_owner() is not owner):
            found.sole_owner = None
        if all(seen_as) and seen_as not in found.seen_as:
            found.seen_as.append(seen_as)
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
