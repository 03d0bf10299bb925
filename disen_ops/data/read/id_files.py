"""A file with an id on each line."""

import csv
import re
from collections.abc import Container
from pathlib import Path

from disen_ops.common.errors import DataError
from disen_ops.data.read.columns import candidates
from disen_ops.data.read.text import read_lines

_DELIMITERS = "\t,;|"


def read_ids(path: Path, known: Container[str] = ()) -> list[str]:
    """The ids, without their quotes and without a header such as `item_id`.

    A line that is one of the `known` ids is taken as it stands, whatever it holds.
    """
    lines = read_lines(path)
    ids = []
    for line in lines:
        if line in known:
            ids.append(line)
            continue
        delimiter, fields = _fields(line)
        if len(fields) <= 1:
            ids += fields
        elif any(field in known for field in fields) or _is_table(lines, delimiter, known):
            raise DataError(
                f"{path} has more than one column, as in {line[:60]!r}; it must hold one id a"
                f" line, in quotes if the id holds {delimiter!r}"
            )
        else:
            ids.append(line)
    has_header = bool(ids) and ids[0] not in known and _is_header(ids[0])
    return ids[has_header:]


def _fields(line: str) -> tuple[str, list[str]]:
    """The delimiter that divides a line, if any does, and the fields that are not empty."""
    outside = re.sub(r'"(?:[^"]|"")*"', "", line)
    delimiter = next((mark for mark in _DELIMITERS if mark in outside), ",")
    fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return delimiter, [field.strip() for field in fields if field.strip()]


def _is_table(lines: list[str], delimiter: str, known: Container[str]) -> bool:
    return all(delimiter in line and line not in known for line in lines)


def _is_header(name: str) -> bool:
    return name.casefold() in ("id", "ids", "users") or any(
        candidates([name], role) for role in ("user", "item")
    )
