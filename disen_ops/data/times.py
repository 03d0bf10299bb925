"""Reads a column of times, in one spelling, as numbers that keep their order."""

from duckdb import DuckDBPyConnection

from disen_ops.data.sources import first_value
from disen_ops.data.split import DataError

_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_DATES = [
    *(
        f"{first}{mark}{second}{mark}{year}"
        for first, second in (("%d", "%m"), ("%m", "%d"))
        for mark in "/.-"
        for year in ("%y", "%Y")
    ),
    *("%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%m %d, %Y"),
]
_NUMBER = "TRY_CAST(replace(time, ',', '.') AS DOUBLE)"
_ISO = r"CASE WHEN regexp_matches(time, '^\d{4}[-/]') THEN epoch(TRY_CAST(time AS TIMESTAMPTZ)) END"


def _parsed(formats: list[str]) -> str:
    listed = ", ".join("'" + text.replace("'", "''") + "'" for text in formats)
    moment = f"try_strptime(time, [{listed}])"
    return f"CASE WHEN year({moment}) >= 1000 THEN epoch({moment}) END"  # %Y takes 20 as a year


def time_expression(db: DuckDBPyConnection, time_format: str | None, where: str) -> str:
    """SQL for the column `time` of the view `kept`, as a number."""
    readings = {"a number": f"CASE WHEN isfinite({_NUMBER}) THEN {_NUMBER} END", "ISO 8601": _ISO}
    readings |= {date: _parsed([date + clock for clock in _CLOCKS]) for date in _DATES}
    if time_format:
        readings = {time_format: _parsed([time_format])}

    def unread(reading: str, rows: str = "kept") -> object:
        return first_value(db, f"SELECT time FROM {rows} WHERE ({reading}) IS NULL")

    first = "(SELECT time FROM kept LIMIT 1)"
    faults = {name: unread(sql) for name, sql in readings.items() if unread(sql, first) is None}
    fitting = [name for name, fault in faults.items() if fault is None]
    if not fitting:
        value = next(iter(faults.values()), unread("NULL"))
        raise DataError(
            f"{where}: cannot read the time {value!r}; write all times one way, and give that with"
            " --time-format (for example %d/%m/%Y)"
        )
    one, other = readings[fitting[0]], readings[fitting[-1]]
    if one != other and (value := first_value(db, f"SELECT time FROM kept WHERE {one} != {other}")):
        raise DataError(
            f"{where}: the time {value!r} could be {fitting[0]} or {fitting[-1]};"
            " choose with --time-format"
        )
    return one
