"""Folders of published splits: pickled matrices, LightGCN's lists and SELFRec's triples."""

import codecs
import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from disen_ops.data.pickles import Ids, read_pickle
from disen_ops.data.split import PARTS, DataError, Split, numbered
from disen_ops.data.text import decode
from disen_ops.graph import Graph

MAX_SPARSE_IDS = 2_000_000
"""Ids number the rows of the embedding tables, so they must be below this or the edge count."""

_STEMS = {"train": "train|trn|training", "valid": "valid|val|validation|dev", "test": "test|tst"}
_ENDINGS = (r"_?(mat)?\.(pkl|pickle)", r"_index\.pkl", r"\.txt")  # by preference


@dataclasses.dataclass
class _Edges:
    users: Ids
    items: Ids
    shape: tuple[int, int] = (0, 0)


def part_files(folder: Path, endings: tuple[str, ...] = _ENDINGS) -> dict[str, Path]:
    """A folder's file for each part that it has."""
    files = sorted(folder.iterdir())
    found = {}
    for part, stems in _STEMS.items():
        for ending in endings:
            matches = [
                f for f in files if re.fullmatch(f"({stems}){ending}", f.name, re.IGNORECASE)
            ]
            if len(matches) > 1:
                names = " and ".join(file.name for file in matches)
                raise DataError(f"{folder} has more than one {part} file, {names}; keep one")
            if matches:
                found[part] = matches[0]
                break
    return found


def read_research(folder: Path, name: str | None = None) -> Split:
    """Reads the train, valid and test files of a folder. Only the first is needed."""
    files = part_files(folder)
    if "train" not in files:
        raise DataError(
            f"{folder} has no training file, such as train.txt, train.pkl or trn_mat.pkl"
        )
    name = name or folder.resolve().name
    protocol = {"split": "as published", "files": {part: file.name for part, file in files.items()}}
    if all(file.suffix.lower() == ".txt" for file in files.values()) and _has_triples(
        files["train"]
    ):
        parts, user_ids, item_ids = _read_triples(files)
    else:
        parts = {part: _read_numbers(file) for part, file in files.items()}
        user_ids, item_ids = (numbered(size) for size in _checked_shape(parts, files))
    if len(parts["train"].users) == 0:
        raise DataError(f"{files['train']} has no interactions")
    nothing = _Edges(*np.zeros((2, 0), np.int64))
    train, valid, test = (
        Graph.from_edges(edges.users, edges.items, (len(user_ids), len(item_ids))).binary()
        for edges in (parts.get(part, nothing) for part in PARTS)
    )
    return Split(name, train, valid, test, user_ids, item_ids, protocol)


def is_research_file(path: Path) -> bool:
    """Whether a file on its own is a pickle or LightGCN's lists, rather than a table."""
    if path.suffix.lower() != ".txt":
        return path.suffix.lower() in (".pkl", ".pickle")
    with path.open("rb") as file:
        rows = [line.split() for line in itertools.islice(file, 1000) if line.strip()]
    widths = collections.Counter(map(len, rows))
    is_ragged = len(widths) > 2 or (len(widths) == 2 and min(widths.values()) > len(rows) / 20)
    is_numbers = all(b"".join(row).removeprefix(codecs.BOM_UTF8).isdigit() for row in rows)
    return is_ragged and is_numbers and len({row[0] for row in rows}) == len(rows)


def read_file(path: Path) -> Graph:
    edges = _read_numbers(path)
    return Graph.from_edges(edges.users, edges.items, _checked_shape({"": edges}, {"": path}))


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line that is not blank: its number and its fields."""
    for number, line in enumerate(decode(path.read_bytes(), path).splitlines(), 1):
        if fields := line.split():
            yield number, fields


def _has_triples(path: Path) -> bool:
    """Tells `user item weight` from lists of two items, which give each user one line."""
    users, thirds, lines, named = set(), set(), 0, False
    for _, fields in _lines(path):
        if len(fields) != 3:
            return False
        users.add(fields[0])
        thirds.add(fields[2])
        lines, named = lines + 1, named or not "".join(fields).isdecimal()
    return len(users) < lines or named or (lines > 1 and thirds == {"1"})


def _read_triples(files: dict[str, Path]) -> tuple[dict[str, _Edges], list[str], list[str]]:
    users: dict[str, int] = {}
    items: dict[str, int] = {}
    parts = {}
    for part, path in files.items():
        pairs = []
        for number, fields in _lines(path):
            if len(fields) != 3 or not re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", fields[2], re.I):
                raise DataError(
                    f"{path}, line {number}: expected `user item weight`, not {fields[:4]}"
                )
            pairs.append(
                (users.setdefault(fields[0], len(users)), items.setdefault(fields[1], len(items)))
            )
        parts[part] = _Edges(*np.array(pairs, np.int64).reshape(-1, 2).T)
    return parts, list(users), list(items)


def _read_numbers(path: Path) -> _Edges:
    """A pickle; or lines of a user and its items, where a pair is a list of one."""
    if path.suffix.lower() != ".txt":
        return _Edges(*read_pickle(path))
    users, counts = [], []
    items: list[int] = []
    for number, fields in _lines(path):
        if not "".join(fields).isdecimal() or max(map(len, fields)) > 18:
            bad = next(field for field in fields if not field.isdecimal() or len(field) > 18)
            raise DataError(
                f"{path}, line {number}: expected a user and its items as whole numbers, not"
                f" {bad[:40]!r}; for ids that are text, use a table such as train.csv"
            )
        users.append(int(fields[0]))
        counts.append(len(fields) - 1)
        items += map(int, fields[1:])
    listed = np.array(users, np.int64)  # a user with no items still counts
    return _Edges(listed.repeat(counts), np.array(items, np.int64), (max(users, default=-1) + 1, 0))


def _checked_shape(parts: dict[str, _Edges], files: dict[str, Path]) -> list[int]:
    limit = max(MAX_SPARSE_IDS, sum(len(edges.users) for edges in parts.values()))
    shape = [0, 0]
    for part, edges in parts.items():
        for axis, (kind, ids) in enumerate({"user": edges.users, "item": edges.items}.items()):
            size = max(edges.shape[axis], int(ids.max(initial=-1)) + 1)
            if size > limit or ids.min(initial=0) < 0:
                found = size - 1 if size > limit else ids.min()
                raise DataError(
                    f"{files[part]} has {kind} ids that reach {found}, but here ids number the rows"
                    f" of a table and must be from 0 to {limit - 1}; for other ids, use a CSV file"
                )
            shape[axis] = max(shape[axis], size)
    return shape
