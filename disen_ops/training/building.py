"""From a model's class, or a run's record of it, to the model."""

import contextlib
from typing import Any

import torch

from disen_ops.common.errors import Option, RunError
from disen_ops.data.problem import Data, graphs_of
from disen_ops.models import MODELS, Config, Model
from disen_ops.models.naming import class_of, name_of, short
from disen_ops.randomness import Stream
from disen_ops.training.layout import Layout


def built(
    kind: type[Model],
    data: Data,
    config: Config,
    seed: int,
    device: torch.device,
    *,
    started: bool = True,
    outline: Data | None = None,
) -> Model:
    """A new model, in float32 whatever torch's default is.

    If `data` is a rank's share, the `outline` of the whole gives it one process's first values.
    """
    stream = Stream(device, own=kind.contained)
    with stream.seeded(seed, 0), torch.inference_mode(False), contextlib.ExitStack() as stack:
        model = kind.from_data(data, config).to(device).float()
        if outline and (layout := Layout.of(model, data)):
            stack.enter_context(stream.seeded(seed, 0))
            layout.take(model, kind.from_data(outline, config))
        if started:
            with torch.no_grad():
                model.start(*graphs_of(data))
    return model


def stored_class(description: dict[str, Any], model: Any) -> type[Model] | None:
    """The class of a stored run. One that is not ours is the caller's to supply."""
    if model is None:
        return MODELS.get(description["model"])
    if short(name_of(kind := class_of(model))) != short(description["model"]):
        raise RunError(f"the run's model is {description['model']}, not {name_of(kind)}")
    return kind


def required(kind: type[Model] | None, description: dict[str, Any]) -> type[Model]:
    if kind is None:
        needs = f"this needs the run's class, {description['model']}"
        raise RunError(f"{needs}, and a run never imports code; give it with ", Option("model"))
    return kind
