"""Which of a job's rows a process holds: all, or as one of torchrun's ranks, some users' only."""

import dataclasses
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from disen_ops.common import ranks

_DRAWN_ROWS = 2**16


class Axis:
    """The rows of a graph or of a table, all of which are in this process."""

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
        is_held = torch.zeros(self.length(), dtype=torch.bool).index_fill_(0, self.places, True)
        if lengths is not None:
            is_held = torch.from_numpy(is_held.numpy().repeat(self.joined(lengths).cpu().numpy()))
        return torch.cat([draw(len(block))[block] for block in is_held.split(_DRAWN_ROWS)])

    def average(self, grad: Tensor) -> None:
        ranks.add_up([grad.div_(dist.get_world_size())[len(self.own) :]])

    def joined(self, held: Tensor) -> Tensor:
        """The job's rows, from every rank's."""
        whole = held.new_zeros(self.length(), *held.shape[1:])
        whole[self.places] = held
        if self.users:
            ranks.add_up([whole[: self.users]])
        return whole
