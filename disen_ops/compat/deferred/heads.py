"""Gathered rows that are cut into heads, as attention over a graph's edges has them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from disen_ops.compat import report, setting
from disen_ops.compat.deferred.forms import Form, require
from disen_ops.compat.deferred.rows import Rows
from disen_ops.compat.structure import structure_of
from disen_ops.ops.edges import edge_dot


@dataclass(frozen=True)
class Heads(Form):
    """`table[ids] * weights[:, :, None]` for a table [N, H, d]; if `is_flat`, as [E, H * d]."""

    table: Tensor
    ids: Tensor
    weights: Tensor | None = None
    is_flat: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        _, count, width = self.table.shape
        return (len(self.ids), count * width) if self.is_flat else (len(self.ids), count, width)


def reshape(form: Rows | Heads, *sizes: Any) -> Heads:
    shape = torch.empty(form.shape, device="meta").reshape(*sizes).shape
    if isinstance(form, Rows):
        require(form.weights is None and len(shape) == 3)
        form = Heads(form.table.unflatten(1, shape[1:]), form.ids)
    form = replace(form, is_flat=len(shape) == 2)
    require(form.shape == shape)
    return form


def multiply(x: Any, y: Any) -> Heads:
    """By a weight for each edge and head."""
    heads, weights = (x, y) if isinstance(x, Heads) else (y, x)
    require(heads.weights is None and not heads.is_flat and setting.is_dense(weights))
    require(weights.shape == (*heads.shape[:2], 1))
    return Heads(heads.table, heads.ids, weights[:, :, 0])


def einsum(equation: str, x: Any, y: Heads) -> Heads | Tensor:
    """`ehd,ehd->eh` and `eh,ehd->ehd`."""
    equation = equation.replace(" ", "")
    axes = equation.split(",")[1][:3]
    edge, head, width = list(axes)
    require(len({edge, head, width}) == 3)
    if equation == f"{edge}{head},{axes}->{axes}":
        return multiply(x[:, :, None], y)
    require(equation == f"{axes},{axes}->{edge}{head}" and x.shape == y.shape and not y.is_flat)
    require(x.weights is y.weights is None)
    structure = structure_of(x.ids, y.ids, (len(x.table), len(y.table)))
    report.note_fused("edge_dot")
    return structure.spread(edge_dot(structure.graph, x.table, y.table))


def add_by_index(zeros: Tensor, dim: Any, index: Tensor, source: Heads) -> Tensor:
    require(dim == 0 and source.weights is not None and zeros.shape[1:] == source.shape[1:])
    assert source.weights is not None
    structure = structure_of(index, source.ids, (len(zeros), len(source.table)))
    pairs = zip(source.weights.unbind(1), source.table.unbind(1), strict=True)
    sums = [structure.multiply(weights, table) for weights, table in pairs]
    report.note_fused("propagate")
    return torch.cat(sums, dim=1).view(zeros.shape)
