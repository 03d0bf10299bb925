"""A matrix of scores, as its two factors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from disen_ops.compat.deferred.forms import Form, is_by_column, require
from disen_ops.compat.deferred.log_sums import habits, log_sums

HEAVY_SHARE = 0.9

Amount = float | Tensor
"""A number, or a tensor that is broadcast over the matrix."""
Curve = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Scores(Form):
    """`a @ b.T + shift`; or with a curve, `curve(a @ b.T + shift) * factor + offset`.

    The three amounts are the same along a row. `diagonal` [B, 1] takes the diagonal's place.
    """

    a: Tensor
    b: Tensor
    shift: Amount = 0.0
    curve: Curve | None = None
    factor: Amount = 1.0
    offset: Amount = 0.0
    diagonal: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.a), len(self.b)

    @property
    def is_bare(self) -> bool:
        return self.curve is None and self.diagonal is None and _is_zero(self.shift)

    def times(self, amount: Amount) -> Scores:
        diagonal = self._diagonal_after(torch.mul, amount)
        if is_by_column(amount):
            require(self.curve is None and _is_zero(self.shift))
            return replace(self, b=self.b * _as_column(amount), diagonal=diagonal)
        if self.curve is None:
            shift = 0.0 if _is_zero(self.shift) else self.shift * amount
            return replace(self, a=self.a * amount, shift=shift, diagonal=diagonal)
        factor, offset = self.factor * amount, self.offset * amount
        return replace(self, factor=factor, offset=offset, diagonal=diagonal)

    def plus(self, amount: Amount) -> Scores:
        diagonal = self._diagonal_after(torch.add, amount)
        if is_by_column(amount):
            require(self.curve is None)
            a, b = _widened(self.a, 1.0), _widened(self.b, _as_column(amount))
            return replace(self, a=a, b=b, diagonal=diagonal)
        if self.curve is None:
            return replace(self, shift=self.shift + amount, diagonal=diagonal)
        return replace(self, offset=self.offset + amount, diagonal=diagonal)

    def _diagonal_after(self, op: Callable[[Tensor, Any], Tensor], amount: Amount) -> Tensor | None:
        return None if self.diagonal is None else op(self.diagonal, _as_column(amount))

    def curved(self, curve: Curve) -> Scores:
        require(self.curve is None)
        diagonal = None if self.diagonal is None else curve(self.diagonal)
        return replace(self, curve=curve, diagonal=diagonal)

    def with_diagonal(self, value: float) -> Scores:
        require(len(self.a) == len(self.b))
        return replace(self, diagonal=self.a.new_full((len(self.a), 1), value))

    def transposed(self) -> Scores:
        require(not _is_by_row(self.factor) and not _is_by_row(self.offset))
        if not _is_by_row(self.shift):
            return replace(self, a=self.b, b=self.a)
        return replace(self, a=_widened(self.b, 1.0), b=_widened(self.a, self.shift), shift=0.0)

    def rows(self, which: slice | Tensor) -> Scores:
        require(self.diagonal is None)
        amounts: dict[str, Any] = {
            name: amount[which]
            for name in ("shift", "factor", "offset")
            if _is_by_row(amount := getattr(self, name))
        }
        return replace(self, a=self.a[which], **amounts)

    def columns(self, which: slice) -> Scores:
        require(self.diagonal is None)
        return replace(self, b=self.b[which])

    def finished(self, products: Tensor) -> Tensor:
        """The entries that have these [B, K] inner products."""
        shifted = products if _is_zero(self.shift) else products + self.shift
        return shifted if self.curve is None else self.curve(shifted) * self.factor + self.offset

    def at(self, columns: Tensor) -> Tensor:
        """Each row's entries at its [B, K] columns."""
        picked = self.b.index_select(0, columns.flatten()).view(*columns.shape, -1)
        entries = self.finished((self.a[:, None] * picked).sum(dim=2))
        if self.diagonal is None:
            return entries
        own = torch.arange(len(columns), device=columns.device)[:, None]
        return entries.where(columns != own, self.diagonal)

    def on_diagonal(self) -> Tensor:
        """[B, 1], for a square matrix."""
        entries = self.finished((self.a * self.b).sum(dim=1, keepdim=True))
        return entries if self.diagonal is None else self.diagonal + _nothing_of(entries)

    def logsumexps(self) -> Tensor:
        """[B, 1]."""
        require(self.curve is None)
        if self.diagonal is None:
            return self._log_sums()
        return torch.logaddexp(self._log_sums(off_diagonal=True), self.diagonal)

    def sums(self) -> Tensor:
        """[B, 1]."""
        if self.curve is torch.exp:
            return self._sums_of_exponentials()
        require(self.diagonal is None)
        if self.curve is None:
            return self.a @ self.b.sum(dim=0)[:, None] + self.shift * len(self.b)
        require(self.curve is torch.square and _is_zero(self.shift))
        squares = (self.a @ (self.b.T @ self.b) * self.a).sum(dim=1, keepdim=True)
        return squares * self.factor + self.offset * len(self.b)

    def _sums_of_exponentials(self) -> Tensor:
        """Scripts subtract the diagonal again. If it dwarfs the rest it must cancel exactly, so
        then it is added apart. A GPU is not waited for to find that out."""
        count, known = len(self.b), habits()
        is_square = len(self.a) == count
        is_apart = self.diagonal is not None or not self.a.is_cpu or known.wants_diagonal_apart
        if not (is_square and is_apart):
            logs = self._log_sums()
            if not is_square or self._largest_share_of_diagonal(logs) < HEAVY_SHARE:
                return logs.exp() * self.factor + self.offset * count
            known.has_heavy_diagonal = True
        rest = self._log_sums(off_diagonal=True).exp()
        return rest * self.factor + self.offset * (count - 1) + self.on_diagonal()

    def _largest_share_of_diagonal(self, logs: Tensor) -> float:
        with torch.no_grad():
            own = (self.a * self.b).sum(dim=1, keepdim=True) + self.shift
            return (own - logs).max().exp().item()

    def _log_sums(self, *, off_diagonal: bool = False) -> Tensor:
        return log_sums(self.a, self.b, off_diagonal=off_diagonal)[:, None] + self.shift


