"""What a run is to be: its model, settings and data, from the request and from any stored run."""

import dataclasses
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from disen_ops.common.errors import Notice, Option, UsageError
from disen_ops.common.team import ALONE, Team
from disen_ops.data.division import divided
from disen_ops.data.growing import pooled_domain
from disen_ops.data.loading import load_data
from disen_ops.data.options import DataOptions
from disen_ops.data.problem import Data, domains_of, graphs_of, problems_of, team_of
from disen_ops.data.split import CrossSplit, Split
from disen_ops.evaluation.protocols import held_out_parts
from disen_ops.models import MODELS, Config, Model
from disen_ops.models.naming import class_of, name_of, short
from disen_ops.randomness import Stream
from disen_ops.training.building import required, stored_class
from disen_ops.training.resources import job_bytes, memory_for_one

DATA_OPTIONS = {field.name for field in dataclasses.fields(DataOptions)}
_MAY_CHANGE = "epochs", "patience", "patience_steps", "least_gain"
_MOST_OF_MEMORY = 0.8


@dataclasses.dataclass
class Request:
    """The arguments of `fit` that say what to train."""

    sources: tuple[Any, Any]
    model: Any
    config: Config | Mapping[str, Any] | None
    preset: str | None
    seed: int | None
    settings: dict[str, Any]
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    ending: dict[str, bool | None] = dataclasses.field(default_factory=dict)
    """Whether to compare and to refit; None where it was not said."""
    team: Team = ALONE
    """The processes that train together. They all make the same request."""
    split_seed: int | None = None


@dataclasses.dataclass
class Plan:
    model: type[Model]
    config: Config
    seed: int
    data: Data
    """Under torchrun, this rank's share, unless the job cannot be divided."""
    description: dict[str, Any]
    device: torch.device


def planned(
    request: Request, stored: dict[str, Any], stored_data: Callable[[], Data] | None = None
) -> Plan:
    """`stored` describes the run to continue, whose choices stand where the request has none."""
    seed = checked_seed(stored.get("seed", 0) if request.seed is None else request.seed)
    split_seed = stored.get("split_seed", seed)
    if request.split_seed is not None:
        split_seed = checked_seed(request.split_seed)
    asked = {name: value for name, value in request.settings.items() if name in DATA_OPTIONS}
    is_ready = isinstance(request.sources[0], Split | CrossSplit) and request.sources[1] is None
    options = DataOptions(**({} if is_ready else stored.get("data_options", {})) | asked)

    kind = required(stored_class(stored, request.model), stored) if stored else None
    kind = kind or (None if request.model is None else class_of(request.model))
    if kind:
        configured(kind, request, stored)  # a mistake there should not wait for the data
    domains, team = kind.domain_count if kind else None, request.team
    reading = kind and name_of(kind), options, split_seed
    team.require_agreement(checkpoint=bool(stored), settings=reading)
    readers = ALONE if kind and not kind.node_tables else team
    data = load_data(*request.sources, options, split_seed, domains=domains, team=readers)
    kind = kind or next(m for m in MODELS.values() if m.domain_count == len(domains_of(data)))
    if stored_data and options.changed() == stored.get("data_options"):
        data = _as_it_was_split(data, stored["data"]["fingerprint"], stored_data)
    config, given = configured(kind, request, stored)
    if options.weight_column and not config.applies("weight_column"):
        raise UsageError(Option("weight_column"), " has no effect: only the softmax reads weights")
    if config.patience and options.valid_share and isinstance(data, Split):
        data = data.with_validation(split_seed)
    summary = data.summary()
    team.require_agreement(data=summary["fingerprint"], settings=(vars(config), seed))
    data = divided(data, readers)
    if team_of(data) != team:
        cause = "there are too few users" if kind.node_tables else "it declares no node_tables"
        said = f"every rank trains all of {kind.__name__} by itself, as {cause}"
        warnings.warn(Notice(said), stacklevel=2)
    if not stored:
        config = _fitted(kind, config, given, data, seed, request.device)
        if config.patience and "epochs" not in given and not _has_validation(data):
            if not (blind := config.without_validation()) and not options.valid_share:
                cause = "with no share for validation, nothing stops training"
                raise UsageError(f"{cause}; give ", Option("epochs"))
            config = blind or config
    description = {
        "model": name_of(kind),
        "config": dataclasses.asdict(config),
        "preset": stored.get("preset") if stored else request.preset or next(iter(config.PRESETS)),
        "seed": seed,
        "split_seed": split_seed,
        "ending": {"compare": True, "refit": None}
        | stored.get("ending", {})
        | {name: value for name, value in request.ending.items() if value is not None},
        "data_options": stored.get("data_options", {}) | options.changed(),
        "data": summary,
    }
    return Plan(kind, config, seed, data, description, request.device)


