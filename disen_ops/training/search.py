"""A search over a model's few settings that matter, on validation alone, within a time budget."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from disen_ops.models import Config
from disen_ops.models.base import tables_of
from disen_ops.training.building import built
from disen_ops.training.plan import Plan, Request, planned
from disen_ops.training.resources import job_bytes, memory_for_one
from disen_ops.training.trainer import Diverged, Trainer


class Trial(NamedTuple):
    settings: dict[str, Any]
    score: float
    seconds: float


def search(request: Request, seconds: float, tell: Callable[[Trial], object]) -> list[Trial]:
    """The trials that reached a score, best first. The first to run has the default settings."""
    try:
        import optuna
    except ImportError:
        raise ValueError('tuning needs Optuna: pip install -e ".[tune]"') from None
    if not 0 < seconds < math.inf:
        raise ValueError(f"the time must be a number of seconds above 0, not {seconds}")
    deadline, plan = time.monotonic() + seconds, planned(request, {})
    fixed = {*request.settings, *(request.config if isinstance(request.config, dict) else ())}
    space = {
        n: s for n, s in plan.config.SEARCH.items() if n not in fixed and plan.config.applies(n)
    }
    if not space:
        raise ValueError("every setting that would be searched has been given")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=plan.seed % 2**32, n_startup_trials=4),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2),
    )
    trials: list[Trial] = []
    while time.monotonic() < deadline:
        trial, start = study.ask(), time.monotonic()
        settings = {name: getattr(plan.config, name) for name in space}
        for name, values in space.items() if trial.number else ():
            if isinstance(values, list):
                settings[name] = trial.suggest_categorical(name, values)
            else:
                factor = trial.suggest_float(name, *values, log=True)
                settings[name] = float(f"{factor * settings[name]:.2g}")  # as it will be typed
        score = _score(plan, dataclasses.replace(plan.config, **settings), trial, deadline)
        study.tell(trial, score or 0.0)
        if score is not None:
            trials.append(Trial(settings, score, time.monotonic() - start))
            tell(trials[-1])
    if not trials:
        raise ValueError(f"no trial finished an epoch in {seconds:g} seconds; allow more")
    return sorted(trials, key=lambda trial: -trial.score)


def _score(plan: Plan, config: Config, trial: Any, deadline: float) -> float | None:
    if job_bytes(plan.model, config, plan.data) > memory_for_one(plan.device):
        return None
    model = built(plan.model, plan.data, config, plan.seed, plan.device)
    trainer = Trainer(model, plan.data, config, plan.seed)
    if not trainer.validation:
        raise ValueError("tuning needs a validation part, and this data has none")
    while not (trainer.finished or trial.should_prune() or time.monotonic() > deadline):
        try:
            record = trainer.run_epoch()
        except Diverged:
            break
        trial.report(record["score"], record["epoch"])
    if not trainer.history:
        return None
    trainer.keep_best()
    return float(trainer.validation(tables_of(model))["score"])
