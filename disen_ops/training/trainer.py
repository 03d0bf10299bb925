"""The training loop: Adam, early stopping on validation, and exact resumption."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from disen_ops import functional
from disen_ops.common import ranks
from disen_ops.common.adam import MOMENTS, Adam
from disen_ops.data.batches import Batches
from disen_ops.data.problem import Data, graphs_of, problems_of
from disen_ops.evaluation.protocols import Validation, held_out_parts
from disen_ops.graph import Graph
from disen_ops.models.base import Model, tables_of
from disen_ops.models.config import Config
from disen_ops.randomness import Stream
from disen_ops.training.checkpoints import best_state, flattened, grouped
from disen_ops.training.layout import Layout
from disen_ops.training.replay import Replay
from disen_ops.training.run import Record


class Diverged(FloatingPointError):
    """The loss or the parameters stopped being finite."""


class Trainer:
    """Trains a model epoch by epoch. Each epoch has its own seed, so `state` is all there is."""

    def __init__(self, model: Model, data: Data, config: Config, seed: int) -> None:
        self.model, self.data, self.config, self.seed = model, data, config, seed
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        if not self.parameters:
            raise ValueError(f"{type(model).__name__} has no parameter to train")
        self.device = self.parameters[0].device
        self.layout = Layout.of(model, data)
        """Under torchrun, where `data` is a rank's share."""
        if self.layout:
            self.layout.agree(model)
        self.optimizer = Adam(
            model.parameter_groups() if isinstance(model, Model) else [{"params": self.parameters}],
            lr=config.learning_rate,
            betas=(config.first_moment_decay, config.second_moment_decay),
            weight_decay=config.weight_decay,
        )
        self.averages = [p.detach().clone() for p in self.parameters if config.averaging]
        self.stream = Stream(self.device, own=getattr(model, "contained", False))
        self.history: list[Record] = []
        self.best: dict[str, Tensor] = {}

    @functools.cached_property
    def batches(self) -> Batches:
        graphs = (g.to(self.device) if isinstance(g, Graph) else g for g in graphs_of(self.data))
        with self.stream.seeded(self.seed, 0, 1):
            batches = self.model.batches(*graphs)
        if isinstance(batches, Iterator) or not hasattr(batches, "__len__") or not len(batches):
            raise ValueError(
                f"{type(self.model).__name__}.batches must return something that has a length above"
                " 0 and can be iterated anew in each epoch"
            )
        return batches

    @functools.cached_property
    def validation(self) -> Validation | None:
        """None if the data has no such part."""
        problems = problems_of(self.data, self.device)
        has_valid = "valid" in held_out_parts(problems)
        return Validation(problems, self.seed, self.config.validation_users) if has_valid else None

    @functools.cached_property
    def _replay(self) -> Replay | None:
        is_possible = self.device.type == "cuda" and self.stream.generators and not self.layout
        return Replay(self.stream.generators["cuda"]) if is_possible else None

    @property
    def best_epoch(self) -> int:
        """The first with the highest score; the last where nothing is to be chosen."""
        if not self.history or not self.config.patience or "score" not in self.history[0]:
            return len(self.history)
        return int(max(self.history, key=lambda record: record["score"])["epoch"])

    @property
    def is_stuck(self) -> bool:
        config, mark, idle = self.config, -math.inf, 0
        for score in (record["score"] for record in self.history if "score" in record):
            is_gain = score > mark * (1 + config.least_gain)
            mark, idle = (score, 0) if is_gain else (mark, idle + 1)
        return 0 < config.patience <= idle and idle * len(self.batches) >= config.patience_steps

    @property
    def finished(self) -> bool:
        return self.is_stuck or len(self.history) >= self.config.epochs

    @property
    def _has_just_fallen(self) -> bool:
        """Whether the rate's fall ended in the last epoch, as it does when a default run ends.

        Adam starts anew there, so that such a run's checkpoint needs none of its state.
        """
        return 0 < len(self.history) == math.ceil(self.config.falling_steps / len(self.batches))

    def step(self, batch: tuple[Any, ...]) -> dict[str, Tensor]:
        return self._replay(self._step, batch) if self._replay else self._step(batch)

    def _step(self, batch: tuple[Any, ...]) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        is_cast = self.config.precision == "bf16"
        with (
            ranks.together(self.layout is not None),
            torch.autocast(self.device.type, torch.bfloat16, is_cast, cache_enabled=False),
        ):
            found = self.model(*batch)
        terms = {"loss": found} if isinstance(found, Tensor) else found
        losses = torch.stack([term.float() for term in terms.values()])
        losses.sum().backward()
        losses = losses.detach()
        if self.layout:
            self.layout.average(self.model, losses)
        self.optimizer.step()
        with torch.no_grad():
            getattr(self.model, "after_step", tuple)()
        return dict(zip(terms, losses, strict=True))

    def _learn(
        self,
        batches: Iterable[tuple[Any, ...]],
        done: int,
        on_step: Callable[[], None] = lambda: None,
        rate: float = 1.0,
    ) -> dict[str, Tensor]:
        """Takes a step on each batch, after `done` earlier ones. Returns the terms' sums."""
        sums: dict[str, Tensor] = {}
        self.model.train()
        for number, batch in enumerate(batches, done + 1):
            self.optimizer.scale_rates(rate * self.config.rate_share(number - 1))
            with torch.enable_grad():
                sums = {name: term + sums.get(name, 0) for name, term in self.step(batch).items()}
            if not functional.runs_ahead(self.parameters[0]):
                self._require_finite(sums)
            decay = min(self.config.averaging, number / (number + 9))  # forgets the start
            for average, parameter in zip(self.averages, self.parameters, strict=False):
                average.lerp_(parameter.detach(), 1 - decay)
            on_step()
        self._require_finite(sums | {"parameters": sum(p.detach().sum() for p in self.parameters)})
        self.model.eval()
        return sums

    def train_for(self, steps: int, rate: float = 1.0) -> None:
        """Trains at a share of the rate, with no validation. The model gets any averages."""
        epochs = itertools.chain.from_iterable(itertools.repeat(self.batches))
        with self.stream.seeded(self.seed, 0, 2):
            self._learn(itertools.islice(epochs, steps), 0, rate=rate)
        for average, parameter in zip(self.averages, self.parameters, strict=False):
            parameter.detach().copy_(average)

    def run_epoch(self, on_step: Callable[[], None] = lambda: None) -> Record:
        epoch, start, steps = len(self.history) + 1, time.perf_counter(), len(self.batches)
        model, validation = self.model, self.validation
        with self.stream.seeded(self.seed, epoch):
            sums = self._learn(self.batches, (epoch - 1) * steps, on_step)
            with torch.no_grad(), self._averaged():
                loss = {name: total.item() / steps for name, total in sums.items()}
                figures = _plain(model.diagnostics(self.batches))
                valid = validation(tables_of(model)) if validation else {}
                self.history.append(record := {"epoch": epoch, "loss": loss, **valid, **figures})
                if self.best_epoch == epoch:
                    self.best = {name: value.clone() for name, value in model.state_dict().items()}
        if self._has_just_fallen:
            self.optimizer.restart()
        record["seconds"] = time.perf_counter() - start
        return record

    @contextlib.contextmanager
    def _averaged(self) -> Iterator[None]:
        """Puts the averages in the parameters' place for a while."""
        pairs = [
            (p, p.data, average) for p, average in zip(self.parameters, self.averages, strict=False)
        ]
        for parameter, _, average in pairs:
            parameter.data = average
        try:
            yield
        finally:
            for parameter, own, _ in pairs:
                parameter.data = own

    def _require_finite(self, values: dict[str, Any]) -> None:
        if broken := [name for name, value in values.items() if not math.isfinite(value.item())]:
            raise Diverged(
                f"training stopped in epoch {len(self.history) + 1}: {', '.join(broken)} became"
                " non-finite"
            )

    def keep_best(self) -> None:
        if self.best:
            self.model.load_state_dict(self.best)
        self.model.eval()
        if validation := self.validation:
            with torch.no_grad():
                self.model.calibrate(lambda: validation(tables_of(self.model))["score"])

    def state(self) -> dict[str, Tensor]:
        """With `history`, what `restore` needs."""
        groups = {"model": self.model.state_dict()}
        if self.averages or self.best_epoch < len(self.history):  # else the model is the best
            groups["best"] = self.best
        groups["average"] = {str(i): average for i, average in enumerate(self.averages)}
        if not self._has_just_fallen:
            groups |= {f"adam{i}": s for i, s in self.optimizer.state.items()}
        return flattened(groups)

    def names_in_state(self) -> dict[str, str]:
        """For the keys of `state`, the parameter that each is shaped like."""
        names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        found = {f"{group}/{name}": name for group in ("model", "best") for name in names.values()}
        found |= {f"average/{i}": names[p] for i, p in enumerate(self.parameters)}
        for i, p in enumerate(self.optimizer.parameters):
            found |= {f"adam{i}/{moment}": names[p] for moment in MOMENTS}
        return found

    def restore(self, state: dict[str, Tensor], history: list[Record]) -> None:
        groups = grouped(state)
        self.history, self.best = history, best_state(state)
        for i, average in enumerate(self.averages):
            average.copy_(groups["average"][str(i)])
        self.model.load_state_dict(groups["model"])
        adam = {int(group[4:]): part for group, part in groups.items() if group.startswith("adam")}
        self.optimizer.restore(adam)


def _plain(figures: Any) -> Any:
    return (
        {n: _plain(v) for n, v in figures.items()} if isinstance(figures, dict) else float(figures)
    )
