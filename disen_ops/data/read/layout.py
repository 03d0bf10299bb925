"""The layout of text, from its first lines: lists or a table, the delimiter and the header."""

import collections
import dataclasses
import functools
import re

from disen_ops.common.errors import DataError, Option
from disen_ops.data.read.columns import BOTH_IDS, Columns, are_labels, candidates, find_columns
from disen_ops.data.read.decisions import Kind, ReadOptions
from disen_ops.data.read.values import NUMBER, are, are_dates, are_stamps, present

_DELIMITERS = ("\t", "::", ";", "|", ",", " ")


@dataclasses.dataclass(frozen=True)
class Layout:
    delimiter: str
    """A space stands for any run of spaces and tabs."""
    skip: int
    """Lines before the first row of data."""
    width: int
    has_header: bool
    body: list[list[str]]
    """The first rows."""
    columns: Columns


@functools.cache
def _field(delimiter: str, quote: str) -> re.Pattern[str]:
    """A field, quoted or bare, and what ends it. `quote` is how it is written inside quotes."""
    mark = r"[ \t]++(?=.)" if delimiter == " " else re.escape(delimiter)
    inside = r'(?:[^"]++|"")*+' if quote == '""' else r'(?:[^"\\]++|\\(?s:.))*+'
    bare = r"[^ \t\n]*" if delimiter == " " else rf"[^\n{mark}]*" if len(delimiter) == 1 else ".*?"
    return re.compile(rf' *+(?:"({inside})" *?|({bare}))(?:({mark})|[ \t]*(?=\n|\Z))')


def record(text: str, start: int, delimiter: str, quote: str = '""') -> tuple[list[str], int, bool]:
    """The fields from `start`; where they end; and whether one begins with a stray quote."""
    fields, has_stray, field = [], False, _field(delimiter, quote)
    while match := field.match(text, start):
        quoted, bare, mark = match.groups()
        has_stray |= quoted is None and bare.startswith('"')
        fields.append((bare if quoted is None else quoted.replace(quote, '"')).strip())
        start = match.end()
        if mark is None:
            break
    return fields, start, has_stray


def _records(text: str, delimiter: str) -> dict[int, list[str]]:
    """Those that are not blank, by their first line."""
    text = re.sub(r"(?m)^[ \t]+", "", text) if delimiter == " " else text
    rows, start, line = {}, 0, 0
    while start < len(text):
        fields, end, _ = record(text, start, delimiter)
        if any(fields):
            rows[line] = fields
        start, line = end + 1, line + 1 + text.count("\n", start, end)
    return rows


def _usual_width(rows: list[list[str]]) -> tuple[int, float]:
    """The commonest number of fields, and the share of rows that have it."""
    widths = collections.Counter(map(len, rows)) or {0: 1}
    width = max(widths, key=lambda width: (widths[width], width))
    return width, widths[width] / sum(widths.values())


def _measures(rows: list[list[str]]) -> list[int]:
    """The columns of numbers or dates."""
    columns = enumerate(zip(*rows, strict=False))
    return [place for place, values in columns if are(NUMBER, values) or are_dates(values)]


def _is_like(row: list[str], measures: list[int]) -> bool:
    values = present([row[place] for place in measures])
    return all(are(NUMBER, [value]) or are_dates([value]) for value in values)


def _is_header(row: list[str], options: ReadOptions) -> bool:
    """Whether a row names the user and the item."""
    earlier = options.earlier.columns
    return all(
        candidates(row, role, options.column(role))
        or (role in earlier and candidates(row, role, earlier[role]))
        for role in ("user", "item")
    )


def _has_decimal_commas(body: list[list[str]], delimiter: str, options: ReadOptions) -> bool:
    """Whether 1.250 may be a thousand and more. Semicolons divide tables where it is."""
    cells = "\n".join(cell for row in body for cell in row)
    if re.search(r"(?m)^-?[\d.]+,(\d\d?|\d{4,})$", cells):
        return True
    if delimiter == options.earlier.delimiter:
        return bool(options.earlier.has_decimal_commas)
    return delimiter == ";" and not re.search(r"(?m)^-?\d+\.(\d\d?|\d{4,})$", cells)


