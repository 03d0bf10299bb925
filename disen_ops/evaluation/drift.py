"""How a run's lists do on events that came after all that it has learned."""

from typing import Any

import torch

from disen_ops.data.problem import Problem
from disen_ops.data.timeline import as_date
from disen_ops.evaluation.protocols import ENOUGH_USERS, some_users
from disen_ops.evaluation.ranking import AllItemRanking, edge_places
from disen_ops.evaluation.statistics import means
from disen_ops.graph import Graph
from disen_ops.scoring.scorers import Scorers


def on_new_events(scorers: Scorers, grown: Problem, seed: int) -> dict[str, Any]:
    """The figures of what is served, on the items that known users have gained in `grown`."""
    old, name = scorers.problem, scorers.chosen["serves"]
    seen = old.split.seen()
    gained = grown.split.train.select(torch.arange(seen.shape[0]))
    gained = gained.filtered(edge_places(seen, *gained.edges()) < 0)
    gained = some_users(old.of_known_users(gained), ENOUGH_USERS, seed)
    facts = {"domain": old.name, "scorer": name, "users": int(gained.degrees().count_nonzero())}
    if timeline := grown.domain.timeline:
        facts["until"] = as_date(timeline.now)
    return facts | (_figures(scorers, name, gained, seen) if gained.num_edges else {})


@torch.no_grad()
def _figures(scorers: Scorers, name: str, gained: Graph, seen: Graph) -> dict[str, float]:
    device = scorers.problem.device
    return means(AllItemRanking(gained.to(device), seen.to(device), [20])(scorers[name]))
