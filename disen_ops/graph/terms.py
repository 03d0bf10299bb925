"""The terms of a score, as `mixed_topk` adds them up."""

import dataclasses
import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops.graph.sparse import Sparse

_PACKED_ITEMS = 48  # as in neighbours.h
_BLOCK_ROWS = 2**11  # whose copies in float64 stay in the cache


@dataclasses.dataclass(frozen=True, eq=False)
class ItemTable:
    """A model's items, with what ranking them needs again and again."""

    vectors: Tensor
    """[items, D]"""

    @functools.cached_property
    def packed(self) -> Tensor:
        """The vectors as the CPU's kernel reads them, with the items along the vector lanes."""
        count, width = self.vectors.shape
        whole, rest = divmod(count, _PACKED_ITEMS)
        first, last = self.vectors.split([count - rest, rest])
        last = F.pad(last, (0, 0, 0, -rest % _PACKED_ITEMS))
        blocks = [(first, whole), (last, int(rest > 0))]
        return torch.cat([rows.reshape(n, _PACKED_ITEMS, width).mT for rows, n in blocks])

    @functools.cached_property
    def _covariance(self) -> Tensor:
        mean = self.vectors.mean(dim=0)
        total = mean.new_zeros(len(mean), len(mean), dtype=torch.float64)
        for block in self.vectors.split(_BLOCK_ROWS):
            centred = (block - mean).double()
            total.addmm_(centred.T, centred)
        return total / len(self.vectors)

    def inverse_spread(self, queries: Tensor) -> Tensor:
        """One over the standard deviation of each query's scores, with no score computed."""
        blocks = (block.double() for block in queries.split(_BLOCK_ROWS))
        variance = torch.cat([(block @ self._covariance * block).sum(dim=1) for block in blocks])
        return torch.where(variance > 1e-30, variance.rsqrt(), 0).float()


@dataclasses.dataclass(frozen=True, eq=False)
class Walk:
    """`weight` times the rows of `histories @ neighbours`, each at unit length.

    With `root`, the entries of both matrices must be 0 or more.
    """

    histories: Sparse
    """[users, source items]"""
    neighbours: Sparse
    """[source items, items]"""
    weight: float = 1.0
    root: bool = False
    """Whether to take the square root of the unit rows, which flattens them."""

    def scores_of(self, sums: Tensor) -> Tensor:
        """The scores, from some dense rows of the product."""
        shares: Tensor = sums * (sums.norm(dim=1, keepdim=True).square() + 1e-30).rsqrt()
        return (shares.sqrt_() if self.root else shares).mul_(self.weight)


@dataclasses.dataclass(frozen=True, eq=False)
class Terms:
    """A score is `scale[user] * queries[user] . table[item] + bias[item]`, plus the walk's and
    the boost. All are on one device. A model of width 0 adds nothing, and needs no rows."""

    bias: Tensor
    """[items]"""
    queries: Tensor
    """[users, D]"""
    scale: Tensor
    """[users]"""
    table: ItemTable
    walk: Walk | None = None
    boosts: Sparse | None = None
    """[users, items], of any sign."""

    def scores_without_walk(self, users: Tensor) -> Tensor:
        """[len(users), items]"""
        scores = self.bias.repeat(len(users), 1)
        if self.queries.shape[1]:
            scores.addmm_(self.queries[users] * self.scale[users, None], self.table.vectors.T)
        if self.boosts:
            scores += self.boosts.select(users).dense()
        return scores
