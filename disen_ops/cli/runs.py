"""The commands that read a run folder."""

import collections
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from disen_ops.api.recommender import Recommender

Run = Annotated[Path, Argument(help="A run folder.")]
Device = Annotated[str, Option(help="cpu or cuda.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that exist.")]


def _note(text: str) -> None:
    print(text, file=sys.stderr)


def _load(run: Path, device: str = "cpu") -> "Recommender":
    from disen_ops.api.fitting import load

    recommender = load(run, device=device)
    if not recommender.metrics:
        _note(f"{run} is unfinished; using its best epoch so far")
    return recommender


def recommend(
    run: Run,
    user: Annotated[list[str] | None, Option(help="A user's id. May be repeated.")] = None,
    users: Annotated[Path | None, Option(help="A file of user ids, one a line.")] = None,
    everyone: Annotated[bool, Option("--all", help="Every user.")] = False,
    item: Annotated[
        list[str] | None, Option(help="An item of someone new. May be repeated.")
    ] = None,
    k: Annotated[int, Option("-k", "--k", help="Items for each user.")] = 10,
    domain: Annotated[
        str | None, Option(help="DisCo: whose items. Default: where the user is cold.")
    ] = None,
    using: Annotated[
        str | None,
        Option(help="model, walk, blend or popularity. Default: the best on validation."),
    ] = None,
    device: Device = "cpu",
) -> None:
    """Print recommendations as CSV: user,rank,item,score."""
    from disen_ops.data.text import decode

    if [bool(user or users), everyone, bool(item)].count(True) != 1:
        raise ValueError(
            "say who to recommend for: --user or --users, or --all, or --item for someone new"
        )
    asked = [
        *(user or ()),
        *filter(str.strip, decode(users.read_bytes(), users).splitlines() if users else ()),
    ]
    recommender = _load(run, device)
    if item:
        found = recommender.recommend_new(item, k, domain=domain, using=using)
    else:
        found = recommender.recommend(None if everyone else asked, k, domain=domain, using=using)
    for source, count in collections.Counter(found.sources).items():
        who = repr(found.users[found.sources.index(source)]) + f" and {count - 1:,} more" * (
            count > 1
        )
        if source == "popularity" and using != source:
            _note(f"{who}: unknown or with no training history, so these are popular items")
        else:
            _note(f"{who}: {found.domain} items, scored by {source}")
    found.write_csv(sys.stdout)


def evaluate(
    run: Run,
    k: Annotated[list[int] | None, Option("-k", "--k", help="A cut-off. May be repeated.")] = None,
    using: Annotated[str, Option(help="model, walk, blend or popularity.")] = "model",
    device: Device = "cpu",
) -> None:
    """Compute the metrics again from the stored model, and print them as JSON."""
    recommender = _load(run, device)
    parts = recommender.task.held_out_parts()
    metrics = {
        part: recommender.evaluate(part, cutoffs=k, using=using) for part in parts or ["test"]
    }
    print(json.dumps(metrics | {"data": recommender.description["data"]}, indent=2))


def export(
    run: Run,
    out: Annotated[Path | None, Option(help="A folder. Default: RUN/embeddings.")] = None,
    file_format: Annotated[str, Option("--format", help="csv or npz.")] = "csv",
    overwrite: Overwrite = False,
) -> None:
    """Write the embeddings with their ids."""
    for path in _load(run).export(
        out or run / "embeddings", file_format, overwrite=overwrite or not out
    ):
        print(path)


def report(
    run: Run,
    out: Annotated[Path | None, Option(help="Default: RUN/report.html.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one self-contained HTML page about a run."""
    from disen_ops.files import write_text
    from disen_ops.report.page import render

    if out and out.exists() and not overwrite:
        raise ValueError(f"{out} exists; replace it with --overwrite, or choose another file")
    page, out = render(_load(run)), out or run / "report.html"
    out.parent.mkdir(parents=True, exist_ok=True)
    write_text(out, page)
    print(out)
