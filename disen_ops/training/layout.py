"""Which of a model's rows are a rank's own, and which are the same on every rank."""

import itertools
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from disen_ops.common import ranks
from disen_ops.data.problem import Data, domains_of
from disen_ops.graph.axes import SharedAxis
from disen_ops.graph.share import Share
from disen_ops.graph.spread import Holding, Sliced, Spread
from disen_ops.models import Model
from disen_ops.models.base import tables_of


class Layout:
    """Only the users' rows of `node_tables` are a rank's own.

    Its methods take a tensor with the name of the parameter that it is shaped like.
    """

    def __init__(self, model: Model, users_and_items: list[SharedAxis]) -> None:
        self.axes: dict[str, list[SharedAxis]] = {name: [] for name in model.node_tables}
        left = list(users_and_items)
        for name, axes in self.axes.items():
            rows = len(model.get_parameter(name))
            while left and rows >= len(left[0].places):
                axes.append(left.pop(0))
                rows -= len(axes[-1].places)
            if rows or (left and name == model.node_tables[-1]):
                raise ValueError(
                    f"{type(model).__name__}.node_tables must hold a row for each user and then"
                    f" for each item, which {name} does not"
                )

    @staticmethod
    def of(model: Model, data: Data) -> "Layout | None":
        """None unless the model is built on a rank's share."""
        shares = [d.train for d in domains_of(data) if isinstance(d.train, Share)]
        return Layout(model, [axis for share in shares for axis in share.axes]) if shares else None

    def _parts(self, name: str, held: Tensor) -> Iterator[tuple[SharedAxis, Tensor]]:
        axes = self.axes[name]
        return zip(axes, held.split([len(axis.places) for axis in axes]), strict=True)

    def places(self, name: str) -> Tensor:
        """Of a node table's rows, among the whole job's."""
        axes = self.axes[name]
        starts = itertools.accumulate((axis.length() for axis in axes), initial=0)
        return torch.cat([axis.places + start for axis, start in zip(axes, starts, strict=False)])

    def rows_of(self, names: Mapping[str, str]) -> dict[str, tuple[Tensor, Tensor]]:
        """For the keys whose names are node tables': the `places`, and which of them are users'."""
        found: dict[str, tuple[Tensor, Tensor]] = {}
        for name, axes in self.axes.items():
            is_own = torch.cat([axis.places < axis.users for axis in axes])
            rows = self.places(name), is_own
            found |= {key: rows for key in names if names[key] == name}
        return found

    def cut(self, name: str, whole: Tensor) -> Tensor:
        return whole[self.places(name)] if name in self.axes else whole

    def length(self, name: str) -> int:
        """The whole job's number of rows in a node table."""
        return sum(axis.length() for axis in self.axes[name])

    def spread(self, name: str, held: Tensor) -> Sliced:
        """The whole job's tensor. What every rank holds comes from the first."""
        if name not in self.axes:
            return held
        places, is_own = self.rows_of({name: name})[name]
        kept = is_own if dist.get_rank() else slice(None)
        return Spread(held[kept], Holding(places[kept], self.length(name)))

    def _common(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Views of what every rank holds."""
        plain = [tensor for name, tensor in tensors.items() if name not in self.axes]
        tables = (self._parts(name, tensors[name]) for name in self.axes if name in tensors)
        return plain + [part for axis, part in itertools.chain(*tables) if axis.items]

    def average(self, model: Model, losses: Tensor) -> None:
        """Makes the losses the means of all ranks', and the gradients those of the means."""
        grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        for tensor in (losses, *grads.values()):
            tensor.div_(dist.get_world_size())
        ranks.add_up([losses, *self._common(grads)])

    def agree(self, model: Model) -> None:
        """Gives every rank the first one's values of the parameters that all of them hold."""
        for common in self._common({name: p.detach() for name, p in model.named_parameters()}):
            dist.broadcast(common, 0)

    def take(self, model: Model, whole: Model) -> None:
        """Gives a rank's model its part of the parameters of one that has every row."""
        for name, parameter in model.named_parameters():
            values = self.cut(name, whole.get_parameter(name).detach())
            if values.shape != parameter.shape:
                raise ValueError(
                    f"the shape of {name} depends on the data, so under torchrun it must be among"
                    f" {type(model).__name__}.node_tables"
                )
            parameter.detach().copy_(values)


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
