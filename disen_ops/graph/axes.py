"""Which of a job's rows a process holds: all, or as one of torchrun's ranks, some users' only."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from disen_ops.common import ranks
from disen_ops.common.team import ALONE, Team
from disen_ops.graph.spread import Holding, Sliced, Spread, whole_of


class Axis:
    """The rows of a graph or of a table, all of which are in this process."""

    @property
    def team(self) -> Team:
        """The processes that hold them."""
        return ALONE

    def length(self, held: int) -> int:
        """The job's number of rows, from this process's."""
        return held

    def summed(self, parts: Tensor) -> Tensor:
        """Each row's sum over all of the job's edges, from its sum over those held here."""
        return parts

    def total(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`function` of all the job's rows of x. It must be a sum over them."""
        return function(x)

    def drawn(
        self, draw: Callable[[int], Tensor], count: int, lengths: Tensor | None = None
    ) -> Tensor:
        """`draw(count)`, as one process draws for these rows; with `lengths`, so many a row."""
        return draw(count)

    def average(self, grad: Tensor) -> None:
        """Turns the gradient of this process's loss into that of the mean of all, in place."""

    def joined(self, held: Tensor) -> Tensor:
        """The job's rows, from every rank's."""
        return held

    def spread(self, held: Tensor, lengths: Tensor | None = None) -> Sliced:
        """The same a stretch at a time. With `lengths`, each user here has so many rows."""
        return held

    def cut(self, whole: Sliced, lengths: Tensor | None = None) -> Tensor:
        """This process's rows of the job's. With `lengths`, each of the job's users has so many."""
        return whole_of(whole)

    def joined_ids(self, held: Sequence[str]) -> Sequence[str]:
        return held

    def cut_ids(self, whole: Sequence[str]) -> Sequence[str]:
        return whole

    def numbers(self, places: Tensor) -> Tensor:
        """This process's numbers for some of the job's users; -1 for those who are elsewhere."""
        return places

    def places_of(self, users: Tensor) -> Tensor:
        """The reverse."""
        return users

    def in_order(self, users: Tensor, columns: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """From some rows for each of these rising users: all ranks', under the job's numbers."""
        return users, list(columns)

    def narrowed(self, keep: Tensor) -> "Axis":
        """For only the users where a mask of this process's is true."""
        return self


WHOLE = Axis()


@dataclasses.dataclass(frozen=True, eq=False)
class SharedAxis(Axis):
    """A rank's own users, and then the items, which every rank holds. Either may be absent."""

    own: Tensor
    """The places of this rank's users among all, on the CPU."""
    users: int
    items: int

    @classmethod
    def of_items(cls, items: int) -> "SharedAxis":
        return cls(torch.zeros(0, dtype=torch.int64), 0, items)

    @property
    def team(self) -> Team:
        return Team.of_job()

    @property
    def places(self) -> Tensor:
        """Of the rows held here, among the job's."""
        return torch.cat([self.own, torch.arange(self.items) + self.users])

    def length(self, held: int = 0) -> int:
        return self.users + self.items

    def summed(self, parts: Tensor) -> Tensor:
        return ranks.total(parts, len(self.own)) if self.items else parts

    def total(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        own, common = x.split([len(x) - self.items, self.items])
        return ranks.total(function(own)) + function(common)

    def drawn(
        self, draw: Callable[[int], Tensor], count: int, lengths: Tensor | None = None
    ) -> Tensor:
        lengths = None if lengths is None else self.joined(lengths)
        stretches = Holding(self.places, self.length(), lengths).stretches()
        return torch.cat([draw(len(is_held))[is_held] for _, is_held in stretches])

    def average(self, grad: Tensor) -> None:
        ranks.add_up([grad.div_(self.team.size)[len(self.own) :]])

    def joined(self, held: Tensor) -> Tensor:
        whole = held.new_zeros(self.length(), *held.shape[1:])
        whole[self.places] = held
        if self.users:
            ranks.add_up([whole[: self.users].view(torch.uint8)])  # which any type can be
        return whole

    def spread(self, held: Tensor, lengths: Tensor | None = None) -> Sliced:
        lengths = None if lengths is None else self.joined(lengths)
        return Spread(held, Holding(self.own, self.users, lengths))

    def cut(self, whole: Sliced, lengths: Tensor | None = None) -> Tensor:
        return Holding(self.places, self.length(), lengths).taken(whole)

    def joined_ids(self, held: Sequence[str]) -> Sequence[str]:
        whole = [""] * self.users
        for places, ids in self.team.in_turn([(self.own.tolist(), held)]):
            for place, name in zip(places, ids, strict=True):
                whole[place] = name
        return whole

    def cut_ids(self, whole: Sequence[str]) -> Sequence[str]:
        return [whole[place] for place in self.own.tolist()]

    def numbers(self, places: Tensor) -> Tensor:
        numbers = torch.full((self.users,), -1, dtype=places.dtype)
        numbers[self.own] = torch.arange(len(self.own), dtype=places.dtype)
        return numbers.index_select(0, places)

    def places_of(self, users: Tensor) -> Tensor:
        return self.own.to(users).index_select(0, users)

    def in_order(self, users: Tensor, columns: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        places, order = ranks.joined(self.places_of(users)).sort(stable=True)
        return places, [ranks.joined(column)[order] for column in columns]

    def narrowed(self, keep: Tensor) -> "SharedAxis":
        kept = self.joined(keep)
        return SharedAxis((kept.cumsum(0) - 1)[self.own[keep]], int(kept.sum()), self.items)