def find_layout(head: str, options: ReadOptions, where: str) -> Layout:
    chosen, earlier = options.separator(), options.earlier
    delimiters = [chosen] if chosen else [d for d in _DELIMITERS if d in head or d == " "]
    table = functools.cache(functools.partial(_records, head))

    def layout(delimiter: str, line: int, skip: int, has_header: bool) -> Layout:
        names = table(delimiter)[line]
        body = [row for number, row in table(delimiter).items() if number >= skip]
        full = [row for row in body if len(row) >= len(names)] or body
        columns = find_columns(
            names if has_header else [""] * len(names),
            lambda place: [row[place] for row in full if place < len(row)],
            options,
            where,
            named=has_header,
        )
        columns.decided.has_decimal_commas = _has_decimal_commas(body, delimiter, options)
        columns.decided.delimiter = delimiter
        return Layout(delimiter, skip, len(names), has_header, body, columns)

    # The header is the first row that names the user and the item.
    for delimiter in delimiters * (options.header != "no"):
        lines, rows = list(table(delimiter)), list(table(delimiter).values())
        for at, row in enumerate(rows):
            if _is_header(row, options) or (at == 0 and row == earlier.names):
                if delimiter == " " and _usual_width(rows[at + 1 :])[0] not in (0, len(row)):
                    continue  # a title, such as "user item export"
                below = [other for other in rows[at + 1 :] if len(other) == len(row)]
                above = [n for n in range(at) if len(rows[n]) == len(row) and all(rows[n][:2])]
                measures = _measures(below) if above else []
                if above and (len(above) > 5 or (measures and _is_like(rows[above[0]], measures))):
                    return layout(delimiter, lines[at], lines[above[0]], True)  # it was sorted in
                return layout(delimiter, lines[at], lines[at] + 1, True)

    tables = {d: list(table(d).values()) for d in delimiters}
    widths = {d: _usual_width(rows)[0] for d, rows in tables.items()}
    if earlier.delimiter and widths.get(earlier.delimiter) == len(earlier.names):
        delimiter = earlier.delimiter
    else:
        delimiter = _delimiter(tables, where)
    width = widths[delimiter]
    full = {n: row for n, row in table(delimiter).items() if len(row) == width}
    line = next((n for n, row in full.items() if sum(map(bool, row)) > 1), min(full))
    first, measures = full[line], _measures([row for n, row in full.items() if n > line])
    is_placed = options.user_column and options.item_column
    # A header has words where the rows below have numbers. It may also be pandas' 0, 1, 2.
    signs = {not _is_like(first, [place]) for place in measures if present([first[place]])}
    if width == len(earlier.names) and not (are_labels(first) and first[0] == ""):
        signs = {signs == {True}}
    elif are_labels(first) and delimiter != " ":
        signs = {True} if first[0] == "" or measures[:2] != [0, 1] else set()
    elif not signs and (is_placed or _measures([first])):
        signs = {False}
    if options.header == "yes" or (options.header is None and signs == {True}):
        return layout(delimiter, line, line + 1, True)
    if options.header is None and signs != {False}:
        raise DataError(
            f"{where}: cannot tell whether {first[:6]} is a header. If it is, give ",
            Option("header", "yes"),
            ", or name its columns with ",
            *BOTH_IDS,
            "; if not, give ",
            Option("header", "no"),
        )
    # Anything above that could be a short row is left for the reader to count.
    skip = next(n for n, row in table(delimiter).items() if sum(map(bool, row)) > 1 or n == line)
    return layout(delimiter, line, skip, False)


