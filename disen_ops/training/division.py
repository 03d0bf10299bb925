"""Which of torchrun's ranks owns each user, and that rank's share of the data."""

import dataclasses
import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from disen_ops.common import ranks
from disen_ops.common.errors import Notice
from disen_ops.data.problem import Data, domains_of, graphs_of
from disen_ops.data.split import CrossSplit, Split, of_users
from disen_ops.graph import Graph
from disen_ops.graph.axes import SharedAxis
from disen_ops.graph.share import Share
from disen_ops.models import Embeddings, Model
from disen_ops.models.base import tables_of
from disen_ops.training.layout import Layout


@dataclasses.dataclass(frozen=True)
class Division:
    users: Sequence[SharedAxis]
    """Of each domain."""

    @staticmethod
    def of(kind: type[Model], data: Data) -> "Division | None":
        """None, with a notice, if the model or the data cannot be divided."""
        degrees = [domain.train.degrees() for domain in domains_of(data)]
        owners = [_dealt(each) for each in degrees]
        fewest = int(degrees[0].count_nonzero())
        if isinstance(data, CrossSplit):  # a user of both domains lives on one rank
            overlap = data.overlap()
            owners[0][overlap[:, 0]] = _dealt(degrees[0][overlap[:, 0]] + degrees[1][overlap[:, 1]])
            owners[1][data.shared[:, 1]] = owners[0][data.shared[:, 0]]
            fewest = len(overlap)
        if fewest < dist.get_world_size() or not kind.node_tables:
            cause = "there are too few users" if kind.node_tables else "it declares no node_tables"
            said = f"every rank trains all of {kind.__name__} by itself, as {cause}"
            warnings.warn(Notice(said), stacklevel=2)
            return None
        own = [(each == dist.get_rank()).nonzero()[:, 0] for each in owners]
        return Division([SharedAxis(o, len(each), 0) for o, each in zip(own, owners, strict=True)])

    @property
    def ranked_users(self) -> Sequence[SharedAxis]:
        """Of each problem: across two domains, lists are made for the other one's users."""
        return self.users[::-1]

    def share(self, data: Data) -> Data:
        """This rank's users with their training edges, weighted as a model learns from them."""
        domains = list(map(_share, domains_of(data), graphs_of(data), self.users))
        if isinstance(data, Split):
            return domains[0]
        shared = data.shared[torch.isin(data.shared[:, 0], self.users[0].own)]
        places = map(torch.searchsorted, [axis.own for axis in self.users], shared.T.contiguous())
        return CrossSplit((domains[0], domains[1]), torch.stack([*places], dim=1))

    def state(self, model: Model, data: Data) -> dict[str, Tensor]:
        """The `state_dict` of the whole job's model, from each rank's."""
        items = (SharedAxis.of_items(len(domain.item_ids)) for domain in domains_of(data))
        layout = Layout(
            model, [axis for pair in zip(self.users, items, strict=True) for axis in pair]
        )
        return {name: layout.joined(name, held) for name, held in model.state_dict().items()}

    def tables(self, model: Model) -> list[Embeddings]:
        """The whole job's, from each rank's model."""
        with torch.no_grad():
            tables = tables_of(model)
        return [
            Embeddings(
                users.joined(each.users),
                each.items,
                None if each.decoded is None else others.joined(each.decoded),
            )
            for each, users, others in zip(tables, self.users, self.ranked_users, strict=True)
        ]


def _dealt(degrees: Tensor) -> Tensor:
    """Each user's rank. Dealing the busiest first, back and forth, evens out users and edges."""
    count, owners = dist.get_world_size(), torch.empty_like(degrees)
    turns = torch.arange(len(degrees)) % (2 * count)
    owners[degrees.argsort(descending=True, stable=True)] = turns.minimum(2 * count - 1 - turns)
    return owners


def _share(domain: Split, train: Graph, users: SharedAxis) -> Split:
    share = Share.cut(train, users)
    none, ids = (
        Graph.from_edges([], [], share.shape),
        [domain.user_ids[u] for u in users.own.tolist()],
    )
    return Split(domain.name, share, none, none, ids, domain.item_ids, domain.protocol)


def outline(data: Data) -> Data:
    """All of the ids with next to no edges: enough to build a model that has every row."""
    if isinstance(data, Split):
        return _only(data, data.train.degrees().nonzero()[0, 0])
    a, b = map(_only, data.domains, data.overlap()[0])
    return CrossSplit((a, b), data.shared)


def _only(domain: Split, user: Tensor) -> Split:
    train = of_users(domain.train, torch.arange(len(domain.user_ids)) == user)
    return dataclasses.replace(domain, train=train, timeline=None)


@torch.no_grad()
def require_same_items(model: Model) -> None:
    """A model that sums over edges by itself sees one rank's, and would quietly learn wrongly."""
    for each in tables_of(model.eval()):
        lengths = each.items.square().sum(dim=1)
        mean = ranks.total(lengths) / dist.get_world_size()
        if ranks.total((lengths - mean).norm()) > 1e-2 * mean.norm():
            raise ValueError(
                "the ranks' models give different embeddings of the items; under torchrun, sums"
                " over an item's users must go through the ops, or else leave node_tables out"
            )
