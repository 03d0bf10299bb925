"""From rows to interactions. Each row is kept, or dropped for one reason and counted."""

import collections
import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]
import torch
from torch import Tensor

from disen_ops.common.errors import DataError, Option
from disen_ops.common.team import Team
from disen_ops.data.pairs import Pairs
from disen_ops.data.read import values
from disen_ops.data.read.columns import candidates
from disen_ops.data.read.conditions import Filter
from disen_ops.data.read.decisions import Decisions, ReadOptions
from disen_ops.data.read.numbering import TOTAL, Coded, Mask, rules_of
from disen_ops.data.read.rows import MEASURES, Portion, Rows, in_parallel
from disen_ops.data.read.values import Floats
from disen_ops.graph.axes import WHOLE, Axis

MAX_SPARSE_IDS = 2_000_000
"""Ids that number the rows of the embedding tables must be below this or the edge count."""
ZERO_LABEL = "0 of a 0/1 rating"

_IDS = "user", "item"
_MOST_EVENT_TYPES = 30


@dataclasses.dataclass
class Events:
    """Interactions in any order, possibly repeated. A team's members each have some of them."""

    users: Tensor
    items: Tensor
    user_ids: list[str]
    item_ids: list[str]
    times: Tensor | None
    weights: Tensor | None
    rejected: Pairs
    ends: list[int]
    """Where each source's interactions end."""
    occasions: str
    """In an update, a hash of the times as they are written, which tells one day from another."""
    protocol: dict[str, Any]
    team: Team
    axis: Axis = WHOLE
    """Which users `users` and `user_ids` are numbered among: at first, all."""


def to_events(sources: list[Rows], options: ReadOptions, where: str) -> Events:
    """The sources' interactions under one numbering. Their tables are used up."""
    options.team.require_agreement(data=[(rows.count, rows.checksum) for rows in sources])
    if not options.is_update and not any(rows.tables or rows.names for rows in sources):
        raise DataError(f"{where} is empty, so it has no interactions")
    try:
        return _Sieve(sources, options, where).events()
    finally:
        _release()


def _release() -> None:
    """Arrow keeps what it has freed, which is of no use to numpy and torch."""
    pa.default_memory_pool().release_unused()


