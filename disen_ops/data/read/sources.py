"""A file of any format as `Rows`. Its content tells the format, and nothing is copied to disk."""

import bz2
import csv
import dataclasses
import gzip
import io
import itertools
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]

from disen_ops.common.errors import DataError
from disen_ops.data.ids import spelled
from disen_ops.data.options import COLUMN_OPTIONS, FILE_OPTIONS, DataOptions
from disen_ops.data.read import typed
from disen_ops.data.read.delimited import lines_of, read_delimited
from disen_ops.data.read.layout import find_kind, find_layout
from disen_ops.data.read.pickles import read_pickle
from disen_ops.data.read.rows import HEAD, Kind, Rows
from disen_ops.data.read.text import Text
from disen_ops.data.read.values import widened

_DELIMITED_OPTIONS = "delimiter", "header", "multiline"
_NO_COLUMNS = *COLUMN_OPTIONS, "time_column", "time_format"
_COMPRESSED: dict[bytes, Any] = {
    rb"\x1f\x8b": ("gzip", gzip.open),
    rb"BZh\d(1AY|\x17rE)": ("bzip2", bz2.open),
    rb"\xfd7zXZ": ("xz", lzma.open),
    rb"\x28\xb5\x2f\xfd": ("zstd", lambda file: pa.CompressedInputStream(file, "zstd")),
}
_DAMAGE = EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException, OSError


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self.start, self.rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self.start.readinto(buffer) or self.rest.readinto(buffer)  # type: ignore[attr-defined]


def read_file(path: Path, options: DataOptions, train: Kind | None = None) -> Rows:
    """`-` is standard input. For `train`, see `find_kind`."""
    if str(path) == "-":
        return _read(sys.stdin.buffer, "standard input", options, train)
    with path.open("rb") as file:
        if path.suffix.lower() in (".pkl", ".pickle"):
            return read_matrix(*read_pickle(file, str(path)), options, str(path))
        return _read(file, str(path), options, train)


def read_matrix(
    users: Any, items: Any, values: Any, shape: tuple[int, int], options: DataOptions, where: str
) -> Rows:
    """Entries whose values, if there are any, are ratings."""
    options.refuse([*FILE_OPTIONS, *_NO_COLUMNS], f"{where}, which is a matrix")
    columns = {"user": users.astype(np.int64), "item": items.astype(np.int64)}
    if values is None:
        options.refuse(["min_rating"], f"{where}, which holds no values")
    else:
        columns["rating"] = widened(pa.array(values.astype(values.dtype.newbyteorder("="))))
    return Rows(where, {}, [pa.table(columns)], len(users), kind="matrix", shape=shape)


def _read(file: IO[bytes], where: str, options: DataOptions, train: Kind | None) -> Rows:
    start = file.read(512)
    if is_seekable := isinstance(file, io.BufferedReader) and file.seekable():
        file.seek(-len(start), io.SEEK_CUR)
    else:
        file = io.BufferedReader(_Rejoined(start, file))
    kind = "text"
    try:
        for magic, (name, opener) in _COMPRESSED.items():
            if re.match(magic, start):
                kind = name
                return _read(opener(file), where, options, train)
        if start[257:262] == b"ustar":
            raise DataError(
                f"{where} is a tar archive; unpack it, and give the table or the folder"
            )
        if not (magic_found := re.match(rb"PAR1|ARROW1|FEA1|PK\x03\x04|\xd0\xcf\x11\xe0", start)):
            return _read_text(Text(file, where, options.encoding), options, train)
        file = file if is_seekable else io.BytesIO(file.read())
        kind = {b"PA": "Parquet", b"PK": "zip", b"\xd0\xcf": "Excel"}.get(
            magic_found[0][:2], "Feather"
        )
        if kind == "zip" and not {"xl/workbook.xml", "xl/workbook.bin", "content.xml"} & set(
            (archive := zipfile.ZipFile(file)).namelist()
        ):
            return _read(_only_member(archive, where), where, options, train)
        if kind in ("zip", "Excel"):
            return _read_workbook(file, options, where)
        options.refuse(FILE_OPTIONS, f"{where}, which is {kind}")
        if kind == "Parquet":
            return typed.read_parquet(file, options, where)
        table = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
        return typed.read_frame(table, options, where)
    except _DAMAGE as error:
        if kind == "text" or isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        cause = str(error).partition("\n")[0]
        raise DataError(f"{where} is a damaged {kind} file: {cause}") from None


def _only_member(archive: zipfile.ZipFile, where: str) -> IO[bytes]:
    names = [n for n in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX)|/$", n)]
    if len(names) != 1:
        raise DataError(
            f"{where} is a zip archive of {len(names)} files, {names[:5]}; unpack it, and give the"
            " table or the folder"
        )
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or an unknown method
        raise DataError(f"cannot read {where}: {error}") from None


