"""From a model's class, or a run's record of it, to the model."""

import contextlib
from typing import Any

import torch

from disen_ops.common.errors import Option, RunError
from disen_ops.data.problem import Data, graphs_of, team_of
from disen_ops.data.split import CrossSplit, Split, no_edges
from disen_ops.graph import Graph
from disen_ops.models import MODELS, Config, Model
from disen_ops.models.naming import class_of, name_of, short
from disen_ops.randomness import Stream
from disen_ops.training.layout import Layout

_SMALL_BYTES = 2**26


def built(
    kind: type[Model],
    data: Data,
    config: Config,
    seed: int,
    device: torch.device,
    *,
    started: bool = True,
) -> Model:
    """A new model, in float32 whatever torch's default is.

    On a rank's share it gets one process's first values if all users' rows are few enough to hold
    for a moment. Otherwise each rank draws its own.
    """
    stream, team = Stream(device, own=kind.contained), team_of(data)
    keys = (seed, 0) if team.is_alone else (seed, 0, 4, team.rank)
    with stream.seeded(*keys), torch.inference_mode(False), contextlib.ExitStack() as stack:
        model = kind.from_data(data, config).to(device).float()
        if started and (layout := Layout.of(model, data)):
            stack.enter_context(stream.seeded(seed, 0))
            sizes = (layout.length(n) * model.get_parameter(n)[0].nbytes for n in layout.axes)
            if sum(sizes) <= _SMALL_BYTES:
                layout.take(model, kind.from_data(_outline(data), config))
            layout.agree(model)
        if started:
            with torch.no_grad():
                model.start(*graphs_of(data))
    return model


def _outline(data: Data) -> Data:
    """All of the job's ids with one edge: enough to build a model that has every row."""

    def only(domain: Split, user: int) -> Split:
        ids = domain.all_user_ids(), domain.item_ids
        train = Graph.from_edges([user], [0], list(map(len, ids)))
        return Split(domain.name, train, no_edges(train), no_edges(train), *ids, domain.protocol)

    if isinstance(data, Split):
        return only(data, 0)
    a, b = map(only, data.domains, data.shared[0].tolist())
    return CrossSplit((a, b), data.shared)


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
