"""The default recipe, which any model of embeddings can take. docs/training.md describes it."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, ClassVar, Literal, Self

from disen_ops.graph import Graph
from disen_ops.models.config import Config, within
from disen_ops.models.objectives import Objective, WholeGraphSoftmax
from disen_ops.models.pilot import best_temperature

RECIPE: dict[str, Any] = {
    "objective": "softmax",
    "dim": 128,
    "learning_rate": 0.04,
    "falling_steps": 50,
    "first_moment_decay": 0.6,
    "second_moment_decay": 0.8,
    "weight_decay": 0.0,
    "averaging": 0.0,
    "batch_size": 512,
    "batches_per_epoch": 10,
    "epochs": 100,
    "patience": 2,
    "patience_steps": 20,
    "least_gain": 0.003,
    "validation_users": 12_000,
}
_SOFTMAX_SETTINGS = "score_temperature", "degree_power", "popularity_weight", "weight_column"
_UNVALIDATED_STEPS, _NARROWEST = 60, 16
_LARGE = 2_000_000  # interactions, above which a greater width gives way to time and memory
_FEW = 50_000  # interactions, up to which 16 bits save too little time
_MANY_ITEMS = 14_000  # above which each is drawn as a negative so seldom that training takes longer


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeConfig(Config):
    """The settings of a model that can train by the default recipe, or on sampled pairs."""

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

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {"default": RECIPE, "bpr": {}}
    PAPER_SETTINGS: ClassVar[tuple[str, ...]] = ()
    """Those that only training on sampled pairs reads."""
    TRAINS_IN_16_BITS: ClassVar[bool] = False
    """Whether `precision` defaults to bf16 on all but small data. Validation showed no loss."""
    SEARCH: ClassVar[dict[str, Any]] = {
        "score_temperature": (0.6, 1.6),
        "learning_rate": (0.3, 2),
        "degree_power": [0.3, 0.5, 0.8, 1.0],
        "layers": [1, 2, 3],
        "dim": [64, 128, 256],
    }

    def objective_on(self, interactions: Graph, **pairs: Any) -> Objective:
        if self.objective == "pairs":
            return super().objective_on(interactions, **pairs)
        return WholeGraphSoftmax(
            interactions,
            self.batch_size,
            self.batches_per_epoch,
            self.score_temperature,
            self.degree_power,
            self.popularity_weight,
        )

    def applies(self, name: str) -> bool:
        return name not in (_SOFTMAX_SETTINGS if self.objective == "pairs" else self.PAPER_SETTINGS)

    def suited(self, given: Collection[str], *graphs: Any) -> Self:
        if self.objective == "pairs":
            return self
        found = {} if graphs[1:] else self._for_one_domain(graphs[0], given)
        if self.TRAINS_IN_16_BITS and graphs[0].total_edges > _FEW:
            found["precision"] = "bf16"
        config = self.updated({name: value for name, value in found.items() if name not in given})
        if config.falling_steps and "epochs" not in given:
            return config.updated({"epochs": config._epochs_of(config.falling_steps)})
        return config

    def _for_one_domain(self, graph: Graph, given: Collection[str]) -> dict[str, Any]:
        stretch = min(max(graph.shape[1] / _MANY_ITEMS, 1), 4) ** 0.5
        found = {
            "falling_steps": int(round(stretch * self.falling_steps, -1)),
            "learning_rate": round(stretch * self.learning_rate, 3),
        }
        if graph.total_edges > _LARGE:
            found["dim"] = min(self.dim, RECIPE["dim"])
        if "score_temperature" not in given:
            found["score_temperature"] = best_temperature(graph) or self.score_temperature
        return found

    def _epochs_of(self, steps: int) -> int:
        return math.ceil(steps / max(self.batches_per_epoch, 1))

    def without_validation(self) -> Self | None:
        epochs = self._epochs_of(self.falling_steps or _UNVALIDATED_STEPS)
        return dataclasses.replace(self, epochs=epochs) if self.objective == "softmax" else None

    def narrower(self) -> Self | None:
        is_free = self.objective == "softmax" and self.dim > _NARROWEST
        return dataclasses.replace(self, dim=max(self.dim // 2, _NARROWEST)) if is_free else None
