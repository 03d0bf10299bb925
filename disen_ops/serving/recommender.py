"""A run, asked under the user's own ids."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from disen_ops.common.errors import Notice, Option, RunError
from disen_ops.data.ids import spelled
from disen_ops.evaluation.breakdown import Breakdown
from disen_ops.evaluation.comparison import judge_for, section_of, tabulated, with_repeats
from disen_ops.evaluation.protocols import by_domain, held_out_parts
from disen_ops.models import Model
from disen_ops.runs import outputs, saving
from disen_ops.runs.run_folder import RunFolder
from disen_ops.serving import reasons
from disen_ops.serving.catalogue import Catalogue, catalogue_of
from disen_ops.serving.results import Figures, Intent, Reason, Reasons, Recommendations, Vectors
from disen_ops.training.run import Run, all_scorers

Id = str | int
Ids = Id | Iterable[Id]


class Recommender(Run):
    """What `fit` and `load` return. Several threads may ask one at once."""

    @functools.cached_property
    def catalogues(self) -> list[Catalogue]:
        return [catalogue_of(each, self.name) for each in self.scorers]

    @functools.cached_property
    def _catalogues_with_repeats(self) -> list[Catalogue]:
        return [catalogue_of(each.with_repeats(), self.name) for each in self.scorers]

    def catalogues_for(self, repeats: bool) -> list[Catalogue]:
        return self._catalogues_with_repeats if repeats else self.catalogues

    def side(self, domain: str | None, user: str | None = None) -> int:
        """A domain's place: by its name; else where the user is cold; else the last."""
        sides = self.catalogues
        if domain is not None:
            if domain not in (names := [side.problem.name for side in sides]):
                raise ValueError(f"the domain must be one of {', '.join(names)}, not {domain!r}")
            return names.index(domain)
        if sides[1:] and user is not None and sides[1].own.knows(user):
            return int(sides[0].own.knows(user))
        return len(sides) - 1

    def evaluate(
        self,
        part: str = "test",
        *,
        cutoffs: Sequence[int] | None = None,
        using: str | None = None,
        repeats: bool = False,
    ) -> Figures:
        """The metrics on "test" or "valid"; for two domains, under each one's name.

        They are those of what `recommend` serves, or of `using`, from before it learned those rows.
        The result is a dictionary, whose `scorer` attribute names that scorer. With `repeats`,
        lists may hold a user's own items, and having one again counts.
        """
        if repeats and not all(each.domain.timeline and not each.is_cold for each in self.problems):
            raise ValueError("only one domain that was split by its times has repeats to judge by")
        if cutoffs and not 1 <= min(cutoffs) <= max(cutoffs) <= 10_000:
            raise ValueError(f"cut-offs must be from 1 to 10000, not {list(cutoffs)}")
        domains, found = [problem.name for problem in self.problems], []
        for side, catalogue in enumerate(self.catalogues_for(repeats)):
            name = catalogue.pick(using)
            figures = self._figures(side, name, part, cutoffs, repeats)
            found.append(Figures.of(catalogue.label(name), figures))
        names = dict.fromkeys(each.scorer for each in found)
        return Figures.of(" and ".join(names), by_domain(domains, found))

    def _figures(
        self, side: int, name: str, part: str, cutoffs: Sequence[int] | None, repeats: bool
    ) -> dict[str, Any]:
        if part in self.metrics.get("learned", {}).get("before_test", ()):
            metrics = with_repeats(self.metrics) if repeats else self.metrics
            if cutoffs or not metrics or part not in section_of(metrics, name):
                raise ValueError(f"the run has learned its {part} part, so has no other figures")
            stored = section_of(metrics, name)[part]
            return dict(stored[self.problems[side].name] if self.problems[1:] else stored)
        if part not in held_out_parts([each.problem for each in self.measured]):
            raise ValueError(f"this run has no held-out part called {part!r}")
        scorers, judge = self.measured[side], self.judges[side]
        if repeats:
            judge = judge_for(scorers := scorers.with_repeats(), self.description["split_seed"])
        return judge(scorers[name], part, cutoffs)[0]

    def evaluate_users(
        self, part: str = "test", *, domain: str | None = None, using: str | None = None
    ) -> dict[str, list[Any]]:
        """`evaluate` by user, as columns: "user", its "weight" in the mean, and each metric."""
        side = self.side(domain)
        if part not in held_out_parts([each.problem for each in self.measured]):
            raise ValueError(f"this run has no held-out part called {part!r}, or has learned it")
        scorer = self.measured[side][self.catalogues[side].pick(using)]
        return Breakdown(self.judges[side], scorer, part).by_user()

    def _filter(
        self, items: Ids | None, exclude: Ids | None
    ) -> tuple[list[Tensor | None], list[str]]:
        """For each domain, a mask of the items that may be listed; and the ids that none has."""
        sides = self.catalogues
        if items is None and exclude is None:
            return [None] * len(sides), []
        if isinstance(items, Mapping) or isinstance(exclude, Mapping):
            raise ValueError("items and exclude are lists of item ids, the same for every user")
        wanted, unwanted = ([] if ids is None else spelled(ids) for ids in (items, exclude))
        masks: list[Tensor | None] = []
        for side in sides:
            numbers = side.item_numbers
            mask = torch.full((len(numbers),), items is None)
            for ids, value in ((wanted, True), (unwanted, False)):
                mask[[numbers[item] for item in ids if item in numbers]] = value
            masks.append(mask)
        unknown = [*wanted, *unwanted]
        for side in sides:
            unknown = [item for item in unknown if item not in side.item_numbers]
        return masks, unknown

    def recommend(
        self,
        users: Ids | None = None,
        k: int = 10,
        items: Ids | None = None,
        exclude: Ids | None = None,
        *,
        domain: str | None = None,
        using: str | None = None,
        repeats: bool = False,
    ) -> Recommendations:
        """The best items that each user has not had or rated. With no users, for everyone.

        A user with no training history gets popular items, with "popularity" as their source.

        Args:
            items: rank only these. Unknown ids, here and in `exclude`, go to `unknown_items`.
            exclude: never list these.
            domain: whose items to recommend. By default, the one where each user is cold.
            using: "model", "walk", "blend" or "popularity". By default, what validated best.
            repeats: let a user's own items be listed too. What it disliked never is.
        """
        _check_k(k)
        sides, (masks, unknown) = self.catalogues_for(repeats), self._filter(items, exclude)
        side = self.side(domain)
        asked = list(sides[side].problem.split.user_ids) if users is None else spelled(users)
        if sides[1:] and domain is None and users is not None and asked:
            places = [self.side(None, user) for user in asked]
            if len(set(places)) > 1:
                groups = [
                    [u for u, at in zip(asked, places, strict=True) if at == p] for p in (0, 1)
                ]
                lists = [sides[p].for_users(groups[p], k, using, masks[p]) for p in (0, 1)]
                return Recommendations.interleaved(lists, places).skipping(unknown)
            side = places[0]
        return sides[side].for_users(asked, k, using, masks[side]).skipping(unknown)

    def recommend_new(
        self,
        items: Ids,
        k: int = 10,
        *,
        among: Ids | None = None,
        exclude: Ids | None = None,
        domain: str | None = None,
        using: str | None = None,
        repeats: bool = False,
    ) -> Recommendations:
        """For someone new, from a list of their items and with no retraining.

        With two domains, the items are from one and the result is from the other. With no known
        items, the result is popular items. `among` is `recommend`'s `items`. If the run's data has
        times, give the items oldest first, since later ones count for more.
        """
        _check_k(k)
        sides, (masks, unknown) = self.catalogues_for(repeats), self._filter(among, exclude)
        asked, sources = spelled(items), [s.item_numbers for s in sides[::-1]]
        found = [[numbers[item] for item in asked if item in numbers] for numbers in sources]
        side = self.side(domain)
        if domain is None and len(set(found[0])) > len(set(found[side])):
            side = 0
        unknown = [item for item in asked if item not in sources[side]] + unknown
        return sides[side].for_basket("new", found[side], k, using, masks[side]).skipping(unknown)

    def _item(self, item: Id, preferred: int) -> tuple[int, int]:
        """An item's domain, the preferred one if both have the id, and its number there."""
        sides, name = self.catalogues, spelled([item])[0]
        for side in (preferred, *range(len(sides))):
            if (number := sides[side].item_numbers.get(name)) is not None:
                return side, number
        raise ValueError(f"{' and '.join(p.name for p in self.problems)} has no item {item!r}")

    def similar(
        self,
        item: Id,
        k: int = 10,
        items: Ids | None = None,
        exclude: Ids | None = None,
        *,
        domain: str | None = None,
        using: str | None = None,
    ) -> Recommendations:
        """The items most like one, which stands in the rows' `user` field.

        They are from its own domain, unless `domain` names the other.
        """
        _check_k(k)
        masks, unknown = self._filter(items, exclude)
        home, number = self._item(item, len(masks) - 1 - self.side(domain))
        side = home if domain is None else self.side(domain)
        catalogue = self.catalogues[side]
        if side == home:
            return catalogue.similar(number, k, using, masks[side]).skipping(unknown)
        who, using = self.problems[home].domain.item_ids[number], catalogue.relating(using)
        return catalogue.for_basket(who, [number], k, using, masks[side]).skipping(unknown)

    def explain(
        self, user: Id, item: Id, *, domain: str | None = None, using: str | None = None
    ) -> Reasons:
        """The user's items that speak for an item, each with its share, largest first.

        The shares add to 1. The list is empty if nothing in the history speaks for the item, as
        where popularity is served. Its `scorer` attribute says whose reasons they are.
        """
        place, number = self._item(item, preferred := self.side(domain, spelled([user])[0]))
        if domain is not None and place != preferred:
            raise ValueError(f"{domain} has no item {item!r}")
        catalogue, row = self.catalogues[place], self._number(user, place)
        name = catalogue.pick(using) if catalogue.audience.has_history[row] else "popularity"
        shares = reasons.shares(catalogue.scorers, name, row, number)
        ids, order = catalogue.problem.source.item_ids, sorted(shares, key=lambda i: -shares[i])
        return Reasons((Reason(ids[each], shares[each]) for each in order), catalogue.label(name))

    def intents(self, k: int | None = None, *, domain: str | None = None) -> list[Intent]:
        """Groups of items that the same users like, from the largest share of interactions down.

        Each has all of its items, or the first `k`, with the most telling first. They are found by
        clustering the model's item embeddings, and are not the model's own prototypes.
        """
        if k is not None:
            _check_k(k)
        catalogue = self.catalogues[self.side(domain)]
        groups, ids = catalogue.groups, catalogue.problem.domain.item_ids
        return [
            Intent(intent, groups.shares[intent].item(), [ids[item] for item in items[:k].tolist()])
            for intent, items in enumerate(groups.members)
        ]

    def shelves(
        self,
        user: Id,
        shelves: int = 3,
        k: int = 10,
        *,
        items: Ids | None = None,
        exclude: Ids | None = None,
        domain: str | None = None,
        using: str | None = None,
    ) -> list[Intent]:
        """For each of a user's strongest intents, what `recommend` lists among that intent's items.

        No item is on two shelves. The keywords are those of `recommend`.
        """
        _check_k(k)
        _check_k(shelves, "shelves")
        side = self.side(domain, name := spelled([user])[0])
        allowed = self._filter(items, exclude)[0][side]
        return self.catalogues[side].shelves(name, shelves, k, using, allowed)

    def update(
        self,
        events: Any,
        out: str | os.PathLike[str] | None = None,
        *,
        domain: str | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> Self:
        """A new run that has learned these events too, with any new users and items.

        It keeps this run's choices and its metrics. This one is left as it is.

        Args:
            events: anything that `fit` reads. For two domains, one source or a tuple of both.
            out: a folder for the new run. With `overwrite`, it may be this run's.
            domain: whose events they are. By default, the domain that knows more of their items.
            options: for reading them, where they differ from the run's own.
        """
        from disen_ops.training.updating import updated  # serving alone loads no reader

        if overwrite and out is None:
            raise RunError(Option("overwrite", True), " needs a folder: ", Option("out"))
        side = None if domain is None else self.side(domain)
        folder = None if out is None else RunFolder(out)
        if folder:
            folder.require_free(overwrite=overwrite)
        with torch.inference_mode(False), contextlib.ExitStack() as stack:
            if is_there := folder and folder.path.exists():  # else bad events leave no folder
                stack.enter_context(folder.locked())
                saving.require_latest(self, folder)
            run = updated(self, events, side, options)
            if folder:
                if not is_there:
                    stack.enter_context(folder.locked())
                saving.write(run, folder, overwrite=overwrite)
                saving.remember(run, folder.snapshot())
        outputs.warn_of_out_of_date(run, run.path)
        return run

    def embeddings(
        self, domain: str | None = None, *, popularity: bool = True
    ) -> dict[str, Vectors]:
        """`users` and `items`, whose inner products are the model's scores.

        With two domains, also `decoded_users`: the other domain's users, mapped into this one.
        `popularity=False` leaves out the last column that the default recipe adds for popularity.
        """
        problem, tables = self.problems[side := self.side(domain)], self.tables[side]
        tables = tables if popularity else tables.without_popularity()
        named = {
            "users": (problem.domain.user_ids, tables.users),
            "items": (problem.domain.item_ids, tables.items),
            "decoded_users": (problem.source.user_ids, tables.decoded),
        }
        return {
            name: Vectors(ids, table.cpu().numpy().copy())
            for name, (ids, table) in named.items()
            if table is not None
        }

    def export(
        self, folder: str | os.PathLike[str], file_format: str = "csv", *, overwrite: bool = False
    ) -> list[Path]:
        """Writes each table of `embeddings`, as "csv" or "npz", with an `about.json`."""
        if file_format not in ("csv", "npz"):
            raise ValueError(f"the format must be csv or npz, not {file_format!r}")
        prefixes = ["a_", "b_"] if self.problems[1:] else [""]
        writers = {
            f"{prefix}{name}.{file_format}": getattr(table, f"write_{file_format}")
            for prefix, problem in zip(prefixes, self.problems, strict=True)
            for name, table in self.embeddings(problem.name).items()
        }
        facts = {"scorer": self.name, "domains": [*map(self._export_facts, range(len(prefixes)))]}
        return outputs.write_export(self, Path(folder), writers, facts, overwrite=overwrite)

    def _export_facts(self, side: int) -> dict[str, Any]:
        """Vectors are the model's alone, and must not be taken for a scorer that is served."""
        domain, served = self.problems[side].name, self.catalogues[side].pick(None)
        part, figures = tabulated("model", self.metrics)[side] if self.metrics else ("", {})
        if served != "model":
            said = f"these vectors give the model's lists for {domain}, but {served} is served"
            if part:
                metric = next(iter(figures["model"]))
                own, other = figures["model"][metric], figures[served][metric]
                said += f": the model's {part} {metric} is {own:.4f}, against {other:.4f}"
            warnings.warn(Notice(said), stacklevel=3)
        return {"name": domain, "served": served} | ({part: figures["model"]} if part else {})

    def _number(self, user: Id, side: int) -> int:
        if (number := self.catalogues[side].audience.numbers.get(spelled([user])[0])) is None:
            raise ValueError(f"{self.problems[side].source.name} has no user {user!r}")
        return number

    @torch.no_grad()
    def intent_weights(self, user: Id, *, domain: str | None = None) -> Tensor:
        """p(intent | user): [layers, K] for DCCF, and [K] for DisCo's decoded user."""
        side = self.side(domain, spelled([user])[0])
        return self.model.intent_weights(self._number(user, side), side).cpu()

    @torch.no_grad()
    def edge_masks(self, user: Id) -> dict[str, dict[str, list[float]]]:
        """DCCF's masks on a user's training items, as {item: {"local" | "intent": by layer}}."""
        masks = self.model.edge_masks(self._number(user, 0))
        return {self.problems[0].domain.item_ids[item]: each for item, each in masks.items()}

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes a folder that `load` and the command line can use by itself."""
        if isinstance(model := self.model_or_state, Model):  # it may have been edited
            selection, neighbours = self.metrics.get("selection"), self.neighbours
            self.scorers = all_scorers(self.learned, model, selection, self.device, neighbours)
            for derived in ("measured", "catalogues", "_catalogues_with_repeats"):
                vars(self).pop(derived, None)
        with (folder := RunFolder(path)).locked():
            is_update = self.metrics.get("learned", {}).get("updates")
            if is_update and self.path is None:  # which no folder holds yet
                saving.require_latest(self, folder)
            saving.write(self, folder, overwrite=overwrite)
            self.origins = self.origins | saving.origin(folder.snapshot())
        outputs.warn_of_out_of_date(self, folder.path)


def _check_k(k: int, name: str = "k") -> None:
    if not hasattr(k, "__index__") or k < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more, not {k!r}")