def _delimiter(tables: dict[str, list[list[str]]], where: str) -> str:
    """Of those that shape the rows, one that leaves only numbers; or else the rarest in text."""
    shapes = {d: _usual_width(rows) for d, rows in tables.items()}
    best = max((share for width, share in shapes.values() if width > 1), default=None)
    if best is None:
        begins = next(iter(tables.values()))[0][0][:60]
        raise DataError(
            f"{where} has one column, but needs a user and an item; it begins {begins!r}; see ",
            Option("delimiter"),
        )
    fitting = {
        d: [row for row in tables[d] if len(row) == width]
        for d, (width, share) in shapes.items()
        if width > 1 and (share >= 0.9 * best or (d in ("\t", ",") and share > 0.5))
    }
    # One that cuts quoted values apart is not the delimiter.
    whole = {d: rows for d, rows in fitting.items() if not are('".*', [row[0] for row in rows])}
    fitting = whole or fitting
    for delimiter, rows in fitting.items():
        if len(_measures(rows[1:] or rows)) == sum(map(any, zip(*rows, strict=True))):
            return delimiter
    (delimiter, rows), *others = fitting.items()
    for other, divided in others:
        # Ids may hold another delimiter, but not one that would set numbers free.
        frees_numbers = len(_measures(divided)) > len(_measures(rows))
        if delimiter in ("::", "\t"):
            is_rival = frees_numbers and are(
                rf".+\W{NUMBER}\W{NUMBER}|\d+\W\d+", [row[0] for row in rows]
            )
        else:
            is_rival = frees_numbers or (
                other != " " and all(other in row[0] + row[1] for row in rows)
            )
        if is_rival:
            raise DataError(
                f"{where} could be divided at {delimiter!r} or at {other!r}; give ",
                Option("delimiter"),
            )
    return delimiter


def find_kind(block: bytes, options: ReadOptions, where: str) -> Kind:
    """Whether lines of whole numbers are a table, or each a user and its items."""
    if options.layout:
        return options.layout
    train = options.train_kind
    earlier = None if train else options.earlier.kind
    is_told = options.user_column or options.item_column or options.header or options.delimiter
    is_numbers = re.match(rb"\s*\d+(?:[ \t]+\d+)*[ \t]*\n", block)
    if is_told or not is_numbers or earlier in ("table", "triples"):
        return "table"
    for limit in (1000, len(block)):  # a shuffled table's users may take long to repeat
        rows = [row for line in block.split(b"\n", limit)[:limit] if (row := line.split())]
        if (distinct := len({row[0] for row in rows}) / len(rows)) < 0.9:
            break
    widths = collections.Counter(map(len, rows))
    if max(widths) < 3 and earlier != "lists":
        return "table" if train in (None, "table", "triples") else "pairs"
    if sum(b"".join(row).isdigit() for row in rows) < 0.9 * len(rows):
        return "table"
    is_ragged = len(widths) > 2 or (len(widths) == 2 and min(widths.values()) > len(rows) / 20)
    later = [[row[p].decode() for row in rows[:1000] if len(row) > p] for p in range(2, 6)]
    if earlier == "lists" and not any(map(are_stamps, later)):
        return "lists"
    if len(widths) > 1 and all(row[0] == b"%d" % (len(row) - 1) for row in rows):
        raise DataError(
            f"{where}: each line begins with the count of its items, not with a user; put a user"
            " in its place or, if those are users, give ",
            Option("layout", "lists"),
        )
    is_flag = len(later[0]) > 1 and set(later[0]) == {"1"}
    if is_flag or any(map(are_stamps, later)) or not (is_ragged or distinct >= 0.9):
        return "table"
    could_be_rated = max(widths) < 5 and are(r"\d|10", later[0])
    if len(widths) > 2 and (distinct == 1 or train):
        return "lists"
    if distinct == 1 and (is_ragged or train in ("lists", "matrix")):
        if not (could_be_rated and len(later[0]) > 2):
            return "lists"
    elif not is_ragged and (train in ("table", "triples") or (could_be_rated and distinct < 1)):
        return "table"
    raise DataError(
        f"{where}: a line such as {b' '.join(rows[0][:6]).decode()!r} could be a user, an item and"
        " more columns, or a user and its items; give ",
        Option("layout", "table"),
        " or ",
        Option("layout", "lists"),
    )
