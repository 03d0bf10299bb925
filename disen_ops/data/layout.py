"""The layout of delimited text, from its first lines. DuckDB is then told all of it."""

import collections
import csv
import dataclasses
import re

from disen_ops.data.columns import candidates, find_columns
from disen_ops.data.options import DataOptions
from disen_ops.data.split import DataError

_DELIMITERS = ("::", "\t", ",", ";", "|", " ")
_NUMBER = re.compile(r"[-+]?\d[\d.,/:T +Z-]*")  # or a date
_ASIN, _REVIEWER = re.compile(r"B[0-9A-Z]{9}|\d{9}[\dX]"), re.compile(r"A[0-9A-Z]{7,}")


@dataclasses.dataclass(frozen=True)
class Layout:
    delimiter: str
    skip: int
    """Lines before the first row of data."""
    names: list[str]
    has_header: bool
    places: dict[str, int]


def _fields(line: str, delimiter: str) -> list[str]:
    line = line[:100_000].rstrip("\n")  # within the csv module's limit on a field
    if len(delimiter) > 1:
        return line.split(delimiter)
    return [f.strip() for f in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def find_layout(lines: list[str], options: DataOptions, where: str) -> Layout:
    """The header is the first row that names the user and the item columns."""
    tables = {delimiter: [_fields(line, delimiter) for line in lines] for delimiter in _DELIMITERS}
    widths = {
        delimiter: collections.Counter(len(row) for row in rows if any(row))
        for delimiter, rows in tables.items()
    }
    if not widths[","]:
        raise DataError(f"{where} is empty")
    usual = {d: counts.most_common(1)[0][0] if counts else 0 for d, counts in widths.items()}
    # Spaces come last, and only where they shape the rows: a title may say "user item export".
    for delimiter, rows in tables.items():
        if delimiter == " " and (usual[" "] < 2 or sum(width > 1 for width in usual.values()) > 1):
            continue
        for number, row in enumerate(rows):
            if all(candidates(row, role, options) for role in ("user", "item")):
                return Layout(delimiter, number + 1, row, True, find_columns(row, options, where))

    delimiter = next((d for d in _DELIMITERS if usual[d] > 1), "")
    if not delimiter:
        raise DataError(
            f"{where} has one column, but needs a user and an item; it begins {lines[0][:60]!r}"
        )
    width, rows = usual[delimiter], tables[delimiter]
    full = [number for number, row in enumerate(rows) if len(row) == width and all(row[:2])]
    if not full:
        raise DataError(f"{where} has no header, and no ids in its first two columns")
    start, body = full[0], [rows[number] for number in full[1:]]
    numeric = [
        place for place in range(width) if body and all(_NUMBER.fullmatch(r[place]) for r in body)
    ]
    if any(not _NUMBER.fullmatch(rows[start][place]) for place in numeric):
        return Layout(
            delimiter, start + 1, rows[start], True, find_columns(rows[start], options, where)
        )
    if not numeric and None in (options.user_column, options.item_column):
        raise DataError(
            f"{where}: cannot tell whether {rows[start][:6]} is a header. If it is, name two of its"
            " columns with --user-column and --item-column; if not, give their positions, from 1"
        )
    names = [f"column {place + 1}" for place in range(width)]
    known = _usual_order([rows[start], *body], numeric)
    # Anything above that could be a short row is left for the reader to count.
    skip = next(number for number, row in enumerate(rows) if len(row) > 1 and all(row[:2]))
    return Layout(delimiter, skip, names, False, find_columns(names, options, where, known))


def _usual_order(rows: list[list[str]], numeric: list[int]) -> dict[str, int]:
    """With no header: user, item, rating, time. Amazon's 2018 files begin with the item."""
    item_first = all(_ASIN.fullmatch(row[0]) and _REVIEWER.fullmatch(row[1]) for row in rows)
    order = {"user": int(item_first), "item": int(not item_first)}
    for place in numeric:
        if 2 <= place <= 3:
            order.setdefault(
                "time" if all(len(row[place]) >= 8 for row in rows) else "rating", place
            )
    return order
