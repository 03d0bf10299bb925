"""A file of any format as `Rows`. Its content tells the format, and nothing is copied to disk."""

import bz2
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

from disen_ops.common.errors import DataError, Option
from disen_ops.data.options import COLUMN_OPTIONS, FILE_OPTIONS
from disen_ops.data.read import typed
from disen_ops.data.read.columns import BOTH_IDS
from disen_ops.data.read.decisions import Decisions, Kind, ReadOptions
from disen_ops.data.read.delimited import lines_of, read_delimited
from disen_ops.data.read.layout import find_kind, find_layout
from disen_ops.data.read.pickles import read_pickle
from disen_ops.data.read.rows import HEAD, Rows
from disen_ops.data.read.text import Text
from disen_ops.data.read.values import widened
from disen_ops.data.read.workbooks import read_workbook

_DELIMITED_OPTIONS = "delimiter", "header", "multiline"
_NO_COLUMNS = *COLUMN_OPTIONS, "time_column", "time_format"
_COMPRESSED: dict[bytes, Any] = {
    rb"\x1f\x8b": ("gzip", gzip.open),
    rb"BZh\d(1AY|\x17rE)": ("bzip2", bz2.open),
    rb"\xfd7zXZ": ("xz", lzma.open),
    rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18": ("zstd", lambda f: pa.CompressedInputStream(f, "zstd")),
    rb"\x04\x22\x4d\x18": ("lz4", lambda file: pa.CompressedInputStream(file, "lz4")),
}
_BINARY = {
    rb"PAR1": "Parquet",
    rb"ARROW1": "Feather",
    rb"\xff{4}": "Arrow",
    rb"PK\x03\x04": "zip",
    rb"\xd0\xcf\x11\xe0": "Excel",
}
_WORKBOOK = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_UNPACK, _CONVERT = "unpack it, and give the table or the folder", "save it as CSV or Parquet"
_REFUSED = {
    rb"(?s).{257}ustar": f"a tar archive; {_UNPACK}",
    rb"7z\xbc\xaf|Rar!\x1a": f"a 7z or RAR archive; {_UNPACK}",
    rb"FEA1": f"Feather of version 1; {_CONVERT}",
    rb"\x93NUMPY": f"a NumPy array; {_CONVERT}",
    rb"SQLite format 3\0": f"an SQLite database; {_CONVERT}",
    rb"Obj\x01|ORC[\0-\x1f]": f"Avro or ORC; {_CONVERT}",
    rb"%%MatrixMarket": "a Matrix Market file; in Python, give what scipy.io.mmread returns",
    rb"\d+:\r?\n\d+": "in the Netflix Prize's layout; put each film's id on its ratings' lines",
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


def read_files(paths: Iterable[Path], options: ReadOptions) -> list[Rows]:
    """The parts of one table. One with no header has the layout of the one before it."""
    sources = []
    for path in paths:
        sources.append(read_file(path, options))
        options = options.after(sources[-1].decided)
    tables = [rows for rows in sources if rows.decided.names]
    for one, other in itertools.pairwise(tables):
        places = [[rows.decided.places[role] for role in ("user", "item")] for rows in (one, other)]
        if not any(one.decided.names) and places[0] != places[1]:
            raise DataError(
                f"{one.where} has no header, and {other.where} has its user and item elsewhere;"
                " give each a header, or give the positions of ",
                *BOTH_IDS,
            )
    return sources


def read_file(path: Path, options: ReadOptions) -> Rows:
    """`-` is standard input."""
    if str(path) == "-":
        return _read(sys.stdin.buffer, "standard input", options)
    with path.open("rb") as file:
        if path.suffix.lower() in (".pkl", ".pickle"):
            return read_matrix(*read_pickle(file, str(path)), options, str(path))
        return _read(file, str(path), options)


def read_matrix(
    users: Any, items: Any, values: Any, shape: tuple[int, int], options: ReadOptions, where: str
) -> Rows:
    """Entries whose values, if there are any, are ratings."""
    options.refuse([*FILE_OPTIONS, *_NO_COLUMNS], f"{where}, which is a matrix")
    columns = {"user": users.astype(np.int64), "item": items.astype(np.int64)}
    if values is None:
        options.refuse(["min_rating"], f"{where}, which holds no values")
    else:
        columns["rating"] = widened(pa.array(values.astype(values.dtype.newbyteorder("="))))
    rows = Rows(where, decided=Decisions("matrix"), shape=shape, team=options.team)
    rows.add(pa.table(columns), len(users))
    return rows


def _read(file: IO[bytes], where: str, options: ReadOptions) -> Rows:
    start = file.read(512)
    if is_seekable := isinstance(file, io.BufferedReader) and file.seekable():
        file.seek(-len(start), io.SEEK_CUR)
    else:
        file = io.BufferedReader(_Rejoined(start, file))
    for magic, refusal in _REFUSED.items():
        if re.match(magic, start):
            raise DataError(f"{where} is {refusal}")
    kind = next((name for magic, name in _BINARY.items() if re.match(magic, start)), "text")
    try:
        for magic, (name, opener) in _COMPRESSED.items():
            if re.match(magic, start):
                kind = name
                return _read(opener(file), where, options)
        if kind == "text":
            text = Text(file, where, options.encoding, options.earlier.encoding)
            return _read_text(text, options)
        return _read_binary(file if is_seekable else io.BytesIO(file.read()), kind, options, where)
    except _DAMAGE as error:
        if kind == "text" or isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        cause = str(error).partition("\n")[0]
        raise DataError(f"{where} is a damaged {kind} file: {cause}") from None


def _read_binary(file: IO[bytes], kind: str, options: ReadOptions, where: str) -> Rows:
    if kind == "zip" and not _WORKBOOK & set((archive := zipfile.ZipFile(file)).namelist()):
        return _read(_only_member(archive, where), where, options)
    if kind in ("zip", "Excel"):
        return read_workbook(file, options, where, _read_text)
    options.refuse(FILE_OPTIONS, f"{where}, which is {kind}")
    if kind == "Parquet":
        return typed.read_parquet(file, options, where)
    opener = pa.ipc.open_file if kind == "Feather" else pa.ipc.open_stream
    table = opener(file, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
    return typed.read_frame(table, options, where)


def _only_member(archive: zipfile.ZipFile, where: str) -> IO[bytes]:
    names = [n for n in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX)|/$", n)]
    if "format.npy" in names:
        raise DataError(
            f"{where} is from scipy's save_npz; in Python, give what scipy.sparse.load_npz returns"
        )
    if len(names) != 1:
        raise DataError(f"{where} is a zip archive of {len(names)} files, {names[:5]}; {_UNPACK}")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or an unknown method
        raise DataError(f"cannot read {where}: {error}") from None


def _read_text(text: Text, options: ReadOptions) -> Rows:
    where, blocks = text.where, iter(text)
    first = next(blocks, b"")
    comments = re.match(rb"(%([ %].*)?\n)*", first)[0].count(b"\n")  # type: ignore[index]
    if comments:
        first = b"\n" * comments + first.split(b"\n", comments)[-1]
    if not re.search(rb"[^\s,;]", first):
        return Rows(where, shape=(0, 0))
    lines = first[: 1 << 16].split(b"\n")
    lines = lines if len(lines) > HEAD else first.split(b"\n", HEAD)
    head = b"\n".join(lines[:HEAD]).decode()
    if head.count("\0") > len(head) / 4 or re.search("[\1-\7].*[\1-\7]", head[:20], re.DOTALL):
        raise DataError(
            f"{where} is not a table in any known format; if it is UTF-16 with no byte order mark,"
            " give ",
            Option("encoding", "utf-16-le"),
        )
    options.refuse(["sheet"], f"{where}, which is text")
    if re.match(r'\s*(\[\s*[\[{\]]|\{\s*["}])|(.*\n){1,2}\{"\w', head):
        options.refuse([*_DELIMITED_OPTIONS, "layout"], f"{where}, which is JSON")
        rows = typed.read_json(itertools.chain([first], blocks), options, where)
    elif (kind := find_kind(first, options, where)) != "table":
        rows = _read_lists(itertools.chain([first], blocks), kind, options, where)
    else:
        layout = find_layout(head, options, where)
        body = first[sum(len(line) + 1 for line in lines[: layout.skip]) :]
        rows = read_delimited(itertools.chain([body], blocks), layout, options, where)
        is_triples = not layout.has_header and layout.width == 3
        if is_triples and options.train_kind not in (None, "table"):
            rows.decided.kind = "triples"
        if titles := sum(bool(line.strip()) for line in lines[: layout.skip]) - layout.has_header:
            rows.notes += [f"lines above the table, not read: {titles}"] * (titles > 0)
    rows.notes += [f"comments above the table, not read: {comments}"] * (comments > 0)
    rows.decided.encoding = text.encoding
    return rows


def _read_lists(blocks: Iterable[bytes], kind: Kind, options: ReadOptions, where: str) -> Rows:
    """Lines of a user and its items. Ids that are all whole numbers are row numbers."""
    unused = *_NO_COLUMNS, "min_rating", "header", "multiline"
    options.refuse(unused, f"{where}, which holds lists of items; see ", Option("layout"))
    rows, line = Rows(where, decided=Decisions(kind), shape=(0, 0), team=options.team), 0
    for block in blocks:
        mark = options.separator()
        lines = lines_of(block.replace(mark.encode(), b"\t") if mark else block)
        is_whole = pc.match_substring_regex(lines, r"^\s*(\d{1,18}\s+)*$")
        if is_whole.false_count and not options.layout:
            bad = pc.index(is_whole, False).as_py()
            raise DataError(
                f"{where}, line {line + bad + 1}: expected a user and its items as whole numbers,"
                f" not {lines[bad].as_py().strip()[:60]!r}; for ids that are text, give ",
                Option("layout"),
            )
        rows.shape = None if is_whole.false_count else rows.shape
        lines = pc.ascii_trim_whitespace(lines)
        fields = pc.split_pattern(lines, "\t") if mark else pc.ascii_split_whitespace(lines)
        typed.add_typed(
            rows, {"user": pc.list_element(fields, 0), "item": pc.list_slice(fields, 1)}
        )
        line += len(lines)
    return rows
