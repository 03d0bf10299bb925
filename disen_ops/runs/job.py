"""Trains a plan to its end, with checkpoints, alone or as one of torchrun's ranks."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from disen_ops import backends
from disen_ops.common.errors import Option, RunError
from disen_ops.common.team import ALONE, Team
from disen_ops.data.problem import Data, team_of
from disen_ops.runs import saving, shards
from disen_ops.runs.run_folder import (
    CHECKPOINT,
    Bystander,
    RunFolder,
    read_data,
    read_description,
    read_history,
)
from disen_ops.runs.store import Snapshot
from disen_ops.training.building import built
from disen_ops.training.finishing import finish
from disen_ops.training.layout import require_same_items
from disen_ops.training.plan import Plan, Request, difference, planned
from disen_ops.training.resources import job_bytes, require_memory
from disen_ops.training.run import AnyRun, Record, Run, all_scorers
from disen_ops.training.trainer import Trainer

_SMALL_BYTES, _MOST_SECONDS_LOST = 2**23, 5.0

Callback = Callable[[Record], object]
"""Called with each epoch's record. If it has the methods, also `start(description, epochs_done,
steps_per_epoch)` before the first, and `step()` after each step."""


class Job:
    """A run in a folder changes there only while it is unfinished. One that replaces a run, or
    extends a finished one, trains in the folder's successor and takes its place when complete."""

    def __init__(self, out: RunFolder | None, device: torch.device, team: Team = ALONE) -> None:
        self.out, self.device, self.team, self.is_first = out, device, team, team.rank == 0
        self.folder: RunFolder | None = None
        """Where this process writes."""

    @contextlib.contextmanager
    def started(self, request: Request, *, resume: bool, overwrite: bool) -> Iterator[None]:
        out = self.out
        if resume and out is None:
            raise RunError("resuming needs the run's folder: ", Option("out"))
        if overwrite and out is None:
            raise RunError(Option("overwrite", True), " needs a folder: ", Option("out"))
        if out and self.is_first:
            out.require_free(overwrite=overwrite or resume)
        runs = [each for each in (out.successor, out) if each.manifest()] if out else []
        if overwrite:  # a finished run is then the one to be replaced
            runs = [run for run in runs if run is not out or "metrics.json" not in run.manifest()]
        origin, stored = runs[0] if runs and resume else None, {}
        if origin:
            stored = origin.read(read_description)
        stored_data = functools.partial(origin.read, _split_data) if origin else None
        self.plan = plan = planned(request, {} if overwrite else stored, stored_data)
        if stored and (why := difference(stored, plan)):
            if not overwrite:
                raise RunError(f"cannot resume: {why}")
            origin, stored = None, {}
        if origin and runs[1:] and not overwrite:
            _require_extension(origin, runs[1].snapshot(), plan)
        require_memory(job_bytes(plan.model, plan.config, plan.data), self.device)

        with contextlib.ExitStack() as stack:
            self._choose_backends(stack, stored.get("backends", {}))
            self.trainer = _trainer(plan)
            _ = self.trainer.batches  # refuses data with nothing to rank, before a folder is made
            if out and self.is_first:
                stack.enter_context(out.locked())
                out.require_free(overwrite=overwrite or resume)
            if origin:
                self._restore(origin, stored)
            self.team.require_agreement(
                settings=plan.description["config"],
                checkpoint=[record["loss"] for record in self.trainer.history],
            )
            if out and self.is_first:
                present, is_own = out.manifest(), origin is out
                in_place = not present or (is_own and "metrics.json" not in present)
                self.folder = out if in_place else out.successor
            if self._writer:
                self._writer.stage_setting(plan.description, plan.data)
            yield

    @property
    def _writer(self) -> RunFolder | None:
        """For the files that all ranks have a part in."""
        is_shared = not team_of(self.plan.data).is_alone
        return self.folder or (Bystander(self.out.path) if self.out and is_shared else None)

    def _choose_backends(self, stack: contextlib.ExitStack, recorded: dict[str, Any]) -> None:
        """A choice holds on every device, so only those are forced that would now be others."""
        present = backends.choices(self.device)
        then = recorded.get(self.device.type, {})
        changed = {op: backend for op, backend in then.items() if present.get(op) != backend}
        try:
            stack.enter_context(backends.using(changed, self.device))
        except ValueError as error:
            warnings.warn(f"the run goes on with other bits; {error}", RuntimeWarning, stacklevel=1)
        self.plan.description["backends"] = {self.device.type: backends.choices(self.device)}

    def _restore(self, origin: RunFolder, stored: dict[str, Any]) -> None:
        trainer, epochs = self.trainer, self.plan.config.epochs
        run = origin.snapshot()
        if run.has(CHECKPOINT):
            rows = trainer.layout.rows_of(trainer.names_in_state()) if trainer.layout else {}
            trainer.restore(*shards.read(run, {key: places for key, (places, _) in rows.items()}))
        elif run.has("model.safetensors") and read_history(run, "model.safetensors"):
            raise RunError(f"{run.path} has a trained model but no checkpoint to continue from")
        if (done := len(trainer.history)) > epochs:
            raise RunError(f"{origin.path} has already trained {done} epochs")
        if done < epochs != stored["config"]["epochs"] and trainer.is_stuck:
            raise RunError(
                f"{origin.path} stopped after epoch {done}, as validation was best at epoch"
                f" {trainer.best_epoch}; more epochs need a higher patience too"
            )

    def train(self, callback: Callback | None, kind: type[AnyRun]) -> tuple[AnyRun, int, int]:
        """The run at its best epoch, which epoch that was, and the steps up to it."""
        plan, trainer = self.plan, self.trainer
        del self.trainer  # so that Adam's state ends with this call
        steps = len(trainer.batches)
        if start := getattr(callback, "start", None):
            start(plan.description, len(trainer.history), steps)
        if trainer.finished:
            self._stage_checkpoint(trainer)
        saved_at = time.monotonic()
        while not trainer.finished:
            record = trainer.run_epoch(getattr(callback, "step", lambda: None))
            if self._is_due(trainer, time.monotonic() - saved_at + record["seconds"]):
                self._stage_checkpoint(trainer)
                if self.folder:
                    self.folder.commit()
                saved_at = time.monotonic()
            if callback:
                callback(record)
        trainer.keep_best()
        model, data = trainer.model.eval(), plan.data
        scorers = all_scorers(data, model, None, self.device)
        run = kind(plan.description, trainer.history, {}, data, scorers, model, data, plan.model)
        return run, trainer.best_epoch, trainer.best_epoch * steps

    def _is_due(self, trainer: Trainer, seconds_at_risk: float) -> bool:
        """Whether to save now. A large model waits while a kill would still cost little."""
        is_small = sum(parameter.nbytes for parameter in trainer.parameters) < _SMALL_BYTES
        is_due = is_small or trainer.finished or seconds_at_risk > _MOST_SECONDS_LOST
        return self.team.any(is_due)

    def _stage_checkpoint(self, trainer: Trainer) -> None:
        if self.out and trainer.layout:
            rows = trainer.layout.rows_of(trainer.names_in_state())
            shards.stage(self.folder, trainer.state(), trainer.history, rows)
        elif self.folder:
            self.folder.stage_history(CHECKPOINT, trainer.state(), trainer.history)

    def finish(self, run: Run, best_epoch: int, steps: int) -> None:
        """Ends the run, and makes it the folder's."""
        finish(run, best_epoch, steps, **self.plan.description["ending"])
        if self._writer:
            saving.stage_result(run, self._writer)
        if self.folder and self.out:
            self.folder.commit()
            if self.folder is not self.out:
                self.out.adopt_successor()
            saving.remember(run, self.out.snapshot())


def _trainer(plan: Plan) -> Trainer:
    model = built(plan.model, plan.data, plan.config, plan.seed, plan.device)
    trainer = Trainer(model, plan.data, plan.config, plan.seed)
    if trainer.layout:
        require_same_items(model)
    return trainer


def _split_data(run: Snapshot) -> Data:
    return read_data(run, "data").built()


def _require_extension(successor: RunFolder, run: Snapshot, plan: Plan) -> None:
    """A successor takes the run's place unasked only if that loses nothing, such as an update."""
    if difference(read_description(run), plan) or not run.has(CHECKPOINT):
        raise RunError(
            f"{successor.path} is an unfinished replacement for this run; finish it with both ",
            Option("overwrite", True),
            " and ",
            Option("resume", True),
            ", or else delete it",
        )
