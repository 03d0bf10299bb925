"""Pairs of a user and an item that are known by id, and so belong to no one numbering."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from disen_ops.common.team import ALONE, Team
from disen_ops.graph import Graph
from disen_ops.graph.spread import Holding, Sliced, Spread


def _none() -> Tensor:
    return torch.zeros(0, dtype=torch.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    """Pair n is `user_ids[users[n]]` with `item_ids[items[n]]`. A pair may be repeated."""

    user_ids: Sequence[str] = ()
    item_ids: Sequence[str] = ()
    users: Tensor = dataclasses.field(default_factory=_none)
    items: Tensor = dataclasses.field(default_factory=_none)
    team: Team = ALONE
    """The processes that each have some of the pairs, of any users. All have the same ids."""

    def __len__(self) -> int:
        return len(self.users)

    def columns(self) -> Sequence[Sliced]:
        """The users and the items of the whole team's pairs."""
        if self.team.is_alone:
            return self.users, self.items
        counts = torch.tensor(self.team.gathered(len(self)))
        holding = Holding(torch.tensor([self.team.rank]), self.team.size, counts)
        return Spread(self.users, holding), Spread(self.items, holding)

    def among(self, user_ids: Sequence[str], item_ids: Sequence[str]) -> Graph:
        """The pairs as a [user_ids, item_ids] graph. Those with any other id are left out."""
        users = places_of(self.user_ids, user_ids)[self.users]
        items = places_of(self.item_ids, item_ids)[self.items]
        is_known = (users >= 0) & (items >= 0)
        shape = len(user_ids), len(item_ids)
        return Graph.from_edges(users[is_known], items[is_known], shape).binary()

    def joined(self, other: "Pairs") -> "Pairs":
        """These pairs and the other's."""
        user_ids = extended(self.user_ids, other.user_ids)
        item_ids = extended(self.item_ids, other.item_ids)
        users = torch.cat([self.users, places_of(other.user_ids, user_ids)[other.users]])
        items = torch.cat([self.items, places_of(other.item_ids, item_ids)[other.items]])
        return Pairs(user_ids, item_ids, users, items)


def extended(known: Sequence[str], ids: Sequence[str]) -> list[str]:
    """The known ids, and then those of `ids` that are new."""
    old = set(known)
    return [*known, *(name for name in ids if name not in old)]


def places_of(ids: Sequence[str], among: Sequence[str]) -> Tensor:
    """Each id's place among others, or -1."""
    if not ids:
        return _none()
    places = {name: place for place, name in enumerate(among)}
    return torch.tensor([places.get(name, -1) for name in ids], dtype=torch.int32)
