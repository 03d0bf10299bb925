"""Everything that can score a problem's users."""

import dataclasses
import functools
from typing import Any

from torch import Tensor

from disen_ops.data.problem import Problem
from disen_ops.graph import Graph
from disen_ops.models.embeddings import Embeddings
from disen_ops.ops.propagate import propagate
from disen_ops.reference import unit
from disen_ops.scoring.blend import Blend
from disen_ops.scoring.mixture import ItemTable, Mixture, Walk
from disen_ops.scoring.neighbours import Focus, Walks, neighbour_count
from disen_ops.scoring.sparse import Sparse
from disen_ops.scoring.walk import RandomWalk, WalkConfig

Neighbours = tuple[Sparse, Sparse]
PERSONAL = "model", "blend", "walk"
USUAL_WEIGHTS = {"walk_weight": 9.0, "popularity_weight": 0.15, "sharpness": 1.5, "likeness": 4.0}
_TIE_BREAK = 1e-12  # where no walk ends, popular items come first


class Contenders:
    """A problem's scorers by name, each built on first use.

    Args:
        chosen: the problem's entry of `selection` in metrics.json.
        stored: the walk's neighbours and the blend's, if they are at hand.
    """

    def __init__(
        self,
        problem: Problem,
        tables: Embeddings,
        chosen: dict[str, Any],
        stored: Neighbours | None = None,
    ) -> None:
        self.problem, self.tables, self.chosen = problem, tables, chosen
        self.table = ItemTable(tables.items)
        self._scorers: dict[str, Mixture] = {}
        if stored:
            self.neighbours, self.focused = stored

    @property
    def names(self) -> list[str]:
        names = ["model", "popularity"] + ["overlap_popularity"] * self.problem.is_cold
        return (
            names + ["walk"] * ("walk" in self.chosen) + ["blend"] * ("walk_weight" in self.chosen)
        )

    def __getitem__(self, name: str) -> Mixture:
        if name not in self._scorers:
            self._scorers[name] = self.scorer(name, self.tables.factors()[0], None)
        return self._scorers[name]

    @functools.cached_property
    def neighbours(self) -> Sparse:
        count = self.chosen.get("neighbours") or neighbour_count(self.problem)
        return Walks(self.problem, count).neighbours(WalkConfig(**self.chosen["walk"]))

    def focus(self) -> Focus:
        items = unit(self.tables.items).cpu()
        sources = unit(self.stand_ins).cpu() if self.problem.is_cold else items
        return Focus(self.neighbours, sources, items)

    @functools.cached_property
    def focused(self) -> Sparse:
        return self.focus()(self.weights["sharpness"], self.weights["likeness"])

    @functools.cached_property
    def counts(self) -> Tensor:
        return self.problem.domain.train.T.degrees().float().to(self.problem.device)

    @functools.cached_property
    def stand_ins(self) -> Tensor:
        """What each item of a history adds to its user's embedding: more, if it is rare."""
        known, vectors = self.problem.source.train.to(self.problem.device), self.tables.items
        if self.problem.is_cold:  # an item stands for the mean of its users, decoded
            vectors = propagate(known.T.normalized("row"), self.tables.factors()[0])
        return vectors * known.T.degrees().float().rsqrt().nan_to_num(posinf=0)[:, None]

    def for_new(self, name: str, histories: Graph) -> Mixture:
        """For the users of these [n, source items] histories, with no retraining."""
        if name not in PERSONAL:
            return self[name]
        queries = propagate(histories.to(self.problem.device), self.stand_ins)
        return self.scorer(name, queries, histories)

    def scorer(self, name: str, queries: Tensor, histories: Graph | None) -> Mixture:
        """With no `histories`, for the problem's own users."""
        problem, chosen = self.problem, self.chosen
        if name == "popularity":
            return Mixture.of_bias(self.counts)
        if name == "overlap_popularity":
            return Mixture.of_bias(problem.split.train.T.degrees().float().to(problem.device))
        if name == "model":
            return Mixture.of_model(queries, self.table)
        if "neighbours" not in chosen:
            return self._of_format_1(name, queries, histories)
        walk = self.walk_from(problem.source.train if histories is None else histories, name)
        if name == "walk":
            return self.walk_alone(walk)
        return self.blend(self.standardised(queries), walk, chosen["popularity_weight"])

    @property
    def weights(self) -> dict[str, Any]:
        """The blend's. Those of format 1 mean something else, and the usual ones stand in."""
        return self.chosen if "neighbours" in self.chosen else USUAL_WEIGHTS

    def walk_from(self, histories: Graph, name: str) -> Walk:
        """As "walk" or "blend" takes it."""
        if name == "walk":
            return Walk(Sparse.pattern(histories), self.neighbours)
        return Walk(Sparse.pattern(histories), self.focused, self.weights["walk_weight"])

    def walk_alone(self, walk: Walk) -> Mixture:
        return dataclasses.replace(Mixture.of_bias(_TIE_BREAK * self.counts.log1p()), walk=walk)

    def standardised(self, queries: Tensor) -> Mixture:
        model = Mixture.of_model(queries, self.table)
        return dataclasses.replace(model, scale=self.table.inverse_spread(queries))

    def blend(self, model: Mixture, walk: Walk, popularity_weight: float) -> Mixture:
        return dataclasses.replace(model, bias=popularity_weight * self.counts.log1p(), walk=walk)

    def _of_format_1(self, name: str, queries: Tensor, histories: Graph | None) -> Mixture:
        histories = None if histories is None else histories.to(self.problem.device)
        scores = RandomWalk.on(self.problem, WalkConfig(**self.chosen["walk"]), histories).scores
        if name == "blend":
            model = Embeddings(queries, self.tables.items)
            scores = Blend(model.scores, scores, self.chosen["walk_weight"]).scores
        return dataclasses.replace(Mixture.of_bias(0 * self.counts), dense=scores)
