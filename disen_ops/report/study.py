"""A study's tables, as Markdown and as LaTeX, and the files that hold them."""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from disen_ops.common import files
from disen_ops.common.errors import Option, RunError

Summary = dict[str, Any]
"""The content of study.json."""

_FILES = "study.json", "study.md", "study.tex"
_COSTS = {
    "epochs": ("epochs", 1),
    "seconds": ("seconds", 1),
    "seconds_per_epoch": ("seconds an epoch", 2),
    "memory_mb": ("peak MB", 0),
}
_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # At the start of a row, these would be read as arguments of the line break before it.
    "[": "{[}",
    "*": "{*}",
}


class Table(NamedTuple):
    caption: str
    rows: list[list[str]]
    """The first is the header."""


def tables(summary: Summary) -> Iterator[Table]:
    variants, part = summary["variants"], summary["part"]
    seeds = len(summary["seeds"])
    over = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    for domain, first in variants[0]["domains"].items():
        found = {variant["name"]: variant["domains"][domain] for variant in variants}
        headline = next(iter(first["metrics"]))
        yield _table(f"{domain}: the model's own {part} figures, {over}", found, "metrics")
        if variants[1:]:
            yield _tests(domain, found)
        yield _table(f"{domain}: {headline} by the user's degree", found, "by_user_degree")
        caption = f"{domain}: share of held-out items found, by the item's degree"
        yield _table(caption, found, "by_item_degree")
        yield _table(f"{domain}: mean cosine distance between embeddings (MAD)", found, "mad")
    rows = [
        [variant["name"], *(_cell(variant["cost"][key], n) for key, (_, n) in _COSTS.items())]
        for variant in variants
    ]
    yield Table("Time and memory", [["variant", *(name for name, _ in _COSTS.values())], *rows])


def _table(caption: str, variants: dict[str, Any], key: str) -> Table:
    columns = list({column: None for each in variants.values() for column in each[key]})
    rows = [
        [name, *(_cell(each[key][column]) if column in each[key] else "" for column in columns)]
        for name, each in variants.items()
    ]
    return Table(caption, [["variant", *columns], *rows])


def _cell(figure: dict[str, Any], places: int = 4) -> str:
    numbers = figure["mean"], figure["sd"]
    return " ± ".join(f"{number:.{places}f}" for number in numbers if number is not None)


def _tests(domain: str, variants: dict[str, Any]) -> Table:
    first, *others = variants
    metrics = list(variants[first]["metrics"])[:2]
    header, rows = ["variant"], [[name] for name in others]
    for metric in metrics:
        header += [metric, "p, users", "p, seeds"]
        for name, row in zip(others, rows, strict=True):
            figure = variants[name]["metrics"][metric]
            row += [f"{figure['difference']:+.4f}", _p(figure["p_users"]), _p(figure["p_seeds"])]
    return Table(f"{domain}: differences from {first}, with paired t-tests", [header, *rows])


def _p(value: float | None) -> str:
    return "too few" if value is None else "below 0.001" if value < 0.001 else f"{value:.3f}"


def _escaped(table: Table, escape: Callable[[str], str]) -> Table:
    def plain(text: str) -> str:
        return escape("".join(c if c.isprintable() else " " for c in text))

    return Table(plain(table.caption), [[plain(cell) for cell in row] for row in table.rows])


def markdown(table: Table) -> str:
    special = re.compile(r"[\\`*\[\]|$~#!]|(?<![^\W_])_|_(?![^\W_])")  # not a _ within a word
    entities = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
    caption, rows = _escaped(table, lambda text: special.sub(r"\\\g<0>", text).translate(entities))
    rows.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
    return f"### {caption}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def latex(table: Table) -> str:
    """It needs no package."""
    caption, rows = _escaped(table, lambda text: text.translate(str.maketrans(_LATEX)))
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [r"\begin{table}[ht]", r"\centering", rf"\caption{{{caption}}}"]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\hline", header, r"\hline"]
    lines += [*body, r"\hline", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _texts(summary: Summary) -> dict[str, str]:
    pages = ("\n".join(map(form, tables(summary))) for form in (markdown, latex))
    return dict(zip(_FILES, (json.dumps(summary, indent=2) + "\n", *pages), strict=True))


def require_replaceable(folder: Path, runs: Collection[str]) -> None:
    """Files are replaced unasked only if nobody has edited them, and the study keeps their runs."""
    expected = {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        earlier = json.loads((folder / "study.json").read_bytes())
        if all(run in runs for variant in earlier["variants"] for run in variant["runs"]):
            expected = {name: text.encode() for name, text in _texts(earlier).items()}
    for path in (folder / name for name in _FILES):
        if path.exists() and path.read_bytes() != expected.get(path.name):
            raise RunError(
                f"{path} is of another study, or has been edited; replace it with ",
                Option("overwrite", True),
                ", or choose another folder",
            )


def write(folder: Path, summary: Summary) -> None:
    """The old tables go first, so that a stop never leaves them beside another study.json."""
    texts = _texts(summary)
    for name in _FILES[1:]:
        (folder / name).unlink(missing_ok=True)
    for name, text in texts.items():
        with files.replacing(folder / name) as temporary:
            files.text(text)(temporary)
