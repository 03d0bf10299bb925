"""A whole DCCF in the style of its authors' code, on torch_sparse or anything with its calls.

`mask` and `contrast` are the two places that docs/migration.md goes on to replace.
"""

import types

import torch
import torch.nn.functional as F
from torch import nn

from . import paper


class _PlainMatrix:
    def __init__(self, row, col, value, sparse_sizes):
        self.row, self.value, self.rows = row, value, sparse_sizes[0]

    def sum(self, dim):
        return self.value.new_zeros(self.rows).index_add(0, self.row, self.value)


def _plain_spspmm(index_a, value_a, index_b, value_b, m, k, n):
    a = torch.sparse_coo_tensor(index_a, value_a, (m, k), check_invariants=False)
    product = (
        a @ torch.sparse_coo_tensor(index_b, value_b, (k, n), check_invariants=False)
    ).coalesce()
    return product.indices(), product.values()


PLAIN_TORCH_SPARSE = types.SimpleNamespace(
    SparseTensor=_PlainMatrix,
    spspmm=_plain_spspmm,
    spmm=lambda index, value, m, n, matrix: paper.propagate(index, value, matrix),
)
"""What torch_sparse does for these calls (its `spmm` is a gather and a scatter), without it."""


class AuthorsDCCF(nn.Module):
    def __init__(
        self, interactions, torch_sparse=PLAIN_TORCH_SPARSE, dim=32, intents=128, layers=2
    ):
        super().__init__()
        self.sparse, self.layers, self.sizes = torch_sparse, layers, list(interactions.shape)
        self.user_embedding, self.item_embedding = (nn.Embedding(size, dim) for size in self.sizes)
        self.user_intent, self.item_intent = (nn.Parameter(torch.zeros(dim, intents)) for _ in "ui")
        self.graph = interactions.bipartite()
        self.heads, self.tails = self.graph.edges()
        self.n = n = sum(self.sizes)
        ones, diagonal = (
            torch.ones_like(self.graph.weight),
            torch.arange(n, device=self.graph.device).repeat(2, 1),
        )
        scale = self.row_sums(ones).pow(-0.5)
        half = torch_sparse.spspmm(
            diagonal, scale, torch.stack([self.heads, self.tails]), ones, n, n, n
        )
        self.normalised = torch_sparse.spspmm(*half, diagonal, scale, n, n, n)
        self.to(self.graph.device)

    def row_sums(self, values):
        shape = self.n, self.n
        return self.sparse.SparseTensor(
            row=self.heads, col=self.tails, value=values, sparse_sizes=shape
        ).sum(dim=1)

    def mask(self, keys, e):
        head, tail = (F.normalize(keys.index_select(0, ends)) for ends in (self.heads, self.tails))
        alpha = ((head * tail).sum(dim=1) + 1) / 2
        values = self.row_sums(alpha).pow(-1).nan_to_num(0, 0, 0)[self.heads] * alpha
        return self.sparse.spmm(torch.stack([self.heads, self.tails]), values, self.n, self.n, e)

    def contrast(self, anchor, view):
        return paper.info_nce(anchor, view, temperature=1.0)

    def forward(self, users, positives, negatives):
        positives, negatives = positives + self.sizes[0], negatives + self.sizes[0]
        layers = [torch.cat([self.user_embedding.weight, self.item_embedding.weight])]
        contrastive = 0
        for _ in range(self.layers):
            e = layers[-1]
            z = self.sparse.spmm(*self.normalised, self.n, self.n, e)
            sides = zip(e.split(self.sizes), (self.user_intent, self.item_intent), strict=True)
            r = torch.cat([paper.intent_attention(*side) for side in sides])
            views = r, self.mask(z, e), self.mask(r, e)
            layers.append(e + z + sum(views))
            for nodes in (users.unique(), positives.unique()):
                contrastive += sum(self.contrast(z[nodes], view[nodes]) for view in views)
        final = torch.stack(layers, dim=1).sum(dim=1)
        margin = (final[users] * final[negatives]).sum(1) - (final[users] * final[positives]).sum(1)
        return {
            "bpr": F.softplus(margin).mean(),
            "embedding": 2.5e-5
            * sum(layers[0][ids].norm() ** 2 for ids in (users, positives, negatives)),
            "prototype": 5e-3 * (self.user_intent.norm() ** 2 + self.item_intent.norm() ** 2),
            "contrastive": 0.1 * contrastive,
        }
