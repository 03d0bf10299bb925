"""DGCF (Wang et al., SIGIR 2020), which routes each edge among intents. See docs/dgcf.md."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disen_ops import Graph
from disen_ops.functional import take_rows
from disen_ops.models.base import Model, table_bytes
from disen_ops.models.config import Config, within
from disen_ops.models.embeddings import Embeddings
from disen_ops.nn import IntentRouting
from disen_ops.randomness import generator


@dataclasses.dataclass(frozen=True, kw_only=True)
class DGCFConfig(Config):
    learning_rate: float = 5e-3
    averaging: float = within(0.99, 0, 0.9999)
    patience: int = 20
    dim: int = within(64, 1)
    intents: int = within(4, 1)
    layers: int = within(1, 1)
    iterations: int = within(2, 1)
    embedding_weight: float = 1e-3
    """On the batch's squared layer-0 rows, halved and divided by the batch size."""
    independence_weight: float = 0.01
    """On the mean distance correlation between two intents."""
    independence_rows: int = within(128, 1)
    """How many of a batch's users, and of its items, that is measured on."""

    def applies(self, name: str) -> bool:
        return name != "weight_column"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % self.intents:
            raise ValueError(
                f"DGCFConfig: dim must be a multiple of intents ({self.intents}), not {self.dim}"
            )


def distance_correlation(z: Tensor) -> Tensor:
    """Its mean over all pairs of the K intents of z [B, K, d], with the rows as the samples."""
    z = z.transpose(0, 1)
    intents, norms = len(z), z.square().sum(dim=-1, keepdim=True)
    squares = torch.baddbmm(norms + norms.mT, z, z.mT, alpha=-2)
    distances = (squares.relu() + 1e-8).sqrt()  # the floors keep a root's gradient finite
    means = distances.mean(dim=-1, keepdim=True)
    centred = (distances - means - means.mT + means.mean(dim=1, keepdim=True)).flatten(1)
    covariance = ((centred @ centred.T / centred.shape[1]).relu() + 1e-8).sqrt()
    deviation = covariance.diagonal().sqrt()
    pairs = max(intents * (intents - 1) // 2, 1)
    return (covariance / deviation.outer(deviation)).triu(1).sum() / pairs


class DGCF(Model, contained=True):
    config_class = DGCFConfig
    config: DGCFConfig
    node_tables = ("embedding",)

    def __init__(self, interactions: Graph, config: DGCFConfig | None = None) -> None:
        super().__init__(config or DGCFConfig())
        self.sizes = list(interactions.shape)
        self.routing = IntentRouting(
            interactions.bipartite(), self.config.intents, self.config.iterations
        )
        table = torch.empty(sum(self.sizes), self.config.dim)
        self.embedding = nn.Parameter(nn.init.xavier_uniform_(table, generator=generator()))
        self.to(interactions.device)

    def encode(self) -> Tensor:
        layer: Tensor = self.embedding
        total, logits = layer, None
        for _ in range(self.config.layers - 1):
            layer, logits = self.routing.route(layer, logits)
            total = total + layer
        last: Tensor = self.routing(layer, logits)
        return (total + last) / (self.config.layers + 1)

    def embeddings(self) -> Embeddings:
        return Embeddings(*self.encode().split(self.sizes))

    def loss(self, users: Tensor, positives: Tensor, negatives: Tensor) -> dict[str, Tensor]:
        config = self.config
        nodes = torch.cat([users, positives + self.sizes[0], negatives + self.sizes[0]])
        user, positive, negative = take_rows(self.encode(), nodes).unflatten(0, (3, -1))
        penalty = take_rows(self.embedding, nodes).square().sum() / (2 * len(users))
        sample = torch.cat([user[: config.independence_rows], negative[: config.independence_rows]])
        with torch.autocast(sample.device.type, enabled=False):
            dependence = distance_correlation(sample.unflatten(1, (config.intents, -1)))
        return {
            "bpr": F.softplus((user * (negative - positive)).sum(dim=-1)).mean(),
            "embedding": config.embedding_weight * penalty,
            "independence": config.independence_weight * dependence,
        }

    @classmethod
    def peak_bytes(cls, config: DGCFConfig, interactions: Graph) -> float:
        rounds = config.layers * config.iterations
        edge_bytes = 60 + 8 * config.intents * (2 * rounds + 2)
        return table_bytes(
            interactions, config.dim, 12 + 3 * rounds, edge_bytes, 12 * config.batch_size
        )
