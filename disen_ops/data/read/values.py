"""Text as numbers, and as times: numbers that keep their order."""

import contextlib
import datetime
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]
from numpy.typing import NDArray

from disen_ops.common.errors import DataError, Option
from disen_ops.common.team import ALONE, Team
from disen_ops.data.read.rows import Portion

Floats = NDArray[np.float64]

NULLS = ["", "\\N", "NULL", "(null)", "<NA>", "#N/A"]
"""What databases and spreadsheets write for a missing value."""
NULL_WORDS = ["null", "NA", "N/A", "n/a", "nan", "NaN", "NaT", "None", "undefined"]
"""These may also be someone's name."""
MISSING = NULLS + NULL_WORDS
NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
CLOCK = r"([01]?\d|2[0-3]):[0-5]\d(:\d\d([.,]\d+)?)? ?([AaPp][Mm])?"
DISLIKE = re.compile(
    r"(?i)((dis|un)like|down.?vote|remove|hide)d?|thumbs?.?down|not.?interested"
    r"|(return|refund|cancel)(s|l?ed|lation)?|removed?.?from.+|cart.?removed?"
)
"""Types of event that speak against an item."""

_ANSWERS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_DATES = [
    *(f"%Y{mark}%m{mark}%d" for mark in "-/."),
    *(
        f"{first}{mark}{second}{mark}{year}"
        for first, second in (("%d", "%m"), ("%m", "%d"))
        for mark in "/.-"
        for year in ("%y", "%Y")
    ),
    *(
        "%Y-%m",
        "%d-%b-%y",
        "%d-%b-%Y",
        "%d %b %Y",
        "%d %B %Y",
        "%b %d, %Y",
        "%B %d, %Y",
        "%m %d, %Y",
    ),
]
_WITH_WEEKDAY = ["%a %b %d %H:%M:%S %z %Y", "%a %b %d %H:%M:%S %Y", "%a, %d %b %Y %H:%M:%S %Z"]
_MOMENT = (
    r"(?s)^(?P<date>.*?)(?:[ T,]+(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d(?:[.,]\d+)?))? ?"
    r"(?P<half>[AaPp][Mm])? ?(?:Z|UTC|GMT)?(?:(?P<zh>[-+]\d\d):?(?P<zm>\d\d)?)?)?$"
)
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/. ])(\d\d?|[A-Z][a-z]{2,8})\3(\d\d){1,2}"
    r"|([A-Z][a-z]{2,8}|\d\d) \d\d?, \d{4})([ T,]+\d\d?:\d\d.*)?"
    r"|[A-Z][a-z]{2},? .{4,20} \d\d:\d\d:\d\d .{3,12}"
)
_STAMP = re.compile(  # since 1989, in seconds or their thousandths; or 20210304, with a clock
    r"([6-9]\d{8}|1\d{9})(\d{3}){0,3}(\.\d+)?|(19|20)\d\d(0\d|1[012])[0-3]\d(\d{6})?"
)
# The ranges of the same numbers.
_UNITS = {1000**power: (6e8 * 1000**power, 4e9 * 1000**power) for power in range(4)}
_COMPACT_DATES, _COMPACT_TIMES = (1.9e7, 2.1e7), (1.9e13, 2.1e13)


def present(sample: Sequence[str]) -> list[str]:
    return [value for value in sample if value not in MISSING]


def are(pattern: str | re.Pattern[str], sample: Sequence[str]) -> bool:
    """Whether there are values, and nine in ten are written this way."""
    values, matches = present(sample), re.compile(pattern).fullmatch
    return bool(values) and sum(matches(value) is None for value in values) <= len(values) // 10


def are_dates(sample: Sequence[str]) -> bool:
    return are(_DATE, sample)


def are_stamps(sample: Sequence[str]) -> bool:
    return are(_STAMP, sample)


def as_floats(column: pa.Array, *, times: bool) -> pa.Array:
    """Plain numbers, or plain ISO 8601, at Arrow's speed. Any other text is left as it is."""
    # Not nanoseconds, in which Arrow 18 lets the year 9999 overflow.
    kinds = [pa.float64(), *[pa.timestamp("us"), pa.timestamp("us", "UTC")] * times]
    for kind in kinds:
        with contextlib.suppress(pa.ArrowInvalid):
            column[:8].cast(kind)  # a cast that fails throughout is slow
            return column.cast(kind) if kind == kinds[0] else seconds(column.cast(kind))
    return column


