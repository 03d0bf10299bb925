"""What a model has learned about one domain."""

import dataclasses
from collections.abc import Iterator

from torch import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Embeddings:
    """Tables whose inner products are the scores. It unpacks as `users, items`."""

    users: Tensor
    items: Tensor
    decoded: Tensor | None = None
    """With two domains: the other one's users, by their ids there, mapped into this one."""

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.users, self.items))

    def factors(self) -> tuple[Tensor, Tensor]:
        """The users to rank for, and the items."""
        return self.users if self.decoded is None else self.decoded, self.items

    def without_popularity(self) -> "Embeddings":
        """Without a last column that is the same for every user, and so says nothing of taste.

        The default recipe keeps popularity there.
        """
        users = self.users
        if min(users.shape) < 2 or (users[:, -1] != users[0, -1]).any():
            return self
        return Embeddings(*(table[:, :-1] for table in vars(self).values() if table is not None))

    def scores(self, users: Tensor) -> Tensor:
        return (self.items @ self.factors()[0][users].T).T
