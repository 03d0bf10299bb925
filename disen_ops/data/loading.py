"""From whatever the user names or passes, to a split."""

import dataclasses
import difflib
import os
import re
from pathlib import Path
from typing import Any

from disen_ops.common.errors import DataError, Option
from disen_ops.common.team import ALONE, Team
from disen_ops.data import published
from disen_ops.data.cross_domain import cdrib_sibling, cross_split, read_cdrib
from disen_ops.data.holdout import described, held_out, whole
from disen_ops.data.options import FILE_OPTIONS, SPLIT_OPTIONS, DataOptions
from disen_ops.data.read import folders
from disen_ops.data.read.decisions import ReadOptions
from disen_ops.data.read.events import to_events
from disen_ops.data.read.rows import Rows
from disen_ops.data.read.sources import read_files, read_matrix
from disen_ops.data.read.typed import read_frame
from disen_ops.data.research import read_research
from disen_ops.data.split import CrossSplit, Split
from disen_ops.graph import Graph

_ALL = [field.name for field in dataclasses.fields(DataOptions)]


def load_data(
    first: Any,
    second: Any = None,
    options: DataOptions | None = None,
    seed: int = 0,
    *,
    domains: int | None = None,
    team: Team = ALONE,
) -> Split | CrossSplit:
    """One domain or two, as the sources hold; `domains` demands that many.

    Each member of a `team` keeps a share of what it reads. A ready split stays as it is.
    """
    is_two = second is not None or isinstance(first, CrossSplit)
    if domains == 1 and is_two:
        raise DataError("this model takes one domain, but the data has two")
    if domains is None and not is_two and isinstance(first, str | os.PathLike):
        is_two = cdrib_sibling(first := locate(first)) is not None
    if is_two or domains == 2:
        return load_domains(first, second, options, seed, team)
    return load_split(first, options, seed, team)


def load_split(
    source: Any, options: DataOptions | None = None, seed: int = 0, team: Team = ALONE
) -> Split:
    """One domain, from a path, a data set's name, a data frame, a scipy matrix or a `Split`."""
    options = options or DataOptions()
    options.refuse(["cold_share"], "one domain")
    return _load(source, options, seed, team, is_whole=False)


def load_domains(
    first: Any,
    second: Any = None,
    options: DataOptions | None = None,
    seed: int = 0,
    team: Team = ALONE,
) -> CrossSplit:
    """Two domains: a CDRIB folder or name, or any two sources with users in common."""
    options = options or DataOptions()
    if isinstance(first, CrossSplit) and second is None:
        options.refuse(_ALL, "a CrossSplit, which is already split")
        return first
    paths = [locate(s) for s in (first, second) if isinstance(s, str | os.PathLike)]
    sibling = cdrib_sibling(paths[0]) if paths else None
    # Given both halves of that layout, their equal ids must still not be taken for one person.
    if sibling and (second is None or (len(paths) == 2 and paths[1].resolve() == sibling)):
        options.refuse(_ALL, f"{paths[0]}, which is already split")
        return read_cdrib(paths[0], team)
    if second is None:
        raise DataError(
            "DisCo needs two domains: give two sources, or a folder <a>_<b> with <b>_<a> beside it"
        )
    each = dataclasses.replace(options, cold_share=DataOptions.cold_share)
    if "cold_share" in options.changed():
        options.refuse(
            SPLIT_OPTIONS, "users who are held out at random, with ", Option("cold_share")
        )
        each = dataclasses.replace(each, split="random")
    a, b = (_load(source, each, seed, team, is_whole=True) for source in (first, second))
    return cross_split(a, b, options, seed)


def locate(source: str | os.PathLike[str]) -> Path:
    """A file, a folder, a pattern or `-`; or a published split, downloaded if need be."""
    path, names = Path(source).expanduser(), published.sources()
    if path.exists() or str(source) == "-":
        return path
    if str(source) in names:
        return published.fetch(str(source))
    if folders.matching(str(path)):
        return path
    if "*" in str(source):
        raise DataError(f"no file matches {source}")
    close = difflib.get_close_matches(str(source), names, n=1)
    hint = f"did you mean {close[0]}?" if close else f"the names are {', '.join(names)}"
    raise DataError(f"{source} is not a file, a folder or a data set's name; {hint}")


def _load(source: Any, options: DataOptions, seed: int, team: Team, *, is_whole: bool) -> Split:
    if isinstance(source, Split):
        options.refuse(_ALL, "a Split, which is already read and split")
        return source
    path = locate(source) if isinstance(source, str | os.PathLike) else None
    if path and path.is_dir() and "train" in folders.part_files(path):
        return read_research(path, options, team)
    reading = ReadOptions.of(options, team)
    sources, where = read_source(path or source, reading)
    if options.split == "random" and (options.time_column or options.time_format):
        sources[0].notes.append("the times are not used, as the split is not by time")
    name = re.sub(r"\..*|^-$|.*[*?].*", "", path.name) if path else ""
    data = whole(name or "data", to_events(sources, reading, where), options)
    return described(data, {}, seed) if is_whole else held_out(data, options, seed)


def read_source(source: Any, options: ReadOptions) -> tuple[list[Rows], str]:
    """The rows of each part of a table, and what messages call it."""
    if isinstance(source, str | os.PathLike):
        path = locate(source)
        files = folders.files_of(path)
        keys = folders.partition_keys(path, files)
        for condition in options.conditions():
            if condition.column in keys:
                pattern = path / "**" / keys[condition.column] / "**"
                raise DataError(
                    f"{path}: {condition.column!r} is in the folders' names, which ",
                    Option("where"),
                    f" does not read; give a pattern such as '{pattern}'",
                )
        sources = read_files(files, options)
        for example in list(keys.values())[:1]:
            sources[0].notes.append(f"the folders' names, such as {example}, are not read")
        return sources, str(path)
    if isinstance(source, Graph) or hasattr(source, "tocoo"):
        matrix = (source.to_scipy() if isinstance(source, Graph) else source).tocoo(copy=True)
        if matrix.ndim != 2 or matrix.dtype.kind == "c":
            raise DataError("a matrix must have two axes, users and items, and real values")
        matrix.sum_duplicates()
        entries = matrix.row, matrix.col, matrix.data, matrix.shape
        return [read_matrix(*entries, options, "the matrix")], "the matrix"
    options.refuse(FILE_OPTIONS, "a data frame")
    return [read_frame(source, options, "the table")], "the table"
