"""Items' titles, from a text table with a row for each."""

import csv
import re
from pathlib import Path

from disen_ops.data.read.columns import candidates
from disen_ops.data.read.text import read_lines
from disen_ops.serving.recommender import Recommender

_TITLE = re.compile(r"(?i)([a-z]+[ _-]?)?(title|name)(:\w+)?|description")


def read_titles(path: Path, run: Recommender) -> dict[str, str]:
    """A header may name the columns. Else the id is the first, and the title the second."""
    lines, known = read_lines(path), {i for p in run.problems for i in p.domain.item_ids}

    def read(delimiter: str) -> dict[str, str]:
        text = [line.replace("::", "\t") for line in lines] if delimiter == "::" else lines
        reader = csv.reader(text, delimiter=delimiter.replace("::", "\t"), skipinitialspace=True)
        try:
            rows = [[field.strip() for field in row] for row in reader]
        except csv.Error:
            return {}
        header = rows[0] if rows and not known.intersection(rows[0]) else []
        named = [place for place, name in enumerate(header) if name.lower() == "id"]
        ids = [*candidates(header, "item"), *named, 0][0]
        offered = [p for p, name in enumerate(header) if p != ids and _TITLE.fullmatch(name)]
        titles = [*offered, int(ids == 0)][0]
        whole = (row for row in rows if len(row) > max(ids, titles))
        return {row[ids]: row[titles] for row in whole if row[ids] in known and row[titles]}

    if not (found := max(map(read, ["\t", "::", "|", ";", ","]), key=len)):
        raise ValueError(
            f"{path} has a title for none of the run's items, such as {min(known)!r}; it needs a"
            " column of ids and one of titles"
        )
    return found
