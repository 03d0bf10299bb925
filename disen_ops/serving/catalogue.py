"""One domain's items, for whoever asks: finds each user's scorer, and ranks what it has not had."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disen_ops.data.pairs import extended
from disen_ops.data.problem import Problem
from disen_ops.data.split import Split, union
from disen_ops.evaluation.ranking import discounts
from disen_ops.graph import Graph
from disen_ops.graph.terms import ItemTable
from disen_ops.reference import unit
from disen_ops.scoring.mixture import Mixture
from disen_ops.scoring.scorers import PERSONAL, ColdScorers, Scorers, one_row
from disen_ops.serving.groups import Groups, grouped
from disen_ops.serving.results import Intent, Recommendations

_TELLING_LIST = 50  # the recommendations that show a user's intents
_TIE_BREAK = 0.01  # after a user's own intents come everyone's


def numbers_of(ids: Sequence[str]) -> dict[str, int]:
    return dict(zip(ids, range(len(ids)), strict=True))


class Audience:
    """The users of a split, by id, with the items that they must not be offered."""

    def __init__(self, split: Split, trained: Graph, problem: Problem) -> None:
        self.split, self.problem = split, problem
        self.has_history = (trained.degrees() > 0).numpy().tobytes()

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return numbers_of(self.split.user_ids)

    @functools.cached_property
    def rows(self) -> dict[str, int]:
        """Of `seen`: the split's users, and then those who have only rejected items."""
        rejecting = self.split.rejected.user_ids
        return numbers_of(extended(self.split.user_ids, rejecting)) if rejecting else self.numbers

    @functools.cached_property
    def seen(self) -> Graph:
        """What each user rejected; and, unless repeats are wanted, its items in any part."""
        split, shape = self.split, (len(self.rows), len(self.split.item_ids))
        if self.problem.repeats:
            return split.rejected.among(list(self.rows), split.item_ids)
        seen = split.seen() if split.valid.num_edges or split.test.num_edges else split.train
        if not split.rejected:
            return seen
        rejected = split.rejected.among(list(self.rows), split.item_ids)
        return union(Graph.from_edges(*seen.edges(), shape), rejected)

    @functools.cached_property
    def excluded(self) -> Graph:
        """`seen`, where the ranking happens."""
        return self.seen.to(self.problem.device)

    def knows(self, user: str) -> bool:
        """Whether the user has interactions that were trained on."""
        return user in self.numbers and bool(self.has_history[self.numbers[user]])


class Route(NamedTuple):
    """A scorer for those of an audience who have a history, or for `anyone`."""

    name: str
    scorer: Mixture
    audience: Audience
    anyone: bool = False


