"""The lists themselves: their coverage, the intents, and a few users' reasons and shelves."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from disen_ops.report.markup import box, table, tag
from disen_ops.report.quality import plain_name
from disen_ops.serving.recommender import Recommender
from disen_ops.serving.results import Reason

_LIST, _MOST_USERS = 10, 20_000
_MOST_PAIRS, _FEWEST_USERS = 2**31, 2_000  # a large catalogue is ranked for fewer users
_SAMPLES, _SHOWN, _HISTORY, _REASONS = 6, 5, 6, 2
_LEAST_SHARE = 0.01  # a smaller reason is none worth telling
_SHELVES, _NAMING_ITEMS = 3, 2


def _users(run: Recommender, side: int) -> list[int]:
    """A fixed sample of those who have a history; across domains, the cold ones if any."""
    problem = run.problems[side]
    has_history = problem.source.train.degrees() > 0
    is_cold = has_history & (problem.split.train.degrees() == 0)
    users = (is_cold if is_cold.any() else has_history).nonzero()[:, 0]
    order = torch.randperm(len(users), generator=torch.Generator().manual_seed(0))
    most = min(max(_MOST_PAIRS // len(problem.split.item_ids), _FEWEST_USERS), _MOST_USERS)
    return users[order[:most]].tolist()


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


def _sample_users(run: Recommender, side: int) -> list[int]:
    """From short histories to long ones."""
    degrees = run.problems[side].source.train.degrees().tolist()
    users = sorted(_users(run, side), key=degrees.__getitem__)
    places = (len(users) * (2 * n + 1) // (2 * _SAMPLES) for n in range(_SAMPLES))
    return list(dict.fromkeys(users[place] for place in places))


def _titled(items: list[str], titles: Mapping[str, str]) -> str:
    return "; ".join(titles.get(item, item) for item in items)


def _why(reasons: list[Reason], titles: Mapping[str, str]) -> str:
    strong = [reason for reason in reasons[:_REASONS] if reason.share >= _LEAST_SHARE]
    if told := [f"{titles.get(item, item)} ({share:.0%})" for item, share in strong]:
        return f"because of {' and '.join(told)}"
    return "because of many items, each a little" if reasons else "popular with others"


def samples(run: Recommender, side: int, titles: Mapping[str, str]) -> Iterator[str]:
    problem, cards = run.problems[side], []
    histories = problem.source.train
    for number in _sample_users(run, side):
        user, rows = problem.split.user_ids[number], []
        for row in run.recommend(user, _SHOWN, domain=problem.name):
            why = _why(run.explain(user, row.item, domain=problem.name), titles)
            rows.append(box("li", tag("b", titles.get(row.item, row.item)), tag("small", why)))
        had = [problem.source.item_ids[i] for i in histories.select(torch.tensor([number])).cols]
        more = f"; and {len(had) - _HISTORY:,} more" * (len(had) > _HISTORY)
        history = "Has had: " + _titled(had[:_HISTORY], titles) + more
        cards.append(box("section", tag("h4", f"User {user}"), tag("p", history), box("ol", *rows)))
    yield tag("h3", "Sample users")
    yield tag(
        "p",
        "Picked at random, from short histories to long ones. A share says how much of the"
        " support for a recommendation comes from that item.",
    )
    yield box("div", *cards, kind="cards")


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= _LEAST_SHARE else f"under {_LEAST_SHARE:.0%}"


def intents(run: Recommender, side: int, titles: Mapping[str, str]) -> Iterator[str]:
    found = run.intents(_SHOWN, domain=run.problems[side].name)
    yield tag("h3", "Intents")
    yield tag(
        "p",
        "Groups of items that the same users like, found by clustering the model's item embeddings."
        " A share is of all interactions.",
    )
    rows = ([row.intent, _percent(row.share), _titled(row.items, titles)] for row in found)
    yield table(["intent", "share", "most telling items"], rows)


def shelves(run: Recommender, side: int, titles: Mapping[str, str]) -> Iterator[str]:
    problem, cards = run.problems[side], []
    names = [_titled(row.items, titles) for row in run.intents(_NAMING_ITEMS, domain=problem.name)]
    for number in _sample_users(run, side):
        user, rows = problem.split.user_ids[number], []
        for intent, share, items in run.shelves(user, _SHELVES, _SHOWN, domain=problem.name):
            heading = f"Intent {intent}, {_percent(share)}: like {names[intent]}"
            rows.append(box("li", tag("b", heading), tag("small", _titled(items, titles))))
        cards.append(box("section", tag("h4", f"User {user}"), box("ol", *rows)))
    yield tag("h3", "Shelves")
    yield tag("p", "A list for each of the same users' strongest intents, as on a front page.")
    yield box("div", *cards, kind="cards")
