"""`fit` and `load`."""

import contextlib
import dataclasses
import gc
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from disen_ops import sharding
from disen_ops.api import ranks, selection
from disen_ops.api.recommender import Recommender
from disen_ops.api.resources import checked_device, keeping_freed_memory, require_memory
from disen_ops.api.tasks import TASKS, Task
from disen_ops.data.loading import load_domains, load_split
from disen_ops.data.options import DataOptions
from disen_ops.data.split import CrossSplit, Split
from disen_ops.models.config import Config
from disen_ops.training.run_folder import RunError, RunFolder
from disen_ops.training.trainer import Record, Trainer, seeded

_DATA_OPTIONS = {field.name for field in dataclasses.fields(DataOptions)}


class Progress:
    """Hears how a run is going. This one ignores it."""

    def start(self, description: dict[str, Any], trainer: Trainer) -> None: ...
    def step(self) -> None: ...
    def epoch(self, record: Record) -> None: ...


def fit(
    data: Any,
    other: Any = None,
    *,
    model: str | None = None,
    out: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    seed: int | None = None,
    device: str = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    callback: Callable[[Record], None] | None = None,
    progress: Progress | None = None,
    rank: int | None = None,
    **settings: Any,
) -> Recommender:
    """Trains a model, keeps its best validation epoch, and compares it with the baselines.

    Args:
        data: a file, a folder of splits, a data set's name, a data frame or a scipy matrix.
        other: a second domain, for DisCo.
        model: "dccf", "disco" or "lightgcn". By default DCCF, or DisCo for two domains.
        out: a run folder, saved after each epoch.
        resume: continue the run in `out`, with its own settings. Only `epochs` may change.
        callback: called with each epoch's record.
        rank: this process's, within `ranks.joined`; it needs `out`. Only rank 0 returns.
        settings: fields of the model's config and of `DataOptions`.
    """
    folder = None if out is None else RunFolder(out)
    if resume and (folder is None or overwrite):
        raise RunError("resuming needs the run's folder, and cannot go with overwriting it")
    stored = folder.read_description() if folder and resume and folder.has("run.json") else {}
    if folder and not stored and not overwrite:
        folder.require_free()

    model = (
        model
        or stored.get("model")
        or ("disco" if other is not None or isinstance(data, CrossSplit) else "dccf")
    )
    if model not in TASKS or model != stored.get("model", model):
        raise ValueError(
            f"the model must be {stored.get('model') or ', '.join(TASKS)}, not {model!r}"
        )
    seed = stored.get("seed", 0) if seed is None else seed
    if not 0 <= seed < 2**63:
        raise ValueError(f"the seed must be from 0 to 2^63 - 1, not {seed}")
    options = DataOptions(
        **stored.get("data_options", {}) | {k: v for k, v in settings.items() if k in _DATA_OPTIONS}
    )
    config_class = TASKS[model].config_class
    if stored:
        stored["config"] = dataclasses.asdict(config_class.stored(stored["config"]))
    config = (
        config_class(**stored["config"]) if stored and not preset else config_class.preset(preset)
    )
    config = config.updated({k: v for k, v in settings.items() if k not in _DATA_OPTIONS})
    where = checked_device(device)

    split = _load(model, data, other, options, config, seed)
    description: dict[str, Any] = {
        "model": model,
        "config": dataclasses.asdict(config),
        "seed": seed,
        "data_options": options.changed(),
        "data": split.summary(),
    }
    if stored:
        _require_same_run(stored, description)
    sharing = 1 if rank is None or where.type != "cpu" else int(os.environ["LOCAL_WORLD_SIZE"])
    require_memory(sharing * TASKS[model].peak_bytes(split, config), where)
    trainer = Trainer(task := _build(description, split, where), config, seed)
    _ = task.samplers  # refuses data with nothing to rank, before a folder is touched

    with folder.locked() if folder and not rank else contextlib.nullcontext():
        if folder and stored:
            _restore(folder, trainer)
        if rank is not None:
            ranks.require_agreement(
                data=description["data"]["fingerprint"],
                settings=(model, config, seed),
                checkpoint=trainer.history,
            )
        folder = None if rank else folder
        if folder:
            folder.remove("metrics.json") if stored else folder.claim(overwrite=overwrite)
            folder.write_description(description)
            folder.write_data(split)
        (progress := progress or Progress()).start(description, trainer)
        if rank is None:
            _train(trainer, folder, progress, callback)
        else:
            ranks.keep_share(task)
            trainer.combine = sharding.average
            del split
            gc.collect()
            with sharding.split_ops():
                _train(trainer, folder, progress, callback)
            if folder is None:
                raise ranks.Finished
            state, split = task.model.state_dict(), folder.read_data()
            task = _build(description, split, where)
            task.model.load_state_dict(state)
        history, best_epoch = trainer.history, trainer.best_epoch
        del trainer  # and Adam's state with it
        recommender = Recommender(task, split, description, history, {})
        recommender.metrics = _compare(recommender) | {"best_epoch": best_epoch}
        if folder:
            recommender.write_result(folder)
    return recommender


