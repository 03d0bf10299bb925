"""The commands that read a run folder."""

import collections
import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from disen_ops.cli import host
from disen_ops.cli.train import with_options
from disen_ops.common.team import ALONE, Team
from disen_ops.data.options import EVENT_OPTIONS

if TYPE_CHECKING:
    from disen_ops.serving.recommender import Recommender
    from disen_ops.serving.results import Recommendations

Run = Annotated[Path, Argument(help="A run folder.")]
Device = Annotated[str, Option(help="cpu or cuda.")]
Class = Annotated[str | None, Option(help="A model of one's own: package.module:Class.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that exist.")]
Count = Annotated[int, Option("-k", "--k", help="Items in each list.")]
Only = Annotated[Path | None, Option(help="A file of item ids, one a line: rank only these.")]
Exclude = Annotated[Path | None, Option(help="A file of item ids, one a line: never list these.")]
Using = Annotated[
    str | None, Option(help="model, walk, blend or popularity. Default: the best on validation.")
]
Names = Annotated[
    Path | None, Option(help="A table of item ids and titles, to show in place of the ids.")
]
Repeats = Annotated[bool, Option("--repeats", help="Let a user's own items be listed too.")]
Format = Annotated[str, Option("--format", help="csv, or jsonl for exact ids.")]


def _note(text: str) -> None:
    print(text, file=sys.stderr)


def _load(
    run: Path, device: str = "cpu", model: str | None = None, serving: Team | None = None
) -> "Recommender":
    """With `serving`, it can only give lists, reasons and intents, and it loads sooner."""
    from disen_ops.runs import run_folder, saving
    from disen_ops.serving.recommender import Recommender
    from disen_ops.training.resources import checked_device

    folder = run_folder.RunFolder(run)
    recommender = saving.read(Recommender, folder, model, checked_device(device), serving)
    if not recommender.metrics and not host.is_later_rank():
        _note(f"{run} is unfinished; using its best epoch so far")
    return recommender


@contextlib.contextmanager
def _served(run: Path, device: str, model: str | None, everyone: bool) -> Iterator["Recommender"]:
    """For `everyone` under torchrun, this rank's share, which serves only within the block."""
    from disen_ops.training import distributed

    if not (everyone and distributed.launched()):
        yield _load(run, device, model, ALONE)
        return
    with host.as_rank(distributed.stopped), distributed.joined(device) as own:
        yield _load(run, own, model, Team.of_job())


def _ids(file: Path | None, known: Iterable[Sequence[str]]) -> list[str] | None:
    from disen_ops.data.read.id_files import read_ids

    return None if file is None else read_ids(file, set().union(*known))


def _item_ids(file: Path | None, run: "Recommender") -> list[str] | None:
    return _ids(file, (problem.domain.item_ids for problem in run.problems))


def _check_format(file_format: str) -> None:
    if file_format not in ("csv", "jsonl"):
        raise ValueError(f"the format must be csv or jsonl, not {file_format!r}")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def _some(ids: Sequence[str]) -> str:
    return repr(ids[0]) + f" and {len(ids) - 1:,} more" * (len(ids) > 1)


def _print(found: "Recommendations", file_format: str, is_fallback: Callable[[str], bool]) -> None:
    """The rows, and on stderr what scored them. `is_fallback` is asked of a domain's name."""
    groups = collections.defaultdict(list)
    for user, source, domain in zip(found.users, found.sources, found.domains, strict=True):
        groups[source, domain].append(user)
    for (source, domain), users in groups.items():
        if source == "popularity" and is_fallback(domain):
            _note(
                f"{_some(users)}: unknown or with no training history, so these are popular items"
            )
        else:
            _note(f"{_some(users)}: {domain} items, scored by {source}")
    if had := found.already_had:
        _note(f"left out of --items, as the user has had or rated them already: {had:,}")
    if unknown := found.unknown_items:
        _note(f"skipped {_counted(len(unknown), 'unknown item')}: {_some(unknown)}")
    getattr(found, f"write_{file_format}")(sys.stdout)


