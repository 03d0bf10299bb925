"""Generated interactions with planted intents, for the demo, tests and benchmarks."""

import torch
from torch import Tensor

from disen_ops.data.split import Split
from disen_ops.graph import Graph


def _draw(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    ends = weights.double().cumsum(0)
    points = torch.rand(count, generator=generator, dtype=torch.float64) * ends[-1]
    return torch.searchsorted(ends, points).clamp_(max=len(weights) - 1)


def tastes(users: int, intents: int, seed: int) -> Tensor:
    """[users, 2]: each user's main and second intent."""
    return torch.randint(intents, (users, 2), generator=torch.Generator().manual_seed(seed))


def planted_graph(
    taste: Tensor, items: int, edges: int, intents: int, seed: int, skew: float = 0.55
) -> Graph:
    """Exactly `edges` interactions with heavy-tailed degrees. Item i has intent `i % intents`.

    Six in ten follow a user's main intent, three its second, and one any. An item's
    chance is its rank within its intent, to the power of `-skew`.
    """
    users, generator = len(taste), torch.Generator().manual_seed(seed)
    if edges > users * items // 4:
        raise ValueError(f"{edges} edges are too many for {users} users and {items} items")
    activity = (0.9 * torch.randn(users, generator=generator)).exp()
    popularity = (torch.arange(items // intents) + 1.0) ** -skew
    popularity = popularity[torch.randperm(len(popularity), generator=generator)]
    keys = torch.zeros(0, dtype=torch.int64)
    while len(keys) < edges:
        count = (edges - len(keys)) * 9 // 8 + 64
        rows, choice = _draw(activity, count, generator), torch.rand(count, generator=generator)
        any_intent = torch.randint(intents, (count,), generator=generator)
        intent = torch.where(choice < 0.9, taste[rows, (choice > 0.6).long()], any_intent)
        cols = _draw(popularity, count, generator) * intents + intent
        keys = torch.cat([keys, rows * items + cols]).unique()
    keys = keys[torch.randperm(len(keys), generator=generator) < edges]
    return Graph.from_edges(keys // items, keys % items, (users, items))


def planted_split(
    name: str, taste: Tensor, items: int, edges: int, intents: int, seed: int = 0
) -> Split:
    """A planted graph, split 8:1:1. An item's id shows its intent."""
    graph = planted_graph(taste, items, edges, intents, seed)
    tenth = torch.randperm(edges, generator=torch.Generator().manual_seed(seed)) % 10
    train, valid, test = (graph.filtered(keep) for keep in (tenth > 1, tenth == 1, tenth == 0))
    user_ids = [f"user{user}" for user in range(len(taste))]
    item_ids = [f"{name}{item}/intent{item % intents}" for item in range(items)]
    return Split(name, train, valid, test, user_ids, item_ids, {"split": "generated"}, True)
