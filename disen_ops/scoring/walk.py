"""The settings of the item walk, which follows shared users from item to item."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class WalkConfig:
    """Each step of the walk divides by a power of a degree."""

    history_power: float = 0.5
    user_power: float = 1.0
    popularity_power: float = 0.25
    source_smoothing: float = 0.0
    """The weight of one more round trip among the source domain's items, before the walk."""
    target_smoothing: float = 0.0
