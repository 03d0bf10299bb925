"""The lists themselves: how much of the catalogue they show, and a few users' with reasons."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from disen_ops.report.markup import box, table, tag
from disen_ops.report.quality import plain_name
from disen_ops.serving.recommender import Recommender

_LIST, _MOST_USERS = 10, 20_000
_SAMPLES, _SHOWN, _HISTORY, _REASONS = 6, 5, 6, 2


def _users(run: Recommender, side: int) -> list[int]:
    """A fixed sample of those who have a history; across domains, the cold ones if any."""
    problem = run.problems[side]
    has_history = problem.source.train.degrees() > 0
    is_cold = has_history & (problem.split.train.degrees() == 0)
    users = (is_cold if is_cold.any() else has_history).nonzero()[:, 0]
    order = torch.randperm(len(users), generator=torch.Generator().manual_seed(0))
    return users[order[:_MOST_USERS]].tolist()


def coverage(run: Recommender, side: int) -> Iterator[str]:
    problem, scorers = run.problems[side], run.scorers[side]
    users = [problem.split.user_ids[user] for user in _users(run, side)]
    counts = problem.domain.train.T.degrees()
    head = counts.topk(max(1, len(counts) // 100)).indices.numpy()
    rows = []
    for name in dict.fromkeys([scorers.chosen["serves"], "model", "popularity"]):
        items = run.recommend(users, _LIST, domain=problem.name, using=name).items
        shown = np.bincount(items[items >= 0], minlength=len(counts))
        distinct, top = np.count_nonzero(shown), shown[head].sum() / max(1, shown.sum())
        rows.append(
            [plain_name(name), f"{distinct:,}", f"{distinct / len(shown):.1%}", f"{top:.1%}"]
        )
    yield tag("h3", "How much of the catalogue it shows")
    yield tag(
        "p",
        f"The top {_LIST} lists of {len(users):,} users show {rows[0][2]} of the"
        f" {len(counts):,} items. The most popular {len(head):,} fill {rows[0][3]} of the places,"
        f" and have {counts[head].sum() / counts.sum():.1%} of the interactions.",
    )
    yield table(["", "items shown", "of the catalogue", "places for the most popular"], rows, 0)


def samples(run: Recommender, side: int, titles: Mapping[str, str]) -> Iterator[str]:
    problem = run.problems[side]
    histories, degrees = problem.source.train, problem.source.train.degrees().tolist()
    users, cards = sorted(_users(run, side), key=degrees.__getitem__), []
    places = (len(users) * (2 * n + 1) // (2 * _SAMPLES) for n in range(_SAMPLES))
    for number in dict.fromkeys(users[place] for place in places):
        user, rows = problem.split.user_ids[number], []
        for row in run.recommend(user, _SHOWN, domain=problem.name):
            reasons = run.explain(user, row.item, domain=problem.name)
            told = [f"{titles.get(r.item, r.item)} ({r.share:.0%})" for r in reasons[:_REASONS]]
            why = f"because of {' and '.join(told)}" if told else "popular with others"
            rows.append(box("li", tag("b", titles.get(row.item, row.item)), tag("small", why)))
        had = [problem.source.item_ids[i] for i in histories.select(torch.tensor([number])).cols]
        more = f"; and {len(had) - _HISTORY:,} more" * (len(had) > _HISTORY)
        history = "Has had: " + "; ".join(titles.get(item, item) for item in had[:_HISTORY]) + more
        cards.append(box("section", tag("h4", f"User {user}"), tag("p", history), box("ol", *rows)))
    yield tag("h3", "Sample users")
    yield tag(
        "p",
        "Picked at random, from short histories to long ones. A share says how much of the"
        " support for a recommendation comes from that item.",
    )
    yield box("div", *cards, kind="cards")
