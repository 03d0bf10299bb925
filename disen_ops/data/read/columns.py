"""Which column has which role: by the options, by its name, or by its place and its values."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence

from disen_ops.common.errors import DataError, Option
from disen_ops.common.team import Team
from disen_ops.data.read.decisions import Decisions, ReadOptions
from disen_ops.data.read.rows import Rows
from disen_ops.data.read.values import CLOCK, DISLIKE, NUMBER, are, are_dates, are_stamps, present

Sample = Callable[[int], list[str]]
"""The first values of a column, as text."""


def _with_ids(nouns: str) -> list[set[str]]:
    return [{noun + end for noun in nouns.split()} for end in ("id", "")]


# For each role, groups of usual names. An earlier group wins; two of one group are ambiguous.
_USUAL = {
    "user": [
        *_with_ids("user customer reviewer visitor member client account buyer"),
        {"uid", "useridx", "username"},
    ],
    "item": [
        {"parentasin"},
        *_with_ids("item product movie article book track song video game business venue content"),
        {"asin", "sku", "isbn", "stockcode", "iid", "itemidx"},
        {"items", "itemids", "products", "productids"},
    ],
    "rating": [
        {"rating", "overall", "stars", "bookrating", "ratings"},
        {"score", "weight", "label"},
        {"like", "liked", "click", "clicked", "isclick", "feedback", "vote"},
    ],
    "time": [
        {"timestamp", "unixreviewtime", "ts"},
        {"datetime", "eventtime", "createdat"},
        {"date", "orderdate", "invoicedate", "purchasedate", "tdat"},
        {"time", "timestamps"},
    ],
    "event": [
        {noun + end for noun in nouns for end in ("", "type", "name")}
        for nouns in (["event"], ["action", "behavior", "behaviour", "interaction", "activity"])
    ]
    + [{"type"}],
}
# These often mean something else, so they win over no other name.
_VAGUE = re.compile(r"(account|client|content|business|venue)(id)?")
_IDS = "user", "item"
_REMEMBERED = *_IDS, "rating", "time", "event"
_WAYS_OUT = {"time": Option("split", "random"), "rating": Option("dislikes", "keep")}
BOTH_IDS = Option("user_column"), " and ", Option("item_column")
_LISTED = "each row could be a user and its items"
_AS_LISTS = ", or give ", Option("layout", "lists")
_ASIN, _REVIEWER = r"B[0-9A-Z]{9}|\d{9}[\dX]", r"A[0-9A-Z]{7,}"


@dataclasses.dataclass(frozen=True)
class Columns:
    places: dict[str, int]
    """By role. Those of `where` are "where COLUMN", and an update's times are "occasion N"."""
    names: dict[str, str]
    is_time_sure: bool
    decided: Decisions

    def no_rows(self, where: str, team: Team) -> Rows:
        return Rows(
            where, self.names, decided=self.decided, is_time_sure=self.is_time_sure, team=team
        )


def _plain(name: str) -> str:
    """Without case, punctuation or RecBole's `:token`."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.strip().casefold())


def candidates(names: Sequence[str], role: str, chosen: str | None = None) -> list[int]:
    """The columns that a header offers for a role, by name."""
    plain = [_plain(name) for name in names]
    if chosen is not None and not chosen.isdecimal():
        exact = [place for place, name in enumerate(names) if name == chosen]
        return exact or [place for place, name in enumerate(plain) if name == _plain(chosen)]
    groups = [[p for p, name in enumerate(plain) if name in group] for group in _USUAL[role]]
    best = next(filter(None, groups), [])
    if best and _VAGUE.fullmatch(plain[best[0]]):
        return sorted({*best, *(p for g in groups for p in g if not _VAGUE.fullmatch(plain[p]))})
    return best


def are_labels(names: Sequence[str]) -> bool:
    """Whether these are the 0, 1, 2 that pandas gives columns with no names, after any index."""
    labels = list(names[names[0] == "" :]) if names else []
    return len(labels) > 1 and labels == list(map(str, range(len(labels))))


def find_columns(
    names: Sequence[str], sample: Sample, options: ReadOptions, where: str, *, named: bool = True
) -> Columns:
    """Where a table is not `named`, its names are empty or are pandas' labels."""
    return _Finder(names, sample, options, where, named and not are_labels(names)).columns()


