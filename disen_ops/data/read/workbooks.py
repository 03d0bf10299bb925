"""The one sheet of a workbook that holds interactions, by way of CSV."""

import csv
import dataclasses
import io
from collections.abc import Callable
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported

from disen_ops.common.errors import DataError, Option
from disen_ops.data.ids import as_texts
from disen_ops.data.read.columns import candidates
from disen_ops.data.read.decisions import ReadOptions
from disen_ops.data.read.rows import Rows
from disen_ops.data.read.text import Text

Grid = list[list[str]]


def read_workbook(
    file: IO[bytes], options: ReadOptions, where: str, read: Callable[[Text, ReadOptions], Rows]
) -> Rows:
    """`read` reads a sheet's text."""
    unused = "delimiter", "multiline", "layout", "encoding"
    options.refuse(unused, f"{where}, which is a workbook")
    as_csv = dataclasses.replace(
        options, delimiter=",", multiline="yes", layout="table", sheet=None
    )
    file.seek(0)
    try:
        book = CalamineWorkbook.from_filelike(file)
        names = book.sheet_names
        chosen = options.sheet or next((n for n in names if n == options.earlier.sheet), None)
        grids = {n: _grid(book, n) for n in names if chosen in (None, n)}
    except CalamineError as error:
        raise DataError(f"{where} is a damaged or locked workbook: {error}") from None
    if not any(_may_be_interactions(grid) for grid in grids.values()):
        tried = sorted(grids, key=lambda name: len(grids[name]))[-1:]
    else:
        tried = [name for name, grid in grids.items() if _may_be_interactions(grid)]
    if len(tried) != 1:
        raise DataError(f"{where} has the sheets {names}; choose with ", Option("sheet"))
    csv.writer(text := io.StringIO()).writerows(grids[name := tried[0]])
    rows = read(Text(io.BytesIO(text.getvalue().encode()), f"{where}, sheet {name!r}"), as_csv)
    rows.notes += [f"read from the sheet {name!r}"] * (len(names) > 1)
    rows.decided.sheet = name
    return rows


def _grid(book: CalamineWorkbook, name: str) -> Grid:
    """The cells as text. One that is merged over several rows holds for each of them."""
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    cells: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in cells[top + 1 : bottom + 1]:
            row[left : left + 1] = cells[top][left : left + 1]
    margin = sheet.start[1] if sheet.start else 0
    # A cell keeps 15 digits, so a longer number is shown as the spreadsheet shows it.
    return [
        as_texts([f"{v:E}" if type(v) is float and v >= 1e15 else v for v in row[margin:]])
        for row in cells
    ]


def _may_be_interactions(grid: Grid) -> bool:
    """Not notes in one column, nor a list of users or of items with a row for each."""
    rows = [row for row in grid if sum(map(bool, row)) > 1]
    if len(rows) < 2:
        return False
    named = [found for role in ("user", "item") if (found := candidates(rows[0], role))]
    return named != [[0]] or len({row[0] for row in rows}) < len(rows)
