"""A coordinate search over a few settings, each with its candidate values in order."""

import functools
from collections.abc import Callable, Iterable, Sequence

Settings = dict[str, float]
Candidates = dict[str, Sequence[float]]


def climb(
    start: Settings, stages: Iterable[Candidates], quality: Callable[[Settings], float]
) -> Settings:
    """Moves each setting in turn along its values, for as long as that gains."""

    @functools.cache
    def rated(*values: float) -> float:
        return quality(dict(zip(start, values, strict=True)))

    best = start
    for name, values in [setting for stage in stages for setting in stage.items()]:
        for step in (1, -1):
            while 0 <= (place := values.index(best[name]) + step) < len(values):
                tried = best | {name: values[place]}
                if rated(*tried.values()) <= rated(*best.values()):
                    break
                best = tried
    return best


def climb_one(start: float, values: Sequence[float], quality: Callable[[float], float]) -> float:
    """The same for a single setting."""
    return climb({"value": start}, [{"value": values}], lambda at: quality(at["value"]))["value"]
