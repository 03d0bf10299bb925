"""Which column has which role: by the options, by its name, or by its place and its values."""

import dataclasses
import re
from collections.abc import Callable, Sequence

from disen_ops.common.errors import DataError
from disen_ops.data.options import DataOptions, flag
from disen_ops.data.read.values import NUMBER, are, are_dates, are_stamps, present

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
_ASIN, _REVIEWER = r"B[0-9A-Z]{9}|\d{9}[\dX]", r"A[0-9A-Z]{7,}"


@dataclasses.dataclass(frozen=True)
class Columns:
    places: dict[str, int]
    """By role. A column that `where` tests has the role "where COLUMN"."""
    names: dict[str, str]
    is_time_sure: bool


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
    names: Sequence[str], sample: Sample, options: DataOptions, where: str, *, named: bool = True
) -> Columns:
    """Where a table is not `named`, its names are empty or are pandas' labels."""
    named = named and not are_labels(names)
    shown = list(names) if named else [f"column {place + 1}" for place in range(len(names))]
    asked = {role: options.column(role) for role in ("user", "item", "rating", "time", "weight")}
    asked |= {f"where {column}": column for column, _, _ in options.conditions()}
    given = {role: name for role, name in asked.items() if name is not None}

    def ask(role: str, cause: str) -> DataError:
        option = flag("where" if role.startswith("where") else f"{role}_column")
        way_out = {"time": ", or give --split random", "rating": ", or give --dislikes keep"}
        return DataError(f"{where}{cause}; choose with {option}{way_out.get(role, '')}")

    def only(role: str, found: list[int]) -> int:
        if len(found) > 1:
            choices = (f"{shown[p]!r} (column {p + 1})" if named else shown[p] for p in found)
            raise ask(role, f": the {role} could be {' or '.join(choices)}")
        if not found:
            missing = f"column {given[role]!r}" if role in given else f"{role} column"
            listed = ", ".join(repr(name[:30]) for name in shown[:20])
            raise ask(role, f" has no {missing} among {listed}")
        return found[0]

    numbers = {name for name in given.values() if name.isdecimal()}
    by_label = named or "0" in numbers
    places = {}
    for role, name in given.items():
        if name in names and by_label:
            found = [place for place, other in enumerate(names) if other == name]
        elif name in names and numbers <= set(names):
            label = f"'column {names.index(name) + 1}'"
            raise ask(role, f": {name} could be a position, 'column {name}', or a label, {label}")
        elif name.isdecimal():
            found = [int(name) - 1] * (1 <= int(name) <= len(names))
        else:
            found = candidates(shown, role, name)
        places[role] = only(role, found)

    first = int(are_labels(names) and names[0] == "")
    for role in ("user", "item"):
        if role not in places and named:
            places[role] = only(role, candidates(names, role))
        elif role not in places:
            places[role] = _by_place(role, first, len(names), sample, where)
    if places["user"] == places["item"]:
        raise DataError(
            f"{where}: the user and the item are both column {places['user'] + 1};"
            " give both --user-column and --item-column"
        )

    free = [p for p in range(first, len(names)) if p not in (places["user"], places["item"])]
    offered = {
        role: [p for p in candidates(names, role) if p in free] if named else []
        for role in ("rating", "time", "event")
    }
    is_time_sure = "time" in places or not named or bool(offered["time"])
    if not named or (options.uses("time") and not is_time_sure):
        offered["time"] = [p for p in free if _holds_times(names[p], sample(p), named)]
    if not named:
        rest = [p for p in free if p not in [places.get("time"), *offered["time"]]]
        is_usual = max(places["user"], places["item"]) == first + 1
        offered["rating"] = [p for p in rest[:1] if is_usual and are(NUMBER, sample(p))]
        unclear = [p for p in rest[1:] if are(NUMBER, sample(p))]
        if (
            options.split == "leave-one-out"
            and unclear
            and not (offered["time"] or "time" in places)
        ):
            raise ask("time", f": the time could be {shown[unclear[0]]}")
    if options.min_rating is None:
        offered["rating"] = [p for p in offered["rating"] if p != places.get("weight")]
    is_needed = {
        "rating": options.min_rating is not None,
        "time": options.split in ("latest", "time") or options.time_format is not None,
    }
    for role in ("rating", "time"):
        if not options.uses(role):
            places.pop(role, None)
        elif role not in places and (offered[role] or is_needed[role]):
            places[role] = only(role, offered[role])
    if plain := [p for p in offered["event"] if not any(v[:1] in ("[", "{") for v in sample(p))]:
        places["event"] = plain[0]
    return Columns(places, {role: shown[place] for role, place in places.items()}, is_time_sure)


def _holds_times(name: str, values: list[str], named: bool) -> bool:
    is_code = named and re.search("(id|no|number|code|key|phone|isbn)$", _plain(name))
    return are_dates(values) or (not is_code and are_stamps(values))


def _by_place(role: str, first: int, width: int, sample: Sample, where: str) -> int:
    """With no header, the user and then the item come first, if the values leave no doubt."""
    columns = [sample(place) for place in range(first, width)]
    one, two, three, *_ = [*columns, []]
    is_timed = [are_dates(values) or are_stamps(values) for values in [*columns, []]]
    doubts = {}
    for place, values in enumerate((one, two)):
        is_time = are_dates(values) or (is_timed[place] and not any(is_timed[2:]))
        doubts[f"column {first + place + 1} holds times"] = is_time
        doubts[f"column {first + place + 1} holds fractions"] = are(NUMBER, values) and any(
            re.search(r"[.,]\d*[1-9]\d*$", value) for value in values
        )
    if three and not is_timed[2]:
        starts = (list(map(str, range(start, start + len(one)))) for start in (0, 1))
        doubts["the first column numbers the rows"] = len(one) > 4 and one in starts
        is_varied = are(r"\d+", three) and len(set(two)) <= 10 < len(set(three)) // 2
        is_listed = 4 < len(one) == len(set(one)) and are(r"\d+", three) and not any(is_timed)
        doubts["each row could be a user and its items, for --layout lists"] = (
            is_listed and not are(r"\d|10", three)
        )
        is_text = bool(present(three)) and not are(NUMBER, three)
        doubts[f"the item could be column {first + 3}"] = is_varied or is_text
    if doubt := next((doubt for doubt, holds in doubts.items() if holds), None):
        row = [values[0][:30] for values in columns[:8]]
        raise DataError(
            f"{where} has no header, and {doubt} (it begins {row}); give the positions of"
            " --user-column and --item-column, from 1"
        )
    is_item_first = are(_ASIN, one) and are(_REVIEWER, two)  # Amazon's 2018 files
    return first + ((role == "item") != is_item_first)
