"""The training loop: Adam, early stopping on validation, and exact resumption."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

Record = dict[str, Any]
"""One epoch: `epoch`, `seconds`, `loss` by term, `valid`, `score`, and the task's own figures."""


class Diverged(FloatingPointError):
    """The loss or the parameters stopped being finite."""


class Schedule(Protocol):
    @property
    def learning_rate(self) -> float: ...
    @property
    def weight_decay(self) -> float: ...
    @property
    def averaging(self) -> float: ...
    @property
    def epochs(self) -> int: ...
    @property
    def patience(self) -> int: ...
    @property
    def patience_steps(self) -> int: ...
    @property
    def precision(self) -> str: ...


class Task(Protocol):
    @property
    def model(self) -> nn.Module:
        """Called on a batch, it returns the terms of the loss."""

    @property
    def steps_per_epoch(self) -> int: ...

    def batches(self) -> Iterator[tuple[Any, ...]]:
        """One epoch, drawn from torch's global generator."""

    def after_step(self) -> None: ...

    def validate(self) -> Record:
        """Figures for the log. `score`, if there is one, picks the best epoch: higher is better."""


@contextlib.contextmanager
def seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """Seeds torch's global generators for a while, and then puts the caller's back."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


class Trainer:
    """Trains a task epoch by epoch. Each epoch has its own seed, so `state` is all there is."""

    def __init__(self, task: Task, schedule: Schedule, seed: int) -> None:
        self.task, self.schedule, self.seed = task, schedule, seed
        self.parameters = [p for p in task.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(
            self.parameters, schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
        )
        self.averages = [p.detach().clone() for p in self.parameters if schedule.averaging]
        self.history: list[Record] = []
        self.best: dict[str, Tensor] = {}
        self.combine: Callable[[list[Tensor]], None] | None = None
        """Turns this process's losses and gradients into those of the whole job, in place."""

    @property
    def best_epoch(self) -> int:
        """The first with the highest score; the last where nothing is to be chosen."""
        if not self.history or not self.schedule.patience or "score" not in self.history[0]:
            return len(self.history)
        return int(max(self.history, key=lambda record: record["score"])["epoch"])

    @property
    def finished(self) -> bool:
        schedule, idle = self.schedule, len(self.history) - self.best_epoch
        is_stuck = (
            0 < schedule.patience <= idle
            and idle * self.task.steps_per_epoch >= schedule.patience_steps
        )
        return is_stuck or len(self.history) >= schedule.epochs

    def step(self, batch: tuple[Any, ...]) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        with self._precision():
            terms: dict[str, Tensor] = self.task.model(*batch)
        losses = torch.stack(list(terms.values()))
        losses.sum().backward()
        losses = losses.detach()
        if self.combine:
            self.combine([losses, *(p.grad for p in self.parameters if p.grad is not None)])
        self.optimizer.step()
        self.task.after_step()
        return dict(zip(terms, losses, strict=True))

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.schedule.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.parameters[0].device.type, torch.bfloat16)

    def run_epoch(self, on_step: Callable[[], None] = lambda: None) -> Record:
        epoch, start, steps = len(self.history) + 1, time.perf_counter(), self.task.steps_per_epoch
        model = self.task.model
        sums: dict[str, Tensor] = {}
        with seeded(self.parameters[0].device, self.seed, epoch), torch.enable_grad():
            model.train()
            for number, batch in enumerate(self.task.batches(), (epoch - 1) * steps + 1):
                sums = {name: term + sums.get(name, 0) for name, term in self.step(batch).items()}
                if self.parameters[0].is_cpu:  # elsewhere, reading a loss would stall the device
                    self._require_finite(epoch, sums)
                decay = min(self.schedule.averaging, number / (number + 9))  # forgets the start
                for average, parameter in zip(self.averages, self.parameters, strict=False):
                    average.lerp_(parameter.detach(), 1 - decay)
                on_step()
            self._require_finite(
                epoch, sums | {"parameters": sum(p.sum() for p in self.parameters)}
            )
            model.eval()
            with torch.no_grad(), self._averaged():
                loss = {name: total.item() / steps for name, total in sums.items()}
                record = {"epoch": epoch, "loss": loss, **self.task.validate()}
                self.history.append(record)
                if self.best_epoch == epoch:
                    self.best = {name: value.clone() for name, value in model.state_dict().items()}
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

    def _require_finite(self, epoch: int, values: dict[str, Any]) -> None:
        if broken := [name for name, value in values.items() if not math.isfinite(value.item())]:
            raise Diverged(
                f"training stopped in epoch {epoch}: {', '.join(broken)} became non-finite"
            )

    def keep_best(self) -> None:
        if self.best:
            self.task.model.load_state_dict(self.best)
        self.task.model.eval()

    def state(self) -> dict[str, Tensor]:
        """With `history`, what `restore` needs."""
        groups = {"model": self.task.model.state_dict()}
        groups |= {"best": self.best, "average": {str(i): a for i, a in enumerate(self.averages)}}
        groups |= {f"adam{i}": s for i, s in self.optimizer.state_dict()["state"].items()}
        return {f"{group}/{name}": t for group, part in groups.items() for name, t in part.items()}

    @staticmethod
    def best_of(state: dict[str, Tensor]) -> dict[str, Tensor]:
        return _grouped(state)["best"]

    def restore(self, state: dict[str, Tensor], history: list[Record]) -> None:
        groups = _grouped({key: tensor.clone() for key, tensor in state.items()})
        self.history, self.best = history, groups["best"]
        for i, average in enumerate(self.averages):
            average.copy_(groups["average"][str(i)])
        self.task.model.load_state_dict(groups["model"])
        adam = {int(group[4:]): part for group, part in groups.items() if group.startswith("adam")}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": adam})


def _grouped(state: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in state.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    return groups
