"""Which of a table's columns hold the user, the item, the rating and the time."""

import re
from collections.abc import Sequence

from disen_ops.data.options import DataOptions
from disen_ops.data.split import DataError


def _with_ids(nouns: str) -> list[set[str]]:
    return [{noun + end for noun in nouns.split() for end in ends} for ends in (["id"], [""])]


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
    ],
    "rating": [{"rating", "overall", "stars", "bookrating"}, {"score", "weight", "label"}],
    "time": [
        {"timestamp", "unixreviewtime", "ts"},
        {"datetime", "eventtime", "createdat"},
        {"date", "orderdate", "invoicedate", "purchasedate"},
        {"time"},
    ],
}


def _plain(name: str) -> str:
    """Without case, punctuation or RecBole's `:token`."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.strip().casefold())


def candidates(names: Sequence[str], role: str, options: DataOptions) -> list[int]:
    """The columns that a header offers for a role, by name."""
    plain, chosen = [_plain(name) for name in names], options.column(role)
    if chosen is not None and chosen in names:
        return [place for place, name in enumerate(names) if name == chosen]
    groups = _USUAL[role] if chosen is None or chosen.isdecimal() else [{_plain(chosen)}]
    matches = ([place for place, name in enumerate(plain) if name in group] for group in groups)
    return next(filter(None, matches), [])


def find_columns(
    names: Sequence[str], options: DataOptions, where: str, known: dict[str, int] | None = None
) -> dict[str, int]:
    """The place of each column that the options need. `known` serves a table with no header."""
    places = {}
    for role in ("user", "item", "rating", "time"):
        chosen, needed = options.column(role), role in options.roles()
        if chosen is not None and chosen.isdecimal() and chosen not in names:
            found = [int(chosen) - 1] * (1 <= int(chosen) <= len(names))
        elif known is not None and chosen is None:
            found = [known[role]] if role in known else []
        else:
            found = candidates(names, role, options)
        is_optional = not needed or (role == "time" and options.split == "leave-one-out")
        if len(found) > 1 and needed:
            choices = " or ".join(f"{names[place]!r} (column {place + 1})" for place in found)
            raise DataError(f"{where}: the {role} could be {choices}; choose with --{role}-column")
        if not found and (chosen is not None or not is_optional):
            listed = ", ".join(repr(name[:30]) for name in names[:20])
            missing = f"{role} column" if chosen is None else f"column {chosen!r}"
            raise DataError(f"{where} has no {missing} among {listed}; choose with --{role}-column")
        if found and needed:
            places[role] = found[0]
    if places["user"] == places["item"]:
        raise DataError(f"{where}: the user and the item are both column {places['user'] + 1}")
    return places
