"""Which rows pass the conditions of `where`."""

import dataclasses
import operator
import re

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

from disen_ops.common.errors import DataError, Option
from disen_ops.data.read import values
from disen_ops.data.read.decisions import Decisions, ReadOptions
from disen_ops.data.read.numbering import Coded, Mask
from disen_ops.data.read.values import Floats

_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


@dataclasses.dataclass
class Filter:
    """A table's `where`. It adds to `decided` and to `notes`."""

    options: ReadOptions
    decided: Decisions
    has_decimal_commas: bool
    notes: list[str]
    where: str

    def passing(self, name: str, column: Coded, kept: Mask) -> Mask:
        """By all the conditions on one column. Values that are wanted with `=` are alternatives."""
        conditions = [c for c in self.options.conditions() if c.column == name]
        passes = np.ones_like(kept)
        for sign in ("=", "!="):
            if listed := [c.value for c in conditions if c.operator == sign]:
                passes &= self._among(name, column, listed, is_wanted=sign == "=") == (sign == "=")
        for _, sign, bound in (c for c in conditions if c.operator in _COMPARISONS):
            holds = column.used_by(kept) & ~values.is_missing(column.values)
            if holds.any():
                left, right = self._comparable(name, column.values.filter(holds), bound)
                holds[holds.copy()] = _COMPARISONS[sign](left, right)
            passes &= holds[column.codes]
        return passes

    def _among(self, name: str, column: Coded, listed: list[str], *, is_wanted: bool) -> Mask:
        found = [column.among(_spellings(value)) for value in listed]
        pairs = zip(listed, found, strict=True)
        absent = [value for value, rows in pairs if not column.team.any(rows)]
        if absent and not self.options.is_update:
            known = ", ".join(map(repr, list(column.counts(np.ones_like(found[0])))[:10]))
            self.notes.append(f"{name} is never {absent[0]!r}; its values include {known}")
            if is_wanted and absent == listed:
                raise DataError(f"{self.where}: {self.notes[-1]}; see ", Option("where"))
        return np.asarray(np.any(found, axis=0))

    def _comparable(self, name: str, texts: pa.Array, bound: str) -> tuple[Floats, float]:
        """A column's values and a bound: both as numbers, or both as seconds since 1970."""
        options, decided = self.options, self.decided
        if not np.isnan(number := values.numbers(pa.array([bound]))[0]):
            what = f"{self.where}: in {name!r}, the value"
            return values.amounts(texts, options.decimal, self.has_decimal_commas, what), number
        if not re.match(r"\d{4}-\d\d", bound):
            raise DataError(
                Option("where"), f" compares with a number or a time such as 2024-01-31: {bound!r}"
            )
        moment = values.times(pa.array([bound]), None, self.where)[0][0]
        # `time_format` describes the time column, which may be another one.
        is_time = decided.columns.get("time", name).casefold() == name.casefold()
        spelling = (options.time_format if is_time else None) or decided.date_formats.get(name)
        times, formats = values.times(texts, spelling, self.where)
        if len(formats) == 1:
            decided.date_formats[name] = formats[0]
        seconds = times if formats else values.as_seconds(times)
        if not formats and not values.are_seconds(seconds):
            raise DataError(
                f"{self.where}: {name!r} holds numbers that are not plainly times; compare it with"
                " a number in ",
                Option("where"),
            )
        return seconds, moment


def _spellings(value: str) -> list[str]:
    """A file may hold 4.0 where a data frame holds 4."""
    if whole := re.fullmatch(r"(-?\d+)(\.0)?", value):
        return [whole[1], f"{whole[1]}.0"]
    return [value] if value else values.MISSING
