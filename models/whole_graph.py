"""The default recipe, which the models share: every edge at each step, from a spectral start.

It is ours, not the papers'. docs/training.md describes it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from disen_ops import Graph, propagate, softmax_loss
from disen_ops.functional import noise_like
from disen_ops.models.base import Ranks
from disen_ops.models.config import Config, within
from disen_ops.models.embeddings import Embeddings
from disen_ops.nn import GraphHolder
from disen_ops.ops.unit import unit

PRESET: dict[str, Any] = {
    "objective": "softmax",
    "dim": 128,
    "learning_rate": 0.04,
    "second_moment_decay": 0.99,
    "weight_decay": 0.0,
    "averaging": 0.8,
    "batch_size": 512,
    "batches_per_epoch": 10,
    "epochs": 100,
    "patience": 2,
    "patience_steps": 20,
    "least_gain": 0.003,
    "validation_users": 12_000,
}
_POPULARITY_SCALE = 0.05  # small, to leave similar items' cosines much as they are
_POPULARITY_WEIGHTS = 0.0, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35
_UNVALIDATED_STEPS = 60
_START_SCALE, _START_ROUNDS = 0.1, 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeConfig(Config):
    """The settings of a model that can train either way."""

    dim: int = within(32, 1)
    objective: Literal["pairs", "softmax"] = "pairs"
    """The papers' loss on batches of sampled pairs; or `softmax_loss` on cosines, from a spectral
    start. With that, `batch_size` is the number of items that a user is compared with."""
    score_temperature: float = within(0.15, 1e-3)
    degree_power: float = 0.8
    """In the softmax, a user weighs its interactions' total to this power."""
    popularity_weight: float | None = None
    """Cosines lose popularity, so scores get this much of each item's log count. By default, it is
    chosen on validation when training ends."""

    SEARCH: ClassVar[dict[str, Any]] = {
        "score_temperature": (0.6, 1.6),
        "learning_rate": (0.3, 2),
        "degree_power": [0.3, 0.5, 0.8, 1.0],
        "layers": [1, 2, 3],
        "dim": [64, 128, 256],
    }

    def without_validation(self) -> Self | None:
        epochs = math.ceil(_UNVALIDATED_STEPS / max(self.batches_per_epoch, 1))
        return dataclasses.replace(self, epochs=epochs) if self.objective == "softmax" else None

    def narrower(self) -> Self | None:
        is_free = self.objective == "softmax" and self.dim > 16
        return dataclasses.replace(self, dim=max(self.dim // 2, 16)) if is_free else None

    def applies(self, name: str) -> bool:
        softmax_only = "score_temperature", "degree_power", "popularity_weight", "weight_column"
        return self.objective == "softmax" or name not in softmax_only


class Edges(GraphHolder):
    """The interactions that a softmax learns from."""

    weight: Tensor
    counts: Tensor
    popularity: Tensor

    def __init__(self, interactions: Graph, config: RecipeConfig, popularity: float = 0.01) -> None:
        super().__init__(interactions)
        self.config = config
        totals = interactions @ interactions.weight.new_ones(interactions.shape[1])
        weight = totals.pow(config.degree_power) * (totals > 0)
        self.register_buffer("weight", weight / weight.sum().clamp(min=1e-30), persistent=False)
        self.register_buffer("counts", interactions.T.degrees().float(), persistent=False)
        popularity = popularity if config.popularity_weight is None else config.popularity_weight
        self.register_buffer("popularity", weight.new_full((), popularity))

    @staticmethod
    def of(interactions: Graph, config: RecipeConfig) -> "Edges | None":
        return Edges(interactions, config) if config.objective == "softmax" else None

    def forward(self, users: Tensor, items: Tensor, ranks: Ranks) -> Tensor:
        settings = {
            "temperature": self.config.score_temperature,
            "negatives": self.config.batch_size,
        }
        return ranks.softmax(softmax_loss, self.graph, users, items, self.weight, **settings)

    def embeddings(self, users: Tensor, items: Tensor) -> Embeddings:
        return Embeddings(scoring_users(users, self.popularity), scoring_items(items, self.counts))

    def calibrate(self, score: Callable[[], float]) -> None:
        """Moves the weight of popularity, a rung at a time, for as long as that scores better."""

        @functools.cache
        def at(rung: int) -> float:
            self.popularity.fill_(_POPULARITY_WEIGHTS[rung])
            return score()

        if self.config.popularity_weight is None:
            rungs, now = range(len(_POPULARITY_WEIGHTS)), self.popularity.item()
            rung = min(rungs, key=lambda rung: abs(_POPULARITY_WEIGHTS[rung] - now))
            for step in (1, -1):
                while rung + step in rungs and at(rung + step) > at(rung):
                    rung += step
            self.popularity.fill_(_POPULARITY_WEIGHTS[rung])


def scoring_users(users: Tensor, popularity_weight: Tensor) -> Tensor:
    """Unit rows, and a last column that meets the items' popularity."""
    last = (popularity_weight / _POPULARITY_SCALE).expand(len(users), 1)
    return torch.cat([unit(users), last], dim=1)


def scoring_items(items: Tensor, counts: Tensor) -> Tensor:
    logs = (counts + 0.5).log()[:, None]
    return torch.cat([unit(items), (logs - logs.mean()) * _POPULARITY_SCALE], dim=1)


@torch.no_grad()
def spectral_start(graph: Graph, width: int) -> Tensor:
    """Rows in the span of a normalised adjacency matrix's smoothest eigenvectors, roughly."""
    x = noise_like(graph.weight.new_empty(graph.shape[0], width))
    for _ in range(_START_ROUNDS):
        for _ in range(2):
            x += propagate(graph, x)
        values, axes = torch.linalg.eigh((x.T @ x).double())
        values = values.clamp(min=1e-6 * values[-1].item())  # a tiny graph has few directions
        x = x @ (axes * values.rsqrt() @ axes.T).float()
    return unit(x).mul_(_START_SCALE * width**0.5)
