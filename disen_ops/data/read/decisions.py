"""What reading a table had to decide. Its later parts, and a run's updates, follow that."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from disen_ops.common.errors import Option
from disen_ops.common.team import ALONE, Team
from disen_ops.data.options import DataOptions

Kind = Literal["table", "triples", "pairs", "lists", "matrix"]


@dataclasses.dataclass(frozen=True)
class IdRules:
    """How the ids of the users, or of the items, are spelled."""

    are_numbers: bool
    """If so, a word such as nan is a missing value."""
    drops_points: bool
    """Whether 7.0 is 7."""
    words: list[str]
    """Its ids that could be taken for a missing value or a total, and are neither."""


@dataclasses.dataclass
class Decisions:
    """A field that is None or empty has not been decided."""

    kind: Kind | None = None
    encoding: str | None = None
    sheet: str | None = None
    delimiter: str | None = None
    names: list[str] = dataclasses.field(default_factory=list)
    """Every column's. They are empty strings where there is no header."""
    places: dict[str, int] = dataclasses.field(default_factory=dict)
    """Of the user, the item, the rating, the time and the event among `names`."""
    columns: dict[str, str] = dataclasses.field(default_factory=dict)
    """The same columns by name, for a table that has other `names`."""
    has_decimal_commas: bool | None = None
    ids: dict[str, IdRules] = dataclasses.field(default_factory=dict)
    zero_is_dislike: bool | None = None
    counted_events: list[str] = dataclasses.field(default_factory=list)
    """The types of event that sound like a dislike, and were learned all the same."""
    date_formats: dict[str, str] = dataclasses.field(default_factory=dict)
    """By column."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        ids = {role: IdRules(**rules) for role, rules in stored.get("ids", {}).items()}
        return cls(**{**stored, "ids": ids})

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {name: value for name, value in fields.items() if value or value is False}

    def completed_by(self, other: "Decisions") -> Self:
        """These decisions, and another reading's where these have none."""
        return self.from_json(other.to_json() | self.to_json())


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions(DataOptions):
    """The user's options, and what is known of a source before it is opened."""

    earlier: Decisions = dataclasses.field(default_factory=Decisions)
    """Those of the table's first part, or of the run that is being updated."""
    train_kind: Kind | None = None
    """In a folder of splits, what the training file is; or, for it, what its name suggests."""
    is_update: bool = False
    inherited: frozenset[str] = frozenset()
    """The options that come from the run. A source that has no use for one ignores it."""
    team: Team = ALONE
    """The processes that read the source together. Each parses all of it, and keeps a part."""

    @classmethod
    def of(cls, options: DataOptions, team: Team = ALONE) -> Self:
        return cls(**vars(options), team=team)

    def after(self, decided: Decisions) -> Self:
        """For the file that follows one which was read with those decisions."""
        return dataclasses.replace(self, earlier=decided.completed_by(self.earlier))

    def refuse(self, names: Iterable[str], *source: str | Option) -> None:
        super().refuse([name for name in names if name not in self.inherited], *source)
