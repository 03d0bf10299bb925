"""Opens a file or a data frame in DuckDB as the table `raw`, with every column as trimmed text.

Nothing is left for DuckDB to guess: its sniffer can misread a file silently.
"""

import contextlib
import dataclasses
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from duckdb import DuckDBPyConnection

from disen_ops.data.columns import find_columns
from disen_ops.data.layout import find_layout
from disen_ops.data.options import DataOptions
from disen_ops.data.split import DataError
from disen_ops.data.text import decode

_HEAD_LINES = 200
_END = "\x04end"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclasses.dataclass
class Opened:
    columns: dict[str, str]
    """The name of each role's column."""
    malformed: int = 0


def first_value(db: DuckDBPyConnection, query: str, *parameters: object) -> Any:
    """The first cell of a query's result, or None."""
    rows = db.execute(f"{query} LIMIT 1", parameters).fetchall()
    return rows[0][0] if rows else None


def open_source(
    db: DuckDBPyConnection, source: Any, options: DataOptions, where: str, spare: Path
) -> Opened:
    """`spare` is an empty folder with a plain name."""
    if not isinstance(source, Path):
        db.register("source", source)
        return _open_typed(db, options, where)
    with source.open("rb") as file:
        magic = file.read(4)
    if magic in _WORKBOOKS:
        raise DataError(f"{where} is a workbook or a zip archive; save the table as CSV")
    plain = spare / "source"  # the real path might be taken for a glob, or for key=value folders
    if magic == b"PAR1":
        plain.symlink_to(source.resolve())
        db.read_parquet(str(plain), hive_partitioning=False).create_view("source")
        return _open_typed(db, options, where)
    try:
        try:
            return _open_text(db, source, options, where, plain)
        except UnicodeDecodeError:
            with _unzipped(source, "rb") as file:
                (spare / "decoded").write_text(decode(file.read(), source), "utf-8", newline="")
            return _open_text(db, spare / "decoded", options, where, plain)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{where} is a damaged gzip file: {error}") from None


@contextlib.contextmanager
def _unzipped(path: Path, mode: str, **settings: str) -> Iterator[Any]:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    with opener(path, mode, **settings) as file:
        yield file


def _copy(head: list[str], rest: TextIO, to: Path) -> bool:
    """Writes UTF-8 with one kind of line end. Returns whether there was a quote."""
    quoted = False
    with to.open("w", encoding="utf-8", newline="") as file:
        for chunk in itertools.chain(head, iter(lambda: rest.read(1 << 22), "")):
            quoted |= '"' in chunk
            file.write(chunk)
    return quoted


