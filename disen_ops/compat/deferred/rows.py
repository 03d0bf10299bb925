"""A row for every edge, as a table and the edges' ids; and the rules for such rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from disen_ops.compat import report, setting
from disen_ops.compat.deferred import forms
from disen_ops.compat.deferred.forms import Form, as_operand, axis_of, is_by_column, require
from disen_ops.compat.structure import structure_of
from disen_ops.ops.edges import edge_dot
from disen_ops.ops.unit import unit

LEAST_WIDTH = 8
"""Narrower rows are gathered at once."""


@dataclass(frozen=True)
class Rows(Form):
    """`table[ids] * weights[:, None]`."""

    table: Tensor
    ids: Tensor
    weights: Tensor | None = None
    is_trimmed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ids), self.table.shape[1]

    def trimmed(self) -> Tensor:
        """The table with a used row in place of each unused one, whose NaN would spread."""
        require(self.weights is None)
        if self.is_trimmed or (self.table.is_cpu and self._is_finite()):
            return self.table
        is_used = self.ids.new_zeros(len(self.table), dtype=torch.bool)
        is_used.index_fill_(0, self.ids.long(), True)
        own = torch.arange(len(self.table), device=self.ids.device)
        return self.table.index_select(0, own.where(is_used, self.ids[:1]))

    def _is_finite(self) -> bool:
        values = self.table.detach().flatten()
        return bool(values.dot(values).isfinite())


@dataclass(frozen=True)
class Products(Form):
    """`left * right`."""

    left: Rows
    right: Rows

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape


@dataclass(frozen=True)
class Joined(Form):
    """`cat(parts, dim=1)`."""

    parts: tuple[Rows, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.parts[0].ids), sum(part.shape[1] for part in self.parts)


def is_large(table: Tensor, ids: Any) -> bool:
    if type(ids) is not Tensor or ids.dim() != 1 or table.dim() != 2:
        return False
    (count,), (height, width) = ids.shape, table.shape
    return count >= 2 * height and width >= LEAST_WIDTH and count * width >= forms.LEAST_VALUES


def _ids_in(key: Any) -> Any:
    is_whole_row = type(key) is tuple and len(key) == 2 and type(key[1]) is slice
    return key[0] if is_whole_row and key[1] == slice(None) else key


def is_large_index(table: Tensor, key: Any) -> bool:
    return is_large(table, _ids_in(key))


def is_large_selection(input: Tensor, dim: int, index: Tensor) -> bool:
    return dim in (0, -2) and is_large(input, index)


def is_large_embedding(ids: Tensor, table: Tensor, **options: Any) -> bool:
    is_special = options["padding_idx"] is not None or options["max_norm"] is not None
    return is_large(table, ids) and not (
        is_special or options["scale_grad_by_freq"] or options["sparse"]
    )


def index(table: Tensor, key: Any) -> Rows:
    ids = _ids_in(key)
    require(setting.is_dense(table) and ids.device == table.device)
    require(ids.dtype in (torch.int32, torch.int64))
    if ids.is_cpu:  # torch raises its error at once. On a GPU it comes later, as ours does.
        lowest, highest = ids.aminmax()
        require(lowest >= 0 and highest < len(table))
    return Rows(table, ids)


def selection(input: Tensor, dim: int, index_: Tensor | None = None, **named: Tensor) -> Rows:
    return index(input, named.get("index", index_))


def embedding(ids: Tensor, table: Tensor, **options: Any) -> Rows:
    return index(table, ids)


def each_row(func: Any, rows: Rows, *args: Any, **kwargs: Any) -> Rows | Tensor:
    """A function of each row is applied once to the table, in place of once to every edge."""
    require(kwargs.get("out") is None)
    table = rows.trimmed()
    is_in_place = kwargs.get("inplace") or func.__name__.endswith("_")
    table = func(table.clone() if is_in_place else table, *args, **kwargs)
    assert isinstance(table, Tensor)
    require(table.dtype is torch.float32)
    if table.dim() == 2 and table.shape[1] >= LEAST_WIDTH:
        return Rows(table, rows.ids, is_trimmed=True)
    report.note_fused("rows of a table")
    return table.index_select(0, rows.ids)


def along_rows(func: Any, rows: Rows, *args: Any, **kwargs: Any) -> Rows | Tensor:
    """`each_row`, for a function that is told its axis."""
    is_second = func not in (torch.norm, Tensor.norm)
    require(axis_of(args[0] if args and is_second else kwargs.get("dim")) == 1)
    return each_row(func, rows, *args, **kwargs)


def normalize(rows: Rows, p: float = 2, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Rows:
    require(axis_of(dim) == 1 and out is None)
    table = rows.trimmed()
    # `unit` takes one pass where torch takes ten, but it has no `eps`.
    if p == 2 and table.is_cpu:
        is_short = torch.linalg.vector_norm(table.detach(), dim=1) <= max(eps, 1e-12)
        if not (is_short.any() and is_short.index_select(0, rows.ids).any()):
            return Rows(unit(table), rows.ids, is_trimmed=True)
    return Rows(F.normalize(table, p, eps=eps), rows.ids, is_trimmed=True)


def times_matrix(func: Any, rows: Rows, matrix: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Rows that are about to be a factor of scores are gathered: the scores can then wait."""
    width = matrix.shape[0 if func is F.linear else -1]
    require(matrix.dim() <= 2 and width <= 4 * max(rows.shape[1], 64))
    return each_row(func, rows, matrix, *args, **kwargs)


