"""The default recipe, which the models share: every edge at each step, from a spectral start.

It is ours, not the papers'. docs/training.md describes it.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disen_ops import Graph, propagate, softmax_loss, topk
from disen_ops.embeddings import Embeddings
from disen_ops.functional import noise_like
from disen_ops.models.base import Ranks
from disen_ops.models.config import Config, within
from disen_ops.nn import GraphHolder
from disen_ops.ops.unit import unit
from disen_ops.randomness import generator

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
_UNVALIDATED_STEPS = 60
_START_SCALE, _START_ROUNDS = 0.1, 4
_TEMPERATURES = 0.1, 0.14, 0.2
_PILOT_WIDTH, _PILOT_STEPS, _PILOT_USERS, _FEWEST_HELD_OUT = 64, 8, 4_000, 1_000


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
    popularity_weight: float = 0.01
    """Cosines lose popularity, so scores get this much of each item's log count."""

    def without_validation(self) -> Self | None:
        epochs = math.ceil(_UNVALIDATED_STEPS / max(self.batches_per_epoch, 1))
        return dataclasses.replace(self, epochs=epochs) if self.objective == "softmax" else None

    def narrower(self) -> Self | None:
        is_free = self.objective == "softmax" and self.dim > 16
        return dataclasses.replace(self, dim=self.dim // 2) if is_free else None

    def applies(self, name: str) -> bool:
        softmax_only = "score_temperature", "degree_power", "popularity_weight"
        return self.objective == "softmax" or name not in softmax_only


class Edges(GraphHolder):
    """The interactions that a softmax learns from."""

    weight: Tensor
    counts: Tensor

    def __init__(self, interactions: Graph, config: RecipeConfig) -> None:
        super().__init__(interactions)
        self.config = config
        totals = interactions @ interactions.weight.new_ones(interactions.shape[1])
        weight = totals.pow(config.degree_power) * (totals > 0)
        self.register_buffer("weight", weight / weight.sum().clamp(min=1e-30), persistent=False)
        self.register_buffer("counts", interactions.T.degrees().float(), persistent=False)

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
        weight = self.config.popularity_weight
        return Embeddings(scoring_users(users, weight), scoring_items(items, self.counts))


def scoring_users(users: Tensor, popularity_weight: float) -> Tensor:
    """Unit rows, and a last column that meets the items' popularity."""
    return F.pad(unit(users), (0, 1), value=popularity_weight / _POPULARITY_SCALE)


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


def with_temperature(config: Any, given: Collection[str], interactions: Graph) -> Any:
    """The config with the temperature that suits the data: from 0.08 to 0.25, and no statistic of
    the graph foretells it. A few steps of a narrow LightGCN at three temperatures do, on training
    edges that they have not seen."""
    if config.objective != "softmax" or "score_temperature" in given:
        return config
    users, items = interactions.shape
    draw = interactions.weight.new_empty
    asked = draw(users).uniform_(generator=generator(interactions.device)) < _PILOT_USERS / users
    is_held = draw(interactions.num_edges).uniform_(generator=generator(interactions.device)) < 0.15
    is_held &= asked.repeat_interleave(interactions.degrees())
    if is_held.sum() < _FEWEST_HELD_OUT:
        return config
    rest, asked = interactions.filtered(~is_held), asked.nonzero()[:, 0]
    held, seen = interactions.filtered(is_held).select(asked), rest.select(asked)
    graph = rest.binary().bipartite().normalized()
    start, (rows, cols) = spectral_start(graph, _PILOT_WIDTH), held.edges()

    def encoded(table: Tensor) -> list[Tensor]:
        first = propagate(graph, table)
        return list((table + first + propagate(graph, first)).split([users, items]))

    def quality(temperature: float) -> float:
        edges = Edges(rest, RecipeConfig(score_temperature=temperature, batch_size=256))
        table = nn.Parameter(start.clone())
        adam = torch.optim.Adam([table], 0.06, (0.9, 0.99), fused=True)
        for _ in range(_PILOT_STEPS):
            adam.zero_grad()
            edges(*encoded(table), Ranks()).backward()
            adam.step()
        queries, catalogue = encoded(table.detach())
        ranked = topk(unit(queries[asked]), unit(catalogue), 60, seen)[1].int()
        edge, place = (ranked[rows] == cols[:, None]).nonzero().unbind(1)
        return float((1 / (place + 20) / held.degrees()[rows[edge]]).sum())

    with torch.enable_grad():
        low, middle, high = map(quality, _TEMPERATURES)
    # The top of the parabola through them, in steps of the temperatures' ratio. Where it is
    # nearly flat, its top would be noise, so it is bent toward the middle.
    steps = (high - low) / 2 / max(2 * middle - low - high, 0.08 * middle, 1e-9)
    ratio = (_TEMPERATURES[2] / _TEMPERATURES[0]) ** 0.5
    chosen = _TEMPERATURES[1] * ratio ** min(max(steps, -1.5), 1.5)
    return dataclasses.replace(config, score_temperature=round(chosen, 2))
