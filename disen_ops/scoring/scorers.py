"""Whatever can score a problem's users: the model, the item walk, their blend, popularity."""

import collections
import copy
import dataclasses
import functools
from collections.abc import MutableMapping, Sequence
from typing import Any, Self

from torch import Tensor

from disen_ops.data.problem import Problem
from disen_ops.graph import Graph
from disen_ops.graph.sparse import Sparse
from disen_ops.graph.terms import ItemTable, Walk
from disen_ops.models.embeddings import Embeddings
from disen_ops.ops.propagate import propagate
from disen_ops.reference import unit
from disen_ops.scoring.mixture import Mixture
from disen_ops.scoring.neighbours import Focus, Walks, neighbour_count
from disen_ops.scoring.regression import regressed
from disen_ops.scoring.walk import WalkConfig

Neighbours = tuple[Sparse | None, Sparse]
"""As the item walk weighs them, if that is at hand, and as the blend does."""
PERSONAL = "model", "blend", "walk"
_TIE_BREAK = 1e-12  # where no walk ends, popular items come first


def one_row(items: Sequence[int], count: int) -> Graph:
    return Graph.from_edges([0] * len(items), items, (1, count)).binary()


class Scorers:
    """A problem's scorers by name, each built on first use.

    Args:
        chosen: the problem's entry of `selection` in metrics.json.
        stored: the neighbours, if they are at hand.
    """

    def __init__(
        self,
        problem: Problem,
        tables: Embeddings,
        chosen: dict[str, Any],
        stored: Neighbours | None = None,
    ) -> None:
        self.problem, self.tables = problem, tables
        self.chosen: MutableMapping[str, Any] = chosen
        self.table = ItemTable(tables.items)
        self._built: dict[str, Mixture] = {}
        self._keeps_walk = bool(stored and stored[0])
        if stored:
            self.focused = stored[1].to(problem.device)
        if stored and stored[0]:
            self.neighbours = stored[0].to(problem.device)

    @property
    def stored(self) -> Neighbours:
        """What a run keeps. A walk that is not served can find its weights again."""
        keeps_walk = self._keeps_walk or self.chosen["serves"] == "walk"
        return self.neighbours if keeps_walk and not self._regresses else None, self.focused

    @property
    def _regresses(self) -> bool:
        """Whether the blend has neighbours of its own, and not the walk's."""
        return bool(self.chosen.get("regression"))

    @property
    def has_walk(self) -> bool:
        return "walk" in self.chosen

    @property
    def impersonal(self) -> tuple[str, ...]:
        """Those that give everyone the same list. The last is for users with no history."""
        return ("popularity",)

    @property
    def names(self) -> list[str]:
        return ["model", *self.impersonal, *["walk", "blend"] * self.has_walk]

    def with_repeats(self) -> Self:
        """The same for lists that may hold a user's own items, with any choices made for those."""
        if self.has_walk:
            _ = self.focused  # so that both have the same
        other = copy.copy(self)
        other.problem, other._built = dataclasses.replace(self.problem, repeats=True), {}
        other.chosen = collections.ChainMap(self.chosen.get("repeats", {}), self.chosen)
        return other

    @property
    def histories(self) -> Graph:
        return self.problem.source.train

    def __getitem__(self, name: str) -> Mixture:
        if name not in self._built:
            self._built[name] = self.build(name)
        return self._built[name]

    def build(self, name: str) -> Mixture:
        """Anew, from the present choices."""
        return self._scorer(name, self.tables.factors()[0], self.histories)

    def for_basket(self, name: str, items: Sequence[int]) -> Mixture:
        """For someone who has had these of the source's items, in this order."""
        return self.for_new(name, one_row(items, len(self.problem.source.item_ids)))

    def for_new(self, name: str, histories: Graph) -> Mixture:
        """For the users of these [n, source items] histories, with no retraining."""
        queries = propagate(histories.to(self.problem.device), self.stand_ins)
        return self._scorer(name, queries, histories)

    def _scorer(self, name: str, queries: Tensor, histories: Graph) -> Mixture:
        if name == "popularity":
            return Mixture.of_bias(self.counts)
        if name == "overlap_popularity":
            counts = self.problem.split.train.T.degrees()
            return Mixture.of_bias(counts.float().to(self.problem.device))
        if name == "model":
            return Mixture.of_model(queries, self.table)
        walk = self.walk_from(histories, name)
        if name == "walk":
            return self.walk_alone(walk)
        return self.blend(self.standardised(queries), walk, self.chosen["popularity_weight"])

    @functools.cached_property
    def counts(self) -> Tensor:
        return self.problem.domain.train.T.degrees().float().to(self.problem.device)

    def _walks(self) -> Walks:
        return Walks(self.problem, self.chosen.get("neighbours") or neighbour_count(self.problem))

    @functools.cached_property
    def neighbours(self) -> Sparse:
        return self._walks().neighbours(WalkConfig(**self.chosen["walk"]))

    def focus(self) -> Focus:
        return Focus(self.neighbours, unit(self.sources), unit(self.tables.items))

    @functools.cached_property
    def focused(self) -> Sparse:
        """The blend's neighbours."""
        if self._regresses:
            return regressed(self._walks())
        return self.focus().served(self.chosen["sharpness"], self.chosen["likeness"])

    @property
    def sources(self) -> Tensor:
        """A vector for each item that a history may hold."""
        return self.tables.items

    @functools.cached_property
    def stand_ins(self) -> Tensor:
        """What each item of a history adds to its user's embedding: more, if it is rare."""
        counts = self.problem.source.train.T.degrees().to(self.problem.device)
        return self.sources * counts.float().rsqrt().nan_to_num(posinf=0)[:, None]

    def _starts(self, histories: Graph) -> Sparse:
        return Sparse.pattern(histories)

    def walk_from(self, histories: Graph, name: str) -> Walk:
        """As "walk" or "blend" takes it."""
        starts = self._starts(histories).to(self.problem.device)
        if name == "walk":
            return Walk(starts, self.neighbours)
        return Walk(starts, self.focused, self.chosen["walk_weight"])

    def walk_alone(self, walk: Walk) -> Mixture:
        return dataclasses.replace(Mixture.of_bias(_TIE_BREAK * self.counts.log1p()), walk=walk)

    def standardised(self, queries: Tensor) -> Mixture:
        model = Mixture.of_model(queries, self.table)
        return dataclasses.replace(model, scale=self.table.inverse_spread(queries))

    def popularity_bias(self, popularity_weight: float) -> Tensor:
        return popularity_weight * self.counts.log1p()

    def blend(self, model: Mixture, walk: Walk, popularity_weight: float) -> Mixture:
        return dataclasses.replace(model, bias=self.popularity_bias(popularity_weight), walk=walk)


class ColdScorers(Scorers):
    """For users whose histories are in another domain."""

    @property
    def impersonal(self) -> tuple[str, ...]:
        return "popularity", "overlap_popularity"

    def within(self) -> tuple[str, Mixture]:
        """The scorer for the domain's own users, with its name."""
        return "model", Mixture.of_model(self.tables.users, self.table)

    @property
    def sources(self) -> Tensor:
        """An item stands for the mean of its users, decoded."""
        known = self.problem.source.train.to(self.problem.device)
        return propagate(known.T.normalized("row"), self.tables.factors()[0])
