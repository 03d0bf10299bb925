"""Data with the embeddings that were learned from it: all that it takes to rank."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from disen_ops.data.problem import Data, Problem, problems_of
from disen_ops.graph import Graph
from disen_ops.models.base import Model, tables_of
from disen_ops.models.embeddings import Embeddings
from disen_ops.reference import unit
from disen_ops.scoring.contenders import PERSONAL, Contenders, Neighbours
from disen_ops.scoring.mixture import ItemTable, Mixture
from disen_ops.scoring.sparse import Sparse, strongest
from disen_ops.serving.results import Recommendations
from disen_ops.serving.routes import Audience, Route, numbers_of


def checked_tables(model: Model, problems: Sequence[Problem]) -> list[Embeddings]:
    with torch.no_grad():
        tables = tables_of(model)
    for each, problem in zip(tables, problems, strict=True):
        shapes = [list(table.shape) for table in each.factors()]
        if shapes != [[size, each.items.shape[-1]] for size in problem.split.train.shape]:
            raise ValueError(
                f"{type(model).__name__}.embeddings must give tables of one width for"
                f" {problem.split.train.shape} users and items, not {shapes}"
            )
    return tables


class Side:
    """One domain's items, for whoever asks. `model` is what the model's scorer is called."""

    def __init__(self, scorers: Contenders, model: str) -> None:
        self.scorers, self.problem, self.model = scorers, scorers.problem, model
        self._routes: dict[str | None, list[Route]] = {}

    @functools.cached_property
    def own(self) -> Audience:
        """The users of this domain."""
        return Audience(self.problem.domain, self.problem.domain.train)

    @functools.cached_property
    def audience(self) -> Audience:
        """The users whose histories are read: with two domains, those of the other."""
        problem = self.problem
        return Audience(problem.split, problem.source.train) if problem.is_cold else self.own

    @functools.cached_property
    def item_numbers(self) -> dict[str, int]:
        return numbers_of(self.problem.domain.item_ids)

    def pick(self, using: str | None) -> str:
        """The scorer's name among `scorers`."""
        name = "model" if using == self.model else using or self.scorers.chosen["serves"]
        if name not in (names := self.scorers.names):
            raise ValueError(f"this run can use {', '.join(names)}, not {using!r}")
        return name

    def label(self, name: str) -> str:
        return self.model if name == "model" else name

    def routes(self, using: str | None) -> list[Route]:
        if using not in self._routes:
            name, scorers = self.pick(using), self.scorers
            routes = [Route(self.label(name), scorers[name], self.audience)]
            if self.problem.is_cold and using != "popularity":
                within = Mixture.of_model(scorers.tables.users, scorers.table)
                routes.append(Route(self.model, within, self.own))
            self._routes[using] = [*routes, Route("popularity", self._fallback, self.own, True)]
        return self._routes[using]

    @property
    def _fallback(self) -> Mixture:
        return self.scorers["overlap_popularity" if self.problem.is_cold else "popularity"]

    def _history(self, items: list[int]) -> tuple[Graph, bool]:
        """One row of the source's items, and whether any of them was trained on."""
        offsets, count = self.problem.source.train.t_offsets, len(self.problem.source.item_ids)
        is_trained = bool((offsets[1:][items] > offsets[items]).any())
        return Graph.from_edges([0] * len(items), items, (1, count)), is_trained

    def _listed(
        self, who: str, name: str, scorer: Mixture, k: int, allowed: Tensor | None, seen: list[int]
    ) -> Recommendations:
        ids = self.problem.domain.item_ids
        scorer = scorer if allowed is None else scorer.restricted(allowed)
        skipped = Graph.from_edges([0] * len(seen), seen, (1, len(ids)))
        found = scorer.best(torch.zeros(1, dtype=torch.int64), min(k, len(ids)), skipped)
        scores, items = (each.cpu().numpy() for each in found)
        return Recommendations(self.problem.name, [who], [self.label(name)], ids, items, scores)

    def for_basket(
        self, who: str, items: list[int], k: int, using: str | None, allowed: Tensor | None
    ) -> Recommendations:
        """For someone who has these of the source's items."""
        (history, is_trained), name = self._history(items), self.pick(using)
        scorer = self.scorers.for_new(name, history) if is_trained else self._fallback
        seen = [] if self.problem.is_cold else items
        return self._listed(who, name if is_trained else "popularity", scorer, k, allowed, seen)

    def _personal(self, using: str | None) -> str:
        """Popularity relates no two items, so the next best scorer answers for it."""
        if using not in (None, self.model, *PERSONAL):
            raise ValueError(f"this takes {', '.join(PERSONAL)}, not {using!r}")
        name = self.pick(using)
        return name if name in PERSONAL else "blend"

    @functools.cached_property
    def _directions(self) -> ItemTable:
        return ItemTable(unit(self.scorers.tables.items))

    def similar(
        self, item: int, k: int, using: str | None, allowed: Tensor | None, *, is_own: bool
    ) -> Recommendations:
        """For an item of this domain if `is_own`, and else of the other."""
        name, problem, scorers = self._personal(using), self.problem, self.scorers
        if not is_own:
            return self.for_basket(problem.source.item_ids[item], [item], k, name, allowed)
        who, table = problem.domain.item_ids[item], self._directions
        scorer = Mixture.of_model(table.vectors[item, None], table)
        if problem.is_cold and using not in (None, "model", self.model):
            raise ValueError("with two domains, only the model relates the items within one")
        if not scorers.counts[item]:
            name, scorer = "popularity", scorers["popularity"]
        elif problem.is_cold or name == "model":
            name = "model"
        else:  # with no term for popularity, which says nothing of likeness
            walk = scorers.walk_from(self._history([item])[0], name)
            spread = dataclasses.replace(scorer, scale=table.inverse_spread(scorer.queries))
            scorer = (
                scorers.walk_alone(walk) if name == "walk" else scorers.blend(spread, walk, 0.0)
            )
        return self._listed(who, name, scorer, k, allowed, [item])

    def shares(self, user: int, item: int, using: str | None) -> tuple[Tensor, Tensor]:
        """A user's history, and each item's share of what speaks for `item`; zeros if nothing."""
        name, scorers, train = self._personal(using), self.scorers, self.problem.source.train
        history = train.select(torch.tensor([user]))
        had, users = history.cols.long(), torch.tensor([user], device=self.problem.device)
        # Each part of the score, if it is above the user's average, is divided among its causes.
        parts = []
        if name != "walk":
            centred = scorers.tables.items[item] - scorers.tables.items.mean(dim=0)
            query = scorers.tables.factors()[0][users]
            lead = (query @ centred * scorers.table.inverse_spread(query)).item()
            causes = scorers.stand_ins[had.to(users.device)] @ centred
            parts.append((max(lead, 1e-6), causes.cpu().clamp(min=0)))
        if name != "model":
            walk = scorers.walk_from(history, name)
            only = torch.zeros(walk.neighbours.columns, dtype=torch.float32).index_fill_(
                0, torch.tensor(item), 1
            )
            paths = strongest(
                Sparse.picking(had, walk.neighbours.rows), walk.neighbours, 1, columns=only
            )
            causes = only.new_zeros(len(had)).masked_scatter(paths.offsets.diff() > 0, paths.values)
            lead = walk.scores(torch.tensor([0]))[0, item].item()
            parts.append((1.0 if name == "walk" else lead, causes))
        others = self.problem.is_cold | (had != item)
        total = torch.stack(
            [
                lead * (causes * others) / (causes * others).sum().clamp(min=1e-30)
                for lead, causes in parts
            ]
        ).sum(dim=0)
        return had, total / total.sum().clamp(min=1e-30)


@dataclasses.dataclass(frozen=True, eq=False)
class Learned:
    data: Data
    sides: list[Side]

    @classmethod
    def of(
        cls,
        data: Data,
        source: Model | Sequence[Embeddings],
        selection: Sequence[dict[str, Any]] | None,
        name: str,
        device: torch.device,
        neighbours: Sequence[Neighbours | None] | None = None,
    ) -> Self:
        """From a model or its tables. With no `selection`, the model is served."""
        problems = problems_of(data, device)
        parts = zip(
            problems,
            checked_tables(source, problems) if isinstance(source, Model) else source,
            selection or [{"serves": "model"}] * len(problems),
            neighbours or [None] * len(problems),
            strict=True,
        )
        return cls(data, [Side(Contenders(*each), name) for each in parts])

    @property
    def problems(self) -> list[Problem]:
        return [side.problem for side in self.sides]

    @property
    def tables(self) -> list[Embeddings]:
        return [side.scorers.tables for side in self.sides]

    @property
    def neighbours(self) -> list[Neighbours | None]:
        """Those that are served, which runs of format 1 have none of."""
        scorers = [side.scorers for side in self.sides]
        return [(s.neighbours, s.focused) if "neighbours" in s.chosen else None for s in scorers]