def _read_workbook(file: IO[bytes], options: DataOptions, where: str) -> Rows:
    """The one sheet that holds interactions, by way of CSV."""
    from python_calamine import CalamineError, CalamineWorkbook

    options.refuse(
        ["delimiter", "multiline", "layout", "encoding"], f"{where}, which is a workbook"
    )
    as_csv = dataclasses.replace(
        options, delimiter=",", multiline="yes", layout="table", sheet=None
    )
    file.seek(0)
    try:
        book = CalamineWorkbook.from_filelike(file)
        names = [name for name in book.sheet_names if options.sheet in (None, name)]
        grids = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python()
            for name in names
        }
    except CalamineError as error:
        raise DataError(f"{where} is a damaged or locked workbook: {error}") from None
    found, errors = {}, []
    for name, grid in sorted(grids.items(), key=lambda sheet: -len(sheet[1])):
        # A cell keeps 15 digits, so a longer number is shown as the spreadsheet shows it.
        cells = ([f"{v:E}" if type(v) is float and v >= 1e15 else v for v in row] for row in grid)
        csv.writer(text := io.StringIO()).writerows(map(spelled, cells))
        try:
            sheet = Text(io.BytesIO(text.getvalue().encode()), f"{where}, sheet {name!r}")
            found[name] = _read_text(sheet, as_csv, None)
        except DataError as error:
            if not found:
                errors.append(error)
    if errors and not found:
        raise errors[0]
    if errors or len(found) != 1:  # a longer sheet that cannot be read may be the one meant
        raise DataError(f"{where} has the sheets {book.sheet_names}; choose with --sheet")
    ((name, rows),) = found.items()
    rows.notes += [f"read from the sheet {name!r}"] * (len(book.sheet_names) > 1)
    return rows


def _read_text(text: Text, options: DataOptions, train: Kind | None) -> Rows:
    where, blocks = text.where, iter(text)
    first = next(blocks, b"")
    if not re.search(rb"[^\s,;]", first):
        if train is None:
            raise DataError(f"{where} is empty")
        return Rows(where, kind=train, shape=(0, 0))
    lines = first[: 1 << 16].split(b"\n")
    lines = lines if len(lines) > HEAD else first.split(b"\n", HEAD)
    head = b"\n".join(lines[:HEAD]).decode()
    if head.count("\0") > len(head) / 4 or re.search("[\1-\7].*[\1-\7]", head[:20], re.DOTALL):
        raise DataError(
            f"{where} is not a table in any known format; if it is UTF-16 with no byte order mark,"
            " give --encoding utf-16-le"
        )
    options.refuse(["sheet"], f"{where}, which is text")
    if re.match(r'\s*(\[\s*[\[{\]]|\{\s*["}])|(.*\n){1,2}\{"\w', head):
        options.refuse([*_DELIMITED_OPTIONS, "layout"], f"{where}, which is JSON")
        rows = typed.read_json(itertools.chain([first], blocks), options, where)
    elif (kind := find_kind(first, options, where, train)) != "table":
        rows = _read_lists(itertools.chain([first], blocks), kind, options, where)
    else:
        layout = find_layout(head, options, where)
        body = first[sum(len(line) + 1 for line in lines[: layout.skip]) :]
        rows = read_delimited(itertools.chain([body], blocks), layout, options, where)
        if train not in (None, "table") and not layout.has_header and layout.width == 3:
            rows.kind = "triples"
        if titles := sum(bool(line.strip()) for line in lines[: layout.skip]) - layout.has_header:
            rows.notes += [f"lines above the table, not read: {titles}"] * (titles > 0)
    rows.encoding = text.encoding
    return rows


def _read_lists(blocks: Iterable[bytes], kind: Kind, options: DataOptions, where: str) -> Rows:
    """Lines of a user and its items. Ids that are all whole numbers are row numbers."""
    unused = *_NO_COLUMNS, "min_rating", "header", "multiline"
    options.refuse(unused, f"{where}, which holds lists of items; see --layout")
    rows, line = Rows(where, kind=kind, shape=(0, 0)), 0
    for block in blocks:
        mark = options.separator()
        lines = lines_of(block.replace(mark.encode(), b"\t") if mark else block)
        is_whole = pc.match_substring_regex(lines, r"^\s*(\d{1,18}\s+)*$")
        if is_whole.false_count and not options.layout:
            bad = pc.index(is_whole, False).as_py()
            raise DataError(
                f"{where}, line {line + bad + 1}: expected a user and its items as whole numbers,"
                f" not {lines[bad].as_py().strip()[:60]!r}; for ids that are text, give --layout"
            )
        rows.shape = None if is_whole.false_count else rows.shape
        lines = pc.ascii_trim_whitespace(lines)
        fields = pc.split_pattern(lines, "\t") if mark else pc.ascii_split_whitespace(lines)
        typed.add_typed(
            rows, {"user": pc.list_element(fields, 0), "item": pc.list_slice(fields, 1)}
        )
        line += len(lines)
    return rows
