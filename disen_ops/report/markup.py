"""Pieces of HTML. Text is escaped where it goes in."""

import html
from collections.abc import Iterable


def tag(name: str, text: object, kind: str = "") -> str:
    return box(name, html.escape(str(text)), kind=kind)


def box(name: str, *parts: str, kind: str = "") -> str:
    """Around what is HTML already."""
    return f"<{name}{f' class={kind}' * bool(kind)}>{''.join(parts)}</{name}>"


def table(header: Iterable[object], rows: Iterable[Iterable[object]], marked: int = -1) -> str:
    lines = [box("tr", *(tag("th", cell) for cell in header))]
    for place, row in enumerate(rows):
        lines.append(box("tr", *(tag("td", c) for c in row), kind="marked" * (place == marked)))
    return box("div", box("table", *lines), kind="table")


def row_of(*figures: str) -> str:
    return box("div", *figures, kind="charts")
