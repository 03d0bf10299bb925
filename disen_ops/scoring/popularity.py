"""The same list for everyone."""

from torch import Tensor

from disen_ops.graph import Graph


class Popularity:
    """Scores an item by its number of interactions."""

    def __init__(self, interactions: Graph, users: int) -> None:
        self.counts, self.users = interactions.T.degrees().float(), users

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.counts.new_ones(1, 1).expand(self.users, 1), self.counts[:, None]

    def scores(self, users: Tensor) -> Tensor:
        return self.counts.expand(len(users), -1)
