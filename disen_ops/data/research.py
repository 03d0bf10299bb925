"""Folders of splits: tables, pickled matrices, LightGCN's lists and SELFRec's triples."""

import dataclasses
from pathlib import Path

from disen_ops.common.errors import DataError
from disen_ops.common.team import ALONE, Team
from disen_ops.data.holdout import split_as_given
from disen_ops.data.options import SPLIT_OPTIONS, DataOptions
from disen_ops.data.read import folders
from disen_ops.data.read.decisions import Kind, ReadOptions
from disen_ops.data.read.events import to_events
from disen_ops.data.read.rows import Rows
from disen_ops.data.read.sources import read_file
from disen_ops.data.split import PARTS, Split


def read_research(folder: Path, given: DataOptions | None = None, team: Team = ALONE) -> Split:
    """Reads the train, valid and test files of a folder. Only the first is needed."""
    options = ReadOptions.of(given or DataOptions(), team)
    options.refuse(SPLIT_OPTIONS, f"{folder}, which is already split")
    options = dataclasses.replace(options, split="random")  # so that no time is read
    if "train" not in (parts := folders.part_files(folder)):
        raise DataError(f"{folder} has no training file, such as train.txt or trn_mat.pkl")
    train: Kind = "lists" if ".txt" in parts["train"][0].name.lower() else "table"
    sources: list[Rows] = []
    each = dataclasses.replace(options, train_kind=train)
    for file in (file for files in parts.values() for file in files):
        sources.append(read_file(file, each))
        train = sources[0].decided.kind or train
        each = dataclasses.replace(each.after(sources[-1].decided), train_kind=train)
    if unread := folders.unread_files(folder, parts):
        sources[0].notes.append(f"not read, as their names are not the usual: {', '.join(unread)}")
    if options.time_column or options.time_format:
        sources[0].notes.append("the times are not used, as the folder is already split")
    is_table = train == "table"
    events = to_events(sources, options, str(folder))
    events.protocol = {
        "split": "as given" if is_table else "as published",
        "files": {part: ", ".join(file.name for file in files) for part, files in parts.items()},
    } | events.protocol
    numbers = [PARTS.index(part) for part, files in parts.items() for _ in files]
    return split_as_given(folder.resolve().name, events, numbers, options, mask_valid=is_table)
