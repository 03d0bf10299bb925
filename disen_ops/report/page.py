"""One self-contained page: what is served and how good it is, and then how it was trained."""

import math
from collections.abc import Iterator, Mapping
from importlib import resources

import torch

from disen_ops.evaluation.breakdown import smoothness
from disen_ops.models import Model
from disen_ops.report import charts, lists
from disen_ops.report.markup import row_of, table, tag
from disen_ops.report.quality import Quality
from disen_ops.serving.recommender import Recommender
from disen_ops.training.run import diagnostics

_TOP_ITEMS = 5


@torch.no_grad()
def render(run: Recommender, titles: Mapping[str, str] | None = None) -> str:
    """`titles` are shown in place of items' ids."""
    titles, problems = titles or {}, run.problems
    data = " and ".join(problem.name for problem in problems)
    title = f"Recommendations for {data}"
    qualities, body = [Quality(run, side) for side in range(len(problems))], [tag("h1", title)]
    whose = [f"{p.name}, for users known from {p.source.name}" for p in problems]
    for problem, heading, quality in zip(problems, whose, qualities, strict=True):
        body += [tag("h2", heading) * problem.is_cold, *quality.verdict()]
    body += [*_learned(run), *_drift(run)]
    for side, (problem, quality) in enumerate(zip(problems, qualities, strict=True)):
        body.append(tag("h2", "A closer look" + f": {problem.name}" * problem.is_cold))
        body += [*quality.groups(), *lists.coverage(run, side), *lists.samples(run, side, titles)]
        body += [*lists.intents(run, side, titles), *lists.shelves(run, side, titles)]
    kind = run.model_class.__name__ if run.model_class else run.name
    body += [tag("h2", f"The training: {kind} on {data}"), *_data(run), *_curves(run)]
    for side in range(len(problems)):
        body += [*_smoothness(run, side), *_prototypes(run, side, titles)]
    body += [tag("h3", "Settings"), table(["setting", "value"], run.description["config"].items())]
    style = resources.files(__package__).joinpath("style.css").read_text("utf-8")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{tag('title', title)}<style>{style}</style><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _learned(run: Recommender) -> Iterator[str]:
    record = run.metrics.get("learned", {})
    if any(each.chosen.get("migrated") for each in run.scorers):
        yield tag(
            "p",
            "An earlier version trained this run. The tables have the figures of that version's"
            " item walk and blend, and the sentences and lists are of today's.",
        )
    if record.get("after_test") or record.get("updates"):
        count = len(record["updates"])
        yield tag(
            "p",
            f"Since any figures above were read, the run has learned from all"
            f" {record['interactions']:,} interactions, the hidden ones included"
            + f", through {count:,} update{'s' * (count > 1)}" * (count > 0)
            + ". The coverage and the sample lists below are what it serves now.",
        )


def _drift(run: Recommender) -> Iterator[str]:
    updates = run.metrics.get("learned", {}).get("updates", [])
    rows = [
        [number, f["domain"], f.get("until", ""), f"{f['users']:,}", f"{f['recall@20']:.4f}"]
        for number, update in enumerate(updates, 1)
        for f in update.get("before", ())
        if f["users"]
    ]
    if rows:
        yield tag("h2", "How the lists have done since")
        yield tag(
            "p",
            "Each update first scored the lists that were being served, on the items that known"
            " users had for the first time in its events. A steady fall calls for a new training.",
        )
        yield table(["update", "data", "events until", "known users", "recall@20"], rows)


def _data(run: Recommender) -> Iterator[str]:
    data = run.description["data"]
    counts = ["users", "items", "train", "valid", "test"]
    rows = [
        [
            domain["name"],
            *(f"{domain[name]:,}" for name in counts),
            domain["protocol"].get("split", ""),
        ]
        for domain in data.get("domains", [data])
    ]
    yield table(["data", *counts, "split"], rows)
    state = f"kept epoch {run.metrics['best_epoch']} of" if run.metrics else "unfinished at epoch"
    seed, epochs = run.description["seed"], len(run.history)
    yield tag("p", f"Fingerprint {data['fingerprint']}; seed {seed}; {state} {epochs}.")


def _curves(run: Recommender) -> Iterator[str]:
    if not (history := run.history):
        return
    kept, criterion = run.metrics.get("best_epoch"), run.judges[0].criterion
    losses = {name: [record["loss"][name] for record in history] for name in history[0]["loss"]}
    figures = [charts.curves(losses, "weighted loss", "The terms of the loss.", kept)]
    if "score" in history[0]:
        scores, caption = [r["score"] for r in history], "The figure that picks the epoch."
        figures.append(charts.curves({criterion: scores}, f"validation {criterion}", caption, kept))
    for name in diagnostics(history[0]):
        values = [diagnostics(record).get(name, math.nan) for record in history]
        figures.append(charts.curves({name: values}, name, f"The model's {name}.", kept))
    yield tag("h3", "Learning curves") + row_of(*figures)


def _prototypes(run: Recommender, side: int, titles: Mapping[str, str]) -> Iterator[str]:
    """For a model of one's own that offers them."""
    kind, ids = run.model_class, run.problems[side].domain.item_ids
    if kind and kind.intents is not Model.intents and (found := run.model.intents(side)):
        top = found[1].T.topk(min(_TOP_ITEMS, len(ids))).indices.tolist()
        named = ("; ".join(titles.get(ids[item], ids[item]) for item in items) for items in top)
        yield table(["the model's prototype", "items that lean to it most"], enumerate(named))


def _smoothness(run: Recommender, side: int) -> Iterator[str]:
    problem, distances = run.problems[side], smoothness(run.tables[side])
    yield tag("h3", "Smoothness" + f": {problem.name}" * problem.is_cold)
    yield tag(
        "p", "MAD is the mean cosine distance between embeddings. Near 0, they are over-smoothed."
    )
    yield table(["embeddings", "MAD"], ([name, f"{mad:.3f}"] for name, mad in distances.items()))
