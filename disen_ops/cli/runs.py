"""The commands that read a run folder."""

import collections
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from disen_ops.recommender import Recommender

Run = Annotated[Path, Argument(help="A run folder.")]
Device = Annotated[str, Option(help="cpu or cuda.")]
Class = Annotated[str | None, Option(help="A model of one's own: package.module:Class.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that exist.")]


def _note(text: str) -> None:
    print(text, file=sys.stderr)


def _load(run: Path, device: str = "cpu", model: str | None = None) -> "Recommender":
    from disen_ops.api import load

    recommender = load(run, model=model, device=device)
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
        str | None, Option(help="With two domains, whose items. Default: where the user is cold.")
    ] = None,
    using: Annotated[
        str | None,
        Option(help="model, walk, blend or popularity. Default: the best on validation."),
    ] = None,
    file_format: Annotated[str, Option("--format", help="csv, or jsonl for exact ids.")] = "csv",
    device: Device = "cpu",
    model: Class = None,
) -> None:
    """Print recommendations as CSV: user,rank,item,score."""
    from disen_ops.data.text import read_lines

    if [bool(user or users), everyone, bool(item)].count(True) != 1:
        raise ValueError(
            "say who to recommend for: --user or --users, or --all, or --item for someone new"
        )
    if file_format not in ("csv", "jsonl"):
        raise ValueError(f"the format must be csv or jsonl, not {file_format!r}")
    asked = [*(user or ()), *(read_lines(users) if users else ())]
    recommender = _load(run, device, model)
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
    getattr(found, f"write_{file_format}")(sys.stdout)


def evaluate(
    run: Run,
    k: Annotated[list[int] | None, Option("-k", "--k", help="A cut-off. May be repeated.")] = None,
    using: Annotated[str, Option(help="model, walk, blend or popularity.")] = "model",
    device: Device = "cpu",
    model: Class = None,
) -> None:
    """Compute the metrics again from the stored model, and print them as JSON."""
    from disen_ops.evaluation.protocols import held_out_parts

    recommender = _load(run, device, model)
    parts = held_out_parts(recommender.problems)
    metrics = {
        part: recommender.evaluate(part, cutoffs=k, using=using) for part in parts or ["test"]
    }
    print(json.dumps(metrics | {"data": recommender.description["data"]}, indent=2))


def export(
    run: Run,
    out: Annotated[Path | None, Option(help="A folder. Default: RUN/embeddings.")] = None,
    file_format: Annotated[str, Option("--format", help="csv or npz.")] = "csv",
    overwrite: Overwrite = False,
    model: Class = None,
) -> None:
    """Write the embeddings with their ids."""
    recommender, out = _load(run, model=model), out or run / "embeddings"
    print(*recommender.export(out, file_format, overwrite=overwrite), sep="\n")


def report(
    run: Run,
    out: Annotated[Path | None, Option(help="Default: RUN/report.html.")] = None,
    overwrite: Overwrite = False,
    model: Class = None,
) -> None:
    """Write one self-contained HTML page about a run."""
    from disen_ops import files
    from disen_ops.report.page import render
    from disen_ops.training import outputs

    page, out = render(_load(run, model=model)), out or run / "report.html"
    outputs.write({out: files.text(page)}, run, overwrite=overwrite)
    print(out)
