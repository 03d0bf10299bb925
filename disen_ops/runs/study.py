"""A study's folder: an ordinary run for each variant and seed, with what was measured of it."""

import contextlib
import dataclasses
import gc
import hashlib
import json
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from disen_ops.common import files
from disen_ops.common.errors import Option, UsageError
from disen_ops.data.loading import load_data
from disen_ops.data.options import DataOptions
from disen_ops.data.problem import problems_of
from disen_ops.evaluation import breakdown
from disen_ops.evaluation.paired import Trial, summarised
from disen_ops.evaluation.protocols import held_out_parts
from disen_ops.runs.job import Callback
from disen_ops.runs.store import reading
from disen_ops.training.plan import checked_seed
from disen_ops.training.resources import PeakMemory
from disen_ops.training.run import Run
from disen_ops.training.variants import Variant

Watch = Callable[[str], contextlib.AbstractContextManager[Callback | None]]
"""From a trial's title, a context to train it in, which may give a callback for `fit`."""


class Study:
    """Trials are stored under a digest of all that decides them, so that a study that is continued
    or extended finds its own, and no other's."""

    def __init__(
        self,
        sources: tuple[Any, Any],
        options: DataOptions,
        variants: list[Variant],
        seeds: int,
        split_seed: int,
        refit: bool | None,
    ) -> None:
        if not hasattr(seeds, "__index__") or seeds < 1:
            raise UsageError(Option("seeds"), f" takes a whole number, 1 or more, not {seeds!r}")
        if len(counts := {variant.model.domain_count for variant in variants}) > 1:
            raise ValueError("a study's models must all take the same number of domains")
        if not options.valid_share and any(variant.config.patience for variant in variants):
            raise ValueError("with no share for validation, a study needs the setting patience=0")
        self.variants, self.seeds, self.refit = variants, range(operator.index(seeds)), refit
        self.split_seed = checked_seed(split_seed)
        self.data = load_data(*sources, options, self.split_seed, domains=counts.pop())
        self.about = self.data.summary()
        if not (parts := held_out_parts(problems_of(self.data, torch.device("cpu")))):
            raise ValueError("a study needs held-out rows, and this data has none")
        self.part = parts[0]

    def places(self, variant: Variant) -> list[str]:
        """Within the study's folder, the variant's run for each seed."""
        config, data = dataclasses.asdict(variant.config), self.about["fingerprint"]
        decisive = variant.described(), config, data, self.split_seed, self.refit
        digest = hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()
        return [f"runs/{digest[:12]}-seed{seed}" for seed in self.seeds]

    def complete(
        self, folder: Path, fit: Callable[..., Run], device: torch.device, watch: Watch | None
    ) -> dict[str, Any]:
        """Trains what the folder lacks, seed by seed, and gives the content of study.json."""
        trials: list[list[Trial]] = [[] for _ in self.variants]
        for seed in self.seeds:
            for variant, found in zip(self.variants, trials, strict=True):
                run = folder / self.places(variant)[seed]
                if not (record := run.with_suffix(".json")).exists():
                    title = f"{variant.name}, seed {seed}"
                    with watch(title) if watch else contextlib.nullcontext() as callback:
                        trial = self._trial(
                            fit, variant, device, seed=seed, out=run, callback=callback
                        )
                    with files.replacing(record) as temporary:
                        files.text(json.dumps(trial))(temporary)
                with reading(record):
                    found.append(json.loads(record.read_bytes()))
        variants = [
            {"name": variant.name, **variant.described(), "runs": self.places(variant)}
            | summarised(found, trials[0])
            for variant, found in zip(self.variants, trials, strict=True)
        ]
        facts = {"part": self.part, "seeds": list(self.seeds), "split_seed": self.split_seed}
        return facts | {"variants": variants, "data": self.about}

    def _trial(
        self, fit: Callable[..., Run], variant: Variant, device: torch.device, **how: Any
    ) -> Trial:
        how |= {"model": variant.model, "preset": variant.preset, "config": variant.settings}
        how |= {"split_seed": self.split_seed, "refit": self.refit, "device": device}
        gc.collect()  # else the last trial's tensors might count for this one
        with PeakMemory(device) as memory:
            run = fit(self.data, compare=False, resume=True, alone=True, **how)
        seconds, epochs = sum(record["seconds"] for record in run.history), len(run.history)
        cost = {"epochs": epochs, "seconds": seconds, "seconds_per_epoch": seconds / max(epochs, 1)}
        return {"cost": cost | {"memory_mb": memory.bytes / 1e6}, **_figures(run, self.part)}


def _figures(run: Run, part: str) -> dict[str, Any]:
    """The model's own, from before it learned the rows that they are read on."""
    domains, users = {}, {}
    for scorers, judge in zip(run.measured, run.judges, strict=True):
        name = scorers.problem.name
        results = breakdown.Breakdown(judge, scorers["model"], part)
        users[name], groups = results.by_user(), results.by_degree()
        stored = run.metrics[part][name] if run.problems[1:] else run.metrics[part]
        domains[name] = {
            "metrics": {metric: stored[metric] for metric in stored if metric in users[name]},
            "by_user_degree": groups["users"],
            "by_item_degree": groups["items"],
            "mad": breakdown.smoothness(scorers.tables),
        }
    return {"domains": domains, "by_user": users}