class _Finder:
    """Takes each role's column from the options, from an earlier reading, or from the table."""

    def __init__(
        self, names: Sequence[str], sample: Sample, options: ReadOptions, where: str, named: bool
    ) -> None:
        self.sample, self.options, self.where = functools.cache(sample), options, where
        self.is_like_earlier = not named and len(names) == len(options.earlier.names)
        if self.is_like_earlier:
            names = options.earlier.names
            named = any(names) and not are_labels(names)
        self.names, self.named = list(names), named
        self.shown = self.names if named else [f"column {n + 1}" for n in range(len(names))]
        self.first = int(are_labels(names) and names[0] == "")  # after pandas' index
        self.places: dict[str, int] = {}

    def columns(self) -> Columns:
        options, places = self.options, self.places
        self._take_known()
        self._find_ids()
        ids = [places[role] for role in _IDS]
        free = [p for p in range(self.first, len(self.names)) if p not in ids]
        times = self._named("time", free)
        is_time_sure = "time" in places or not self.named or bool(times)
        if not self.named or (not times and (options.uses("time") or options.is_update)):
            times = [p for p in free if _holds_times(self.names[p], self.sample(p), self.named)]
        ratings = self._named("rating", free) if self.named else self._unnamed_ratings(free, times)
        if options.min_rating is None:
            ratings = [p for p in ratings if p != places.get("weight")]
        self._settle("rating", ratings, is_needed=options.min_rating is not None)
        needs_time = options.split in ("latest", "time") or options.time_format is not None
        self._settle("time", times, is_needed=needs_time)
        if "event" not in places and (events := self._events(free)):
            places["event"] = events[0]

        remembered = {role: places[role] for role in _REMEMBERED if role in places}
        columns = {role: self.names[place] for role, place in remembered.items() if self.named}
        decided = Decisions(kind="table", names=self.names, places=remembered, columns=columns)
        if "time" in places:
            times.append(places["time"])
        if options.is_update:
            clocks = [p for date in times for p in self._clocks(date, free)]
            places |= {f"occasion {n}": p for n, p in enumerate(sorted({*times, *clocks}))}
        for role in ("rating", "time"):
            if not options.uses(role):
                places.pop(role, None)
        if "time" in places and (clocks := self._clocks(places["time"], free)):
            places["clock"] = clocks[0]
        shown = {role: self.shown[place] for role, place in places.items()}
        return Columns(places, shown, is_time_sure, decided)

    def _take_known(self) -> None:
        """What is given now comes first; then the earlier reading; then the run's options."""
        options, earlier = self.options, self.options.earlier
        asked = {role: options.column(role) for role in (*_IDS, "rating", "time", "weight")}
        asked |= {f"where {column}": column for column, _, _ in options.conditions()}
        given = {role: name for role, name in asked.items() if name is not None}
        if self.is_like_earlier:
            self.places |= earlier.places
        elif self.named:
            same = {role: candidates(self.names, role, n) for role, n in earlier.columns.items()}
            self.places |= {role: own[0] for role, own in same.items() if len(own) == 1}
        numbers = {name for name in given.values() if name.isdecimal()}
        for role, name in given.items():
            if role in self.places and _option(role) in options.inherited:
                continue
            found = self._given(role, name, numbers)
            if name.isdecimal() and _option(role) in options.inherited and self.named:
                called = dict(enumerate(earlier.names, 1)).get(int(name))  # it may have moved
                found = [p for p, other in enumerate(self.names) if other == called] or found
            self.places[role] = self._only(role, found, name)

    def _given(self, role: str, name: str, numbers: set[str]) -> list[int]:
        """The columns that an option's value may mean. `numbers` are all values that are one."""
        names = self.names
        if name in names and (self.named or "0" in numbers):
            return [place for place, other in enumerate(names) if other == name]
        if name in names and numbers <= set(names):
            label = f"'column {names.index(name) + 1}'"
            cause = f": {name} could be a position, 'column {name}', or a label, {label}"
            raise self._question(role, cause)
        if name.isdecimal():
            return [int(name) - 1] * (1 <= int(name) <= len(names))
        return candidates(self.shown, role, name)

    def _find_ids(self) -> None:
        earlier, places = self.options.earlier, self.places
        for role in (role for role in _IDS if role not in places):
            if self.named:
                places[role] = self._only(role, candidates(self.names, role))
                continue
            columns = [self.sample(place) for place in range(self.first, len(self.names))]
            one, two = _padded(columns, 2)
            is_item_first = are(_ASIN, one) and are(_REVIEWER, two)  # Amazon's 2018 files
            places[role] = self.first + ((role == "item") != is_item_first)
            doubt = _doubt(columns, self.first)
            if earlier.places.get(role, places[role]) != places[role]:
                doubt = f"{len(self.names)} columns where earlier rows had {len(earlier.names)}"
            if doubt:
                row = [values[0][:30] for values in columns[:8] if values]
                raise DataError(
                    f"{self.where} has no header, and {doubt} (it begins {row}); give the"
                    " positions, from 1, of ",
                    *BOTH_IDS,
                    *(_AS_LISTS if doubt == _LISTED else ()),
                )
        if places["user"] == places["item"]:
            said = f"the user and the item are both column {places['user'] + 1}"
            raise DataError(f"{self.where}: {said}; give both ", *BOTH_IDS)

    def _named(self, role: str, free: list[int]) -> list[int]:
        return [p for p in candidates(self.names, role) if p in free] if self.named else []

    def _unnamed_ratings(self, free: list[int], times: list[int]) -> list[int]:
        """The first column of numbers after the user and the item."""
        places = self.places
        rest = [p for p in free if p not in [places.get("time"), *times]]
        unclear = [p for p in rest[1:] if are(NUMBER, self.sample(p))]
        if self.options.split == "leave-one-out" and unclear and not (times or "time" in places):
            raise self._question("time", f": the time could be {self.shown[unclear[0]]}")
        is_usual = max(places["user"], places["item"]) == self.first + 1
        return [p for p in rest[:1] if is_usual and are(NUMBER, self.sample(p))]

    def _events(self, free: list[int]) -> list[int]:
        """Columns that are named for types of event, or whose few values include a dislike."""
        named = self._named("event", free)
        if plain := [p for p in named if not any(v[:1] in ("[", "{") for v in self.sample(p))]:
            return plain
        samples = {p: set(self.sample(p)) for p in free if p != self.places.get("time")}
        few = {p: values for p, values in samples.items() if len(values) <= 10}
        return [p for p, values in few.items() if any(map(DISLIKE.fullmatch, values))]

    def _clocks(self, date: int, free: list[int]) -> list[int]:
        """The columns that hold the times of day of a column of dates."""
        if self.named:
            usual = "time", "clock", "timeofday", _plain(self.names[date]).replace("date", "time")
            beside = [p for p in free if _plain(self.names[p]) in usual]
        else:
            beside = [p for p in free if p == date + 1]
        if not (clocks := [p for p in beside if are(CLOCK, self.sample(p))]):
            return []
        days = [re.sub(r"[ T]00:00:00.*", "", value) for value in self.sample(date)]
        return clocks if are(r"\d{8}|[^:]*[-/. ][^:]*[-/. ][^:]*", days) else []

    def _settle(self, role: str, offered: list[int], *, is_needed: bool) -> None:
        if self.options.uses(role) and role not in self.places and (offered or is_needed):
            self.places[role] = self._only(role, offered)

    def _only(self, role: str, found: list[int], given: str | None = None) -> int:
        shown = self.shown
        if len(found) > 1:
            choices = (f"{shown[p]!r} (column {p + 1})" if self.named else shown[p] for p in found)
            raise self._question(role, f": the {role} could be {' or '.join(choices)}")
        if not found:
            missing = f"{role} column" if given is None else f"column {given!r}"
            listed = ", ".join(repr(name[:30]) for name in shown[:20])
            raise self._question(role, f" has no {missing} among {listed}")
        return found[0]

    def _question(self, role: str, cause: str) -> DataError:
        way_out: list[str | Option] = [", or give ", _WAYS_OUT[role]] if role in _WAYS_OUT else []
        return DataError(f"{self.where}{cause}; choose with ", Option(_option(role)), *way_out)


