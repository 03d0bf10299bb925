"""LightGCN (He et al., SIGIR 2020), the usual trained baseline."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from disen_ops import Graph, propagate
from disen_ops.functional import take_rows
from disen_ops.models.base import Model, adjacency, table_bytes
from disen_ops.models.config import within
from disen_ops.models.embeddings import Embeddings
from disen_ops.models.recipe import RECIPE, RecipeConfig
from disen_ops.randomness import generator


@dataclasses.dataclass(frozen=True, kw_only=True)
class LightGCNConfig(RecipeConfig):
    learning_rate: float = 5e-3
    averaging: float = within(0.99, 0, 0.9999)
    patience: int = 20
    layers: int = 3
    embedding_weight: float = 1e-3
    """On the batch's squared layer-0 rows, halved and divided by the batch size."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {"default": RECIPE | {"layers": 2}, "bpr": {}}
    PAPER_SETTINGS = ("embedding_weight",)
    TRAINS_IN_16_BITS = True


class LightGCN(Model, contained=True):
    """LightGCN on a [U, I] graph of interactions."""

    config_class = LightGCNConfig
    config: LightGCNConfig
    node_tables = ("embedding",)

    def __init__(self, interactions: Graph, config: LightGCNConfig | None = None) -> None:
        super().__init__(config := config or LightGCNConfig())
        self.adjacency = adjacency(interactions)
        table = torch.empty(sum(interactions.shape), config.dim)
        self.embedding = nn.Parameter(nn.init.xavier_uniform_(table, generator=generator()))
        self.objective = config.objective_on(interactions)
        self.to(interactions.device)

    def encode(self) -> Tensor:
        """The mean of the layers, summed from the inside out: e + A (e + A e)."""
        total = share = self.embedding / (self.config.layers + 1)
        for _ in range(self.config.layers):
            total = propagate(self.adjacency.graph, total).add_(share)
        return total

    def embeddings(self) -> Embeddings:
        return self.objective.embeddings(self.encode())

    def loss(self, *batch: Tensor) -> dict[str, Tensor]:
        """For a batch of (users, positives, negatives)."""

        def penalty(nodes: Tensor) -> Tensor:
            squares = take_rows(self.embedding, nodes).square().sum()
            return self.config.embedding_weight * squares / (2 * len(batch[0]))

        return self.objective.terms(self.encode(), batch, penalty)

    @classmethod
    def peak_bytes(cls, config: LightGCNConfig, interactions: Graph) -> float:
        return table_bytes(interactions, config.dim, 12, 85, 12 * config.batch_size)
