"""How to read, filter and split a user's own interactions."""

import codecs
import dataclasses
import math
import numbers
import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args, get_origin

from disen_ops.common.errors import DataError, Option

COLUMN_OPTIONS = "user_column", "item_column", "rating_column", "weight_column", "where", "decimal"
SPLIT_OPTIONS = "split", "valid_share", "test_share", "time_column", "time_format"
FILE_OPTIONS = "delimiter", "header", "multiline", "layout", "encoding", "sheet"
_DELIMITER = r'[^"\r\n]|::|tab|\\t|space'


class _Usual(float):
    """A default share. The same number, given, is a request: it is applied or refused."""


def _option(text: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": text})


class Condition(NamedTuple):
    """One entry of `where`."""

    column: str
    operator: str
    value: str

    @classmethod
    def of(cls, text: str) -> "Condition":
        if not (match := re.fullmatch(r"(?s)(.+?)([<>!=]=|[<>=])(.*)", text)):
            raise DataError(
                Option("where"), f" takes a column, one of = != < <= > >= and a value, not {text!r}"
            )
        return cls(match[1].strip(), match[2].replace("==", "="), match[3].strip())


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """A column is given by its name, or by its position from 1."""

    user_column: str | None = _option("The users' column: a name, or a position from 1.")
    item_column: str | None = _option("The items' column.")
    time_column: str | None = _option("The times' column.")
    rating_column: str | None = _option("The ratings' column.")
    weight_column: str | None = _option("A column of weights, 0 or more; a pair's weights add.")
    time_format: str | None = _option("How times are written, such as %d/%m/%Y.")
    decimal: Literal["point", "comma"] | None = _option("The decimal mark of weights like 1.250.")
    encoding: str | None = _option("The text's encoding, if not UTF-8, UTF-16 or cp1252.")
    delimiter: str | None = _option("What divides the fields: a character, ::, tab or space.")
    header: Literal["yes", "no"] | None = _option("Whether the first row names the columns.")
    multiline: Literal["yes", "no"] | None = _option("Whether a quoted value may span lines.")
    ids: Literal["text", "numbers"] | None = _option(
        "Take ids as they are written, even NULL and 7.0; or take 7.0 for 7."
    )
    sheet: str | None = _option("The workbook's sheet, by name.")
    layout: Literal["table", "lists"] | None = _option(
        "Whether a line of text is one interaction, or a user and all its items."
    )
    where: tuple[str, ...] = _option(
        "Keep only rows with COLUMN=VALUE, or with != < <= > or >= in its place. Repeatable.", ()
    )
    min_rating: float | None = _option("Drop rows rated below this.")
    dislikes: Literal["drop", "keep"] = _option(
        "What to do with negative ratings, the 0 of a 0/1 rating, and events such as dislike.",
        "drop",
    )
    min_user_interactions: int = _option("Drop users with fewer interactions.", 1)
    min_item_interactions: int = _option("Drop items with fewer interactions.", 1)
    split: Literal["latest", "random", "leave-one-out", "time"] | None = _option(
        "What is held out. By default what comes after a date, or at random with no time column."
    )
    valid_share: float = _option("The share held out for validation.", _Usual(0.1))
    test_share: float = _option("The share held out for the test.", _Usual(0.1))
    cold_share: float = _option("The share of two domains' shared users held out.", _Usual(0.2))

    def __post_init__(self) -> None:
        for field in dataclasses.fields(DataOptions):
            value = getattr(self, field.name)
            if value is not field.default and type(value) is not _Usual:
                object.__setattr__(self, field.name, _plain(value, field.type, field.name))
        if not (min(self.shares()) >= 0 and sum(self.shares()) < 1):
            raise DataError(
                Option("valid_share"),
                " and ",
                Option("test_share"),
                f" must be 0 or more and add to under 1, not {self.shares()}",
            )
        self.conditions()
        if self.delimiter is not None and not re.fullmatch(_DELIMITER, self.delimiter):
            raise DataError(
                Option("delimiter"),
                f" must be a character, ::, tab or space, not {self.delimiter!r}",
            )
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise DataError(Option("encoding", self.encoding), " is not a known encoding") from None

    def changed(self) -> dict[str, Any]:
        """The options that are not at their defaults, as JSON holds them."""
        values = {field: getattr(self, field.name) for field in dataclasses.fields(DataOptions)}
        return {
            field.name: list(value) if isinstance(value, tuple) else value
            for field, value in values.items()
            if value != field.default or (type(value) is float and type(field.default) is _Usual)
        }

    def shares(self) -> tuple[float, float]:
        """For validation and for the test."""
        return self.valid_share, self.test_share

    def column(self, role: str) -> str | None:
        chosen: str | None = getattr(self, f"{role}_column")
        return chosen

    def separator(self) -> str | None:
        """`delimiter` as it stands in the text."""
        return {"tab": "\t", "\\t": "\t", "space": " "}.get(self.delimiter or "", self.delimiter)

    def conditions(self) -> list[Condition]:
        return list(map(Condition.of, self.where))

    def uses(self, role: str) -> bool:
        """Whether the "rating" or the "time" is read, if there is one."""
        if role == "rating":
            return self.min_rating is not None or self.dislikes == "drop"
        is_asked = self.split or self.time_column or self.time_format
        return self.split != "random" and bool(is_asked or any(self.shares()))

    def refuse(self, names: Iterable[str], *source: str | Option) -> None:
        """Raises if any of these options is given. Those that only turn a default off may be."""
        given = self.changed()
        given.pop("dislikes", None)
        if self.split == "random":
            given = {
                k: v for k, v in given.items() if k not in ("split", "time_column", "time_format")
            }
        if refused := [name for name in names if name in given]:
            raise DataError(Option(refused[0]), " does not apply to ", *source)


EVENT_OPTIONS = [
    field.name
    for field in dataclasses.fields(DataOptions)
    if not re.fullmatch(r"split|\w+_share|min_\w+_interactions", field.name)
]
"""The options that an update takes."""


def _plain(value: Any, annotation: Any, name: str) -> Any:
    """A value as the built-in type that its annotation names."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if get_origin(annotation) is tuple:
        if isinstance(value, dict):
            return tuple(f"{column}={wanted}" for column, wanted in value.items())
        return tuple(map(str, value if isinstance(value, list | tuple) else [value] * bool(value)))
    kind = annotation if get_origin(annotation) in (None, Literal) else get_args(annotation)[0]
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    if value in get_args(kind):
        return value
    if (kind is str and isinstance(value, str | int)) or (kind is float and is_number):
        return kind(value)
    if kind is int and is_number and value == int(value) and value >= 0:
        return int(value)
    wanted = {str: "text", int: "a whole number, 0 or more", float: "a number"}.get(kind)
    raise DataError(
        Option(name), f" must be {wanted or 'one of ' + ', '.join(get_args(kind))}, not {value!r}"
    )