class Catalogue:
    """For the domain's own users. `model` is what the model's scorer is called."""

    def __init__(self, scorers: Scorers, model: str) -> None:
        self.scorers, self.problem, self.model = scorers, scorers.problem, model
        self._known_routes: dict[str | None, list[Route]] = {}

    @functools.cached_property
    def own(self) -> Audience:
        """The users of this domain."""
        return Audience(self.problem.domain, self.problem.domain.train, self.problem)

    @functools.cached_property
    def audience(self) -> Audience:
        """The users whose histories are read."""
        return self.own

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

    @property
    def _fallback(self) -> Mixture:
        return self.scorers[self.scorers.impersonal[-1]]

    def _routes(self, using: str | None) -> list[Route]:
        """Each user takes the first that is open to it."""
        name = self.pick(using)
        return [
            Route(self.label(name), self.scorers[name], self.audience),
            Route("popularity", self._fallback, self.own, anyone=True),
        ]

    def for_users(
        self, users: list[str], k: int, using: str | None, allowed: Tensor | None
    ) -> Recommendations:
        if using not in self._known_routes:
            self._known_routes[using] = self._routes(using)
        ids, sources = self.problem.domain.item_ids, [""] * len(users)
        k, waiting, already_had = min(k, len(ids)), list(range(len(users))), 0
        scores, items = np.empty((len(users), k), np.float32), np.empty((len(users), k), np.int64)
        for name, scorer, audience, anyone in self._known_routes[using]:
            rows = [row for row in waiting if anyone or audience.knows(users[row])]
            if not rows:
                continue
            numbers = [audience.rows.get(users[row], -1) for row in rows]
            theirs = torch.from_numpy(np.array(numbers, np.int64))
            if allowed is not None:
                scorer = scorer.restricted(allowed)
                already_had += int(allowed[audience.seen.select(theirs[theirs >= 0]).cols].sum())
            found = scorer.best(theirs, k, audience.excluded, rows=theirs)
            places = rows if len(rows) < len(users) else slice(None)
            scores[places], items[places] = found[0].cpu().numpy(), found[1].cpu().numpy()
            for row in rows:
                sources[row] = name
            waiting = [row for row in waiting if not sources[row]]
        return Recommendations(self.problem.name, users, sources, ids, items, scores, already_had)

    def _listed(
        self, who: str, name: str, scorer: Mixture, k: int, allowed: Tensor | None, seen: list[int]
    ) -> Recommendations:
        ids = self.problem.domain.item_ids
        scorer = scorer if allowed is None else scorer.restricted(allowed)
        skipped = one_row(seen, len(ids)).to(self.problem.device)
        found = scorer.best(torch.zeros(1, dtype=torch.int64), min(k, len(ids)), skipped)
        scores, items = (each.cpu().numpy() for each in found)
        had = 0 if allowed is None else int(allowed[skipped.cols.cpu()].sum())
        return Recommendations(
            self.problem.name, [who], [self.label(name)], ids, items, scores, had
        )

    def for_basket(
        self, who: str, items: list[int], k: int, using: str | None, allowed: Tensor | None
    ) -> Recommendations:
        """For someone who has these of the source's items."""
        name, offsets = self.pick(using), self.problem.source.train.t_offsets
        if (offsets[1:][items] > offsets[items]).any():
            scorer = self.scorers.for_basket(name, items)
        else:  # none of them was trained on
            name, scorer = "popularity", self._fallback
        return self._listed(who, name, scorer, k, allowed, self._own_among(items))

    def _own_among(self, sources: list[int]) -> list[int]:
        """Those of a basket's items that must not be listed."""
        return [] if self.problem.repeats else sources

    def relating(self, using: str | None) -> str:
        """The scorer for similar items. Popularity relates no two, so the blend answers for it."""
        if using not in (None, self.model, *PERSONAL):
            raise ValueError(f"this takes {', '.join(PERSONAL)}, not {using!r}")
        name = self.pick(using)
        return name if name in PERSONAL else "blend"

    @functools.cached_property
    def _directions(self) -> ItemTable:
        return ItemTable(unit(self.scorers.tables.items))

    def similar(
        self, item: int, k: int, using: str | None, allowed: Tensor | None
    ) -> Recommendations:
        """For an item of this domain."""
        name, scorers, table = self.relating(using), self.scorers, self._directions
        scorer = Mixture.of_model(table.vectors[item, None], table)
        history = one_row([item], len(scorers.counts))
        if not scorers.counts[item]:
            name, scorer = "popularity", scorers["popularity"]
        elif name == "walk":
            scorer = scorers.walk_alone(scorers.walk_from(history, name))
        elif name == "blend":  # with no term for popularity, which says nothing of likeness
            walk = scorers.walk_from(history, name)
            scale = table.inverse_spread(scorer.queries)
            scorer = dataclasses.replace(scorer, scale=scale, walk=walk)
        return self._listed(self.problem.domain.item_ids[item], name, scorer, k, allowed, [item])

    @functools.cached_property
    def groups(self) -> Groups:
        return grouped(self.scorers.tables.without_popularity().items, self.scorers.counts)

    def _interest(self, user: str, using: str | None) -> Tensor:
        """A user's share of each intent: by its items in this domain, and by its list."""
        groups = self.groups
        best = torch.from_numpy(self.for_users([user], _TELLING_LIST, using, None).items[0])
        best = best[best >= 0]
        interest = groups.spread(best, discounts(torch.arange(len(best))))
        if self.own.knows(user):
            had = self.problem.domain.train.select(torch.tensor([self.own.numbers[user]]))
            interest += groups.spread(had.cols, torch.ones(had.num_edges))
        interest += _TIE_BREAK * groups.shares
        return interest / interest.sum()

    def shelves(
        self, user: str, count: int, k: int, using: str | None, allowed: Tensor | None
    ) -> list[Intent]:
        """An intent with nothing left to offer gives its place to the next."""
        interest, found = self._interest(user, using), list[Intent]()
        for intent in interest.argsort(descending=True, stable=True).tolist():
            is_in = self.groups.labels == intent
            rows = self.for_users([user], k, using, is_in if allowed is None else is_in & allowed)
            if rows:
                found.append(Intent(intent, interest[intent].item(), [row.item for row in rows]))
            if len(found) == count:
                break
        return found


class ColdCatalogue(Catalogue):
    """For the users of another domain, and failing that for its own."""

    scorers: ColdScorers

    @functools.cached_property
    def audience(self) -> Audience:
        return Audience(self.problem.split, self.problem.source.train, self.problem)

    def _routes(self, using: str | None) -> list[Route]:
        routes = super()._routes(using)
        if using not in ("popularity", "recent_popularity"):
            name, scorer = self.scorers.within()
            routes.insert(1, Route(self.label(name), scorer, self.own))
        return routes

    def _own_among(self, sources: list[int]) -> list[int]:
        return []

    def similar(
        self, item: int, k: int, using: str | None, allowed: Tensor | None
    ) -> Recommendations:
        if using is not None and self.relating(using) != "model":
            raise ValueError("with two domains, only the model relates the items within one")
        return super().similar(item, k, "model", allowed)


def catalogue_of(scorers: Scorers, model: str) -> Catalogue:
    return (ColdCatalogue if scorers.problem.is_cold else Catalogue)(scorers, model)
