"""A trained model with its data, under the user's own ids.

What only training or evaluation needs is imported where it is used, so that serving starts quickly.
"""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from disen_ops.common.errors import RunError
from disen_ops.data.ids import spelled
from disen_ops.data.problem import Data, Problem
from disen_ops.data.rewording import naming_keywords
from disen_ops.models import MODELS, Model
from disen_ops.models.embeddings import Embeddings
from disen_ops.models.naming import short
from disen_ops.runs import outputs, run_folder
from disen_ops.runs.run_folder import CHECKPOINT, Record, RunFolder
from disen_ops.runs.store import Snapshot
from disen_ops.runs.stored_data import StoredData
from disen_ops.serving.learned import Learned
from disen_ops.serving.results import Reason, Recommendations, Vectors
from disen_ops.serving.routes import serve

if TYPE_CHECKING:
    from disen_ops.evaluation.protocols import Judge

Id = str | int
Ids = Id | Iterable[Id]


@dataclasses.dataclass(eq=False, repr=False)
class Recommender:
    """What `fit` and `load` return. Several threads may ask one at once."""

    description: dict[str, Any]
    """The model's name, config and seed, and what data it was trained on."""
    history: list[Record]
    """A record of each epoch."""
    metrics: dict[str, Any]
    """The content of metrics.json; empty for an unfinished run."""
    served: Learned
    _model: Model | dict[str, Tensor]
    _data: Data | StoredData
    _measured_tables: list[Embeddings] | None = None
    """Those that the test was read on, if more has been learned since."""
    model_class: type[Model] | None = None
    path: Path | None = None
    """The folder that it was trained in or loaded from, if any."""

    @classmethod
    def stored(cls, folder: RunFolder, model: Any, device: torch.device) -> Self:
        with folder.opened() as files:
            description = run_folder.read_description(files)
            if not files.manifest.keys() & {"metrics.json", CHECKPOINT}:
                raise RunError(
                    f"{folder.path} stopped before its first epoch ended; continue it with --resume"
                )
            try:
                run = cls._read(files, description, model, device)
            except (KeyError, TypeError, RuntimeError) as error:
                raise RunError(
                    f"the files in {folder.path} do not fit together: {error!r:.200}"
                ) from error
        run.path = folder.path.absolute()
        return run

    @classmethod
    def _read(
        cls, files: Snapshot, about: dict[str, Any], given: Any, device: torch.device
    ) -> Self:
        kind, is_finished = MODELS.get(about["model"]), "metrics.json" in files.manifest
        state, history = run_folder.read_tensors(
            files, "model.safetensors" if is_finished else CHECKPOINT
        )
        metrics = dict(run_folder.read_json(files, "metrics.json")) if is_finished else {}
        split: Data | StoredData = run_folder.read_data(files, "data")
        if "learned.json" in files.manifest:
            data = run_folder.read_data(files, "learned").built()
        else:
            split = data = _built_data(split, about)
        if given is not None:
            from disen_ops.training.plan import stored_class

            kind = stored_class(about, given)
        if not is_finished:
            from disen_ops.training.trainer import Trainer

            state = Trainer.best_of(state)
        tables, measured = (
            run_folder.read_tables(files, n, device) for n in ("embeddings", "measured")
        )
        source = tables or _built_model(kind, about, data, state, device)
        neighbours = run_folder.read_neighbours(files, data)
        name = short(about["model"])
        served = Learned.of(data, source, metrics.get("selection"), name, device, neighbours)
        return cls(about, history, metrics, served, state, split, measured, kind)

    @property
    def name(self) -> str:
        return short(self.description["model"])

    @property
    def device(self) -> torch.device:
        return self.served.sides[0].problem.device

    @property
    def problems(self) -> list[Problem]:
        return self.served.problems

    @property
    def tables(self) -> list[Embeddings]:
        """Each domain's, as they are served."""
        return self.served.tables

    @property
    def data(self) -> Data:
        """The data as it was split for training. `served.data` is what has been learned."""
        self._data = _built_data(self._data, self.description)
        return self._data

    @property
    @naming_keywords()
    def model(self) -> Model:
        """The torch module that is served. A loaded run builds it on first use."""
        if not isinstance(state := self._model, Model):
            kind, about = self.model_class, self.description
            self._model = state = _built_model(kind, about, self.served.data, state, self.device)
        return state

    @functools.cached_property
    def measured(self) -> Learned:
        """What the test's figures came from, which has never learned the test's rows."""
        if self._measured_tables is None:
            return self.served
        from disen_ops.data.growing import pooled

        data = self.data
        if "valid" in self.metrics["learned"]["before_test"]:
            data = pooled(data, ["valid"])
        selection = self.metrics["selection"]
        return Learned.of(data, self._measured_tables, selection, self.name, self.device)

    @functools.cached_property
    def judges(self) -> "list[Judge]":
        from disen_ops.evaluation.comparison import judge_for

        seed = self.description["seed"]
        return [judge_for(side.problem, seed, side.scorers.chosen) for side in self.measured.sides]

    def side(self, domain: str | None, user: str | None = None) -> int:
        """A domain's place: by its name; else where the user is cold; else the last."""
        sides = self.served.sides
        if domain is not None:
            if domain not in (names := [side.problem.name for side in sides]):
                raise ValueError(f"the domain must be one of {', '.join(names)}, not {domain!r}")
            return names.index(domain)
        if sides[1:] and user is not None and sides[1].own.knows(user):
            return int(sides[0].own.knows(user))
        return len(sides) - 1

    def evaluate(
        self, part: str = "test", *, cutoffs: Sequence[int] | None = None, using: str | None = None
    ) -> dict[str, Any]:
        """The metrics on "test" or "valid"; for two domains, under each one's name.

        They are those of what `recommend` serves, or of `using`, from before it learned those rows.
        """
        from disen_ops.evaluation.comparison import section_of
        from disen_ops.evaluation.protocols import by_domain, held_out_parts

        if cutoffs and not 1 <= min(cutoffs) <= max(cutoffs) <= 10_000:
            raise ValueError(f"cut-offs must be from 1 to 10000, not {list(cutoffs)}")
        sides = self.measured.sides
        if part in self.metrics.get("learned", {}).get("before_test", ()):
            if cutoffs:
                raise ValueError(
                    f"the run has learned its {part} part, so it has no other cut-offs"
                )
            return dict(section_of(self.metrics, sides[0].pick(using))[part])
        if part not in held_out_parts(self.measured.problems):
            raise ValueError(f"this run has no held-out part called {part!r}")
        found = [
            judge(side.scorers[side.pick(using)], part, cutoffs)[0]
            for side, judge in zip(sides, self.judges, strict=True)
        ]
        return dict(by_domain([side.problem.name for side in sides], found))

    def _filter(
        self, items: Ids | None, exclude: Ids | None
    ) -> tuple[list[Tensor | None], list[str]]:
        """For each domain, a mask of the items that may be listed; and the ids that none has."""
        sides = self.served.sides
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
    ) -> Recommendations:
        """The best items that each user has not had, in any split. With no users, for everyone.

        A user with no training history gets popular items, with "popularity" as their source.

        Args:
            items: rank only these. Unknown ids, here and in `exclude`, go to `unknown_items`.
            exclude: never list these.
            domain: whose items to recommend. By default, the one where each user is cold.
            using: "model", "walk", "blend" or "popularity". By default, what validated best.
        """
        _check_k(k)
        sides, (masks, unknown) = self.served.sides, self._filter(items, exclude)
        side = self.side(domain)
        asked = list(sides[side].problem.split.user_ids) if users is None else spelled(users)
        if sides[1:] and domain is None and users is not None and asked:
            places = [self.side(None, user) for user in asked]
            if len(set(places)) > 1:
                groups = [
                    [u for u, at in zip(asked, places, strict=True) if at == p] for p in (0, 1)
                ]
                lists = [serve(sides[p].routes(using), groups[p], k, masks[p]) for p in (0, 1)]
                return Recommendations.interleaved(lists, places).skipping(unknown)
            side = places[0]
        return serve(sides[side].routes(using), asked, k, masks[side]).skipping(unknown)

    def recommend_new(
        self,
        items: Ids,
        k: int = 10,
        *,
        among: Ids | None = None,
        exclude: Ids | None = None,
        domain: str | None = None,
        using: str | None = None,
    ) -> Recommendations:
        """For someone new, from a list of their items and with no retraining.

        With two domains, the items are from one and the result is from the other. With no known
        items, the result is popular items. `among` is `recommend`'s `items`.
        """
        _check_k(k)
        sides, (masks, unknown) = self.served.sides, self._filter(among, exclude)
        asked, sources = list(dict.fromkeys(spelled(items))), [s.item_numbers for s in sides[::-1]]
        found = [[numbers[item] for item in asked if item in numbers] for numbers in sources]
        side = self.side(domain)
        if domain is None and len(found[0]) > len(found[side]):
            side = 0
        unknown = [item for item in asked if item not in sources[side]] + unknown
        return sides[side].for_basket("new", found[side], k, using, masks[side]).skipping(unknown)

    def _item(self, item: Id, preferred: int) -> tuple[int, int]:
        """An item's domain, the preferred one if both have the id, and its number there."""
        sides, name = self.served.sides, spelled([item])[0]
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
        found = self.served.sides[side].similar(number, k, using, masks[side], is_own=side == home)
        return found.skipping(unknown)

    def explain(
        self, user: Id, item: Id, *, domain: str | None = None, using: str | None = None
    ) -> list[Reason]:
        """The user's items that speak for an item, each with its share, largest first.

        The shares add to 1. The list is empty if nothing in the history speaks for the item.
        """
        place, number = self._item(item, preferred := self.side(domain, spelled([user])[0]))
        if domain is not None and place != preferred:
            raise ValueError(f"{domain} has no item {item!r}")
        side = self.served.sides[place]
        had, shares = side.shares(self._number(user, place), number, using)
        ids, order = side.problem.source.item_ids, shares.argsort(descending=True, stable=True)
        pairs = zip(had[order].tolist(), shares[order].tolist(), strict=True)
        return [Reason(ids[each], share) for each, share in pairs if share > 0]

    @naming_keywords()
    def update(
        self,
        events: Any,
        out: str | os.PathLike[str] | None = None,
        *,
        domain: str | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> "Recommender":
        """A new run that has learned these events too, with any new users and items.

        It keeps this run's choices and its metrics. This one is left as it is.

        Args:
            events: anything that `fit` reads. For two domains, one source or a tuple of both.
            out: a folder for the new run. With `overwrite`, it may be this run's.
            domain: whose events they are. By default, the domain that knows more of their items.
            options: for reading them, where they differ from the run's own.
        """
        from disen_ops.serving.updating import updated

        if overwrite and out is None:
            raise RunError("--overwrite needs a folder: --out")
        folder = None if out is None else RunFolder(out)
        if folder:
            folder.require_free(overwrite=overwrite)
        with torch.inference_mode(False), contextlib.ExitStack() as stack:
            if is_there := folder and folder.path.exists():  # else bad events leave no folder
                stack.enter_context(folder.locked())
                self._require_latest(folder)
            run = updated(self, events, domain, options)
            if folder:
                if not is_there:
                    stack.enter_context(folder.locked())
                run._write(folder, overwrite=overwrite)
                run.path = folder.path.absolute()
        return run

    def _require_latest(self, folder: RunFolder) -> None:
        """Else an update in place would drop one that was made meanwhile."""
        if self.path and self.path.resolve() == folder.path.resolve():
            with folder.opened() as files:
                stored = files.has("metrics.json") and run_folder.read_json(files, "metrics.json")
                if stored and json.dumps(stored) != json.dumps(self.metrics):
                    raise RunError(
                        f"{folder.path} has changed since this run was loaded; load it again"
                    )

    def succeeded_by(self, served: Learned, model: Model, metrics: dict[str, Any]) -> Self:
        """This run, serving something that has learned more."""
        return dataclasses.replace(
            self,
            metrics=metrics,
            served=served,
            _model=model,
            _measured_tables=self._measured_tables or self.tables,
            path=None,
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
        if (number := self.served.sides[side].audience.numbers.get(spelled([user])[0])) is None:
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

    @naming_keywords()
    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes a folder that `load` and the command line can use by itself."""
        if isinstance(self._model, Model):  # it may have been edited
            old, selection = self.served, self.metrics.get("selection")
            self.served = Learned.of(
                old.data, self._model, selection, self.name, self.device, old.neighbours
            )
            vars(self).pop("measured", None)
        with (folder := RunFolder(path)).locked():
            self._write(folder, overwrite=overwrite)

    def _write(self, folder: RunFolder, *, overwrite: bool) -> None:
        folder.require_free(overwrite=overwrite)
        if is_same := self._has_checkpoint_in(folder):
            folder.carry(CHECKPOINT)
        folder.stage_setting(self.description, self._data)
        self.stage_result(folder)
        folder.commit()
        if not is_same:
            folder.drop_successor()

    def _has_checkpoint_in(self, folder: RunFolder) -> bool:
        if self.metrics.get("learned", {}).get("updates"):  # resuming would forget their events
            return False
        with folder.opened() as files, contextlib.suppress(RunError):
            return run_folder.read_tensors(files, CHECKPOINT)[1] == self.history
        return False

    def stage_result(self, folder: RunFolder) -> None:
        state = self._model.state_dict() if isinstance(self._model, Model) else self._model
        folder.stage_history("model.safetensors", state, self.history)
        folder.stage_tables("embeddings", self.tables)
        folder.stage_neighbours(self.served.neighbours)
        if self._measured_tables:
            folder.stage_tables("measured", self._measured_tables)
        if self.served.data is not self._data:
            folder.stage_data("learned", self.served.data)
        folder.stage_json("metrics.json", self.metrics)


def _built_data(data: Data | StoredData, description: dict[str, Any]) -> Data:
    if not isinstance(data, StoredData):
        return data
    if (built := data.built()).summary()["fingerprint"] != description["data"]["fingerprint"]:
        raise RunError(f"the data in {data.path.parent} is not what the run was trained on")
    return built


def _built_model(
    kind: type[Model] | None,
    about: dict[str, Any],
    data: Data,
    state: dict[str, Tensor],
    device: torch.device,
) -> Model:
    from disen_ops.training.plan import required
    from disen_ops.training.trainer import built

    kind = required(kind, about)
    model = built(kind, data, kind.config_class(**about["config"]), about["seed"], device).eval()
    model.load_state_dict(state)
    return model


def _check_k(k: int) -> None:
    if not hasattr(k, "__index__") or k < 1:
        raise ValueError(f"k must be a whole number, 1 or more, not {k!r}")
