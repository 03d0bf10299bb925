"""`fit` and `load`."""

import contextlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from disen_ops.models import Config, Model
from disen_ops.runs import outputs, saving
from disen_ops.runs.run_folder import RunFolder
from disen_ops.serving.recommender import Recommender
from disen_ops.training.resources import checked_device

if TYPE_CHECKING:
    from disen_ops.runs.job import Callback


def fit(
    data: Any,
    other: Any = None,
    *,
    model: str | type[Model] | None = None,
    config: Config | Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    seed: int | None = None,
    device: str | torch.device = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    compare: bool | None = None,
    refit: bool | None = None,
    callback: "Callback | None" = None,
    alone: bool = False,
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
        resume: continue the run in `out`. What is not given is as it was, and of the settings
            only `epochs` and the patience may change.
        overwrite: replace the run in `out`, once the new one has finished.
        compare: if false, only the model is scored and served.
        refit: whether to go on to learn the held-out rows, once the metrics have been read. By
            default it does, unless the data came with a test part.
        callback: called with each epoch's record; see `Callback`.
        alone: under torchrun, train in this process and not together with the other ranks.
        settings: fields of the model's config and of `DataOptions`.
    """
    from disen_ops.runs.job import Job
    from disen_ops.training import distributed

    # None of these is needed to load a run.
    from disen_ops.training.plan import Request

    shared = distributed.launched() and not alone
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        if shared:
            device = stack.enter_context(distributed.joined(str(device)))
            if distributed.restarted() and out is not None:
                resume |= overwrite or "metrics.json" not in RunFolder(out).manifest()
        job = Job(None if out is None else RunFolder(out), checked_device(device), shared=shared)
        ending = {"compare": compare, "refit": refit}
        request = Request(
            (data, other), model, config, preset, seed, settings, job.device, ending, shared
        )
        stack.enter_context(job.started(request, resume=resume, overwrite=overwrite))
        run, best_epoch, steps = job.train(callback, Recommender)
        job.finish(run, best_epoch, steps)
        if job.folder and job.out:
            saving.stage_result(run, job.folder)
            job.commit()
            saving.remember(run, job.out.snapshot())
    outputs.warn_of_out_of_date(run)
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
