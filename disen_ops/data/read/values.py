"""Text as numbers, and as times: numbers that keep their order."""

import contextlib
import datetime
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]
from numpy.typing import NDArray

from disen_ops.common.errors import DataError

Floats = NDArray[np.float64]

NULLS = ["", "\\N", "NULL", "(null)", "<NA>", "#N/A"]
"""What databases and spreadsheets write for a missing value."""
NULL_WORDS = ["null", "NA", "N/A", "n/a", "nan", "NaN", "NaT", "None", "undefined"]
"""These may also be someone's name."""
NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"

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
_MOMENT = (
    r"(?s)^(?P<date>.*?)(?:[ T,]+(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d(?:[.,]\d+)?))? ?"
    r"(?P<half>[AaPp][Mm])? ?(?:Z|UTC|GMT)?(?:(?P<zh>[-+]\d\d):?(?P<zm>\d\d)?)?)?$"
)
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/. ])(\d\d?|[A-Z][a-z]{2,8})\3(\d\d){1,2}"
    r"|([A-Z][a-z]{2,8}|\d\d) \d\d?, \d{4})([ T,]+\d\d?:\d\d.*)?"
)
_STAMP = re.compile(  # since 1989, in seconds or their thousandths; or 20210304, with a clock
    r"([6-9]\d{8}|1\d{9})(\d{3}){0,3}(\.\d+)?|(19|20)\d\d(0\d|1[012])[0-3]\d(\d{6})?"
)


def present(sample: Sequence[str]) -> list[str]:
    return [value for value in sample if value not in NULLS and value not in NULL_WORDS]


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
    kinds = [pa.float64(), *[pa.timestamp("ns"), pa.timestamp("ns", "UTC")] * times]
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
    return np.asarray(pc.is_in(texts, pa.array(NULLS + NULL_WORDS)))


def numbers(texts: pa.Array) -> Floats:
    """NaN where a text is no number. The decimal mark may be a comma."""
    written = pc.if_else(pc.match_substring_regex(texts, f"^{NUMBER}$"), texts, None)
    return np.array(pc.replace_substring(written, ",", ".").cast(pa.float64()))


def ratings(texts: pa.Array) -> Floats:
    answers = pc.index_in(pc.ascii_lower(texts), pa.array(list(_ANSWERS)))
    return np.asarray(np.fmin(numbers(texts), pa.array(list(_ANSWERS.values())).take(answers)))


def weights(texts: pa.Array, where: str) -> Floats:
    values = numbers(texts)
    is_unclear = np.asarray(pc.match_substring_regex(texts, r"^[1-9]\d?\d?,\d{3}$"))
    if (bad := np.isnan(values) | is_unclear).any():
        raise DataError(
            f"{where}: the weight {texts[bad.argmax()].as_py()[:40]!r} is not a plain number;"
            " see --weight-column"
        )
    return values


def times(texts: pa.Array, time_format: str | None, where: str) -> Floats:
    """Times that are all written one way."""
    if time_format and re.search("%[HIcXT]", time_format):
        return _dates(texts, [time_format], where)
    if not time_format and not np.isnan(numbers(texts[:1])[0]):
        if (bad := np.isnan(values := numbers(texts))).any():
            raise _unreadable(texts[bad.argmax()].as_py(), where)
        return values
    parts = pc.extract_regex(texts, _MOMENT)

    def part(name: str) -> Floats:
        coded = parts.field(name).dictionary_encode()
        return np.array(np.nan_to_num(numbers(coded.dictionary))[coded.indices])

    half = pc.ascii_lower(parts.field("half"))
    hours = np.where(pc.equal(half, ""), part("h"), part("h") % 12)
    hours += 12 * np.asarray(pc.equal(half, "pm")) - part("zh")
    minutes = 60 * hours + part("m") - np.copysign(part("zm"), part("zh"))
    days = _dates(parts.field("date"), [time_format] if time_format else _DATES, where)
    return np.asarray(days + 60 * minutes + part("s"))


def _dates(texts: pa.Array, formats: list[str], where: str) -> Floats:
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
            " choose with --time-format, or give --split random"
        )
    return np.asarray(readings[one][coded.indices])


def _unreadable(value: str, where: str) -> DataError:
    return DataError(
        f"{where}: cannot read the time {value[:40]!r}; write all times one way and give that with"
        " --time-format (for example %d/%m/%Y), or do without them with --split random"
    )