def recommend(
    run: Run,
    user: Annotated[list[str] | None, Option(help="A user's id. May be repeated.")] = None,
    users: Annotated[Path | None, Option(help="A file of user ids, one a line.")] = None,
    everyone: Annotated[bool, Option("--all", help="Every user.")] = False,
    item: Annotated[
        list[str] | None, Option(help="An item of someone new. May be repeated.")
    ] = None,
    k: Count = 10,
    items: Only = None,
    exclude: Exclude = None,
    domain: Annotated[
        str | None, Option(help="With two domains, whose items. Default: where the user is cold.")
    ] = None,
    using: Using = None,
    repeats: Repeats = False,
    file_format: Format = "csv",
    device: Device = "cpu",
    model: Class = None,
) -> None:
    """Print recommendations as CSV: user,rank,item,score."""
    if [bool(user or users), everyone, bool(item)].count(True) != 1:
        raise ValueError(
            "say who to recommend for: --user or --users, or --all, or --item for someone new"
        )
    _check_format(file_format)
    with _served(run, device, model, everyone) as loaded:
        listed = _ids(users, (problem.domain.user_ids for problem in loaded.problems))
        asked = None if everyone else [*(user or ()), *(listed or ())]
        only, excluded = _item_ids(items, loaded), _item_ids(exclude, loaded)
        how: dict[str, Any] = {"exclude": excluded, "domain": domain, "using": using}
        if item:
            found = loaded.recommend_new(item, k, among=only, repeats=repeats, **how)
        else:
            found = loaded.recommend(asked, k, only, repeats=repeats, **how)
        found = found.joined(loaded.problems[loaded.side(domain)].split.axis)
    sides = loaded.catalogues_for(repeats)
    if not (everyone and host.is_later_rank()):
        _print(
            found, file_format, lambda name: sides[loaded.side(name)].pick(using) != "popularity"
        )


def similar(
    run: Run,
    item: Annotated[list[str], Option(help="An item's id. May be repeated.")],
    k: Count = 10,
    items: Only = None,
    exclude: Exclude = None,
    domain: Annotated[
        str | None, Option(help="With two domains, whose items. Default: the item's own.")
    ] = None,
    using: Using = None,
    file_format: Format = "csv",
    device: Device = "cpu",
    model: Class = None,
) -> None:
    """Print the items most like some item, in recommend's rows, with that item as the user."""
    from disen_ops.serving.results import Recommendations

    _check_format(file_format)
    loaded = _load(run, device, model, ALONE)
    filters = _item_ids(items, loaded), _item_ids(exclude, loaded)
    lists = [loaded.similar(each, k, *filters, domain=domain, using=using) for each in item]
    found = Recommendations.interleaved(lists, list(range(len(lists))))
    _print(found.skipping(list(lists[0].unknown_items)), file_format, lambda _: True)


def explain(
    run: Run,
    user: Annotated[str, Option(help="A user's id.")],
    item: Annotated[str, Option(help="The item that was recommended.")],
    domain: Annotated[str | None, Option(help="With two domains, the item's.")] = None,
    using: Using = None,
    file_format: Format = "csv",
    model: Class = None,
) -> None:
    """Print the user's items that speak for an item, as CSV: item,share."""
    from disen_ops.serving.results import csv_field, tell_of_formulas

    _check_format(file_format)
    reasons = _load(run, model=model, serving=ALONE).explain(user, item, domain=domain, using=using)
    if reasons.scorer.endswith("popularity"):
        _note(f"{user!r} gets items by their popularity, so its history is no reason for {item!r}")
    elif reasons:
        _note(f"these are the reasons of {reasons.scorer}")
    else:
        _note(f"for {reasons.scorer}, nothing in the history of {user!r} speaks for {item!r}")
    if file_format == "csv":
        tell_of_formulas((reason.item for reason in reasons), "jsonl")
        print("item,share", *(f"{csv_field(r.item)},{r.share:.6g}" for r in reasons), sep="\n")
    else:
        sys.stdout.writelines(json.dumps(reason._asdict()) + "\n" for reason in reasons)


