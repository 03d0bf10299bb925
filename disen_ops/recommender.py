"""A trained model with its data, under the user's own ids."""

import contextlib
import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from disen_ops.data.ids import spelled
from disen_ops.data.problem import Data, problems_of
from disen_ops.embeddings import Embeddings
from disen_ops.errors import naming_keywords
from disen_ops.evaluation.comparison import compared
from disen_ops.evaluation.protocols import by_domain, held_out_parts, judge_of
from disen_ops.graph import Graph
from disen_ops.models.base import Model, tables_of
from disen_ops.models.naming import short
from disen_ops.results import Recommendations, Vectors
from disen_ops.scoring.contenders import contenders, popularity
from disen_ops.scoring.scorer import Scorer, best_items
from disen_ops.serving import Audience, Route, fold_in, serve
from disen_ops.training import outputs
from disen_ops.training.plan import required, stored_class
from disen_ops.training.run_folder import (
    CHECKPOINT,
    Record,
    RunFolder,
    read_data,
    read_description,
    read_json,
    read_tensors,
)
from disen_ops.training.store import RunError
from disen_ops.training.trainer import Trainer, built

Id = str | int


class Recommender:
    """What `fit` and `load` return.

    Attributes:
        description: the model's name, config and seed, and what data it was trained on.
        history: a record of each epoch.
        metrics: the content of metrics.json; empty for an unfinished run.
        path: the folder that it was trained in or loaded from, if any.
    """

    def __init__(
        self,
        data: Data,
        description: dict[str, Any],
        history: list[Record],
        device: torch.device,
        model: Model | None = None,
    ) -> None:
        self.data, self.description, self.history, self.device = data, description, history, device
        self.name, self.problems = short(description["model"]), problems_of(data, device)
        self.judges = [judge_of(problem, description["seed"]) for problem in self.problems]
        self.metrics: dict[str, Any] = {}
        self.path: Path | None = None
        self.model_class = None if model is None else type(model)
        self._model = model
        self._state: dict[str, Tensor] = {}
        self._scorers: dict[int, dict[str, Scorer]] = {}

    @classmethod
    def stored(cls, folder: RunFolder, model: Any, device: torch.device) -> Self:
        with folder.opened() as files:
            description, is_finished = read_description(files), "metrics.json" in files.manifest
            if not (is_finished or CHECKPOINT in files.manifest):
                raise RunError(
                    f"{folder.path} stopped before its first epoch ended; continue it with --resume"
                )
            state, history = read_tensors(files, "model.safetensors" if is_finished else CHECKPOINT)
            try:
                run = cls(data := read_data(files), description, history, device)
                if data.summary()["fingerprint"] != description["data"]["fingerprint"]:
                    raise RunError(f"the data in {folder.path} is not what the run was trained on")
                run.model_class, run.path = stored_class(description, model), folder.path.absolute()
                run._state = state if is_finished else Trainer.best_of(state)
                run.metrics = dict(read_json(files, "metrics.json")) if is_finished else {}
                if "embeddings.safetensors" in files.manifest:
                    run.tables = _by_side(read_tensors(files, "embeddings.safetensors")[0], device)
                _ = run.tables
            except (KeyError, TypeError, RuntimeError) as error:
                raise RunError(
                    f"the files in {folder.path} do not fit together: {error!r:.200}"
                ) from error
        return run

    @property
    @naming_keywords()
    def model(self) -> Model:
        """The torch module, at its best validation epoch. A loaded run builds it on first use."""
        if self._model is None:
            kind, about = required(self.model_class, self.description), self.description
            config = kind.config_class(**about["config"])
            model = built(kind, self.data, config, about["seed"], self.device).eval()
            model.load_state_dict(self._state)
            self._model, self._state = model, {}
        return self._model

    @functools.cached_property
    def tables(self) -> list[Embeddings]:
        """Each domain's."""
        with torch.no_grad():
            tables = tables_of(self.model)
        for each, problem in zip(tables, self.problems, strict=True):
            shapes = [list(table.shape) for table in each.factors()]
            if shapes != [[size, each.items.shape[-1]] for size in problem.split.train.shape]:
                raise ValueError(
                    f"{self.name}.embeddings must give tables of one width for"
                    f" {problem.split.train.shape} users and items, not {shapes}"
                )
        return tables

    def measure(self, best_epoch: int, *, baselines: bool) -> None:
        figures = compared(self.judges, self.tables, baselines=baselines)
        self.metrics = figures | {"data": self.description["data"], "best_epoch": best_epoch}

    @functools.cached_property
    def _audiences(self) -> list[tuple[Audience, Audience]]:
        """For each problem: the users that it ranks for, and the users of its own domain."""
        owns = [Audience(problem.domain, problem.domain.train) for problem in self.problems]
        return [
            (Audience(problem.split, problem.source.train) if problem.is_cold else own, own)
            for problem, own in zip(self.problems, owns, strict=True)
        ]

    def _selected(self, side: int) -> dict[str, Any]:
        chosen = self.metrics.get("selection")
        return dict(chosen[side]) if chosen else {"serves": "model"}

    def scorers(self, side: int) -> dict[str, Scorer]:
        if side not in self._scorers:
            problem, tables = self.problems[side], self.tables[side]
            self._scorers[side] = contenders(problem, tables, self._selected(side))
        return self._scorers[side]

    def _pick(self, side: int, using: str | None, scorers: dict[str, Scorer]) -> tuple[str, Scorer]:
        name = "model" if using == self.name else using or self._selected(side)["serves"]
        if name not in scorers:
            raise ValueError(f"this run can use {', '.join(scorers)}, not {using!r}")
        return self.name if name == "model" else name, scorers[name]

    def side(self, domain: str | None, users: Sequence[str] = ()) -> int:
        """A domain's place: by its name; else where the first known user is cold; else the last."""
        names = [problem.name for problem in self.problems]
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
        if part not in held_out_parts(self.problems):
            raise ValueError(f"this run has no held-out part called {part!r}")
        if cutoffs and not 1 <= min(cutoffs) <= max(cutoffs) <= 10_000:
            raise ValueError(f"cut-offs must be from 1 to 10000, not {list(cutoffs)}")
        found = [
            judge(self._pick(side, using, self.scorers(side))[1], part, cutoffs)[0]
            for side, judge in enumerate(self.judges)
        ]
        return dict(by_domain([problem.name for problem in self.problems], found))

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
        asked = None if users is None else spelled(users)
        side = self.side(domain, asked or ())
        problem, (audience, own) = self.problems[side], self._audiences[side]
        routes = [
            Route(*self._pick(side, using, self.scorers(side)), audience),
            Route(self.name, Embeddings(*self.tables[side]), own),
            Route("popularity", popularity(problem, problem.split), own, anyone=True),
        ]
        if using == "popularity":
            del routes[1]
        return serve(problem, routes, list(problem.split.user_ids) if asked is None else asked, k)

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
        asked, problems = set(spelled(items)), self.problems
        found = [[n for n, item in enumerate(t.source.item_ids) if item in asked] for t in problems]
        side = (
            self.side(domain)
            if domain
            else max(reversed(range(len(found))), key=lambda s: len(found[s]))
        )
        problem, cols = problems[side], found[side]
        if unknown := asked - {problem.source.item_ids[n] for n in cols}:
            raise ValueError(f"{problem.source.name} has no item {min(unknown)!r}")
        history = Graph.from_edges([0] * len(cols), cols, (1, len(problem.source.item_ids))).to(
            problem.device
        )
        if problem.source.train.T.degrees()[cols].any():
            model = fold_in(problem, self.tables[side], history)
            name, scorer = self._pick(
                side, using, contenders(problem, model, self._selected(side), history)
            )
        else:
            name, scorer = "popularity", popularity(problem, problem.split)
        catalogue = problem.split.item_ids
        seen = (
            Graph.from_edges([], [], (1, len(catalogue))).to(problem.device)
            if problem.is_cold
            else history
        )
        scores, best = best_items(
            scorer,
            torch.zeros(1, dtype=torch.int64, device=problem.device),
            min(k, len(catalogue)),
            seen,
        )
        return Recommendations(
            problem.name, ["new"], [name], catalogue, best.cpu().numpy(), scores.cpu().numpy()
        )

    def embeddings(self, domain: str | None = None) -> dict[str, Vectors]:
        """`users` and `items`, whose inner products are the model's scores.

        With two domains, also `decoded_users`: the other domain's users, mapped into this one.
        """
        problem, tables = self.problems[side := self.side(domain)], self.tables[side]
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

    @naming_keywords()
    def export(
        self, folder: str | os.PathLike[str], file_format: str = "csv", *, overwrite: bool = False
    ) -> list[Path]:
        """Writes each table of `embeddings`, as "csv" or "npz"."""
        if file_format not in ("csv", "npz"):
            raise ValueError(f"the format must be csv or npz, not {file_format!r}")
        prefixes = ["a_", "b_"] if self.problems[1:] else [""]
        writers = {
            Path(folder) / f"{prefix}{name}.{file_format}": getattr(table, f"write_{file_format}")
            for prefix, problem in zip(prefixes, self.problems, strict=True)
            for name, table in self.embeddings(problem.name).items()
        }
        outputs.write(writers, self.path, overwrite=overwrite)
        return list(writers)

    def _number(self, user: Id, side: int) -> int:
        if (number := self._audiences[side][0].numbers.get(spelled([user])[0])) is None:
            raise ValueError(f"{self.problems[side].source.name} has no user {user!r}")
        return number

    @torch.no_grad()
    def intent_weights(self, user: Id, *, domain: str | None = None) -> Tensor:
        """p(intent | user): [layers, K] for DCCF, and [K] for DisCo's decoded user."""
        side = self.side(domain, spelled([user]))
        return self.model.intent_weights(self._number(user, side), side).cpu()

    @torch.no_grad()
    def edge_masks(self, user: Id) -> dict[str, dict[str, list[float]]]:
        """DCCF's masks on a user's training items, as {item: {"local" | "intent": by layer}}."""
        masks = self.model.edge_masks(self._number(user, 0))
        return {self.problems[0].domain.item_ids[item]: each for item, each in masks.items()}

    @naming_keywords()
    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes a folder that `load` and the command line can use by itself."""
        with (folder := RunFolder(path)).locked():
            folder.require_free(overwrite=overwrite)
            if is_same := self._has_checkpoint_in(folder):
                folder.carry(CHECKPOINT)
            if self._model is not None:  # it may have been edited
                vars(self).pop("tables", None)
                self._scorers = {}
            folder.stage_setting(self.description, self.data)
            self.stage_result(folder)
            folder.commit()
            if not is_same:
                folder.drop_successor()

    def _has_checkpoint_in(self, folder: RunFolder) -> bool:
        with folder.opened() as files, contextlib.suppress(RunError):
            return read_tensors(files, CHECKPOINT)[1] == self.history
        return False

    def stage_result(self, folder: RunFolder) -> None:
        state = self._state if self._model is None else self._model.state_dict()
        tables = {
            f"{side}/{name}": table
            for side, each in enumerate(self.tables)
            for name, table in vars(each).items()
            if table is not None
        }
        folder.stage_history("model.safetensors", state, self.history)
        folder.stage_tensors("embeddings.safetensors", tables)
        folder.stage_json("metrics.json", self.metrics)


def _by_side(tables: dict[str, Tensor], device: torch.device) -> list[Embeddings]:
    return [
        Embeddings(**{key[2:]: t.to(device) for key, t in tables.items() if key[0] == side})
        for side in sorted({key[0] for key in tables})
    ]


def _check_k(k: int) -> None:
    if k < 1:
        raise ValueError(f"k must be 1 or more, not {k}")
