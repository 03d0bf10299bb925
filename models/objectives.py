"""How a model learns from the interactions: from sampled pairs, or from every edge at once."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disen_ops.common.climbing import climb_one
from disen_ops.data.batches import Batches, NodeBatches, TripleBatches
from disen_ops.data.joint import joint_graph
from disen_ops.functional import noise_like, take_rows
from disen_ops.graph import Graph
from disen_ops.models.embeddings import Embeddings
from disen_ops.nn import GraphHolder
from disen_ops.ops.propagate import propagate
from disen_ops.ops.softmax_loss import softmax_loss
from disen_ops.ops.unit import unit

Penalty = Callable[[Tensor], Tensor]
"""From a batch's nodes (its users, positives and negatives) to a model's L2 term."""

_POPULARITY_SCALE = 0.05  # small, to leave similar items' cosines much as they are
_POPULARITY_WEIGHTS = 0.0, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35
_LOCAL_SHARE = 0.1  # what a user of one domain adds to an item's popularity with newcomers
_START_SCALE, _START_ROUNDS = 0.1, 4


class Objective(nn.Module, abc.ABC):
    """A ranking loss, with the batches, starting values and scores that go with it.

    Called with embeddings of users and of items, it gives that loss.
    """

    reads_every_row: ClassVar[bool]
    """Whether it is called with whole tables, or else with a batch's rows."""
    sizes: list[int]
    """The numbers of users and of items."""

    @abc.abstractmethod
    def batches(self, interactions: Graph) -> Batches:
        """An epoch. Each batch begins with some users and some items."""

    @abc.abstractmethod
    def terms(
        self, nodes: Tensor, batch: Sequence[Tensor], penalty: Penalty | None = None
    ) -> dict[str, Tensor]:
        """The loss by name, from the final embeddings of all users and then all items."""

    def embeddings(self, nodes: Tensor) -> Embeddings:
        """The tables whose inner products are the scores, from those same embeddings."""
        users, items = nodes.split(self.sizes)
        return Embeddings(self.scoring_users(users), self.scoring_items(items))

    def scoring_users(self, users: Tensor) -> Tensor:
        return users

    def scoring_items(self, items: Tensor) -> Tensor:
        return items

    def for_newcomers(self, shared: Tensor) -> "Objective":
        """The same for users who come from another domain, learned from these users of both."""
        return self

    def start(self, tables: Sequence[Tensor], *graphs: Any) -> None:
        """May replace the values of the tables that hold a row for each user and item."""

    def calibrate(self, score: Callable[[], float]) -> None:
        """May adjust the scores when training has ended."""


def bpr(scores: Tensor) -> Tensor:
    """Bayesian personalised ranking, on the [B, 2] scores of a positive and a negative."""
    return F.softplus(scores[:, 1] - scores[:, 0]).mean()


class SampledPairs(Objective):
    """The papers' way: batches of a user, one of its items and an item that it has not had.

    Args:
        size, count, by: as `TripleBatches` takes them.
        loss: of the [B, 1 + negatives] scores, the positive's first.
    """

    reads_every_row = False

    def __init__(
        self,
        interactions: Graph,
        size: int,
        count: int,
        *,
        by: Literal["edges", "users"] = "edges",
        loss: Callable[[Tensor], Tensor] = bpr,
    ) -> None:
        super().__init__()
        self.sizes, self.sampling, self.loss = list(interactions.shape), (size, count, by), loss

    def batches(self, interactions: Graph) -> Batches:
        return TripleBatches(interactions, *self.sampling)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """For users [B, D] and their items [B, 1 + negatives, D]."""
        return self.loss((users[:, None] * items).sum(dim=-1))

    def terms(
        self, nodes: Tensor, batch: Sequence[Tensor], penalty: Penalty | None = None
    ) -> dict[str, Tensor]:
        if len(batch) != 3:
            raise ValueError("this objective needs users, positives and negatives")
        users, positives, negatives = batch
        ids = torch.cat([users, positives + self.sizes[0], negatives + self.sizes[0]])
        user, positive, negative = take_rows(nodes, ids).unflatten(0, (3, -1))
        scores = torch.stack([(user * item).sum(dim=-1) for item in (positive, negative)], dim=1)
        return {"bpr": self.loss(scores)} | ({"embedding": penalty(ids)} if penalty else {})


