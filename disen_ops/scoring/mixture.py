"""The one form of every scorer that is served: a model, a walk and a bias, any of them absent."""

import dataclasses
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops.graph import Graph
from disen_ops.graph.csr import edge_rows
from disen_ops.models.embeddings import Embeddings
from disen_ops.scoring.scorer import Scorer, best_items
from disen_ops.scoring.sparse import Sparse, kernel_for, strongest

_PACKED_ITEMS = 48  # as the kernel reads them
_BANNED = -1e38  # finite, since a product with zero picks scores out where there is no kernel
_BLOCK_ROWS = 2**16


class ItemTable:
    """A model's items, with what ranking them needs again and again."""

    def __init__(self, vectors: Tensor) -> None:
        self.vectors = vectors

    @functools.cached_property
    def packed(self) -> Tensor:
        count, width = self.vectors.shape
        padded = F.pad(self.vectors, (0, 0, 0, -count % _PACKED_ITEMS))
        return padded.view(len(padded) // _PACKED_ITEMS, _PACKED_ITEMS, width).mT.contiguous()

    @functools.cached_property
    def _covariance(self) -> Tensor:
        mean = self.vectors.mean(dim=0)
        centred = ((block - mean).double() for block in self.vectors.split(_BLOCK_ROWS))
        return torch.stack([block.T @ block for block in centred]).sum(dim=0) / len(self.vectors)

    def inverse_spread(self, queries: Tensor) -> Tensor:
        """One over the standard deviation of each query's scores, with no score computed."""
        blocks = (block.double() for block in queries.split(_BLOCK_ROWS))
        variance = torch.cat([(block @ self._covariance * block).sum(dim=1) for block in blocks])
        return torch.where(variance > 1e-30, variance.rsqrt(), 0).float()


@dataclasses.dataclass(frozen=True, eq=False)
class Walk:
    """The sum of a history's neighbours, at a length of `weight`."""

    histories: Sparse
    neighbours: Sparse
    weight: float = 1.0

    def scores(self, users: Tensor) -> Tensor:
        histories, neighbours, device = self.histories, self.neighbours, users.device
        theirs = strongest(Sparse.picking(users, histories.rows), histories, histories.columns)
        sums = strongest(theirs, neighbours, neighbours.columns)
        rows = edge_rows(sums.offsets).long()
        squares = sums.values.new_zeros(sums.rows).index_add_(0, rows, sums.values.square())
        values = sums.values * (self.weight * (squares + 1e-30).rsqrt())[rows]
        scores = torch.zeros(sums.rows, sums.columns, dtype=torch.float32, device=device)
        scores[rows.to(device), sums.cols.long().to(device)] = values.to(device)
        return scores


@dataclasses.dataclass(frozen=True, eq=False)
class Mixture:
    """Scores `scale[user] * queries[user] . table[item] + bias[item]`, plus the walk's."""

    bias: Tensor
    queries: Tensor
    scale: Tensor
    table: ItemTable
    walk: Walk | None = None
    dense: Callable[[Tensor], Tensor] | None = None
    """Any other scores to add. With them, a row of scores is made for each user."""

    @staticmethod
    def of_bias(bias: Tensor) -> "Mixture":
        """The same list for everyone."""
        table = ItemTable(bias.new_empty(len(bias), 0))
        return Mixture(bias, bias.new_empty(0, 0), bias.new_empty(0), table)

    @staticmethod
    def of_model(queries: Tensor, table: ItemTable) -> "Mixture":
        bias = queries.new_zeros(len(table.vectors))
        return Mixture(bias, queries, queries.new_ones(len(queries)), table)

    def restricted(self, allowed: Tensor) -> "Mixture":
        """The same scores, with only these items, a mask, ever listed."""
        bias = self.bias.masked_fill(~allowed.to(self.bias.device), -torch.inf)
        return dataclasses.replace(self, bias=bias)

    def _factors(self, users: Tensor) -> Tensor:
        if self.queries.shape[1] == 0:
            return self.queries.new_empty(len(users), 0)
        return self.queries[users] * self.scale[users, None]

    def scores(self, users: Tensor) -> Tensor:
        scores = self._factors(users) @ self.table.vectors.T + self.bias.clamp(min=_BANNED)
        for more in (self.walk and self.walk.scores, self.dense):
            scores = scores + more(users) if more else scores
        return scores

    def best(
        self,
        users: Tensor,
        k: int,
        exclude: Graph,
        order: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `best_items`. `rows` are the users' rows of `exclude`, with -1 for none."""
        rows = torch.arange(len(users)) if rows is None else rows
        if self.dense or not (kernel := kernel_for("mixed_topk", self.bias)):
            return self._unfused(users.to(self.bias.device), k, exclude, order, rows)
        exclude.verify()
        walked: tuple[object, ...] = None, None, None, None, None, 0.0
        if walk := self.walk:
            history, near = walk.histories, walk.neighbours
            walked = (
                history.offsets,
                history.cols,
                near.offsets,
                near.cols,
                near.weight,
                walk.weight,
            )
        model = self.queries, self.scale, self.table.packed, self.bias
        found: tuple[Tensor, Tensor] = kernel(
            users, *model, *walked, exclude.offsets, exclude.cols, rows, order, k
        )
        return found

    def _unfused(
        self, users: Tensor, k: int, exclude: Graph, order: Tensor | None, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        exclude = exclude.select(rows.clamp(min=0))
        if (rows < 0).any():
            exclude = exclude.filtered((rows >= 0).repeat_interleave(exclude.degrees().cpu()))
        scorer: Scorer = _Plain(self.scores)
        if not (self.walk or self.dense):
            items = torch.cat([self.table.vectors, self.bias.clamp(min=_BANNED)[:, None]], 1)
            scorer = Embeddings(F.pad(self._factors(users), (0, 1), value=1), items)
            users = torch.arange(len(users), device=users.device)
        scores, ids = best_items(scorer, users, k, exclude.to(users.device), order)
        is_banned = scores <= _BANNED / 2
        return scores.masked_fill(is_banned, -torch.inf), ids.masked_fill(is_banned, -1)


@dataclasses.dataclass(frozen=True)
class _Plain:
    scores: Callable[[Tensor], Tensor]