def checked_seed(seed: Any) -> int:
    if not hasattr(seed, "__index__") or not 0 <= operator.index(seed) < 2**63:
        raise ValueError(f"the seed must be a whole number from 0 to 2^63 - 1, not {seed}")
    return operator.index(seed)


def _as_it_was_split(data: Data, fingerprint: str, stored_data: Callable[[], Data]) -> Data:
    """A run that kept no times resumes on its own split, if the interactions are still the same."""

    def contents(each: Data) -> list[str]:
        wholes = (pooled_domain(dataclasses.replace(d, timeline=None)) for d in domains_of(each))
        return [dataclasses.replace(d, train=d.train.binary()).fingerprint() for d in wholes]

    if not any(domain.timeline for domain in domains_of(data)):
        return data
    if data.summary()["fingerprint"] == fingerprint:
        return data
    stored = stored_data()
    has_times = any(domain.timeline for domain in domains_of(stored))
    return stored if not has_times and contents(stored) == contents(data) else data


def _has_validation(data: Data) -> bool:
    return "valid" in held_out_parts(problems_of(data, torch.device("cpu")))


def _fitted(
    kind: type[Model],
    config: Config,
    given: set[str],
    data: Data,
    seed: int,
    device: torch.device,
) -> Config:
    """Narrowed until it fits in memory, and then suited to the data by the model."""
    width, memory = getattr(config, "dim", None), team_of(data).min(float(memory_for_one(device)))
    while "dim" not in given and job_bytes(kind, config, data) > _MOST_OF_MEMORY * memory:
        if not (narrower := config.narrower()):
            break
        config = narrower
    if job_bytes(kind, config, data) > memory:
        return config  # to be refused
    is_narrowed = getattr(config, "dim", None) != width
    with Stream(device, own=kind.contained).seeded(seed, 0, 3):
        graphs = (graph.to(device) for graph in graphs_of(data))
        config = cast(Config, kind.fitted(config, given, *graphs))
    if (now := getattr(config, "dim", None)) != width:
        cause = f"to fit in {memory / 1e9:.1f} GB" if is_narrowed else "as the data is large"
        said = f"dim is {now} and not {width}, {cause}; set dim to choose it yourself"
        warnings.warn(Notice(said), stacklevel=2)
    return config


def configured(
    kind: type[Model], request: Request, stored: dict[str, Any]
) -> tuple[Config, set[str]]:
    """And the names of the settings that were given."""
    config_class, config = kind.config_class, request.config
    changes = {name: value for name, value in request.settings.items() if name not in DATA_OPTIONS}
    if not (isinstance(config_class, type) and issubclass(config_class, Config)):
        raise ValueError(f"{kind.__name__}.config_class must extend disen_ops.models.Config")
    if config is None or isinstance(config, Mapping):
        if twice := [name for name in config or () if name in changes]:
            raise ValueError(f"{twice[0]} is given twice")
        changes = {**(config or {}), **changes}
        is_stored = stored and request.preset in (None, stored.get("preset"))
        config = (
            config_class(**stored["config"]) if is_stored else config_class.preset(request.preset)
        )
    elif type(config) is not config_class or request.preset:
        raise ValueError(
            f"config must be a {config_class.__name__} ({kind.__name__}.config_class) or a"
            " dictionary; only a dictionary goes with a preset"
        )
    config = config.updated(changes)
    usual = config_class.preset(request.preset)
    for name in changes:
        if not config.applies(name) and getattr(config, name) != getattr(usual, name):
            raise ValueError(f"{name} has no effect with these settings; see the other presets")
    if not isinstance(request.config, Config):
        return config, set(changes)
    is_unsaid = config.epochs in (usual.epochs, Config.epochs) and "epochs" not in changes
    return config, set(vars(config)) - ({"epochs"} if is_unsaid else set())


def difference(stored: dict[str, Any], plan: Plan) -> str | None:
    """Why a plan cannot continue a stored run, if it cannot."""

    def essentials(run: dict[str, Any]) -> dict[str, Any]:
        config = dataclasses.asdict(plan.model.config_class(**run["config"]))
        fixed = {name: value for name, value in config.items() if name not in _MAY_CHANGE}
        fixed["stopping on validation"] = "on" if config["patience"] else "off"
        fixed |= {"seed": run["seed"], "split_seed": run["split_seed"]}
        return fixed | {"the data's fingerprint": run["data"]["fingerprint"]}

    if short(stored["model"]) != short(plan.description["model"]):
        return f"the model was {stored['model']}"
    before = essentials(stored)
    changed = (item for item in essentials(plan.description).items() if item[1] != before[item[0]])
    return next((f"{name} was {before[name]}, and is now {now}" for name, now in changed), None)
