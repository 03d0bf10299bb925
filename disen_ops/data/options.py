"""How to read, filter and split a user's own interactions."""

import dataclasses
from typing import Any, Literal, get_args

from disen_ops.data.split import DataError

SplitKind = Literal["random", "leave-one-out", "time"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """A column is given by its name, or by its position from 1."""

    user_column: str | None = None
    item_column: str | None = None
    time_column: str | None = None
    rating_column: str | None = None
    time_format: str | None = None
    min_rating: float | None = None
    min_user_interactions: int = 1
    min_item_interactions: int = 1
    split: SplitKind = "random"
    valid_share: float = 0.1
    test_share: float = 0.1
    cold_share: float = 0.2

    def __post_init__(self) -> None:
        if self.split not in get_args(SplitKind):
            raise DataError(
                f"split must be one of {', '.join(get_args(SplitKind))}, not {self.split!r}"
            )
        shares = self.valid_share, self.test_share
        if not (min(shares) >= 0 and sum(shares) < 1):
            raise DataError(
                f"the valid and test shares must be 0 or more and add to under 1, not {shares}"
            )

    def changed(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {field.name: value for field, value in values.items() if value != field.default}

    def column(self, role: str) -> str | None:
        chosen = getattr(self, f"{role}_column")
        return None if chosen is None else str(chosen)

    def roles(self) -> list[str]:
        """The columns that are read: a time or a rating only where it is used."""
        timed = self.split != "random"
        return ["user", "item"] + ["rating"] * (self.min_rating is not None) + ["time"] * timed