class _Sieve:
    """All sources' columns by role, and which of their rows are still kept.

    Whatever it decides, it decides on the rows of the whole team.
    """

    def __init__(self, sources: list[Rows], options: ReadOptions, where: str) -> None:
        self.sources, self.options, self.where = sources, options, where
        self.team, self.portion = options.team, Portion(sources, options.team)
        self.sizes = self.portion.sizes
        for rows in sources:
            if (size := rows.parsed) + rows.dropped.total() != rows.count:
                raise DataError(f"{rows.where} has {rows.count:,} rows, but {size:,} were parsed")
        self.keep = np.ones(sum(self.sizes), bool)
        self.is_rejected = np.zeros(len(self.keep), bool)
        self.dropped = sum((rows.dropped for rows in sources), collections.Counter[str]())
        self.names = {role: name for rows in sources[::-1] for role, name in rows.names.items()}
        self.notes = list({note: None for rows in sources for note in rows.notes})
        self.types: dict[str, dict[str, int]] = {}
        self.decided: Decisions = options.earlier
        for rows in sources:
            self.decided = self.decided.completed_by(rows.decided)
        self.has_decimal_commas = any(rows.decided.has_decimal_commas for rows in sources)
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

    def events(self) -> Events:
        options = self.options
        has_shape = all(rows.shape is not None for rows in self.sources)
        is_numbered = has_shape and options.ids != "text" and not options.is_update
        roles = sorted(set(self.chunks) - {*MEASURES, *_IDS * is_numbered}, reverse=True)
        coded = zip(roles, in_parallel(Coded.of, map(self.chunks.pop, roles)), strict=True)
        texts = {role: column.shared(self.portion) for role, column in coded}
        _release()
        if is_numbered:
            texts |= {role: self._row_numbers(axis) for axis, role in enumerate(_IDS)}
            no_user, no_item = (texts[role].codes < 0 for role in _IDS)
        else:
            no_user, no_item = (texts[role].missing(role, options) for role in _IDS)
        self._drop("blank", no_user & no_item)
        if not is_numbered:
            self._drop_furniture(texts["user"], texts["item"])
        has_ids = self.keep & ~no_user & ~no_item
        self._filter(texts, has_ids)
        self._drop_lacking("user", no_user)
        self._drop_lacking("item", no_item)
        if "event" in texts:
            self._check_events(texts["event"], has_ids)
        if "rating" in self.chunks:
            self._drop_by_rating()
        weights = self._weights() if "weight" in self.chunks else None
        times = self._times(texts.get("clock")) if "time" in self.chunks else None
        _release()
        if not self.team.any(self.keep) and not options.is_update:
            reasons = ", ".join(f"{why}: {count}" for why, count in (+self.dropped).items())
            said = f" (dropped, {reasons})" if reasons else ""
            raise DataError(f"{self.where} has no usable rows, so no interactions{said}")

        kept = slice(None) if self.keep.all() else self.keep
        rejected = [texts[role].rows(self.is_rejected & has_ids) for role in _IDS]
        users, items = (texts.pop(role).rows(kept) for role in _IDS)
        if not is_numbered:
            self._number(users, items)
        times, weights = (None if column is None else column[kept] for column in (times, weights))
        is_time_sure = options.is_update or all(rows.is_time_sure for rows in self.sources)
        if times is not None and not is_time_sure:
            times = self._checked_times(times, users.codes, items.codes)
        if self.team.sum(len(users.codes)):
            rules = {"user": rules_of(users.values), "item": rules_of(items.values)}
            self.decided.ids = self.decided.ids or rules
        bounds = itertools.pairwise([0, *itertools.accumulate(self.sizes)])
        return Events(
            torch.from_numpy(users.codes),
            torch.from_numpy(items.codes),
            users.values.to_pylist(),
            items.values.to_pylist(),
            None if times is None else torch.from_numpy(times),
            None if weights is None else torch.from_numpy(weights),
            self._pairs(*rejected),
            list(itertools.accumulate(int(np.count_nonzero(self.keep[a:b])) for a, b in bounds)),
            self._occasions(texts),
            self._protocol(),
            self.team,
        )

    def _drop(self, reason: str, rows: Mask) -> None:
        if self.team.any(rows):
            self.dropped[reason] += self.team.count(rows & self.keep)
            self.keep &= ~rows

    def _reject(self, reason: str, rows: Mask) -> None:
        """Drops rows whose user has judged the item, and so must not be offered it."""
        self.is_rejected |= rows & self.keep
        self._drop(reason, rows)

    def _drop_lacking(self, role: str, rows: Mask) -> None:
        """Drops rows with no value. If they are most, the table is not what it was taken for."""
        count, total = self.team.count(rows & self.keep), self.team.count(self.keep)
        if count > max(2, total / 2) and role in self.names and not self.options.is_update:
            raise DataError(
                f"{self.where}: {count:,} of {total:,} rows have no {role}. If a blank stands for"
                " the value above it, fill it in; to drop those rows, give ",
                Option("where", f"{self.names[role]}!="),
            )
        self._drop(f"no {role}", rows)

    def _row_numbers(self, axis: int) -> Coded:
        """Ids that are row numbers, with -1 for none."""
        chunks = (pa.chunked_array([c]) for c in self.chunks.pop(_IDS[axis]))
        texts = (
            c if c.type == pa.int64() else pc.if_else(pc.equal(c, ""), None, c) for c in chunks
        )
        ids = np.concatenate([np.zeros(0, int), *(c.cast(pa.int64()).fill_null(-1) for c in texts)])
        limit = max(MAX_SPARSE_IDS, self.portion.total)
        highest = self.team.max(int(ids.max(initial=-1)))
        size = max(highest + 1, *(r.shape[axis] for r in self.sources if r.shape))
        if size > limit:
            raise DataError(
                f"{self.where} has {_IDS[axis]} ids that reach {size - 1}, but here ids number the"
                f" rows of a table and must be from 0 to {limit - 1}; for others, give ",
                Option("ids", "text"),
            )
        return Coded(ids.astype(np.int32), pa.array(np.arange(size)).cast(pa.string()), self.team)

    def _drop_furniture(self, users: Coded, items: Coded) -> None:
        """Headers of files that were joined, comments, and a last row of totals."""
        names = (
            [name := self.names.get(role, role), f"\ufeff{name}", f"{role}_id"] for role in _IDS
        )
        self._drop("repeated header", users.among(next(names)) & items.among(next(names)))
        if self.options.ids != "text":
            comments = users.values.filter(pc.starts_with(users.values, "% ")).to_pylist()
            self._drop("a comment", users.among(["%", "#", *comments]))
        known = [word for rules in self.options.earlier.ids.values() for word in rules.words]
        last = self.portion.last(self.keep, users.codes, items.codes)
        for column, code in zip((users, items), last, strict=False):
            label = column.values[code].as_py()
            is_total = re.fullmatch(TOTAL, label) and label not in known
            # An item may be called so, but then its user has other rows.
            if is_total and self.team.count(rows := users.codes == last[0]) == 1:
                self._drop("a total", rows)

    def _filter(self, texts: dict[str, Coded], has_ids: Mask) -> None:
        """Applies `where`. A row that fails on its rating is remembered, as with `min_rating`."""
        where = Filter(self.options, self.decided, self.has_decimal_commas, self.notes, self.where)
        for name in dict.fromkeys(condition.column for condition in self.options.conditions()):
            if (column := texts.get(f"where {name}")) is None:
                continue  # the run's option, and a batch with no rows or no columns
            passes = where.passing(name, column, self.keep)
            shown = self.names[f"where {name}"]
            if shown == self.decided.columns.get("rating") or candidates([shown], "rating"):
                self.is_rejected |= has_ids & ~passes & ~column.among(values.MISSING)
            self._drop("filtered out", ~passes)

    def _check_events(self, events: Coded, has_ids: Mask) -> None:
        """Lists the types of event. One that sounds like a dislike counts only if asked for."""
        name, options = self.names["event"], self.options
        if len(counts := events.counts(has_ids)) <= _MOST_EVENT_TYPES:
            self.types[name] = counts
        else:
            del self.names["event"]
        dislikes = list(filter(values.DISLIKE.fullmatch, counts))
        self.is_rejected |= events.among(dislikes) & ~self.keep
        counted = [event for event in events.counts(self.keep) if event in dislikes]
        wanted = [c.value for c in options.conditions() if c.operator == "="]
        unasked = [e for e in counted if e not in wanted + options.earlier.counted_events]
        if unasked and options.dislikes == "drop":
            liking = next((event for event in counts if event not in dislikes), None)
            raise DataError(
                f"{self.where}: {name!r} holds {', '.join(map(repr, unasked))}, which would be"
                " learned as a liking; say which events count, as with ",
                Option("where", f"{name}={liking}" if liking else f"{name}!={unasked[0]}"),
                ", or count them all with ",
                Option("dislikes", "keep"),
            )
        self.decided.counted_events = self.decided.counted_events or counted

    def _measure(self, role: str, parse: Callable[[pa.Array], Floats]) -> tuple[Floats, Mask]:
        """A column as numbers, NaN where there is none; and where that is for want of a value."""
        chunks = self.chunks.pop(role)
        texts = [c.cast(pa.large_string()) for c in chunks if c.type != pa.float64()]
        floats = (c if c.type == pa.float64() else np.full(len(c), np.nan) for c in chunks)
        numbers = np.concatenate([np.zeros(0), *floats])
        is_missing = np.isnan(numbers)
        if self.team.any(bool(texts)):
            are_texts = np.array([c.type != pa.float64() for c in chunks], bool)
            is_text = are_texts.repeat(list(map(len, chunks)))
            text = pa.concat_arrays(texts or [pa.array([], pa.large_string())])
            text = pc.utf8_trim_whitespace(text.fill_null(""))
            is_missing[is_text] = values.is_missing(text)
            is_wanted = is_text & self.keep & ~is_missing
            if self.team.any(is_wanted):
                own = text.filter(is_wanted[is_text]).dictionary_encode()
                coded = Coded(np.asarray(own.indices), own.dictionary)
                coded = coded.shared(self.portion, is_wanted)
                numbers[is_wanted] = parse(coded.values)[coded.codes]
        return numbers, is_missing

    def _drop_by_rating(self) -> None:
        chunks, lowest = list(self.chunks["rating"]), self.options.min_rating
        ratings, is_missing = self._measure("rating", values.ratings)
        is_word = np.isnan(ratings) & ~is_missing & self.keep
        if self.team.count(is_word) > max(2, self.team.count(self.keep) / 2):
            if lowest is not None or self.options.rating_column:
                raise DataError(
                    f"{self.where}: most of {self.names['rating']!r} is not numbers; see ",
                    Option("rating_column"),
                    ", or choose among its values with ",
                    Option("where"),
                )
            words = Coded.of(chunks).shared(self.portion)
            if len(counts := words.counts(self.keep)) <= _MOST_EVENT_TYPES:
                self.types[self.names["rating"]] = counts
        is_matrix = np.repeat([rows.decided.kind == "matrix" for rows in self.sources], self.sizes)
        self._drop_lacking("rating", is_missing if lowest is not None else is_missing & is_matrix)
        if lowest is not None:
            self._drop("rating not a number", is_word)
            self._reject("rating below the minimum", ratings < lowest)
            return
        if self.options.dislikes == "drop":
            self._reject("negative rating", ratings < 0)
            if self._zero_is_dislike(ratings):
                self._drop(ZERO_LABEL, (ratings == 0) & is_matrix)  # there it is no judgement
                self._reject(ZERO_LABEL, ratings == 0)
        self._drop("a stored zero", (ratings == 0) & is_matrix)

    def _zero_is_dislike(self, ratings: Floats) -> bool | None:
        """It is where all other ratings are 1. An update, too small to tell, follows the run."""
        has_zero, has_one = (self.team.any(self.keep & (ratings == value)) for value in (0, 1))
        has_other = self.team.any(self.keep & (ratings > 0) & (ratings != 1))
        earlier = self.options.earlier
        if earlier.zero_is_dislike is not None:
            is_unclear = earlier.zero_is_dislike and has_other
        elif self.options.is_update and not has_other:
            is_unclear = not has_one or "rating" in earlier.columns  # a run that kept no scale
        else:
            is_unclear = False
        if is_unclear and has_zero and "rating" in self.names:
            raise DataError(
                f"{self.where}: the run does not tell whether a 0 among these ratings is a dislike;"
                " give ",
                Option("min_rating", 1),
                " if it is, or ",
                Option("min_rating", 0),
                " if not",
            )
        if (
            earlier.zero_is_dislike is None
            and not is_unclear
            and (has_zero or has_one or has_other)
        ):
            self.decided.zero_is_dislike = bool(has_one and not has_other)
        return self.decided.zero_is_dislike

    def _weights(self) -> Floats:
        def parse(texts: pa.Array) -> Floats:
            what = f"{self.where}: in {self.names['weight']!r}, the weight"
            return values.amounts(texts, self.options.decimal, self.has_decimal_commas, what)

        weights, is_missing = self._measure("weight", parse)
        self._drop_lacking("weight", is_missing)
        if self.team.any(bad := self.keep & ~((weights >= 0) & (weights < 1e30))):
            weight = self.portion.first(bad, weights)
            raise DataError(
                f"{self.where}: ",
                Option("weight_column"),
                f" takes numbers from 0 to 1e30, not {weight:g}; to drop such rows, give ",
                Option("where", self.names["weight"] + (">0" if weight < 0 else "<1e30")),
            )
        self._drop("weight of 0", weights < np.finfo(np.float32).tiny)
        return weights

    def _times(self, clock: Coded | None) -> Floats | None:
        options = self.options
        has_text = self.team.any(any(c.type != pa.float64() for c in self.chunks["time"]))
        if options.time_format and not has_text:
            options.refuse(["time_format"], f"{self.where}, whose times are not text")

        def parse(texts: pa.Array) -> Floats:
            times, formats = values.times(texts, options.time_format, self.where)
            if len(formats) == 1:
                self.decided.date_formats[self.names["time"]] = formats[0]
            return times

        times, _ = self._measure("time", parse)
        kept = times if self.keep.all() else np.where(self.keep, times, np.nan)
        values.check_one_unit(kept, self.where, self.portion)
        del kept
        times = values.as_seconds(times, self.team)
        if clock is not None:
            clock = clock.rows(self.keep)
            clock.drop_unused()
            times[self.keep] += values.clocks(clock.values, self.where)[clock.codes]
        is_missing = ~np.isfinite(times)
        if options.split in ("leave-one-out", "time"):
            self._drop_lacking("time", is_missing)
        elif count := self.team.count(is_missing & self.keep):
            if count == self.team.count(self.keep):
                self.notes.append(f"{self.names.pop('time')!r} holds no times")
                return None
            self.notes.append(f"rows with no time, which count as the earliest: {count:,}")
            times[is_missing] = -np.inf
        return times

    def _checked_times(self, times: Floats, *ids: Any) -> Floats | None:
        """A date of birth or of release is not the time of an interaction."""
        for role, numbers in zip(_IDS, ids, strict=True):
            own = np.full(self.team.max(int(numbers.max(initial=0))) + 1, -np.inf)
            own[numbers] = times
            differs = self.team.any(self.team.max(own)[numbers] != times)
            if len(own) < self.team.sum(len(times)) and not differs:
                said = f"{self.names.pop('time')!r} has one time for each {role}"
                if self.options.split:
                    raise DataError(
                        f"{self.where}: {said}; choose the time with ", Option("time_column")
                    )
                self.notes.append(f"{said}, so it is not used as the time column")
                return None
        return times

    def _number(self, users: Coded, items: Coded) -> None:
        """Mends the ids and sorts them, so that the order of the rows does not matter."""
        columns = {"user": users, "item": items}

        def number(role: str) -> None:
            columns[role].drop_unused()
            columns[role].mend(role, self.options, self.where)
            if self.decided.kind != "triples":  # SELFRec numbers its triples as they come
                columns[role].sort()

        list(in_parallel(number, _IDS) if self.team.is_alone else map(number, _IDS))
        if twins := [*users.twins(), *items.twins()]:
            one, other = map(ascii, twins[0])
            self.notes.append(
                f"ids that look alike are kept apart, as {one} from {other} (of {len(twins):,})"
            )

    def _pairs(self, users: Coded, items: Coded) -> Pairs:
        """Rejected rows, with their ids spelled as the kept ones are."""
        for role, column in zip(_IDS, (users, items), strict=True):
            column.drop_unused()
            if role in self.decided.ids and self.options.ids != "text":
                column.follow(self.decided.ids[role], self.options)
            column.sort()
        ids = users.values.to_pylist(), items.values.to_pylist()
        return Pairs(*ids, torch.from_numpy(users.codes), torch.from_numpy(items.codes), self.team)

    def _occasions(self, texts: dict[str, Coded]) -> str:
        columns = (column for role, column in texts.items() if role.startswith("occasion"))
        counts = [sorted(column.counts(self.keep).items()) for column in columns]
        return hashlib.sha256(json.dumps(counts).encode()).hexdigest()

    def _protocol(self) -> dict[str, Any]:
        encodings = {rows.decided.encoding or "utf-8" for rows in self.sources} - {"utf-8"}
        protocol = {
            "columns": {role: name for role, name in self.names.items() if " " not in role},
            "rows": sum(rows.count for rows in self.sources),
            "dropped": dict(+self.dropped),
            "reading": self.decided.to_json(),
        }
        extras = {
            "encoding": ", ".join(sorted(encodings)),
            "events": self.types,
            "notes": self.notes,
        }
        return protocol | {name: value for name, value in extras.items() if value}
