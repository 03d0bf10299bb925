"""A model's scores and the full walk's, mixed as runs of format 1 serve them."""

import dataclasses
from collections.abc import Callable

from torch import Tensor


def standardised(scores: Tensor) -> Tensor:
    """Each user's scores, with mean 0 and standard deviation 1."""
    centred = scores - scores.mean(dim=1, keepdim=True)
    return centred.mul_(centred.square().mean(dim=1, keepdim=True).clamp_(min=1e-36).rsqrt_())


@dataclasses.dataclass(frozen=True)
class Blend:
    """A weighted mean of two scorers' standardised scores."""

    model: Callable[[Tensor], Tensor]
    walk: Callable[[Tensor], Tensor]
    walk_weight: float

    def scores(self, users: Tensor) -> Tensor:
        return standardised(self.model(users)).lerp_(
            standardised(self.walk(users)), self.walk_weight
        )
