"""Tensors that are too large for one of torchrun's ranks, taken a stretch of rows at a time."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disen_ops.common import ranks

_BLOCK_ROWS, _BLOCK_BYTES = 2**16, 2**23


class Sliced(Protocol):
    """A tensor, or what gives stretches of one's rows."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def __getitem__(self, rows: slice, /) -> Tensor: ...


def as_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """Not a copy, if it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy()


def whole_of(tensor: Sliced) -> Tensor:
    return tensor if isinstance(tensor, Tensor) else tensor[:]


def blocks_of(tensor: Sliced) -> Iterator[Tensor]:
    """All of its rows, a few megabytes at a time."""
    if not tensor.shape:
        yield whole_of(tensor)
        return
    size = 1 + _BLOCK_BYTES // max(tensor.dtype.itemsize * math.prod(tensor.shape[1:]), 1)
    for start in range(0, tensor.shape[0], size):
        yield tensor[start : start + size]


class Holding:
    """Which of a job's rows a rank holds: some `places` among `count`.

    With `lengths`, each place is a run of so many rows, as a user is a run of edges.
    """

    def __init__(self, places: Tensor, count: int, lengths: Tensor | None = None) -> None:
        self.is_held = np.zeros(count, bool)
        self.is_held[places.numpy()] = True
        runs = np.ones(count, np.int64) if lengths is None else lengths.cpu().numpy()
        self.offsets = np.concatenate([[0], runs.cumsum()])
        self.held_offsets = np.concatenate([[0], (runs * self.is_held).cumsum()])
        self.rows = int(self.offsets[-1])

    def within(self, start: int, stop: int) -> tuple[NDArray[np.bool_], int]:
        """Whether each row of a stretch is held, and how many held rows come before it."""
        first, last = self.offsets.searchsorted([start, stop], "right")
        lengths = np.diff(self.offsets[first - 1 : last + 1].clip(start, stop))
        is_held = self.is_held[first - 1 : last].repeat(lengths)
        inside = (start - self.offsets[first - 1]) * self.is_held[first - 1 : first].sum()
        return is_held, int(self.held_offsets[first - 1] + inside)

    def stretches(self) -> Iterator[tuple[slice, Tensor]]:
        """All the rows in turn, with whether each is held. There is at least one stretch."""
        for start in range(0, max(self.rows, 1), _BLOCK_ROWS):
            stop = min(start + _BLOCK_ROWS, self.rows)
            yield slice(start, stop), torch.from_numpy(self.within(start, stop)[0])

    def taken(self, whole: Sliced) -> Tensor:
        """The held rows."""
        return torch.cat([whole[rows][is_held] for rows, is_held in self.stretches()])


@dataclasses.dataclass(frozen=True, eq=False)
class Spread:
    """A tensor of which each row is on one rank. All ranks must ask for a stretch together."""

    held: Tensor
    holding: Holding

    @property
    def shape(self) -> tuple[int, ...]:
        return self.holding.rows, *self.held.shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return self.held.dtype

    def __getitem__(self, rows: slice) -> Tensor:
        """On the CPU. They are added as bytes to the other ranks' zeros, which is exact."""
        is_held, first = self.holding.within(*rows.indices(self.holding.rows)[:2])
        block = torch.zeros(len(is_held), *self.shape[1:], dtype=self.dtype)
        if block.numel():
            own, row = self.held[first : first + int(is_held.sum())], f"V{block[0].nbytes}"
            as_bytes(block).view(row)[is_held] = as_bytes(own).view(row)
            ranks.add_up([torch.from_numpy(as_bytes(block))])
        return block
