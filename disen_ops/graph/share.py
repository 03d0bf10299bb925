"""The part of a graph that one of torchrun's ranks holds."""

import dataclasses
from typing import Any, NoReturn

import torch
from torch import Tensor

from disen_ops.graph import Graph
from disen_ops.graph.axes import WHOLE, Axis, SharedAxis
from disen_ops.graph.csr import edge_rows, starts_of


class Share(Graph):
    """The edges of a rank's own users, who are numbered from 0, with all of the items.

    A sum over an item's edges, in `degrees`, `normalized` or an op, is over every rank's. All
    ranks must therefore make those calls together. `shape` and `edges` are this rank's.
    """

    axes: tuple[SharedAxis, SharedAxis]  # type: ignore[misc]

    @staticmethod
    def of(local: Graph, rows: SharedAxis, columns: SharedAxis) -> "Share":
        share = object.__new__(Share)
        share._hold(local._parts(), local._seal)
        vars(share)["axes"] = rows, columns
        return share

    @property
    def local(self) -> Graph:
        graph = object.__new__(Graph)
        graph._hold(self._parts(), self._seal)
        return graph

    @property
    def total_edges(self) -> int:
        return self.axes[0].team.sum(self.num_edges)

    @property
    def T(self) -> "Share":
        return Share.of(self.local.T, *self.axes[::-1])

    def degrees(self) -> Tensor:
        return self.axes[0].summed(self.local.degrees())

    def edges(self) -> tuple[Tensor, Tensor]:
        return self.local.edges()

    def reached(self, rows: Tensor) -> Tensor:
        return self.axes[1].summed(self.local.reached(rows).int()) > 0

    def select(self, rows: Tensor) -> "Share":
        users, columns = self.axes
        if users.items:
            refuse("choosing rows among the items")
        chosen = dataclasses.replace(users, own=users.own[torch.as_tensor(rows).cpu()])
        return Share.of(self.local.select(rows), chosen, columns)

    def filtered(self, keep: Tensor) -> "Share":
        return Share.of(self.local.filtered(keep), *self.axes)

    def to(self, *args: Any, **kwargs: Any) -> "Share":
        return Share.of(self.local.to(*args, **kwargs), *self.axes)

    def bipartite(self) -> "Share":
        users, items = self.axes
        if users.items or items.users:
            refuse("bipartite() of any but a [users, items] graph")
        nodes = dataclasses.replace(users, items=items.items)
        return Share.of(self.local.bipartite(), nodes, nodes)

    def _weighted(self, weight: Tensor, t_weight: Tensor) -> "Share":
        return Share.of(self.local._weighted(weight, t_weight), *self.axes)

    def to_scipy(self) -> NoReturn:
        refuse("a scipy matrix")

    def to_torch(self, layout: torch.layout = torch.sparse_csr) -> NoReturn:
        refuse("a sparse tensor")


def placed(graph: Graph, users: Axis) -> Graph:
    """A [users, items] graph of the users who are in this process, as a part of the job's."""
    if isinstance(users, SharedAxis):
        return Share.of(graph, users, SharedAxis.of_items(graph.shape[1]))
    return graph


def moved(graph: Graph, users: Axis) -> Graph:
    """The same job's [users, items] graph, with other users in this process; with `WHOLE`, all."""
    before, degrees = graph.axes[0], graph.degrees()
    if before is users:
        return graph
    lengths = before.joined(degrees)
    cols, weight = (
        users.cut(before.spread(each, degrees), lengths) for each in (graph.cols, graph.weight)
    )
    degrees = users.cut(lengths)
    rows, shape = edge_rows(starts_of(degrees)), (len(degrees), graph.shape[1])
    return placed(Graph.from_edges(rows, cols, shape, weight), users)


def gathered_rows(graph: Graph, users: Tensor) -> Graph:
    """`select` among all of the job's users, with the same result on every rank."""
    if isinstance(graph, Share):
        is_wanted = torch.isin(graph.axes[0].own, users)
        graph = moved(graph.filtered(is_wanted.repeat_interleave(graph.degrees())), WHOLE)
    return graph.select(users)


def refuse(what: str) -> NoReturn:
    raise ValueError(
        f"{what} needs the whole graph, but under torchrun a model that declares node_tables gets"
        " only this rank's users"
    )