def _train(
    trainer: Trainer,
    folder: RunFolder | None,
    progress: Progress,
    callback: Callable[[Record], None] | None,
) -> None:
    def after_step() -> None:
        bound_growth()
        progress.step()

    with keeping_freed_memory() as bound_growth:
        while not trainer.finished:
            record = trainer.run_epoch(after_step)
            if folder:
                folder.write_tensors("checkpoint.safetensors", trainer.state(), trainer.history)
                folder.write_log(trainer.history)
            progress.epoch(record)
            if callback:
                callback(record)
    trainer.keep_best()


def load(path: str | os.PathLike[str], *, device: str = "cpu") -> Recommender:
    """Opens a run folder. An unfinished run gives its best epoch so far."""
    folder = RunFolder(path)
    description = folder.read_description()
    if not (folder.has("metrics.json") or folder.has("checkpoint.safetensors")):
        raise RunError(
            f"{folder.path} stopped before its first epoch ended; continue it with --resume"
        )
    try:
        data = folder.read_data()
        if data.summary()["fingerprint"] != description["data"]["fingerprint"]:
            raise RunError(f"the data in {folder.path} is not what the run was trained on")
        task = _build(description, data, checked_device(device))
        if folder.has("metrics.json"):
            metrics, (state, history) = (
                folder.read_json("metrics.json"),
                folder.read_tensors("model.safetensors"),
            )
        else:
            metrics, (saved, history) = {}, folder.read_tensors("checkpoint.safetensors")
            state = Trainer.best_of(saved)
        task.model.load_state_dict(state)
    except (KeyError, TypeError, RuntimeError) as error:
        raise RunError(f"the files in {folder.path} do not fit together: {error!r:.200}") from None
    return Recommender(task, data, description, history, metrics)


def _load(
    model: str, data: Any, other: Any, options: DataOptions, config: Config, seed: int
) -> Split | CrossSplit:
    if model == "disco":
        return load_domains(data, other, options, seed)
    if other is not None or "cold_share" in options.changed():
        raise ValueError(f"{model} takes one domain; two are for disco")
    split = load_split(data, options, seed)
    return split.with_validation(seed) if config.patience and options.valid_share else split


def _build(description: Mapping[str, Any], data: Split | CrossSplit, device: torch.device) -> Task:
    kind, seed = TASKS[description["model"]], description["seed"]
    with seeded(device, seed, 0):
        return kind(data, kind.config_class.stored(description["config"]), seed, device)


def _restore(folder: RunFolder, trainer: Trainer) -> None:
    if folder.has("checkpoint.safetensors"):
        trainer.restore(*folder.read_tensors("checkpoint.safetensors"))
        if len(trainer.history) > trainer.schedule.epochs:
            raise RunError(f"{folder.path} has already trained {len(trainer.history)} epochs")
    elif folder.has("metrics.json") and folder.read_tensors("model.safetensors")[1]:
        raise RunError(f"{folder.path} has a trained model but no checkpoint to continue from")


def _require_same_run(stored: dict[str, Any], asked: dict[str, Any]) -> None:
    def essentials(run: dict[str, Any]) -> dict[str, Any]:
        fixed = {name: value for name, value in run["config"].items() if name != "epochs"}
        return fixed | {"seed": run["seed"], "the data's fingerprint": run["data"]["fingerprint"]}

    for name, value in essentials(asked).items():
        if (before := essentials(stored).get(name)) != value:
            raise RunError(f"cannot resume: {name} was {before}, and is now {value}")


@torch.no_grad()
def _compare(recommender: Recommender) -> dict[str, Any]:
    """The content of metrics.json. Test figures are read after every choice has been made."""
    task, results, selections = recommender.task, [], []
    parts = task.held_out_parts()
    for side, target in enumerate(task.targets):
        tuned = selection.tune(target, recommender.factors(side))
        scorers = selection.contenders(target, recommender.factors(side), tuned)
        judged = {name: {p: target.judge(s, p) for p in parts} for name, s in scorers.items()}
        valid = {
            name: by["valid"][0][target.criterion] for name, by in judged.items() if "valid" in by
        }
        personal = [name for name in ("model", "blend", "walk") if name in valid]
        selections.append(
            {
                "domain": target.name,
                "serves": max(personal, key=valid.__getitem__, default="model"),
                **tuned,
            }
        )
        results.append(judged)

    def section(name: str) -> dict[str, Any]:
        figures = {part: task.by_domain([r[name][part][0] for r in results]) for part in parts}
        if "test" in parts:
            figures["test_intervals"] = task.by_domain([r[name]["test"][1] for r in results])
        return figures

    sections = {name: section(name) for name in results[0] if all(name in r for r in results)}
    own, blend = sections.pop("model"), sections.pop("blend", None)
    return {
        **own,
        "baselines": sections,
        **({"blend": blend} if blend else {}),
        "selection": selections,
        "data": recommender.description["data"],
    }
