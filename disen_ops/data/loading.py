"""From whatever the user names or passes, to a split."""

import dataclasses
import difflib
import os
from pathlib import Path
from typing import Any

import torch

from disen_ops.data import published, research
from disen_ops.data.cross_domain import cdrib_sibling, cold_start_split, read_cdrib
from disen_ops.data.options import DataOptions
from disen_ops.data.split import PARTS, CrossSplit, DataError, Split, numbered
from disen_ops.data.splitting import split_events
from disen_ops.data.tables import Events, read_table
from disen_ops.graph import Graph

_TABLE_ENDINGS = (r"\.(csv|tsv|parquet|jsonl?|inter)(\.gz)?",)


def locate(source: str | os.PathLike[str]) -> Path:
    """A file or a folder; or a published split, downloaded if need be."""
    path, names = Path(source).expanduser(), published.sources()
    if path.exists():
        return path
    if str(source) in names:
        return published.fetch(str(source))
    close = difflib.get_close_matches(str(source), names, n=1)
    hint = f"did you mean {close[0]}?" if close else f"the names are {', '.join(names)}"
    raise DataError(f"{source} is not a file, a folder or a data set's name; {hint}")


def load_split(source: Any, options: DataOptions | None = None, seed: int = 0) -> Split:
    """One domain, from a path, a data set's name, a data frame, a scipy matrix or a `Split`."""
    options = options or DataOptions()
    if isinstance(source, Split):
        return source
    if isinstance(source, Graph) or hasattr(source, "tocoo"):
        return split_events("data", _matrix_events(source, options), options, seed)
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "columns"):
            raise DataError(
                f"expected a path, a data frame or a scipy matrix, not a {type(source).__name__}"
            )
        return split_events("data", read_table(source, options), options, seed)
    path = locate(source)
    if path.is_dir():
        if "train" in (files := research.part_files(path, _TABLE_ENDINGS)):
            return _read_table_folder(path, files, options)
        _refuse_options(path, options, allowed=())
        return research.read_research(path)
    name = path.name.partition(".")[0] or "data"
    if research.is_research_file(path):
        return split_events(name, _matrix_events(research.read_file(path), options), options, seed)
    return split_events(name, read_table(path, options), options, seed)


def load_domains(
    first: Any, second: Any = None, options: DataOptions | None = None, seed: int = 0
) -> CrossSplit:
    """Two domains: a CDRIB folder or name, or any two sources with users in common."""
    options = options or DataOptions()
    if isinstance(first, CrossSplit):
        return first
    paths = [locate(s) for s in (first, second) if isinstance(s, str | os.PathLike)]
    # Given both halves of that layout, their equal ids must still not be taken for one person.
    is_cdrib_pair = len(paths) == 2 and paths[1].resolve() == cdrib_sibling(paths[0])
    if second is None or (is_cdrib_pair and research.part_files(paths[0])):
        if not paths:
            raise DataError("DisCo needs two domains: give two tables")
        _refuse_options(paths[0], options, allowed=())
        return read_cdrib(paths[0])
    if misplaced := {"split", "valid_share", "test_share"} & set(_given(options)):
        raise DataError(f"{_flag(misplaced.pop())} does not apply to two domains; see --cold-share")
    whole = dataclasses.replace(
        options, valid_share=0, test_share=0, cold_share=DataOptions.cold_share
    )
    a, b = (load_split(source, whole, seed) for source in (first, second))
    return cold_start_split(a, b, seed=seed, cold_share=options.cold_share)


def load_data(
    first: Any,
    second: Any = None,
    options: DataOptions | None = None,
    seed: int = 0,
    *,
    domains: int | None = None,
) -> Split | CrossSplit:
    """One domain or two, as the sources hold; `domains` demands that many."""
    if domains == 1 and (second is not None or isinstance(first, CrossSplit)):
        raise DataError("this model takes one domain, but the data has two")
    is_pair = isinstance(first, str | os.PathLike) and cdrib_sibling(locate(first)) is not None
    if (
        domains == 2
        or second is not None
        or isinstance(first, CrossSplit)
        or (is_pair and not domains)
    ):
        return load_domains(first, second, options, seed)
    return load_split(first, options, seed)


def _given(options: DataOptions) -> list[str]:
    harmless = [("split", "random"), ("dislikes", "keep")]
    return [name for name, value in options.changed().items() if (name, value) not in harmless]


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _refuse_options(folder: Path, options: DataOptions, allowed: tuple[str, ...]) -> None:
    if ignored := [name for name in _given(options) if not name.endswith(allowed)]:
        raise DataError(f"{_flag(ignored[0])} does not apply to {folder}, which is already split")


def _matrix_events(matrix: Any, options: DataOptions) -> Events:
    graph = matrix if isinstance(matrix, Graph) else Graph.from_scipy(matrix)
    if unused := [name for name in options.changed() if name.endswith("_column")]:
        raise DataError(
            f"{_flag(unused[0])} needs a table, but the data is a matrix or lists of items"
        )
    rows, cols = graph.edges()
    keep = graph.weight != 0 if options.min_rating is None else graph.weight >= options.min_rating
    dropped = {"rating below the minimum": int((~keep).sum())}
    return Events(
        rows[keep], cols[keep], numbered(graph.shape[0]), numbered(graph.shape[1]), dropped=dropped
    )


def _read_table_folder(folder: Path, files: dict[str, Path], options: DataOptions) -> Split:
    _refuse_options(folder, options, allowed=("_column", "min_rating"))
    parts = {part: read_table(file, options) for part, file in files.items()}
    user_ids = sorted({user for events in parts.values() for user in events.user_ids})
    item_ids = sorted({item for events in parts.values() for item in events.item_ids})

    def renumbered(numbers: torch.Tensor, ids: list[str], everyone: list[str]) -> torch.Tensor:
        places = {name: place for place, name in enumerate(everyone)}
        return torch.tensor([places[name] for name in ids])[numbers]

    def graph(events: Events | None) -> Graph:
        rows = cols = torch.zeros(0)
        if events:
            rows = renumbered(events.users, events.user_ids, user_ids)
            cols = renumbered(events.items, events.item_ids, item_ids)
        return Graph.from_edges(rows, cols, (len(user_ids), len(item_ids))).binary()

    dropped = {
        f"{why} ({part})": n for part, events in parts.items() for why, n in events.dropped.items()
    }
    protocol = {"split": "as given", "columns": parts["train"].columns, "dropped": dropped}
    train, valid, test = (graph(parts.get(part)) for part in PARTS)
    return Split(folder.resolve().name, train, valid, test, user_ids, item_ids, protocol, True)