def _option(role: str) -> str:
    return "where" if role.startswith("where") else f"{role}_column"


def _holds_times(name: str, values: list[str], named: bool) -> bool:
    is_code = named and re.search("(id|no|number|code|key|phone|isbn)$", _plain(name))
    is_called_so = "timestamp" in _plain(name) and bool(present(values))
    return are_dates(values) or (not is_code and (is_called_so or are_stamps(values)))


def _padded(columns: list[list[str]], count: int) -> list[list[str]]:
    """The first columns, with empty ones where there are too few."""
    return (columns + [[]] * count)[:count]


def _doubt(columns: list[list[str]], first: int) -> str | None:
    """Why columns with no header, from the `first` on, may not begin with the user and the item."""
    one, two, three = _padded(columns, 3)
    is_timed = [are_dates(values) or are_stamps(values) for values in [*columns, [], []]]
    doubts = {"it could be a matrix of users by items": not any(is_timed) and _is_dense(columns)}
    for place, values in enumerate((one, two)):
        is_time = are_dates(values) or (is_timed[place] and not any(is_timed[2:]))
        doubts[f"column {first + place + 1} holds times"] = is_time
        doubts[f"column {first + place + 1} holds fractions"] = are(NUMBER, values) and any(
            re.search(r"[.,]\d*[1-9]\d*$", value) for value in values
        )
    if three and not is_timed[2]:
        starts = (list(map(str, range(start, start + len(one)))) for start in (0, 1))
        doubts["the first column numbers the rows"] = len(one) > 4 and one in starts
        is_whole = are(r"\d+", three)
        is_listed = 4 < len(one) == len(set(one)) and is_whole and not any(is_timed)
        doubts[_LISTED] = is_listed and not are(r"\d|10", three)
        is_varied = is_whole and len(set(two)) <= 10 < len(set(three)) // 2
        is_text = bool(present(three)) and not are(NUMBER, three)
        doubts[f"the item could be column {first + 3}"] = is_varied or is_text
        owners, contents = (set(zip(other, two, strict=False)) for other in (one, three))
        doubts[f"column {first + 2} could be a basket, as none of its values has two users"] = (
            is_whole and len(set(one)) > 1 and len(owners) == len(set(two)) < len(contents)
        )
    return next((doubt for doubt, holds in doubts.items() if holds), None)


def _is_dense(columns: list[list[str]]) -> bool:
    """Whether the cells are many numbers, or a few that are often 0, as ratings in a grid are."""
    # A wide one may have its ids in the first row and column.
    grid = [values[1:] for values in columns[1:]] if len(columns) > 3 else columns
    cells = [cell for values in grid for cell in values]
    if len(columns) < 3 or not are(f"{NUMBER}|True|False", cells):
        return False
    filled = [cell for cell in present(cells) if cell not in ("0", "0.0", "False")]
    pairs = set(zip(*columns[:2], strict=False))
    is_repetitive = len(filled) < 0.7 * len(cells) or 2 * len(pairs) <= len(columns[0])
    return len(columns) > 8 or (len(set(filled)) <= 10 and is_repetitive)
