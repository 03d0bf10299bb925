"""What the models' frozen configs share: validation, presets and KEY=VALUE settings."""

import dataclasses
import difflib
import math
import typing
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

import msgspec

from disen_ops.graph import Graph
from disen_ops.models.objectives import Objective, SampledPairs

_KINDS = {bool: "true or false", str: "text", int: "a whole number", float: "a number"}


def within(default: Any, low: float, high: float = math.inf) -> Any:
    """A numeric field with inclusive bounds. Other numbers need only be 0 or more."""
    return dataclasses.field(default=default, metadata={"bounds": (low, high)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a training run."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {"default": {}}
    SEARCH: ClassVar[dict[str, Any]] = {"learning_rate": (0.25, 3)}
    """What `tune` tries: (low, high) factors on the default, or a list of values."""
    ABLATIONS: ClassVar[dict[str, dict[str, Any]]] = {}
    """What `study --ablations` trains: each variant's name, and the settings that it changes."""

    learning_rate: float = 1e-3
    falling_steps: int = 0
    """The rate falls in a straight line, almost to 0, over this many steps. 0 keeps it constant."""
    first_moment_decay: float = within(0.9, 0, 0.99999)
    """Adam's first beta."""
    second_moment_decay: float = within(0.999, 0, 0.99999)
    """Adam's second beta."""
    weight_decay: float = 0.0
    batch_size: int = within(4096, 1)
    batches_per_epoch: int = 0
    """0 is one pass over the training edges."""
    averaging: float = within(0.0, 0, 0.9999)
    """The decay of a moving average of the parameters, which is what is validated and kept."""
    epochs: int = 1000
    patience: int = 5
    """Stop after this many epochs with no gain on validation. 0 keeps the last state."""
    patience_steps: int = 150
    """And not before this many steps with no gain: on small data, an epoch is a step or two."""
    least_gain: float = 0.0
    """A gain must be above this share of the score to count as one."""
    validation_users: int = 0
    """The most users to validate an epoch on; 0 is all."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Of the kernels' products in training. Parameters, sums and evaluation stay float32."""

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(type(self))
        for field in dataclasses.fields(self):
            value = _checked(
                type(self).__name__, field, hints[field.name], getattr(self, field.name)
            )
            object.__setattr__(self, field.name, value)

    @classmethod
    def preset(cls, name: str | None = None, /, **changes: Any) -> Self:
        """A named preset (by default the first), with some settings changed."""
        if name is not None and name not in cls.PRESETS:
            raise ValueError(f"the preset must be one of {', '.join(cls.PRESETS)}, not {name!r}")
        return cls(**cls.PRESETS[name or next(iter(cls.PRESETS))]).updated(changes)

    def rate_share(self, steps_done: int) -> float:
        """Of the learning rate, for the next step. It ignores `epochs`, so that those can grow."""
        length = self.falling_steps
        return max(length - steps_done, 1) / length if length else 1.0

    def objective_on(self, interactions: Graph, **pairs: Any) -> Objective:
        """How a model learns from this graph. `pairs` are options of `SampledPairs`."""
        return SampledPairs(interactions, self.batch_size, self.batches_per_epoch, **pairs)

    def suited(self, given: Collection[str], *graphs: Any) -> Self:
        """This config, with all settings but the names `given` suited to the data."""
        return self

    def applies(self, name: str) -> bool:
        """Whether a setting, or `weight_column`, has any effect here. If not, it is refused."""
        return True

    def without_validation(self) -> Self | None:
        """This config with the epochs to train when nothing can say when to stop, if it knows."""
        return None

    def narrower(self) -> Self | None:
        """A config that takes less memory, if one may stand in."""
        return None

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with some settings changed. Values may be text, as on a command line."""
        names = [field.name for field in dataclasses.fields(self)]
        if unknown := [name for name in changes if name not in names]:
            close = difflib.get_close_matches(unknown[0], names, n=1)
            hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(names)}"
            raise ValueError(f"{type(self).__name__} has no setting {unknown[0]!r}; {hint}")
        return dataclasses.replace(self, **changes)


def _checked(owner: str, field: dataclasses.Field[Any], hint: Any, value: Any) -> Any:
    """A setting's value as its annotation's type, from that, from text or from a numpy scalar."""
    is_signed = isinstance(field.default, int | float) and field.default < 0
    low, high = field.metadata.get("bounds", (-math.inf if is_signed else 0, math.inf))
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if type(None) in typing.get_args(hint) and str(value).lower() in ("none", "null"):
        return None
    try:
        value = msgspec.convert(value, hint, strict=False)
        if type(value) not in (int, float) or (math.isfinite(value) and low <= value <= high):
            return value
    except msgspec.ValidationError:
        pass
    bounds = f" from {low:g} " + ("up" if high == math.inf else f"to {high:g}")
    raise ValueError(f"{owner}: {field.name} must be {_in_words(hint, bounds)}, not {value!r}")


def _in_words(hint: Any, bounds: str) -> str:
    if typing.get_origin(hint) is Literal:
        return "one of " + ", ".join(map(str, typing.get_args(hint)))
    if members := typing.get_args(hint):
        return " or ".join(_in_words(member, bounds) for member in members)
    return _KINDS.get(hint, "none") + bounds * (hint in (int, float))
