"""What the models' frozen configs share: validation, presets and KEY=VALUE settings."""

import dataclasses
import difflib
import json
import math
import types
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
    SEARCH: ClassVar[dict[str, Any]] = {"learning_rate": (0.25, 3)}
    """What `tune` tries: (low, high) factors on the default, or a list of values."""

    learning_rate: float = 1e-3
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
        kinds = _kinds(type(self))
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if getattr(value, "ndim", None) == 0:  # numpy's and torch's scalars
                object.__setattr__(self, field.name, value := value.item())
            if rule := _broken_rule(field, kinds[field.name], value):
                raise ValueError(
                    f"{type(self).__name__}: {field.name} must be {rule}, not {value!r}"
                )

    @classmethod
    def preset(cls, name: str | None = None, /, **changes: Any) -> Self:
        """A named preset (by default the first), with some settings changed."""
        if name is not None and name not in cls.PRESETS:
            raise ValueError(f"the preset must be one of {', '.join(cls.PRESETS)}, not {name!r}")
        return cls(**cls.PRESETS[name or next(iter(cls.PRESETS))]).updated(changes)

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
        kinds, parsed = _kinds(type(self)), {}
        for name, value in changes.items():
            if name not in kinds:
                close = difflib.get_close_matches(name, kinds, n=1)
                hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(kinds)}"
                raise ValueError(f"{type(self).__name__} has no setting {name!r}; {hint}")
            is_spelled = isinstance(value, str) and not {str, value} & {*kinds[name]}
            parsed[name] = _parsed(value) if is_spelled else value
        return dataclasses.replace(self, **parsed)


def _kinds(config: Any) -> dict[str, tuple[Any, ...]]:
    """For each setting, the types and the literal values that it may have."""

    def members(hint: Any) -> tuple[Any, ...]:
        if typing.get_origin(hint) not in (Literal, typing.Union, types.UnionType):
            return (None if hint is types.NoneType else hint,)
        return tuple(member for part in typing.get_args(hint) for member in members(part))

    hints = typing.get_type_hints(config)
    return {field.name: members(hints[field.name]) for field in dataclasses.fields(config)}


def _parsed(text: str) -> Any:
    for parse in (int, float, json.loads):
        try:
            return parse(text.lower().replace("none", "null"))
        except ValueError:
            continue
    return text


def _broken_rule(field: dataclasses.Field[Any], kinds: tuple[Any, ...], value: Any) -> str | None:
    is_signed = isinstance(field.default, int | float) and field.default < 0
    low, high = field.metadata.get("bounds", (-math.inf if is_signed else 0, math.inf))
    bounds = f" from {low:g} " + ("up" if high == math.inf else f"to {high:g}")
    is_number = type(value) in (int, float) and math.isfinite(value) and low <= value <= high
    rules = {
        bool: ("true or false", isinstance(value, bool)),
        str: ("text", isinstance(value, str)),
        int: ("a whole number" + bounds, is_number and isinstance(value, int)),
        float: ("a number" + bounds, is_number),
    }
    choices = [kind for kind in kinds if isinstance(kind, str | int | None)]
    if strange := [kind for kind in kinds if kind not in (*rules, *choices)]:
        raise ValueError(f"{field.name} must be a number, text or a bool, not a {strange[0]}")
    if value in choices or any(rules[kind][1] for kind in kinds if kind in rules):
        return None
    listed = ["one of " + ", ".join(map(str, choices))] * bool(choices)
    return " or ".join([rules[kind][0] for kind in kinds if kind in rules] + listed)
