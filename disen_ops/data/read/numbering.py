"""Columns of ids: spelled, checked for damage, and numbered."""

import dataclasses
import decimal
import unicodedata
from typing import Any, Self

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]
from numpy.typing import NDArray

from disen_ops.common.errors import DataError, Option
from disen_ops.common.team import ALONE, Team
from disen_ops.data.ids import spelled
from disen_ops.data.read.decisions import IdRules, ReadOptions
from disen_ops.data.read.rows import Portion
from disen_ops.data.read.values import MISSING, NULL_WORDS, NULLS

Mask = NDArray[np.bool_]

TOTAL = r"(?i)^((grand )?totals?:?|sum)$"
_POINTED = r"^-?\d+\.0+$"
_POWER = r"^\d(\.\d+)?[eE]\+\d\d$"
_DAMAGE = {
    _POWER: "was rounded by a spreadsheet; export the column as text",
    r"\n": "spans lines; look for an unmatched quote",
    r"""^\[(\d+|'.*'|".*")(,? .*|,.*)\]$""": "is a list; give each item a row",
}
MANY_ROWS = 1 << 22
_FIRST_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)


@dataclasses.dataclass
class Coded:
    """A column of text, as its distinct values in the order of their first rows."""

    codes: NDArray[np.int32]
    values: pa.Array
    team: Team = ALONE
    """The processes that have the other rows. All have the same `values`."""

    @classmethod
    def of(cls, chunks: list[pa.Array]) -> Self:
        kind = pa.string() if all(c.type == pa.string() for c in chunks) else pa.large_string()
        chunks[:] = (
            c.cast(kind).fill_null("") if c.null_count else c.cast(kind) for c in chunks if len(c)
        )
        # Hashing many ids waits on memory, and a number takes one visit where text takes three.
        is_many = sum(map(len, chunks)) >= MANY_ROWS
        if is_short := is_many and kind == pa.string() and all(map(_is_short, chunks)):
            for place, chunk in enumerate(chunks):
                chunks[place] = _packed(chunk)
        coded = (
            pa.chunked_array(chunks, pa.uint64() if is_short else kind).dictionary_encode().chunks
        )
        chunks.clear()
        codes = np.concatenate([np.zeros(0, np.int32), *(np.asarray(c.indices) for c in coded)])
        values = coded[-1].dictionary if coded else pa.array([], pa.uint64() if is_short else kind)
        column = cls(
            codes, pa.array(np.asarray(values).view("S8")).cast(kind) if is_short else values
        )
        # Printable ASCII with no spaces at its ends is spelled already.
        values = column.values
        is_odd = pc.or_(
            pc.invert(pc.ascii_is_printable(values)),
            pc.not_equal(values, pc.ascii_trim(values, " ")),
        )
        if is_odd.true_count:
            column.respell(is_odd, pa.array(spelled(values.filter(is_odd)), kind))
        return column

    def shared(self, portion: Portion, rows: Mask | None = None) -> Self:
        """With the values of the whole team's column. It is of all the portion, or of `rows`."""
        if portion.team.is_alone:
            return self
        firsts = np.flatnonzero(np.diff(np.maximum.accumulate(self.codes), prepend=np.int32(-1)))
        places = portion.places(firsts if rows is None else np.flatnonzero(rows)[firsts])
        own = self.values.cast(pa.large_string())
        values, earliest = own[:0], places[:0]
        for theirs, their_places in portion.team.in_turn([(own, places)]):
            merged = pa.concat_arrays([values, theirs]).dictionary_encode()
            both = np.concatenate([earliest, their_places])
            values, earliest = merged.dictionary, np.full(len(merged.dictionary), portion.total)
            np.minimum.at(earliest, np.asarray(merged.indices), both)
        values = values.take(earliest.argsort())
        return type(self)(np.asarray(pc.index_in(own, values))[self.codes], values, portion.team)

    def respell(self, chosen: pa.Array, values: pa.Array) -> None:
        merged = pc.replace_with_mask(self.values, chosen, values).dictionary_encode()
        self.codes, self.values = np.asarray(merged.indices)[self.codes], merged.dictionary

    def rows(self, chosen: Mask | slice) -> Self:
        return type(self)(self.codes[chosen], self.values, self.team)

    def used_by(self, rows: Mask | slice) -> Mask:
        """The values that some rows hold."""
        is_used = np.zeros(len(self.values), np.uint8)
        is_used[self.codes[rows]] = 1
        return self.team.max(is_used) > 0

    def drop_unused(self) -> None:
        if not (is_used := self.used_by(slice(None))).all():
            self.codes = (np.cumsum(is_used, dtype=np.int32) - 1)[self.codes]
            self.values = self.values.filter(is_used)

    def sort(self) -> None:
        order = np.asarray(pc.sort_indices(self.values))
        places = np.empty(len(order), np.int32)
        places[order] = np.arange(len(order), dtype=np.int32)
        self.codes, self.values = places[self.codes], self.values.take(order)

    def among(self, values: list[str]) -> Mask:
        """The rows that hold any of some values."""
        is_found = np.asarray(pc.is_in(self.values, pa.array(values, self.values.type)))
        return is_found[self.codes] if is_found.any() else np.zeros(len(self.codes), bool)

    def counts(self, keep: Mask) -> dict[str, int]:
        """Of each value in some rows, the commonest first."""
        counts = self.team.sum(np.bincount(self.codes[keep], minlength=len(self.values)))
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return dict(zip(self.values.take(order).to_pylist(), counts[order].tolist(), strict=True))

    def missing(self, role: str, options: ReadOptions) -> Mask:
        """The rows with no id. Among numbers, a word such as NA is none."""
        if options.ids == "text":
            return self.among([""])
        if rules := options.earlier.ids.get(role):
            words = [word for word in NULL_WORDS if rules.are_numbers and word not in rules.words]
            return self.among(NULLS + words)
        has_words = pc.is_in(self.values, pa.array(NULL_WORDS)).true_count
        are_numbers = has_words and len(self.values) > 10 and _are_numbers(self.values)
        return self.among(MISSING if are_numbers else NULLS)

    def mend(self, role: str, options: ReadOptions, where: str) -> None:
        """Spells whole numbers that were saved as floats, and refuses ids that were damaged."""
        if options.ids != "text" and (cause := self._damage(role, options)):
            raise DataError(
                f"{where}: the {role} id ",
                *cause,
                ", or give ",
                Option("ids", "text"),
                " to take ids as they are written",
            )
        if options.encoding and (bad := _first(self.values, "\ufffd")):
            raise DataError(
                f"{where}: the {role} id {bad!r} is not {options.encoding}; see ",
                Option("encoding"),
            )

    def follow(self, rules: IdRules, options: ReadOptions) -> None:
        """Spells the ids as other rows' were."""
        if _first(self.values, _POWER):
            self._spell_powers()
        if rules.drops_points or options.ids == "numbers":
            self._drop_points()

    def twins(self) -> list[tuple[str, str]]:
        """Ids that differ from another only in the form of a space, an apostrophe or a letter."""
        odd = self.values.filter(pc.invert(pc.string_is_ascii(self.values))).to_pylist()
        plain = [unicodedata.normalize("NFKC", text).replace("\u2019", "'") for text in odd]
        is_known = pc.is_in(pa.array(plain, self.values.type), self.values).to_pylist()
        return [
            (a, b) for a, b, known in zip(odd, plain, is_known, strict=True) if known and a != b
        ]

    def _spell_powers(self) -> bool:
        """Mends numpy's 1.004e+03 and R's 1e+05, unless digits may have been lost."""
        is_power = _matches(self.values, _POWER)
        powers = list(map(decimal.Decimal, self.values.filter(is_power).to_pylist()))
        written = max(len(power.as_tuple().digits) for power in powers)
        needed = max(power.adjusted() for power in powers) + 1
        is_exact = written >= needed or (written == 1 and len(powers) < is_power.false_count)
        if is_exact := is_exact and needed < 12 and all(power % 1 == 0 for power in powers):
            self.respell(is_power, pa.array(spelled(powers), self.values.type))
        return is_exact

    def _drop_points(self) -> None:
        if (is_float := _matches(self.values, _POINTED)).true_count:
            self.respell(is_float, _without_points(self.values.filter(is_float)))

    def _damage(self, role: str, options: ReadOptions) -> list[str | Option]:
        """What is wrong with the ids, once those that can be mended are."""
        rules = options.earlier.ids.get(role)
        marked = self.values.filter(pc.invert(pc.ascii_is_alnum(self.values)))
        if _first(marked, _POWER) and self._spell_powers():
            return self._damage(role, options)
        for pattern, why in _DAMAGE.items():
            if bad := _first(marked, pattern):
                return [f"{bad!r} {why}"]
        if rules:
            self.follow(rules, options)
        elif len(pointed := marked.filter(_matches(marked, _POINTED))):
            has_twin = pc.is_in(_without_points(pointed), self.values).true_count
            if options.ids == "numbers" or len(pointed) == len(self.values):
                self._drop_points()
            elif has_twin or not _first(self.values, r"[^-\d.]|\.0*[1-9]"):
                said = f"{pointed[0].as_py()!r} is among ids with no point; drop the points with "
                return [said, Option("ids", "numbers")]
        long = self.values.filter(pc.greater(pc.binary_length(self.values), 15))
        ends = pc.utf8_slice_codeunits(long.filter(pc.ascii_is_decimal(long)), 15)
        if not _first(ends, "[1-9]") and pc.sum(pc.binary_length(ends), min_count=0).as_py() >= 4:
            bad = _first(long, r"^\d+$")
            return [f"{bad!r}, like all the long ones, was rounded to 15 digits; export it as text"]
        if pc.is_in(self.values, pa.array(NULL_WORDS)).true_count:
            counts = self.counts(np.ones(len(self.codes), bool))
            (top, most), (_, second), *_ = *counts.items(), ("", 0)
            is_known = rules is not None and top in rules.words
            if top in NULL_WORDS and most >= max(20, 2 * second) and not is_known:
                said = f"{top!r}, in {most:,} rows, may mean none; give "
                return [said, Option("where", f"COLUMN!={top}")]
        return []


