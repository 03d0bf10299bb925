"""Finds the right scorer for each user, and ranks what that user has not had."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from disen_ops.data.problem import Problem
from disen_ops.data.split import PARTS, Split, union
from disen_ops.embeddings import Embeddings
from disen_ops.graph import Graph
from disen_ops.ops.propagate import propagate
from disen_ops.results import Recommendations
from disen_ops.scoring.scorer import Scorer, best_items, in_blocks


class Audience:
    """The users of a split, by id."""

    def __init__(self, split: Split, trained: Graph) -> None:
        self.split, self.has_history = split, trained.degrees() > 0

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return {user: number for number, user in enumerate(self.split.user_ids)}

    def seen(self, numbers: Tensor) -> Graph:
        """A row for each user, of its items in any part. -1 has none."""
        seen = union(*(self.split.part(part).select(numbers.clamp(min=0)) for part in PARTS))
        is_known = numbers >= 0
        return seen if is_known.all() else seen.filtered(is_known.repeat_interleave(seen.degrees()))

    def find(self, users: Sequence[str]) -> Tensor:
        """Each user's number, or -1."""
        return torch.tensor([self.numbers.get(user, -1) for user in users], dtype=torch.int64)

    def knows(self, user: str) -> bool:
        """Whether the user has interactions that were trained on."""
        return user in self.numbers and bool(self.has_history[self.numbers[user]])


@dataclasses.dataclass
class Route:
    """A scorer for those of an audience who have a history, or for `anyone`."""

    name: str
    scorer: Scorer
    audience: Audience
    anyone: bool = False


def serve(problem: Problem, routes: list[Route], users: list[str], k: int) -> Recommendations:
    """Each user takes the first route that is open to it. The last must be open to anyone."""
    k = min(k, len(problem.split.item_ids))
    scores, items = (
        torch.full((len(users), k), -torch.inf, dtype=torch.float32),
        torch.full((len(users), k), -1),
    )
    taken = torch.full((len(users),), -1)
    for place, route in enumerate(routes):
        waiting = (taken < 0).nonzero()[:, 0]
        numbers = route.audience.find([users[row] for row in waiting.tolist()])
        is_open = ((numbers >= 0) & route.audience.has_history[numbers]) | route.anyone
        if not is_open.any():
            continue
        pairs = torch.stack([waiting, numbers], dim=1)[is_open]
        for block in in_blocks(pairs, route.audience.split.train.degrees()[pairs[:, 1]]):
            rows, numbers = block.unbind(1)
            seen = route.audience.seen(numbers).to(problem.device)
            found = best_items(route.scorer, numbers.to(problem.device), k, seen)
            scores[rows], items[rows], taken[rows] = found[0].cpu(), found[1].cpu(), place
    sources = [routes[place].name for place in taken.tolist()]
    return Recommendations(
        problem.name, users, sources, problem.split.item_ids, items.numpy(), scores.numpy()
    )


def fold_in(problem: Problem, model: Embeddings, histories: Graph) -> Embeddings:
    """The model for new users, with no retraining, from their [n, source items] histories."""
    known = problem.source.train.to(problem.device)
    if not problem.is_cold:
        stand_ins = model.items
    else:  # an item of the other domain stands for the mean of its users, decoded
        stand_ins = propagate(known.T.normalized("row"), model.factors()[0])
    rarity = known.T.degrees().float().rsqrt().nan_to_num(posinf=0)
    return Embeddings(propagate(histories, stand_ins * rarity[:, None]), model.items)
