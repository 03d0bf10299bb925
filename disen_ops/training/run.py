"""A trained model with its data, its scorers and its figures."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from disen_ops.common.team import ALONE
from disen_ops.data.division import divided
from disen_ops.data.growing import pooled
from disen_ops.data.problem import Data, Problem, problems_of, team_of
from disen_ops.evaluation.comparison import judge_for
from disen_ops.evaluation.protocols import Judge
from disen_ops.graph.spread import Sliced, whole_of
from disen_ops.models import Embeddings, Model
from disen_ops.models.base import tables_of
from disen_ops.models.naming import short
from disen_ops.scoring.scorers import Neighbours, Scorers
from disen_ops.scoring.timed import scorers_of
from disen_ops.training.building import built, required
from disen_ops.training.layout import Layout

Record = dict[str, Any]
"""One epoch: `epoch`, `seconds`, `loss` by term, `valid`, `score`, and the model's diagnostics."""


def diagnostics(record: Record) -> dict[str, float]:
    """The model's own figures in a record, under names in plain words."""
    found: dict[str, float] = {}
    for name, value in record.items():
        if name not in ("epoch", "seconds", "loss", "valid", "score"):
            parts = value if isinstance(value, dict) else {"": value}
            found |= {f"{name} {n}".replace("_", " ").strip(): part for n, part in parts.items()}
    return found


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


def all_scorers(
    data: Data,
    source: Model | Sequence[Embeddings],
    selection: Sequence[dict[str, Any]] | None,
    device: torch.device,
    neighbours: Sequence[Neighbours | None] = (),
) -> list[Scorers]:
    """Each domain's, from a model or its tables. With no `selection`, the model is served."""
    problems = problems_of(data, device)
    tables = checked_tables(source, problems) if isinstance(source, Model) else source
    selection = selection or [{"domain": each.name, "serves": "model"} for each in problems]
    neighbours = neighbours or [None] * len(problems)
    return [scorers_of(*each) for each in zip(problems, tables, selection, neighbours, strict=True)]


@dataclasses.dataclass(eq=False, repr=False)
class Run:
    """What training leaves. Whatever serving does not need is built on first use."""

    description: dict[str, Any]
    """The model's name, config and seed, and what data it was trained on."""
    history: list[Record]
    """A record of each epoch."""
    metrics: dict[str, Any]
    """The content of metrics.json; empty for an unfinished run."""
    learned: Data
    """The data whose training part the served model has learned."""
    scorers: list[Scorers]
    model_or_state: Model | dict[str, Tensor]
    data_or_reader: Data | Callable[[], Data]
    model_class: type[Model] | None
    measured_tables: list[Embeddings] | None = None
    """Those that the test was read on, if more has been learned since."""
    path: Path | None = None
    """The folder that it was trained in or loaded from, if any."""
    origins: dict[Path, str | None] = dataclasses.field(default_factory=dict)
    """The folders that have held it or a run that it continues, and their state at that time."""

    @property
    def name(self) -> str:
        return short(self.description["model"])

    @property
    def device(self) -> torch.device:
        return self.problems[0].device

    @property
    def problems(self) -> list[Problem]:
        return [each.problem for each in self.scorers]

    @property
    def tables(self) -> list[Embeddings]:
        """Each domain's, as they are served."""
        return [each.tables for each in self.scorers]

    @property
    def neighbours(self) -> list[Neighbours]:
        return [each.stored for each in self.scorers if each.has_walk]

    @property
    def data(self) -> Data:
        """The data as it was split for training."""
        if callable(self.data_or_reader):
            self.data_or_reader = self.data_or_reader()
        return self.data_or_reader

    @property
    def model(self) -> Model:
        """The torch module that is served. A loaded run builds it on first use."""
        if not isinstance(self.model_or_state, Model):
            parts = self.model_class, self.description, self.learned, self.device
            self.model_or_state = restored(self.model_or_state, *parts)
        return self.model_or_state

    @functools.cached_property
    def measured(self) -> list[Scorers]:
        """What the test's figures came from, which has never learned the test's rows."""
        if self.measured_tables is None:
            return self.scorers
        data = pooled(self.data, self.metrics["learned"]["before_test"])
        return all_scorers(data, self.measured_tables, self.metrics["selection"], self.device)

    @functools.cached_property
    def judges(self) -> list[Judge]:
        return [judge_for(each, self.description["split_seed"]) for each in self.measured]

    def serve(self, data: Data, model: Model, tables: Sequence[Embeddings] = ()) -> None:
        """Puts a model that has learned `data` in this one's place. The choices stay.

        Its `tables` are computed, unless they are given.
        """
        self.learned, self.model_or_state = data, model
        self.scorers = all_scorers(data, tables or model, self.metrics["selection"], self.device)
        for derived in ("measured", "judges"):
            vars(self).pop(derived, None)

    def whole_state(self) -> dict[str, Sliced]:
        """The `state_dict` of the model; on a rank's share, that of the whole job's."""
        if not isinstance(model := self.model_or_state, Model):
            return dict(model)
        layout, state = Layout.of(model, self.learned), model.state_dict()
        return {name: layout.spread(name, held) if layout else held for name, held in state.items()}

    def whole_tables(self, tables: Sequence[Embeddings]) -> list[dict[str, Sliced]]:
        """The same for each domain's tables, by name."""
        found = []
        for each, problem in zip(tables, self.problems, strict=True):
            found.append({"users": problem.domain.axis.spread(each.users), "items": each.items})
            if each.decoded is not None:
                found[-1]["decoded"] = problem.source.axis.spread(each.decoded)
        return found

    def gather(self) -> None:
        """Turns each rank's share of a run into the whole of it."""

        def whole(tensors: dict[str, Sliced]) -> dict[str, Tensor]:
            return {name: whole_of(tensor).to(self.device) for name, tensor in tensors.items()}

        if team_of(self.learned).is_alone:
            return
        neighbours, self.model_or_state = self.neighbours, whole(self.whole_state())
        tables, measured = (
            [Embeddings(**whole(side)) for side in self.whole_tables(each)] if each else []
            for each in (self.tables, self.measured_tables)
        )
        self.measured_tables, has_learned_more = measured or None, self.learned is not self.data
        self.data_or_reader = divided(self.data, ALONE)
        self.learned = divided(self.learned, ALONE) if has_learned_more else self.data
        selection = self.metrics["selection"]
        self.scorers = all_scorers(self.learned, tables, selection, self.device, neighbours)


AnyRun = TypeVar("AnyRun", bound=Run)


def restored(
    state: dict[str, Tensor],
    kind: type[Model] | None,
    description: dict[str, Any],
    data: Data,
    device: torch.device,
) -> Model:
    kind = required(kind, description)
    config = kind.config_class(**description["config"])
    model = built(kind, data, config, description["seed"], device).eval()
    model.load_state_dict(state)
    return model