def rules_of(ids: pa.Array) -> IdRules:
    """What the ids of a data set, as they were finally spelled, ask of later ones."""
    others = ids.filter(pc.invert(pc.ascii_is_decimal(ids)))
    is_word = pc.or_(pc.is_in(others, pa.array(NULL_WORDS)), _matches(others, TOTAL))
    return IdRules(
        are_numbers=not len(others) or _are_numbers(ids),
        drops_points=len(others) < len(ids) and not _first(others, r"^-?\d+\.\d+$"),
        words=others.filter(is_word).to_pylist(),
    )


def _are_numbers(ids: pa.Array) -> bool:
    others = ids.filter(pc.invert(pc.is_in(ids, pa.array(MISSING))))
    return len(others) > 100 * int(_matches(others, r"^-?\d+(\.\d+)?$").false_count)


def _without_points(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(ids, r"\.0+$", "")


def _bytes(texts: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Where each text starts, and all their bytes."""
    _, offsets, content = texts.buffers()
    starts = np.frombuffer(offsets, np.int32)[texts.offset :][: len(texts) + 1]
    return starts - starts[0], np.frombuffer(content, np.uint8)[starts[0] : starts[-1]]


def _is_short(texts: pa.Array) -> bool:
    starts, content = _bytes(texts)
    return bool(np.diff(starts).max(initial=0) <= 8 and content.all())


def _packed(texts: pa.Array) -> pa.Array:
    """Each text's bytes, padded with zeros, as one number."""
    starts, content = _bytes(texts)
    padded = np.concatenate([content, np.zeros(8, np.uint8)])
    words = np.ndarray(len(content) + 1, "<u8", padded, strides=(1,))
    return pa.array(words[starts[:-1]] & _FIRST_BYTES[np.diff(starts)])


def _matches(values: pa.Array, pattern: str) -> Any:
    return pc.match_substring_regex(values, pattern)


def _first(values: pa.Array, pattern: str) -> str | None:
    found = values.filter(_matches(values, pattern))
    return str(found[0].as_py())[:40] if len(found) else None
