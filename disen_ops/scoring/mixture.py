"""The one form of every scorer that is served: a model, a walk, a bias and boosts."""

import dataclasses

import torch
from torch import Tensor

from disen_ops.graph import Graph
from disen_ops.graph.terms import ItemTable, Terms, Walk
from disen_ops.ops.mixed_topk import mixed_topk
from disen_ops.ops.sparse_topk import sparse_topk
from disen_ops.ops.topk import topk


def walk_scores(walk: Walk, users: Tensor) -> Tensor:
    """[len(users), items]"""
    histories, near = walk.histories.select(users), walk.neighbours
    sums = sparse_topk(histories, near, near.columns).dense()
    if not walk.root:  # the product keeps only its positive entries
        negated = dataclasses.replace(histories, weight=-histories.values)
        sums -= sparse_topk(negated, near, near.columns).dense()
    return walk.scores_of(sums)


class Mixture(Terms):
    """A scorer that adds up its `Terms`, any of which may be absent."""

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

    def scores(self, users: Tensor) -> Tensor:
        scores = self.scores_without_walk(users)
        return scores.add_(walk_scores(self.walk, users)) if self.walk else scores

    @property
    def _is_model_alone(self) -> bool:
        return bool(self.queries.shape[1]) and not (self.walk or self.boosts or self.bias.any())

    def best(
        self,
        users: Tensor,
        k: int,
        exclude: Graph | None,
        order: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `mixed_topk`. The ids may be on the CPU, but `exclude` must be on this device."""
        if not self.bias.is_cpu:
            users = users.to(self.bias.device)
            rows = None if rows is None else rows.to(self.bias.device)
        if rows is None and len(users) > 1 and self._is_model_alone:  # `topk` screens in integers
            items = self.table.vectors if order is None else self.table.vectors[order]
            return topk(self.queries[users] * self.scale[users, None], items, k, exclude)
        return mixed_topk(self, users, k, exclude, rows, order)
