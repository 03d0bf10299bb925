"""`fit`, `load` and `study`."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from disen_ops.common.team import ALONE, Team
from disen_ops.models import Config, Model
from disen_ops.runs import outputs, saving
from disen_ops.runs.run_folder import RunFolder
from disen_ops.serving.recommender import Recommender
from disen_ops.training.resources import checked_device

if TYPE_CHECKING:
    from disen_ops.runs.job import Callback
    from disen_ops.runs.study import Watch
    from disen_ops.training.variants import Values


def fit(
    data: Any,
    other: Any = None,
    *,
    model: str | type[Model] | None = None,
    config: Config | Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    seed: int | None = None,
    split_seed: int | None = None,
    device: str | torch.device = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    compare: bool | None = None,
    refit: bool | None = None,
    callback: "Callback | None" = None,
    alone: bool = False,
    gather: bool = True,
    **settings: Any,
) -> Recommender:
    """Trains a model, keeps its best validation epoch, and compares it with the baselines.

    Args:
        data: a file, a folder of splits, a data set's name, a data frame or a scipy matrix.
        other: a second domain.
        model: "dccf", "disco", "lightgcn", "dgcf", or a `Model` class of one's own. By default
            DCCF, or DisCo for two domains.
        config: the model's config, or a dictionary of changes to the preset.
        out: a run folder, saved after each epoch.
        split_seed: decides which rows are held out, and any sample that they are judged on. By
            default it is `seed`.
        resume: continue the run in `out`. What is not given is as it was, and of the settings
            only `epochs` and the patience may change.
        overwrite: replace the run in `out`, once the new one has finished.
        compare: if false, only the model is scored and served.
        refit: whether to go on to learn the held-out rows, once the metrics have been read. By
            default it does, unless the data came with a test part.
        callback: called with each epoch's record; see `Callback`.
        alone: under torchrun, train in this process and not together with the other ranks.
        gather: under torchrun, end by giving every rank the whole run. If that would not fit, say
            False: the result then has only its `metrics` and `history` to offer, and `out` has all.
        settings: fields of the model's config and of `DataOptions`.
    """
    from disen_ops.runs.job import Job
    from disen_ops.training import distributed

    # None of these is needed to load a run.
    from disen_ops.training.plan import Request

    team = ALONE
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        if distributed.launched() and not alone:
            device, team = stack.enter_context(distributed.joined(str(device))), Team.of_job()
            if distributed.restarted() and out is not None:
                resume |= overwrite or "metrics.json" not in RunFolder(out).manifest()
        job = Job(None if out is None else RunFolder(out), checked_device(device), team)
        ending = {"compare": compare, "refit": refit}
        asked = model, config, preset, seed, settings
        request = Request((data, other), *asked, job.device, ending, team, split_seed)
        stack.enter_context(job.started(request, resume=resume, overwrite=overwrite))
        run, best_epoch, steps = job.train(callback, Recommender)
        job.finish(run, best_epoch, steps)
        if gather:
            run.gather()
    outputs.warn_of_out_of_date(run, run.path)
    return run


def load(
    path: str | os.PathLike[str],
    *,
    model: str | type[Model] | None = None,
    device: str | torch.device = "cpu",
) -> Recommender:
    """Opens a run folder. An unfinished run gives its best epoch so far.

    It never imports code that the folder names. A finished run of one's own model recommends as it
    is; for more, give its class as `model`.
    """
    return saving.read(Recommender, RunFolder(path), model, checked_device(device))


def study(
    data: Any,
    other: Any = None,
    *,
    model: str | type[Model],
    out: str | os.PathLike[str],
    vary: "Values | None" = None,
    also: "Values | None" = None,
    ablations: bool = False,
    seeds: int = 3,
    split_seed: int = 0,
    config: Mapping[str, Any] | None = None,
    preset: str | None = None,
    device: str | torch.device = "cpu",
    refit: bool | None = None,
    overwrite: bool = False,
    watch: "Watch | None" = None,
    **settings: Any,
) -> dict[str, Any]:
    """Trains variants of a model over seeds on one split, and compares each with the first.

    It writes study.json, study.md and study.tex, and returns the content of the first. The same
    call continues a study that was stopped. The arguments that are not listed here are `fit`'s.

    Args:
        vary: lists of values by setting, "model" or "preset". Each combination is a variant.
        also: the same, but each value gives a variant that differs from the first in it alone.
        ablations: add those that the model's config declares.
        seeds: how many times to train each variant.
        overwrite: replace the tables of another study in `out`. No run is ever deleted.
        watch: a context for each training; see `Watch`.
    """
    # None of these is needed to load a run.
    from disen_ops.data.options import DataOptions
    from disen_ops.report import study as tables
    from disen_ops.runs.study import Study
    from disen_ops.training.plan import DATA_OPTIONS
    from disen_ops.training.variants import variants_of

    options = DataOptions(**{name: settings.pop(name) for name in DATA_OPTIONS & settings.keys()})
    if twice := settings.keys() & (config or {}).keys():
        raise ValueError(f"{min(twice)} is given twice")
    common = {"model": model, "preset": preset, **(config or {}), **settings}
    variants = variants_of(common, vary or {}, also or {}, ablations=ablations)
    folder, device = Path(out).expanduser(), checked_device(device)
    plan = Study((data, other), options, variants, seeds, split_seed, refit)
    if not overwrite:
        tables.require_replaceable(folder, [run for each in variants for run in plan.places(each)])
    summary = plan.complete(folder, fit, device, watch)
    tables.write(folder, summary)
    return summary
