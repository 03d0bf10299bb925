"""One self-contained page: results, learning curves, groups, intents and smoothness."""

import html
import itertools
import math
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from disen_ops.evaluation.comparison import tabulated
from disen_ops.evaluation.protocols import Judge
from disen_ops.evaluation.ranking import AllItemRanking
from disen_ops.recommender import Recommender
from disen_ops.reference import unit
from disen_ops.report import charts
from disen_ops.scoring.scorer import Scorer
from disen_ops.training.run_folder import diagnostics

_GROUPS, _TOP_ITEMS = 4, 5


def _tag(name: str, text: object) -> str:
    return f"<{name}>{html.escape(str(text))}</{name}>"


def _table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    lines = ["".join(_tag("th", cell) for cell in header)]
    lines += ["".join(_tag("td", cell) for cell in row) for row in rows]
    return (
        '<div class="table"><table>'
        + "".join(f"<tr>{line}</tr>" for line in lines)
        + "</table></div>"
    )


def _row_of(*figures: str) -> str:
    return f'<div class="charts">{"".join(figures)}</div>'


@torch.no_grad()
def render(run: Recommender) -> str:
    model, targets = run.name, run.problems
    kind = run.model_class.__name__ if run.model_class else model
    title = f"{kind} on {' and '.join(target.name for target in targets)}"
    body = [_tag("h1", title), *_data(run), *_curves(run)]
    results = tabulated(model, run.metrics) if run.metrics else [("", {})] * len(targets)
    for side, (target, (part, figures)) in enumerate(zip(targets, results, strict=True)):
        body.append(_tag("h2", f"Results: {target.name}"))
        if part:
            rows = [
                [name, *(f"{value:.4f}" for value in row.values())] for name, row in figures.items()
            ]
            scorers = {"popularity": run.scorers(side)["popularity"], model: run.tables[side]}
            body += [
                _table([part, *figures[model]], rows),
                _groups(run.judges[side], part, scorers),
            ]
        body += _intents(run, side)
    body += [
        _tag("h2", "Settings"),
        _table(["setting", "value"], run.description["config"].items()),
    ]
    style = resources.files(__package__).joinpath("style.css").read_text()
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{_tag('title', title)}<style>{style}</style><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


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
    yield _table(["data", *counts, "split"], rows)
    state = f"kept epoch {run.metrics['best_epoch']} of" if run.metrics else "unfinished at epoch"
    seed, epochs = run.description["seed"], len(run.history)
    yield _tag("p", f"Fingerprint {data['fingerprint']}; seed {seed}; {state} {epochs}.")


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
    yield _tag("h2", "Learning curves") + _row_of(*figures)


def _by_quartile(
    degrees: Tensor, values: dict[str, Tensor]
) -> tuple[list[str], dict[str, list[float]]]:
    """Mean values in groups of about equal size, by degree."""
    cuts = degrees.sort().values[torch.arange(_GROUPS) * len(degrees) // _GROUPS].unique().tolist()
    ranges = list(itertools.pairwise([*cuts, int(degrees.max()) + 1]))
    members = [(degrees >= low) & (degrees < high) for low, high in ranges]
    names = [f"{low}-{high - 1}" if high - low > 1 else str(low) for low, high in ranges]
    return names, {
        name: [v[group].double().mean().item() for group in members] for name, v in values.items()
    }


def _groups(judge: Judge, part: str, scorers: dict[str, Scorer]) -> str:
    target = judge.problem
    ranking, held_out = judge.ranking(part), target.split.part(part)
    by_user = {name: ranking(scorer)[judge.criterion].cpu() for name, scorer in scorers.items()}
    by_edge = by_user
    if isinstance(ranking, AllItemRanking):
        owner = torch.repeat_interleave(held_out.degrees()[ranking.users.cpu()])
        by_edge = {
            name: (ranking.ranked(scorer)[:, :20].int().cpu()[owner] == held_out.cols[:, None]).any(
                1
            )
            for name, scorer in scorers.items()
        }
    activity, popularity = target.source.train.degrees(), target.domain.train.T.degrees()
    return _row_of(
        charts.bars(
            *_by_quartile(activity[ranking.users.cpu()], by_user),
            ("the user's training interactions", judge.criterion),
            "By user activity.",
        ),
        charts.bars(
            *_by_quartile(popularity[held_out.cols], by_edge),
            ("the item's training interactions", "share of held-out items found"),
            "By item popularity.",
        ),
    )


def _intents(run: Recommender, side: int) -> Iterator[str]:
    tables, item_ids = run.tables[side], run.problems[side].domain.item_ids
    if found := run.model_class and run.model.intents(side):
        centres, leaning = found
        yield _tag("h3", "Intents")
        yield _row_of(
            charts.scatter(_flattened(centres), "The intent prototypes, in two dimensions.")
        )
        top = leaning.T.topk(min(_TOP_ITEMS, len(item_ids))).indices.tolist()
        header = ["intent", *(f"item {place + 1}" for place in range(len(top[0])))]
        yield _table(
            header, ([intent, *(item_ids[i] for i in items)] for intent, items in enumerate(top))
        )
    yield _tag("h3", "Smoothness")
    yield _tag(
        "p", "MAD is the mean cosine distance between embeddings. Near 0, they are over-smoothed."
    )
    yield _table(
        ["embeddings", "MAD"],
        ([n, f"{_mean_distance(getattr(tables, n)):.3f}"] for n in ("users", "items")),
    )


def _mean_distance(table: Tensor) -> float:
    units, pairs = unit(table.double()), max(1, len(table) * (len(table) - 1))
    return 1 - (units.sum(dim=0).square().sum() - units.square().sum()).item() / pairs


def _flattened(centres: dict[str, Tensor]) -> dict[str, Any]:
    """The first two principal components of all the prototypes together."""
    stacked = torch.cat(list(centres.values())).detach().cpu()
    u, s, _ = torch.linalg.svd(stacked - stacked.mean(dim=0), full_matrices=False)
    plane = torch.nn.functional.pad(u * s, (0, 2))[:, :2].split([len(c) for c in centres.values()])
    return {name: points.numpy() for name, points in zip(centres, plane, strict=True)}