def widened(array: pa.Array) -> pa.Array:
    """Numbers as float64. By way of text, a float32 of 4.1 is not below a minimum of 4.1."""
    if array.type == pa.float32():
        coded = array.dictionary_encode()
        return coded.dictionary.cast(pa.string()).cast(pa.float64()).take(coded.indices)
    return array.cast(pa.float64(), safe=False)


def seconds(moments: pa.Array) -> pa.Array:
    micros = moments.cast(pa.timestamp("us", getattr(moments.type, "tz", None)), safe=False)
    return pc.divide(micros.cast(pa.int64()).cast(pa.float64(), safe=False), 1e6)


def is_missing(texts: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(pc.is_in(texts, pa.array(MISSING)))


def numbers(texts: pa.Array) -> Floats:
    """NaN where a text is no number. The decimal mark may be a comma."""
    written = pc.if_else(pc.match_substring_regex(texts, f"^{NUMBER}$"), texts, None)
    return np.array(pc.replace_substring(written, ",", ".").cast(pa.float64()))


def ratings(texts: pa.Array) -> Floats:
    """A spreadsheet may show -1 with a true minus sign, in brackets, or with the sign last."""
    texts = pc.replace_substring_regex(texts, "^[\u2212\u2013(](.+?)\\)?$|^(.+)-$", r"-\1\2")
    answers = pc.index_in(pc.ascii_lower(texts), pa.array(list(_ANSWERS)))
    return np.asarray(np.fmin(numbers(texts), pa.array(list(_ANSWERS.values())).take(answers)))


def amounts(texts: pa.Array, decimal: str | None, has_commas: bool, what: str) -> Floats:
    """Numbers, such as weights. Unless `decimal` is given, 1,250 is asked about; and so is 1.250,
    in a table that `has_commas` for its decimals."""

    def matching(pattern: str) -> NDArray[np.bool_]:
        return np.asarray(pc.match_substring_regex(texts, f"^[-+]?{pattern}$"))

    def first(chosen: NDArray[np.bool_]) -> str:
        return f"{what} {texts[chosen.argmax()].as_py()[:40]!r}"

    if decimal:
        point, group = (".", ",") if decimal == "point" else (",", ".")
        is_grouped = matching(rf"[1-9]\d?\d?([{group}]\d{{3}})+([{point}]\d*)?")
        values = numbers(pc.if_else(is_grouped, pc.replace_substring(texts, group, ""), texts))
    else:
        marks = ",." if has_commas or matching(r"\d*,\d+").any() else ","
        if (is_unclear := matching(rf"[1-9]\d?\d?([{marks}]\d{{3}})+([,.]\d*)?")).any():
            raise DataError(
                f"{first(is_unclear)} may have its thousands marked; name the decimal mark with ",
                Option("decimal", "point"),
                " or ",
                Option("decimal", "comma"),
            )
        values = numbers(texts)
    if np.isnan(values).any():
        raise DataError(
            f"{first(np.isnan(values))} is not a plain number; drop such rows with ",
            Option("where"),
        )
    return values


def times(texts: pa.Array, time_format: str | None, where: str) -> tuple[Floats, list[str]]:
    """Times that are all written one way, and the formats that fit them. Numbers have none."""
    if time_format and re.search("%[HIcXT]", time_format):
        return _dates(texts, [time_format], where)
    if not time_format and re.match(r"[A-Z][a-z]{2},? .* \d\d:\d\d:\d\d \S", texts[0].as_py()):
        with contextlib.suppress(DataError):
            return _dates(texts, _WITH_WEEKDAY, where)
    if not time_format and not np.isnan(numbers(texts[:1])[0]):
        if (bad := np.isnan(values := numbers(texts))).any():
            raise _unreadable(texts[bad.argmax()].as_py(), where)
        return values, []
    parts = pc.extract_regex(texts, _MOMENT)
    days, formats = _dates(parts.field("date"), [time_format] if time_format else _DATES, where)
    return days + _since_midnight(parts), formats


def clocks(texts: pa.Array, where: str) -> Floats:
    """Times of day, as seconds since midnight. One that is missing is midnight."""
    is_clock = np.asarray(pc.match_substring_regex(texts, f"^{CLOCK}$"))
    if (bad := ~is_clock & ~is_missing(texts)).any():
        raise _unreadable(texts[bad.argmax()].as_py(), where)
    return _since_midnight(pc.extract_regex(pc.utf8_replace_slice(texts, 0, 0, " "), _MOMENT))


def _since_midnight(parts: pa.Array) -> Floats:
    def part(name: str) -> Floats:
        coded = parts.field(name).dictionary_encode()
        return np.array(np.nan_to_num(numbers(coded.dictionary))[coded.indices])

    half = pc.ascii_lower(parts.field("half"))
    hours = np.where(pc.equal(half, ""), part("h"), part("h") % 12)
    hours += 12 * np.asarray(pc.equal(half, "pm")) - part("zh")
    minutes = 60 * hours + part("m") - np.copysign(part("zm"), part("zh"))
    return np.asarray(60 * minutes + part("s"))


def _within(values: Floats, bounds: tuple[float, float]) -> NDArray[np.bool_]:
    return (values >= bounds[0]) & (values < bounds[1])


def as_seconds(stamps: Floats, team: Team = ALONE) -> Floats:
    """Numbers such as 1600000000000 or 20210304, as seconds since 1970. Others stay as they are."""
    is_known = np.isfinite(stamps)
    if not team.any(is_known):
        return stamps
    sample = stamps[is_known][:: len(stamps) // 1000 + 1]
    usual = np.median(np.concatenate(team.gathered(sample)), keepdims=True)
    for span, spelling in ((_COMPACT_DATES, "%Y%m%d"), (_COMPACT_TIMES, "%Y%m%d%H%M%S")):
        if _within(usual, span):
            texts = pa.array(stamps[is_known].astype(np.int64)).cast(pa.string())
            moments = pc.strptime(texts, spelling, "s", error_is_null=True)
            if not team.sum(moments.null_count):
                stamps = stamps.copy()
                stamps[is_known] = moments.cast(pa.int64())
            return stamps
    return next((stamps / unit for unit, span in _UNITS.items() if _within(usual, span)), stamps)


def are_seconds(times: Floats) -> bool:
    """Whether all are plainly dates."""
    return bool((_within(times, _UNITS[1]) | ~np.isfinite(times)).all())


def check_one_unit(times: Floats, where: str, portion: Portion) -> None:
    """Seconds beside milliseconds would put the oldest rows last."""
    team = portion.team
    latest = team.max(np.fmax.reduce(times, initial=0))
    if latest < 4 * team.min(np.fmin.reduce(times, initial=np.inf)):
        return
    spans = *_UNITS.values(), _COMPACT_DATES, _COMPACT_TIMES
    found = [rows for span in spans if team.any(rows := _within(times, span))]
    # A counter that starts at 0 passes through those ranges, but lies between them too.
    if len(found) > 1 and sum(map(team.count, found)) >= 0.9 * team.count(times > 0):
        one, other = (portion.first(rows, times) for rows in found[:2])
        raise DataError(
            f"{where}: the times {one:.0f} and {other:.0f} seem to have different units; write all"
            " times one way, or do without them with ",
            Option("split", "random"),
        )


def _dates(texts: pa.Array, formats: list[str], where: str) -> tuple[Floats, list[str]]:
    """By the one format that fits them all; or by several, if those agree."""
    coded = texts.dictionary_encode()
    distinct, readings, furthest = coded.dictionary.to_pylist(), {}, 0
    for spelling in formats:
        read = []
        with contextlib.suppress(ValueError, re.error):
            for text in distinct:
                moment = datetime.datetime.strptime(text, spelling)
                read.append(moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp())
            readings[spelling] = np.array(read)
        furthest = max(furthest, len(read))
    if not readings:
        raise _unreadable(distinct[furthest], where)
    one, other = next(iter(readings)), next(reversed(readings))
    if (differs := readings[one] != readings[other]).any():
        raise DataError(
            f"{where}: the time {distinct[differs.argmax()]!r} could be {one} or {other};"
            " choose with ",
            Option("time_format"),
            ", or give ",
            Option("split", "random"),
        )
    return np.asarray(readings[one][coded.indices]), list(readings)


def _unreadable(value: str, where: str) -> DataError:
    return DataError(
        f"{where}: cannot read the time {value[:40]!r}; write all times one way and give that"
        " with ",
        Option("time_format"),
        " (for example %d/%m/%Y), or do without them with ",
        Option("split", "random"),
    )
