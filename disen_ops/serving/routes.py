"""Finds the right scorer for each user, and ranks what that user has not had."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disen_ops.data.split import Split
from disen_ops.graph import Graph
from disen_ops.scoring.mixture import Mixture
from disen_ops.serving.results import Recommendations


def numbers_of(ids: Sequence[str]) -> dict[str, int]:
    return dict(zip(ids, range(len(ids)), strict=True))


class Audience:
    """The users of a split, by id."""

    def __init__(self, split: Split, trained: Graph) -> None:
        self.split, self.has_history = split, (trained.degrees() > 0).numpy().tobytes()

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return numbers_of(self.split.user_ids)

    @functools.cached_property
    def seen(self) -> Graph:
        """Each user's items in any part."""
        split = self.split
        return split.seen() if split.valid.num_edges or split.test.num_edges else split.train

    def knows(self, user: str) -> bool:
        """Whether the user has interactions that were trained on."""
        return user in self.numbers and bool(self.has_history[self.numbers[user]])


class Route(NamedTuple):
    """A scorer for those of an audience who have a history, or for `anyone`."""

    name: str
    scorer: Mixture
    audience: Audience
    anyone: bool = False


def serve(
    routes: Sequence[Route], users: list[str], k: int, allowed: Tensor | None
) -> Recommendations:
    """Each user takes the first route that is open to it. The last must be open to anyone."""
    split, sources = routes[0].audience.split, [""] * len(users)
    k, waiting = min(k, len(split.item_ids)), list(range(len(users)))
    scores, items = np.empty((len(users), k), np.float32), np.empty((len(users), k), np.int64)
    for name, scorer, audience, anyone in routes:
        if not waiting:
            break
        find, has_history = audience.numbers.get, audience.has_history
        rows, numbers, rest = [], [], []
        for row in waiting:
            number = find(users[row], -1)
            if anyone or (number >= 0 and has_history[number]):
                rows.append(row)
                numbers.append(number)
                sources[row] = name
            else:
                rest.append(row)
        if rows:
            scorer = scorer if allowed is None else scorer.restricted(allowed)
            theirs = torch.from_numpy(np.array(numbers, np.int64))
            found = scorer.best(theirs, k, audience.seen, rows=theirs)
            places = rows if len(rows) < len(users) else slice(None)
            scores[places], items[places] = found[0].cpu().numpy(), found[1].cpu().numpy()
        waiting = rest
    return Recommendations(split.name, users, sources, split.item_ids, items, scores)
