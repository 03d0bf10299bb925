"""When each interaction happened, and how much it still counts."""

import dataclasses
import datetime
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from disen_ops.common.team import ALONE, Team
from disen_ops.graph import Graph, sorted_edges
from disen_ops.graph.axes import WHOLE, Axis
from disen_ops.graph.share import placed

TRAIN, VALID, TEST = range(3)
HALF_LIVES = 1 / 16, 1 / 4, 1.0, 4.0, math.inf
"""Those at which events are counted, in windows."""

_MEMORY, _FLOOR = 4.0, 0.01  # the half-life of a history, and what is left of it for ever
_COLUMNS = "users", "items", "times", "weights", "parts"
_DATES = 6e8, 4e9  # the seconds from 1989 to 2096


def quantile(times: Tensor, share: float, team: Team) -> float:
    """Of the whole team's times, rounded down to one of them."""
    return team.nth(times.numpy(), int(share * (team.sum(len(times)) - 1)))


def window_of(times: Tensor, team: Team) -> float:
    """How long a tenth of the events takes, near the end of a log."""
    end = quantile(times, 0.99, team)
    return (end - quantile(times, 0.79, team)) / 2 or (end - quantile(times, 0, team)) / 10 or 1.0


def _end_of(times: Tensor, window: float, team: Team) -> float:
    """The last time, but for a few that are far ahead: one typing error would age everything."""
    usual = times[times <= quantile(times, 0.99, team) + window]
    return team.max(float(usual.numpy().max(initial=-math.inf)))


def as_date(time: float) -> str:
    """A time in words: its date, unless the log's times are no dates."""
    if not _DATES[0] <= time < _DATES[1]:
        return f"time {time:g}"
    return datetime.datetime.fromtimestamp(time, datetime.UTC).date().isoformat()


