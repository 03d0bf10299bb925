"""The three primitives on a sparse pattern from which the graph ops are made."""

import functools
import warnings

import torch
from torch import Tensor

from disen_ops.backends.torch import blocks

_CHUNK = 128
"""A GPU thread sums a bag's edges one by one, so a popular item's are cut into bags of this."""
_LONGEST = 4096  # a longer sum in float32 would drift


class Csr:
    def __init__(self, offsets: Tensor, cols: Tensor) -> None:
        self.offsets, self.cols = offsets.int(), cols
        self.rows, self.edges = len(offsets) - 1, len(cols)

    @functools.cached_property
    def heads(self) -> Tensor:
        """[E], each edge's row."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=self.edges)

    def product(self, weight: Tensor, x: Tensor) -> Tensor:
        """[rows, D]: `A @ x`. cuSPARSE's own does not give the same bits each time."""
        if self.edges == 0:
            return x.new_zeros(self.rows, x.shape[1])
        weight, x = weight.contiguous(), x.contiguous()
        if blocks.on_cpu(x):
            out = _bags(self.cols, x, self.offsets, weight)
            for row, edges in self.hubs.items():  # again, in bags
                cols = self.cols[edges]
                cuts = torch.arange(0, len(cols) + _CHUNK, _CHUNK, device=x.device).int()
                out[row] = _bags(cols, x, cuts.clamp_(max=len(cols)), weight[edges]).sum(dim=0)
            return out
        sums, rest = self._partly_summed(x, weight)
        if len(x) > _CHUNK * _LONGEST:  # a hub may then have too many bags for one sum
            sums, rest = rest._partly_summed(sums)
        return _bags(rest.cols, sums, rest.offsets)

    def _partly_summed(self, x: Tensor, weight: Tensor | None = None) -> tuple[Tensor, "Csr"]:
        """The sum of each bag, and the pattern that adds the bags up by row."""
        cuts, chunks, firsts = self._chunks
        return _bags(self.cols, x, cuts, weight), Csr(firsts, chunks)

    @functools.cached_property
    def hubs(self) -> dict[int, slice]:
        """The edges of each row that is too long for one sum."""
        if self.edges <= _LONGEST or self.offsets.diff().max() <= _LONGEST:
            return {}
        rows = (self.offsets.diff() > _LONGEST).nonzero()[:, 0].tolist()
        return {row: slice(*self.offsets[row : row + 2].tolist()) for row in rows}

    @functools.cached_property
    def _chunks(self) -> tuple[Tensor, Tensor, Tensor]:
        """Offsets that also cut at each multiple of _CHUNK; the bags' ids; each row's first bag."""
        count = functools.partial(torch.arange, dtype=torch.int32, device=self.cols.device)
        cuts = torch.cat([self.offsets, count(_CHUNK, max(self.edges, _CHUNK), _CHUNK)]).sort()[0]
        firsts = (self.offsets - 1).clamp_(min=0).floor_divide_(_CHUNK).add_(count(self.rows + 1))
        return cuts, count(len(cuts) - 1), firsts

    def dots(self, own: Tensor, other: Tensor) -> Tensor:
        """[E]: `own[row] @ other[col]`; or [K, E] from tables [K, N, d]."""
        if self.edges == 0:
            return own.new_zeros(*own.shape[:-2], 0)
        own, other = own.contiguous(), other.contiguous()
        if blocks.on_cpu(own):
            return self.sampled_dots(own, other)
        if own.dim() == 3:
            return torch.stack([self.dots(*pair) for pair in zip(own, other, strict=True)])
        kernel = torch.ops.aten._embedding_bag_per_sample_weights_backward
        parts = [  # torch's kernel counts its threads in an int, which 2^26 edges overflow
            kernel(own, other, self.cols[block], self.offsets, self.heads[block], 0)
            for block in blocks.of_rows(own, self.edges, 1, self.edges)
        ]
        dots: Tensor = torch.cat(parts) if parts[1:] else parts[0]
        return dots

    def sampled_dots(self, own: Tensor, other: Tensor) -> Tensor:
        pattern = self.matrix(own.new_zeros(self.edges), other.shape[-2])
        sample = functools.partial(torch.sparse.sampled_addmm, pattern, beta=0)
        if own.dim() == 3:  # torch's own batches are slower
            return torch.stack([sample(a, b.T).values() for a, b in zip(own, other, strict=True)])
        sample(own, other.T, out=pattern)
        return pattern.values()

    def sums(self, values: Tensor, columns: int) -> Tensor:
        """[rows], of [E] values."""
        return self.product(values, values.new_ones(columns, 1))[:, 0]

    def totals(self, values: Tensor, order: Tensor | None = None) -> Tensor:
        """[rows] or [rows, K], of [E] or [E, K] values, which `order` puts in the edges' order."""
        if order is None:
            order = torch.arange(self.edges, dtype=torch.int32, device=values.device)
        table = values[:, None] if values.dim() == 1 else values
        sums = Csr(self.offsets, order).product(values.new_ones(self.edges), table)
        return sums.view(self.rows, *values.shape[1:])

    def matrix(self, weight: Tensor, columns: int) -> Tensor:
        _spend_beta_warning()
        return torch.sparse_csr_tensor(
            *(self.offsets, self.cols, weight, (self.rows, columns)),
            device=weight.device,
            check_invariants=False,
        )


def _bags(ids: Tensor, table: Tensor, offsets: Tensor, weight: Tensor | None = None) -> Tensor:
    """Each bag's weighted sum. The last offset ends the last bag."""
    return torch.embedding_bag(table, ids, offsets, False, 0, False, weight, True)[0]


@functools.cache
def _spend_beta_warning() -> None:
    """torch warns of its first CSR tensor, which is no concern of our caller's."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


def selected(op: str, table: Tensor, rows: Tensor | None) -> Tensor:
    if rows is None:
        return table
    if blocks.on_cpu(rows) and len(rows):
        for end in map(int, rows.aminmax()):
            if not 0 <= end < len(table):
                raise ValueError(f"{op}: rows must lie in [0, {len(table)}), but one is {end}")
    return table.index_select(0, rows)


def spread(grad: Tensor, rows: Tensor | None, size: int) -> Tensor:
    """The gradient of `selected`, summed in a fixed order."""
    if rows is None:
        return grad
    flat: Tensor = torch.ops.aten.embedding_dense_backward(grad.flatten(1), rows, size, -1, False)
    return flat.view(size, *grad.shape[1:])
