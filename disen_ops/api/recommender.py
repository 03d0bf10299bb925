"""A trained model with its data, under the user's own ids."""

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from disen_ops.api import explain, selection
from disen_ops.api.results import Embeddings, Recommendations
from disen_ops.api.serving import Audience, Route, fold_in, serve
from disen_ops.api.tasks import Task
from disen_ops.data.split import CrossSplit, Split
from disen_ops.evaluation.scorer import Factors, Scorer, best_items
from disen_ops.graph import Graph
from disen_ops.training.run_folder import RunFolder
from disen_ops.training.trainer import Record

Id = str | int


class Recommender:
    """What `fit` and `load` return.

    Attributes:
        model: the torch module, at its best validation epoch.
        description: the model's name, config and seed, and what data it was trained on.
        history: a record of each epoch.
        metrics: the content of metrics.json; empty for an unfinished run.
    """

    def __init__(
        self,
        task: Task,
        data: Split | CrossSplit,
        description: dict[str, Any],
        history: list[Record],
        metrics: dict[str, Any],
    ) -> None:
        self.task, self.data, self.model = task, data, task.model.eval()
        self.description, self.history, self.metrics = description, history, metrics
        self._scorers = functools.cache(self._contenders)

    @functools.cached_property
    def tables(self) -> list[dict[str, Tensor]]:
        with torch.no_grad():
            return self.task.tables()

    @functools.cached_property
    def _audiences(self) -> list[tuple[Audience, Audience]]:
        """For each target: the users that it ranks for, and the users of its own domain."""
        pairs = []
        for target in self.task.targets:
            own = Audience(target.domain, target.domain.train)
            pairs.append(
                (
                    own
                    if target.source is target.domain
                    else Audience(target.split, target.source.train),
                    own,
                )
            )
        return pairs

    def factors(self, side: int) -> Factors:
        return Factors(self.tables[side]["queries"], self.tables[side]["items"])

    def _selected(self, side: int) -> dict[str, Any]:
        chosen = self.metrics.get("selection")
        return dict(chosen[side]) if chosen else {"serves": "model"}

    def _contenders(self, side: int) -> dict[str, Scorer]:
        return selection.contenders(
            self.task.targets[side], self.factors(side), self._selected(side)
        )

    def _pick(self, side: int, using: str | None, scorers: dict[str, Scorer]) -> tuple[str, Scorer]:
        model = self.description["model"]
        name = "model" if using == model else using or self._selected(side)["serves"]
        if name not in scorers:
            raise ValueError(f"this run can use {', '.join(scorers)}, not {using!r}")
        return model if name == "model" else name, scorers[name]

    def side(self, domain: str | None, users: Sequence[str] = ()) -> int:
        """A domain's place: by its name; else where the first known user is cold; else the last."""
        names = [target.name for target in self.task.targets]
        if domain is not None:
            if domain not in names:
                raise ValueError(f"the domain must be one of {', '.join(names)}, not {domain!r}")
            return names.index(domain)
        for user in users if len(names) > 1 else ():
            known = [own.knows(user) for _, own in self._audiences]
            if sum(known) == 1:
                return known.index(False)
        return len(names) - 1

    def evaluate(
        self, part: str = "test", *, cutoffs: Sequence[int] | None = None, using: str = "model"
    ) -> dict[str, Any]:
        """The metrics on "test" or "valid"; for two domains, under each one's name."""
        if part not in self.task.held_out_parts():
            raise ValueError(f"this run has no held-out part called {part!r}")
        if cutoffs and not 1 <= min(cutoffs) <= max(cutoffs) <= 10_000:
            raise ValueError(f"cut-offs must be from 1 to 10000, not {list(cutoffs)}")
        return dict(
            self.task.by_domain(
                [
                    target.judge(self._pick(side, using, self._scorers(side))[1], part, cutoffs)[0]
                    for side, target in enumerate(self.task.targets)
                ]
            )
        )

    def recommend(
        self,
        users: Id | Iterable[Id] | None = None,
        k: int = 10,
        *,
        domain: str | None = None,
        using: str | None = None,
    ) -> Recommendations:
        """The best items that each user has not had, in any split. With no users, for everyone.

        A user with no training history gets popular items, with "popularity" as their source.

        Args:
            domain: whose items to recommend. By default, the one where the user is cold.
            using: "model", "walk", "blend" or "popularity". By default, what validated best.
        """
        _check_k(k)
        asked = None if users is None else _as_ids(users)
        side = self.side(domain, asked or ())
        target, tables, (audience, own) = (
            self.task.targets[side],
            self.tables[side],
            self._audiences[side],
        )
        routes = [
            Route(*self._pick(side, using, self._scorers(side)), audience),
            Route(self.description["model"], Factors(tables["users"], tables["items"]), own),
            Route("popularity", target.popularity(), own, anyone=True),
        ]
        if using == "popularity":
            del routes[1]
        return serve(target, routes, list(target.split.user_ids) if asked is None else asked, k)

    def recommend_new(
        self,
        items: Id | Iterable[Id],
        k: int = 10,
        *,
        domain: str | None = None,
        using: str | None = None,
    ) -> Recommendations:
        """For someone new, from a list of their items and with no retraining.

        With two domains, the items are from one and the result is from the other. With no items,
        the result is popular items.
        """
        _check_k(k)
        asked, targets = set(_as_ids(items)), self.task.targets
        found = [[n for n, item in enumerate(t.source.item_ids) if item in asked] for t in targets]
        side = (
            self.side(domain)
            if domain
            else max(reversed(range(len(found))), key=lambda s: len(found[s]))
        )
        target, cols = targets[side], found[side]
        if unknown := asked - {target.source.item_ids[n] for n in cols}:
            raise ValueError(f"{target.source.name} has no item {min(unknown)!r}")
        history = Graph.from_edges([0] * len(cols), cols, (1, len(target.source.item_ids))).to(
            target.device
        )
        if target.source.train.T.degrees()[cols].any():
            model = fold_in(target, self.factors(side), history)
            name, scorer = self._pick(
                side, using, selection.contenders(target, model, self._selected(side), history)
            )
        else:
            name, scorer = "popularity", target.popularity()
        catalogue = target.split.item_ids
        seen = (
            history
            if target.source is target.domain
            else Graph.from_edges([], [], (1, len(catalogue))).to(target.device)
        )
        scores, best = best_items(
            scorer,
            torch.zeros(1, dtype=torch.int64, device=target.device),
            min(k, len(catalogue)),
            seen,
        )
        return Recommendations(
            target.name, ["new"], [name], catalogue, best.cpu().numpy(), scores.cpu().numpy()
        )

    def embeddings(self, domain: str | None = None) -> dict[str, Embeddings]:
        """`users` and `items`, whose inner products are the model's scores.

        With two domains, also `decoded_users`: the other domain's users, mapped into this one.
        """
        side = self.side(domain)
        target, tables = self.task.targets[side], self.tables[side]
        named = {
            "users": (target.domain.user_ids, "users"),
            "items": (target.domain.item_ids, "items"),
        }
        if target.source is not target.domain:
            named["decoded_users"] = target.source.user_ids, "queries"
        return {
            name: Embeddings(ids, tables[key].cpu().numpy().copy())
            for name, (ids, key) in named.items()
        }

    def export(
        self, folder: str | os.PathLike[str], file_format: str = "csv", *, overwrite: bool = False
    ) -> list[Path]:
        """Writes each table of `embeddings`, as "csv" or "npz"."""
        if file_format not in ("csv", "npz"):
            raise ValueError(f"the format must be csv or npz, not {file_format!r}")
        targets = self.task.targets
        files = {
            Path(folder) / f"{'ab'[side] + '_' if targets[1:] else ''}{name}.{file_format}": table
            for side, target in enumerate(targets)
            for name, table in self.embeddings(target.name).items()
        }
        if not overwrite and (taken := [path for path in files if path.exists()]):
            raise ValueError(
                f"{taken[0]} exists; replace it with --overwrite, or choose another folder"
            )
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path, table in files.items():
            table.write(path)
        return list(files)

    def _number(self, user: Id, side: int) -> int:
        if (number := self._audiences[side][0].numbers.get(str(user))) is None:
            raise ValueError(f"{self.task.targets[side].source.name} has no user {user!r}")
        return number

    def intent_weights(self, user: Id, *, domain: str | None = None) -> Tensor:
        """p(intent | user): [layers, K] for DCCF, and [K] for DisCo's decoded user."""
        side = self.side(domain, [str(user)])
        return explain.intent_weights(self.model, side, self._number(user, side))

    def edge_masks(self, user: Id) -> dict[str, dict[str, list[float]]]:
        """DCCF's masks on a user's training items, as {item: {"local" | "intent": by layer}}."""
        item_ids = self.task.targets[0].domain.item_ids
        return {
            item_ids[item]: masks
            for item, masks in explain.edge_masks(self.model, self._number(user, 0)).items()
        }

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes a folder that `load` and the command line can use by itself."""
        folder = RunFolder(path)
        with folder.locked():
            folder.claim(overwrite=overwrite)
            folder.write_description(self.description)
            folder.write_data(self.data)
            self.write_result(folder)

    def write_result(self, folder: RunFolder) -> None:
        folder.write_log(self.history)
        folder.write_tensors("model.safetensors", self.model.state_dict(), self.history)
        folder.write_json("metrics.json", self.metrics)


def _as_ids(values: Id | Iterable[Id]) -> list[str]:
    is_one = isinstance(values, str) or not isinstance(values, Iterable)
    listed: Any = [values] if is_one else values.tolist() if hasattr(values, "tolist") else values
    return [str(value).strip() for value in listed]


def _check_k(k: int) -> None:
    if k < 1:
        raise ValueError(f"k must be 1 or more, not {k}")