def multiply(x: Any, y: Any) -> Form:
    rows, other = (x, y) if isinstance(x, Rows | Products) else (y, x)
    if isinstance(rows, Products):
        left = multiply(rows.left, other)
        require(isinstance(left, Rows))
        return replace(rows, left=left)  # type: ignore[arg-type]
    if isinstance(other, Rows):
        require(rows.shape == other.shape)
        return Products(rows, other)
    amount = as_operand(other, rows.shape)
    if isinstance(amount, float):
        return replace(rows, table=rows.table * amount)
    if is_by_column(amount):
        return replace(rows, table=rows.trimmed() * amount, is_trimmed=True)
    weights = amount[:, 0].expand(len(rows.ids))
    return replace(rows, weights=weights if rows.weights is None else rows.weights * weights)


def divide(rows: Rows | Products, other: Any) -> Form:
    return multiply(rows, 1 / as_operand(other, rows.shape))


def concatenate(tensors: Any, dim: Any = 0) -> Joined:
    require(axis_of(dim) == 1 and all(isinstance(part, Rows) for part in tensors))
    return Joined(tuple(tensors))


def linear_of_parts(joined: Joined, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each part's share of the layer is applied to its table."""
    shares = weight.split([part.shape[1] for part in joined.parts], dim=1)
    out: Any = 0 if bias is None else bias
    for part, share in zip(joined.parts, shares, strict=True):
        out = out + F.linear(part.trimmed(), share).index_select(0, part.ids)
    report.note_fused("rows of a table")
    return out  # type: ignore[no-any-return]


def dots(products: Products, dim: Any, keepdim: bool = False) -> Tensor:
    require(axis_of(dim) == 1)
    left, right = products.left, products.right
    structure = structure_of(left.ids, right.ids, (len(left.table), len(right.table)))
    out = structure.spread(edge_dot(structure.graph, left.table, right.table))
    for weights in (left.weights, right.weights):
        out = out if weights is None else out * weights
    report.note_fused("edge_dot")
    return out[:, None] if keepdim else out


def cosines(x1: Rows, x2: Rows, dim: Any = 1, eps: float = 1e-8) -> Tensor:
    return dots(multiply(normalize(x1, eps=eps), normalize(x2, eps=eps)), dim)  # type: ignore[arg-type]


def add_by_index(zeros: Tensor, dim: Any, index: Tensor, source: Rows) -> Tensor:
    require(axis_of(dim) == 0 and index.shape == source.ids.shape)
    require(index.dtype in (torch.int32, torch.int64) and zeros.shape[1:] == source.shape[1:])
    structure = structure_of(index, source.ids, (len(zeros), len(source.table)))
    sums = structure.multiply(source.weights, source.table)
    report.note_fused("propagate")
    return sums


def add_by_scatter(zeros: Tensor, dim: Any, index: Tensor, src: Rows) -> Tensor:
    """With one id an edge, expanded along the row."""
    require(index.shape == src.shape and index.stride(1) == 0)
    return add_by_index(zeros, dim, index[:, 0], src)