@dataclass(frozen=True)
class Blocks(Form):
    """Matrices of scores side by side, as a column of positives is put before the negatives."""

    blocks: tuple[Scores, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.blocks[0].a), sum(len(block.b) for block in self.blocks)

    def _with_starts(self) -> list[tuple[Scores, int]]:
        widths = [len(block.b) for block in self.blocks]
        return [(block, sum(widths[:place])) for place, block in enumerate(self.blocks)]

    def times(self, amount: Amount) -> Blocks:
        require(not is_by_column(amount))
        return Blocks(tuple(block.times(amount) for block in self.blocks))

    def plus(self, amount: Amount) -> Blocks:
        require(not is_by_column(amount))
        return Blocks(tuple(block.plus(amount) for block in self.blocks))

    def curved(self, curve: Curve) -> Blocks:
        return Blocks(tuple(block.curved(curve) for block in self.blocks))

    def rows(self, which: slice | Tensor) -> Blocks:
        return Blocks(tuple(block.rows(which) for block in self.blocks))

    def columns(self, which: slice) -> Scores | Blocks:
        first, end, step = which.indices(self.shape[1])
        require(step == 1 and first < end)
        parts = [
            block.columns(slice(max(first - start, 0), end - start))
            for block, start in self._with_starts()
            if start < end and first < start + len(block.b)
        ]
        corners = [block.finished(block.a[:, :1] * block.b[:1, :1]) for block in self.blocks]
        parts[0] = parts[0].plus(_nothing_of(torch.cat(corners)))
        return parts[0] if len(parts) == 1 else Blocks(tuple(parts))

    def at(self, columns: Tensor) -> Tensor:
        entries = None
        for block, start in self._with_starts():
            # The ends are left open, so that a column outside the matrix is still an error.
            last = None if block is self.blocks[-1] else len(block.b) - 1
            inside = (columns - start).clamp(0 if start else None, last)
            own = block.at(inside)
            entries = own if entries is None else own.where(columns >= start, entries)
        assert entries is not None
        return entries

    def logsumexps(self) -> Tensor:
        parts = torch.cat([block.logsumexps() for block in self.blocks], dim=1)
        return parts.logsumexp(dim=1, keepdim=True)

    def sums(self) -> Tensor:
        return torch.cat([block.sums() for block in self.blocks], dim=1).sum(dim=1, keepdim=True)


@dataclass(frozen=True)
class Distances(Form):
    """`pdist(x)`. Once `squared`, its values are those above the diagonal of these scores."""

    x: Tensor
    squared: Scores | None = None

    @property
    def shape(self) -> tuple[int]:
        return (len(self.x) * (len(self.x) - 1) // 2,)


@dataclass(frozen=True)
class Masked(Form):
    """Scores in which some entries, such as a user's own items, were set to low numbers."""

    scores: Scores
    fills: tuple[tuple[Tensor, Tensor, float], ...] = ()
    """Rows, columns and their number, in the order of the edits."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.scores.shape


def _nothing_of(unused: Tensor) -> Tensor:
    """A zero [1, 1] that depends on it. torch gives such inputs a gradient of 0, and not None."""
    return unused[:0].sum(dim=0, keepdim=True)


def _is_zero(amount: Amount) -> bool:
    return isinstance(amount, float) and amount == 0


def _is_by_row(amount: Amount) -> bool:
    return isinstance(amount, Tensor) and len(amount) > 1


def _as_column(amount: Amount) -> Amount:
    return amount.reshape(-1, 1) if isinstance(amount, Tensor) else amount


def _widened(factor: Tensor, column: Amount) -> Tensor:
    return torch.cat([factor, factor.new_zeros(len(factor), 1) + column], dim=1)
