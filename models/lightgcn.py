"""LightGCN (He et al., SIGIR 2020), the usual trained baseline."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disen_ops import Graph, propagate
from disen_ops.data.batches import Batches, NodeBatches
from disen_ops.functional import take_rows
from disen_ops.models import pilot, whole_graph
from disen_ops.models.base import Model, adjacency, table_bytes
from disen_ops.models.config import within
from disen_ops.models.embeddings import Embeddings
from disen_ops.models.whole_graph import Edges, RecipeConfig
from disen_ops.randomness import generator


@dataclasses.dataclass(frozen=True, kw_only=True)
class LightGCNConfig(RecipeConfig):
    learning_rate: float = 5e-3
    averaging: float = within(0.99, 0, 0.9999)
    patience: int = 20
    layers: int = 3
    embedding_weight: float = 1e-3
    """On the batch's squared layer-0 rows, halved and divided by the batch size."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "default": whole_graph.PRESET | {"layers": 2},
        "bpr": {},
    }

    def applies(self, name: str) -> bool:
        return super().applies(name) and (self.objective, name) != ("softmax", "embedding_weight")


class LightGCN(Model, contained=True):
    config_class = LightGCNConfig
    config: LightGCNConfig

    def __init__(self, interactions: Graph, config: LightGCNConfig | None = None) -> None:
        super().__init__(config or LightGCNConfig())
        self.sizes = list(interactions.shape)
        self.adjacency = adjacency(interactions)
        table = torch.empty(sum(self.sizes), self.config.dim)
        self.embedding = nn.Parameter(nn.init.xavier_uniform_(table, generator=generator()))
        self.edges = Edges.of(interactions, self.config)
        self.to(interactions.device)

    @classmethod
    def fitted(cls, config: LightGCNConfig, given: Collection[str], *graphs: Graph) -> Any:
        return pilot.suited(config, given, *graphs)

    def start(self, interactions: Graph) -> None:
        if self.edges:
            self.embedding.data = whole_graph.spectral_start(self.adjacency.graph, self.config.dim)

    def calibrate(self, score: Callable[[], float]) -> None:
        if self.edges:
            self.edges.calibrate(score)

    def batches(self, interactions: Graph) -> Batches:
        count = self.config.batches_per_epoch
        return NodeBatches(interactions, 0, count) if self.edges else super().batches(interactions)

    def encode(self) -> Tensor:
        """The sum of the layers, from the inside out: e + A (e + A e)."""
        total: Tensor = self.embedding
        for _ in range(self.config.layers):
            total = propagate(self.adjacency.graph, total).add_(self.embedding)
        return total if self.edges else total / (self.config.layers + 1)

    def embeddings(self) -> Embeddings:
        tables = self.encode().split(self.sizes)
        return self.edges.embeddings(*tables) if self.edges else Embeddings(*tables)

    def loss(self, users: Tensor, *items: Tensor) -> dict[str, Tensor]:
        """For (users, positives, negatives). The softmax reads no batch."""
        if self.edges:
            return {"softmax": self.edges(*self.encode().split(self.sizes), self.ranks)}
        nodes = torch.cat([users, *(ids + self.sizes[0] for ids in items)])
        user, positive, negative = take_rows(self.encode(), nodes).unflatten(0, (3, -1))
        penalty = take_rows(self.embedding, nodes).square().sum() / (2 * len(users))
        return {
            "bpr": F.softplus((user * (negative - positive)).sum(dim=-1)).mean(),
            "embedding": self.config.embedding_weight * penalty,
        }

    @classmethod
    def peak_bytes(cls, config: LightGCNConfig, interactions: Graph) -> float:
        return table_bytes(interactions, config.dim, 12, 85, 12 * config.batch_size)
