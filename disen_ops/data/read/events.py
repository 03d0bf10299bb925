"""From rows to interactions. Each row is kept, or dropped for one reason and counted."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]
import torch
from torch import Tensor

from disen_ops.common.errors import DataError
from disen_ops.data.ids import numbered
from disen_ops.data.options import DataOptions
from disen_ops.data.read import values
from disen_ops.data.read.numbering import Coded, Mask
from disen_ops.data.read.rows import HEAD, MEASURES, Rows, mapped
from disen_ops.data.read.values import Floats

MAX_SPARSE_IDS = 2_000_000
"""Ids that number the rows of the embedding tables must be below this or the edge count."""

_IDS = "user", "item"
_MOST_EVENT_TYPES = 30


@dataclasses.dataclass
class Events:
    """Interactions in any order, possibly repeated."""

    users: Tensor
    items: Tensor
    user_ids: list[str]
    item_ids: list[str]
    times: Tensor | None
    weights: Tensor | None
    ends: list[int]
    """Where each source's interactions end."""
    protocol: dict[str, Any]


def to_events(sources: list[Rows], options: DataOptions, where: str) -> Events:
    """The sources' interactions under one numbering. Their tables are used up."""
    try:
        return _Judge(sources, options, where).events()
    finally:
        _release()


def _release() -> None:
    """Arrow keeps what it has freed, which is of no use to numpy and torch."""
    pa.default_memory_pool().release_unused()


