"""A table of events, cleaned and numbered. Ids stay text."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import duckdb
import torch
from torch import Tensor

from disen_ops.data.options import DataOptions
from disen_ops.data.sources import Opened, first_value, open_source
from disen_ops.data.split import DataError
from disen_ops.data.times import time_expression

_RATING = "TRY_CAST(replace(rating, ',', '.') AS DOUBLE)"
_DAMAGED_IDS = {
    r"\d(\.\d+)?[eE]\+\d\d": "was rounded by a spreadsheet; export the column as text",
    r"(?s).*\n.*": "spans lines; look for an unmatched quote",
}


@dataclasses.dataclass
class Events:
    """Interactions in any order, possibly repeated."""

    users: Tensor
    items: Tensor
    user_ids: list[str]
    item_ids: list[str]
    times: Tensor | None = None
    columns: dict[str, str] = dataclasses.field(default_factory=dict)
    dropped: dict[str, int] = dataclasses.field(default_factory=dict)


def read_table(source: Any, options: DataOptions) -> Events:
    """Reads a `Path`, or a pandas, polars or Arrow table."""
    where = str(source) if isinstance(source, Path) else "the table"
    with tempfile.TemporaryDirectory() as spare:
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "temp_directory": f"{spare}/spill",
        }
        try:
            with duckdb.connect(config=settings) as db:
                db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
                return _events(
                    db, open_source(db, source, options, where, Path(spare)), options, where
                )
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(f"{spare}/source", where)
            raise DataError(f"cannot read {where}: {cause}") from None


def _events(
    db: duckdb.DuckDBPyConnection, opened: Opened, options: DataOptions, where: str
) -> Events:
    roles = list(opened.columns)
    faults = {
        "too many fields": "surplus",
        "blank": " AND ".join(f"{role} IS NULL" for role in roles),
        "repeated header": "\"user\" = getvariable('user') AND item = getvariable('item')",
        **{f"no {role}": f'"{role}" IS NULL' for role in roles},
    }
    if options.min_rating is not None:
        faults["rating not a number"] = f"coalesce(isnan({_RATING}), true)"
        faults["rating below the minimum"] = f"{_RATING} < getvariable('lowest')"
    for name, value in {**opened.columns, "lowest": options.min_rating}.items():
        db.execute(f'SET VARIABLE "{name}" = ?', [value])
    fault = " ".join(f"WHEN {test} THEN {number}" for number, test in enumerate(faults.values()))
    db.execute(f"CREATE VIEW judged AS SELECT *, CASE {fault} END AS fault FROM raw")
    db.execute("CREATE VIEW kept AS FROM judged WHERE fault IS NULL")
    counts = dict(db.sql("SELECT fault, count(*) FROM judged GROUP BY 1").fetchall())
    dropped = {name: counts.get(number, 0) for number, name in enumerate(faults)}
    dropped["too many fields"] += opened.malformed
    dropped = {name: count for name, count in dropped.items() if count}
    if dropped.get("too many fields", 0) > max(2, counts.get(None, 0) / 20):
        raise DataError(
            f"{where}: {dropped['too many fields']} rows have more fields than the others or the"
            " header; put quotes around values that hold the delimiter"
        )
    if dropped.get("rating not a number", 0) > max(2, counts.get(None, 0)):
        raise DataError(
            f"{where}: most of {opened.columns['rating']!r} is not numbers; see --rating-column"
        )
    if None not in counts:
        reasons = ", ".join(f"{name}: {count}" for name, count in dropped.items())
        raise DataError(
            f"{where} has no usable rows" + (f" (dropped, {reasons})" if dropped else "")
        )

    ids = {role: _number(db, role, where) for role in ("user", "item")}
    time = time_expression(db, options.time_format, where) if "time" in roles else None
    found = db.sql(
        f"""SELECT users.number AS u, items.number AS i {f", {time} AS t" if time else ""}
        FROM kept JOIN users ON kept.user = users.id JOIN items ON kept.item = items.id"""
    ).fetchnumpy()
    column = {name: torch.as_tensor(values) for name, values in found.items()}
    return Events(
        column["u"], column["i"], ids["user"], ids["item"], column.get("t"), opened.columns, dropped
    )


def _number(db: duckdb.DuckDBPyConnection, role: str, where: str) -> list[str]:
    """Numbers a role's ids in sorted order, so that the order of the rows does not matter."""
    db.execute(
        f"""CREATE TABLE {role}s AS
        SELECT id, (row_number() OVER (ORDER BY id) - 1)::INTEGER AS number
        FROM (SELECT DISTINCT "{role}" AS id FROM kept)"""
    )
    for pattern, cause in _DAMAGED_IDS.items():
        if bad := first_value(
            db, f"SELECT id FROM {role}s WHERE regexp_full_match(id, ?)", pattern
        ):
            raise DataError(f"{where}: the {role} id {bad[:40]!r} {cause}")
    return list(db.sql(f"SELECT id FROM {role}s ORDER BY number").fetchnumpy()["id"])
