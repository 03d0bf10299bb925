"""The variants of a study, each checked before any is trained."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from disen_ops.common.errors import Option, UsageError
from disen_ops.models import Config, Model
from disen_ops.models.naming import class_of, name_of, short
from disen_ops.training.plan import Request, configured

Values = Mapping[str, Iterable[Any]]
"""For each setting, the values to try. "model" and "preset" count as settings."""


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    model: type[Model]
    preset: str
    config: Config
    given: set[str]
    """The settings that were given, which training does not suit to the data."""

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self.config, name) for name in sorted(self.given)}

    def described(self) -> dict[str, Any]:
        return {"model": name_of(self.model), "preset": self.preset, "settings": self.settings}


def variants_of(
    common: dict[str, Any], vary: Values, also: Values, *, ablations: bool
) -> list[Variant]:
    """Every combination of `vary`; then the first of those with one change at a time."""
    combinations = itertools.product(*itertools.starmap(_choices, vary.items()))
    grid = [dict(each) for each in combinations]
    found = [_variant(_named(changes), common | changes) for changes in grid]
    first, common = found[0], common | grid[0]
    if ablations and not first.config.ABLATIONS:
        raise UsageError(
            f"{short(name_of(first.model))} declares no ablations; use ", Option("vary")
        )
    for name, changes in first.config.ABLATIONS.items() if ablations else ():
        found.append(_variant(name, common | changes))
    for name, values in also.items():
        for change in _choices(name, values):
            found.append(_variant(_named(dict([change])), common | dict([change])))
    for a, b in itertools.combinations(found, 2):
        if a.described() == b.described():
            raise ValueError(f"the variants {a.name!r} and {b.name!r} have the same settings")
    return found


def _choices(name: str, values: Iterable[Any]) -> list[tuple[str, Any]]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    if not is_list or not (choices := [(name, value) for value in values]):
        raise ValueError(f"{name} needs a list of values to try, not {values!r}")
    return choices


def _named(changes: dict[str, Any]) -> str:
    return " ".join(f"{key}={getattr(value, '__name__', value)}" for key, value in changes.items())


def _variant(name: str, settings: dict[str, Any]) -> Variant:
    kind, preset = class_of(settings.pop("model")), settings.pop("preset")
    config, given = configured(kind, Request((None, None), kind, settings, preset, None, {}), {})
    preset = preset or next(iter(config.PRESETS))
    return Variant(name or short(name_of(kind)), kind, preset, config, given)