class WholeGraphSoftmax(Objective):
    """The default recipe's way: `softmax_loss` on the cosines of every edge, from a spectral start.

    Cosines lose popularity, so the scores get it back as one more column of the embeddings.

    Args:
        size: the items that a user is compared with, and the users and items of a batch.
        count: steps an epoch.
        degree_power: a user weighs its interactions' total to this power.
        popularity: the weight of an item's log count. By default, `calibrate` chooses it.
    """

    reads_every_row = True
    weight: Tensor
    counts: Tensor
    popularity: Tensor

    def __init__(
        self,
        interactions: Graph,
        size: int,
        count: int,
        temperature: float,
        degree_power: float = 0.8,
        popularity: float | None = None,
    ) -> None:
        super().__init__()
        self.sizes, self.interactions = list(interactions.shape), GraphHolder(interactions)
        self.size, self.count, self.temperature = size, count, temperature
        self.degree_power, self.given_popularity = degree_power, popularity
        totals = interactions @ interactions.weight.new_ones(interactions.shape[1])
        weight = totals.pow(degree_power) * (totals > 0)
        weight /= interactions.axes[0].total(torch.sum, weight).clamp(min=1e-30)
        self.register_buffer("weight", weight, persistent=False)
        self.register_buffer("counts", interactions.T.degrees().float(), persistent=False)
        popularity = 0.01 if popularity is None else popularity
        self.register_buffer("popularity", weight.new_full((), popularity))

    def batches(self, interactions: Graph) -> Batches:
        return NodeBatches(interactions, self.size, self.count)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        settings: Any = {"temperature": self.temperature, "negatives": self.size}
        return softmax_loss(
            self.interactions.graph, users, items, user_weight=self.weight, **settings
        )

    def terms(
        self, nodes: Tensor, batch: Sequence[Tensor], penalty: Penalty | None = None
    ) -> dict[str, Tensor]:
        """It reads no batch, and cosines have no length to penalise."""
        return {"softmax": self(*nodes.split(self.sizes))}

    def scoring_users(self, users: Tensor) -> Tensor:
        last = (self.popularity / _POPULARITY_SCALE).expand(len(users), 1)
        return torch.cat([unit(users), last], dim=1)

    def scoring_items(self, items: Tensor) -> Tensor:
        logs = (self.counts + 0.5).log()[:, None]
        return torch.cat([unit(items), (logs - logs.mean()) * _POPULARITY_SCALE], dim=1)

    def for_newcomers(self, shared: Tensor) -> Objective:
        """Less is known of them, so popularity starts higher, and is mostly that among the like."""
        settings = self.size, self.count, self.temperature, self.degree_power, self.given_popularity
        objective = WholeGraphSoftmax(self.interactions.graph.select(shared), *settings)
        objective.counts += _LOCAL_SHARE * self.counts
        if self.given_popularity is None:
            objective.popularity.fill_(0.1)
        return objective

    def start(self, tables: Sequence[Tensor], *graphs: Any) -> None:
        """Two domains start on one graph of both, so that they begin in one space."""
        graph, places = joint_graph(*graphs) if graphs[1:] else (graphs[0], [])
        device = self.weight.device
        rows = spectral_start(
            graph.to(device).binary().bipartite().normalized(), tables[0].shape[1]
        )
        if places:
            rows = rows[torch.cat(places).to(device)]
        for table, part in zip(tables, rows.split([len(t) for t in tables]), strict=True):
            table.detach().copy_(part)

    def calibrate(self, score: Callable[[], float]) -> None:
        def score_at(weight: float) -> float:
            self.popularity.fill_(weight)
            return score()

        if self.given_popularity is None:
            now = self.popularity.item()
            nearest = min(_POPULARITY_WEIGHTS, key=lambda weight: abs(weight - now))
            self.popularity.fill_(climb_one(nearest, _POPULARITY_WEIGHTS, score_at))


@torch.no_grad()
def spectral_start(graph: Graph, width: int) -> Tensor:
    """Rows in the span of a normalised adjacency matrix's smoothest eigenvectors, roughly."""
    nodes = graph.axes[0]
    x = nodes.drawn(lambda rows: noise_like(graph.weight.new_empty(rows, width)), graph.shape[0])
    for _ in range(_START_ROUNDS):
        for _ in range(2):
            x += propagate(graph, x)
        gram = nodes.total(lambda rows: rows.T @ rows, x).cpu()  # too small for a GPU's solver
        values, axes = torch.linalg.eigh(gram.double())
        values = values.clamp(min=1e-6 * values[-1].item())  # a tiny graph has few directions
        x = x @ (axes * values.rsqrt() @ axes.T).to(x)
    return unit(x).mul_(_START_SCALE * width**0.5)