def intents(
    run: Run,
    item_names: Names = None,
    user: Annotated[str | None, Option(help="Print this user's shelves instead.")] = None,
    shelves: Annotated[int, Option(help="How many, with --user.")] = 3,
    k: Count = 10,
    domain: Annotated[str | None, Option(help="With two domains, whose items.")] = None,
    file_format: Format = "csv",
    model: Class = None,
) -> None:
    """Print each intent's most telling items, as CSV: intent,share,rank,item."""
    from disen_ops.serving.results import csv_field, tell_of_formulas

    _check_format(file_format)
    loaded, titles = _load(run, model=model, serving=ALONE), {}
    if item_names:
        from disen_ops.report.titles import read_titles

        titles = read_titles(item_names, loaded)
    if user is None:
        found = loaded.intents(k, domain=domain)
    else:
        found = loaded.shelves(user, shelves, k, domain=domain)
        if not any(each.own.knows(user) for each in loaded.catalogues):
            _note(f"{user!r}: unknown or with no training history, so these are popular items")
    _note(f"these are groups of {loaded.problems[loaded.side(domain, user)].name} items")
    found = [row._replace(items=[titles.get(item, item) for item in row.items]) for row in found]
    if file_format == "jsonl":
        sys.stdout.writelines(json.dumps(row._asdict()) + "\n" for row in found)
        return
    tell_of_formulas((item for row in found for item in row.items), "jsonl")
    print("intent,share,rank,item")
    for row in found:
        for rank, item in enumerate(row.items, 1):
            print(f"{row.intent},{row.share:.6g},{rank},{csv_field(item)}")


@with_options(data=EVENT_OPTIONS)
def update(
    run: Run,
    events: Annotated[list[str], Argument(help="The new events; for two domains, of one or both.")],
    out: Annotated[Path, Option(help="The new run's folder. With --overwrite, it may be RUN.")],
    domain: Annotated[str | None, Option(help="With two domains, whose events they are.")] = None,
    read: Annotated[
        list[str] | None,
        Option(metavar="OPTION=VALUE", help="Another way to give a data option."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    device: Device = "cpu",
    model: Class = None,
    **options: Any,
) -> None:
    """Learn new events, users and items, starting from a stored run.

    The events are read as the run's data was, but for any data options that are given here.
    """
    if model is None:
        host.spare_pandas()
    for name, is_set, value in (each.partition("=") for each in read or ()):
        if not is_set:
            raise ValueError(f"--read takes OPTION=VALUE, not {name!r}")
        name = name.lstrip("-").replace("-", "_")
        options[name] = [*options.get(name, ()), value] if name == "where" else value
    if "min_rating" in options:
        options["min_rating"] = float(options["min_rating"])
    old = _load(run, device, model)
    with host.managing_memory():
        new = old.update(tuple(events), out, domain=domain, overwrite=overwrite, **options)
    if new.metrics != old.metrics:
        told = new.metrics["learned"]["updates"][-1]
        counts = [told[name] for name in ("interactions", "new_users", "new_items")]
        rows, users, items = map(_counted, counts, ("interaction", "new user", "new item"))
        print(f"learned {rows}, with {users} and {items}, into {out}")
        for reason, count in told["dropped"].items():
            print(f"dropped, {reason}: {count:,}")
        if told["rejected"]:
            print(f"never to be offered, as disliked or rated too low: {told['rejected']:,}")
        for before in (each for each in told["before"] if each["users"]):
            print(
                f"before that, the lists for {before['domain']} had a recall@20 of"
                f" {before['recall@20']:.4f} on these events, for"
                f" {_counted(before['users'], 'known user')}"
            )


def evaluate(
    run: Run,
    k: Annotated[list[int] | None, Option("-k", "--k", help="A cut-off. May be repeated.")] = None,
    using: Using = None,
    repeats: Repeats = False,
    device: Device = "cpu",
    model: Class = None,
) -> None:
    """Compute the metrics of what recommend serves again, and print them as JSON."""
    from disen_ops.evaluation.protocols import by_domain, held_out_parts

    loaded = _load(run, device, model)
    sides = loaded.catalogues_for(repeats)
    parts = held_out_parts([each.problem for each in loaded.measured]) or ["test"]
    if not k and (not repeats or "repeats" in loaded.metrics):  # whose figures are stored
        parts += loaded.metrics.get("learned", {}).get("before_test", [])
    metrics = {p: loaded.evaluate(p, cutoffs=k, using=using, repeats=repeats) for p in parts}
    used = by_domain([s.problem.name for s in sides], [s.label(s.pick(using)) for s in sides])
    print(json.dumps(metrics | {"using": used, "data": loaded.description["data"]}, indent=2))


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
    item_names: Names = None,
    overwrite: Overwrite = False,
    model: Class = None,
) -> None:
    """Write one self-contained HTML page about a run."""
    from disen_ops.report.page import render
    from disen_ops.report.titles import read_titles
    from disen_ops.runs import outputs

    loaded, out = _load(run, model=model), out or run / "report.html"
    titles = read_titles(item_names, loaded) if item_names else {}
    outputs.write_report(loaded, out, render(loaded, titles), overwrite=overwrite)
    print(out)
