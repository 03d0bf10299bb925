"""A whole run, from its folder and into one."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from disen_ops.common.errors import Option, RunError
from disen_ops.common.team import Team
from disen_ops.data.growing import pooled
from disen_ops.data.problem import Data
from disen_ops.runs import migrations, run_folder, shards
from disen_ops.runs.run_folder import CHECKPOINT, RunFolder
from disen_ops.runs.store import Snapshot
from disen_ops.runs.stored_data import StoredData
from disen_ops.training.building import stored_class
from disen_ops.training.checkpoints import best_state
from disen_ops.training.run import AnyRun, Run, all_scorers, restored


def read(
    kind: type[AnyRun],
    folder: RunFolder,
    model: Any,
    device: torch.device,
    serving: Team | None = None,
) -> AnyRun:
    """`model` is the class of a model of one's own, or None.

    For a team that is only `serving` lists, each member reads just what its own users' need.
    """

    def reader(files: Snapshot) -> AnyRun:
        try:
            if serving and "embeddings.safetensors" in files.manifest:  # else it needs the model
                return _read_to_serve(kind, files, model, device, serving)
            return _read(kind, files, model, device)
        except (KeyError, TypeError, RuntimeError) as error:
            cause = f"the files in {folder.path} do not fit together: {error!r:.200}"
            raise RunError(cause) from error

    if serving is None or serving.is_alone:
        return folder.read(reader)
    files = folder.snapshot()  # ranks cannot each start again when a writer overtakes them
    serving.require_agreement(run=files.manifest)
    return reader(files)


def _read(kind: type[AnyRun], files: Snapshot, model: Any, device: torch.device) -> AnyRun:
    description, metrics = run_folder.read_description(files), {}
    if "metrics.json" in files.manifest:
        metrics = migrations.upgraded_metrics(
            run_folder.read_json(files, "metrics.json"), description
        )
        state, history = run_folder.read_tensors(files, "model.safetensors")
    elif CHECKPOINT in files.manifest:
        checkpoint, history = shards.read(files)
        state = best_state(checkpoint)
    else:
        cause = f"{files.path} stopped before its first epoch ended"
        raise RunError(f"{cause}; continue it with ", Option("resume", True))

    stored = run_folder.read_data(files, "data")
    data: Data | Callable[[], Data] = functools.partial(_split_data, stored, description)
    if "learned.json" in files.manifest:
        learned = run_folder.read_data(files, "learned").built()
    elif parts := _learned_parts(metrics):
        learned = pooled(stored.built(), parts)
    else:
        learned = data = _split_data(stored, description)
    model_class = stored_class(description, model)
    source = run_folder.read_tables(files, "embeddings", device, learned)
    neighbours = run_folder.read_neighbours(files, learned)
    scorers = all_scorers(
        learned,
        source or restored(state, model_class, description, learned, device),
        metrics.get("selection"),
        device,
        neighbours,
    )
    measured = run_folder.read_tables(files, "measured", device, learned)
    run = kind(description, history, metrics, learned, scorers, state, data, model_class, measured)
    remember(run, files)
    return run


def _read_to_serve(
    kind: type[AnyRun], files: Snapshot, model: Any, device: torch.device, team: Team
) -> AnyRun:
    description = run_folder.read_description(files)
    metrics = migrations.upgraded_metrics(run_folder.read_json(files, "metrics.json"), description)
    if "learned.json" in files.manifest:
        data = run_folder.read_share(files, "learned", team)
    else:
        data = pooled(run_folder.read_share(files, "data", team), _learned_parts(metrics))
    tables = run_folder.read_tables(files, "embeddings", device, data) or []
    neighbours = run_folder.read_neighbours(files, data)
    scorers = all_scorers(data, tables, metrics["selection"], device, neighbours)
    return kind(description, [], metrics, data, scorers, {}, data, stored_class(description, model))


def _learned_parts(metrics: dict[str, Any]) -> list[str]:
    record = metrics.get("learned", {})
    return [*record.get("before_test", ()), *record.get("after_test", ())]


def _split_data(stored: StoredData, description: dict[str, Any]) -> Data:
    data = stored.built()
    if data.summary()["fingerprint"] != description["data"]["fingerprint"]:
        raise RunError(f"the data in {stored.path.parent} is not what the run was trained on")
    return data


def origin(files: Snapshot) -> dict[Path, str | None]:
    return {files.path.resolve(): files.manifest.get("metrics.json")}


def remember(run: Run, files: Snapshot) -> None:
    """Notes that a folder holds this run."""
    run.path = files.path.absolute()
    run.origins = run.origins | origin(files)


def require_latest(run: Run, folder: RunFolder) -> None:
    """Else replacing the run in a folder would erase an update that was made there meanwhile."""
    present = folder.manifest().get("metrics.json")
    if present and run.origins.get(folder.path.resolve(), present) != present:
        raise RunError(f"{folder.path} has changed since this run was loaded; load it again")


def write(run: Run, folder: RunFolder, *, overwrite: bool) -> None:
    """Into a locked folder."""
    folder.require_free(overwrite=overwrite)
    if _has_checkpoint_in(run, folder):
        for name in shards.names_in(folder.manifest()):
            folder.carry(name)
    folder.stage_setting(run.description, run.data)
    stage_result(run, folder)
    folder.commit()


def _has_checkpoint_in(run: Run, folder: RunFolder) -> bool:
    if run.metrics.get("learned", {}).get("updates"):  # resuming would forget their events
        return False
    with contextlib.suppress(RunError):
        return run_folder.read_history(folder.snapshot(), CHECKPOINT) == run.history
    return False


def stage_result(run: Run, folder: RunFolder) -> None:
    """All that is not known before training."""
    folder.stage_history("model.safetensors", run.whole_state(), run.history)
    folder.stage_tables("embeddings", run.whole_tables(run.tables))
    folder.stage_neighbours(run.neighbours)
    if run.measured_tables:
        folder.stage_tables("measured", run.whole_tables(run.measured_tables))
    if run.metrics.get("learned", {}).get("updates"):  # else it follows from the data
        folder.stage_data("learned", run.learned)
    folder.stage_json("metrics.json", run.metrics)
