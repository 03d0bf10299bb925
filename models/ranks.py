"""The calls through which torchrun's ranks may divide a model's dense work."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from disen_ops.graph import Graph

Op = Callable[..., Tensor]


class Ranks:
    """Dense work that torchrun's ranks may divide. In one process, these are plain calls."""

    def rows(self, op: Op, x: Tensor, *rest: Any) -> Tensor:
        """`op(x, *rest)`, where each row of the result reads one row of `x`."""
        return op(x, *rest)

    def contrast(self, op: Op, anchor: Tensor, positive: Tensor, **settings: Any) -> Tensor:
        """`info_nce`'s mean, to be added to the loss: a rank gets only its part of it."""
        return op(anchor, positive, **settings)

    def softmax(
        self, op: Op, graph: Graph, users: Tensor, items: Tensor, weight: Tensor, **settings: Any
    ) -> Tensor:
        """The same for `softmax_loss`, with the users' weights."""
        return op(graph, users, items, user_weight=weight, **settings)