class _Judge:
    def __init__(self, sources: list[Rows], options: DataOptions, where: str) -> None:
        self.sources, self.options, self.where = sources, options, where
        self.sizes = [sum(map(len, rows.tables)) for rows in sources]
        for rows, size in zip(sources, self.sizes, strict=True):
            if size + rows.dropped.total() != rows.count:
                raise DataError(f"{rows.where} has {rows.count:,} rows, but {size:,} were parsed")
        self.keep = np.ones(sum(self.sizes), bool)
        self.dropped = sum((rows.dropped for rows in sources), collections.Counter[str]())
        self.names = {role: name for rows in sources[::-1] for role, name in rows.names.items()}
        self.notes = list({note: None for rows in sources for note in rows.notes})
        self.types: dict[str, dict[str, int]] = {}
        tables = [table for rows in sources for table in rows.tables]
        self.chunks = {
            role: [
                chunk
                for t in tables
                for chunk in (t[role].chunks if role in t.column_names else [pa.nulls(len(t))])
            ]
            for role in {*_IDS, *(role for table in tables for role in table.column_names)}
        }
        for rows in sources:
            rows.tables.clear()

    def drop(self, reason: str, rows: Mask) -> None:
        if rows.any():
            self.dropped[reason] += int(np.count_nonzero(rows & self.keep))
            self.keep &= ~rows

    def events(self) -> Events:
        options, sources = self.options, self.sources
        is_numbered = all(rows.shape is not None for rows in sources) and options.ids != "text"
        roles = sorted(set(self.chunks) - {*MEASURES, *_IDS * is_numbered}, reverse=True)
        texts = dict(zip(roles, mapped(Coded.of, map(self.chunks.pop, roles)), strict=True))
        _release()
        if is_numbered:
            ids = [self._row_numbers(axis) for axis in range(2)]
            no_user, no_item = (codes < 0 for codes, _ in ids)
        else:
            no_user, no_item = (texts[role].missing(options) for role in _IDS)
        self.drop("blank", no_user & no_item)
        if not is_numbered:
            self._drop_furniture(texts["user"], texts["item"])
        self.drop("no user", no_user)
        self.drop("no item", no_item)
        if "event" in texts:
            self._list_types("event", texts["event"])
        self._filter(texts)
        if "rating" in self.chunks:
            self._drop_by_rating()
        weights = self._weights() if "weight" in self.chunks else None
        times = self._times() if "time" in self.chunks else None
        _release()
        if not self.keep.any():
            reasons = ", ".join(f"{why}: {count}" for why, count in (+self.dropped).items())
            said = f" (dropped, {reasons})" if reasons else ""
            raise DataError(f"{self.where} has no usable rows, so no interactions{said}")

        kept = slice(None) if self.keep.all() else self.keep
        # SELFRec numbers its triples as they come.
        in_order = sources[0].kind != "triples"

        def number(role: str) -> tuple[Any, list[str]]:
            texts[role].codes = texts[role].codes[kept]
            return texts[role].numbered(role, options, self.where, in_order=in_order)

        if is_numbered:
            (users, user_ids), (items, item_ids) = ((c[kept], numbered(size)) for c, size in ids)
        else:
            (users, user_ids), (items, item_ids) = mapped(number, _IDS)
            if twins := [*texts.pop("user").twins(), *texts.pop("item").twins()]:
                one, other = map(ascii, twins[0])
                self.notes.append(
                    f"ids that look alike are kept apart, as {one} from {other} (of {len(twins):,})"
                )
        times, weights = (None if column is None else column[kept] for column in (times, weights))
        if times is not None and not sources[0].is_time_sure:
            times = self._checked_times(times, users, items)
        bounds = itertools.pairwise([0, *itertools.accumulate(self.sizes)])
        ends = list(itertools.accumulate(int(np.count_nonzero(self.keep[a:b])) for a, b in bounds))
        encodings = sorted({rows.encoding or "utf-8" for rows in sources} - {"utf-8"})
        protocol = {
            "columns": {role: n for role, n in self.names.items() if not role.startswith("where")},
            "rows": sum(rows.count for rows in sources),
            "dropped": dict(+self.dropped),
        }
        extras = {"encoding": ", ".join(encodings), "events": self.types, "notes": self.notes}
        protocol |= {name: value for name, value in extras.items() if value}
        return Events(
            torch.from_numpy(users),
            torch.from_numpy(items),
            user_ids,
            item_ids,
            None if times is None else torch.from_numpy(times),
            None if weights is None else torch.from_numpy(weights),
            ends,
            protocol,
        )

    def _row_numbers(self, axis: int) -> tuple[Any, int]:
        """Ids that are row numbers, with -1 for none; and how many rows they need."""
        chunks = (pa.chunked_array([c]) for c in self.chunks.pop(_IDS[axis]))
        texts = (
            c if c.type == pa.int64() else pc.if_else(pc.equal(c, ""), None, c) for c in chunks
        )
        ids = np.concatenate([np.zeros(0, int), *(c.cast(pa.int64()).fill_null(-1) for c in texts)])
        limit = max(MAX_SPARSE_IDS, len(ids))
        size = max(int(ids.max(initial=-1)) + 1, *(r.shape[axis] for r in self.sources if r.shape))
        if size > limit and self.where != "the matrix":
            raise DataError(
                f"{self.where} has {_IDS[axis]} ids that reach {size - 1}, but here ids number the"
                f" rows of a table and must be from 0 to {limit - 1}; for others, give --ids text"
            )
        return ids.astype(np.int32), size

    def _drop_furniture(self, users: Coded, items: Coded) -> None:
        """Headers of files that were joined, and a last row of totals."""
        names = (
            [name := self.names.get(role, role), f"\ufeff{name}", f"{role}_id"] for role in _IDS
        )
        self.drop("repeated header", users.among(next(names)) & items.among(next(names)))
        for last in np.flatnonzero(self.keep[-HEAD:])[-1:] + max(len(self.keep) - HEAD, 0):
            for column in (users, items):
                label = column.values[column.codes[last]].as_py()
                is_total = re.fullmatch(r"(grand )?totals?:?|sum", label, re.IGNORECASE)
                # An item may be called so, but then its user has other rows.
                if is_total and (rows := users.codes == users.codes[last]).sum() == 1:
                    self.drop("a total", rows)

    def _list_types(self, role: str, column: Coded) -> None:
        if len(counts := column.counts(self.keep)) <= _MOST_EVENT_TYPES:
            self.types[self.names[role]] = counts
        elif role == "event":
            del self.names[role]

    def _filter(self, texts: dict[str, Coded]) -> None:
        """Several values that are wanted of one column are alternatives."""
        groups = collections.defaultdict(list)
        for name, is_wanted, value in self.options.conditions():
            groups[name, is_wanted].append(value)
        for (name, is_wanted), listed in groups.items():
            column = texts[f"where {name}"]
            if absent := [value for value in listed if not column.among([value]).any()]:
                known = ", ".join(map(repr, list(column.counts(self.keep))[:10]))
                said = f"{name} is never {absent[0]!r}; its values include {known}"
                if is_wanted and absent == listed:
                    raise DataError(f"{self.where}: {said}; see --where")
                self.notes.append(said)
            self.drop("filtered out", column.among(listed) != is_wanted)

    def _measure(self, role: str, parse: Callable[[pa.Array], Floats]) -> tuple[Floats, Mask]:
        """A column as numbers, NaN where there is none; and where that is for want of a value."""
        chunks = self.chunks.pop(role)
        is_float = [chunk.type == pa.float64() for chunk in chunks]
        texts = [
            c.cast(pa.large_string())
            for c, ready in zip(chunks, is_float, strict=True)
            if not ready
        ]
        numbers = np.concatenate(
            [
                c if ready else np.full(len(c), np.nan)
                for c, ready in zip(chunks, is_float, strict=True)
            ]
        )
        is_missing = np.isnan(numbers)
        if texts:
            is_text = np.repeat(np.logical_not(is_float), list(map(len, chunks)))
            text = pc.utf8_trim_whitespace(pa.concat_arrays(texts).fill_null(""))
            is_missing[is_text] = values.is_missing(text)
            is_wanted = is_text & self.keep & ~is_missing
            if is_wanted.any():
                coded = text.filter(is_wanted[is_text]).dictionary_encode()
                numbers[is_wanted] = parse(coded.dictionary)[np.asarray(coded.indices)]
        return numbers, is_missing

    def _drop_by_rating(self) -> None:
        chunks, lowest = list(self.chunks["rating"]), self.options.min_rating
        ratings, is_missing = self._measure("rating", values.ratings)
        is_word = np.isnan(ratings) & ~is_missing & self.keep
        if np.count_nonzero(is_word) > max(2, np.count_nonzero(self.keep) / 2):
            if lowest is not None or self.options.rating_column:
                raise DataError(
                    f"{self.where}: most of {self.names['rating']!r} is not numbers; see"
                    " --rating-column, or choose among its values with --where"
                )
            self._list_types("rating", Coded.of(chunks))
        is_matrix = np.repeat([rows.kind == "matrix" for rows in self.sources], self.sizes)
        self.drop("no rating", is_missing if lowest is not None else is_missing & is_matrix)
        if lowest is not None:
            self.drop("rating not a number", is_word)
            self.drop("rating below the minimum", ratings < lowest)
            return
        is_zero = ratings == 0
        if self.options.dislikes == "drop":
            self.drop("negative rating", ratings < 0)
            if is_zero.any() and np.unique(ratings[self.keep & (ratings > 0)]).tolist() == [1]:
                self.drop("0 of a 0/1 rating", is_zero)
        self.drop("a stored zero", is_zero & is_matrix)

    def _weights(self) -> Floats:
        weights, is_missing = self._measure(
            "weight", lambda texts: values.weights(texts, self.where)
        )
        self.drop("no weight", is_missing)
        if (bad := self.keep & ~((weights >= 0) & (weights < 1e30))).any():
            raise DataError(
                f"{self.where}: a weight must be from 0 to 1e30, not {weights[bad.argmax()]:g};"
                " see --weight-column"
            )
        self.drop("weight of 0", weights < np.finfo(np.float32).tiny)
        return weights

    def _times(self) -> Floats | None:
        options = self.options
        if options.time_format and all(c.type == pa.float64() for c in self.chunks["time"]):
            options.refuse(["time_format"], f"{self.where}, whose times are not text")
        times, _ = self._measure(
            "time", lambda texts: values.times(texts, options.time_format, self.where)
        )
        is_missing = ~np.isfinite(times)
        if options.split in ("leave-one-out", "time"):
            self.drop("no time", is_missing)
        elif count := np.count_nonzero(is_missing & self.keep):
            if count == np.count_nonzero(self.keep):
                self.notes.append(f"{self.names.pop('time')!r} holds no times")
                return None
            self.notes.append(f"rows with no time, which count as the earliest: {count:,}")
            times[is_missing] = -np.inf
        return times

    def _checked_times(self, times: Floats, *ids: Any) -> Floats | None:
        """A date of birth or of release is not the time of an interaction."""
        for role, numbers in zip(_IDS, ids, strict=True):
            own = np.zeros(numbers.max() + 1)
            own[numbers] = times
            if len(own) < len(times) and (own[numbers] == times).all():
                said = f"{self.names.pop('time')!r} has one time for each {role}"
                if self.options.split:
                    raise DataError(f"{self.where}: {said}; choose the time with --time-column")
                self.notes.append(f"{said}, so it is not used; see --time-column")
                return None
        return times