def _open_text(
    db: DuckDBPyConnection, path: Path, options: DataOptions, where: str, plain: Path
) -> Opened:
    with _unzipped(path, "rt", encoding="utf-8-sig") as file:
        head = list(itertools.islice(file, _HEAD_LINES))
        start = "".join(head).lstrip()
        if "\0" in start:
            raise DataError(
                f"{where} is not text, or is UTF-16 with no byte order mark; save it as UTF-8"
            )
        if opening := re.match(r'(\[\s*)?\{\s*"|(?:.*\n){1,2}\{"\w', start):
            _copy(head, file, plain)
            return _open_json(db, plain, start, bool(opening[1]), options, where)
        layout = find_layout(head, options, where)
        quoted = _copy(head[layout.skip :], file, plain)
    # An unmatched quote swallows the rest of the file with no error. This last row would go too.
    with plain.open("a", encoding="utf-8") as file:
        file.write("\n" + layout.delimiter.join([_END] * len(layout.names)) + "\n")
    # Spare columns catch rows with surplus fields, where a delimiter may have shifted the ids.
    width = len(layout.names)
    picked = _picked({role: f"c{place}" for role, place in layout.places.items()})
    db.execute(
        f"""CREATE TABLE raw AS
        SELECT {picked}, concat(c{width}, c{width + 1}).trim() != '' AS surplus
        FROM read_csv($path, auto_detect=false, header=false, delim=$delimiter, quote='"',
            escape='"', new_line='\\n', columns=$columns, null_padding=true, parallel=$parallel,
            compression='none', hive_partitioning=false, store_rejects=true)""",
        {
            "path": str(plain),
            "delimiter": layout.delimiter,
            "columns": {f"c{place}": "VARCHAR" for place in range(width + 2)},
            "parallel": not quoted,  # padding cannot be split across threads at a quoted line end
        },
    )
    rejects = db.sql(
        "SELECT line, min(error_type::VARCHAR), min(csv_line)"
        " FROM reject_errors GROUP BY 1 ORDER BY 1"
    ).fetchall()
    for line, kind, text in rejects:
        if kind != "TOO MANY COLUMNS":  # a stray quote may have swallowed any number of rows
            cause = "is too long" if "SIZE" in kind else "has an unmatched quote"
            raise DataError(f"{where}: row {line + layout.skip} {cause}: {text.strip()[:60]!r}")
    if db.execute("DELETE FROM raw WHERE item = ?", [_END]).fetchall() == [(0,)]:
        last = first_value(db, "SELECT count(*) FROM raw") + layout.skip
        raise DataError(f"{where}: row {last} has an unmatched quote")
    return Opened(
        {role: layout.names[place] for role, place in layout.places.items()}, len(rejects)
    )


def _open_json(
    db: DuckDBPyConnection, path: Path, start: str, is_array: bool, options: DataOptions, where: str
) -> Opened:
    names: dict[str, None] = {}
    for opening in itertools.islice(
        re.finditer(r"(^|\[)\s*(\{)", start, re.MULTILINE), _HEAD_LINES
    ):
        with contextlib.suppress(ValueError):  # DuckDB reports it, if it is not just cut short
            names |= dict.fromkeys(json.JSONDecoder().raw_decode(start, opening.start(2))[0])
    if not names:
        raise DataError(f"{where} is not valid JSON; it begins {start[:60]!r}")
    listed = list(names)
    columns = {role: listed[place] for role, place in find_columns(listed, options, where).items()}
    picked = _picked({role: _identifier(name) for role, name in columns.items()})
    db.execute(
        f"""CREATE TABLE raw AS SELECT {picked}, false AS surplus FROM read_json($path,
            auto_detect=false, records=true, format=$format, columns=$columns,
            hive_partitioning=false)""",
        {
            "path": str(path),
            "format": "array" if is_array else "newline_delimited",
            "columns": dict.fromkeys(columns.values(), "VARCHAR"),
        },
    )
    return Opened(columns)


def _open_typed(db: DuckDBPyConnection, options: DataOptions, where: str) -> Opened:
    relation = db.table("source")
    places = find_columns(relation.columns, options, where)
    values = {}
    for role, place in places.items():
        value, kind = f"#{place + 1}", str(relation.types[place])
        if role in ("user", "item") and kind in ("FLOAT", "DOUBLE"):
            # A missing value turns a data frame's whole numbers into floats.
            exact = f"abs({value}) < {2 ** (24 if kind == 'FLOAT' else 53)} AND {value} % 1 = 0"
            if bad := first_value(
                db, f"SELECT {value} FROM source WHERE NOT isnan({value}) AND NOT ({exact})"
            ):
                raise DataError(
                    f"{where}: {role} ids are floats, and {bad} may have been rounded;"
                    " load them as text"
                )
            value = f"TRY_CAST({value} AS BIGINT)"
        values[role] = f"{value}::VARCHAR"
    db.execute(f"CREATE TABLE raw AS SELECT {_picked(values)}, false AS surplus FROM source")
    return Opened({role: relation.columns[place] for role, place in places.items()})


def _picked(values: dict[str, str]) -> str:
    return ", ".join(f"nullif(trim({value}), '') AS {role}" for role, value in values.items())


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
