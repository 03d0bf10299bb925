"""What the models' frozen configs share: validation, presets and KEY=VALUE settings."""

import dataclasses
import difflib
import json
import math
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self


def within(default: Any, low: float, high: float = math.inf) -> Any:
    """A numeric field with inclusive bounds. Other numbers need only be 0 or more."""
    return dataclasses.field(default=default, metadata={"bounds": (low, high)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a training run."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {"default": {}}
    WHERE_ABSENT: ClassVar[dict[str, Any]] = {}
    """What a stored run without a setting was trained with, if that is not the default."""

    learning_rate: float = 1e-3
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
    precision: Literal["fp32", "bf16"] = "fp32"
    """Of the kernels' products in training. Parameters, sums and evaluation stay float32."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if rule := _broken_rule(field, getattr(self, field.name)):
                value = getattr(self, field.name)
                raise ValueError(
                    f"{type(self).__name__}: {field.name} must be {rule}, not {value!r}"
                )

    @classmethod
    def preset(cls, name: str | None = None, /, **changes: Any) -> Self:
        """A named preset (by default the first), with some settings changed."""
        if name is not None and name not in cls.PRESETS:
            raise ValueError(f"the preset must be one of {', '.join(cls.PRESETS)}, not {name!r}")
        return cls(**cls.PRESETS[name] if name else {}).updated(changes)

    @classmethod
    def stored(cls, settings: Mapping[str, Any]) -> Self:
        """The config of a stored run, which may be older than some settings."""
        return cls(**{**cls.WHERE_ABSENT, **settings})

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with some settings changed. Values may be text, as on a command line."""
        names = [field.name for field in dataclasses.fields(self)]
        parsed = {}
        for name, value in changes.items():
            if name not in names:
                close = difflib.get_close_matches(name, names, n=1)
                hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(names)}"
                raise ValueError(f"{type(self).__name__} has no setting {name!r}; {hint}")
            parsed[name] = _parsed(value) if isinstance(value, str) else value
        return dataclasses.replace(self, **parsed)


def _parsed(text: str) -> Any:
    for parse in (int, float, json.loads):
        try:
            return parse(text.lower())
        except ValueError:
            continue
    return text


def _broken_rule(field: dataclasses.Field[Any], value: Any) -> str | None:
    if typing.get_origin(field.type) is Literal:
        choices = typing.get_args(field.type)
        return None if value in choices else f"one of {', '.join(choices)}"
    if field.type is bool:
        return None if isinstance(value, bool) else "true or false"
    low, high = field.metadata.get("bounds", (0, math.inf))
    kinds, noun = ((int,), "a whole number") if field.type is int else ((int, float), "a number")
    is_number = isinstance(value, kinds) and not isinstance(value, bool) and math.isfinite(value)
    if is_number and low <= value <= high:
        return None
    return f"{noun} from {low:g} " + ("up" if high == math.inf else f"to {high:g}")
