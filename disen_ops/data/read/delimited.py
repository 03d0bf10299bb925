"""Delimited text, with every line accounted for.

Arrow parses the lines that are plainly one row each. It forgives too much to be trusted with the
rest: those with stray quotes, values that span lines, or another number of fields.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]
import pyarrow.csv  # type: ignore[import-untyped]
from numpy.typing import NDArray

from disen_ops.common.errors import DataError, Option
from disen_ops.data.read.decisions import ReadOptions
from disen_ops.data.read.layout import Layout, record
from disen_ops.data.read.rows import MEASURES, Rows, in_parallel
from disen_ops.data.read.values import NUMBER, are, as_floats

_QUOTES = '""', '\\"'


def lines_of(block: bytes) -> pa.Array:
    """A block's lines with their ends, not copied."""
    ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
    offsets = np.concatenate([[0], ends]).astype(np.int32)
    return pa.StringArray.from_buffers(len(ends), pa.py_buffer(offsets), pa.py_buffer(block))


def read_delimited(
    blocks: Iterable[bytes], layout: Layout, options: ReadOptions, where: str
) -> Rows:
    return _Reader(layout, options, where).read(blocks)


class _Reader:
    def __init__(self, layout: Layout, options: ReadOptions, where: str) -> None:
        self.layout, self.options, self.places = layout, options, layout.columns.places
        self.rows = layout.columns.no_rows(where, options.team)
        self.delimiter = layout.delimiter if len(layout.delimiter.encode()) == 1 else "\x1f"
        # Every row may stop short of the header, or end in delimiters.
        widths = set(map(len, layout.body))
        is_even = len(widths) == 1 and min(widths) > max(self.places["user"], self.places["item"])
        self.width = widths.pop() if is_even else layout.width
        mark = f"\\x{ord(self.delimiter):02x}"
        field = rf'(?:"(?:[^"]|"")*"| *(?:[^ "{mark}][^{mark}]*)?)'
        field = r'(?:"(?:[^"]|"")*"|[^ \t"\n][^ \t]*)' if self.delimiter == " " else field
        surplus = f"{mark} *" * (self.width - layout.width)
        self.plain_line = rf"^{mark.join([field] * min(self.width, layout.width))}{surplus}\n$"
        self.line, self.spanning = layout.skip, 0

    def read(self, blocks: Iterable[bytes]) -> Rows:
        parsed, taken = in_parallel(self._parse, blocks), 0
        pairs = itertools.pairwise(itertools.chain(parsed, [self._parse(b"")]))
        for (block, table, is_plain), (following, _, _) in pairs:
            if taken or not is_plain.all():
                taken = self._mend(block, following, table, is_plain, taken)
            else:
                self.rows.add(table, len(is_plain))
            self.line += len(is_plain)
        rows = self.rows
        for reason in ("too many fields", "too few fields"):
            if rows.dropped[reason] > max(2, rows.count / 21):
                raise DataError(
                    f"{rows.where}: {rows.dropped[reason]:,} rows have {reason} for its"
                    f" {self.layout.width} columns; put quotes around values that hold the"
                    " delimiter, or see ",
                    Option("delimiter"),
                    " and ",
                    Option("layout"),
                )
        if self.spanning:
            rows.notes.append(f"rows with a quoted value that spans lines: {self.spanning:,}")
        return rows

    def _parse(self, block: bytes) -> tuple[bytes, pa.Table, NDArray[np.bool_]]:
        """The block, the rows of its plain lines, and which lines those are."""
        has_quote = b'"' in block
        if self.delimiter != self.layout.delimiter:
            block = block.replace(self.layout.delimiter.encode(), self.delimiter.encode())
        elif self.delimiter == " " and not has_quote:
            block = block.replace(b"\t", b" ")
            while b"  " in block:
                block = block.replace(b"  ", b" ")
            block = block.replace(b" \n", b"\n").replace(b"\n ", b"\n").lstrip(b" ")
        count = np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))
        if not has_quote and self.width <= self.layout.width:
            with contextlib.suppress(pa.ArrowInvalid):  # a line of another width
                return block, self._table(block), np.ones(count, bool)
        is_plain = pc.match_substring_regex(lines := lines_of(block), self.plain_line)
        plain = block if is_plain.true_count == count else _joined(lines.filter(is_plain))
        return block, self._table(plain), np.array(is_plain)

    def _table(self, block: bytes) -> pa.Table:
        names = {role: str(place) for role, place in self.places.items()}
        if not block:
            return pa.table({role: pa.array([], pa.string()) for role in names})
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(block) + 1,
                column_names=list(map(str, range(self.width))),
            ),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names.values(), pa.string()),
                include_columns=list(set(names.values())),
                include_missing_columns=True,
            ),
        )
        columns = {role: table[name].chunk(0) for role, name in names.items()}
        has_commas = self.rows.decided.has_decimal_commas or self.options.decimal == "comma"
        stays_text = {"time": self.options.time_format, "weight": has_commas}
        for role in set(MEASURES) & set(names):
            if not stays_text.get(role):
                columns[role] = as_floats(columns[role], times=role == "time")
        return pa.table(columns)

    def _mend(
        self,
        block: bytes,
        following: bytes,
        table: pa.Table,
        is_plain: NDArray[np.bool_],
        taken: int,
    ) -> int:
        """Adds the plain lines' rows and the others'. Returns the lines taken from `following`.

        The block's first `taken` lines belong to a row of the one before.
        """
        lines, text = block.decode().split("\n"), (block + following).decode()
        starts = [0, *itertools.accumulate(len(line) + 1 for line in lines)]
        is_row = np.arange(len(is_plain)) >= taken
        found: dict[int, list[str]] = {}
        for number in np.flatnonzero(~is_plain).tolist():
            if number >= taken:
                fields, span = self._record(lines[number], text, starts[number], number)
                is_row[number + 1 : (taken := number + span)] = False
                if fault := self._fault(fields):
                    self.rows.dropped[fault] += 1
                else:
                    found[number] = fields + [""] * (self.layout.width - len(fields))
        others = {
            role: pa.array([fields[place] for fields in found.values()], pa.string())
            for role, place in self.places.items()
        }
        tables = [table.filter(is_row[is_plain]), pa.table(others)]
        # The last row stays last, as it may be a total.
        for each in tables if len(is_plain) - 1 in found else tables[::-1]:
            self.rows.add(each, 0)
        self.rows.count += int(is_row.sum())
        return max(taken - len(is_plain), 0)

    def _record(self, line: str, text: str, start: int, number: int) -> tuple[list[str], int]:
        """The fields of a line that is not plain, and how many lines they take."""
        fields, is_open = self._alone(line)
        # Tab-separated files are often written with no quoting at all.
        is_literal = self.layout.delimiter in ("\t", "::") or self.options.multiline == "no"
        for quote in _QUOTES * (is_open and self.options.multiline != "no"):
            spanning, end, has_stray = record(text, start, self.delimiter, quote)
            if has_stray or end <= start + len(line):
                continue
            others = text[start:end].split("\n")[1:]
            alone = [self._alone(other)[0] for other in others if other.strip()]
            rows = [row for row in alone if self._is_full(row) and (is_literal or self._fits(row))]
            if self.options.multiline == "yes" or 2 * len(rows) <= len(alone):
                self.spanning += 1
                return spanning, 1 + len(others)
            if not is_literal and self._is_full(spanning):
                raise DataError(
                    f"{self.rows.where}: line {self.line + number + 1} has an unmatched quote, or a"
                    f" value of {1 + len(others)} lines that look like rows; give ",
                    Option("multiline", "no"),
                    " or ",
                    Option("multiline", "yes"),
                )
        ids = [
            fields[p]
            for role, p in self.places.items()
            if role in ("user", "item") and p < len(fields)
        ]
        is_cut = any(value.startswith('"') and value.count('"') == 1 for value in ids)
        if is_open and not is_literal and (is_cut or len(fields) < self.width):
            raise DataError(
                f"{self.rows.where}: line {self.line + number + 1} has an unmatched quote:"
                f" {line[:60]!r}; if it is part of the value, give ",
                Option("multiline", "no"),
            )
        return fields, 1

    def _alone(self, line: str) -> tuple[list[str], bool]:
        """A line's fields, and whether a quote among them is left open."""
        line = line.strip() if self.delimiter == " " else line
        if '"' not in line:
            return line.split(None if self.delimiter == " " else self.delimiter), False
        readings = [record(line, 0, self.delimiter, quote) for quote in _QUOTES]
        for fields, _, has_stray in readings:
            if not has_stray and self._is_full(fields):
                return fields, False
        fields, _, has_stray = readings[0]
        if self.delimiter == "\t" and not has_stray and self._is_full(line.split("\t")):
            fields = line.split("\t")
        return fields, has_stray

    def _is_full(self, fields: list[str]) -> bool:
        width = self.layout.width
        return len(fields) >= min(width, self.width) and not "".join(fields[width:]).strip()

    def _fault(self, fields: list[str]) -> str | None:
        if not "".join(fields).strip():
            return "blank"
        if self._is_full(fields):
            return None
        if len(fields) > self.layout.width:
            return "too many fields"
        # Empty fields may be left off the end of a row; but a broken line can look the same.
        return None if self.delimiter != " " and self._fits(fields) else "too few fields"

    def _fits(self, fields: list[str]) -> bool:
        """Whether the needed values are numbers, or single words, where those above them are."""
        shapes = self._shapes
        return all(shapes[p].fullmatch(fields[p]) for p in shapes if p < len(fields) and fields[p])

    @functools.cached_property
    def _shapes(self) -> dict[int, re.Pattern[str]]:
        rows, shapes = list(filter(self._is_full, self.layout.body)), {}
        for place in self.places.values():
            values = [row[place] for row in rows if place < len(row)]
            if shape := next((s for s in (NUMBER, r"\S+") if are(s, values)), None):
                shapes[place] = re.compile(f" ?(?:{shape}) *")
        return shapes


def _joined(lines: pa.Array) -> bytes:
    size = pc.sum(pc.binary_length(lines), min_count=0).as_py()
    return bytes(lines.buffers()[2][:size]) if size else b""