@dataclasses.dataclass(frozen=True, eq=False)
class Timeline:
    """Distinct events, sorted by user, item and time, so that pairs come as a graph's edges do."""

    users: Tensor
    items: Tensor
    times: Tensor
    """In float64, and in seconds since 1970 if they are dates."""
    weights: Tensor | None
    parts: Tensor
    """TRAIN, VALID or TEST. A user's later events are never in an earlier part."""
    shape: tuple[int, int]
    now: float
    """When the training part ends."""
    window: float
    """The unit of ages and half-lives."""
    is_by_date: bool = True
    """Whether all that is held out comes after all training. Only then do histories fade."""
    axis: Axis = WHOLE
    """Which of a job's users these are."""

    @classmethod
    def of(
        cls,
        users: Tensor,
        items: Tensor,
        times: Tensor,
        weights: Tensor | None,
        shape: tuple[int, int],
        window: float | None = None,
        axis: Axis = WHOLE,
    ) -> Self:
        """From events in any order, all for training. Equal ones are one, and add their weights."""
        order = torch.from_numpy(times.numpy().argsort())
        _, by_pair, is_first = sorted_edges(users[order], items[order], shape)
        order = order if by_pair is None else order[by_pair]
        times = times[order]
        is_first[1:] |= times[1:] != times[:-1]
        if weights is not None:
            weights = torch.bincount(is_first.cumsum(0) - 1, weights[order].double()).float()
        order, times = order[is_first], times[is_first]
        window = window or window_of(times, axis.team)
        parts = torch.full_like(order, TRAIN, dtype=torch.int8)
        ids = users[order].int(), items[order].int()
        now = _end_of(times, window, axis.team)
        return cls(*ids, times, weights, parts, shape, now, window, axis=axis)

    def lengths(self) -> Tensor:
        """How many events each user has."""
        return self.users.bincount(minlength=self.shape[0])

    def of_users(self, users: Tensor) -> Self:
        """The events of the users where a mask is true, on the same clock."""
        rows = users.index_select(0, self.users).nonzero()[:, 0]
        columns = {name: getattr(self, name) for name in _COLUMNS}
        kept: Any = {name: each[rows] for name, each in columns.items() if each is not None}
        return dataclasses.replace(self, **kept)

    def divided(self, parts: Tensor, *, is_by_date: bool = True) -> Self:
        """The same events in other parts."""
        trained, team = self.times[parts == TRAIN], self.axis.team
        now = _end_of(trained, self.window, team) if team.sum(len(trained)) else self.now
        return dataclasses.replace(self, parts=parts, now=now, is_by_date=is_by_date)

    def learned(self, last: int) -> Self:
        """With all parts up to that one moved into training."""
        parts = self.parts.masked_fill(self.parts <= last, TRAIN)
        return self.divided(parts, is_by_date=self.is_by_date)

    def with_events(
        self,
        users: Tensor,
        items: Tensor,
        times: Tensor,
        weights: Tensor | None,
        shape: tuple[int, int],
    ) -> "Timeline":
        """With more events, all for training, which move the clock. Those with no time are new."""
        known = times[times.isfinite()]
        now = max(self.now, _end_of(known, self.window, ALONE)) if len(known) else self.now
        if weights is not None or self.weights is not None:
            given = (self.weights, self.users), (weights, users)
            weights = torch.cat([torch.ones(len(ids)) if w is None else w for w, ids in given])
        users, items = torch.cat([self.users, users]), torch.cat([self.items, items])
        times = torch.cat([self.times, times.where(times.isfinite(), now)])
        joined = Timeline.of(users, items, times, weights, shape, self.window)
        return dataclasses.replace(joined, now=now, is_by_date=self.is_by_date)

    def of_basket(self, items: Sequence[int]) -> "Timeline":
        """Someone who had these items one after another, so that the first counts for half."""
        ages = torch.linspace(_MEMORY, 0, len(items), dtype=torch.float64) * bool(items[1:])
        users, shape = torch.zeros(len(items), dtype=torch.int32), (1, self.shape[1])
        basket = Timeline.of(users, torch.tensor(items), -ages, None, shape, window=1.0)
        return dataclasses.replace(basket, now=0.0)

    def _starts_pair(self) -> Tensor:
        starts = torch.ones_like(self.parts, dtype=torch.bool)
        starts[1:] = (self.users[1:] != self.users[:-1]) | (self.items[1:] != self.items[:-1])
        return starts

    def narrowed(self, keep: Tensor, graph: Graph) -> Self:
        """Only the pairs where `keep` is true, numbered as in `graph`, which holds just those."""
        pairs = self._starts_pair().cumsum(0) - 1
        rows = keep[pairs]
        edges = (keep.cumsum(0) - 1)[pairs[rows]]
        users, items = (ids[edges] for ids in graph.edges())
        weights = None if self.weights is None else self.weights[rows]
        return self.of(users, items, self.times[rows], weights, graph.shape, axis=graph.axes[0])

    def first_times(self) -> Tensor:
        """When each pair first occurred."""
        return self.times[self._starts_pair()]

    def graph(self, part: int, *, repeats: bool = False) -> Graph:
        """The pairs that first occur in a part; with `repeats`, all that occur in it."""
        rows = self.parts == part
        if part != TRAIN and not repeats:
            starts = self._starts_pair()
            rows &= rows[starts][starts.cumsum(0) - 1]
        weights = None if self.weights is None else self.weights[rows]
        graph = Graph.from_edges(self.users[rows], self.items[rows], self.shape, weights)
        return placed(graph.binary() if weights is None else graph, self.axis)

    def _ages(self) -> tuple[Tensor, Tensor]:
        """Each training event's age, in windows; and the offsets of the pairs among those."""
        trained = self.parts == TRAIN
        ages = ((self.now - self.times[trained]) / self.window).clamp(min=0).float()
        starts = self._starts_pair()[trained].nonzero()[:, 0]
        return ages, torch.cat([starts, torch.tensor([len(ages)])])

    @functools.cached_property
    def freshness(self) -> Tensor:
        """For each training edge: about 1 if it has just occurred, and less as it ages."""
        ages, offsets = self._ages()
        latest = ages[offsets[1:] - 1]
        return (
            torch.exp2(-latest / _MEMORY) + _FLOOR if self.is_by_date else torch.ones_like(latest)
        )

    def counts(self) -> Tensor:
        """[training edges, half-lives]: how often and how lately each pair has occurred.

        One new event counts as 1. More count as their logarithm, so that no one user makes a hit.
        """
        ages, offsets = self._ages()
        decayed = (torch.exp2(-ages / half_life) for half_life in HALF_LIVES)
        sums = [torch.segment_reduce(each, "sum", offsets=offsets) for each in decayed]
        return torch.stack(sums, dim=1).log1p_().div_(math.log(2))
