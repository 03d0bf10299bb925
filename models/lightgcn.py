"""LightGCN (He et al., SIGIR 2020), the usual trained baseline."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disen_ops import Graph, propagate
from disen_ops.embeddings import Embeddings
from disen_ops.functional import take_rows
from disen_ops.models.base import Model, adjacency, table_bytes
from disen_ops.models.config import Config, within
from disen_ops.randomness import generator


@dataclasses.dataclass(frozen=True, kw_only=True)
class LightGCNConfig(Config):
    learning_rate: float = 5e-3
    averaging: float = within(0.99, 0, 0.9999)
    patience: int = 20
    dim: int = within(32, 1)
    layers: int = 3
    embedding_weight: float = 1e-3
    """On the batch's squared layer-0 rows, halved and divided by the batch size."""


class LightGCN(Model, contained=True):
    config_class = LightGCNConfig
    config: LightGCNConfig

    def __init__(self, interactions: Graph, config: LightGCNConfig | None = None) -> None:
        super().__init__(config or LightGCNConfig())
        self.sizes = list(interactions.shape)
        self.adjacency = adjacency(interactions)
        table = torch.empty(sum(self.sizes), self.config.dim)
        self.embedding = nn.Parameter(nn.init.xavier_uniform_(table, generator=generator()))
        self.to(interactions.device)

    def encode(self) -> Tensor:
        layer: Tensor = self.embedding
        total = layer
        for _ in range(self.config.layers):
            layer = propagate(self.adjacency.graph, layer)
            total = total + layer
        return total / (self.config.layers + 1)

    def embeddings(self) -> Embeddings:
        return Embeddings(*self.encode().split(self.sizes))

    def loss(self, users: Tensor, positives: Tensor, negatives: Tensor) -> dict[str, Tensor]:
        nodes = torch.cat([users, positives + self.sizes[0], negatives + self.sizes[0]])
        user, positive, negative = take_rows(self.encode(), nodes).unflatten(0, (3, -1))
        penalty = take_rows(self.embedding, nodes).square().sum() / (2 * len(users))
        return {
            "bpr": F.softplus((user * (negative - positive)).sum(dim=-1)).mean(),
            "embedding": self.config.embedding_weight * penalty,
        }

    @classmethod
    def peak_bytes(cls, config: LightGCNConfig, interactions: Graph) -> float:
        return table_bytes(interactions, config.dim, 12, 60, 12 * config.batch_size)
